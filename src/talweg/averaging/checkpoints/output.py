"""Writing the mean of checkpoints as a complete model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from torch import Tensor, nn

from talweg.averaging.checkpoints.mean import CheckpointMean, compute_checkpoint_mean
from talweg.averaging.checkpoints.statistics import (
    find_stale_sets,
    recalibrate_mean,
    replace_statistics,
)
from talweg.objective import Objective
from talweg.storage.checkpoints import Checkpoint, LazyTensor, check_output, write_checkpoint
from talweg.storage.checkpoints.loading import select_model_weights
from talweg.storage.checkpoints.names import format_names

Progress = Callable[[int, int | None], None]


def write_checkpoint_mean(
    checkpoints: Sequence[Checkpoint],
    coefficients: Sequence[float],
    out: str | os.PathLike[str],
    *,
    force: bool = False,
    model: nn.Module | None = None,
    statistics: Mapping[str, Tensor] | None = None,
    batchnorm_data: Objective | None = None,
    exact_adapters: bool = True,
    lora_rank: int | None = None,
) -> list[str]:
    """Write a mean that the caller has measured, and return notes about the output.

    `statistics` are BatchNorm buffers under the names of `model`. Any other weight set that
    matches `batchnorm_data.model` is recalibrated on its batches.
    """
    check_output(out, checkpoints, force=force)
    mean = compute_checkpoint_mean(
        checkpoints, coefficients, exact_adapters=exact_adapters, lora_rank=lora_rank
    )
    stale_keys = list(find_stale_sets(mean))
    if model is not None and statistics:
        view = select_model_weights(model, mean)
        tensors = replace_statistics(view, model, statistics)
        measured = {view.get_key(n) for n, t in tensors.items() if t is not view.tensors[n]}
        stale_keys = [key for key in stale_keys if key not in measured]
        view.tensors = tensors
        mean.update_weight_sets(view.weight_sets)
    if batchnorm_data is not None and stale_keys:
        recalibrate_mean(mean, stale_keys, batchnorm_data)
    return write_mean(mean, out, force=force)


def write_mean(
    mean: CheckpointMean,
    out: str | os.PathLike[str],
    *,
    force: bool,
    progress: Progress | None = None,
) -> list[str]:
    """Write `mean` like its newest checkpoint, and return notes about the output."""
    if progress is not None:
        _attach_progress(mean, progress)
    write_checkpoint(out, mean, mean.template, replace_directory=force)
    notes = list(mean.notes)
    if omitted := [path.name for path in mean.template.omitted_files]:
        notes.append(
            f"The output omits {format_names(omitted)}: weights in that format cannot be "
            "averaged. Export them again from the average."
        )
    return notes


def _attach_progress(mean: CheckpointMean, progress: Progress) -> None:
    pending = mean.template.map_replacements(mean.weight_sets).values()
    completed_counts = count(1)

    def read_and_report(tensor: LazyTensor) -> Tensor:
        progress(next(completed_counts), len(pending))
        return tensor.read()

    reporting = {t: LazyTensor(t.shape, t.dtype, partial(read_and_report, t)) for t in pending}
    mean.update_weight_sets(
        {
            key: replace(s, tensors={name: reporting.get(t, t) for name, t in s.tensors.items()})
            for key, s in mean.weight_sets.items()
        }
    )
