"""The demo: two short runs on Fashion-MNIST, through the calls that any training loop makes."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import talweg
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp

FULL_BATCH, MINIBATCH = "full-batch-descent", "minibatch-sgd"
FULL_BATCH_STEPS, MINIBATCH_STEPS = 500, 1500
MEASURES = ["default", "sane", "effective_parameters"]


@dataclass(frozen=True)
class ModelSummary:
    """A finished model: its loss and accuracy on held-out images, and its curvature in training."""

    name: str
    held_out_loss: float
    held_out_accuracy: float
    sharpness: float
    threshold: float
    sane: float


def run_demo(
    output_directory: Path,
    progress: Callable[[int, int | None], None] = lambda completed, total: None,
) -> tuple[list[ModelSummary], Path]:
    """Train, and write the two run logs and `report.html` into `output_directory`."""
    # A tracked full-batch step takes about as long as five minibatch steps.
    completed, total = itertools.count(1), FULL_BATCH_STEPS + MINIBATCH_STEPS // 5

    def advance_progress() -> None:
        progress(next(completed), total)

    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # The logs of an earlier demo are superseded, and there is nothing to resume.
        warnings.filterwarnings("ignore", ".* held the log of another run")
        torch.manual_seed(0)
        summaries = [
            *_run_full_batch_descent(output_directory / FULL_BATCH, advance_progress),
            *_run_minibatch_sgd(output_directory / MINIBATCH, advance_progress),
        ]
    report = talweg.write_report(
        output_directory / FULL_BATCH,
        output_directory / MINIBATCH,
        out=output_directory / "report.html",
        title="talweg on Fashion-MNIST",
    )
    return summaries, report


def _run_full_batch_descent(
    run_directory: Path, advance_progress: Callable[[], None]
) -> list[ModelSummary]:
    """Full-batch gradient descent, whose sharpness rises until it reaches 2/η."""
    model, batch, learning_rate = create_mlp(), load_fashion_subset("train", 1000), 0.05
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    objective = talweg.Objective(model, [batch], loss=F.cross_entropy)
    held_out = objective.replace(batches=[load_fashion_subset("test")])
    tracker = talweg.Tracker(
        objective, optimizer, every=1, measures=MEASURES, spectrum_every=20, run=run_directory
    )
    for step in range(1, FULL_BATCH_STEPS + 1):
        _take_step(model, optimizer, *batch)
        tracker.step()
        if step % 10 == 0:
            tracker.log(held_out_loss=held_out.value())
        advance_progress()
    return [_summarize_model("full-batch descent", objective, learning_rate)]


def _run_minibatch_sgd(
    run_directory: Path, advance_progress: Callable[[], None]
) -> list[ModelSummary]:
    """Minibatch SGD at a constant rate, with an average that is reset in each period."""
    model, (images, labels), learning_rate = create_mlp(), load_fashion_subset("train"), 0.1
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    objective = talweg.Objective(model, [(images[:1000], labels[:1000])], loss=F.cross_entropy)
    held_out = objective.replace(batches=[load_fashion_subset("test")])
    tracker = talweg.Tracker(
        objective, optimizer, every=25, measures=MEASURES, spectrum_every=100, run=run_directory
    )
    # Without restarts the live model is plain SGD, so one run gives both sides of the comparison.
    rule = talweg.PSWA(start=300, period=200, every=10, restart=False)
    averager = talweg.Averager(model, rule, run=run_directory)
    for step in range(1, MINIBATCH_STEPS + 1):
        indices = torch.randint(len(images), (32,))
        loss = _take_step(model, optimizer, images[indices], labels[indices])
        averager.step()
        tracker.step(loss)
        if step % 25 == 0:
            live_loss = held_out.value()
            tracker.log(held_out_loss=live_loss, live_loss=live_loss)
        if averager.periods and averager.periods[-1].step == step:
            averager.compare(held_out)
        if step % 5 == 0:
            advance_progress()
    live = _summarize_model("minibatch SGD", objective, learning_rate)
    with averager.applied():
        return [live, _summarize_model("its periodic average", objective, learning_rate)]


def _take_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


def _summarize_model(name: str, objective: talweg.Objective, learning_rate: float) -> ModelSummary:
    images, labels = load_fashion_subset("test")
    with torch.no_grad():
        logits = objective.model(images)
    loss, accuracy = F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
    spectrum = talweg.spectrum(talweg.Hessian(objective))
    return ModelSummary(
        name, float(loss), float(accuracy), spectrum.sharpness, 2 / learning_rate, spectrum.sane()
    )
