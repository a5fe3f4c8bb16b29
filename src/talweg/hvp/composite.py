"""Applying one rule to a module that spells an activation or RMSNorm as several operations."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from talweg._torch_compat import get_function_class
from talweg.hvp.graph import iterate_nodes
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.rules.activation import (
    Elementwise,
    GatedElementwise,
    RecordedElementwise,
    ReLU,
    apply_elementwise,
)
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.rules.normalization import RMSNorm

_ELEMENTWISE_NODES = frozenset(
    f"{name}Backward{overload}"
    for name in (
        *("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Pow", "Exp", "Erf", "Sqrt", "ToCopy"),
        *("Tanh", "Sigmoid", "Softplus", "Relu", "Clamp"),
    )
    for overload in (0, 1)
)


@contextmanager
def fuse_composite_modules(
    model: nn.Module, mode: DoubleBackwardMode, dispatcher: RuleDispatcher
) -> Iterator[None]:
    def replace_output(module: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        with mode.suspend():
            if not (
                len(args) == 1
                and type(args[0]) is type(output) is Tensor
                and output.requires_grad
                and output.shape == args[0].shape
                and dispatcher.should_apply(output.numel())
            ):
                return None
            if weights := list(module.parameters()):
                return _fuse_rms_norm(dispatcher, module, args[0], weights[0], output)
            return _fuse_elementwise(dispatcher, args[0], output)

    with ExitStack() as stack:
        for module in filter(_is_candidate, model.modules()):
            stack.enter_context(module.register_forward_hook(replace_output, prepend=True))
        yield


def _is_candidate(module: nn.Module) -> bool:
    return (
        not type(module).__module__.startswith("torch.")
        and next(module.children(), None) is None
        and [parameter.ndim for parameter in module.parameters()] in ([], [1])
    )


def _fuse_elementwise(dispatcher: RuleDispatcher, input: Tensor, output: Tensor) -> Tensor | None:
    """The graph proves that the function is elementwise: it has no other kind of node."""
    if input.grad_fn is None:
        return None
    node_count = 0
    for node in iterate_nodes(output, stop_at=[input.grad_fn]):
        node_count += 1
        is_elementwise = (
            node.name() in _ELEMENTWISE_NODES
            or isinstance(getattr(node, "derivative_rule", None), Elementwise | GatedElementwise)
            or get_function_class(node) is ReLU
        )
        edges = node.next_functions
        if not is_elementwise or any(
            source is input.grad_fn and index != input.output_nr for source, index in edges
        ):
            return None
    if node_count < 2:
        return None
    return apply_elementwise(dispatcher, RecordedElementwise(input, output), input)


def _fuse_rms_norm(
    dispatcher: RuleDispatcher, module: nn.Module, input: Tensor, weight: Tensor, output: Tensor
) -> Tensor | None:
    """Attributes suggest epsilon. The values decide here, and validation checks the derivatives."""
    if weight.shape != input.shape[-1:]:
        return None
    inputs, outputs = (t.detach().reshape(-1, len(weight))[:8] for t in (input, output))
    tolerance = 16 * torch.finfo(input.dtype).eps
    for epsilon in (value for value in vars(module).values() if isinstance(value, float)):
        normalized = F.rms_norm(inputs, weight.shape, eps=epsilon).to(outputs.dtype)
        for offset in (0, 1):
            scale = weight.to(outputs.dtype) + offset if offset else weight
            if torch.allclose(normalized * scale, outputs, rtol=tolerance, atol=0):
                return dispatcher.apply(RMSNorm(epsilon), input, scale, None)
    return None
