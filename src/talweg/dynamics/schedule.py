"""The time that a tracker has used, and the work that its budget allows."""

import enum
import statistics
from collections import defaultdict, deque
from time import perf_counter
from typing import Literal

Account = Literal[
    "setup", "logging", "sampling", "forward", "saving", "probe", "diagnosis", "curvature"
]

DEFAULT_BUDGET = 0.05
# The budget holds from this step on. Before it, spikes may use the allowance of the steps to come.
BUDGET_HORIZON = 1000
# Upper limits, as fractions of the budget: for tier 1, tier 2 and the copies of the weights.
SAMPLING_SHARE, FORWARD_SHARE, SAVING_SHARE = 0.18, 0.25, 0.15
# The fraction of the budget that routine work leaves for spikes.
RESERVE_SHARE = 0.1
# The essential probes of spikes get this fraction even if that overdraws the budget.
ESSENTIAL_SHARE = 0.5
# Each other kind of work gets this fraction even on a model so small that logging takes it all.
MIN_SHARE = 0.05
MIN_FORWARD_INTERVAL, MAX_FORWARD_INTERVAL = 10, 200
# The curvature's examples are chosen so that one measurement takes this fraction of the budget of
# BUDGET_HORIZON steps. The choice is made at a multiple of PLANNING_INTERVAL.
CURVATURE_SHARE, PLANNING_INTERVAL = 0.15, 10
# Steps with a smaller allowance are short: they are processed PLANNING_INTERVAL at a time, which
# makes logging a third cheaper. Under the default budget, that is a step of 15 ms.
MAX_SHORT_STEP_ALLOWANCE = 0.00075


class Priority(enum.IntEnum):
    ROUTINE = enum.auto()
    URGENT = enum.auto()
    """May use the reserve."""
    ESSENTIAL = enum.auto()
    """May overdraw the budget, which other work then waits for: a cause is lost without it."""


class OverheadTimer:
    """Divides the time since the first step between training and the tracker's accounts."""

    def __init__(self) -> None:
        self.seconds: defaultdict[Account, float] = defaultdict(float)
        self.total_seconds = 0.0
        self.training_seconds = 0.0
        self.step_count = 0
        self._origin = 0.0
        self._durations: deque[float] = deque(maxlen=32)

    def read_clock(self) -> float:
        return perf_counter()

    def count_step(self) -> None:
        elapsed = self.read_clock() - self.total_seconds
        if self.step_count:
            self._durations.append(elapsed - self._origin - self.training_seconds)
            self.training_seconds = elapsed - self._origin
        else:
            self._origin = elapsed
        self.step_count += 1

    @property
    def step_seconds(self) -> float:
        """The recent median, which compilation, validation and checkpoints do not inflate."""
        return statistics.median(self._durations) if self._durations else 0.0

    def add_seconds(self, account: Account, seconds: float) -> None:
        self.seconds[account] += seconds
        self.total_seconds += seconds

    def time_overhead(self, account: Account) -> "TimedBlock":
        """Return a context that charges `account`. Such contexts must not be nested."""
        return TimedBlock(self, account)


class TimedBlock:
    """A class, because a generator-based context costs several times as much at every step."""

    def __init__(self, timer: OverheadTimer, account: Account) -> None:
        self._timer, self._account = timer, account

    def __enter__(self) -> None:
        self._start = self._timer.read_clock()

    def __exit__(self, *_: object) -> None:
        self._timer.add_seconds(self._account, self._timer.read_clock() - self._start)


