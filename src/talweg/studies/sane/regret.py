"""The regret of choosing one run of a minibatch hyperparameter sweep by a curvature measure.

Regret is the held-out loss of the run with the lowest measure, minus the sweep's lowest.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from talweg.studies.data.cifar import load_cifar10_subset
from talweg.studies.data.mrpc import load_byte_sequences
from talweg.studies.models.convnets import create_alexnet
from talweg.studies.models.language_model import ByteTransformer
from talweg.studies.sane.measures import (
    MAIN_MEASURES,
    SANE_VARIANTS,
    Metrics,
    compute_measures,
    compute_ritz_values,
    correlate_at_fixed_rate,
    correlate_metrics,
    get_column,
)
from talweg.studies.study import Outcome, Record, Size, Study, Sweep, Trial
from talweg.studies.task import Task, TensorPair, create_minibatch_task
from talweg.studies.training import train

CONTEXT_LENGTH = 32
CRITERIA = (*MAIN_MEASURES, "Training loss")


class Configuration(NamedTuple):
    learning_rate: float
    batch_size: int
    weight_decay: float


def _train_and_measure(
    trial: Trial,
    task: Task,
    model: nn.Module,
    optimizer: Optimizer,
    epoch_count: int,
    curvature_batch: TensorPair,
) -> Record:
    learning_rate, epoch_count = optimizer.defaults["lr"], trial.size.scale_epochs(epoch_count)
    step_count = epoch_count * task.steps_per_epoch
    scheduler = OneCycleLR(
        optimizer, learning_rate, step_count + 1, pct_start=0.1, cycle_momentum=False
    )
    train(trial, None, task, model, optimizer, range(epoch_count), scheduler=scheduler)
    return {
        "metrics": {
            "Learning rate": learning_rate,
            "Test loss": task.evaluate(model)["loss"],
            "Training loss": task.evaluate(model, task.sample_epoch())["loss"],
        },
        "spectrum": compute_ritz_values(task.create_objective(model, [curvature_batch])),
    }


def _run_cnn(trial: Trial, index: int, configuration: Configuration) -> Record:
    images, labels = training = load_cifar10_subset(trial, "train", 4000)
    test = load_cifar10_subset(trial, "test", 2000)
    task = create_minibatch_task(training, test, configuration.batch_size)
    model = trial.create_model(partial(create_alexnet, 10, Size(width=trial.size.width / 4)), index)
    optimizer = SGD(
        model.parameters(),
        configuration.learning_rate,
        0.9,
        weight_decay=configuration.weight_decay,
    )
    return _train_and_measure(trial, task, model, optimizer, 15, (images[:256], labels[:256]))


def _predict_next_bytes(model: nn.Module, batch: TensorPair) -> tuple[Tensor, Tensor]:
    return model(batch[0]).flatten(0, 1), batch[1].flatten()


def _run_language_model(trial: Trial, index: int, configuration: Configuration) -> Record:
    inputs, targets = training = load_byte_sequences(trial, "train", CONTEXT_LENGTH, 1500)
    test = load_byte_sequences(trial, "dev", CONTEXT_LENGTH, 1000)
    task = create_minibatch_task(training, test, configuration.batch_size, _predict_next_bytes)
    model = trial.create_model(partial(ByteTransformer, CONTEXT_LENGTH), index)
    optimizer = AdamW(
        model.parameters(),
        configuration.learning_rate,
        weight_decay=configuration.weight_decay,
        fused=True,
    )
    return _train_and_measure(trial, task, model, optimizer, 12, (inputs[:48], targets[:48]))


def compute_regrets(samples: list[Metrics]) -> Metrics:
    """Return each criterion's regret, and the expected regret of a uniformly random choice."""
    losses = get_column(samples, "Test loss")
    regrets = losses - losses.min()
    return {
        **{name: regrets[get_column(samples, name).argmin()] for name in CRITERIA},
        "chance": regrets.mean(),
    }


def _summarize_runs(records: list[Record]) -> Outcome:
    # No one would choose a diverged run, so it counts neither for a criterion nor for chance.
    samples = [
        record["metrics"] | compute_measures(record["spectrum"])
        for record in records
        if record["spectrum"] and math.isfinite(record["metrics"]["Test loss"])
    ]
    values: Metrics = {"Runs that did not diverge": len(samples)}
    if samples:
        values["Lowest test loss"] = np.min(get_column(samples, "Test loss"))
        values |= {f"Regret of {name}": x for name, x in compute_regrets(samples).items()}
    for name in (*CRITERIA, "Learning rate", *SANE_VARIANTS):
        values[f"{name}, ρ"] = correlate_metrics(samples, name)
    for name in CRITERIA:
        values[f"{name} at a fixed rate, ρ"] = correlate_at_fixed_rate(samples, name)
    return Outcome(values)


def _create_sweep(
    run: Callable[[Trial, int, Configuration], Record], *axes: tuple[float, ...]
) -> Sweep:
    return Sweep(list(map(Configuration._make, itertools.product(*axes))), run, _summarize_runs)


STUDIES = {
    "regret": Study(
        "The regret of choosing among 24 minibatch runs by curvature",
        {
            "CNN": _create_sweep(_run_cnn, (0.005, 0.01, 0.02, 0.04), (32, 128), (0, 0.003, 0.01)),
            "Language model": _create_sweep(
                _run_language_model, (0.002, 0.005, 0.01, 0.02), (16, 64), (0, 0.1, 0.5)
            ),
        },
    ),
}
