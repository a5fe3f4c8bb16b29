"""The training loop of all the studies."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import talweg
from talweg.storage.atomic import write_atomically
from talweg.studies.gradients import create_gradient_function
from talweg.studies.study import Trial
from talweg.studies.task import Task

SECONDS_BETWEEN_SAVES = 30
History = list[dict[str, float]]


def train(
    trial: Trial,
    name: str | None,
    task: Task,
    model: nn.Module,
    optimizer: Optimizer,
    epochs: range,
    *,
    scheduler: LRScheduler | None = None,
    averager: talweg.Averager | None = None,
    tracker: talweg.Tracker | None = None,
    on_epoch_end: Callable[[int], dict[str, float]] = lambda epoch: {},
    initial_history: Sequence[dict[str, float]] = (),
) -> History:
    """Return the metrics of `on_epoch_end` for each epoch. A run with a `name` is checkpointed.

    `initial_history` stands for leading epochs that the caller has already trained.
    Each epoch is seeded by its index, so runs that are compared see the same batches.
    """
    components: list[Any] = [
        component
        for component in (model, optimizer, scheduler, averager, tracker)
        if component is not None
    ]
    checkpoint_path, history = trial.directory / f"{name}.pt", list(initial_history)
    if name and checkpoint_path.exists():
        history, states = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)
    model.train()
    compute_gradients = create_gradient_function(trial, task, model)
    next_save_time = time.monotonic() + SECONDS_BETWEEN_SAVES
    for epoch in epochs[len(history) :]:
        torch.manual_seed(1_000_003 * trial.seed + epoch)
        for batch in task.sample_epoch():
            loss = compute_gradients(batch)
            optimizer.step()
            if averager:
                averager.step()
            if tracker:
                tracker.step(loss)
            if scheduler:
                scheduler.step()
        history.append({"epoch": epoch + 1, **on_epoch_end(epoch + 1)})
        is_save_due = epoch == epochs[-1] or time.monotonic() > next_save_time
        if name and (is_save_due or trial.is_past_deadline):
            with write_atomically(checkpoint_path) as temporary_path:
                states = [component.state_dict() for component in components]
                torch.save((history, states), temporary_path)
            trial.check_deadline()
            next_save_time = time.monotonic() + SECONDS_BETWEEN_SAVES
    return history


def get_curve(history: History, metric: str) -> list[tuple[float, float]]:
    return [(metrics["epoch"], metrics[metric]) for metrics in history if metric in metrics]


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return copy.deepcopy(model.state_dict())
