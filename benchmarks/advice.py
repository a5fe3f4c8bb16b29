"""The quality and the speed of `advise`. Each run is scored on a test set that it never saw.

The exhaustive search builds and evaluates every candidate, with all checkpoints in memory.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.advice_runs import (
    RECIPES,
    Task,
    create_graph_task,
    create_image_tasks,
    create_text_task,
    train_or_reuse,
)
from benchmarks.timing import describe_hardware, measure_interleaved, measure_seconds, print_table
from talweg import Objective, advise
from talweg.analysis.advice import pipeline
from talweg.averaging import refresh_batchnorm
from talweg.storage.checkpoints import find_checkpoints

Weights = tuple[float, ...]


class ExhaustiveSearch:
    def __init__(self, task: Task, directory: Path) -> None:
        self.task, self.directory, self.model = task, directory, task.build().eval()
        self.training = task.create_objective(self.model, 0, limit=1280)
        self.held_out, self.test = (task.create_objective(self.model, split) for split in (1, 2))

    def load_mean(self, weights: Weights) -> None:
        members = [(w, state) for w, state in zip(weights, self.states, strict=True) if w]
        self.model.load_state_dict(
            {name: sum(w * state[name] for w, state in members) for name in self.states[0]}
        )
        if len(members) > 1:
            refresh_batchnorm(self.model, self.training)

    @torch.no_grad()
    def compute_losses(self, weights: Weights, objective: Objective) -> Tensor:
        """Return each example's loss. The sequences of a language model are all equally long."""
        self.load_mean(weights)
        batch_losses = []
        for batch in objective.batches:
            if isinstance(batch, dict):
                tokens = batch["input_ids"]
                logits = self.model(tokens).logits[:, :-1].flatten(0, 1)
                token_losses = F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
                batch_losses.append(token_losses.view(len(tokens), -1).mean(1))
            else:
                forward = objective.forward or (lambda model, pair: (model(pair[0]), pair[1]))
                batch_losses.append(F.cross_entropy(*forward(self.model, batch), reduction="none"))
        return torch.cat(batch_losses).double()

    def evaluate_all_candidates(self) -> dict[Weights, float]:
        """The held-out loss of each checkpoint, each window, four decays and the greedy soup."""
        self.states = [torch.load(path) for path in find_checkpoints(self.directory)]
        count = len(self.states)
        cache: dict[Weights, float] = {}

        def compute_loss(weights: Weights) -> float:
            if weights not in cache:
                cache[weights] = float(self.compute_losses(weights, self.held_out).mean())
            return cache[weights]

        def create_weights(weight_of: Callable[[int], float]) -> Weights:
            return tuple(weight_of(i) / sum(map(weight_of, range(count))) for i in range(count))

        singles = [create_weights(lambda i, k=k: i == k) for k in range(count)]
        windows = [create_weights(lambda i, k=k: i >= k) for k in range(count - 1)]
        decays = [create_weights(lambda i, d=d: d ** (count - i)) for d in (0.3, 0.5, 0.7, 0.9)]
        first, *others = sorted(range(count), key=lambda i: compute_loss(singles[i]))
        soup, members = singles[first], {first}
        for index in others:
            if compute_loss(
                larger := create_weights((members | {index}).__contains__)
            ) < compute_loss(soup):
                soup, members = larger, members | {index}
        return {weights: compute_loss(weights) for weights in [*singles, *windows, *decays, soup]}

    def advise(self, explain: bool):
        return advise(self.held_out, self.directory, batchnorm_data=self.training, explain=explain)


def compute_z_score(losses_a: Tensor, losses_b: Tensor) -> float:
    """Return the mean of `losses_a - losses_b`, in paired standard errors."""
    differences = losses_a - losses_b
    return (
        float(differences.mean() / differences.std() * len(differences) ** 0.5)
        if differences.abs().max() > 1e-5
        else 0.0
    )


