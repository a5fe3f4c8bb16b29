"""Labelling each step of a run as stable, peak or cooling."""

import bisect
import os
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from talweg.dynamics.instability import DENSE_SPACING, LEAD_STEPS, Instability, InstabilityBuilder
from talweg.dynamics.regime import AT_THRESHOLD, Regime, infer_regime
from talweg.dynamics.spikes import (
    MIN_SAMPLE_COUNT,
    Spike,
    add_gradual_rises,
    compute_reference_rises,
    compute_trailing_median,
    find_spikes,
)
from talweg.storage.runs import Run, load_run

# Minimum height of a spike, as (factor, standard deviations). Minibatch noise in the objective's
# loss is skewed upwards, so that curve needs a stricter criterion.
SPIKE_CRITERION, SKEWED_NOISE_CRITERION = (1.25, 6), (1.5, 10)
# The training loss of a large language model varies by about 1%, so 10% is a spike there.
TRAINING_LOSS_CRITERION = (1.1, 6)
LARGE_UPDATE_FACTOR = 4


@dataclass(frozen=True, eq=False)
class Phases:
    steps: NDArray[np.int64]
    labels: NDArray[np.str_]
    """For each of `steps`: "stable", "peak" or "cooling"."""
    instabilities: list[Instability]
    regime: Regime
    too_sparse: bool
    """Whether an instability may lie entirely between two samples."""
    note: str

    def __str__(self) -> str:
        descriptions = [str(instability) for instability in self.instabilities]
        return "\n".join([*(descriptions or ["No instability was found."]), self.note]).strip()


def phases(run: str | os.PathLike[str] | Run) -> Phases:
    """Find the instabilities in a run, given as its directory or as the result of `load_run`."""
    run = load_run(run)
    regime = infer_regime(run)
    # The objective's loss has no batch noise, so prefer it unless it is much sparser.
    is_sparse = len(run.series("training_loss")[0]) > 2 * len(run.series("loss")[0]) + 2
    column = "training_loss" if is_sparse else "loss"
    steps, loss = run.series(column)
    spikes = _find_column_spikes(run, column, regime)
    if column == "loss" and regime != "full batch":
        # A bad batch shows in the training loss only.
        spikes = _merge_spikes(spikes, _find_column_spikes(run, "training_loss", regime))

    diverged_at = run.diverged_at if len(steps) else None
    if diverged_at is not None:
        last_step, last_loss = int(steps[-1]), float(loss[-1])
        if not spikes or spikes[-1].end < last_step:
            # The loss diverged between two samples.
            onset = max(last_step, diverged_at)
            spikes.append(Spike(last_step, onset, last_step, last_step, last_loss, last_loss, 1.0))
        spikes[-1] = replace(spikes[-1], end=max(spikes[-1].end, diverged_at))

    labels = np.full(len(steps), "stable", dtype="U7")
    for spike in spikes:
        start, peak, end = np.searchsorted(steps, [spike.start, spike.peak + 1, spike.end + 1])
        labels[start:peak], labels[peak:end] = "peak", "cooling"
    builder = InstabilityBuilder(run, regime)
    instabilities = [
        builder.build(spike, diverged=diverged_at is not None and spike is spikes[-1])
        for spike in spikes
    ]
    note = _describe_sparsity(steps)
    return Phases(steps, labels, instabilities, regime, bool(note), note)


def _find_column_spikes(run: Run, column: str, regime: Regime) -> list[Spike]:
    steps, loss = run.series(column)
    if regime != "full batch" and len(loss) < MIN_SAMPLE_COUNT:
        return []
    factor, deviations = SPIKE_CRITERION
    if regime == "full batch":
        is_unstable = _find_steps_over_threshold(run, steps)
        return find_spikes(steps, loss, factor, np.full(len(steps), float(deviations)), is_unstable)
    if column == "training_loss":
        factor, deviations = TRAINING_LOSS_CRITERION
    elif regime == "minibatch":
        factor, deviations = SKEWED_NOISE_CRITERION
    # A jump in the size of the updates is independent evidence, so less is required of the loss.
    min_deviations = deviations * np.where(_find_steps_near_large_updates(run, steps), 2 / 3, 1)
    has_reference_risen = column == "training_loss" and _find_reference_rises(run, steps)
    is_unstable = np.zeros(len(steps), dtype=bool)
    spikes = find_spikes(steps, loss, factor, min_deviations, is_unstable, has_reference_risen)
    return add_gradual_rises(spikes, steps, loss)


def _merge_spikes(objective_spikes: list[Spike], training_spikes: list[Spike]) -> list[Spike]:
    """Return both in order, without the training loss's version of a spike that both have."""
    starts = [spike.start for spike in objective_spikes]
    spikes = list(objective_spikes)
    for spike in training_spikes:
        index = bisect.bisect_right(starts, spike.end) - 1
        # The training loss precedes a step's update, so it lags the objective's by one step.
        if index < 0 or objective_spikes[index].end + 1 < spike.start:
            spikes.append(spike)
        else:
            # The diagnosis starts from the training loss.
            spikes[index] = replace(spikes[index], onset=spike.onset)
    return sorted(spikes, key=lambda spike: spike.start)


def _find_steps_over_threshold(run: Run, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return whether the ratio reached the threshold within `LEAD_STEPS` before each step."""
    ratio_steps, ratios = run.series("stability_ratio")
    return _is_near(steps, ratio_steps[ratios >= AT_THRESHOLD], LEAD_STEPS, 0)


def _find_steps_near_large_updates(run: Run, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    update_steps, ratios = run.series("update_ratio")
    if not len(ratios):
        return np.zeros(len(steps), dtype=bool)
    is_large = ratios > LARGE_UPDATE_FACTOR * compute_trailing_median(ratios, 5)
    # Among the first samples, a warm-up looks like a jump.
    is_large[:MIN_SAMPLE_COUNT] = False
    return _is_near(steps, update_steps[is_large], 2 * LEAD_STEPS, LEAD_STEPS)


def _find_reference_rises(run: Run, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return whether the reference loss had risen before each step's update, or else after it."""
    reference_steps, losses = run.series("reference_loss")
    has_risen = np.zeros(len(steps), dtype=bool)
    if len(losses):
        rises = compute_reference_rises(reference_steps, losses)
        for offset in (0, 1):
            _, indices, sources = np.intersect1d(steps, reference_steps + offset, True, True)
            has_risen[indices] = rises[sources] > 0
    return has_risen


def _is_near(
    steps: NDArray[np.int64], marks: NDArray[np.int64], before: int, after: int
) -> NDArray[np.bool_]:
    """Return whether any of the sorted `marks` lies from `before` to `after` around each step."""
    return np.searchsorted(marks, steps + after, "right") > np.searchsorted(marks, steps - before)


def _describe_sparsity(steps: NDArray[np.int64]) -> str:
    if len(steps) < MIN_SAMPLE_COUNT:
        return f"The log has the loss at only {len(steps)} steps, too few to tell phases apart."
    if (spacing := np.median(np.diff(steps))) > DENSE_SPACING:
        return (
            f"The loss was logged every {spacing:.0f} steps, and an instability can come and go in "
            "fewer, so some may be missing. To see them all, call tracker.step(loss)."
        )
    return ""
