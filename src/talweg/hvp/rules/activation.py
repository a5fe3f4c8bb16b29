"""Elementwise functions, whose first and second derivatives are computed once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from talweg._torch_compat import get_version, get_view_base
from talweg.hvp.graph import OptionalTensors, run_backward
from talweg.hvp.rules.base import DerivativeRule, accumulate_product
from talweg.hvp.rules.dispatcher import RuleDispatcher


class ReLU(torch.autograd.Function):
    """ReLU has no curvature. Autograd's formula allocates a tensor of zeros for it in each HVP."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool) -> Tensor:
        if inplace:
            ctx.mark_dirty(x)
        y = x.relu_() if inplace else x.relu()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        (y,) = ctx.saved_tensors
        return torch.ops.aten.threshold_backward.default(cotangent, y.detach(), 0), None


class Elementwise(DerivativeRule):
    """y = f(x) for any elementwise f that autograd can differentiate twice."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        with torch.enable_grad():
            y = self.function(x.requires_grad_())
        self.slope, self.curvature = compute_derivatives(y, x)
        return y

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        return (cotangent * self.slope,)

    def add_vjp(self, cotangent: Tensor, terms: OptionalTensors) -> OptionalTensors:
        return (accumulate_product(terms[0], cotangent, self.slope),)

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        is_needed = self.include_second_order and self.curvature is not None
        self.curvature = self.curvature * cotangent if is_needed else None  # type: ignore[operator]

    def jvp(self, x: Tensor) -> Tensor:
        return x * self.slope

    def hvp(self, output_tangent: Tensor, x: Tensor) -> OptionalTensors:
        return (None if self.curvature is None else x * self.curvature,)


class RecordedElementwise(Elementwise):
    """Replaces the graph between the `input` and the `output` of an elementwise function."""

    def __init__(self, input: Tensor, output: Tensor) -> None:
        derivatives = compute_derivatives(output, input)
        self.slope, self.curvature = (t if t is None else t.to(input.dtype) for t in derivatives)  # type: ignore[assignment]
        self._output = output.detach().to(input.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return vars(self).pop("_output")


class GatedElementwise(DerivativeRule):
    """y = f(x) ⊙ u, as in SwiGLU and GeGLU, from the rule that computed f(x)."""

    def __init__(self, activation: Elementwise, activated: Tensor) -> None:
        self.slope, self.curvature = activation.slope, activation.curvature
        self.activated = activated.detach()

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        self.gated_slope = self.slope * u
        self.curvature = None if self.curvature is None else self.curvature * u
        return self.activated * u

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        return self.add_vjp(cotangent, (None, None))

    def add_vjp(self, cotangent: Tensor, terms: OptionalTensors) -> OptionalTensors:
        return (
            accumulate_product(terms[0], cotangent, self.gated_slope),
            accumulate_product(terms[1], cotangent, self.activated),
        )

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        self.slope = self.slope * cotangent
        self.curvature = None if self.curvature is None else self.curvature.mul_(cotangent)

    def jvp(self, x: Tensor | None, u: Tensor | None) -> Tensor | None:
        result = None if x is None else x * self.gated_slope
        return result if u is None else accumulate_product(result, u, self.activated)

    def hvp(self, output_tangent: Tensor, x: Tensor | None, u: Tensor | None) -> OptionalTensors:
        x_term = None if u is None else u * self.slope
        if x is None:
            return x_term, None
        if self.curvature is not None:
            x_term = accumulate_product(x_term, x, self.curvature)
        return x_term, x * self.slope


@dataclass(frozen=True)
class _ActivationCall:
    rule: Elementwise
    x: Tensor
    x_version: int


def apply_elementwise(dispatcher: RuleDispatcher, rule: Elementwise, input: Tensor) -> Tensor:
    output = dispatcher.apply(rule, input)
    dispatcher.annotate(output, _ActivationCall(rule, input, get_version(input)))
    return output


def multiply(dispatcher: RuleDispatcher, input: Any, other: Any) -> Any:
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        return NotImplemented
    for activated, gate in (input, other), (other, input):
        call = dispatcher.get_annotation(activated, _ActivationCall)
        if (
            call is not None
            and call.x_version == get_version(call.x)
            and gate.requires_grad
            and (gate.shape, gate.dtype) == (activated.shape, activated.dtype)
        ):
            return dispatcher.apply(GatedElementwise(call.rule, activated), call.x, gate)
    return NotImplemented


def compute_derivatives(y: Tensor, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return f′(x) and f″(x), from the graph of an elementwise y = f(x)."""
    ones = y.new_ones(()).expand(y.shape)
    (slope,) = run_backward([y], [x], [ones], create_graph=True)
    assert slope is not None
    return slope.detach(), run_backward([slope], [x], [ones.to(slope.dtype)])[0]


def relu(dispatcher: RuleDispatcher, input: Tensor, inplace: bool = False) -> Any:
    if not dispatcher.should_apply(input.numel()):
        return NotImplemented
    if inplace and get_view_base(input) is not None:
        # Autograd copies the whole base in each pass through an in-place operation on a view.
        return NotImplemented
    dispatcher.signatures.add((ReLU, inplace))
    return ReLU.apply(input, inplace)


def create_elementwise_handler(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def handle(
        dispatcher: RuleDispatcher, input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any
    ) -> Any:
        if args or not dispatcher.should_apply(input.numel()):
            return NotImplemented
        output = apply_elementwise(dispatcher, Elementwise(lambda x: function(x, **kwargs)), input)
        return input.copy_(output) if inplace else output

    return handle
