"""The reduced Hessian against the full one, for an AlexNet on CIFAR-10."""

import itertools
from functools import partial

import numpy as np

import talweg
from talweg.studies.data.cifar import load_cifar10_subset
from talweg.studies.models.convnets import create_alexnet
from talweg.studies.sane.descent import EXAMPLE_COUNT, Descent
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
from talweg.studies.study import Outcome, Plot, Record, Study, Sweep, Trial
from talweg.studies.task import create_full_batch_task

LAST_LAYERS = {"full": None, "k = 1": 1, "k = 2": 2, "k = 3": 3}


def _measure_spectra(objective: talweg.Objective) -> Record:
    return {
        depth: compute_ritz_values(objective, last_layers=last_layers)
        for depth, last_layers in LAST_LAYERS.items()
    }


def _run_descent(trial: Trial, index: int, descent: Descent) -> Record:
    splits = (load_cifar10_subset(trial, split, EXAMPLE_COUNT) for split in ("train", "test"))
    model = trial.create_model(partial(create_alexnet, 10, trial.size), index)
    return descent.run(trial, create_full_batch_task(*splits), model)


def _compute_metrics(measurement: Record) -> Metrics:
    return measurement["metrics"] | {
        f"{name}, {depth}": value
        for depth, ritz_values in measurement["spectra"].items()
        for name, value in compute_measures(ritz_values).items()
    }


def _correlate_with_full_hessian(samples: list[Metrics]) -> Metrics:
    return {
        f"{name}, {depth} against full": correlate_metrics(
            samples, f"{name}, {depth}", f"{name}, full"
        )
        for name, depth in itertools.product(MAIN_MEASURES, list(LAST_LAYERS)[1:])
    }


def _summarize_trajectory(records: list[Record]) -> Outcome:
    samples = [_compute_metrics(measurement) for measurement in records[0]["during"]]
    steps, plots = get_column(samples, "Step"), []
    for name in MAIN_MEASURES:
        lines = {
            depth: list(zip(steps, get_column(samples, f"{name}, {depth}"), strict=True))
            for depth in LAST_LAYERS
        }
        plots.append(Plot(name, "Step", name, lines))
    return Outcome(_correlate_with_full_hessian(samples), plots)


def _summarize_configurations(records: list[Record]) -> Outcome:
    values = _correlate_with_full_hessian([_compute_metrics(record["final"]) for record in records])
    names = [
        *(f"{name}, {depth}" for name in MAIN_MEASURES for depth in LAST_LAYERS),
        *(f"{name}, full" for name in ("N_eff on magnitudes", *SANE_VARIANTS)),
        "Learning rate",
        "Training loss",
    ]
    for rule in "final", "early-stopped":
        samples = [_compute_metrics(record[rule]) for record in records]
        values |= {f"{name}, {rule}": correlate_metrics(samples, name) for name in names}
        values[f"SANE at a fixed rate, {rule}"] = correlate_at_fixed_rate(samples, "SANE, full")
    return Outcome(values)


_LEARNING_RATES = np.geomspace(0.02, 0.2, 8).repeat(4).tolist()
STUDIES = {
    "reduced": Study(
        "The reduced Hessian against the full one, for an AlexNet on CIFAR-10",
        {
            "along a run": Sweep(
                [Descent(0.05, _measure_spectra, intermediate_count=12)],
                _run_descent,
                _summarize_trajectory,
            ),
            "32 configurations": Sweep(
                [Descent(rate, _measure_spectra, ["early-stopped"]) for rate in _LEARNING_RATES],
                _run_descent,
                _summarize_configurations,
            ),
        },
    ),
}
