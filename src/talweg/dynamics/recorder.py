"""The destinations of a tracker's values: the run log, the user's sink and the recent history."""

import math
import time
import warnings
from collections.abc import Mapping
from typing import Any

from talweg.dynamics.curvature_metrics import Measurement
from talweg.dynamics.divergence import DivergenceDetector
from talweg.dynamics.phase_labels import Phases, phases
from talweg.dynamics.recent_history import RecentHistory
from talweg.dynamics.sinks import Sink
from talweg.dynamics.spike_monitor import SpikeMonitor
from talweg.dynamics.step_signals import SignalCollector
from talweg.storage.runs import Event, RunLog
from talweg.storage.runs.file import Row

# Under a budget, the rows of steps shorter than this are written together, which costs less.
WRITE_INTERVAL_SECONDS = 0.1


class Recorder:
    """Holds no reference to the tracker, so it can write the last steps after that is freed."""

    def __init__(
        self,
        signals: SignalCollector,
        log: RunLog | None,
        sink: Sink | None,
        metadata: dict[str, Any],
    ) -> None:
        self.log = log
        self.divergence = DivergenceDetector()
        self._signals, self._sink, self._metadata = signals, sink, metadata
        self._reported_failures: set[str] = set()
        self._write_interval = WRITE_INTERVAL_SECONDS if metadata["budget"] else 0.0
        self._unwritten_rows: list[Row] = []
        self._next_write_time = 0.0
        self.clear_history()
        if log:
            log.update_metadata(**metadata)
            log.register_flush_hook(self.flush)

    def clear_history(self) -> None:
        self.history, self.monitor = RecentHistory(), SpikeMonitor()

    def flush(self, wait: bool = True) -> None:
        """Record the signals that have reached the host; with `wait`, those of all steps."""
        for signals in self._signals.pop_signals(wait):
            if finite := self._add_to_history(signals.step, signals.values):
                self._unwritten_rows.append(("steps", signals.step, finite))
            self.monitor.update_optimizer_signals(signals.step, signals.values)
            if (loss := signals.values.get("training_loss")) is not None:
                self.check_divergence(signals.step, "training_loss", loss)
                self.monitor.update_loss(signals.step, loss)
            norms = signals.squared_gradient_norms
            if norms is not None and (growth := self.monitor.update_gradient_norms(norms)):
                names = self._signals.parameter_names
                tensors = {names[index]: factor for index, factor in growth.items()}
                self.record_event(signals.step, "gradient_growth", tensors=tensors)
        if wait or time.monotonic() >= self._next_write_time:
            rows, self._unwritten_rows = self._unwritten_rows, []
            if rows and self.log:
                self.log.record_rows(rows)
            self._next_write_time = time.monotonic() + self._write_interval

    def record_values(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        """Store and return the finite `values`."""
        if (finite := self._add_to_history(step, values)) and self.log:
            self.log.record_values(step, finite)
        return finite

    def _add_to_history(self, step: int, values: Mapping[str, float]) -> dict[str, float]:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        if finite:
            self.history.add_values(step, finite)
        return finite

    def record_reference_loss(self, step: int, loss: float) -> None:
        if self.record_values(step, {"reference_loss": loss}):
            self.monitor.update_reference_loss(step, loss)

    def record_measurement(self, step: int, measurement: Measurement) -> None:
        self.record_values(step, measurement.values)
        if self.log:
            # The column name "step" is reserved.
            shares = {
                "step (layer)" if name == "step" else name: share
                for name, share in measurement.layer_shares.items()
            }
            self.log.record_values(step, shares, "layer_shares")
            ritz_values = {str(i): x for i, x in enumerate(measurement.ritz_values, start=1)}
            self.log.record_values(step, ritz_values, "spectra")

    def record_event(self, step: int, kind: str, **details: Any) -> None:
        self.history.events.append(Event(step, kind, details))
        if self.log:
            self.log.record_event(step, kind, **details)

    def publish(self, step: int, record: Mapping[str, float]) -> None:
        if self._sink and record:
            try:
                self._sink(step, record)
            except Exception as error:
                self.report_failure(step, "Sending a record to log_to", error)

    def check_divergence(self, step: int, name: str, loss: float) -> None:
        if transition := self.divergence.update(name, loss):
            reason = f"The {name.replace('_', ' ')} is {loss:.3g}."
            self.record_event(step, transition, reason=reason)

    def find_recent_phases(self) -> Phases:
        return phases(self.history.build_run(self._metadata))

    def report_failure(self, step: int, action: str, error: Exception) -> None:
        """Log the exception, and warn once per action and exception type."""
        message = f"{type(error).__name__}: {error}"
        self.record_event(step, "failed", error=message)
        if (key := action + type(error).__name__) not in self._reported_failures:
            self._reported_failures.add(key)
            text = f"{action} failed at step {step}, and training continues. {message}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
