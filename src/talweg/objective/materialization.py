"""Batches read once, so that a loader that shuffles or augments defines a fixed function."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from talweg._pytree import collect_tensors, map_tensors
from talweg.errors import CapacityError, InputError
from talweg.memory import count_bytes, format_gigabytes, get_free_memory
from talweg.objective.loaders import preserve_loader_state

# An iterable without a length may never end.
MAX_UNSIZED_BATCHES = 10_000


class MaterializedBatches(Sequence[Any]):
    """A loader's batches: in memory up to `memory` bytes, and in temporary files after that."""

    def __init__(self, batches: Iterable[Any], memory: float, seed: int) -> None:
        self._batches: list[Any] = []
        self._directory: tempfile.TemporaryDirectory[str] | None = None
        length = get_known_length(batches)
        with preserve_loader_state(batches, seed) as loader:
            for index, batch in enumerate(loader):
                if length is None and index == MAX_UNSIZED_BATCHES:
                    raise InputError(
                        f"The batches have no length and go on past {MAX_UNSIZED_BATCHES:,}. "
                        "Pass a part of them, as in list(itertools.islice(batches, 100))."
                    )
                # A loader may reuse one buffer, or yield views of a whole dataset.
                batch = map_tensors(Tensor.clone, batch)
                size = count_bytes(collect_tensors(batch))
                memory -= size
                remaining_bytes = size * max((length or 0) - index, 1)
                self._batches.append(
                    batch if memory >= 0 else self._spill_batch(batch, remaining_bytes)
                )

    def _spill_batch(self, batch: Any, remaining_bytes: int) -> "_SpilledBatch":
        if self._directory is None:
            self._directory = tempfile.TemporaryDirectory(prefix="talweg-batches-")
        if remaining_bytes > (free := shutil.disk_usage(self._directory.name).free):
            raise CapacityError(
                f"Caching the batches needs {format_gigabytes(remaining_bytes)} of "
                "temporary files, and "
                f"{format_gigabytes(free)} is free. Use fewer batches, or point TMPDIR "
                "at a larger disk."
            )
        path = Path(self._directory.name, f"{len(self._batches)}.pt")
        torch.save(batch, path)
        return _SpilledBatch(path)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        batch = self._batches[index]
        return batch.load() if isinstance(batch, _SpilledBatch) else batch


@dataclass(frozen=True)
class _SpilledBatch:
    path: Path

    def load(self) -> Any:
        # A batch may be any object. This process wrote the file, in a private directory.
        return torch.load(self.path, weights_only=False)


@dataclass(frozen=True)
class PaddingBatch:
    """Zero-weight batch that keeps the number of collective calls equal across ranks."""

    batch: Any


class PaddedBatches(Sequence[Any]):
    """`batches`, extended to `length` with PaddingBatch items."""

    def __init__(self, batches: Sequence[Any], length: int) -> None:
        if not batches:
            raise InputError("Each rank needs at least one batch to run an FSDP2 model.")
        self._batches, self._length = batches, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        is_real = range(self._length)[index] < len(self._batches)
        return self._batches[index] if is_real else PaddingBatch(self._batches[0])


def materialize_batches(
    batches: Iterable[Any], *, memory: float | None = None, seed: int = 0
) -> Sequence[Any]:
    """Return batches that are the same on every pass. Lists and tuples already are."""
    if isinstance(batches, list | tuple | MaterializedBatches | PaddedBatches):
        return batches
    if memory is None:
        memory = get_free_memory(torch.device("cpu")) / 8
    return MaterializedBatches(batches, memory, seed)


def get_known_length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over a stream has __len__, but no length.
        return None
