"""The findings of a run: what happened and what to do, then the supporting measurements."""

from collections.abc import Iterator

import numpy as np

from talweg.dynamics import Phases
from talweg.dynamics.instability import settled_ratios
from talweg.dynamics.regime import AT_THRESHOLD
from talweg.report.averagers import describe_averaging, read_averagers
from talweg.report.columns import (
    MIN_MEASUREMENT_COUNT,
    get_column_title,
    get_series_title,
    select_phase_column,
    select_sharpness_column,
)
from talweg.report.instabilities import describe_instabilities
from talweg.report.parts import Finding, format_count, format_number
from talweg.storage.runs import Run

# A run is at the edge of stability if its median ratio stays here, over enough measurements.
EDGE_RATIO_RANGE, MIN_EDGE_MEASUREMENT_COUNT = (0.8, 1.5), 10
MAX_MEDIAN_WINDOW = 100

_INEXACT_GRADIENTS = {
    "minibatch": "were noisy",
    "clipped": "were clipped",
    "unknown": "were not seen",
}


def build_findings(run: Run, phases: Phases) -> list[Finding]:
    return [
        *_describe_divergence(run),
        *(describe_instabilities if phases.instabilities else _describe_stable_run)(run, phases),
        *_describe_failures(run),
        *_describe_headroom(run),
        *_describe_stability(run, phases),
        *_describe_loss(run, phases),
        *describe_averaging(read_averagers(run), phases),
        *_describe_sane(run),
        *_describe_measurement_count(run),
    ] or [Finding("The log has no loss and no curvature yet.")]


def _describe_divergence(run: Run) -> Iterator[Finding]:
    if run.diverged_at is not None:
        event = next(event for event in reversed(run.events) if event.kind == "diverged")
        reason = event.details.get("reason", "")
        yield Finding(f"The run diverged at step {run.diverged_at:,}.", reason, "bad")


def _describe_stable_run(run: Run, phases: Phases) -> Iterator[Finding]:
    if not len(phases.steps):
        return
    if phases.too_sparse:
        yield Finding("The log is too sparse to rule out instabilities.", phases.note)
        return
    detail = f"Up to step {phases.steps[-1]:,}, no rise of the loss stood out from its noise."
    if (settled_ratios(run)[1] >= AT_THRESHOLD).any():
        detail += " Sharpness did reach the threshold, which is explained below."
        yield Finding("No instability was found.", detail)
    else:
        yield Finding("No instability was found.", detail, "good")


def _describe_failures(run: Run) -> Iterator[Finding]:
    if failed := [event for event in run.events if event.kind == "failed"]:
        first = f"The first, at step {failed[0].step:,}: {failed[0].details.get('error', '')}"
        yield Finding(f"{format_count(len(failed), 'measurement')} failed.", first, "bad")


def _describe_headroom(run: Run) -> Iterator[Finding]:
    steps, headroom = run.series("learning_rate_headroom")
    if not len(steps):
        # The reference loss is logged whenever the headroom is due.
        measures = run.facts.get("tracker", {}).get("measures", ())
        if (
            "learning_rate_headroom" in measures
            and {"reference_loss", "learning_rate"} <= run.keys()
        ):
            detail = "It needs each step's batch: call tracker.step(loss, batch=batch)."
            yield Finding("The learning-rate headroom was not measured.", detail)
        return
    summary = f"The learning-rate headroom was {format_number(headroom[-1])} at step {steps[-1]:,}."
    detail = "That is the factor by which the rate could rise before a step increased its own "
    detail += "batch's loss: a rough upper limit, not a safe margin or a forecast of spikes."
    if len(steps) > 1:
        detail += (
            f" The lowest of {len(steps):,} measurements was {format_number(headroom.min())}, at "
            f"step {steps[headroom.argmin()]:,}."
        )
    yield Finding(summary, detail, "warning" if headroom[-1] < 1 else "plain")