class Budget:
    """Says which work fits, so that tracking adds `fraction` to the training time."""

    def __init__(self, fraction: float, timer: OverheadTimer) -> None:
        self._fraction, self._timer = fraction, timer
        self._max_forward_interval = MAX_FORWARD_INTERVAL * max(DEFAULT_BUDGET / fraction, 1)
        self._forward_step = self._forward_count = self._sample_count = 1
        self._next_planning_step = PLANNING_INTERVAL
        self._allows_routine_saving = True
        self.has_short_steps = False
        """As of the latest `update_step_duration`."""

    @property
    def step_count(self) -> int:
        return self._timer.step_count

    @property
    def target_curvature_seconds(self) -> float:
        return self._fraction * CURVATURE_SHARE * BUDGET_HORIZON * self._timer.step_seconds

    def update_step_duration(self) -> None:
        self.has_short_steps = self._fraction * self._timer.step_seconds < MAX_SHORT_STEP_ALLOWANCE

    def claim_sample(self) -> bool:
        """Return whether the next update's tensor statistics fit into tier 1's share."""
        seconds, allowance = self._timer.seconds, self._fraction * self._timer.training_seconds
        limit = max(SAMPLING_SHARE * allowance - seconds["logging"], MIN_SHARE * allowance)
        is_allowed = seconds["sampling"] * (1 + 1 / self._sample_count) <= limit
        self._sample_count += is_allowed
        return is_allowed

    def claim_forward_measurement(self) -> bool:
        """Return whether the next step should measure the headroom and the reference loss."""
        timer = self._timer
        elapsed_steps = timer.step_count + 1 - self._forward_step
        if elapsed_steps < MIN_FORWARD_INTERVAL or elapsed_steps % MIN_FORWARD_INTERVAL:
            return False
        allowed_seconds = FORWARD_SHARE * self._fraction * timer.step_seconds * elapsed_steps
        is_overdue = elapsed_steps + MIN_FORWARD_INTERVAL > self._max_forward_interval
        if self._forward_seconds > allowed_seconds and not is_overdue:
            return False
        self._forward_step = timer.step_count + 1
        self._forward_count += 1
        return True

    def claim_planning(self) -> bool:
        """Return whether to choose the curvature's examples now, which takes forward passes."""
        timer = self._timer
        if timer.step_count < self._next_planning_step:
            return False
        cost_seconds = 2 * self.target_curvature_seconds
        # On short steps the fixed costs are so high that their estimate is too coarse to borrow on.
        is_allowed = self.allows_curvature(cost_seconds) or (
            not self.has_short_steps and self._fits_by_horizon(cost_seconds, may_use_reserve=True)
        )
        # A second attempt is needed only if this one fails.
        self._next_planning_step += BUDGET_HORIZON if is_allowed else PLANNING_INTERVAL
        return is_allowed

    def allows_curvature(self, cost_seconds: float, is_urgent: bool = False) -> bool:
        """Unlike a spike, curvature never uses the allowance of the steps to come."""
        timer = self._timer
        seconds = timer.total_seconds + cost_seconds + self._forward_seconds
        # The first measurement may use the reserve, so that a short run has one.
        is_urgent |= not timer.seconds["curvature"]
        fits = seconds <= self._fraction * timer.training_seconds
        return (fits and self._fits_by_horizon(cost_seconds, is_urgent)) or (
            self._fits_minimum_share(cost_seconds)
        )

    def allows_saving(self, is_urgent: bool) -> bool:
        """Return whether the weights may be copied before the next update."""
        timer = self._timer
        if not timer.step_count % PLANNING_INTERVAL:
            # Not at every step, where this check would cost as much as a small model's copy.
            self._allows_routine_saving = self.allows_probe(Priority.ROUTINE)
        allowance = SAVING_SHARE * self._fraction * timer.training_seconds
        return (is_urgent or self._allows_routine_saving) and timer.seconds["saving"] <= allowance

    def allows_probe(self, priority: Priority) -> bool:
        # A probe takes less than half of the forward passes of a search.
        return self._fits_by_horizon(self._forward_seconds / 2, priority > Priority.ROUTINE) or (
            priority is Priority.ESSENTIAL
            and self._timer.seconds["probe"] <= ESSENTIAL_SHARE * self._get_horizon_allowance()
        )

    def allows_worst_examples(self) -> bool:
        min_seconds = MIN_SHARE * self._get_horizon_allowance()
        return self._timer.seconds["diagnosis"] <= min_seconds or self.allows_probe(Priority.URGENT)

    @property
    def _forward_seconds(self) -> float:
        return self._timer.seconds["forward"] / self._forward_count

    def _sum_per_step_accounts(self) -> float:
        seconds = self._timer.seconds
        return seconds["logging"] + seconds["sampling"] + seconds["saving"]

    def _count_remaining_steps(self) -> int:
        return max(BUDGET_HORIZON - self._timer.step_count, 0)

    def _get_horizon_allowance(self) -> float:
        timer = self._timer
        remaining_seconds = self._count_remaining_steps() * timer.step_seconds
        return self._fraction * (timer.training_seconds + remaining_seconds)

    def _estimate_committed_seconds(self) -> float:
        """Return the cost of tiers 1 and 2 until `BUDGET_HORIZON`, and of one search after it."""
        remaining_steps, forward_seconds = self._count_remaining_steps(), self._forward_seconds
        if self._forward_count == 1:
            # The first search has no previous result to start from, so it takes more passes.
            forward_seconds /= 2
        mean_seconds = self._sum_per_step_accounts() / self._timer.step_count
        forward_count = remaining_steps // self._max_forward_interval + 1
        return remaining_steps * mean_seconds + forward_count * forward_seconds

    def _fits_by_horizon(self, cost_seconds: float, may_use_reserve: bool = False) -> bool:
        """Return whether `cost_seconds` fit by `BUDGET_HORIZON`, or after it, now."""
        seconds = self._timer.total_seconds + self._estimate_committed_seconds() + cost_seconds
        share = 1 if may_use_reserve else 1 - RESERVE_SHARE
        return seconds <= share * self._get_horizon_allowance()

    def _fits_minimum_share(self, cost_seconds: float) -> bool:
        """Apply only where the budget cannot be kept, so that curvature is still measured."""
        seconds, allowance = self._timer.seconds, self._fraction * self._timer.training_seconds
        return (
            self._sum_per_step_accounts() + seconds["forward"] > allowance
            and seconds["curvature"] + cost_seconds <= MIN_SHARE * allowance
        )
