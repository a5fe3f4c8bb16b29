"""Forwarding of records to TensorBoard, Weights & Biases or a function."""

import atexit
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from talweg.errors import InputError

Sink = Callable[[int, Mapping[str, float]], object]


def create_sink(target: Any) -> Sink:
    """Both services are recognised by their methods, so that neither is a dependency."""
    if hasattr(target, "add_scalar"):
        return lambda step, record: [
            target.add_scalar(f"talweg/{name}", value, step) for name, value in record.items()
        ]
    if hasattr(target, "define_metric"):
        # The wandb module stands for its current run.
        return WandbSink(getattr(target, "run", target))
    if callable(target):
        return target
    raise InputError(
        "log_to must be a TensorBoard SummaryWriter, a W&B run or a function of (step, record), "
        f"got {type(target).__name__}."
    )


class WandbSink:
    """Logs on the axis `talweg/step`, and never advances W&B's own step counter during a run.

    W&B drops whatever the user logs at a `step=` below that counter. So each record joins a row
    that the user commits. Records for which no row is free wait, until the run finishes at most.
    """

    def __init__(self, run: Any) -> None:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run.define_metric("talweg/*", step_metric="talweg/step")
        self._run = run
        self._backlog: deque[dict[str, float]] = deque()
        # W&B's step and the tracker's step of the row that was joined last.
        self._open_row: tuple[int, float] | None = None
        # W&B has no public hook that runs before `finish`.
        run._teardown_hooks.append(TeardownHook(self._commit_backlog, TeardownStage.EARLY))
        atexit.register(self._commit_backlog)

    def __call__(self, step: int, record: Mapping[str, float]) -> None:
        row = {f"talweg/{name}": value for name, value in {"step": step, **record}.items()}
        if self._run.settings.mode in ("shared", "disabled"):
            # These modes have no step counter.
            self._run.log(row)
            return
        if self._backlog and self._backlog[-1]["talweg/step"] == step:
            self._backlog[-1] |= row
        else:
            self._backlog.append(row)
        position = self._run.step, self._backlog[0]["talweg/step"]
        if self._open_row in (None, position) or self._open_row[0] != position[0]:
            self._run.log(self._backlog.popleft(), commit=False)
            self._open_row = position

    def _commit_backlog(self) -> None:
        atexit.unregister(self._commit_backlog)
        while self._backlog:
            self._run.log({}, commit=True)
            self._run.log(self._backlog.popleft(), commit=False)
