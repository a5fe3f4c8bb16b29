"""The training runs of the spike benchmark, with ground truth that the tracker does not see."""

import copy
import json
import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import talweg
from benchmarks.spikes_models import PROBLEMS, Batch, compute_loss, create_optimizers

STEP_COUNTS = {"injected": 1200, "high_rate": 500, "healthy": 1200, "high_rate_unclipped": 500}
WARMUP_STEPS = 100
INJECTION_STEPS = range(200, 1100, 170)
# The held-out loss is recorded for this many steps after an injection.
RESPONSE_STEPS = 25
CHECKPOINT_STEPS, RATE_FACTORS, CONTINUATION_STEPS = (400, 800), (2, 4, 8, 16, 32, 64), 40
# The subdirectory of each tracker's log, and whether its `step` gets the batch.
TRACKERS = {"with-batch": True, "loss-only": False}


class CPUClock:
    """The thread's CPU time, which other load on the machine hardly affects."""

    def __init__(self) -> None:
        self._paused_seconds = 0.0

    def __call__(self) -> float:
        return time.thread_time() - self._paused_seconds

    @contextmanager
    def pause(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._paused_seconds += time.thread_time() - start


class Training:
    """A model and its optimisers, with gradients clipped to `max_norm`."""

    max_norm = 1.0

    def __init__(self, model_name: str, optimizer_name: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.problem = PROBLEMS[model_name]
        self.model = self.problem.create_model()
        self.optimizers = create_optimizers(optimizer_name, self.problem, self.model)
        self.generator = torch.Generator().manual_seed(seed)
        self.held_out_batch = self.sample_batch()
        held_out_generator = torch.Generator().manual_seed(seed + 10**6)
        batches = [
            self.problem.sample_batch(held_out_generator)
            for _ in range(self.problem.held_out_batch_count)
        ]
        self.held_out_set = torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches])
        self._base_rates = [optimizer.param_groups[0]["lr"] for optimizer in self.optimizers]

    def sample_batch(self) -> Batch:
        return self.problem.sample_batch(self.generator)

    def step(self, batch: Batch, rate_factor: float) -> tuple[Tensor, Tensor]:
        """Return the loss and the gradient norm before clipping."""
        self.model.zero_grad()
        loss = compute_loss(self.model(batch[0]), batch[1])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
        for optimizer, rate in zip(self.optimizers, self._base_rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate * rate_factor
            optimizer.step()
        return loss.detach(), norm

    @torch.no_grad()
    def evaluate(self, batch: Batch | None = None) -> float:
        inputs, targets = batch or self.held_out_batch
        return float(compute_loss(self.model(inputs), targets))


@dataclass(frozen=True)
class Injection:
    cause: str
    step: int
    duration: int
    strength: float
    """The corrupt fraction of the batch, or the factor on the rate or on the second moments."""

    def is_active(self, step: int, cause: str) -> bool:
        return self.cause == cause and self.step <= step < self.step + self.duration


def draw_injections(has_second_moment: bool, source: random.Random) -> list[Injection]:
    causes = ["batch", "learning_rate", "optimizer_state"][: 2 + has_second_moment]
    causes *= len(INJECTION_STEPS) // len(causes)
    source.shuffle(causes)
    injections = []
    for cause, step in zip(causes, INJECTION_STEPS, strict=True):
        duration, strength = {
            "batch": (source.choice([1, 1, 3]), source.choice([0.5, 1.0])),
            "learning_rate": (source.randint(3, 10), source.choice([20, 40, 80])),
            "optimizer_state": (1, source.choice([1e-4, 1e-6])),
        }[cause]
        injections.append(Injection(cause, step + source.randrange(60), duration, strength))
    return injections


def corrupt_batch(batch: Batch, fraction: float) -> Batch:
    """Give the first examples random targets, and for text random inputs too."""
    inputs, targets = (tensor.clone() for tensor in batch)
    count = round(fraction * len(targets))
    targets[:count] = torch.randint_like(targets[:count], int(targets.max()) + 1)
    if not inputs.is_floating_point():
        inputs[:count, 1:] = targets[:count, :-1]
    return inputs, targets


def get_schedule_factor(scenario: str, step: int) -> float:
    """Linear warm-up, then cosine decay to a tenth, or a constant rate that is too high."""
    if scenario.startswith("high_rate"):
        return min(step / (3 * WARMUP_STEPS), 1)
    cosine = math.cos(math.pi * step / STEP_COUNTS[scenario])
    return min(step / WARMUP_STEPS, 1) * (0.55 + 0.45 * cosine)


def run_scenario(
    directory: Path, model_name: str, optimizer_name: str, scenario: str, seed: int
) -> None:
    """Write the log of each of `TRACKERS`, and the ground truth as `truth.json`."""
    training, source, clock = (
        Training(model_name, optimizer_name, seed),
        random.Random(seed),
        CPUClock(),
    )
    injections = draw_injections(optimizer_name != "sgd", source) if scenario == "injected" else []
    rate_factor = source.choice([30, 60, 100]) if scenario.startswith("high_rate") else 1
    if scenario == "high_rate_unclipped":
        training.max_norm = 1e30
        rate_factor //= 5 if optimizer_name == "sgd" else 1
    truth: dict[str, Any] = {
        "scenario": scenario,
        "injections": [vars(injection) for injection in injections],
        "held_out_losses": [],
        "held_out_batch_losses": [],
        "corruption_ratios": [],
        "gradient_norms": [],
        "continuations": [],
    }
    objective = talweg.Objective(training.model, [training.sample_batch()], compute_loss)
    trackers = create_trackers(objective, training, directory, clock)
    for step in range(1, STEP_COUNTS[scenario] + 1):
        batch, factor = training.sample_batch(), rate_factor * get_schedule_factor(scenario, step)
        with clock.pause():
            if rate_factor > 1 or any(0 <= step - i.step <= RESPONSE_STEPS for i in injections):
                truth["held_out_losses"].append((step, training.evaluate(training.held_out_set)))
                truth["held_out_batch_losses"].append((step, training.evaluate()))
            for injection in injections:
                if injection.is_active(step, "batch"):
                    clean_loss = training.evaluate(batch)
                    batch = corrupt_batch(batch, injection.strength)
                    truth["corruption_ratios"].append((step, training.evaluate(batch) / clean_loss))
                elif injection.is_active(step, "learning_rate"):
                    factor *= injection.strength
                elif injection.is_active(step, "optimizer_state"):
                    for state in training.optimizers[-1].state.values():
                        state["exp_avg_sq"] *= injection.strength
        loss, norm = training.step(batch, factor)
        for name, tracker in trackers.items():
            tracker.step(loss, batch=batch if TRACKERS[name] else None)
        truth["gradient_norms"].append(float(norm))
        if scenario == "healthy" and step in CHECKPOINT_STEPS:
            with clock.pause():
                truth["continuations"] += continue_at_higher_rates(training, step, factor)
    timer = trackers["with-batch"].timer
    truth["seconds"] = {"training": timer.training_seconds, **timer.seconds}
    for tracker in trackers.values():
        tracker.close()
    (directory / "truth.json").write_text(json.dumps(truth))


def create_trackers(
    objective: talweg.Objective, training: Training, directory: Path, clock: CPUClock
) -> dict[str, talweg.Tracker]:
    """Both have the default budget, on a clock that stops while the other one works."""
    first, second = (
        talweg.Tracker(
            objective, training.optimizers, run=directory / name, on_instability=lambda _: None
        )
        for name in TRACKERS
    )
    first.timer.read_clock = lambda: clock() - second.timer.total_seconds
    second.timer.read_clock = lambda: clock() - first.timer.total_seconds
    return dict(zip(TRACKERS, (first, second), strict=True))


def continue_at_higher_rates(
    training: Training, step: int, schedule_factor: float
) -> Iterator[dict[str, float]]:
    """Yield the peak of the held-out loss, over its start, for each factor on the rate."""
    for rate_factor in RATE_FACTORS:
        continuation = copy.deepcopy(training)
        losses = [continuation.evaluate()]
        for _ in range(CONTINUATION_STEPS):
            continuation.step(continuation.sample_batch(), schedule_factor * rate_factor)
            losses.append(continuation.evaluate())
        height = max(losses) / losses[0] if math.isfinite(losses[-1]) else math.inf
        yield {"step": step, "rate_factor": rate_factor, "height": height}
