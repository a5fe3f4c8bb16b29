"""How well the tracker finds spikes and names their causes, and what the headroom predicts.

The rules were fixed on the development half. The evaluation half has other seeds. Finished runs in
`--runs` are not trained again, so a changed rule can be scored in seconds.
"""

import argparse
import itertools
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu

import talweg
from benchmarks.spikes_models import OPTIMIZERS, PROBLEMS
from benchmarks.spikes_runs import RESPONSE_STEPS, STEP_COUNTS, TRACKERS, run_scenario
from benchmarks.timing import describe_hardware, print_table
from talweg.storage.runs import Run

FIRST_SEEDS = {"development": 1000, "evaluation": 4000}
# The scenarios without injections run twice, because few of their runs spike.
SCENARIOS = (*STEP_COUNTS, "high_rate", "high_rate_unclipped")
# Ground truth: a spike raises the held-out loss, or a corrupt batch's loss, by this factor.
TRUE_SPIKE_FACTOR = 1.5
# In a run at a high rate, a report is spurious if the held-out loss rose by less than this factor.
MIN_REAL_FACTOR = 1.1
# Steps this soon after an injection do not count as healthy.
RECOVERY_STEPS = 100
# The baselines' rule, from OLMo: this many deviations above the mean of this many steps.
BASELINE_DEVIATIONS, BASELINE_WINDOW = 6, 128


@dataclass(frozen=True)
class Episode:
    """An interval of steps, with its true or its diagnosed cause."""

    first: int
    last: int
    cause: str

    def overlaps(self, other: "Episode") -> bool:
        return self.first <= other.last and other.first <= self.last


@dataclass(frozen=True)
class Trial:
    run: Run
    loss_only_run: Run
    truth: dict[str, Any]

    @property
    def has_high_rate(self) -> bool:
        return self.truth["scenario"].startswith("high_rate")

    def compute_held_out_factors(self, key: str = "held_out_losses") -> NDArray[np.float64]:
        """Return each step's held-out loss over its median in the previous 50, at a high rate."""
        losses = np.array([loss for _, loss in self.truth[key]])
        medians = [np.median(losses[max(i - 50, 0) : max(i, 1)]) for i in range(len(losses))]
        return losses / medians

    def find_true_spikes(self, key: str) -> Iterator[Episode]:
        held_out, corruptions = dict(self.truth[key]), dict(self.truth["corruption_ratios"])
        for injection in self.truth["injections"]:
            step, cause = injection["step"], injection["cause"]
            peak = np.max([held_out[step + offset] for offset in range(RESPONSE_STEPS + 1)])
            factor = corruptions[step] if cause == "batch" else peak / held_out[step]
            if not factor < TRUE_SPIKE_FACTOR:
                yield Episode(step, step + RESPONSE_STEPS, cause)
        if self.has_high_rate:
            (indices,) = np.nonzero(~(self.compute_held_out_factors(key) < TRUE_SPIKE_FACTOR))
            yield from group_steps(indices[indices >= 50] + 1, "learning_rate", max_gap=50)

    def find_possible_causes(self, margin: int = RESPONSE_STEPS) -> list[Episode]:
        """Return every injection, whether or not it made a spike."""
        if self.has_high_rate:
            return [Episode(1, len(self.run["step"]), "learning_rate")]
        return [
            Episode(i["step"], i["step"] + margin, i["cause"]) for i in self.truth["injections"]
        ]


def group_steps(steps: Sequence[int], cause: str, max_gap: int = 10) -> list[Episode]:
    groups = np.split(steps, np.nonzero(np.diff(steps) > max_gap)[0] + 1) if len(steps) else []
    return [Episode(int(group[0]), int(group[-1]), cause) for group in groups]


def detect_instabilities(run: Run) -> list[Episode]:
    return [Episode(i.start, i.end, i.cause) for i in talweg.phases(run).instabilities]


def detect_outliers(values: Sequence[float]) -> list[Episode]:
    windows = np.lib.stride_tricks.sliding_window_view(values, BASELINE_WINDOW + 1)
    limits = windows[:, :-1].mean(1) + BASELINE_DEVIATIONS * windows[:, :-1].std(1)
    return group_steps(np.nonzero(windows[:, -1] > limits)[0] + BASELINE_WINDOW + 1, "unknown")


DETECTORS: dict[str, Callable[[Trial], list[Episode]]] = {
    "step(loss, batch=batch)": lambda trial: detect_instabilities(trial.run),
    "step(loss)": lambda trial: detect_instabilities(trial.loss_only_run),
    "Loss, 6 deviations": lambda trial: detect_outliers(trial.run.series("training_loss")[1]),
    "Unclipped gradient norm, 6 deviations": lambda t: detect_outliers(t.truth["gradient_norms"]),
}


