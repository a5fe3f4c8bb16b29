"""The phases of full-batch descent on Fashion-MNIST, and how SANE changes through them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.optim import SGD
from torch.optim.lr_scheduler import LambdaLR

import talweg
from talweg.dynamics import Phases
from talweg.studies.models import create_mlp
from talweg.studies.models.convnets import create_fashion_cnn
from talweg.studies.sane.descent import STEP_COUNT, Descent, create_fashion_task
from talweg.studies.sane.measures import (
    MAIN_MEASURES,
    SANE_VARIANTS,
    Metrics,
    compute_finite_mean,
    compute_finite_median,
    compute_measures,
    compute_ritz_values,
    compute_spearman,
    correlate_metrics,
    get_column,
)
from talweg.studies.study import Outcome, Plot, Study, Trial
from talweg.studies.training import train

SPECTRUM_COUNT = 30
PEAK_LEARNING_RATE = 0.2
# Each maps the fraction of the run that is complete to a fraction of the peak learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda t: 1,
    "step": lambda t: 0.3 ** math.floor(3 * t),
    "cosine": lambda t: (1 + math.cos(math.pi * t)) / 2,
    "warm-up": lambda t: min(0.01 + 3 * t, 1),
    "cyclical": lambda t: 1 - 0.9 * abs(2 * (4 * t % 1) - 1),
}
ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "tanh MLP": partial(create_mlp, activation=nn.Tanh),
    "GELU MLP": partial(create_mlp, activation=nn.GELU),
    "shallow MLP": partial(create_mlp, (784, 64, 10)),
    "CNN": create_fashion_cnn,
}


def _run_tracked_descent(
    trial: Trial, learning_rate: float, schedule: Callable[[float], float], with_spectra: bool
) -> tuple[Any, talweg.Objective, Metrics]:
    """Return the run log, the training objective, and the metrics that every such run reports."""
    task, model = create_fashion_task(trial), trial.create_model(create_mlp)
    step_count, optimizer = (
        trial.size.scale_epochs(STEP_COUNT),
        SGD(model.parameters(), learning_rate),
    )
    objective = task.create_objective(model, task.sample_epoch())
    tracker = talweg.Tracker(
        objective,
        optimizer,
        every=1 if with_spectra else 3,
        measures=["default", "spectrum"] if with_spectra else "default",
        spectrum_every=max(step_count // SPECTRUM_COUNT, 1),
        run=trial.directory / "log",
    )
    scheduler = LambdaLR(optimizer, lambda step: schedule(step / step_count))
    epochs = range(step_count)
    train(trial, "run", task, model, optimizer, epochs, scheduler=scheduler, tracker=tracker)
    run, test = talweg.load_run(trial.directory / "log"), task.evaluate(model)
    phases, ratios = talweg.phases(run), run.series("stability_ratio")[1]
    values = {
        "Training loss": objective.value(),
        "Test loss": test["loss"],
        "Test accuracy, %": test["accuracy"],
        "Instabilities": len(phases.instabilities),
        "Steps in them, %": 100 * compute_finite_mean(phases.labels != "stable"),
        "Measurements over the threshold, %": 100 * compute_finite_mean(ratios >= 1),
        "Final sharpness": compute_finite_median(run.series("sharpness")[1][-10:]),
    }
    return run, objective, values


def _plot_columns(run: Any, title: str, columns: dict[str, str]) -> Plot:
    lines = {label: np.transpose(run.series(name)).tolist() for label, name in columns.items()}
    return Plot(title, "Step", title, lines)


def _plot_loss_and_sharpness(run: Any) -> list[Plot]:
    return [
        _plot_columns(run, "Loss", {"Training loss": "training_loss"}),
        _plot_columns(run, "Sharpness", {"Sharpness": "sharpness", "2/η": "threshold"}),
    ]


def _summarize_spectra(steps: Any, samples: list[Metrics]) -> Outcome:
    values = {
        f"{name} against the bulk width, ρ": correlate_metrics(samples, name, "Bulk width")
        for name in ("SANE", "N_eff", *SANE_VARIANTS)
    }
    for name in MAIN_MEASURES:
        changes = np.abs(np.diff(np.log(get_column(samples, name))))
        values[f"Change of {name} between spectra, %"] = 100 * compute_finite_median(changes)

    def plot_measures(title: str, *names: str) -> Plot:
        lines = {name: list(zip(steps, get_column(samples, name), strict=True)) for name in names}
        return Plot(title, "Step", title, lines)

    plots = [
        plot_measures("Effective parameters", "SANE", "N_eff"),
        plot_measures("Bulk width", "Bulk width"),
    ]
    return Outcome(values, plots)


def _run_phases(learning_rate: float, trial: Trial) -> Outcome:
    run, objective, values = _run_tracked_descent(
        trial, learning_rate, SCHEDULES["constant"], with_spectra=True
    )
    phases = talweg.phases(run)
    rotations = np.degrees(np.arccos(run["eigenvector_alignment"].clip(0, 1)))
    is_stable = np.isin(run["step"], phases.steps[phases.labels == "stable"])
    sharpness = dict(zip(*run.series("sharpness"), strict=True))
    basin_sharpness = [sharpness.get(x.end, math.nan) for x in phases.instabilities]
    spectra = np.transpose([column for name, column in run.spectra.items() if name != "step"])
    spectral = _summarize_spectra(run.spectra["step"], [compute_measures(x) for x in spectra])
    values |= {
        **_measure_event_order(run, phases),
        "Eigenvector's turn in a stable step, °": compute_finite_median(rotations[is_stable]),
        "Its largest turn in an instability, °": compute_finite_median(
            instability.rotation or math.nan for instability in phases.instabilities
        ),
        "Sharpness after an instability against its number, ρ": compute_spearman(
            basin_sharpness, range(len(basin_sharpness))
        ),
        **spectral.values,
        "Movement along a top eigenvector on its three main classes, %": (
            _measure_class_concentration(objective) if run.diverged_at is None else math.nan
        ),
    }
    misalignment = _plot_columns(
        run, "Misalignment", {"Top eigenvector": "eigenvector_misalignment"}
    )
    return Outcome(values, [*_plot_loss_and_sharpness(run), *spectral.plots, misalignment])


def _measure_event_order(run: Any, phases: Phases) -> Metrics:
    """Test where the paper differs from Li et al. (2022). It needs a measurement at every step."""
    steps, ratios = run.series("stability_ratio")
    loss_rises_first, is_over_threshold = [], []
    for instability in phases.instabilities:
        mask = (instability.start - 1 <= steps) & (steps <= instability.end)
        loss_rises_first.append(steps[mask][ratios[mask].argmax()] > instability.start)
        is_over_threshold += (ratios[steps == instability.peak] >= 1).tolist()
    return {
        "The loss rises before sharpness peaks, % of instabilities": (
            100 * compute_finite_mean(loss_rises_first)
        ),
        "The loss turns down while over the threshold, %": (
            100 * compute_finite_mean(is_over_threshold)
        ),
    }


def _measure_class_concentration(objective: talweg.Objective) -> float:
    """Return the mean over the top five eigenvectors, in percent. A uniform effect gives 30."""
    hessian = talweg.Hessian(objective)
    vectors = talweg.eigenpairs(hessian, top=5).vectors.T
    shares = [talweg.direction_effects(hessian, vector).class_shares for vector in vectors]
    return 100 * float(np.sort(np.array(shares))[:, -3:].sum(1).mean())


def _run_schedule(name: str, trial: Trial) -> Outcome:
    run, _, values = _run_tracked_descent(
        trial, PEAK_LEARNING_RATE, SCHEDULES[name], with_spectra=False
    )
    return Outcome(values, _plot_loss_and_sharpness(run))


def _run_bulk_width(architecture: str, learning_rate: float, trial: Trial) -> Outcome:
    descent = Descent(
        learning_rate,
        lambda objective: {"full": compute_ritz_values(objective)},
        intermediate_count=20,
    )
    model = trial.create_model(ARCHITECTURES[architecture])
    trajectory = descent.run(trial, create_fashion_task(trial), model)["during"]
    return _summarize_spectra(
        [measurement["metrics"]["Step"] for measurement in trajectory],
        [compute_measures(measurement["spectra"]["full"]) for measurement in trajectory],
    )


STUDIES = {
    "phases": Study(
        "The phases of full-batch descent, from smooth to highly unstable rates",
        {f"rate {rate}": partial(_run_phases, rate) for rate in (0.005, 0.05, 0.1, 0.2, 0.5)},
    ),
    "schedules": Study(
        "Learning-rate schedules and their instabilities",
        {name: partial(_run_schedule, name) for name in SCHEDULES},
    ),
    "bulk-width": Study(
        "SANE and its variants against the bulk width, on other architectures",
        {
            f"{architecture}, rate {rate}": partial(_run_bulk_width, architecture, rate)
            for architecture in ARCHITECTURES
            for rate in (0.05, 0.2)
        },
    ),
}
