"""Tracking a training run: per-step signals, forward-only probes and curvature."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from numbers import Integral
from typing import Any, SupportsFloat

from torch import Tensor

from talweg.averaging.optimizers import Optimizers, collect_optimizers
from talweg.curvature.measures import SANE_EPSILON, SANE_REFERENCE
from talweg.dynamics.curvature_metrics import MEASURES, CurvatureCollector, resolve_measures
from talweg.dynamics.curvature_planner import CurvaturePlanner
from talweg.dynamics.instability import Instability
from talweg.dynamics.optimizers import is_adaptive
from talweg.dynamics.probes import ForwardProbes
from talweg.dynamics.recorder import Recorder
from talweg.dynamics.schedule import DEFAULT_BUDGET, Budget, OverheadTimer
from talweg.dynamics.sinks import create_sink
from talweg.dynamics.step_hooks import register_update_hooks
from talweg.dynamics.step_signals import SignalCollector
from talweg.dynamics.task_runner import TaskRunner
from talweg.dynamics.task_scheduler import TaskScheduler
from talweg.errors import InputError
from talweg.hvp.parameters import ParameterLike
from talweg.objective import Objective
from talweg.storage.runs import RunLog, SaneDefinition

STATE_VERSION = 1


class Tracker:
    """Records a run's dynamics and diagnoses its spikes. Call `step()` after each update.

    Every step records the loss, the rates, and the sizes of the gradient and the update. The
    headroom and the curvature are measured `every` so many steps, or as often as keeps the whole
    tracker within `budget` (by default 5%) of the training time. `optimizer` may be a list.

    `measures` selects what to measure: by default, the headroom and all that the top eigenpair
    gives. SANE, N_eff and the spectrum take `spectrum_steps` Hessian-vector products, so
    `spectrum_every` can space them further apart. `last_layers` or `params` select a reduced
    Hessian. `on_instability` is called with each `Instability`, a few steps after it starts.

    Records go to the log in the directory `run`, and to `log_to`: a TensorBoard writer, a W&B run
    or a function of (step, record). Tracking changes nothing in the training run and never ends
    it: a measurement that fails gives a warning.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizers = None,
        *,
        every: int | None = None,
        budget: float | None = None,
        measures: str | Iterable[str] | None = None,
        run: str | os.PathLike[str] | None = None,
        log_to: Any = None,
        on_instability: Callable[[Instability], object] | None = None,
        last_layers: int | None = None,
        params: ParameterLike | Iterable[ParameterLike] | None = None,
        spectrum_steps: int = 100,
        spectrum_every: int = 1,
        eigenvectors: int = 1,
    ) -> None:
        _check_arguments(objective, every, budget, on_instability)
        _check_counts(
            every=every,
            spectrum_steps=spectrum_steps,
            spectrum_every=spectrum_every,
            eigenvectors=eigenvectors,
        )
        optimizers, selected = collect_optimizers(optimizer), resolve_measures(measures)
        sink = None if log_to is None else create_sink(log_to)
        budget = None if every else budget or DEFAULT_BUDGET
        self._on_instability, self._has_budget = on_instability, budget is not None
        self.timer = OverheadTimer()
        """The time used so far. The callbacks add their own work to it."""

        with self.timer.time_overhead("setup"):
            self.objective = objective.replace(mode=objective.mode or "train").pinned()
            communicator = self.objective.communicator
            signals = SignalCollector(self.objective.model, optimizers, communicator)
            probes = ForwardProbes(self.objective, optimizers)
            self._collector = CurvatureCollector(
                self.objective,
                {
                    "last_layers": last_layers,
                    "params": list(params) if isinstance(params, Iterator) else params,
                },
                selected,
                spectrum_steps,
                eigenvectors,
            )
        has_second_moment = any(map(is_adaptive, optimizers))
        self._planner = CurvaturePlanner(self.objective, self.timer, 1 + has_second_moment)
        metadata = {
            "optimizer": " + ".join(type(each).__name__ for each in optimizers) or None,
            "adaptive": has_second_moment,
            "parameter_groups": [
                f"{type(each).__name__} {index}"
                for each in optimizers
                for index in range(len(each.param_groups))
            ],
            "parameter_names": signals.parameter_names,
            "mode": self.objective.mode,
            "last_layers": last_layers,
            "reduced": last_layers is not None or params is not None,
            "num_parameters": self._collector.hessian.shape[0],
            "every": every,
            "budget": budget,
            "measures": [name for name in MEASURES if name in selected],
            "spectrum_steps": spectrum_steps,
            **SaneDefinition("magnitudes", SANE_EPSILON, SANE_REFERENCE).to_metadata(),
        }
        writes = communicator.rank == 0
        log = None if run is None else RunLog(run, "tracker", objective.model, writes)
        self._recorder = Recorder(signals, log, sink, metadata)
        scheduler = TaskScheduler(
            every or 0,
            Budget(budget, self.timer) if budget else None,
            self._planner,
            measures_headroom=bool(optimizers) and "learning_rate_headroom" in selected,
            may_defer_curvature=bool(optimizers) and measures is None,
        )
        self._runner = runner = TaskRunner(
            self.objective,
            signals,
            probes,
            self._collector,
            self._planner,
            scheduler,
            self._recorder,
            self.timer,
            spectrum_every,
        )

        cleanup = ExitStack()
        for each in optimizers:
            cleanup.push(register_update_hooks(each, runner.before_update, runner.after_update))
        cleanup.callback(self._recorder.flush)
        self._finalizer = weakref.finalize(self, cleanup.close)

    @property
    def steps(self) -> int:
        return self._runner.step

    @steps.setter
    def steps(self, step: int) -> None:
        self._runner.restart(step)

    def step(
        self,
        loss: SupportsFloat | None = None,
        *,
        batch: Any = None,
        batches: Iterable[Any] | None = None,
        gradient_norm: SupportsFloat | None = None,
    ) -> dict[str, float] | None:
        """Count a step. Return its record if the curvature or the headroom was measured.

        `loss` is the step's training loss, which shows the spikes. `batch` is the batch that
        produced the update, or `batches` its micro-batches: the headroom needs them.
        `gradient_norm` is the norm before clipping, as `clip_grad_norm_` returns it.
        """
        if batch is not None and batches is not None:
            raise InputError("Pass batch= or batches=, not both.")
        batches = [batch] if batch is not None else list(batches or ())
        record, instabilities = self._runner.finish_step(loss, batches, gradient_norm)
        for instability in instabilities if self._on_instability else ():
            self._on_instability(instability)  # type: ignore[misc]
        return record

    def measure(self) -> dict[str, float]:
        """Measure the curvature now, whatever the schedule, and log it at the current step."""
        return self._runner.measure_now()

    def log(self, **values: SupportsFloat) -> None:
        """Add your own values, such as `held_out_loss`, to the current step."""
        if reserved := values.keys() & {"step", *MEASURES}:
            raise InputError(
                f"These names are reserved for the tracker: {', '.join(sorted(reserved))}."
            )
        numbers = {
            name: float(value.detach() if isinstance(value, Tensor) else value)
            for name, value in values.items()
        }
        self._recorder.publish(self.steps, self._recorder.record_values(self.steps, numbers))

    def flush(self) -> None:
        """Wait for the device, and log the latest steps, whose signals may still be on it."""
        self._recorder.flush()

    def close(self) -> None:
        """Flush, and remove the optimiser hooks. Garbage collection does the same."""
        self._finalizer()

    @property
    def diverged(self) -> bool:
        self.flush()
        return self._recorder.divergence.has_diverged

    @property
    def phase(self) -> str:
        """The phase of the latest loss: "stable", "peak" or "cooling"."""
        if self.diverged:
            return "peak"
        labels = self._recorder.find_recent_phases().labels
        return str(labels[-1]) if len(labels) else "stable"

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        log = self._recorder.log
        return {
            "version": STATE_VERSION,
            "steps": self.steps,
            "last_spectrum": self._runner.last_spectrum_step,
            "divergence": self._recorder.divergence.state_dict(),
            "log": log.get_position() if log else None,
            **self._planner.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION or "divergence" not in state:
            raise InputError(f"This is not a Tracker's state of version {STATE_VERSION}.")
        self.flush()
        self._recorder.divergence.load_state_dict(state["divergence"])
        self._recorder.clear_history()
        self.steps, self._runner.last_spectrum_step = state["steps"], state["last_spectrum"]
        self._planner.load_state_dict(state)
        subset = self._planner.subset if self._has_budget else None
        self._collector.set_objective(subset.apply(self.objective) if subset else self.objective)
        if self._recorder.log:
            self._recorder.log.resume(state["log"], self.steps)


def _check_arguments(
    objective: Any, every: int | None, budget: float | None, on_instability: Any
) -> None:
    if not isinstance(objective, Objective):
        raise InputError(
            "Tracker takes an Objective first: talweg.Objective(model, batches, loss)."
        )
    if every is not None and budget is not None:
        raise InputError("Pass every= or budget=, not both.")
    if budget is not None and not 0 < budget <= 1:
        raise InputError(f"budget must be a fraction in (0, 1], got {budget}: 0.05 means 5%.")
    if on_instability is not None and not callable(on_instability):
        raise InputError(f"on_instability must be callable, got {type(on_instability).__name__}.")


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise InputError(f"{name} must be a positive integer, got {count!r}.")
