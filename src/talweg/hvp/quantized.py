"""Frozen quantized layers, whose graph must not keep a dequantized copy of their weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from talweg.hvp.graph import OptionalTensors, find_custom_functions, iterate_nodes, run_backward
from talweg.hvp.mode import DoubleBackwardMode
from talweg.hvp.numerics import compute_relative_error, create_random_tensors, get_tolerance
from talweg.hvp.rules.base import DerivativeRule
from talweg.hvp.rules.dispatcher import RuleDispatcher


def find_quantized_layers(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None and tensor.ndim > 1 and _is_quantized(tensor):
                yield module
                break


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int32 or (tensor.itemsize == 1 and tensor.dtype != torch.bool)


class ConstantJacobian(DerivativeRule):
    """An affine function, differentiated through the graph from its `input` to its `output`.

    Autograd's double backward would keep each weight that this graph's backward dequantizes.
    """

    include_second_order = False

    def __init__(self, input: Tensor, output: Tensor) -> None:
        self._input_edge, self._output_edge = get_gradient_edge(input), get_gradient_edge(output)
        self._output, self._zeros = output.detach(), output.new_zeros(()).expand(output.shape)

    def forward(self, x: Tensor) -> Tensor:
        return vars(self).pop("_output")

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        terms = run_backward([self._output_edge], [self._input_edge], [cotangent])
        return [None if term is None else term.clone() for term in terms]

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        pass

    def jvp(self, x: Tensor) -> Tensor | None:
        """Jᵀδ is linear in δ, so its derivative by δ along the tangent is the JVP."""
        cotangent = self._zeros.clone().requires_grad_()
        terms = run_backward([self._output_edge], [self._input_edge], [cotangent], True)
        return run_backward(terms, [cotangent], [x])[0]

    def hvp(self, output_tangent: Tensor, x: Tensor) -> OptionalTensors:
        return (None,)


@contextmanager
def fuse_quantized_kernels(layers: Iterable[nn.Module], mode: DoubleBackwardMode) -> Iterator[None]:
    """Apply `ConstantJacobian` to each affine layer that runs a custom `autograd.Function`."""
    dispatcher = RuleDispatcher(mode.leaves.accumulators, mode.leaves.dtype)

    def replace_output(layer: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor | None:
        if mode.recorder or len(args) != 1 or not type(args[0]) is type(output) is Tensor:
            return None
        (input,) = args
        with mode.suspend():
            if not (input.requires_grad and output.requires_grad):
                return None
            nodes = list(iterate_nodes(output, stop_at=[get_gradient_edge(input).node]))
        # A node without sources is a variable, such as a trainable bias.
        if not find_custom_functions(nodes) or not all(node.next_functions for node in nodes):
            return None
        if not _is_affine(layer, input, mode):
            return None
        with mode.suspend():
            return dispatcher.apply(ConstantJacobian(input, output), input)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(replace_output))
        yield


def _is_affine(layer: nn.Module, input: Tensor, mode: DoubleBackwardMode) -> bool:
    """Return whether the layer has one Jacobian at two inputs, and its JVP is the VJP's adjoint."""
    with mode.suspend():
        sample = input.detach()[(slice(2),) * (input.ndim - 1)]
        probes = [sample.clone(), *create_random_tensors([sample], 0)]
    try:
        outputs = [layer.forward(probe.requires_grad_()) for probe in probes]
        with mode.suspend():
            rules = list(map(ConstantJacobian, probes, outputs))
            cotangent, tangent = create_random_tensors([outputs[0], sample], 1)
            (actual,), (expected,) = (rule.vjp(cotangent, [True]) for rule in rules)
            output_tangent = rules[0].jvp(tangent)
            if actual is None or output_tangent is None:
                return False
            tolerance = get_tolerance(torch.bfloat16 if mode.use_bfloat16 else sample.dtype)
            gap = (output_tangent * cotangent).sum() - (actual * tangent).sum()
            return compute_relative_error([actual], [expected]) <= tolerance and bool(
                gap.abs() <= tolerance * actual.norm()
            )
    except RuntimeError:  # The layer may have a fixed input shape.
        return False
