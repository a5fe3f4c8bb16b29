"""The work of a tracker around each update and after each step, charged to its timer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, SupportsFloat

import torch
from torch.optim import Optimizer

from talweg.dynamics.curvature_metrics import CurvatureCollector, Measurement
from talweg.dynamics.curvature_planner import CurvaturePlanner
from talweg.dynamics.instability import ExampleLoss, Instability
from talweg.dynamics.probes import ForwardProbes
from talweg.dynamics.recorder import Recorder
from talweg.dynamics.schedule import Account, OverheadTimer, TimedBlock
from talweg.dynamics.step_signals import SignalCollector
from talweg.dynamics.task_scheduler import Task, TaskScheduler
from talweg.errors import NonFiniteError
from talweg.objective import Objective
from talweg.objective.batches import get_model_device

_LOG_ONLY_COLUMNS = ("step", "second_moment_tensor", "curvature_examples")


class TaskRunner:
    """Every rank calls the same methods, since measurements are collective."""

    def __init__(
        self,
        objective: Objective,
        signals: SignalCollector,
        probes: ForwardProbes,
        collector: CurvatureCollector,
        planner: CurvaturePlanner,
        scheduler: TaskScheduler,
        recorder: Recorder,
        timer: OverheadTimer,
        spectrum_every: int,
    ) -> None:
        self.last_spectrum_step: int | None = None
        self._model, self._communicator = objective.model, objective.communicator
        self._signals, self._probes, self._collector = signals, probes, collector
        self._planner, self._scheduler = planner, scheduler
        self._recorder, self._timer, self._spectrum_every = recorder, timer, spectrum_every
        self.restart(0)

    def restart(self, step: int) -> None:
        """Continue after `step`, with nothing retained from earlier steps."""
        self.step = self._diagnosed_step = step
        self._compared_step: int | None = None
        self._signals.reset()
        self._probes.release_batches()
        self._prepare_next_update(self._scheduler.restart(step))

    def before_update(self, optimizer: Optimizer) -> None:
        if self._signals.is_sampling:
            with self._charge("sampling"):
                self._signals.before_update(optimizer)
        if self._probes.is_snapshot_requested:
            with self._charge("forward"):
                self._probes.before_update(optimizer)
        if self._saves_weights:
            with self._charge("saving"):
                self._save_weights(optimizer)
        step, self._compared_step = self._compared_step, None
        if step is not None:
            with self._charge("curvature"):
                comparison = self._collector.compare_with_training_gradient(optimizer)
                self._recorder.record_values(step, comparison)

    def after_update(self, optimizer: Optimizer) -> None:
        with self._charge("sampling" if self._signals.is_sampling else "logging"):
            self._signals.after_update(optimizer)
        if self._probes.is_snapshot_requested:
            with self._charge("forward"):
                self._probes.after_update(optimizer)

    def finish_step(
        self,
        loss: SupportsFloat | None,
        batches: Sequence[Any],
        gradient_norm: SupportsFloat | None,
    ) -> tuple[dict[str, float] | None, list[Instability]]:
        """Return the step's record, if it has one, and the newly diagnosed instabilities."""
        self._timer.count_step()
        self.step += 1
        recorder, tasks = self._recorder, Task.NONE
        with self._charge("logging"):
            if recorder.log:
                recorder.log.begin_training()
            self._probes.retain_batches(self.step, batches)
            self._signals.finish_step(self.step, loss, gradient_norm)
            if self._may_skip_step():
                self._signals.is_sampling = False
                return None, []
            recorder.flush(wait=False)
            tasks = self._select_tasks(loss is not None, bool(batches))
        result = self._run_tasks(tasks) if tasks.has_measurement else (None, [])
        self._prepare_next_update(tasks)
        return result

    def measure_now(self) -> dict[str, float]:
        self._wait_for_device()
        return self._publish_record(self._measure_curvature(with_spectrum=True))

    def _charge(self, account: Account) -> "_GuardedBlock":
        return _GuardedBlock(self._timer.time_overhead(account), self._recorder, self.step)

    def _may_skip_step(self) -> bool:
        """Return whether this step's signals can wait, to be processed with the next ones."""
        monitor = self._recorder.monitor
        return (
            self._signals.latest_host_loss <= monitor.max_usual_loss
            and self._scheduler.may_skip_step(monitor)
        )

    def _select_tasks(self, has_loss: bool, has_batch: bool) -> Task:
        tasks = self._scheduler.select_tasks(self.step, self._recorder.monitor, has_loss, has_batch)
        if (communicator := self._communicator).world_size > 1:
            tasks = Task(int(communicator.all_reduce_max(tasks.value * (communicator.rank == 0))))
        return tasks

    def _prepare_next_update(self, tasks: Task) -> None:
        self._signals.is_sampling = Task.SAMPLE_NEXT_UPDATE in tasks
        self._probes.request_snapshot(Task.SNAPSHOT_NEXT_UPDATE in tasks)
        self._saves_weights = Task.SAVE_NEXT_WEIGHTS in tasks
        if not (self._saves_weights or self._recorder.monitor.needs_previous_weights(self.step)):
            self._probes.release_weights()

    def _save_weights(self, optimizer: Optimizer) -> None:
        # On a GPU the previous step's loss arrives about now. If it is high, keep its weights.
        if self._signals.has_pending_steps:
            probe_step = self._recorder.monitor.probe_step
            self._recorder.flush(wait=False)
            self._saves_weights = self._recorder.monitor.probe_step == probe_step
        if self._saves_weights:
            self._probes.save_weights(optimizer, self.step + 1)

    def _run_tasks(self, tasks: Task) -> tuple[dict[str, float] | None, list[Instability]]:
        self._wait_for_device()
        recorder, shares, instabilities = self._recorder, {}, []
        if Task.REFERENCE_LOSS in tasks:
            with self._charge("forward"):
                self._measure_reference_loss()
        if Task.SPIKE_PROBE in tasks and (step := recorder.monitor.probe_step) is not None:
            with self._charge("probe"):
                self._probe_spike(step)
        if Task.HEADROOM in tasks:
            with self._charge("forward"):
                rate = recorder.history.get_values(self.step).get("learning_rate", math.nan)
                recorder.record_values(self.step, self._probes.measure_headroom(self.step, rate))
        if tasks & (Task.PROPOSE_SUBSET | Task.DECIDE_SUBSET):
            with self._charge("setup"):
                self._plan_curvature(Task.PROPOSE_SUBSET in tasks)
        if Task.CURVATURE in tasks:
            last, period = self.last_spectrum_step, self._spectrum_every
            shares = self._measure_curvature(last is None or self.step // period > last // period)
        if Task.DIAGNOSIS in tasks:
            with self._charge("diagnosis"):
                instabilities = self._diagnose_alert(Task.WORST_EXAMPLES in tasks)
        has_headroom = "learning_rate_headroom" in recorder.history.get_values(self.step)
        has_record = Task.CURVATURE in tasks or has_headroom
        return self._publish_record(shares) if has_record else None, instabilities

    def _wait_for_device(self) -> None:
        """The wait is outside the accounts, since the queued work is that of training."""
        if (device := get_model_device(self._model)).type != "cpu":
            torch.accelerator.synchronize(device)
        with self._charge("logging"):
            self._recorder.flush()

    def _measure_reference_loss(self) -> None:
        self._recorder.record_reference_loss(self.step, self._probes.measure_reference_loss())

    def _probe_spike(self, step: int) -> None:
        """Evaluate other data at the weights of the high loss of `step`, and at the current."""
        recorder, monitor = self._recorder, self._recorder.monitor
        self._scheduler.probed_step = step
        previous_loss = self._probes.measure_previous_reference_loss(step)
        if previous_loss is not None:
            # Those weights are the result of the previous step's update.
            recorder.record_reference_loss(step - 1, previous_loss)
        is_usual = previous_loss is not None and monitor.is_reference_usual(step - 1, previous_loss)
        if not is_usual and "reference_loss" not in recorder.history.get_values(self.step):
            self._measure_reference_loss()
        has_bad_weights = monitor.confirm_high_loss()
        may_be_batch = monitor.alert_start is not None and not has_bad_weights
        if may_be_batch and (loss := self._probes.measure_repeated_batch_loss(step)) is not None:
            recorder.record_values(step, {"repeated_batch_loss": loss})

    def _plan_curvature(self, is_first_step: bool) -> None:
        assert self._scheduler.budget is not None
        if not is_first_step:
            loss = self._recorder.history.get_values(self.step).get("training_loss")
            self._collector.set_objective(self._planner.decide_subset(loss))
        elif not self._planner.is_decided:
            self._planner.propose_subset(self._scheduler.budget)

    def _measure_curvature(self, with_spectrum: bool) -> dict[str, float]:
        """Record the measures, and return the layer shares, which are not columns."""
        recorder, measurement = self._recorder, Measurement()
        start_seconds = self._timer.total_seconds
        if with_spectrum:
            self.last_spectrum_step = self.step
        with self._charge("curvature"):
            try:
                self._collector.measure(
                    measurement, self._signals.get_group_settings(), with_spectrum
                )
            except NonFiniteError:
                self._collector.reset()
                loss = measurement.values.get("loss", math.nan)
                recorder.check_divergence(self.step, "loss", loss)
                if not recorder.divergence.has_diverged:
                    raise
            else:
                self._compared_step = self.step
                recorder.check_divergence(self.step, "loss", measurement.values["loss"])
        with self._charge("curvature"):
            recorder.record_measurement(self.step, measurement)
        self._planner.cost_seconds = self._timer.total_seconds - start_seconds
        self._planner.is_decided = True
        return {f"layer_share/{name}": share for name, share in measurement.layer_shares.items()}

    def _publish_record(self, layer_shares: dict[str, float]) -> dict[str, float]:
        recorder = self._recorder
        values = recorder.history.get_values(self.step)
        record = {name: x for name, x in values.items() if name not in _LOG_ONLY_COLUMNS}
        record |= layer_shares
        with self._timer.time_overhead("logging"):
            recorder.publish(self.step, record)
        status = {"diverged": 1.0} if recorder.divergence.has_diverged else {}
        return {"step": self.step, **record, **status}

    def _diagnose_alert(self, with_examples: bool) -> list[Instability]:
        """End the alert, and return the instabilities that started since the previous one."""
        recorder = self._recorder
        alert_start = recorder.monitor.alert_start or 0
        recorder.monitor.end_alert()
        instabilities = [
            instability
            for instability in recorder.find_recent_phases().instabilities
            if instability.start > self._diagnosed_step and instability.end >= alert_start - 1
        ]
        for index, instability in enumerate(instabilities if with_examples else ()):
            step = instability.cause_step if instability.cause == "batch" else None
            if step is not None and (examples := self._probes.find_worst_examples(step)):
                recorder.record_event(step, "worst_examples", examples=examples)
                worst_examples = tuple(ExampleLoss(**each) for each in examples)
                instabilities[index] = replace(instability, worst_examples=worst_examples)
        self._probes.release_batches()
        self._diagnosed_step = max((i.peak for i in instabilities), default=self._diagnosed_step)
        return instabilities


class _GuardedBlock:
    """Times a block, and turns its exception into a warning, so that training continues."""

    def __init__(self, block: TimedBlock, recorder: Recorder, step: int) -> None:
        self._block, self._recorder, self._step = block, recorder, step

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        self._block.__exit__()
        if not isinstance(error, Exception):
            return False
        self._recorder.report_failure(self._step, "A measurement", error)
        return True
