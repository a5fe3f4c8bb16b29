"""Spike detection on a loss curve. docs/tracking.md specifies the criteria."""

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[np.float64]

# Window lengths, in samples.
SHORT_WINDOW, LONG_WINDOW, TREND_WINDOW, NOISE_WINDOW, PLATEAU_WINDOW = 11, 101, 51, 201, 25
# Outliers with at most this many samples between them belong to one spike.
MAX_GAP = 5
# The noise cannot be estimated from fewer samples.
MIN_SAMPLE_COUNT = 10
UNSTABLE_MIN_FACTOR = 1.1
# A rise that lasts is tested on a running median, against a baseline of its own.
SMOOTHING_WINDOW, SMOOTHED_BASELINE_WINDOW = 7, 31
# A gradual rise is one of a longer running median over its minimum in the last GRADUAL_MEMORY.
GRADUAL_WINDOW, GRADUAL_MEMORY, GRADUAL_MIN_FACTOR, GRADUAL_MIN_DEVIATIONS = 25, 501, 2.0, 5
# A reference loss has risen if it is this factor above the median of this many earlier ones, or
# above the next one within MAX_GAP steps.
REFERENCE_MIN_FACTOR, REFERENCE_WINDOW = 1.25, 5
# Such a rise confirms a training loss that is high by this factor and this many deviations.
CONFIRMED_MIN_FACTOR, CONFIRMED_DEVIATIONS = 1.2, 1.5
# The noise varies slowly, so its running medians are evaluated at every tenth sample.
_NOISE_STRIDE = 10
_SORTED_WINDOW_COUNT = 4096


@dataclass(frozen=True)
class Spike:
    """The loss first rose at step `start`, and first left its usual range at step `onset`."""

    start: int
    onset: int
    peak: int
    end: int
    loss_before: float
    loss_peak: float
    height: float


def find_spikes(
    steps: NDArray[np.int64],
    loss: Array,
    min_factor: float,
    min_deviations: Array,
    is_unstable: NDArray[np.bool_],
    has_reference_risen: NDArray[np.bool_] | bool = False,
) -> list[Spike]:
    """Return the rises of at least `min_factor` and `min_deviations` of the curve's noise.

    Where `is_unstable`, fluctuations are oscillation and not noise, so a smaller rise suffices.
    So it does where `has_reference_risen`: the loss on fixed data rose with it.
    """
    if len(loss) < 2:
        return []
    offset = _compute_log_offset(loss)
    log_loss = np.log(loss - offset)
    sample_noise = _estimate_noise(log_loss)
    noise = np.where(is_unstable, 0, sample_noise)
    short_median = compute_trailing_median(log_loss, SHORT_WINDOW)
    baseline = np.minimum(short_median, compute_trailing_median(log_loss, LONG_WINDOW))
    min_rise = np.maximum(
        np.log(np.where(is_unstable, UNSTABLE_MIN_FACTOR, min_factor)), min_deviations * noise
    )
    is_outlier = (log_loss > baseline + min_rise) & (log_loss > short_median + 3 * noise)
    is_outlier |= _find_smoothed_outliers(log_loss, sample_noise, min_factor, min_deviations)
    min_confirmed_rise = np.maximum(math.log(CONFIRMED_MIN_FACTOR), CONFIRMED_DEVIATIONS * noise)
    is_outlier |= (log_loss > baseline + min_confirmed_rise) & has_reference_risen

    rises: list[tuple[int, int, int, float]] = []
    for cluster in _split_clusters(is_outlier):
        first = int(cluster[0])
        trough = _find_trough(log_loss, first, baseline[first], rises[-1][2] if rises else 0)
        peak = first + int(log_loss[first : cluster[-1] + 1].argmax())
        # The minimum of a noisy curve is biased low, so prefer the baseline there.
        before = min(
            log_loss[trough] + min_deviations[first] * noise[first],
            max(log_loss[trough], baseline[first]),
        )
        rises.append((trough + 1, first, peak, before))

    spikes = []
    limits = [start for start, *_ in rises[1:]] + [len(loss)]
    for (start, onset, peak, before), limit in zip(rises, limits, strict=False):
        end = peak + _compute_cooling_length(log_loss[peak:limit], before + noise[start])
        height = math.exp(min(log_loss[peak] - before, 700))
        positions: tuple[int, int, int, int] = tuple(steps[[start, onset, peak, end]].tolist())
        spikes.append(Spike(*positions, math.exp(before) + offset, float(loss[peak]), height))
    return spikes


