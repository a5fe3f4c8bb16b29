"""The report section of each run."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from talweg import dynamics
from talweg.dynamics import Phases
from talweg.report import plots
from talweg.report.averagers import AveragerLog, build_averager_table, read_averagers
from talweg.report.columns import (
    CAPTIONS,
    MIN_MEASUREMENT_COUNT,
    find_alignment_columns,
    find_learning_rate_columns,
    find_user_columns,
    get_run_names,
    get_series_title,
    get_spectrum_steps,
    select_gradient_norm_column,
    select_sharpness_column,
)
from talweg.report.comparison import build_comparison
from talweg.report.findings import build_findings
from talweg.report.instabilities import build_instability_table, build_panels
from talweg.report.parts import Figure, Section, format_count, format_number
from talweg.storage.runs import Run

MAX_USER_COLUMNS = 12


def build_run_sections(runs: Sequence[Run]) -> Iterator[Section]:
    names, all_phases = get_run_names(runs), [dynamics.phases(run) for run in runs]
    if len(runs) > 1:
        yield build_comparison(runs, names, all_phases)
    for run, name, phases in zip(runs, names, all_phases, strict=True):
        yield _build_run_section(run, name, phases)


def _build_run_section(run: Run, name: str, phases: Phases) -> Section:
    averagers = read_averagers(run)
    loss = list(_build_loss_figures(run))
    phase = list(_build_phase_figures(run, phases))
    sharpness = list(_build_sharpness_figures(run, phases))
    headroom = list(_build_column_figures(run, "learning_rate_headroom"))
    # The second headline shows the distance from instability by the measure that applies.
    is_exact = phases.regime == "full batch"
    margin = sharpness if is_exact else headroom
    margin_steps, _ = run.series("stability_ratio" if is_exact else "learning_rate_headroom")
    if len(margin_steps) < MIN_MEASUREMENT_COUNT:
        margin = []
    return Section(
        name,
        " · ".join(_format_metadata(run, phases, averagers)),
        build_findings(run, phases),
        [
            *loss,
            *headroom,
            *_build_step_signal_figures(run),
            *_build_averaging_figures(run, averagers),
            *sharpness,
            *_build_curvature_figures(run),
            *_build_column_figures(run, *find_user_columns(run)[:MAX_USER_COLUMNS]),
        ],
        [build_instability_table(phases)] if len(phases.instabilities) > 1 else [],
        key=build_averager_table(averagers, phases) if len(averagers) > 1 else None,
        headlines=[*(phase or loss), *margin],
        panels=list(build_panels(run, phases)),
    )


def _format_metadata(run: Run, phases: Phases, averagers: Sequence[AveragerLog]) -> Iterator[str]:
    tracker = run.facts.get("tracker", {})
    last_steps = [*run["step"][-1:].tolist(), *(event.step for event in run.events[-1:])]
    yield format_count(max(last_steps, default=0), "step")
    if optimizer := tracker.get("optimizer"):
        yield optimizer
    if phases.regime != "unknown":
        yield phases.regime
    if len(rates := run.series("learning_rate")[1]):
        low, high = format_number(rates.min()), format_number(rates.max())
        yield f"learning rate {low}" if low == high else f"learning rate between {low} and {high}"
    if (size := tracker.get("num_parameters")) and "sharpness" in run:
        yield f"Hessian over {format_count(size, 'parameter')} in {tracker.get('mode')} mode"
    if len(averagers) == 1 and averagers[0].rule:
        yield averagers[0].rule


def _build_loss_figures(run: Run) -> Iterator[Figure]:
    if run.keys() & {"loss", "training_loss", "held_out_loss"}:
        caption = CAPTIONS["loss"] if "loss" in run else ""
        yield Figure("Loss", caption, partial(plots.loss, run))


def _build_phase_figures(run: Run, phases: Phases) -> Iterator[Figure]:
    if phases.instabilities:
        yield Figure("Instabilities", "", partial(plots.phases, run, phases))


def _build_sharpness_figures(run: Run, phases: Phases) -> Iterator[Figure]:
    if not run.keys() & {select_sharpness_column(run), "batch_sharpness"}:
        return
    title, caption = "Sharpness", "The curvature of the steepest direction."
    if "threshold" in run:
        title += " against the threshold"
        caption += " Above the threshold, exact gradient steps overshoot along it and grow."
        if phases.regime != "full batch":
            caption += " Minibatch or clipped steps can be stable far above it."
    if len(counts := np.unique(run.series("curvature_examples")[1])):
        extent = " to ".join(f"{count:,.0f}" for count in np.unique(counts[[0, -1]]))
        caption += f" Examples measured: {extent}. Fewer examples give a higher sharpness."
    yield Figure(title, caption, partial(plots.sharpness, run))


def _build_step_signal_figures(run: Run) -> Iterator[Figure]:
    rates = [run.series(column)[1] for column in find_learning_rate_columns(run)]
    if any(len(values) and np.ptp(values) for values in rates):
        yield Figure("Learning rate", "", partial(plots.learning_rate, run))
    columns = select_gradient_norm_column(run), "update_ratio", "second_moment_ratio"
    yield from _build_column_figures(run, *columns)


def _build_averaging_figures(run: Run, averagers: Sequence[AveragerLog]) -> Iterator[Figure]:
    if any(len(averager.steps) for averager in averagers):
        caption = "The loss on the data given to compare() or to the guard."
        yield Figure("Averaging", caption, partial(plots.averaging, run))
    elif any(len(averager.get_event_steps("sample", "restart")) for averager in averagers):
        caption = "When samples were taken. The loss is the live model's, not the average's."
        yield Figure("Averaging", caption, partial(plots.averaging, run))


def _build_curvature_figures(run: Run) -> Iterator[Figure]:
    if "preconditioned_sharpness" in run:
        yield from _build_column_figures(run, "sharpness")
    if run.keys() & {"sane", "effective_parameters"}:
        caption = (
            f"SANE is {run.sane_definition}. N_eff is Σ λ / (λ + 1) over positive λ. Both sum "
            f"over {get_spectrum_steps(run)} Lanczos steps."
        )
        yield Figure(get_series_title(run, "sane"), caption, partial(plots.sane, run))
    yield from _build_column_figures(run, "sane_v1")
    if find_alignment_columns(run, "alignment"):
        caption = "From one measurement to the next. At 1, a vector has stayed on its line."
        yield Figure("Alignment", caption, partial(plots.alignment, run))
    if find_alignment_columns(run, "misalignment"):
        caption = "At 2, the gradient has reversed: the steps are bouncing across a valley."
        yield Figure("Misalignment", caption, partial(plots.misalignment, run))
    if len(run.spectra["step"]):
        caption = "The bulk is as wide as the most negative eigenvalue. Those above are outliers."
        yield Figure("The spectrum over time", caption, partial(plots.spectrum, run))
    if len(run.layer_shares["step"]):
        caption = "Where in the model the steepest direction lies."
        yield Figure("Layers", caption, partial(plots.layers, run))
    yield from _build_column_figures(run, "gradient_eigenvector_alignment", "most_negative")


def _build_column_figures(run: Run, *columns: str) -> Iterator[Figure]:
    for column in columns:
        if column in run:
            draw = partial(plots.compare, column, run)
            yield Figure(get_series_title(run, column), CAPTIONS.get(column, ""), draw)
