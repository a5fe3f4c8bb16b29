"""The cost of tracking: per-step signals, the budget, sharpness beside peers, memory, the log."""

import argparse
import copy
import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import eigsh
from torch import nn

import talweg
from benchmarks.curvature.models import MODELS, Case, case
from benchmarks.spikes_models import Llama, compute_loss, load_text
from benchmarks.timing import describe_hardware, measure_seconds, print_table
from talweg.dynamics import Tracker
from talweg.storage.runs import RunLog
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp

ACCURACY = 0.01
# Creates a function that returns the sharpness at the model's current weights.
Method = Callable[[nn.Module, Any], Callable[[], float]]


@dataclass(frozen=True)
class Descent:
    """Full-batch descent that starts 25% over its threshold, so that it spikes and cools."""

    problem: Case
    weights: list[dict[str, torch.Tensor]]
    sharpness: list[float]

    @classmethod
    def record(cls, problem: Case, steps: int) -> "Descent":
        model = copy.deepcopy(problem.model)
        hessian = talweg.Hessian(talweg.Objective(model, problem.batches, F.cross_entropy))
        weights, sharpness = [], []
        for step in range(steps):
            weights.append(copy.deepcopy(model.state_dict()))
            sharpness.append(talweg.eigenpairs(hessian, seed=step).values.item())
            weights_vector = nn.utils.parameters_to_vector(model.parameters())
            weights_vector = weights_vector.detach() - 2.5 / sharpness[0] * hessian.gradient()
            nn.utils.vector_to_parameters(weights_vector, model.parameters())
        return cls(problem, weights, sharpness)

    def replay(self, method: Method) -> Iterator[tuple[float, float]]:
        """Yield the seconds so far, set-up included, and each step's relative error."""
        torch.manual_seed(0)
        model = copy.deepcopy(self.problem.model)
        start = time.perf_counter()
        measure = method(model, self.problem.batches)
        elapsed = time.perf_counter() - start
        for weights, exact in zip(self.weights, self.sharpness, strict=True):
            model.load_state_dict(weights)
            start = time.perf_counter()
            actual = float(measure())
            elapsed += time.perf_counter() - start
            yield elapsed, abs(actual / exact - 1)


def create_tracked_method(model: nn.Module, batches: Any) -> Callable[[], float]:
    objective = talweg.Objective(model, batches, F.cross_entropy, mode="eval")
    tracker = talweg.Tracker(objective, every=1)
    return lambda: tracker.step()["sharpness"]


def get_peer_methods() -> dict[str, tuple[Callable[..., Callable[[], float]], list[float]]]:
    """Return each peer's top-eigenvalue method, and its settings in order of cost."""
    from hessian_eigenthings.algorithms.lanczos import lanczos
    from hessian_eigenthings.algorithms.power_iteration import power_iteration_one

    from benchmarks.curvature import peers

    def pyhessian(tol, model, batches):
        return lambda: peers.create_pyhessian_operator(model, batches).eigenvalues(1000, tol)[0][0]

    def cold_lanczos(steps, model, batches):
        operator = peers.create_eigenthings_operator(model, batches)
        return lambda: lanczos(operator, k=1, max_iter=steps, which="LA").eigenvalues[0]

    def warm_power(tol, model, batches):
        operator, vector = peers.create_eigenthings_operator(model, batches), None

        def measure():
            nonlocal vector
            value, vector, *_ = power_iteration_one(operator, max_iter=1000, tol=tol, init=vector)
            return value

        return measure

    def warm_arpack(tol, model, batches):
        operator, start = peers.create_curvlinops_operator(model, batches).to_scipy(), None

        def measure():
            nonlocal start
            # Its default of 20 vectors would cost 21 products however good the start.
            values, start = eigsh(operator, 1, which="LA", v0=start, ncv=4, tol=tol)
            return values[0]

        return measure

    # The usual winner comes first, so that the others can be stopped once they have lost.
    return {
        "eigenthings Lanczos, {} steps": (cold_lanczos, [4, 6, 8, 10, 12, 16, 24]),
        "curvlinops, warm ARPACK, tol={}": (warm_arpack, [1e-1, 3e-2, 1e-2, 3e-3, 1e-3]),
        "eigenthings, warm power, tol={}": (warm_power, [1e-1, 3e-2, 1e-2, 3e-3, 1e-3]),
        "PyHessian, tol={}": (pyhessian, [1e-2, 1e-3, 1e-4, 1e-5, 1e-6]),
    }


