"""Model selection by curvature after full-batch descent on Fashion-MNIST."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

import talweg
from talweg.studies.models import create_mlp
from talweg.studies.sane.descent import EXAMPLE_COUNT, STOPPING_RULES, Descent, create_fashion_task
from talweg.studies.sane.measures import (
    MAIN_MEASURES,
    Metrics,
    compute_finite_mean,
    compute_measures,
    compute_ritz_values,
    correlate_at_fixed_rate,
    correlate_metrics,
    get_column,
    group_by_learning_rate,
)
from talweg.studies.study import Outcome, Plot, Record, Study, Sweep, Trial

_NOT_MEASURES = ("Test loss", "Test accuracy", "Step")


class Configuration(NamedTuple):
    learning_rate: float
    width: int = 32
    weight_decay: float = 0.0
    example_count: int = EXAMPLE_COUNT


def _run_configuration(
    lanczos_steps: Iterable[int],
    intermediate_count: int,
    trial: Trial,
    index: int,
    configuration: Configuration,
) -> Record:
    def measure_spectra(objective: talweg.Objective) -> Record:
        return {str(steps): compute_ritz_values(objective, steps) for steps in lanczos_steps}

    task = create_fashion_task(trial, configuration.example_count)
    model = trial.create_model(partial(create_mlp, (784, *[configuration.width] * 4, 10)), index)
    descent = Descent(
        configuration.learning_rate,
        measure_spectra,
        STOPPING_RULES,
        intermediate_count,
        configuration.weight_decay,
    )
    return descent.run(trial, task, model)


def _compute_metrics(measurement: Record) -> Metrics:
    metrics = measurement["metrics"] | compute_measures(measurement["spectra"]["100"])
    for steps, ritz_values in measurement["spectra"].items():
        if steps != "100" and ritz_values:
            metrics[f"SANE at {steps} steps"] = compute_measures(ritz_values)["SANE"]
    return metrics


def _summarize_runs(records: list[Record]) -> Outcome:
    values = {}
    samples_by_rule = {
        rule: [_compute_metrics(record[rule]) for record in records]
        for rule in ("final", *STOPPING_RULES)
    }
    for rule, samples in samples_by_rule.items():
        for name in max(samples, key=len):
            if name not in _NOT_MEASURES:
                values[f"{name}, {rule}"] = correlate_metrics(samples, name)
        for name in MAIN_MEASURES:
            values[f"{name} at a fixed rate, {rule}"] = correlate_at_fixed_rate(samples, name)
        values[f"SANE against the rate, {rule}"] = correlate_metrics(
            samples, "SANE", "Learning rate"
        )
        deviation = np.nanstd(get_column(samples, "Test loss"))
        values[f"Deviation of the test losses (not a ρ), {rule}"] = float(deviation)
    trajectories = [[_compute_metrics(x) for x in record["during"]] for record in records]
    if len(trajectories[0]) > 1:
        for name in MAIN_MEASURES:
            correlations = [correlate_metrics(trajectory, name) for trajectory in trajectories]
            values[f"{name}, during a run"] = compute_finite_mean(correlations)
    plots = []
    for name in "SANE", "Test loss":
        lines = {
            rule: [
                (learning_rate, compute_finite_mean(get_column(group, name)))
                for learning_rate, group in group_by_learning_rate(samples_by_rule[rule]).items()
            ]
            for rule in ("early-stopped", "final")
        }
        plots.append(Plot(name, "Learning rate", name, lines))
    return Outcome(values, plots)


def _create_sweep(
    *,
    rate_range: tuple[float, float] = (0.02, 0.3),
    widths: Iterable[int] = (32,) * 4,
    weight_decays: Iterable[float] = (0.0,),
    example_count: int = EXAMPLE_COUNT,
    lanczos_steps: Iterable[int] = (100,),
    intermediate_count: int = 0,
) -> Sweep:
    grid = itertools.product(np.geomspace(*rate_range, 8).tolist(), widths, weight_decays)
    return Sweep(
        [Configuration(*point, example_count) for point in grid],
        partial(_run_configuration, lanczos_steps, intermediate_count),
        _summarize_runs,
    )


STUDIES = {
    "selection": Study(
        "Choosing among 32 configurations by sharpness, N_eff and SANE",
        {
            "8 rates, 4 initialisations": _create_sweep(
                lanczos_steps=(25, 100), intermediate_count=4
            ),
            "8 rates, 4 widths": _create_sweep(widths=(16, 24, 32, 48), intermediate_count=4),
        },
    ),
    "early-stopping": Study(
        "The same with other grids and another training set size",
        {
            "rates up to 0.6": _create_sweep(rate_range=(0.05, 0.6)),
            "4 weight decays": _create_sweep(widths=(32,), weight_decays=(0, 0.003, 0.01, 0.03)),
            "3000 examples": _create_sweep(example_count=3000),
        },
    ),
}
