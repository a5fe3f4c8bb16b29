"""What `advise` compares: a run's checkpoints, or EMAs reconstructed from its snapshots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from talweg.analysis.weights import open_unaliased
from talweg.averaging.reconstruction import MAX_FIT_ERROR, reconstruct_ema
from talweg.storage.checkpoints import (
    Checkpoint,
    LazyTensor,
    Source,
    Sources,
    find_checkpoints,
    shorten_labels,
)
from talweg.storage.checkpoints.finding import check_single_series
from talweg.storage.snapshots import is_snapshot_directory, open_snapshots

RELATIVE_STDS = (0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25)
# Checkpoints up to this total size are read once, instead of once for each mean.
_MAX_CACHED_BYTES = 32e6


@dataclass(frozen=True)
class Entry:
    name: str
    source: Source
    checkpoint: Checkpoint
    relative_std: float | None = None
    """Set if `checkpoint` is a reconstructed EMA."""


def load_entries(sources: Sources, model: nn.Module, key: str | None) -> list[Entry]:
    """Open the checkpoints, oldest first. Snapshots give their EMAs, then the last weights."""
    if (directory := find_snapshot_directory(sources)) is not None:
        return _reconstruct_emas(directory)
    paths = find_checkpoints(sources)
    check_single_series(paths)
    checkpoints = [open_unaliased(source, model, key) for source in paths]
    _cache_if_small(checkpoints)
    return list(map(Entry, shorten_labels(checkpoints), paths, checkpoints))


def find_snapshot_directory(sources: Sources) -> Path | None:
    source = sources[0] if isinstance(sources, list | tuple) and len(sources) == 1 else sources
    return Path(str(source)) if is_snapshot_directory(source) else None


def _reconstruct_emas(directory: Path) -> list[Entry]:
    series, entries = open_snapshots(directory), []
    for relative_std in sorted({*RELATIVE_STDS, *series.relative_stds}):
        result = reconstruct_ema(series, relative_std=relative_std)
        if result.fit_error <= MAX_FIT_ERROR:
            name = f"the run with relative_std={relative_std:g}"
            entries.append(Entry(name, directory, result.checkpoint, relative_std))
    name, baseline = f"the weights of step {series.steps[-1]}", series.open_last_weights()
    if baseline is None:
        # The run was killed between writing its last snapshot and its last weights.
        shortest = min(series.relative_stds)
        name = f"the stored EMA with relative_std={shortest:g}"
        baseline = reconstruct_ema(series, relative_std=shortest).checkpoint
    return [*entries, Entry(name, directory, baseline)]


def _cache_if_small(checkpoints: Sequence[Checkpoint]) -> None:
    tensors = (tensor for checkpoint in checkpoints for tensor in checkpoint.tensors.values())
    if sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors) <= _MAX_CACHED_BYTES:
        for checkpoint in checkpoints:
            checkpoint.tensors = {
                name: LazyTensor.from_tensor(tensor.read().clone())
                for name, tensor in checkpoint.tensors.items()
            }
