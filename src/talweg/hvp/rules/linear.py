"""Linear layers. The rule accumulates each matrix product in place, where autograd allocates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.hvp.graph import OptionalTensors
from talweg.hvp.rules.base import DerivativeRule, accumulate
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.hvp.rules.logits import annotate_logits
from talweg.hvp.rules.matmul import add_matmul, add_weight_term

_MIN_MULTIPLICATIONS = 1 << 22


class Linear(DerivativeRule):
    """y = x·Wᵀ + b, or x·W + b if `is_transposed`, for a two-dimensional x.

    W is cast where it is used, so the graph holds no copy of it in another dtype.
    """

    uncast_inputs = (1,)

    def __init__(self, is_transposed: bool) -> None:
        self.is_transposed = is_transposed

    def _orient(self, weight: Tensor) -> Tensor:
        """Return `weight` with shape (out_features, in_features)."""
        weight = self.cast(weight)
        return weight.T if self.is_transposed else weight

    def _add_weight_term(self, total: Tensor | None, cotangent: Tensor, x: Tensor) -> Tensor | None:
        left, right = (x.T, cotangent) if self.is_transposed else (cotangent.T, x)
        return add_weight_term(self.accumulators[1], total, left, right)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.weight, self.row_count = weight, len(x)
        if self.needs_input_grad[1]:
            self.x = x
        return add_matmul(None, x, self._orient(weight).T, bias)

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        return self._add_vjp(cotangent, [None] * 3, required)

    def add_vjp(self, cotangent: Tensor, terms: OptionalTensors) -> OptionalTensors:
        return self._add_vjp(cotangent, terms, self.needs_input_grad)

    def _add_vjp(
        self, cotangent: Tensor, terms: OptionalTensors, required: Sequence[bool]
    ) -> OptionalTensors:
        x, weight, bias = terms
        return (
            add_matmul(x, cotangent, self._orient(self.weight)) if required[0] else None,
            self._add_weight_term(weight, cotangent, self.x) if required[1] else None,
            accumulate(bias, cotangent.sum(0)) if required[2] else None,
        )

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        if self._has_cross_terms:
            self.cotangent = cotangent

    @property
    def _has_cross_terms(self) -> bool:
        is_bilinear = all(self.needs_input_grad[:2])
        return is_bilinear and self.include_second_order and self.include_cross_terms

    def jvp(self, x: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        result = None
        if weight is not None:
            result, bias = add_matmul(None, self.x, self._orient(weight).T, bias), None
        if x is not None:
            return add_matmul(result, x, self._orient(self.weight).T, bias)
        return result if bias is None else bias.expand(self.row_count, -1)  # type: ignore[return-value]

    def hvp(
        self, output_tangent: Tensor, x: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> OptionalTensors:
        if not self._has_cross_terms:
            return None, None, None
        self._weight_tangent = weight
        return None, None if x is None else self._add_weight_term(None, self.cotangent, x), None

    def add_deferred_terms(self, terms: OptionalTensors) -> OptionalTensors:
        if (weight := vars(self).pop("_weight_tangent", None)) is None:
            return terms
        return add_matmul(None, self.cotangent, self._orient(weight)), *terms[1:]


def linear(
    dispatcher: RuleDispatcher,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    is_transposed: bool = False,
) -> Any:
    if weight.ndim != 2 or not input.is_floating_point() or not input.numel():
        return NotImplemented
    out_features, in_features = weight.shape[::-1] if is_transposed else weight.shape
    if input.shape[-1:] != (in_features,) or (bias is not None and bias.shape != (out_features,)):
        return NotImplemented
    if not (
        dispatcher.always_apply_linear
        or dispatcher.should_apply(input.numel() * out_features, _MIN_MULTIPLICATIONS)
    ):
        return NotImplemented
    rows = input if input.ndim == 2 else input.reshape(-1, in_features)
    output = dispatcher.apply(
        Linear(is_transposed), rows, weight, bias, dtype=dispatcher.matmul_dtype
    )
    if input.ndim != 2:
        output = output.view(*input.shape[:-1], out_features)
    annotate_logits(dispatcher, output, rows, weight, bias, is_transposed)
    return output


def addmm(
    dispatcher: RuleDispatcher, input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any
) -> Any:
    return NotImplemented if scales else linear(dispatcher, mat1, mat2, input, is_transposed=True)


def matmul(dispatcher: RuleDispatcher, input: Tensor, other: Tensor) -> Any:
    return linear(dispatcher, input, other, is_transposed=True)


class FrozenLinear(torch.autograd.Function):
    """x·Wᵀ for a constant W of another dtype. Autograd would save the cast copy of W."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.nn.functional.linear(x, weight.to(x.dtype)).detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return FrozenLinear.apply(cotangent, ctx.saved_tensors[0].T), None
