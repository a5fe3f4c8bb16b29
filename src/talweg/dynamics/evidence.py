"""The numbers in a run log that bear on the cause of one spike."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from talweg.dynamics.spikes import Array, Spike
from talweg.storage.runs import Run

EVIDENCE_LABELS = {
    "usual_loss": "Median training loss before the spike",
    "onset_factor": "Rise of the training loss in the single step of the onset, as a factor",
    "spike_loss": "Training loss when it was probed",
    "expected_reference_loss": "Loss on other data, expected",
    "reference_loss": "Loss on other data, measured",
    "reference_rise": "Rise on other data, as a fraction of the spike",
    "reference_spread": "Earlier variation on other data, as a fraction of the spike",
    "repeated_batch_loss": "Loss on the same batch after its update",
    "learning_rate_factor": "Largest rise of a learning rate in one step, as a factor",
    "learning_rate_headroom": "Latest headroom",
    "usual_second_moment_ratio": "√mean(g²/v̂) before the spike",
    "leading_second_moment_ratio": "√mean(g²/v̂) just before the loss rose",
    "second_moment_ratio": "√mean(g²/v̂) at the onset",
    "second_moment_change": "Largest fall of a tensor's second moment, as a factor",
    "gradient_norm_factor": "Gradient norm, over its usual value",
    "update_factor": "Size of the update, over its usual value",
}
# A cause is looked for in this many steps before the onset, and its effects in this many after.
CAUSE_STEPS, EFFECT_STEPS = 15, 5
# On a GPU the probe of a step follows it by up to this many steps.
_PROBE_DELAY = 3
_USUAL_SAMPLE_COUNT, _OFFSET_SAMPLE_COUNT, _OFFSET_RADIUS = 21, 5, 10
# A loss this factor above its usual value raises the gradient, and with it √mean(g²/v̂).
_MAX_LEADING_LOSS_FACTOR = 1.2


class SeriesIndex:
    """Range queries on a run's columns, in time that does not grow with the run's length."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._get_series = functools.cache(run.series)

    def get_range(self, name: str, first: float, last: float) -> tuple[NDArray[np.int64], Array]:
        """Return the steps from `first` to `last` at which `name` has a value, and the values."""
        steps, values = self._get_series(name)
        rows = slice(steps.searchsorted(first), steps.searchsorted(last, "right"))
        return steps[rows], values[rows]

    def get_usual_value(self, name: str, before_step: int, min_count: int = 1) -> float:
        values = self.get_range(name, 0, before_step - 1)[1][-_USUAL_SAMPLE_COUNT:]
        return float(np.median(values)) if len(values) >= min_count else math.nan


@dataclass
class Evidence:
    values: dict[str, float] = field(default_factory=dict)
    """By the keys of `EVIDENCE_LABELS`. Only what was measured is present."""
    steps: dict[str, int] = field(default_factory=dict)
    has_same_weights: bool = False
    """Whether `reference_loss` was measured at the weights of `spike_loss`, or after an update."""

    def __getitem__(self, key: str) -> float:
        """NaN if it was not measured, which fails every comparison."""
        return self.values.get(key, math.nan)

    def add(self, key: str, value: float, step: int | None = None) -> None:
        if math.isfinite(value):
            self.values[key] = float(value)
            if step is not None:
                self.steps[key] = int(step)

    def add_maximum(
        self, key: str, series: tuple[NDArray[np.int64], Array], unit: float = 1
    ) -> None:
        steps, values = series
        if len(values) and unit:
            self.add(key, values.max() / unit, steps[values.argmax()])


