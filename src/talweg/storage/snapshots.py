"""The snapshot directory of a PowerEMA run. Every file is safetensors, written atomically.

snapshot-STEP.safetensors   each profile's averages, and the other tensors that have changed
constants.safetensors       the tensors that are not averaged, as of the first snapshot
last-weights.safetensors    the live values of the averaged tensors at the newest snapshot
"""

import itertools
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from talweg.errors import InputError
from talweg.storage.atomic import write_atomically
from talweg.storage.checkpoints import Checkpoint, LazyTensor, open_checkpoint
from talweg.storage.checkpoints.safetensors_file import write_safetensors

FORMAT = "talweg-snapshot"
VERSION = 1
_PATTERN = "snapshot-*.safetensors"
_CONSTANTS = "constants.safetensors"
_LAST_WEIGHTS = "last-weights.safetensors"

LazyTensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class SnapshotHeader:
    id: str
    step: int
    relative_stds: tuple[float, ...]


@dataclass(frozen=True)
class SnapshotContents:
    """The tensors of one snapshot, by their names in the model's state dict."""

    profiles: list[LazyTensors]
    unaveraged: LazyTensors
    dtypes: dict[str, torch.dtype]
    """The model's dtype for each averaged tensor."""
    aliases: dict[str, str]
    """The other names of tied tensors, each with the name under which it is stored."""

    def create_checkpoint(self, name: str, averaged: LazyTensors) -> Checkpoint:
        """Return the whole model with these values for the averaged tensors."""
        tensors = self.unaveraged | averaged
        tied = {alias: tensors[stored_name] for alias, stored_name in self.aliases.items()}
        return Checkpoint(name, tensors | tied)


class SnapshotSeries:
    """The snapshots in `directory`, oldest first. Only headers are read."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        headers = {path: _read_header(path) for path in directory.glob(_PATTERN)}
        self.headers = dict(sorted(headers.items(), key=lambda item: item[1].step))

    @property
    def steps(self) -> list[int]:
        return [header.step for header in self.headers.values()]

    @property
    def relative_stds(self) -> tuple[float, ...]:
        return next(reversed(self.headers.values())).relative_stds

    def open_profiles(self, path: Path) -> list[LazyTensors]:
        tensors = open_checkpoint(path).tensors
        indices = range(len(self.headers[path].relative_stds))
        return [_select_prefix(tensors, f"profile/{index}/") for index in indices]

    def open_contents(self, path: Path) -> SnapshotContents:
        metadata = _read_metadata(path)
        constants = open_checkpoint(self.directory / _CONSTANTS).tensors
        return SnapshotContents(
            self.open_profiles(path),
            constants | _select_prefix(open_checkpoint(path).tensors, "latest/"),
            {name: getattr(torch, text) for name, text in json.loads(metadata["dtypes"]).items()},
            json.loads(metadata["aliases"]),
        )

    def open_last_weights(self) -> Checkpoint | None:
        """Return the live weights at the newest snapshot, or None if they were not stored."""
        newest, header = next(reversed(self.headers.items()))
        path = self.directory / _LAST_WEIGHTS
        if not path.exists() or _read_metadata(path)["id"] != header.id:
            return None
        tensors = open_checkpoint(path).tensors
        return self.open_contents(newest).create_checkpoint(str(path), tensors)

    def set_aside_except(self, ids: Collection[str]) -> Path | None:
        """Move the snapshots with other ids to a new subdirectory, and return it or None."""
        paths = [path for path, header in self.headers.items() if header.id not in ids]
        if len(paths) == len(self.headers):
            paths += self.directory.glob(_CONSTANTS)
        if not paths:
            return None
        candidates = (self.directory / f"earlier-{number}" for number in itertools.count(1))
        target = next(candidate for candidate in candidates if not candidate.exists())
        target.mkdir()
        for path in [*paths, *self.directory.glob(_LAST_WEIGHTS)]:
            path.rename(target / path.name)
            self.headers.pop(path, None)
        return target


def is_snapshot_directory(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    directory = Path(path).expanduser()
    return (directory / _CONSTANTS).is_file() and any(directory.glob(_PATTERN))


def open_snapshots(directory: str | os.PathLike[str] | SnapshotSeries) -> SnapshotSeries:
    if isinstance(directory, SnapshotSeries):
        return directory
    if not is_snapshot_directory(directory):
        raise InputError(
            f"{directory} is not a snapshot directory: it needs {_CONSTANTS} and {_PATTERN}. "
            "Averager(model, PowerEMA(), snapshot_directory=..., snapshot_every=...) writes one."
        )
    return SnapshotSeries(Path(directory).expanduser())


def write_snapshot(
    directory: Path,
    header: SnapshotHeader,
    *,
    profiles: Sequence[Mapping[str, Tensor]],
    live: Mapping[str, Tensor],
    unaveraged: Mapping[str, Tensor],
    aliases: Mapping[str, str],
) -> None:
    """Add a snapshot. `live` has the model's values of the tensors that `profiles` average."""
    metadata = {"talweg_format": FORMAT, "version": str(VERSION), "id": header.id}
    changed: Mapping[str, Tensor] = {}
    if (directory / _CONSTANTS).exists():
        constants = open_checkpoint(directory / _CONSTANTS).tensors
        changed = {n: t for n, t in unaveraged.items() if not _is_stored(t, constants.get(n))}
    else:
        _write_file(directory / _CONSTANTS, unaveraged, metadata)
    tensors = {f"latest/{name}": tensor for name, tensor in changed.items()}
    for index, profile in enumerate(profiles):
        tensors |= {f"profile/{index}/{name}": tensor for name, tensor in profile.items()}
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in live.items()}
    description = {
        "step": str(header.step),
        "relative_stds": json.dumps(header.relative_stds),
        "dtypes": json.dumps(dtypes),
        "aliases": json.dumps(aliases),
    }
    path = directory / _PATTERN.replace("*", f"{header.step:08d}")
    _write_file(path, tensors, metadata | description)
    _write_file(directory / _LAST_WEIGHTS, live, metadata)


def _is_stored(tensor: Tensor, stored: LazyTensor | None) -> bool:
    return stored is not None and stored.dtype == tensor.dtype and stored.read().equal(tensor.cpu())


def _write_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    with write_atomically(path) as staged:
        write_safetensors(
            staged, {n: LazyTensor.from_tensor(t) for n, t in tensors.items()}, metadata
        )


def _read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged: {error}. Remove it.") from None
    if metadata.get("talweg_format") != FORMAT:
        raise InputError(f"{path} is not a talweg snapshot. Move it out of {path.parent}.")
    if metadata.get("version") != str(VERSION):
        raise InputError(
            f"{path} has format version {metadata.get('version')}, but this talweg reads "
            f"version {VERSION}. A newer talweg may read it."
        )
    return metadata


def _read_header(path: Path) -> SnapshotHeader:
    metadata = _read_metadata(path)
    relative_stds = tuple(json.loads(metadata["relative_stds"]))
    return SnapshotHeader(metadata["id"], int(metadata["step"]), relative_stds)


def _select_prefix(tensors: LazyTensors, prefix: str) -> LazyTensors:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
