"""Embedding tables. The rule adds to the rows in use, where autograd allocates a whole table."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from talweg.hvp.graph import OptionalTensors
from talweg.hvp.rules.base import DerivativeRule
from talweg.hvp.rules.dispatcher import RuleDispatcher

_MIN_TABLE_ELEMENTS = 1 << 20


class Embedding(DerivativeRule):
    """y = W[indices]. As in torch, the row `padding_index` is a constant."""

    include_second_order = False

    def __init__(self, indices: Tensor, padding_index: int | None) -> None:
        self.indices = indices
        self.is_padding = None if padding_index is None else (indices == padding_index)[..., None]

    def forward(self, weight: Tensor) -> Tensor:
        self.shape = weight.shape
        return F.embedding(self.indices, weight)

    def _mask(self, rows: Tensor) -> Tensor:
        return rows if self.is_padding is None else rows.masked_fill(self.is_padding, 0)

    def _add_rows(self, table: Tensor, cotangent: Tensor, scale: float = 1.0) -> Tensor:
        rows = self._mask(cotangent).reshape(-1, self.shape[1])
        return table.index_add_(0, self.indices.flatten(), rows, alpha=scale)

    def vjp(self, cotangent: Tensor, required: Sequence[bool]) -> OptionalTensors:
        table = self._add_rows(cotangent.new_zeros(self.shape), cotangent) if required[0] else None
        return (table,)

    def add_vjp(self, cotangent: Tensor, terms: OptionalTensors) -> OptionalTensors:
        (accumulator,) = self.accumulators
        if accumulator is None or accumulator.buffer is None:
            return super().add_vjp(cotangent, terms)
        self._add_rows(accumulator.buffer, cotangent, accumulator.scale)
        return terms

    def save_cotangent(self, cotangent: Tensor, input_cotangents: OptionalTensors) -> None:
        pass

    def jvp(self, weight: Tensor) -> Tensor:
        return self._mask(F.embedding(self.indices, weight))

    def hvp(self, output_tangent: Tensor, weight: Tensor) -> OptionalTensors:
        return (None,)


def embedding(
    dispatcher: RuleDispatcher,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    **gradient_options: Any,
) -> Any:
    if not dispatcher.should_apply(weight.numel(), _MIN_TABLE_ELEMENTS) or max_norm is not None:
        return NotImplemented
    padding_index = None if padding_idx is None else padding_idx % len(weight)
    # A copy, since nothing would detect a later change of the indices in place.
    return dispatcher.apply(Embedding(input.clone(), padding_index), weight)
