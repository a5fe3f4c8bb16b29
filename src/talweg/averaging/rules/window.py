"""The sliding-window mean."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from talweg.averaging.means import Mean
from talweg.averaging.rules.base import Rule
from talweg.averaging.tensors import TensorGroup


@dataclass(frozen=True, repr=False)
class Window(Rule):
    """The uniform mean of the newest `size` samples, the first of them at step `every`."""

    size: int
    every: int | float = 1
    _: KW_ONLY
    start: int | float | None = None

    _stored_fields = ("size", "every", "start")
    _has_optional_start = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce_integer("size", 1)

    def create_means(
        self, groups: Sequence[TensorGroup], device: torch.device | None
    ) -> list[Mean]:
        return [WindowMean(groups, device, self.size)]


class WindowMean(Mean):
    """A ring buffer of samples in their original dtype.

    It has `size + 1` rows. Each sample is written to the spare row, which joins the window only
    if the sample is valid.
    """

    def __init__(
        self, groups: Sequence[TensorGroup], device: torch.device | None, size: int
    ) -> None:
        self._size = size
        super().__init__(groups, device)

    def _accumulate(self, sample: Sequence[Tensor], is_valid: Tensor, step: int) -> None:
        spare_row = (self.count % (self._size + 1)).long().view(1)
        for buffer, vector in zip(self._buffers, sample, strict=True):
            buffer.index_copy_(0, spare_row.to(buffer.device), vector.to(buffer.device)[None])

    def get_rows(self) -> list[dict[str, Tensor]]:
        rows = self._get_newest_indices(self._size)
        return [self._unflatten([buffer[row] for buffer in self._buffers]) for row in rows]

    def iterate_values(self) -> Iterator[tuple[str, Tensor]]:
        rows = self._get_newest_indices(min(int(self.count), self._size))
        for group, buffer in zip(self.groups, self._buffers, strict=True):
            mean = buffer[rows[0]].to(group.mean_dtype, copy=True)
            if group.is_averaged:
                for count, row in enumerate(rows[1:], start=2):
                    mean.lerp_(buffer[row].to(mean.dtype), 1 / count)
            yield from group.unflatten(mean)

    def _allocate_buffer(self, group: TensorGroup, device: torch.device) -> Tensor:
        return torch.zeros(self._size + 1, group.numel, dtype=group.dtype, device=device)

    def _get_newest_indices(self, row_count: int) -> list[int]:
        count = int(self.count)
        return [(count - 1 - age) % (self._size + 1) for age in range(row_count)]
