"""Online detection of a spike's onset, which triggers the measurements that find its cause.

It is more sensitive than `phases`, which has the last word: a false trigger costs only time.
A loss that is clearly high starts an alert, which ends in a diagnosis. One that batch noise could
explain is a candidate, and starts an alert only if the loss on other data has risen too.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping

import numpy as np

from talweg.dynamics.diagnosis import MAX_STALE_CHANGE, MIN_RATE_FACTOR, MIN_WEIGHTS_REFERENCE_RISE
from talweg.dynamics.evidence import CAUSE_STEPS
from talweg.dynamics.schedule import Priority
from talweg.dynamics.spikes import (
    GRADUAL_MIN_FACTOR,
    GRADUAL_WINDOW,
    LONG_WINDOW,
    MIN_SAMPLE_COUNT,
    SHORT_WINDOW,
    Array,
    compute_reference_rises,
)

# A loss triggers an alert if it exceeds the baseline by this fraction and this many deviations.
MIN_RELATIVE_RISE, MIN_DEVIATIONS = 0.08, 4.5
# So do this many consecutive losses that exceed it by this many deviations.
SUSTAINED_COUNT, SUSTAINED_DEVIATIONS = 3, 2.5
CANDIDATE_FACTOR, CANDIDATE_DEVIATIONS = 1.25, 2.0
# An alert ends this many steps after its last probe.
ALERT_STEPS = 5
# A candidate is as urgent as an alert for this many steps after a confirmed one, and for
# CAUSE_STEPS after a jump of the learning rate or a fall of the second moment.
URGENT_STEPS = 100
# The effects of such a jump or fall last this many steps longer.
RECOVERY_STEPS = 50
# For this many steps after a confirmed probe, another adds little.
CONFIRMED_STEPS = 15
# The weights before each update are saved if the loss has this relative noise, which can hide a
# spike, and for this many steps after a high loss.
MIN_NOISE_FOR_SAVING, SAVING_STEPS = 0.05, 200
# A reference loss is usual if it is within this factor of those of this many previous steps.
USUAL_REFERENCE_FACTOR, USUAL_REFERENCE_STEPS = 1.1, 150
SUSPECT_LAYER_COUNT = 3
_REFRESH_INTERVAL = 10
# Converts the median absolute difference of consecutive normal samples to their deviation.
_DIFFERENCE_TO_DEVIATION = 1.4826 / math.sqrt(2)


class SpikeMonitor:
    def __init__(self) -> None:
        self.probe_step: int | None = None
        """The latest step whose high loss called for a probe."""
        self.alert_start: int | None = None
        self.alert_end = 0
        self.max_usual_loss = -math.inf
        """A loss up to this is neither a candidate nor part of an alert's trigger."""
        self._losses: deque[float] = deque(maxlen=LONG_WINDOW)
        self._differences: deque[float] = deque(maxlen=LONG_WINDOW)
        self._reference_losses: dict[int, float] = {}
        self._count = self._high_count = 0
        self._baseline = self._level = self._relative_noise = 0.0
        self._probed_loss = self._learning_rate = 0.0
        self._threshold = self._sustained_threshold = self._candidate_threshold = math.inf
        self._lowest_level = math.inf
        self._confirmed_step = self._last_explained_step = -math.inf
        self._is_cooling = self._has_ranked_layers = False
        self._usual_squared_norms: Array | None = None

    def update_optimizer_signals(self, step: int, values: Mapping[str, float]) -> None:
        rate = values.get("learning_rate", 0.0)
        has_jumped = rate >= MIN_RATE_FACTOR * self._learning_rate > 0
        if has_jumped or values.get("second_moment_change", 1) <= MAX_STALE_CHANGE:
            self._last_explained_step = step + CAUSE_STEPS
        self._learning_rate = rate

    def update_loss(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):
            if math.isfinite(self._probed_loss):
                self._extend_alert(step, math.inf)
            return
        self._is_cooling &= loss > self._level
        if self.alert_start is None:
            self._check_thresholds(step, loss)
        elif loss - self._baseline > 2 * (self._probed_loss - self._baseline):
            # A larger rise separates the causes better.
            self._extend_alert(step, loss)
        if self._losses:
            self._differences.append(abs(loss - self._losses[-1]))
        self._losses.append(loss)
        self._count += 1
        is_due = self._count >= MIN_SAMPLE_COUNT and not self._count % _REFRESH_INTERVAL
        if is_due and self.alert_start is None:
            self._refresh_thresholds()
            level = self._level
            has_risen = level > GRADUAL_MIN_FACTOR * self._lowest_level > 0
            self._lowest_level = level if has_risen else min(level, self._lowest_level)
            if has_risen:
                self._extend_alert(step, max(loss, level))

    def update_reference_loss(self, step: int, loss: float) -> None:
        self._reference_losses[step] = loss
        if len(self._reference_losses) > SHORT_WINDOW:
            del self._reference_losses[min(self._reference_losses)]

    def update_gradient_norms(self, squared_norms: Array) -> dict[int, float]:
        """Once per alert, return the growth of the gradient norms that grew most, by index."""
        usual = self._usual_squared_norms
        if not np.isfinite(squared_norms).all():
            return {}
        if self.alert_start is None or usual is None:
            self._usual_squared_norms = (
                squared_norms if usual is None else 0.9 * usual + 0.1 * squared_norms
            )
            return {}
        if self._has_ranked_layers or not usual.any():
            return {}
        self._has_ranked_layers = True
        # The second term keeps tensors whose gradient is only rounding error out of the ranking.
        growth = np.sqrt(squared_norms / (usual + 1e-4 * usual.mean()))
        indices = np.argsort(-growth)[:SUSPECT_LAYER_COUNT]
        return {int(index): float(growth[index]) for index in indices if growth[index] > 1}

    def is_urgent(self, step: int) -> bool:
        last_step = max(self._last_explained_step, self._confirmed_step + URGENT_STEPS)
        return self.alert_start is not None or step <= last_step

    def get_probe_priority(self, step: int) -> Priority:
        if step <= self._confirmed_step + CONFIRMED_STEPS:
            return Priority.ROUTINE
        is_clear, is_explained = self.alert_start is not None, step <= self._last_explained_step
        # Only a probe shows the cause of a clear rise, or that a known cause has had an effect.
        if is_clear != is_explained:
            return Priority.ESSENTIAL
        # Or that weights which went bad with no such cause keep doing so.
        last_effect_step = self._last_explained_step + RECOVERY_STEPS
        if last_effect_step < self._confirmed_step >= step - URGENT_STEPS:
            return Priority.ESSENTIAL
        return Priority.URGENT if self.is_urgent(step) else Priority.ROUTINE

    def needs_previous_weights(self, step: int) -> bool:
        is_recent = self.probe_step is not None and step < self.probe_step + SAVING_STEPS
        return is_recent or self._relative_noise >= MIN_NOISE_FOR_SAVING

    def is_reference_usual(self, step: int, loss: float) -> bool:
        first = step - USUAL_REFERENCE_STEPS
        recent = [x for each, x in self._reference_losses.items() if first <= each < step]
        # A single one may be from the start of training, when any loss was higher.
        return len(recent) > 1 and loss <= USUAL_REFERENCE_FACTOR * min(recent)

    def confirm_high_loss(self) -> bool:
        """Alert if the reference loss rose with the latest high loss.

        Return whether it rose so far, at that loss's own weights, that the batch is not the cause.
        """
        step, loss = self.probe_step, self._probed_loss
        if step is None or not self._reference_losses:
            return False
        steps, losses = np.array(sorted(self._reference_losses.items())).T
        rises = compute_reference_rises(steps, losses)
        if not rises[steps >= step - 1].any():
            return False
        self._confirmed_step, self._is_cooling = step, True
        self._extend_alert(step, loss)
        min_rise = MIN_WEIGHTS_REFERENCE_RISE * (loss - self._baseline)
        return bool((rises[steps == step - 1] >= min_rise).any())

    def end_alert(self) -> None:
        self.alert_start, self._has_ranked_layers, self._high_count = None, False, 0
        if self._count >= MIN_SAMPLE_COUNT:
            self._refresh_thresholds()

    def _check_thresholds(self, step: int, loss: float) -> None:
        if math.isinf(self._probed_loss):
            self._probed_loss = 0.0
        # Until the loss is back at its level, only a clear new rise is worth a probe.
        is_high = loss > self._sustained_threshold and not self._is_cooling
        self._high_count = self._high_count + 1 if is_high else 0
        if loss > self._threshold or self._high_count >= SUSTAINED_COUNT:
            self._extend_alert(step, loss)
        elif loss > self._candidate_threshold and not self._is_cooling:
            self.probe_step, self._probed_loss = step, loss

    def _extend_alert(self, step: int, loss: float) -> None:
        if self.alert_start is None:
            self.alert_start = step
        self.probe_step, self.alert_end, self._probed_loss = step, step + ALERT_STEPS, loss

    def _refresh_thresholds(self) -> None:
        losses = list(self._losses)
        recent = statistics.median(losses[-SHORT_WINDOW:])
        deviation = _DIFFERENCE_TO_DEVIATION * statistics.median(self._differences)
        self._baseline = min(recent, statistics.median(losses))
        rise = max(MIN_RELATIVE_RISE * abs(self._baseline), MIN_DEVIATIONS * deviation)
        self._threshold = max(self._baseline + rise, recent + 3 * deviation)
        self._sustained_threshold = recent + max(
            MIN_RELATIVE_RISE * abs(recent), SUSTAINED_DEVIATIONS * deviation
        )
        self._level = statistics.median(losses[-GRADUAL_WINDOW:])
        if self._level > 0:
            # Losses are closer to log-normal than to normal.
            self._relative_noise = min(deviation / self._level, 10)
            factor = math.exp(CANDIDATE_DEVIATIONS * self._relative_noise)
            self._candidate_threshold = self._level * max(CANDIDATE_FACTOR, factor)
        self.max_usual_loss = min(
            self._threshold, self._sustained_threshold, self._candidate_threshold
        )