def _describe_stability(run: Run, phases: Phases) -> Iterator[Finding]:
    column = select_sharpness_column(run)
    name = get_column_title(column)
    steps, ratios = settled_ratios(run)
    if not len(ratios):
        if column in run and "stability_ratio" not in run:
            summary = f"{name} {_format_trend(run, column)}."
            yield Finding(summary, "The log has no threshold for it.")
        return
    caveats = _format_threshold_caveats(run, first_step=steps[0])
    if phases.regime != "full batch":
        gradients = _INEXACT_GRADIENTS[phases.regime]
        caveats.insert(0, f"The threshold assumes exact gradients, and this run's {gradients}.")
    (over,) = np.nonzero(ratios >= AT_THRESHOLD)
    if not len(over):
        highest = f"It reached at most {format_number(ratios.max())} times it, at step "
        detail = " ".join([f"{highest}{steps[ratios.argmax()]:,}.", *caveats])
        yield Finding(f"{name} stayed under the stability threshold where measured.", detail)
        return
    if phases.regime != "full batch":
        low, high = format_number(ratios.min()), format_number(ratios.max())
        extent = low if low == high else f"{low} to {high}"
        caveats.insert(1, "Such runs can train well far above it, so watch the loss instead.")
        summary = f"{name} was {extent} times the threshold, which alone is no sign of instability."
        yield Finding(summary, " ".join(caveats))
        return
    first_step, later = steps[over[0]], ratios[over[0] :]
    median = np.median(later)
    detail = (
        f"{name} met the threshold at step {first_step:,}, and from then on its median was "
        f"{format_number(median)} times the threshold."
    )
    detail = " ".join([detail, *caveats])
    is_at_edge = len(later) >= MIN_EDGE_MEASUREMENT_COUNT and median <= EDGE_RATIO_RANGE[1]
    if median < EDGE_RATIO_RANGE[0]:
        yield Finding(f"{name} reached the threshold, but mostly stayed under it.", detail)
    elif is_at_edge and run.diverged_at is None:
        detail += " There the steps oscillate along the sharpest direction while the loss falls."
        yield Finding("Training ran at the edge of stability.", detail, "warning")
    else:
        yield Finding(f"{name} reached the stability threshold.", detail, "warning")


def _format_threshold_caveats(run: Run, first_step: int) -> list[str]:
    caveats = []
    if run.facts.get("tracker", {}).get("reduced"):
        caveats.append("Only some parameters were measured, so the whole model may be sharper.")
    steps, ratios = run.series("stability_ratio")
    if (early := ratios[steps < first_step]).max(initial=0) >= AT_THRESHOLD:
        caveats.append(
            f"This leaves out the optimiser's first steps, where the plot shows up to "
            f"{format_number(early.max())} times it: the preconditioner had too few gradients."
        )
    return caveats


def _format_trend(run: Run, column: str) -> str:
    steps, values = run.series(column)
    if len(values) == 1:
        return f"was {format_number(values[0])} at step {steps[0]:,}"
    return (
        f"went from {format_number(values[0])} at step {steps[0]:,} to "
        f"{format_number(values[-1])} at step {steps[-1]:,}"
    )


def _describe_loss(run: Run, phases: Phases) -> Iterator[Finding]:
    held_out = ""
    if "held_out_loss" in run:
        steps, values = run.series("held_out_loss")
        best = values.argmin()
        held_out = f"Held-out loss was lowest at step {steps[best]:,}, "
        held_out += f"at {format_number(values[best])}"
        is_last = best == len(values) - 1
        held_out += "." if is_last else f", and ended at {format_number(values[-1])}."
    column = select_phase_column(run, phases)
    values = run.series(column)[1]
    window = min(len(values) // 20, MAX_MEDIAN_WINDOW)
    if not len(values) or run.diverged_at is not None:
        # The last finite loss of a diverged run says nothing.
        yield from [Finding(held_out)] * bool(held_out)
    elif column == "training_loss" and window > 1:
        # A single batch's loss is too noisy to stand for the end of the curve.
        last = format_number(np.median(values[-window:]))
        summary = f"The training batch loss went from {format_number(values[0])} to {last}."
        yield Finding(summary, f"The latter is the median of its last {window} values. {held_out}")
    else:
        title = get_column_title(column).lower()
        yield Finding(f"The {title} {_format_trend(run, column)}.", held_out)


def _describe_sane(run: Run) -> Iterator[Finding]:
    if "sane" in run:
        detail = "It counts the directions whose curvature matters."
        if not run.sane_definition.is_current:
            detail += " This log has the earlier definition, which is not comparable with today's."
        if "effective_parameters" in run:
            detail += f" N_eff {_format_trend(run, 'effective_parameters')}."
        yield Finding(f"{get_series_title(run, 'sane')} {_format_trend(run, 'sane')}.", detail)


def _describe_measurement_count(run: Run) -> Iterator[Finding]:
    count, budget = len(run.series("loss")[0]), run.facts.get("tracker", {}).get("budget")
    if budget and count < MIN_MEASUREMENT_COUNT and len(run["step"]):
        frequency = f"measured only {format_count(count, 'time')}" if count else "not measured"
        yield Finding(
            f"Curvature was {frequency}.",
            f"The budget of {budget:.0%} of training time did not cover more. For more, raise "
            "budget= or set every=.",
        )