def find_best_peer(descent: Descent) -> tuple[str, float]:
    """The fastest peer and setting that is within 1% at every step, chosen with hindsight."""
    best_name, best_times = "none", [math.inf] * len(descent.weights)
    for name, (method, settings) in get_peer_methods().items():
        for setting in settings:
            times, is_slower = [], False
            for (elapsed, error), best in zip(
                descent.replay(partial(method, setting)), best_times, strict=True
            ):
                # Stop once a peer is 50% slower after a quarter of the steps.
                is_far_behind = elapsed > 1.5 * max(best, best_times[len(best_times) // 4])
                is_slower = is_far_behind or elapsed > best_times[-1]
                if is_slower or not error <= ACCURACY:
                    break
                times.append(elapsed)
            else:
                best_name, best_times = name.format(setting), times
                break
            if is_slower:
                break
    return best_name, best_times[-1]


def benchmark_sharpness(args: argparse.Namespace) -> None:
    from benchmarks.curvature.peers import use_peer_settings

    @functools.cache
    def record_descent(name: str) -> Descent:
        return Descent.record(case(name, 1, args.device), args.steps)

    def build_row(name: str, batches: int) -> list[object]:
        descent = replace(record_descent(name), problem=case(name, batches, args.device))
        times, errors = zip(*descent.replay(create_tracked_method), strict=True)
        with use_peer_settings():
            peer, peer_time = find_best_peer(descent)
        worst = f"{max(errors):.2%}"
        return [name, batches, args.steps, times[-1], worst, peer, peer_time, peer_time / times[-1]]

    header = ["Model", "Batches", "Steps", "talweg, s", "Worst error", "Best peer", "Peer, s"]
    print_table([*header, "Ratio"], (build_row(m, b) for m in args.models for b in args.batches))


def take_training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any) -> None:
    optimizer.zero_grad()
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


def create_language_model_run(
    model: Llama, shape: tuple[int, int], device: str
) -> tuple[talweg.Objective, torch.optim.Optimizer, Callable[[Tracker | None], None]]:
    """Return an objective, AdamW and a training step with clipping, on batches of `shape`."""
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), fused=True)
    text, offsets = load_text().to(device), torch.arange(shape[1] + 1, device=device)

    def sample_batch() -> tuple[torch.Tensor, torch.Tensor]:
        tokens = text[torch.randint(len(text) - shape[1], (shape[0], 1), device=device) + offsets]
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def take_step(tracker: Tracker | None) -> None:
        batch = sample_batch()
        with torch.autocast(device, torch.bfloat16) if device != "cpu" else nullcontext():
            loss = compute_loss(model(batch[0]), batch[1])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if tracker:
            tracker.step(loss, batch=batch)

    return talweg.Objective(model, [sample_batch()], compute_loss), optimizer, take_step


