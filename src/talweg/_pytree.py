"""Traversal of the tensors in nested containers, such as batches and state dicts."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(
    function: Callable[[Tensor], Any], batch: Any, *, other: Callable[[Any], Any] | None = None
) -> Any:
    """Return a copy of `batch` with `function` applied to tensors, and `other` to other leaves."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, PackedSequence):
        # Its lengths must stay on the CPU.
        data = function(batch.data)
        return batch._replace(data=data).to(data.device)
    if isinstance(batch, list | tuple):
        parts = [map_tensors(function, part, other=other) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    if isinstance(batch, Mapping):
        mapped: Any = copy.copy(batch) if hasattr(batch, "__setitem__") else {}
        for key, part in batch.items():
            mapped[key] = map_tensors(function, part, other=other)
        return mapped
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        mapped = copy.copy(batch)
        for field in dataclasses.fields(batch):
            part = map_tensors(function, getattr(batch, field.name), other=other)
            object.__setattr__(mapped, field.name, part)
        return mapped
    if hasattr(batch, "stores") and hasattr(batch, "apply"):
        # torch-geometric's graphs, whose `apply` works in place.
        return copy.copy(batch).apply(function)
    return batch if other is None else other(batch)


def collect_tensors(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def append_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(append_tensor, batch)
    return tensors
