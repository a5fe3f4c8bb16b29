"""Accumulators of weight samples.

A sample's validity and the sample count are tensors on the device, so adding a sample never
synchronises the host with a GPU.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from talweg.averaging.kernels import ConditionalLerp
from talweg.averaging.tensors import TensorGroup


class Mean(ABC):
    """A mean of samples of `groups`, stored on `device`, or by default on each group's device."""

    def __init__(self, groups: Sequence[TensorGroup], device: torch.device | None) -> None:
        self.groups = groups
        self._buffers = [self._allocate_buffer(group, device or group.device) for group in groups]
        first = self._buffers[0]
        dtype = torch.float32 if first.is_mps else torch.float64
        self.count = torch.zeros((), dtype=dtype, device=first.device)
        # The bounds on `count` that the host knows without reading it.
        self._min_count = self._max_count = 0

    def add_sample(self, sample: Sequence[Tensor], is_valid: Tensor, step: int) -> None:
        """Add one vector for each group if `is_valid`."""
        self._accumulate(sample, is_valid, step)
        self.count += is_valid.to(self.count.device)
        self._max_count += 1

    def count_exceeds(self, threshold: int) -> bool:
        """Synchronises with the device only if the known bounds do not decide it."""
        if self._min_count <= threshold < self._max_count:
            self._min_count = self._max_count = int(self.count)
        return self._min_count > threshold

    def get_counters(self) -> dict[str, Any]:
        return {"count": int(self.count)}

    def set_counters(self, counters: Mapping[str, Any]) -> None:
        self.count.fill_(counters["count"])
        self._min_count = self._max_count = counters["count"]

    @abstractmethod
    def get_rows(self) -> list[dict[str, Tensor]]:
        """Return views of the stored tensors. To restore them, call `set_counters` first."""

    @abstractmethod
    def iterate_values(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the mean of each tensor. `count` must be positive."""

    @abstractmethod
    def _accumulate(self, sample: Sequence[Tensor], is_valid: Tensor, step: int) -> None: ...

    @abstractmethod
    def _allocate_buffer(self, group: TensorGroup, device: torch.device) -> Tensor: ...

    def clear(self) -> None:
        for tensor in (self.count, *self._buffers):
            tensor.zero_()
        self._min_count = self._max_count = 0

    def _unflatten(self, vectors: Sequence[Tensor]) -> dict[str, Tensor]:
        pairs = zip(self.groups, vectors, strict=True)
        return {name: view for group, vector in pairs for name, view in group.unflatten(vector)}


class RunningMean(Mean):
    """m ← m + w·(x − m), with w = `compute_weight(count, step)`."""

    def __init__(
        self,
        groups: Sequence[TensorGroup],
        device: torch.device | None,
        compute_weight: Callable[[Tensor, int], Tensor] = lambda count, _: count.reciprocal(),
    ) -> None:
        super().__init__(groups, device)
        self._compute_weight = compute_weight
        self._copied_indices: list[int] = []
        averaged_indices = defaultdict(list)
        for index, group in enumerate(groups):
            if group.is_averaged:
                averaged_indices[group.dtype, group.device].append(index)
            else:
                self._copied_indices.append(index)
        self._averaged_indices = list(averaged_indices.values())

    def _accumulate(self, sample: Sequence[Tensor], is_valid: Tensor, step: int) -> None:
        self._update_buffers(sample, is_valid, self._compute_weight(self.count + 1, step))

    def _update_buffers(self, sample: Sequence[Tensor], is_valid: Tensor, weight: Tensor) -> None:
        buffers, lerp = self._buffers, ConditionalLerp(weight, is_valid)
        for indices in self._averaged_indices:
            lerp([buffers[index] for index in indices], [sample[index] for index in indices])
        for index in self._copied_indices:
            buffer, device = buffers[index], buffers[index].device
            torch.where(is_valid.to(device), sample[index].to(device), buffer, out=buffer)

    def get_rows(self) -> list[dict[str, Tensor]]:
        return [self._unflatten(self._buffers)]

    def iterate_values(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._unflatten(self._buffers).items())

    def _allocate_buffer(self, group: TensorGroup, device: torch.device) -> Tensor:
        return torch.zeros(group.numel, dtype=group.mean_dtype, device=device)
