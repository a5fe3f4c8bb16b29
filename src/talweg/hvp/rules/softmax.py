"""Softmax. The Jacobian of p = softmax(x) is the symmetric matrix diag(p) − p·pᵀ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from talweg._torch_compat import compute_softmax_vjp, safe_softmax
from talweg.hvp.graph import OptionalTensors
from talweg.hvp.rules.base import DerivativeRule
from talweg.hvp.rules.dispatcher import RuleDispatcher


class Softmax(DerivativeRule):
    def __init__(self, dim: int, is_masked: bool = False) -> None:
        self.dim, self.is_masked = dim, is_masked

    def forward(self, x: Tensor) -> Tensor:
        # Attention returns zeros, not NaN, for a fully masked row.
        self.probabilities = (safe_softmax if self.is_masked else torch.softmax)(x, self.dim)
        return self.probabilities

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        return (self.jvp(cotangent),)

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        self.centered = cotangent - (cotangent * self.probabilities).sum(self.dim, keepdim=True)

    def jvp(self, x: Tensor) -> Tensor:
        return compute_softmax_vjp(x, self.probabilities, self.dim)

    def hvp(self, output_tangent: Tensor, x: Tensor) -> OptionalTensors:
        term = output_tangent * self.centered
        return (term.addcmul_(self.probabilities, term.sum(self.dim, keepdim=True), value=-1),)


def softmax(
    dispatcher: RuleDispatcher,
    input: Tensor,
    dim: int | None = None,
    dtype: Any = None,
    _stacklevel: int = 3,
) -> Any:
    if dim is None or not dispatcher.should_apply(input.numel()):
        return NotImplemented
    return dispatcher.apply(Softmax(dim), input, dtype=dtype)
