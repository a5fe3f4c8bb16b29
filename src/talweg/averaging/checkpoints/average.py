"""`average_checkpoints`: select checkpoints, check that their mean is a model, and write it."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from talweg.averaging.checkpoints.mean import CheckpointMean, compute_checkpoint_mean
from talweg.averaging.checkpoints.output import Progress, write_mean
from talweg.averaging.checkpoints.similarity import compute_correlations, find_connected_checkpoints
from talweg.averaging.checkpoints.statistics import (
    check_averaged_statistics,
    find_stale_sets,
    recalibrate_mean,
)
from talweg.errors import InputError
from talweg.objective import Objective
from talweg.storage.checkpoints import (
    Source,
    Sources,
    argsort_by_step,
    check_output,
    list_checkpoints,
    open_checkpoint,
)
from talweg.storage.checkpoints.finding import check_single_series, select_series
from talweg.storage.checkpoints.loading import map_to_model
from talweg.storage.checkpoints.names import format_names
from talweg.storage.snapshots import is_snapshot_directory

_UNRELATED_HINT = "To average them anyway, pass --allow-unrelated (allow_unrelated=True in Python)."


@dataclass(frozen=True)
class CheckpointAverage:
    """What `average_checkpoints` wrote."""

    path: Path
    checkpoints: list[str]
    """Oldest first."""
    weights: list[float]
    refreshed: bool
    """Whether BatchNorm statistics were computed for the averaged weights."""
    notes: list[str]
    """What to know before using the result. Each is also raised as a warning."""
    lora_error: float | None = None
    """The relative Frobenius error of the LoRA updates, if their rank was limited."""


def average_checkpoints(
    checkpoints: Sources,
    out: str | os.PathLike[str],
    *,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    decay: float | None = None,
    key: str | None = None,
    batchnorm_data: Objective | None = None,
    lora_rank: int | None = None,
    allow_unrelated: bool = False,
    allow_stale_batchnorm: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> CheckpointAverage:
    """Write the mean of checkpoints, or of those in a run's directory, to `out`.

    `last` keeps that many of the newest. `weights` has one coefficient for each checkpoint, in the
    given order. With `decay`, each coefficient is that fraction of the next. Every weight set of a
    file is averaged; `key` selects the one to write if `out` has another format.

    `batchnorm_data` is the model with training batches, to recompute BatchNorm statistics.
    `lora_rank` truncates LoRA updates by SVD. Checkpoints from unrelated initialisations raise
    without `allow_unrelated`, distant ones with BatchNorm and no data without
    `allow_stale_batchnorm`, and an existing `out` without `force`.
    """
    for source in checkpoints if isinstance(checkpoints, list | tuple) else [checkpoints]:
        if is_snapshot_directory(source):
            raise InputError(
                f"{source} holds EMA snapshots. Choose a length with --relative-std, or call "
                "talweg.reconstruct_ema."
            )
    listed = list_checkpoints(checkpoints)
    check_output(out, listed, force=force)
    sources, coefficients = _select_checkpoints(listed, last, weights, decay)
    opened = [open_checkpoint(source, key=key) for source in sources]
    mean = compute_checkpoint_mean(opened, coefficients, exact_adapters=True, lora_rank=lora_rank)
    if lora_rank is not None and not any(m.lora.tensors for m in mean.set_means.values()):
        raise InputError(f"lora_rank is {lora_rank}, but {opened[-1].name} has no LoRA factors.")
    if not allow_unrelated:
        _check_related(mean)
    stale_sets, recalibrated = find_stale_sets(mean), set[str]()
    if stale_sets and batchnorm_data is not None:
        recalibrated = recalibrate_mean(mean, stale_sets, batchnorm_data)
        if not recalibrated:
            map_to_model(batchnorm_data.model, mean.template)  # Raises if the names do not match.
            raise InputError(
                f"The running statistics in {opened[-1].name} are not those of a torch BatchNorm "
                "layer in batchnorm_data's model."
            )
    if not allow_stale_batchnorm:
        for stale_key in stale_sets.keys() - recalibrated:
            check_averaged_statistics(stale_key, stale_sets[stale_key])
    notes = write_mean(mean, out, force=force, progress=progress)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    names = [checkpoint.name for checkpoint in opened]
    return CheckpointAverage(
        Path(out), names, coefficients, bool(recalibrated), notes, mean.lora_error
    )


def compute_decay_coefficients(decay: float, length: int) -> list[float]:
    """Return normalised coefficients, oldest first, of which each is `decay` times the next."""
    weights = [decay**age for age in reversed(range(length))]
    total = sum(weights)
    return [weight / total for weight in weights]


def _select_checkpoints(
    listed: list[Source], last: int | None, weights: Sequence[float] | None, decay: float | None
) -> tuple[list[Source], list[float]]:
    """Return the checkpoints with a positive coefficient, oldest first, and their coefficients."""
    if last is not None:
        order = select_series(listed)
        if not 1 <= last <= len(order):
            raise InputError(f"last must be from 1 to the {len(order)} found, got {last}.")
        order = order[-last:]
    else:
        if weights is None:
            check_single_series(listed)
        order = argsort_by_step(listed)
    if weights is None:
        if decay is not None and not 0 < decay <= 1:
            raise InputError(f"decay must be above 0 and at most 1, got {decay}.")
        decayed = compute_decay_coefficients(decay or 1.0, len(order))
        coefficients = dict(zip(order, decayed, strict=True))
    else:
        if decay is not None:
            raise InputError("Pass weights or decay, not both.")
        if len(weights) != len(order):
            raise InputError(f"There are {len(weights)} weights for {len(order)} checkpoints.")
        if min(weights) < 0 or not 0 < (total := sum(weights)) < math.inf:
            raise InputError(
                f"weights must be finite, non-negative and not all zero, got {list(weights)}."
            )
        coefficients = {i: float(w / total) for i, w in zip(sorted(order), weights, strict=True)}
    order = [index for index in order if coefficients[index] > 0]
    return [listed[index] for index in order], [coefficients[index] for index in order]


def _check_related(mean: CheckpointMean) -> None:
    """Raise unless the checkpoints share an initialisation, or their adapters a base model."""
    for key, set_mean in mean.set_means.items():
        checkpoints = set_mean.checkpoints
        bases = {(c.adapter or {}).get("base_model_name_or_path") for c in checkpoints}
        if len(names := sorted(filter(None, bases))) > 1:
            raise InputError(
                f"The adapters have different base models: {format_names(names)}. {_UNRELATED_HINT}"
            )
        if mean.key not in (key, None):
            continue
        correlation = compute_correlations(set_mean.histories, len(checkpoints))
        related = find_connected_checkpoints(correlation, len(checkpoints) - 1)
        if unrelated := [index for index in range(len(checkpoints)) if index not in related]:
            raise InputError(
                f"{checkpoints[-1].name} is far apart from "
                f"{format_names(checkpoints[index].name for index in unrelated)}: their weights "
                f"correlate at {correlation[-1, unrelated].max():.2f} or less, as those of "
                f"unrelated initialisations do, and their mean would not be a working model. "
                f"{_UNRELATED_HINT}"
            )
