"""The section that compares several runs."""

from collections.abc import Iterator, Sequence
from functools import partial

from talweg.dynamics import Phases
from talweg.dynamics.instability import settled_ratios
from talweg.plots.style import create_palette
from talweg.report import plots
from talweg.report.columns import (
    CAPTIONS,
    get_series_title,
    get_spectrum_steps,
    select_loss_column,
)
from talweg.report.parts import Figure, Finding, Section, Table, format_number
from talweg.storage.runs import Run

_COLUMNS = (
    "loss",
    "training_loss",
    "held_out_loss",
    "learning_rate_headroom",
    "stability_ratio",
    "sharpness",
    "sane",
)


def build_comparison(
    runs: Sequence[Run], names: Sequence[str], all_phases: Sequence[Phases]
) -> Section:
    titles = {
        column: get_series_title(run, column)
        for column in _COLUMNS
        for run in runs
        if column in run
    }
    if all(select_loss_column(run) == "loss" for run in runs):
        titles.pop("training_loss", None)
    findings = list(_compare_held_out_loss(runs, names))
    if reason := _explain_incomparable_sane(runs, names):
        del titles["sane"]
        findings.append(Finding("SANE is not compared.", reason))
    rows = [
        [
            name + " (diverged)" * (run.diverged_at is not None),
            len(phases.instabilities) or (None if phases.too_sparse else 0),
            *(_get_last_value(run, column) for column in titles),
        ]
        for run, name, phases in zip(runs, names, all_phases, strict=True)
    ]
    header = ["Run", "Instabilities", *titles.values()]
    return Section(
        "Runs compared",
        findings=findings,
        figures=[
            Figure(title, CAPTIONS.get(column, ""), partial(plots.compare, column, *runs))
            for column, title in titles.items()
        ],
        key=Table("The last measurements", header, rows, create_palette(len(runs))),
    )


def _explain_incomparable_sane(runs: Sequence[Run], names: Sequence[str]) -> str:
    named = {name: run for name, run in zip(names, runs, strict=True) if "sane" in run}
    definitions = {run.sane_definition: name for name, run in named.items()}
    if len(definitions) > 1:
        examples = (f"“{name}” has {definition}" for definition, name in definitions.items())
        return f"These runs define it differently: {', and '.join(examples)}."
    if len(set(map(get_spectrum_steps, named.values()))) > 1:
        return "It grows with the Lanczos steps, and these runs took different numbers of them."
    return ""


def _compare_held_out_loss(runs: Sequence[Run], names: Sequence[str]) -> Iterator[Finding]:
    ranked = sorted(
        (loss, name)
        for run, name in zip(runs, names, strict=True)
        if run.diverged_at is None and (loss := _get_last_value(run, "held_out_loss")) is not None
    )
    if len(ranked) > 1:
        (best, best_name), (second, second_name) = ranked[:2]
        detail = (
            f"It had {format_number(best)}, and “{second_name}” came next with "
            f"{format_number(second)}."
        )
        yield Finding(f"“{best_name}” ended with the lowest held-out loss.", detail)


def _get_last_value(run: Run, column: str) -> float | None:
    _, values = settled_ratios(run) if column == "stability_ratio" else run.series(column)
    return next(iter(values[-1:].tolist()), None)
