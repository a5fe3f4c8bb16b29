"""Report sections for results: advice, rankings, spectra and slices."""

import dataclasses
import math
from functools import partial, singledispatch

import numpy as np

from talweg.analysis.advice import Advice
from talweg.analysis.advice.result import format_estimate
from talweg.analysis.rank import Ranking
from talweg.analysis.slices import Effects, Eigenlines, Plane, Rays, Segment
from talweg.curvature import Density, Spectrum
from talweg.errors import InputError
from talweg.report.columns import get_column_title
from talweg.report.parts import Cell, Figure, Finding, Section, Table, format_count, format_number

MAX_RANKING_ROWS = 50


@singledispatch
def build_result_section(result: object) -> Section:
    match result:
        case (str(title), inner) if isinstance(result, tuple):
            return dataclasses.replace(build_result_section(inner), title=title)
    raise InputError(
        f"A report cannot show a {type(result).__name__}. Pass each as an argument of its own: "
        "runs, their directories, and the results of advise, rank, spectrum, density or a slice."
    )


@build_result_section.register
def _build_advice_section(advice: Advice) -> Section:
    findings = [
        Finding(
            advice.verdict,
            f"Against the last checkpoint, the best average gains "
            f"{format_estimate(advice.loss.gain_over_last)}.",
            "good" if advice.should_average else "warning",
        )
    ]
    caption = "The held-out loss of each checkpoint and each average, on the selection split."
    title, candidates = "Candidates", format_count(len(advice.names), "checkpoint")
    if sweep := advice.ema_sweep:
        title, candidates = "EMA length", format_count(len(sweep.relative_stds), "EMA length")
        caption = "The held-out loss against the EMA's relative standard deviation."
    figures = [Figure(title, caption, advice.plot)]
    if advice.ablation:
        caption = "Each checkpoint, beside the mean of it and all before it."
        figures.append(Figure("Samples and their running average", caption, advice.ablation.plot))
    if explanation := advice.explanation:
        findings.append(Finding("Why:", " ".join(explanation.text)))
        caption = "What removing noise gains and what lag costs. Curvature predicts ½ tr(HΣ)."
        figures.append(Figure("The reason", caption, explanation.plot))
        figures.append(Figure("By layer", "½ tr(HΣ), layer by layer.", explanation.plot_layers))
    findings += [Finding("Note:", note) for note in advice.notes]
    rows: list[list[Cell]] = [
        [
            outcome.name,
            outcome.average,
            outcome.best_single,
            outcome.last,
            format_estimate(outcome.gain),
            format_estimate(outcome.gain_over_last),
        ]
        for outcome in (advice.loss, advice.metric)
        if outcome
    ]
    header = ["", f"Average of {advice.average.label}", f"Best single: {advice.best_single.label}"]
    header += [f"Last: {advice.last.label}", "Gain over the best", "Gain over the last"]
    selection_count, confirmation_count = advice.examples
    return Section(
        "Should you average?",
        f"{candidates} · {selection_count:,} examples for selection and "
        f"{confirmation_count:,} for confirmation · {advice.mode} mode",
        findings,
        figures,
        [Table("On the confirmation split", header, rows)],
    )


@build_result_section.register
def _build_ranking_section(ranking: Ranking) -> Section:
    listed, count = ranking.candidates[:MAX_RANKING_ROWS], len(ranking.candidates)
    header, rows = dataclasses.replace(ranking, candidates=listed).table()
    title = f"By {get_column_title(ranking.by)}: the lowest {len(listed)} of {count:,}"
    first = [
        Finding(f"{get_column_title(ranking.by)} is lowest for {best.name}.") for best in listed[:1]
    ]
    notes = [Finding("Note:", note) for note in ranking.notes]
    return Section("Ranking", findings=first + notes, tables=[Table(title, header, rows)])


@build_result_section.register
def _build_spectrum_section(result: Spectrum) -> Section:
    bulk = (
        f"{format_count(len(result.outliers), 'outlier stands', 'outliers stand')} above a bulk of "
        f"width {format_number(result.bulk_width)}."
    )
    effective_count = format_number(result.effective_parameters())
    sums = f"N_eff is {effective_count}. Both grow with the Lanczos steps."
    return Section(
        "Spectrum",
        f"{result.steps} Lanczos steps · {result.mode} mode",
        [
            Finding(f"Sharpness is {format_number(result.sharpness)}.", bulk),
            Finding(f"SANE is {format_number(result.sane())}.", sums),
        ],
        [Figure("Eigenvalues", "The Ritz values of one Lanczos run.", result.plot)],
    )


