"""A baseline optimiser against a branch of the same run whose last epochs use SWA."""

import copy

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import talweg
from talweg.studies.study import Outcome, Trial
from talweg.studies.task import Task
from talweg.studies.training import copy_weights, train


def compare_with_swa(
    trial: Trial,
    task: Task,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    epoch_count: int,
    swa_start_epoch: int,
    swa_learning_rates: tuple[float, float],
    scheduler: LRScheduler | None = None,
) -> Outcome:
    """Return the test accuracy of both branches, and their difference."""
    end_epoch = trial.size.scale_epochs(epoch_count)
    branch_epoch = min(trial.size.scale_epochs(swa_start_epoch), end_epoch - 1)
    train(trial, "start", task, model, optimizer, range(branch_epoch), scheduler=scheduler)
    weights, optimizer_state = copy_weights(model), copy.deepcopy(optimizer.state_dict())
    epochs = range(branch_epoch, end_epoch)
    train(trial, "plain", task, model, optimizer, epochs, scheduler=scheduler)
    baseline_accuracy = task.evaluate(model)["accuracy"]

    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer_state)
    rule = talweg.SWA(0, task.steps_per_epoch)
    averager = task.create_averager(model, rule)
    scheduler = talweg.CyclicalLR(optimizer, rule, *swa_learning_rates)
    train(trial, "swa", task, model, optimizer, epochs, scheduler=scheduler, averager=averager)
    with averager.applied():
        swa_accuracy = task.evaluate(model)["accuracy"]
    baseline = type(optimizer).__name__
    return Outcome(
        {
            baseline: baseline_accuracy,
            "SWA": swa_accuracy,
            f"SWA − {baseline}": swa_accuracy - baseline_accuracy,
        }
    )