def count_outcomes(trial: Trial, detections: list[Episode], key: str) -> Counter[str]:
    counts = Counter[str]()
    for spike in trial.find_true_spikes(key):
        cause = next((each.cause for each in detections if each.overlaps(spike)), None)
        counts.update(spikes=1, detected=cause is not None, right=cause == spike.cause)
        counts.update(wrong=cause not in (None, "unknown", spike.cause))
    for source, detection in itertools.product(trial.find_possible_causes(), detections):
        if detection.overlaps(source):
            counts.update(reports=1, wrong_reports=detection.cause not in ("unknown", source.cause))
    unhealthy = trial.find_possible_causes(RECOVERY_STEPS)
    counts["healthy_steps"] = len(trial.run["step"]) - sum(e.last - e.first + 1 for e in unhealthy)
    counts["false_alarms"] = sum(not any(map(each.overlaps, unhealthy)) for each in detections)
    if trial.has_high_rate:
        factors = trial.compute_held_out_factors()
        counts["spurious_reports"] = sum(
            factors[each.first - 1 : each.last].max() < MIN_REAL_FACTOR for each in detections
        )
    return counts


def print_detection_table(trials: list[Trial], key: str = "held_out_losses") -> None:
    def build_row(is_injected: bool, name: str) -> list[object]:
        selected = [t for t in trials if t.has_high_rate != is_injected]
        counts = sum((count_outcomes(t, DETECTORS[name](t), key) for t in selected), Counter())
        return [
            "Injected" if is_injected else "Rate too high",
            name,
            *(f"{counts[key]} of {counts['spikes']}" for key in ("detected", "right", "wrong")),
            f"{counts['wrong_reports']} of {counts['reports']}",
            f"{counts['false_alarms']} in {counts['healthy_steps']:,}"
            if is_injected
            else f"{counts['spurious_reports']} of {counts['reports']} reports",
        ]

    header = [
        "Spikes",
        "Detector",
        "Detected",
        "Right cause",
        "Wrong cause",
        "Wrong, of all reports",
        "False alarms",
    ]
    print_table(header, itertools.starmap(build_row, itertools.product([True, False], DETECTORS)))


def print_headroom_table(trials: list[Trial]) -> None:
    """Compare each continuation's factor on the rate with the last headroom that was logged."""
    factors, headrooms, has_spiked = [], [], []
    for trial in trials:
        steps, values = trial.run.series("learning_rate_headroom")
        for continuation in trial.truth["continuations"]:
            factors.append(continuation["rate_factor"])
            headrooms.append(values[steps <= continuation["step"]][-1])
            has_spiked.append(continuation["height"] >= TRUE_SPIKE_FACTOR)
    ratios, spiked = np.divide(factors, np.maximum(headrooms, 1e-3)), np.array(has_spiked)
    rows = []
    for low, high in itertools.pairwise([0, 0.25, 0.5, 1, 2, np.inf]):
        selected = spiked[(ratios > low) & (ratios <= high)]
        rows.append([f"{low} to {high}", len(selected), int(selected.sum())])
    print_table(["Factor on the rate, over the headroom", "Continuations", "Spiked"], rows)
    for name, scores in {"factor / headroom": ratios, "factor alone": np.array(factors)}.items():
        statistic = mannwhitneyu(scores[spiked], scores[~spiked]).statistic
        print(f"Area under the ROC curve, {name}: {statistic / spiked.sum() / (~spiked).sum():.3f}")


def print_cost_summary(trials: list[Trial]) -> None:
    rows = []
    for scenario in STEP_COUNTS:
        selected = [trial for trial in trials if trial.truth["scenario"] == scenario]
        seconds = [trial.truth["seconds"] for trial in selected]
        milliseconds = [1e3 * each["training"] / STEP_COUNTS[scenario] for each in seconds]
        overheads = [sum(each.values()) / each["training"] - 1 for each in seconds]
        steps = (t.run.series("learning_rate_headroom")[0] for t in selected)
        gap = max(np.diff(each).max(initial=0) for each in steps)
        percentages = (f"{reduce(overheads):.1%}" for reduce in (np.median, max))
        rows.append([scenario, np.median(milliseconds), *percentages, int(gap)])
    header = ["Runs", "Median step, ms", "Median overhead", "Largest", "Steps between headrooms"]
    print_table(header, rows)


def load_trials(directory: Path, first_seed: int) -> Iterator[Trial]:
    cases = itertools.product(SCENARIOS, PROBLEMS, OPTIMIZERS)
    for seed, (scenario, model, optimizer) in enumerate(cases, start=first_seed):
        path = directory / f"{scenario}-{model}-{optimizer}-{seed}"
        if not (path / "truth.json").exists():
            shutil.rmtree(path, ignore_errors=True)
            run_scenario(path, model, optimizer, scenario, seed)
        runs = (talweg.load_run(path / name) for name in TRACKERS)
        yield Trial(*runs, json.loads((path / "truth.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True, help="where the run logs are kept")
    parser.add_argument("--half", choices=FIRST_SEEDS, default="evaluation")
    args = parser.parse_args()
    # The budget is measured in this thread's CPU time.
    torch.set_num_threads(1)
    trials = list(load_trials(args.runs / args.half, FIRST_SEEDS[args.half]))
    print(f"{describe_hardware()}; {len(trials)} runs")
    for print_section in (print_detection_table, print_headroom_table, print_cost_summary):
        print()
        print_section(trials)
    print("\nWith one held-out batch as the ground truth, whose sampling error adds spikes:")
    print_detection_table(trials, "held_out_batch_losses")


if __name__ == "__main__":
    main()
