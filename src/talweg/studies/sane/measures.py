"""Measurements that keep their Ritz values, and statistics over lists of them.

Each ρ is a Spearman correlation. Against test loss, +1 means that lower is always better.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import talweg
from talweg.analysis.rank import compute_rank_correlation
from talweg.curvature.measures import compute_effective_dimension, compute_sane

Metrics = dict[str, float]
MAIN_MEASURES = ("Sharpness", "N_eff", "SANE")
# Alternatives to SANE's default (epsilon, reference).
SANE_VARIANTS = {
    f"SANE with ε = {epsilon}, k = {reference}": (epsilon, reference)
    for epsilon, reference in [(0.01, 2), (0.5, 2), (0.1, 1), (0.5, 1), (0.1, 10)]
}


def compute_ritz_values(
    objective: talweg.Objective, steps: int = 100, last_layers: int | None = None
) -> list[float]:
    """Return an empty list if the model has diverged or has no curvature left."""
    try:
        hessian = talweg.Hessian(objective, last_layers=last_layers)
        return talweg.spectrum(hessian, steps).values.tolist()
    except (talweg.NonFiniteError, talweg.ConvergenceError):
        return []


def compute_measures(ritz_values: Iterable[float]) -> Metrics:
    values = np.array(list(ritz_values))
    values = values[np.isfinite(values)]
    if not len(values):
        return {}
    return {
        "Sharpness": values.max(),
        "Bulk width": abs(values.min()),
        "N_eff": compute_effective_dimension(values, 1.0).sum(),
        "N_eff on magnitudes": compute_effective_dimension(np.abs(values), 1.0).sum(),
        "SANE": compute_sane(values),
        **{name: compute_sane(values, *settings) for name, settings in SANE_VARIANTS.items()},
    }


def get_column(samples: Sequence[Metrics], name: str) -> Any:
    return np.array([metrics.get(name, math.nan) for metrics in samples], dtype=float)


def compute_spearman(first: Any, second: Any) -> float:
    result = compute_rank_correlation(first, second)
    return result.correlation if result else math.nan


def correlate_metrics(samples: Sequence[Metrics], name: str, other: str = "Test loss") -> float:
    return compute_spearman(get_column(samples, name), get_column(samples, other))


def group_by_learning_rate(samples: Sequence[Metrics]) -> dict[float, list[Metrics]]:
    groups = defaultdict(list)
    for metrics in samples:
        groups[metrics["Learning rate"]].append(metrics)
    return groups


def correlate_at_fixed_rate(samples: Sequence[Metrics], name: str) -> float:
    """Return the mean, over the learning rates, of ρ with test loss among each rate's runs."""
    groups = group_by_learning_rate(samples).values()
    return compute_finite_mean([correlate_metrics(group, name) for group in groups])


def compute_finite_mean(values: Iterable[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return float(np.mean(finite)) if finite else math.nan


def compute_finite_median(values: Iterable[float]) -> float:
    finite = [value for value in values if math.isfinite(value)]
    return float(np.median(finite)) if finite else math.nan
