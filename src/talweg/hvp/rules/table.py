"""Which of torch's functions have a rule.

A handler takes a `RuleDispatcher` and the function's own arguments, of which at least one requires
a gradient. It returns the function's result, or NotImplemented for a case that it leaves to
autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from talweg.hvp.rules import (
    activation,
    attention,
    convolution,
    cross_entropy,
    embedding,
    linear,
    normalization,
    softmax,
)
from talweg.hvp.rules.dispatcher import RuleDispatcher

_ELEMENTWISE = (F.gelu, F.silu, F.mish, torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid)


def _view(dispatcher: RuleDispatcher, input: Tensor, *shape: Any, **kwargs: Any) -> Any:
    """Convolutions leave their output channels-last, which a model's `view` may not allow."""
    if kwargs or input.is_contiguous() or isinstance(shape[0], torch.dtype):
        return NotImplemented
    return input.reshape(*shape)


RULES: dict[Any, Callable[..., Any]] = {
    F.linear: linear.linear,
    torch.addmm: linear.addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, torch.mm, Tensor.mm), linear.matmul),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), convolution.convolution),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        convolution.transposed_convolution,
    ),
    F.embedding: embedding.embedding,
    F.batch_norm: normalization.batch_norm,
    F.group_norm: normalization.group_norm,
    F.rms_norm: normalization.rms_norm,
    F.layer_norm: normalization.layer_norm,
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), activation.relu),
    **{function: activation.create_elementwise_handler(function) for function in _ELEMENTWISE},
    **dict.fromkeys((torch.mul, Tensor.mul), activation.multiply),
    **dict.fromkeys((F.softmax, torch.softmax, Tensor.softmax), softmax.softmax),
    F.cross_entropy: cross_entropy.cross_entropy,
    F.scaled_dot_product_attention: attention.attention,
    Tensor.view: _view,
}
