"""Equivalent forms of the torch functions whose second derivative is missing or wrong."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from talweg._patching import patch_attribute
from talweg._torch_compat import weight_norm
from talweg.hvp.rules.linear import FrozenLinear

RECURRENT_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused operation's second derivative is wrong."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """The fused operation has no second derivative."""
    result = F.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def _embedding(*args: Any, **kwargs: Any) -> Tensor:
    """A sparse gradient has no derivative, and one scaled by frequency is not the loss's."""
    return F.embedding(*args, **{**kwargs, "sparse": False, "scale_grad_by_freq": False})


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """The fused kernels have no second derivative."""
    if not any(isinstance(t, Tensor) and t.requires_grad for t in (*args, *kwargs.values())):
        return F.scaled_dot_product_attention(*args, **kwargs)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


def _disable_recurrent_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    def run_unfused(*args: Any) -> Any:
        """cuDNN's kernel has no second derivative, and oneDNN's recomputes the whole sequence."""
        with (
            patch_attribute(torch.backends.cudnn, "enabled", False),
            patch_attribute(torch.backends.mkldnn, "enabled", False),
        ):
            return function(*args)

    return run_unfused


FIRST_ORDER_SUBSTITUTIONS: dict[Any, Callable[..., Any]] = {
    F.embedding: _embedding,
    # In eval mode, cuDNN's kernel has no first derivative either.
    **{function: _disable_recurrent_kernels(function) for function in RECURRENT_FUNCTIONS},
}
SUBSTITUTIONS: dict[Any, Callable[..., Any]] = {
    **FIRST_ORDER_SUBSTITUTIONS,
    weight_norm: _weight_norm,
    F.hardsigmoid: _hardsigmoid,
    F.scaled_dot_product_attention: _attention,
}


def _frozen_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = FrozenLinear.apply(input, weight)
    return output if bias is None else output + bias


def _frozen_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    return torch.add(beta * input, FrozenLinear.apply(mat1, mat2.T), alpha=alpha)


# Functions that can read a frozen half-precision weight without a float32 copy in the graph, with
# the position of that argument.
FROZEN_WEIGHT_READERS: dict[Any, tuple[int, Callable[..., Tensor]]] = {
    F.linear: (1, _frozen_linear),
    torch.addmm: (2, _frozen_addmm),
    F.embedding: (1, F.embedding),
}
