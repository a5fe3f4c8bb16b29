"""The choice of the work that a tracker does after each step."""

import enum

from talweg.dynamics.curvature_planner import CurvaturePlanner
from talweg.dynamics.schedule import PLANNING_INTERVAL, Budget, Priority
from talweg.dynamics.spike_monitor import SpikeMonitor


class Task(enum.IntFlag):
    """Work that all ranks must do together. Rank 0 decides, since the ranks' clocks differ."""

    NONE = 0
    SAMPLE_NEXT_UPDATE = enum.auto()
    SNAPSHOT_NEXT_UPDATE = enum.auto()
    SAVE_NEXT_WEIGHTS = enum.auto()
    # The members from here on are measurements, which wait for the device.
    REFERENCE_LOSS = enum.auto()
    HEADROOM = enum.auto()
    PROPOSE_SUBSET = enum.auto()
    DECIDE_SUBSET = enum.auto()
    CURVATURE = enum.auto()
    SPIKE_PROBE = enum.auto()
    DIAGNOSIS = enum.auto()
    WORST_EXAMPLES = enum.auto()

    @property
    def has_measurement(self) -> bool:
        return self >= Task.REFERENCE_LOSS


class TaskScheduler:
    """Measures `every` so many steps, or within `budget`. Exactly one of the two is set."""

    def __init__(
        self,
        every: int,
        budget: Budget | None,
        planner: CurvaturePlanner,
        measures_headroom: bool,
        may_defer_curvature: bool,
    ) -> None:
        self.budget = budget
        self._every, self._planner = every, planner
        self._measures_headroom, self._may_defer_curvature = measures_headroom, may_defer_curvature

    def restart(self, step: int) -> Task:
        """Continue after `step`, and return the tasks that concern the next update."""
        self.probed_step: int | None = None
        self._is_forward_due = self.budget is not None or not (step + 1) % self._every
        self._is_snapshot_due = self._measures_headroom and self._is_forward_due
        self._is_subset_proposed = self._is_alert_sampled = False
        snapshot = Task.SNAPSHOT_NEXT_UPDATE if self._is_snapshot_due else Task.NONE
        return Task.SAMPLE_NEXT_UPDATE | snapshot

    def select_tasks(
        self, step: int, monitor: SpikeMonitor, has_loss: bool, has_batch: bool
    ) -> Task:
        if self.budget is None:
            tasks = self._select_fixed_tasks(step, has_loss)
        else:
            is_urgent = monitor.alert_start is not None and monitor.probe_step != self.probed_step
            tasks = self._select_budgeted_tasks(self.budget, has_loss, is_urgent)
        if has_loss:
            tasks |= self._select_spike_tasks(step, monitor)
        self.probed_step = monitor.probe_step
        if has_batch and self._is_snapshot_due:
            tasks |= Task.HEADROOM
        self._is_snapshot_due = self._is_forward_due and has_batch and self._measures_headroom
        if self._is_snapshot_due:
            tasks |= Task.SNAPSHOT_NEXT_UPDATE
        return tasks

    def may_skip_step(self, monitor: SpikeMonitor) -> bool:
        """Return whether nothing is due after this step, unless its loss is high."""
        return (
            self.budget is not None
            and self.budget.step_count % PLANNING_INTERVAL > 0
            and self.budget.has_short_steps
            and not (self._is_forward_due or self._is_subset_proposed)
            and monitor.alert_start is None
        )

    def _select_fixed_tasks(self, step: int, has_loss: bool) -> Task:
        self._is_forward_due = not (step + 1) % self._every
        if step % self._every:
            return Task.SAMPLE_NEXT_UPDATE
        reference = Task.REFERENCE_LOSS if has_loss else Task.NONE
        return Task.SAMPLE_NEXT_UPDATE | Task.CURVATURE | reference

    def _select_budgeted_tasks(self, budget: Budget, has_loss: bool, is_urgent: bool) -> Task:
        if not budget.step_count % PLANNING_INTERVAL:
            budget.update_step_duration()
        tasks = Task.SAMPLE_NEXT_UPDATE if budget.claim_sample() else Task.NONE
        if self._is_forward_due and has_loss:
            tasks |= Task.REFERENCE_LOSS
        self._is_forward_due = budget.claim_forward_measurement()
        if (cost_seconds := self._planner.cost_seconds) is not None:
            if budget.allows_curvature(cost_seconds, is_urgent):
                tasks |= Task.CURVATURE
        elif budget.step_count == 1 and not (self._may_defer_curvature and has_loss):
            # Curvature was asked for by name, or is all that there is to record.
            tasks |= Task.CURVATURE
        elif self._is_subset_proposed:
            self._is_subset_proposed = False
            tasks |= Task.DECIDE_SUBSET
        elif budget.claim_planning():
            self._is_subset_proposed = True
            tasks |= Task.PROPOSE_SUBSET
        return tasks

    def _select_spike_tasks(self, step: int, monitor: SpikeMonitor) -> Task:
        budget, tasks = self.budget, Task.NONE
        is_urgent = monitor.is_urgent(step)
        if monitor.needs_previous_weights(step) and (not budget or budget.allows_saving(is_urgent)):
            tasks = Task.SAVE_NEXT_WEIGHTS
        is_new = monitor.probe_step != self.probed_step
        if is_new and (not budget or budget.allows_probe(monitor.get_probe_priority(step))):
            tasks |= Task.SPIKE_PROBE
        if monitor.alert_start is None:
            return tasks
        if step >= monitor.alert_end:
            is_affordable = budget is None or budget.allows_worst_examples()
            tasks |= Task.DIAGNOSIS | (Task.WORST_EXAMPLES if is_affordable else Task.NONE)
        elif not self._is_alert_sampled or (budget and budget.allows_probe(Priority.ROUTINE)):
            # One sample is enough to show a second moment that has fallen.
            tasks |= Task.SAMPLE_NEXT_UPDATE
        self._is_alert_sampled = step < monitor.alert_end
        return tasks
