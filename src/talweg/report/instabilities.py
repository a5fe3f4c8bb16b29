"""A run's instabilities: their findings, their table, and a panel for each."""

from collections.abc import Iterator, Sequence
from functools import partial

from talweg.dynamics import Instability, Phases
from talweg.dynamics.evidence import EVIDENCE_LABELS
from talweg.report.columns import CAUSE_TITLES, sort_by_height
from talweg.report.parts import (
    Cell,
    Figure,
    Finding,
    Link,
    Panel,
    Table,
    format_count,
    format_number,
)
from talweg.report.signals import plot_signals, select_signal_rows
from talweg.storage.runs import Run

# A panel costs about 0.2 s and 40 kB, and full-batch descent can have thousands of instabilities.
MAX_PANELS, MAX_TABLE_ROWS = 30, 200
MAX_EXPANDED_PANELS, MAX_LINKS_PER_CAUSE = 4, 5

_CAUSE_PHRASES = {
    "batch": "caused by a batch",
    "learning_rate": "caused by the learning rate",
    "optimizer_state": "caused by the optimiser's state",
    "unknown": "of unknown cause",
}


def describe_instabilities(run: Run, phases: Phases) -> Iterator[Finding]:
    """Yield a summary, then each cause with its instabilities and its remedy."""
    by_cause: dict[str, list[Instability]] = {}
    for item in sort_by_height(phases):
        by_cause.setdefault(item.cause, []).append(item)
    count = len(phases.instabilities)
    summary = f"The loss had {format_count(count, 'instability', 'instabilities')}"
    if len(by_cause) == 1:
        quantifier = {1: "", 2: "both "}.get(count, "all ")
        summary += f", {quantifier}{_CAUSE_PHRASES[next(iter(by_cause))]}."
    else:
        parts = (f"{len(items):,} {_CAUSE_PHRASES[cause]}" for cause, items in by_cause.items())
        summary += f": {', '.join(parts)}."
        yield Finding(summary, phases.note, "warning")
    panel_indices = {id(item): index for index, item in enumerate(_select_for_panels(phases))}
    for cause, items in by_cause.items():
        largest, listed = items[0], sorted(items[:MAX_LINKS_PER_CAUSE], key=lambda item: item.start)
        detail, remedy = largest.explanation, largest.remedy
        if len(items) > 1:
            detail = f"The largest was at step {largest.peak:,}. {detail}"
        if remedy and any(item.remedy != remedy for item in items):
            remedy += " Each panel has the advice for its own step."
        links = [
            Link(f"Step {item.peak:,}", _format_rise(run, item), panel_indices.get(id(item)))
            for item in listed
        ]
        if len(items) > len(listed):
            links.append(Link("", f"and {len(items) - len(listed):,} smaller", None))
        if len(by_cause) == 1:
            heading, detail = summary, f"{detail} {phases.note}"
        else:
            heading = f"{CAUSE_TITLES[cause]}."
        yield Finding(heading, detail, "warning", links, remedy)


def build_instability_table(phases: Phases) -> Table:
    count = len(phases.instabilities)
    listed = sorted(sort_by_height(phases)[:MAX_TABLE_ROWS], key=lambda item: item.start)
    rows: list[list[Cell]] = [
        [
            _format_steps(item),
            item.loss_before,
            "diverged" if item.diverged else item.loss_peak,
            CAUSE_TITLES[item.cause],
            item.cause_step,
            ", ".join(item.suspect_layers[:2]) or None,
        ]
        for item in listed
    ]
    header = ["Steps", "Loss before", "At the peak", "Cause", "Cause's step", "Suspect layers"]
    title = "All instabilities"
    if count > len(listed):
        title = f"The {len(listed)} largest of {count:,} instabilities"
    elif count > MAX_PANELS:
        title += f" (the {MAX_PANELS} largest have panels)"
    return Table(title, header, rows)


def build_panels(run: Run, phases: Phases) -> Iterator[Panel]:
    expanded = {id(item) for item in sort_by_height(phases)[:MAX_EXPANDED_PANELS]}
    for item in _select_for_panels(phases):
        rows = select_signal_rows(run, phases, item)
        draw = partial(plot_signals, rows, item)
        yield Panel(
            f"Instability at step {item.peak:,}: {CAUSE_TITLES[item.cause].lower()}",
            Finding(
                f"{'Step' if item.start == item.end else 'Steps'} {_format_steps(item)}: "
                f"{_format_rise(run, item)}.",
                " ".join([item.explanation, *_describe_layers(item)]),
                "bad" if item.diverged else "warning",
                action=item.remedy,
            ),
            Figure(f"Signals around step {item.peak:,}", "", draw, row_count=len(rows)),
            list(_build_evidence_tables(item)),
            is_expanded=id(item) in expanded,
        )


def _select_for_panels(phases: Phases) -> Sequence[Instability]:
    return sorted(sort_by_height(phases)[:MAX_PANELS], key=lambda item: item.start)


def _format_steps(item: Instability) -> str:
    return f"{item.start:,}" if item.start == item.end else f"{item.start:,} to {item.end:,}"


def _format_rise(run: Run, item: Instability) -> str:
    before = format_number(item.loss_before)
    if item.diverged:
        return f"the loss diverged from {before}"
    rise = f"the loss rose from {before} to {format_number(item.loss_peak)}"
    return rise + " and had not recovered when the log ended" * bool(item.end >= run["step"][-1])


def _describe_layers(item: Instability) -> Iterator[str]:
    if item.suspect_layers:
        yield f"Suspect layers: {', '.join(item.suspect_layers[:3])}."
    if shares := [f"{name} ({share:.0%})" for name, share in list(item.layers.items())[:3]]:
        yield f"The sharpest direction lay most in {', '.join(shares)}."
    if item.rotation is not None:
        yield f"The top eigenvector turned by up to {item.rotation:.0f}°."


def _build_evidence_tables(item: Instability) -> Iterator[Table]:
    if item.evidence:
        rows: list[list[Cell]] = [[EVIDENCE_LABELS[key], x] for key, x in item.evidence.items()]
        yield Table("Evidence", ["Measurement", "Value"], rows)
    if examples := item.worst_examples:
        column_count = 3 if any(example.rank for example in examples) else 2
        rows = [[*(item.index, item.loss, item.rank)[:column_count]] for item in examples]
        title = f"Worst examples of step {item.cause_step:,}"
        yield Table(title, ["Index in the batch", "Loss", "Rank"][:column_count], rows)