def benchmark_signals(args: argparse.Namespace) -> None:
    """Tier 1 at 100M parameters: under the default budget, and with no step left unsampled."""
    torch.manual_seed(0)
    shape, step_count = ((1, 256), 16) if args.device == "cpu" else ((8, 1024), 100)
    with torch.device(args.device):
        model = Llama(width=768, depth=12, head_count=12, vocabulary_size=20_000)
    objective, optimizer, take_step = create_language_model_run(model, shape, args.device)
    optimizer.param_groups[0]["lr"] = 1e-5

    def time_steps(tracker: Tracker | None, count: int) -> float:
        return measure_seconds(lambda: [take_step(tracker) for _ in range(count)]) / count

    def build_row(name: str, **options: Any) -> list[object]:
        with tempfile.TemporaryDirectory() as directory:
            tracker = Tracker(objective, optimizer, run=directory, **options)
            # Past the first headroom, and the choice of the curvature's examples.
            time_steps(tracker, 1 if options else 12)
            seconds = time_steps(tracker, step_count // 2 if options else step_count)
            tracker.close()
            sample_count = len(talweg.load_run(directory).series("update_ratio")[0])
        timer = tracker.timer
        host_seconds = (timer.seconds["logging"] + timer.seconds["sampling"]) / timer.step_count
        return [
            name,
            1e3 * seconds,
            f"{sample_count} of {tracker.steps}",
            1e3 * host_seconds,
            f"{host_seconds / timer.step_seconds:.2%}",
        ]

    time_steps(None, 1)
    parameter_count = sum(p.numel() for p in model.parameters())
    print(f"{parameter_count / 1e6:.0f}M parameters, {math.prod(shape)} tokens a step")
    rows = [
        ["Untracked", 1e3 * time_steps(None, step_count // 4), "-", "-", "-"],
        build_row("Default budget"),
        build_row("every=", every=10**9),
    ]
    print_table(
        ["Tracker", "Step, ms", "Steps sampled", "Tier 1 on the host, ms", "Of a step"], rows
    )


def benchmark_budget(args: argparse.Namespace) -> None:
    """The whole tracker under its default budget, on a Llama-style model of 0.7M parameters."""
    torch.manual_seed(0)
    model = Llama(width=128, depth=4, head_count=4)
    objective, optimizer, take_step = create_language_model_run(model, (16, 64), args.device)

    def generate_rows(directory: str) -> Iterator[list[object]]:
        tracker = Tracker(objective, optimizer, run=directory)
        for _ in range(args.thousands):
            for _ in range(1000):
                take_step(tracker)
            run, timer = talweg.load_run(directory), tracker.timer
            shares = (
                f"{name} {value / timer.training_seconds:.1%}"
                for name, value in timer.seconds.items()
            )
            yield [
                tracker.steps,
                1e3 * timer.step_seconds,
                f"{timer.total_seconds / timer.training_seconds:.1%}",
                ", ".join(shares),
                *(
                    len(run.series(name)[0])
                    for name in ("update_ratio", "learning_rate_headroom", "sharpness")
                ),
                np.unique(run.series("curvature_examples")[1]),
            ]

    header = ["Steps", "Step, ms", "Overhead", "By account", "Tensor samples", "Headrooms"]
    with tempfile.TemporaryDirectory() as directory:
        print_table([*header, "Sharpnesses", "Examples"], generate_rows(directory))


def benchmark_memory(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    batch = tuple(tensor.to(args.device) for tensor in load_fashion_subset(rows=32))
    model = create_mlp((784, 8, 10)).to(args.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def generate_rows(tracker: talweg.Tracker) -> Iterator[list[object]]:
        for step in range(1, 10_001):
            take_training_step(model, optimizer, batch)
            tracker.step()
            if step in (100, 1000, 5000, 10_000):
                yield [step, f"{psutil.Process().memory_info().rss / 1e6:.1f}"]

    with tempfile.TemporaryDirectory() as directory:
        objective = talweg.Objective(model, [batch], F.cross_entropy)
        tracker = talweg.Tracker(objective, optimizer, every=1, run=directory)
        print_table(["Measurements", "Resident memory, MB"], generate_rows(tracker))


def benchmark_log(args: argparse.Namespace) -> None:
    """A million steps with their training loss, and 12 measures at every tenth."""
    numbers = np.exp(0.1 * np.random.default_rng(0).normal(size=1_000_000)).tolist()

    def write_log(directory: str) -> None:
        writer = RunLog(directory, "tracker")
        for step, number in enumerate(numbers, start=1):
            writer.record_values(step, {"training_loss": number * (1 if step % 1000 else 5)})
            if not step % 10:
                writer.record_values(step, {f"measure_{i}": number / (i + 1) for i in range(12)})

    with tempfile.TemporaryDirectory() as directory:
        writing = measure_seconds(partial(write_log, directory))
        loading = measure_seconds(partial(talweg.load_run, directory))
        labelling = measure_seconds(partial(talweg.phases, talweg.load_run(directory)))
    print_table(["Writing, s", "load_run, s", "phases, s"], [[writing, loading, labelling]])


def main() -> None:
    parts = {
        "signals": benchmark_signals,
        "budget": benchmark_budget,
        "follow": benchmark_sharpness,
        "memory": benchmark_memory,
        "log": benchmark_log,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--thousands", type=int, default=2, help="of steps, for the budget")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(describe_hardware(args.device))
    for name in args.only:
        print()
        parts[name](args)


if __name__ == "__main__":
    main()