def collect_evidence(index: SeriesIndex, spike: Spike) -> Evidence:
    evidence, start, onset = Evidence(), spike.start, spike.onset
    first, last = onset - CAUSE_STEPS, onset + EFFECT_STEPS
    evidence.add("usual_loss", index.get_usual_value("training_loss", start))
    _, losses = index.get_range("training_loss", onset - 1, onset)
    if len(losses) == 2 and losses[0] > 0:
        evidence.add("onset_factor", losses[1] / losses[0])
    _add_probe(evidence, index, spike)
    _add_rate_factor(evidence, index, min(first, start - 1), onset)
    steps, headrooms = index.get_range("learning_rate_headroom", 0, onset)
    if len(steps):
        evidence.add("learning_rate_headroom", headrooms[-1], steps[-1])

    column = "second_moment_ratio"
    evidence.add("usual_second_moment_ratio", index.get_usual_value(column, first))
    steps, losses = index.get_range("training_loss", first, onset - 1)
    high_steps = steps[losses > _MAX_LEADING_LOSS_FACTOR * abs(evidence["usual_loss"])]
    steps, ratios = index.get_range(column, first, onset - 1)
    is_leading = ~np.isin(steps, high_steps)
    evidence.add_maximum("leading_second_moment_ratio", (steps[is_leading], ratios[is_leading]))
    evidence.add_maximum(column, index.get_range(column, first, last))
    steps, changes = index.get_range("second_moment_change", first, last)
    if len(steps):
        evidence.add("second_moment_change", changes.min(), steps[changes.argmin()])

    is_unclipped = "unclipped_gradient_norm" in index.run
    norm_column = "unclipped_gradient_norm" if is_unclipped else "training_gradient_norm"
    for key, column in {
        "gradient_norm_factor": norm_column,
        "update_factor": "update_ratio",
    }.items():
        series = index.get_range(column, onset - 1, last)
        # The first samples are from the warm-up, where neither has its usual size.
        evidence.add_maximum(key, series, index.get_usual_value(column, first, min_count=3))
    return evidence


def _add_probe(evidence: Evidence, index: SeriesIndex, spike: Spike) -> None:
    """Compare the rise of the training loss with that on fixed data.

    The reference loss of a step follows its update, so it has the next training loss's weights.
    """
    column = "reference_loss" if "reference_loss" in index.run else "loss"
    step = _find_first_high_step(index, spike.onset, evidence["usual_loss"])
    steps, losses = index.get_range(column, step - 1, max(spike.peak, step + EFFECT_STEPS))
    if not len(steps):
        return
    evidence.has_same_weights = steps[0] < step
    first, last = max(step, steps[0] - _PROBE_DELAY), max(step, steps[0])
    evidence.add_maximum("spike_loss", index.get_range("training_loss", first, last))
    evidence.add("reference_loss", losses[0], steps[0])
    evidence.add_maximum("repeated_batch_loss", index.get_range("repeated_batch_loss", first, last))
    offsets = _compute_reference_offsets(index, column, spike.start)
    expected = evidence["usual_loss"] + (np.median(offsets) if offsets else math.nan)
    if evidence.has_same_weights and len(steps) > 1:
        # A lower loss just after the spike is a more recent baseline.
        expected = np.fmin(expected, losses[1])
    evidence.add("expected_reference_loss", expected)
    if (rise := evidence["spike_loss"] - evidence["usual_loss"]) > 0:
        evidence.add("reference_rise", (losses[0] - expected) / rise)
        if len(offsets) > 1:
            evidence.add("reference_spread", np.ptp(offsets) / rise)


def _find_first_high_step(index: SeriesIndex, onset: int, usual_loss: float) -> int:
    """Return the first step with a third of the early rise. The onset's own may be mostly noise."""
    steps, losses = index.get_range("training_loss", onset, onset + EFFECT_STEPS)
    min_rise = min((losses.max(initial=usual_loss) - usual_loss) / 3, abs(usual_loss))
    return int(next(iter(steps[losses >= usual_loss + min_rise]), onset))


def _compute_reference_offsets(index: SeriesIndex, column: str, start: int) -> list[float]:
    """Return the excess of the latest reference losses over the training loss around them.

    The latest reference loss may be hundreds of steps old, and this offset drifts far less.
    """
    steps, losses = (part[-_OFFSET_SAMPLE_COUNT:] for part in index.get_range(column, 0, start - 2))
    offsets = []
    for step, loss in zip(steps.tolist(), losses.tolist(), strict=True):
        radius = min(_OFFSET_RADIUS, step, start - step - 2)
        _, neighbours = index.get_range("training_loss", step + 1 - radius, step + 1 + radius)
        if len(neighbours):
            offsets.append(loss - np.median(neighbours))
    return offsets


def _add_rate_factor(evidence: Evidence, index: SeriesIndex, first: int, onset: int) -> None:
    for column in index.run:
        if column.partition("/")[0] == "learning_rate":
            steps, rates = index.get_range(column, first - 1, onset)
            # Only consecutive steps count: a sparse log would show a warm-up as a jump.
            is_valid = (rates[:-1] > 0) & (np.diff(steps) <= 2)
            factors = rates[1:][is_valid] / rates[:-1][is_valid]
            if len(factors) and not factors.max() <= evidence["learning_rate_factor"]:
                evidence.add_maximum("learning_rate_factor", (steps[1:][is_valid], factors))
