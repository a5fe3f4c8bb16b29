"""Full-batch gradient descent with snapshots for several stopping rules."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.optim import SGD

import talweg
from talweg.studies.data.fashion import Split, load_fashion_subset
from talweg.studies.sane.measures import Metrics
from talweg.studies.study import Record, Trial
from talweg.studies.task import Task, create_full_batch_task
from talweg.studies.training import copy_weights, train

STEP_COUNT, EXAMPLE_COUNT = 1200, 1000
EVALUATION_INTERVAL = 10
PLATEAU_STEPS, TARGET_TRAINING_LOSS = 50, 0.5


def create_fashion_task(trial: Trial, example_count: int = EXAMPLE_COUNT) -> Task:
    def load_split(split: Split, count: int) -> tuple[Tensor, Tensor]:
        images, labels = load_fashion_subset(split, min(trial.size.max_examples or count, count))
        return images.to(trial.device), labels.to(trial.device)

    return create_full_batch_task(load_split("train", example_count), load_split("test", 1000))


def _select_lowest_loss(evaluations: list[Metrics]) -> int:
    return int(np.argmin([metrics["Test loss"] for metrics in evaluations]))


def _select_highest_accuracy(evaluations: list[Metrics]) -> int:
    return int(np.argmax([metrics["Test accuracy"] for metrics in evaluations]))


def _select_first_plateau(evaluations: list[Metrics]) -> int:
    """Select the lowest test loss before the first `PLATEAU_STEPS` without an improvement."""
    best_index = 0
    for index, metrics in enumerate(evaluations):
        if metrics["Test loss"] < evaluations[best_index]["Test loss"]:
            best_index = index
        elif metrics["Step"] - evaluations[best_index]["Step"] >= PLATEAU_STEPS:
            break
    return best_index


def _select_target_training_loss(evaluations: list[Metrics]) -> int:
    """Select the first training loss under `TARGET_TRAINING_LOSS`, or else the lowest."""
    losses = [metrics["Training loss"] for metrics in evaluations]
    return next(
        (i for i, x in enumerate(losses) if x < TARGET_TRAINING_LOSS), int(np.argmin(losses))
    )


# Each returns an index into the evaluations so far.
STOPPING_RULES: dict[str, Callable[[list[Metrics]], int]] = {
    "early-stopped": _select_lowest_loss,
    "stopped at the best accuracy": _select_highest_accuracy,
    "stopped at the first plateau": _select_first_plateau,
    "stopped at a fixed training loss": _select_target_training_loss,
}


@dataclass(frozen=True)
class Descent:
    learning_rate: float
    measure_spectra: Callable[[talweg.Objective], Record]
    stopping_rules: Iterable[str] = ()
    intermediate_count: int = 0
    """The number of evenly spaced measurements, of which the last is at the final step."""
    weight_decay: float = 0.0

    def run(self, trial: Trial, task: Task, model: nn.Module) -> Record:
        """Return a measurement for "final" and for each stopping rule, and a list for "during"."""
        step_count = trial.size.scale_epochs(STEP_COUNT)
        intermediate_steps = np.ceil(np.linspace(0, step_count, self.intermediate_count + 1)[1:])
        retained_steps = {*intermediate_steps.astype(int).tolist(), step_count}
        evaluations: dict[int, Metrics] = {}
        snapshots: dict[int, dict[str, Tensor]] = {}
        selected_steps = {"final": step_count}

        def evaluate(step: int) -> Metrics:
            if step % EVALUATION_INTERVAL and step not in retained_steps:
                return {}
            test = task.evaluate(model)
            evaluations[step] = {
                "Step": step,
                "Learning rate": self.learning_rate,
                "Test loss": test["loss"] if math.isfinite(test["loss"]) else math.inf,
                "Test accuracy": test["accuracy"],
                "Training loss": task.evaluate(model, task.sample_epoch())["loss"],
            }
            for name in self.stopping_rules:
                index = STOPPING_RULES[name](list(evaluations.values()))
                selected_steps[name] = list(evaluations)[index]
            required_steps = retained_steps | set(selected_steps.values())
            if step in required_steps:
                snapshots[step] = copy_weights(model)
            for obsolete_step in snapshots.keys() - required_steps:
                del snapshots[obsolete_step]
            return {}

        optimizer = SGD(model.parameters(), self.learning_rate, weight_decay=self.weight_decay)
        train(trial, None, task, model, optimizer, range(step_count), on_epoch_end=evaluate)
        objective, measurements = task.create_objective(model, task.sample_epoch()), {}
        for step, weights in snapshots.items():
            model.load_state_dict(weights)
            measurements[step] = {
                "metrics": evaluations[step],
                "spectra": self.measure_spectra(objective),
            }
        return {
            **{name: measurements[step] for name, step in selected_steps.items()},
            "during": [measurements[step] for step in sorted(retained_steps)],
        }