@build_result_section.register
def _build_density_section(result: Density) -> Section:
    sane = format_estimate(result.total_sane())
    summary = f"Over all {result.dimension:,} eigenvalues, SANE is {sane}."
    return Section(
        "Spectral density",
        f"{format_count(result.probes, 'probe')} of {result.steps} Lanczos steps · "
        f"{result.mode} mode",
        [Finding(summary, f"N_eff is {format_estimate(result.total_effective_parameters())}.")],
        [Figure("The whole spectrum", "Estimated from random probes.", result.plot)],
    )


def _build_slice_section(
    title: str, result: Segment | Plane | Rays, finding: Finding, caption: str
) -> Section:
    figures = [Figure("Loss", caption, result.plot)]
    if result.errors is not None:
        caption = "The share of wrong predictions, at the same points."
        figures.append(Figure("Error", caption, partial(result.plot, errors=True)))
    return Section(title, f"{result.mode} mode", [finding], figures)


@build_result_section.register
def _build_segment_section(line: Segment) -> Section:
    a, b = line.names
    positions, losses = line.positions[line.between], line.losses[line.between]
    detail = (
        f"They are {format_number(line.length)} apart, with losses of "
        f"{format_number(losses[0])} and {format_number(losses[-1])}."
    )
    if 0 < (best := losses.argmin()) < len(losses) - 1:
        detail += f" At {positions[best]:.0%} of the way it is {format_number(losses[best])}."
    if line.barrier > 0:
        summary = f"A barrier of {format_number(line.barrier)} lies between {a} and {b}."
    else:
        summary = f"No barrier lies between {a} and {b}."
    caption = "The barrier is the highest rise above the dashed line."
    return _build_slice_section("Segment", line, Finding(summary, detail), caption)


@build_result_section.register
def _build_plane_section(grid: Plane) -> Section:
    best = grid.corner_losses.min()
    verdict = "better than each" if grid.mean_loss < best else "no better than the best"
    finding = Finding(
        f"The mean of the three solutions is {verdict} of them.",
        f"Its loss is {format_number(grid.mean_loss)}, "
        f"and the lowest of theirs is {format_number(best)}.",
    )
    return _build_slice_section("Plane", grid, finding, "On the plane through three solutions.")


@build_result_section.register
def _build_rays_section(result: Rays) -> Section:
    rise = format_number(result.rise)
    if math.isfinite(result.width.value):
        detail = f"That far along a random direction, the loss has risen by {rise}."
        finding = Finding(f"The solution's width is {format_estimate(result.width)}.", detail)
    else:
        finding = Finding(f"Along some random directions the loss never rose by {rise}.")
    return _build_slice_section(
        "Random rays", result, finding, f"Along {len(result.widths)} unit directions."
    )


@build_result_section.register
def _build_eigenlines_section(lines: Eigenlines) -> Section:
    max_error, span = np.abs(lines.losses - lines.predicted).max(), np.ptp(lines.predicted)
    finding = Finding(
        f"Within ±{format_number(lines.distances[-1])}, the loss is at most "
        f"{format_number(max_error)} from its parabolas.",
        f"They span {format_number(span)} there.",
    )
    figure = Figure("Loss", "Dotted: the parabola that each eigenvalue predicts.", lines.plot)
    return Section("Along eigenvectors", f"{lines.mode} mode", [finding], [figure])


@build_result_section.register
def _build_effects_section(effects: Effects) -> Section:
    shares, top = effects.shares, effects.most_moved()
    half_count = int(np.searchsorted(np.sort(shares)[::-1].cumsum(), 0.5)) + 1
    summary = (
        f"Half of the movement falls on {half_count:,} of {format_count(len(shares), 'example')}."
    )
    detail, header = "", ["Example", "Share of the movement"]
    rows: list[list[Cell]] = [[index, f"{shares[index]:.1%}"] for index in top]
    if (by_class := effects.class_shares) is not None and effects.labels is not None:
        top_classes = (
            f"{effects.class_name(c)} ({by_class[c]:.0%})" for c in np.argsort(-by_class)[:3]
        )
        detail = f"It moves these most: {', '.join(top_classes)}."
        header.append("Class")
        for row, label in zip(rows, effects.labels[top], strict=True):
            row.append(effects.class_name(label))
    return Section(
        "What a direction moves",
        f"{effects.mode} mode",
        [
            Finding(summary, detail)
            if shares.any()
            else Finding("The direction moves no prediction.")
        ],
        [Figure("Movement", "The squared change of the predictions.", effects.plot)],
        [Table("The examples that move most", header, rows)],
    )