def score_advice(exhaustive: ExhaustiveSearch) -> dict[str, object]:
    advice, held_out = exhaustive.advise(explain=True), exhaustive.evaluate_all_candidates()
    test = {weights: exhaustive.compute_losses(weights, exhaustive.test) for weights in held_out}
    singles = [losses for weights, losses in test.items() if max(weights) == 1]
    best, best_single = (min(group, key=Tensor.mean) for group in (test.values(), singles))
    with mock.patch.object(pipeline, "LARGE_PARAMETER_COUNT", 0):
        economical_advice = exhaustive.advise(explain=False)
    choice, average, baseline, economical_choice = (
        exhaustive.compute_losses(c.weights, exhaustive.test)
        for c in (advice.choice, advice.average, advice.best_single, economical_advice.choice)
    )
    explanation = advice.explanation
    return {
        "Choice": advice.choice.label,
        "Gain claimed": f"{advice.gain.value:.4f} ± {advice.gain.error:.4f}",
        "Gain on test": f"{(baseline - average).mean():.4f}",
        "Predicted / measured": round(explanation.predicted / explanation.measured, 2),
        "Averaging wins by": round(compute_z_score(best_single, best), 1),
        "Behind best": round(compute_z_score(choice, best), 1),
        "Economical search behind best": round(compute_z_score(economical_choice, best), 1),
        "Exhaustive search behind best": round(
            compute_z_score(test[min(held_out, key=held_out.get)], best), 1
        ),
        "Behind last": round(compute_z_score(choice, singles[-1]), 1),
    }


def report_quality(searches: Iterator[tuple[str, ExhaustiveSearch]]) -> None:
    rows = [{"Run": name} | score_advice(exhaustive) for name, exhaustive in searches]
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    for description, column, predicate in (
        ("Averaging wins by over two errors", "Averaging wins by", lambda z: z > 2),
        ("Within two errors of the best", "Behind best", lambda z: z <= 2),
        ("The same for the economical search", "Economical search behind best", lambda z: z <= 2),
        ("The same for the exhaustive search", "Exhaustive search behind best", lambda z: z <= 2),
        ("Over two errors worse than the last", "Behind last", lambda z: z > 2),
    ):
        print(f"{description}: {sum(predicate(row[column]) for row in rows)} of {len(rows)}")


def time_run(name: str, exhaustive: ExhaustiveSearch) -> list[object]:
    jobs = {
        "exhaustive": exhaustive.evaluate_all_candidates,
        "advise": lambda: exhaustive.advise(explain=False),
    }
    times = measure_interleaved(jobs, rounds=3)
    explanation = measure_seconds(lambda: exhaustive.advise(explain=True)) - times["advise"]
    return [name, *times.values(), times["advise"] / times["exhaustive"], explanation]


def main(arguments: list[str] | None = None) -> None:
    cache_directory = Path(tempfile.gettempdir(), "talweg-advice")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument(
        "--graphs", type=Path, help="add a GIN on NCI1, fetched into this; needs torch-geometric"
    )
    parser.add_argument("--cache", type=Path, default=cache_directory, help="keeps the checkpoints")
    parser.add_argument("--tasks", nargs="+", default=["MLP", "CNN", "GIN", "GPT-2"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[5])
    parser.add_argument("--only", choices=["quality", "speed"])
    options = parser.parse_args(arguments or [])
    tasks = [
        *create_image_tasks(options.fashion),
        *([create_graph_task(options.graphs)] if options.graphs else []),
        create_text_task(),
    ]
    tasks = [task for task in tasks if task.name in options.tasks]

    def create_searches(
        recipes: list[str], seeds: list[int]
    ) -> Iterator[tuple[str, ExhaustiveSearch]]:
        for seed in seeds:
            for task in tasks:
                for recipe in recipes:
                    directory = train_or_reuse(task, recipe, seed, options.cache)
                    yield f"{task.name}, {recipe}", ExhaustiveSearch(task, directory)

    print(f"{describe_hardware()}\n")
    if options.only != "speed":
        report_quality(create_searches(list(RECIPES), options.seeds))
    if options.only != "quality":
        header = ["Run", "Every candidate, s", "Verdict, s", "Ratio", "Explanation, s"]
        print_table(
            header,
            (time_run(*pair) for pair in create_searches(["high rate, long"], options.seeds[:1])),
        )


if __name__ == "__main__":
    main(sys.argv[1:])
