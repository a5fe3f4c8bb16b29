"""Verifying the second derivatives of a model's own `autograd.Function` classes.

Most are written for one derivative, and autograd then omits their curvature without an error. Each
call's backward is compared with differences of itself, and not of the forward, so a
straight-through estimator passes.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from talweg.errors import DerivativeError
from talweg.hvp.graph import OptionalTensors, run_backward
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.numerics import compute_relative_error, create_random_tensors

_STEP, _TOLERANCE = 1e-7, 1e-4
# A step across a kink spoils a difference, so other directions are tried.
_DIRECTION_COUNT = 3
_ADVICE = "Write it with torch's operations, or measure only the layers after it."


@contextmanager
def verify_custom_functions(
    classes: Iterable[Any], mode: DoubleBackwardMode, include_second_order: bool
) -> Iterator[None]:
    """Check each call of `classes` in the block. Without second order, only Jᵀ must be linear."""
    active: list[Any] = []

    def wrap(function_class: Any, original: Callable[..., Any]) -> Callable[..., Any]:
        has_context = function_class.setup_context is torch.autograd.Function.setup_context

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not active:
                active.append(function_class)
                try:
                    with mode.suspend(), torch.random.fork_rng([]), torch.enable_grad():
                        _verify_call(function_class, args[has_context:], include_second_order)
                finally:
                    active.pop()
            return original(*args, **kwargs)

        return forward

    with ExitStack() as stack:
        originals = [(each, each.forward, vars(each).get("forward")) for each in classes]
        for function_class, original, declared in originals:
            function_class.forward = staticmethod(wrap(function_class, original))
            if declared is None:
                stack.callback(delattr, function_class, "forward")
            else:
                stack.callback(setattr, function_class, "forward", declared)
        yield


def _verify_call(function_class: Any, args: tuple[Any, ...], include_second_order: bool) -> None:
    if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        return
    name = function_class.__name__
    try:
        if any(
            _measure_error(function_class, args, include_second_order, seed) < _TOLERANCE
            for seed in range(_DIRECTION_COUNT)
        ):
            return
    except (RuntimeError, TypeError, AssertionError) as error:
        raise DerivativeError(
            f"The second derivative of {name} could not be verified in float64 ({error}). {_ADVICE}"
        ) from error
    raise DerivativeError(
        f"{name} has no second derivative, or a wrong one: its double backward disagrees with "
        f"differences of its backward. {_ADVICE}"
    )


def _measure_error(
    function_class: Any, args: tuple[Any, ...], include_second_order: bool, seed: int
) -> float:
    """Compare the gradient of ⟨Jᵀδ, w⟩, by the inputs and by δ, with a central difference."""
    indices = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad]
    constants = [
        arg.detach().double() if isinstance(arg, Tensor) and arg.is_floating_point() else arg
        for arg in args
    ]

    def run_forward(inputs: list[Tensor]) -> list[Tensor]:
        # Copies, since a Function may modify its inputs in place.
        values = {**dict(enumerate(constants)), **dict(zip(indices, inputs, strict=True))}
        torch.default_generator.manual_seed(seed)
        result = function_class.apply(
            *(v.clone() if isinstance(v, Tensor) else v for v in values.values())
        )
        results = result if isinstance(result, tuple) else [result]
        return [t for t in results if isinstance(t, Tensor) and t.requires_grad]

    def run_vjp(point: list[Tensor], create_graph: bool) -> OptionalTensors:
        inputs, cotangents = point[: len(indices)], point[len(indices) :]
        return run_backward(run_forward(inputs), inputs, cotangents, create_graph)

    inputs = [constants[index].clone().requires_grad_() for index in indices]
    point = [
        *inputs,
        *(t.requires_grad_() for t in create_random_tensors(run_forward(inputs), seed)),
    ]
    direction = create_random_tensors(point, seed + _DIRECTION_COUNT)
    if not include_second_order:
        for tangent in direction[: len(indices)]:
            tangent.zero_()
    shifted = [
        run_vjp(
            [
                (t + step * d).detach().requires_grad_()
                for t, d in zip(point, direction, strict=True)
            ],
            False,
        )
        for step in (_STEP, -_STEP)
    ]
    gradients = run_vjp(point, True)
    weights = create_random_tensors(inputs, seed + 2 * _DIRECTION_COUNT)
    # A second backward pass turns the double backward, which is linear in w, into a JVP.
    weights = [weight.requires_grad_() for weight in weights]
    transposed = run_backward(gradients, point, weights, create_graph=True)
    actual = run_backward(transposed, weights, direction)
    expected = [
        None if ahead is None or behind is None else (ahead - behind) / (2 * _STEP)
        for ahead, behind in zip(*shifted, strict=True)
    ]
    # A loss that is not finite is reported as that, later.
    if not all(t.isfinite().all() for t in inputs):
        return 0.0
    return compute_relative_error(actual, expected)
