"""A classification task: training batches, test batches, and how a model is evaluated on them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import talweg
from talweg.objective.batches import Forward, run_model
from talweg.objective.state import preserve_training_modes

TensorPair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    sample_epoch: Callable[[], Iterable[Any]]
    """Returns `steps_per_epoch` training batches, drawn with torch's CPU generator."""
    steps_per_epoch: int
    test_batches: Iterable[Any]
    forward: Forward | None = None
    is_capturable: bool = False
    """Whether batches are tensor pairs of a few fixed shapes, which CUDA graphs require."""

    def create_objective(
        self, model: nn.Module, batches: Iterable[Any] | None = None
    ) -> "talweg.Objective":
        batches = self.test_batches if batches is None else batches
        return talweg.Objective(model, batches, F.cross_entropy, forward=self.forward)

    def create_averager(self, model: nn.Module, rule: Any, **options: Any) -> "talweg.Averager":
        batchnorm_data = self.create_objective(model, _LazyLoader(self.sample_epoch))
        return talweg.Averager(model, rule, batchnorm_data=batchnorm_data, **options)

    @torch.no_grad()
    def evaluate(self, model: nn.Module, batches: Iterable[Any] | None = None) -> dict[str, float]:
        """Return the loss and the accuracy in percent, by default on the test batches."""
        losses, is_correct = [], []
        with preserve_training_modes(model, "eval"):
            for batch in self.test_batches if batches is None else batches:
                logits, targets = run_model(model, batch, self.forward)
                losses.append(F.cross_entropy(logits, targets, reduction="none"))
                is_correct.append(logits.argmax(1) == targets)
        return {
            "loss": float(torch.cat(losses).mean()),
            "accuracy": 100 * float(torch.cat(is_correct).float().mean()),
        }

    def evaluate_averager(self, averager: "talweg.Averager") -> dict[str, float]:
        """Return the test accuracy of the live weights and of the average."""
        live = average = self.evaluate(averager.model)["accuracy"]
        if averager.num_samples:
            with averager.applied():
                average = self.evaluate(averager.model)["accuracy"]
        return {"live": live, "average": average}


@dataclass(frozen=True)
class _LazyLoader:
    """Draws only as many batches as a BatchNorm refresh reads."""

    sample_epoch: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sample_epoch())


def sample_batch_indices(example_count: int, batch_size: int) -> tuple[Tensor, ...]:
    return torch.randperm(example_count).split(batch_size)


def split_into_batches(inputs: Tensor, targets: Tensor, batch_size: int) -> list[TensorPair]:
    return list(zip(inputs.split(batch_size), targets.split(batch_size), strict=True))


def create_full_batch_task(training: TensorPair, test: TensorPair) -> Task:
    return Task(lambda: [training], 1, [test], is_capturable=True)


def create_minibatch_task(
    training: TensorPair, test: TensorPair, batch_size: int, forward: Forward | None = None
) -> Task:
    inputs, targets = training

    def sample_epoch() -> list[TensorPair]:
        order = torch.randperm(len(inputs)).to(inputs.device)
        return split_into_batches(inputs[order], targets[order], batch_size)

    steps_per_epoch = math.ceil(len(inputs) / batch_size)
    test_batches = split_into_batches(*test, 250)
    return Task(sample_epoch, steps_per_epoch, test_batches, forward, is_capturable=True)
