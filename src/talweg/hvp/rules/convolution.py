"""Convolutions.

Autograd's double backward computes a weight's term by convolving with an image-sized kernel, which
no library is tuned for. The ordinary backward kernels compute the same thing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from talweg._torch_compat import get_version
from talweg.hvp.graph import OptionalTensors
from talweg.hvp.rules.base import DerivativeRule, accumulate
from talweg.hvp.rules.dispatcher import RuleDispatcher


class Convolution(DerivativeRule):
    """y = x ∗ W + b."""

    def __init__(self, *geometry: Any, output: Tensor | None = None) -> None:
        """The arguments of `torch.convolution` that follow the bias, and y if it is known."""
        self.geometry, self._output = geometry, output

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.x, self.weight = _to_channels_last(x), _to_channels_last(weight)
        y, self._output = self._output, None
        y = self._convolve(self.x, self.weight, bias) if y is None else y
        self.channel_count = y.shape[1]
        return y

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(x, weight, bias, *self.geometry)

    def _run_backward(
        self, cotangent: Tensor, x: Tensor, weight: Tensor, required: Sequence[bool]
    ) -> OptionalTensors:
        terms = torch.ops.aten.convolution_backward.default(
            cotangent, x, weight, [self.channel_count], *self.geometry, required
        )
        return [term if needed else None for term, needed in zip(terms, required, strict=True)]

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        return self._run_backward(_to_channels_last(cotangent), self.x, self.weight, required)

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        self.cotangent = _to_channels_last(cotangent)

    def jvp(self, x: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
        if weight is None and (x is None or bias is not None):
            weight = torch.zeros_like(self.weight)
        result = None if weight is None else self._convolve(self.x, weight, bias)
        return result if x is None else accumulate(result, self._convolve(x, self.weight, None))

    def hvp(
        self, output_tangent: Tensor, x: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> OptionalTensors:
        if not (self.include_cross_terms and all(self.needs_input_grad[:2])):
            return None, None, None
        self._weight_tangent = weight
        if x is None:
            return None, None, None
        return self._run_backward(self.cotangent, x, self.weight, (False, True, False))

    def add_deferred_terms(self, terms: OptionalTensors) -> OptionalTensors:
        if (weight := vars(self).pop("_weight_tangent", None)) is None:
            return terms
        x_term = self._run_backward(self.cotangent, self.x, weight, (True, False, False))[0]
        return x_term, *terms[1:]


@dataclass(frozen=True)
class _ConvolutionCall:
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: tuple[Any, ...]
    x_version: int


def _to_channels_last(images: Tensor) -> Tensor:
    """oneDNN and tensor cores use this layout, and would convert any other in each call."""
    if images.ndim == 4 and images.dtype == (torch.float32 if images.is_cpu else torch.bfloat16):
        # Unlike contiguous(), this also sets the strides of images with one channel.
        return images.to(memory_format=torch.channels_last)
    return images


def convolution(
    dispatcher: RuleDispatcher,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    output_padding: Any = None,
) -> Any:
    if input.ndim != weight.ndim or not dispatcher.should_apply(input.numel()):
        return NotImplemented

    def expand_sizes(size: Any) -> list[int]:
        sizes = [size] if isinstance(size, int) else list(size)
        return sizes * ((weight.ndim - 2) // len(sizes))

    if isinstance(padding, str):
        spans = [
            step * (size - 1)
            for step, size in zip(expand_sizes(dilation), weight.shape[2:], strict=True)
        ]
        if padding == "same" and any(span % 2 for span in spans):
            return NotImplemented
        padding = [span // 2 for span in spans] if padding == "same" else 0
    transposed = output_padding is not None
    geometry = (
        *(expand_sizes(stride), expand_sizes(padding), expand_sizes(dilation)),
        *(transposed, expand_sizes(output_padding or 0), groups),
    )
    rule = Convolution(*geometry)
    output = dispatcher.apply(rule, input, weight, bias, dtype=dispatcher.matmul_dtype)
    if not transposed:
        call = _ConvolutionCall(input, weight, bias, geometry, get_version(input))
        dispatcher.annotate(output, call)
    return output


def transposed_convolution(
    dispatcher: RuleDispatcher,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    return convolution(
        dispatcher,
        input,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        output_padding=output_padding,
    )


def fold_scale(dispatcher: RuleDispatcher, output: Tensor, scale: Tensor, shift: Tensor) -> Any:
    """Return scale·output + shift by channel as one convolution, if `output` is a convolution's.

    The derivatives of the scaling are then taken on the small kernel and not on the images.
    """
    call = dispatcher.get_annotation(output, _ConvolutionCall)
    if call is None or call.x_version != get_version(call.x):
        return NotImplemented
    weight = call.weight * scale.view(-1, *[1] * (call.weight.ndim - 1))
    bias = shift if call.bias is None else shift + call.bias * scale
    shape = (-1, *[1] * (output.ndim - 2))
    with torch.no_grad():
        scaled = torch.addcmul(shift.view(shape), output, scale.view(shape)).to(output.dtype)
    rule = Convolution(*call.geometry, output=scaled)
    return dispatcher.apply(rule, call.x, weight, bias, dtype=output.dtype)
