"""Any weighted mean of a run's checkpoints, loaded into the model or written to a file."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from talweg.analysis.advice.loading import Entry
from talweg.analysis.advice.result import Weights
from talweg.averaging.batchnorm import derive_refresh_objective
from talweg.averaging.checkpoints import write_checkpoint_mean
from talweg.averaging.checkpoints.mean import compute_checkpoint_mean
from talweg.averaging.checkpoints.statistics import (
    find_layers_with_changing_statistics,
    recalibrate_statistics,
)
from talweg.objective import Objective
from talweg.storage.checkpoints import (
    Checkpoint,
    check_output,
    load_weights,
    preserve_weights,
    save_weights,
)

# The checkpoints with a nonzero coefficient, each with that coefficient.
Members = tuple[tuple[Checkpoint, float], ...]


class CheckpointCombiner:
    """Builds means on demand, and caches only their BatchNorm statistics."""

    def __init__(
        self,
        objective: Objective,
        entries: Sequence[Entry],
        batchnorm_data: Iterable[Any] | Objective,
        lora_rank: int | None,
    ) -> None:
        self.model, self.checkpoints = objective.model, [entry.checkpoint for entry in entries]
        self._inputs, self._lora_rank = [entry.source for entry in entries], lora_rank
        if self.checkpoints[-1].adapter is not None:
            # Raises now, and not after all the scoring, if these adapters have no exact mean.
            compute_checkpoint_mean(self.checkpoints, [1.0] * len(entries), exact_adapters=True)
        self._emas = {entry.checkpoint for entry in entries if entry.relative_std is not None}
        self.batchnorm_layers = find_layers_with_changing_statistics(self.model, self.checkpoints)
        self._batchnorm_objective = None
        if self.batchnorm_layers:
            self._batchnorm_objective = derive_refresh_objective(objective, batchnorm_data)
        self._statistics: dict[Members, dict[str, Tensor]] = {}

    def retain(self, indices: Iterable[int]) -> None:
        """Drop all other checkpoints. Later `weights` have one entry for each of these."""
        self.checkpoints = [self.checkpoints[index] for index in indices]

    def get_members(self, weights: Weights) -> Members:
        return tuple((c, w) for c, w in zip(self.checkpoints, weights, strict=True) if w)

    def compute_mean(self, weights: Weights) -> Checkpoint:
        """Return the lazy mean. For adapters it is the mean of the merged weights."""
        if len(members := self.get_members(weights)) == 1:
            return members[0][0]
        return compute_checkpoint_mean(
            self.checkpoints, weights, exact_adapters=True, lora_rank=self._lora_rank
        )

    def load(self, weights: Weights) -> None:
        """Load a mean into the model. Unaveraged weights keep their stored statistics."""
        members = self.get_members(weights)
        load_weights(self.model, self.compute_mean(weights), resize_adapter=True)
        is_average = len(members) > 1 or members[0][0] in self._emas
        if self._batchnorm_objective and is_average and members not in self._statistics:
            self._statistics[members] = recalibrate_statistics(
                self._batchnorm_objective, self.batchnorm_layers
            )
        for name, value in self._statistics.get(members, {}).items():
            self.model.get_buffer(name).copy_(value)

    def write(self, weights: Weights, out: str | os.PathLike[str], force: bool) -> list[str]:
        check_output(out, self._inputs, force=force)
        members = self.get_members(weights)
        # A stacked adapter's state dict would not fit the model that its inputs fit.
        is_stacked = len(members) > 1 and members[-1][0].adapter is not None
        if Path(out).suffix == ".safetensors" and not is_stacked:
            with preserve_weights(self.model):
                self.load(weights)
                save_weights(self.model, out)
            return []
        return write_checkpoint_mean(
            self.checkpoints,
            weights,
            out,
            force=force,
            model=self.model,
            statistics=self._statistics.get(members, {}),
            batchnorm_data=self._batchnorm_objective,
            exact_adapters=True,
            lora_rank=self._lora_rank if len(members) > 1 else None,
        )