def add_gradual_rises(spikes: list[Spike], steps: NDArray[np.int64], loss: Array) -> list[Spike]:
    """Add the rises that `find_spikes` misses because its baseline and noise follow them.

    A rise that goes on to double after its first spike replaces the spikes within it.
    """
    if len(loss) <= GRADUAL_WINDOW:
        return spikes
    offset = _compute_log_offset(loss)
    log_loss = np.log(loss - offset)
    smoothed = _compute_centred_median(log_loss, GRADUAL_WINDOW)
    padded = np.pad(smoothed, (GRADUAL_MEMORY - 1, 0), mode="edge")
    lowest = sliding_window_view(padded, GRADUAL_MEMORY).min(1)
    noise = _estimate_noise(log_loss)
    min_rise = np.maximum(math.log(GRADUAL_MIN_FACTOR), GRADUAL_MIN_DEVIATIONS * noise)
    starts = np.searchsorted(steps, [spike.start for spike in spikes])
    stops = np.searchsorted(steps, [spike.end + 1 for spike in spikes])
    rises, is_absorbed, previous_stop = [], np.zeros(len(spikes), dtype=bool), 0
    for cluster in _split_clusters(smoothed > lowest + min_rise, GRADUAL_MEMORY // 5):
        onset, end, level = int(cluster[0]), int(cluster[-1]), lowest[cluster[0]]
        usual = level + noise[onset]
        (low_indices,) = np.nonzero(smoothed[previous_stop:onset] <= usual)
        if not len(low_indices):
            continue
        start = previous_stop + int(low_indices[-1]) + 1
        inside = slice(stops.searchsorted(start, "right"), starts.searchsorted(end, "right"))
        if spikes[inside]:
            first_onset = int(steps.searchsorted(spikes[inside.start].onset))
            later = smoothed[min(stops[inside.start] - 1, end) : end + 1]
            if later.max() > later[0] + math.log(GRADUAL_MIN_FACTOR):
                start, onset = min(start, int(starts[inside.start])), min(onset, first_onset)
                end, is_absorbed[inside] = max(end, int(stops[inside.stop - 1]) - 1), True
            elif starts[inside.start] > onset + GRADUAL_WINDOW // 2:
                # A later spike has a cause of its own.
                end = int(starts[inside.start]) - 1
            else:
                # The first spike accounts for the rise.
                previous_stop = end
                continue
        peak, previous_stop = onset + int(log_loss[onset : end + 1].argmax()), end
        positions: tuple[int, int, int, int] = tuple(steps[[start, onset, peak, end]].tolist())
        height = math.exp(min(log_loss[peak] - level, 700))
        rises.append(Spike(*positions, math.exp(level) + offset, float(loss[peak]), height))
    remaining = itertools.compress(spikes, ~is_absorbed)
    return sorted([*remaining, *rises], key=lambda spike: spike.start)


def compute_reference_rises(steps: NDArray[Any], losses: Array) -> Array:
    """Return each reference loss's excess over its usual value, or 0 where it has not risen."""
    usual = compute_trailing_median(losses, REFERENCE_WINDOW)
    # Padded with the first loss, from before training, the median would hide the early rises.
    for count in range(1, min(len(losses), REFERENCE_WINDOW)):
        usual[count] = statistics.median_low(losses[:count])
    usual[:-1] = np.minimum(usual[:-1], np.where(np.diff(steps) <= MAX_GAP, losses[1:], np.inf))
    rises = losses - usual
    return np.where(rises >= (REFERENCE_MIN_FACTOR - 1) * np.abs(usual), rises, 0)


def _find_smoothed_outliers(
    log_loss: Array, sample_noise: Array, min_factor: float, min_deviations: Array
) -> NDArray[np.bool_]:
    """Find the rises that last several samples, and are too low for any one sample to show."""
    if len(log_loss) <= TREND_WINDOW:
        return np.zeros(len(log_loss), dtype=bool)
    smoothed = _compute_centred_median(log_loss, SMOOTHING_WINDOW)
    baseline = compute_trailing_median(log_loss, SMOOTHED_BASELINE_WINDOW)
    # A running median often equals the trend's exactly, which biases its residuals towards zero.
    noise = np.maximum(1.4 * _estimate_noise(smoothed), sample_noise / 2)
    min_level = baseline + np.maximum(math.log(min_factor), min_deviations * noise)
    return (smoothed > min_level) & (log_loss > min_level)


def _split_clusters(
    is_outlier: NDArray[np.bool_], max_gap: int = MAX_GAP
) -> list[NDArray[np.intp]]:
    (indices,) = np.nonzero(is_outlier)
    return (
        np.split(indices, np.nonzero(np.diff(indices) > max_gap + 1)[0] + 1) if len(indices) else []
    )


def _compute_log_offset(loss: Array) -> float:
    """Return an offset that makes `loss - offset` positive: near 0 for a non-negative loss."""
    minimum = float(loss.min())
    if minimum >= 0:
        # Below this fraction of the initial loss, changes are rounding error.
        return -max(1e-7 * float(loss[0]), 1e-300)
    return minimum - max(0.1 * (float(loss[0]) - minimum), 0.01 * abs(minimum))


def compute_trailing_median(values: Array, window: int) -> Array:
    """Return the median of the `window` values before each one."""
    return _compute_window_medians(np.append(np.full(window, values[0]), values[:-1]), window)


def _compute_centred_median(values: Array, window: int, stride: int = 1) -> Array:
    if len(values) <= window:
        return np.full(len(values), np.median(values))
    medians = _compute_window_medians(np.pad(values, window // 2, mode="reflect"), window, stride)
    return medians.repeat(stride)[: len(values)]


def _compute_window_medians(values: Array, window: int, stride: int = 1) -> Array:
    """`window` is odd. Importing scipy.ndimage for this would take most of a second."""
    windows = sliding_window_view(values, window)[::stride]
    medians = np.empty(len(windows))
    for start in range(0, len(windows), _SORTED_WINDOW_COUNT):
        rows = slice(start, start + _SORTED_WINDOW_COUNT)
        medians[rows] = np.sort(windows[rows])[:, window // 2]
    return medians


def _estimate_noise(log_loss: Array) -> Array:
    """Return a local standard deviation that is robust to trends and spikes."""
    second_differences = np.abs(
        np.diff(log_loss, 2, prepend=log_loss[0], append=log_loss[-1])
    ) / math.sqrt(6)
    # Momentum autocorrelates the noise, which second differences underestimate.
    padded = np.pad(log_loss, TREND_WINDOW // 2, mode="edge")
    residuals = np.abs(log_loss - _compute_window_medians(padded, TREND_WINDOW))
    return 1.4826 * np.maximum(
        _compute_centred_median(second_differences, NOISE_WINDOW, _NOISE_STRIDE),
        _compute_centred_median(residuals, NOISE_WINDOW, _NOISE_STRIDE),
    )


def _find_trough(log_loss: Array, index: int, baseline: float, min_index: int) -> int:
    """Return the index of the last sample before the rise that contains `index`."""
    index -= 1
    while index > min_index and (
        log_loss[index] > baseline or log_loss[index - 1] < log_loss[index]
    ):
        index -= 1
    return index


def _compute_cooling_length(log_loss: Array, before: float) -> int:
    """Return the sample count from the peak until the loss recovers or stops decreasing."""
    # Require two consecutive samples, because an unstable mode oscillates with period 2.
    has_recovered = np.maximum(log_loss, np.append(log_loss[1:], log_loss[-1])) <= before
    has_recovered[PLATEAU_WINDOW:] |= log_loss[PLATEAU_WINDOW:] > log_loss[:-PLATEAU_WINDOW] - 0.01
    return int(has_recovered.argmax()) if has_recovered.any() else len(log_loss) - 1
