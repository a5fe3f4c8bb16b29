"""The SGD run that precedes averaging, and the averaging runs that start from its weights."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import SGD

import talweg
from talweg.errors import TalwegError
from talweg.studies.data.cifar import create_cifar_task
from talweg.studies.study import Size, Trial
from talweg.studies.task import Task
from talweg.studies.training import History, copy_weights, train

ModelFactory = Callable[[int, Size], nn.Module]
AVERAGING_LEARNING_RATE = 0.01
METHOD_NAMES = {1: "SWA", 2: "DSWA", 3: "TSWA"}
MAX_INITIALIZATIONS, _PROBE_SIZE = 4, 16


def create_sgd(model: nn.Module, learning_rate: float, use_momentum: bool = True) -> SGD:
    """The paper enables and disables weight decay together with momentum."""
    momentum, weight_decay = (0.9, 5e-4) if use_momentum else (0, 0)
    fused = next(model.parameters()).is_cuda or None
    return SGD(model.parameters(), learning_rate, momentum, weight_decay=weight_decay, fused=fused)


@dataclass(frozen=True)
class Backbone:
    """A snapshot of `model` after `epoch_count` epochs."""

    trial: Trial
    task: Task
    model: nn.Module
    epoch_count: int
    weights: dict[str, Tensor]
    accuracy: float
    collapse_count: int = 0
    """The initialisations that were discarded before this one."""

    @property
    def values(self) -> dict[str, float]:
        return {"SGD": self.accuracy, "Initialisations that collapsed": self.collapse_count}

    @classmethod
    def from_model(cls, trial: Trial, task: Task, model: nn.Module, epoch_count: int) -> "Backbone":
        accuracy = task.evaluate(model)["accuracy"]
        return cls(trial, task, model, epoch_count, copy_weights(model), accuracy)

    def train_average(
        self,
        period_count: int,
        epoch_count: int,
        *,
        use_momentum: bool = False,
        learning_rate: float = AVERAGING_LEARNING_RATE,
        count_start: bool = True,
        evaluation_interval: int = 5,
        name: str | None = None,
    ) -> History:
        """Run `period_count` equal periods of SWA, and leave the last average in the model."""
        task, model = self.task, self.model
        model.load_state_dict(self.weights)
        optimizer = create_sgd(model.train(), learning_rate, use_momentum)
        end_epoch = self.epoch_count + epoch_count
        rule = talweg.PSWA(
            0,
            epoch_count // period_count * task.steps_per_epoch,
            task.steps_per_epoch,
            periods=period_count,
            restart=period_count > 1,
            count_start=count_start,
        )
        averager = task.create_averager(model, rule, optimizer=optimizer)

        def evaluate_if_due(epoch: int) -> dict[str, float]:
            is_due = (end_epoch - epoch) % evaluation_interval == 0
            return task.evaluate_averager(averager) if is_due else {}

        history = train(
            self.trial,
            name or f"{METHOD_NAMES[period_count]}-{use_momentum}",
            task,
            model,
            optimizer,
            range(self.epoch_count, end_epoch),
            averager=averager,
            on_epoch_end=evaluate_if_due,
        )
        averager.apply()
        return history


class CollapseError(TalwegError):
    """Training has left a network that no further step can change."""


def train_backbone(
    trial: Trial, factory: ModelFactory, class_count: int, is_converged: bool
) -> Backbone:
    """The paper's rates can kill a network without normalisation, which then starts again."""
    task = create_cifar_task(trial, class_count)
    for collapse_count in range(MAX_INITIALIZATIONS):
        model = trial.create_model(partial(factory, class_count, trial.size), collapse_count)
        name = f"backbone-{collapse_count}" if collapse_count else "backbone"
        with suppress(CollapseError):
            epoch_count = _train_from_initialization(trial, name, task, model, is_converged)
            backbone = Backbone.from_model(trial, task, model, epoch_count)
            return replace(backbone, collapse_count=collapse_count)
    raise CollapseError(
        f"With seed {trial.seed}, training collapsed from each of {MAX_INITIALIZATIONS} "
        "initialisations: the output is constant or not finite. Increase --width or --rows."
    )


def _train_from_initialization(
    trial: Trial, name: str, task: Task, model: nn.Module, is_converged: bool
) -> int:
    """Return the number of epochs."""

    def check_collapse(epoch: int) -> dict[str, float]:
        inputs = next(iter(task.test_batches))[0][:_PROBE_SIZE]
        with torch.no_grad(), task.create_objective(model).replace(mode="train").isolate_state():
            outputs = model(inputs)
        if not outputs.isfinite().all() or (len(inputs) > 1 and (outputs == outputs[0]).all()):
            raise CollapseError
        return {}

    epoch_count, learning_rate, floor = (160, 0.05, 0.01) if is_converged else (30, 0.1, 0.1)
    epoch_count, optimizer = trial.size.scale_epochs(epoch_count), create_sgd(model, learning_rate)
    scheduler = talweg.BackboneLR(optimizer, epoch_count * task.steps_per_epoch, floor=floor)
    epochs = range(epoch_count)
    train(
        trial,
        name,
        task,
        model,
        optimizer,
        epochs,
        scheduler=scheduler,
        on_epoch_end=check_collapse,
    )
    return epoch_count
