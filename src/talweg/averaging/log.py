"""An Averager's entries in a run log, which several Averagers may share."""

import os
import weakref
from pathlib import Path
from typing import Any

from torch import nn

from talweg.averaging.rules import Rule
from talweg.distributed.communicator import Communicator
from talweg.errors import InputError
from talweg.storage.runs import RunLog

# Logs whose Averager has not taken a step, and so may be one of several for the coming run.
_unstarted_logs: weakref.WeakSet["AveragerLog"] = weakref.WeakSet()


class AveragerLog:
    """Appends `name` to the source, the `average_loss` column and the events. `run` may be None."""

    def __init__(
        self,
        run: str | os.PathLike[str] | None,
        model: nn.Module,
        rule: Rule,
        name: str | None,
        distributed: bool,
    ) -> None:
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise InputError(f"name must be a non-empty string, got {name!r}.")
        self.name, self._model, self._rule = name, model, rule
        self._run_log = None
        if run is None:
            return
        self._directory = Path(run).expanduser().resolve()
        if name is None and any(map(self._conflicts_with, _unstarted_logs)):
            self.name = rule.label
        _unstarted_logs.add(self)
        is_writer = Communicator(distributed).rank == 0
        self._run_log = RunLog(run, self._qualify("averager"), model, is_writer)
        self.update_metadata(rule=repr(rule), **self._get_details())

    def update_metadata(self, **metadata: Any) -> None:
        if self._run_log:
            self._run_log.update_metadata(**metadata)

    def begin_training(self) -> None:
        if self._run_log:
            _unstarted_logs.discard(self)
            self._run_log.begin_training()

    def record_losses(self, step: int, live_loss: float, average_loss: float) -> None:
        if self._run_log:
            losses = {"live_loss": live_loss, self._qualify("average_loss"): average_loss}
            self._run_log.record_values(step, losses)

    def record_event(self, step: int, kind: str, **details: Any) -> None:
        if self._run_log:
            self._run_log.record_event(step, kind, **details, **self._get_details())

    def get_position(self) -> str | None:
        return self._run_log.get_position() if self._run_log else None

    def resume(self, position: str | None, step: int) -> None:
        if self._run_log:
            self._run_log.resume(position, step)

    def _conflicts_with(self, other: "AveragerLog") -> bool:
        is_same_run = other._model is self._model and other._directory == self._directory
        return is_same_run and other.name is None and other._rule != self._rule

    def _qualify(self, key: str) -> str:
        return key if self.name is None else f"{key}/{self.name}"

    def _get_details(self) -> dict[str, str]:
        return {} if self.name is None else {"name": self.name}
