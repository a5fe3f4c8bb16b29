"""Writing an Averager's PowerEMA profiles to a snapshot directory."""

import os
import shutil
import uuid
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from talweg.averaging.rules import PowerEMA
from talweg.averaging.rules.base import check_integer, is_fraction
from talweg.averaging.state import AverageState
from talweg.averaging.tensors import strip_wrappers
from talweg.distributed.communicator import Communicator
from talweg.distributed.shards import clone_from_real_shard, gather_full_tensors
from talweg.errors import InputError
from talweg.memory import count_bytes, format_gigabytes
from talweg.storage.snapshots import SnapshotHeader, SnapshotSeries, write_snapshot

# The writer that most recently began to write in each directory.
_active_writers = weakref.WeakValueDictionary[Path, "SnapshotWriter"]()


class SnapshotWriter:
    """All ranks make the same calls, and rank 0 writes."""

    def __init__(
        self,
        model: nn.Module,
        state: AverageState,
        rule: PowerEMA,
        directory: str | os.PathLike[str],
        *,
        interval: float | None,
        total_steps: int | None,
        distributed: bool,
    ) -> None:
        if interval is not None and is_fraction(interval):
            if total_steps is None:
                raise InputError(f"snapshot_every={interval} is a fraction: pass total_steps= too.")
            interval = max(round(interval * total_steps), 1)
        self._interval = check_integer("snapshot_every", interval, 1)
        self.directory = Path(directory).expanduser().resolve()
        self._model, self._state, self._total_steps = model, state, total_steps
        self._relative_stds = tuple(np.ravel(rule.relative_stds).tolist())
        self._communicator = Communicator(distributed)
        self._ids: list[str] = []
        self._last_step = 0
        self._has_checked_directory = False
        state.track_statistics()
        averaged, unaveraged, _ = self._partition_state_dict()
        self.directory.mkdir(parents=True, exist_ok=True)
        if total_steps is not None and self._communicator.rank == 0:
            self._check_disk_space(averaged, unaveraged, total_steps)

    def is_due(self, step: int) -> bool:
        return step % self._interval == 0 or step == self._total_steps

    def write(self, step: int) -> bool:
        """Store the profiles, whose newest sample is from `step`. Return False if that is done."""
        if step <= self._last_step:
            return False
        averaged, unaveraged, aliases = self._partition_state_dict()
        originals = self._state.get_tensors().originals
        profiles = [
            {
                name: gather_full_tensors(clone_from_real_shard(value, originals[name]))
                for name, value in mean.iterate_values()
                if name in averaged
            }
            for mean in self._state.means
        ]
        live, unaveraged = gather_full_tensors((averaged, unaveraged))
        snapshot_id = self._communicator.all_gather_object(uuid.uuid4().hex)[0]
        header = SnapshotHeader(snapshot_id, step, self._relative_stds)
        with self._communicator.propagate_errors():
            try:
                if self._communicator.rank == 0:
                    self._set_aside_other_runs()
                    write_snapshot(
                        self.directory,
                        header,
                        profiles=profiles,
                        live=live,
                        unaveraged=unaveraged,
                        aliases=aliases,
                    )
            except OSError as error:
                # A missing snapshot only coarsens the fit, so it must not end the training run.
                warnings.warn(f"The snapshot of step {step} failed: {error}", stacklevel=4)
        self._ids.append(snapshot_id)
        self._last_step = step
        return True

    def get_position(self) -> str:
        """Return this run's snapshot ids as one string, which a sharded checkpoint keeps whole."""
        return " ".join([str(self._last_step), *self._ids])

    def resume(self, position: str | None) -> None:
        last_step, *self._ids = (position or "0").split()
        self._last_step, self._has_checked_directory = int(last_step), False

    def _set_aside_other_runs(self) -> None:
        """Snapshots of another run, or past the resumed checkpoint, are of another trajectory."""
        if self._has_checked_directory and _active_writers.get(self.directory) is not self:
            raise InputError(
                f"Another Averager writes to {self.directory}. Each needs its own directory."
            )
        if not self._has_checked_directory:
            _active_writers[self.directory] = self
            target = SnapshotSeries(self.directory).set_aside_except(set(self._ids))
            self._has_checked_directory = True
            if target and not self._ids:
                warnings.warn(
                    f"{self.directory} held the snapshots of another run, which are now in "
                    f"{target}. To continue a run, call load_state_dict before the first step.",
                    stacklevel=5,
                )

    def _partition_state_dict(self) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, str]]:
        """Return the model's averaged tensors, its other tensors, and the aliases of tied ones."""
        originals = self._state.get_tensors().originals
        averaged = {name: originals[name] for name in self._state.averaged_names}
        stored_names = {id(tensor): name for name, tensor in averaged.items()}
        unaveraged, aliases = {}, {}
        state_dict = self._model.state_dict(keep_vars=True)
        entries = {strip_wrappers(name): value for name, value in state_dict.items()}
        for name, value in entries.items():
            if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
                raise InputError(f"Snapshots store dense tensors only, and {name!r} is not one.")
            if name in averaged:
                continue
            if (stored_name := stored_names.setdefault(id(value), name)) == name:
                unaveraged[name] = value
            else:
                aliases[name] = stored_name
        if missing := averaged.keys() - entries.keys():
            raise InputError(f"Snapshots need {min(missing)!r} in the model's state_dict().")
        return averaged, unaveraged, aliases

    def _check_disk_space(
        self, averaged: Mapping[str, Tensor], unaveraged: Mapping[str, Tensor], total_steps: int
    ) -> None:
        snapshot_size = len(self._relative_stds) * sum(
            tensor.numel() * torch.promote_types(tensor.dtype, torch.float32).itemsize
            for tensor in averaged.values()
        )
        count = -(-total_steps // self._interval)
        # Existing snapshots are those of the run that is about to be resumed.
        remaining_count = max(count - len(SnapshotSeries(self.directory).headers), 0)
        model_size = count_bytes([*averaged.values(), *unaveraged.values()])
        required = remaining_count * snapshot_size + model_size
        if required > (free := shutil.disk_usage(self.directory).free):
            warnings.warn(
                f"{remaining_count} snapshots need {format_gigabytes(required)}, but "
                f"{self.directory} has {format_gigabytes(free)} free. Increase snapshot_every.",
                stacklevel=4,
            )
