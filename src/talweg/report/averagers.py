"""The Averagers of a run: their findings, and the table that compares them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from talweg.dynamics import Phases
from talweg.plots.series import Array
from talweg.plots.style import create_palette
from talweg.report.parts import Cell, Finding, Table, format_count, format_number
from talweg.storage.runs import Run


@dataclass(frozen=True)
class AveragerLog:
    """What one Averager logged. The arrays have an entry for each comparison."""

    run: Run
    name: str | None
    steps: NDArray[np.int64]
    live_losses: Array
    average_losses: Array

    @property
    def rule(self) -> str | None:
        return self.run.facts.get(_qualify("averager", self.name), {}).get("rule")

    @property
    def label(self) -> str:
        return "the average" if self.name is None else f"“{self.name}”"

    def get_event_steps(self, *kinds: str) -> NDArray[np.int64]:
        events = (event for event in self.run.events if event.details.get("name") == self.name)
        return np.unique([event.step for event in events if event.kind in kinds]).astype(np.int64)


def read_averagers(run: Run) -> list[AveragerLog]:
    """Return the Averagers that logged a comparison or an event."""
    averagers = []
    absent = np.full(len(run["step"]), np.nan)
    live = run.get("live_loss", absent)
    names = (key.removeprefix("averager/") for key in run.facts if key.startswith("averager/"))
    for name in (None, *names):
        average = run.get(_qualify("average_loss", name), absent)
        # Until its second sample, an average is the live model.
        has_both = ~np.isnan(live + average) & (live != average)
        log = AveragerLog(run, name, run["step"][has_both], live[has_both], average[has_both])
        if has_both.any() or len(log.get_event_steps("start", "sample", "restart")):
            averagers.append(log)
    return averagers


def describe_averaging(averagers: Sequence[AveragerLog], phases: Phases) -> Iterator[Finding]:
    if not averagers:
        return
    compared = [averager for averager in averagers if len(averager.steps)]
    if not compared:
        advice = "Call averager.compare(held_out), or give the callback held_out=, to measure it."
        history = _format_history(averagers[0]) if len(averagers) == 1 else ""
        yield Finding("The gain from averaging was not measured.", f"{history} {advice}".strip())
        return
    step = _select_comparison_step(compared, phases)
    candidates = [averager for averager in compared if step in averager.steps]
    best = min(candidates, key=lambda averager: _get_losses(averager, step)[1])
    live, average = _get_losses(best, step)
    sentences = [
        f"At step {step:,} {best.label} had {format_number(average)} and the live model "
        f"{format_number(live)}, on the comparison data."
    ]
    if len(candidates) > 1:
        sentences.append(f"It was the best of {len(candidates)} averages there.")
    if len(best.steps) > 1:
        ahead_count = (best.average_losses < best.live_losses).sum()
        sentences.append(f"It was ahead in {ahead_count:,} of {len(best.steps):,} comparisons.")
    if step < best.steps[-1] and _is_during_instability(best.steps[-1], phases):
        sentences.append(f"The one at step {best.steps[-1]:,} fell within an instability.")
    sentences.append(_format_history(best))
    if average >= live:
        yield Finding("Averaging did not lower the loss.", " ".join(sentences), "warning")
    elif _is_during_instability(step, phases):
        summary = "The average was compared only during an instability."
        sentences.append("The live model's loss was inflated, so this overstates the gain.")
        yield Finding(summary, " ".join(sentences), "warning")
    elif (lowest := best.live_losses.min()) <= average:
        summary = "The average beat the live model, but not its best."
        lowest_step = best.steps[best.live_losses.argmin()]
        sentences.append(f"The live model had {format_number(lowest)} at step {lowest_step:,}.")
        yield Finding(summary, " ".join(sentences), "warning")
    else:
        summary = f"Averaging lowered the loss by {format_number(live - average)}."
        yield Finding(summary, " ".join(sentences), "good")


def build_averager_table(averagers: Sequence[AveragerLog], phases: Phases) -> Table:
    compared = [averager for averager in averagers if len(averager.steps)]
    common_step = _select_comparison_step(compared, phases) if compared else 0
    rows = []
    for averager in averagers:
        cells: list[Cell] = [None] * 5
        if len(averager.steps):
            step = common_step if common_step in averager.steps else averager.steps[-1]
            live, average = _get_losses(averager, int(step))
            ahead_count = (averager.average_losses < averager.live_losses).sum()
            ahead = f"{ahead_count:,} of {len(averager.steps):,}"
            cells = [int(step), live, average, live - average, ahead]
        rows.append([averager.name or "(unnamed)", *cells, averager.rule])
    header = ["Average", "Step", "Live loss", "Average's loss", "Gain", "Ahead in", "Rule"]
    return Table("Averages compared", header, rows, create_palette(len(rows)))


def _qualify(key: str, name: str | None) -> str:
    return key if name is None else f"{key}/{name}"


def _get_losses(averager: AveragerLog, step: int) -> tuple[float, float]:
    index = np.searchsorted(averager.steps, step)
    return float(averager.live_losses[index]), float(averager.average_losses[index])


def _select_comparison_step(averagers: Sequence[AveragerLog], phases: Phases) -> int:
    """Prefer a step that most averages share, then one outside instabilities, then the latest."""
    all_steps = np.concatenate([averager.steps for averager in averagers])
    steps, counts = np.unique(all_steps, return_counts=True)
    shared = steps[counts == counts.max()][::-1].tolist()
    return int(next((s for s in shared if not _is_during_instability(s, phases)), shared[0]))


def _is_during_instability(step: int, phases: Phases) -> bool:
    return any(item.start <= step <= item.end for item in phases.instabilities)


def _format_history(averager: AveragerLog) -> str:
    starts, restarts = averager.get_event_steps("start"), averager.get_event_steps("restart")
    history = f"Averaging began at step {starts[0]:,}." if len(starts) else ""
    if len(restarts):
        history += f" Training restarted from the average {format_count(len(restarts), 'time')}."
    return history.strip()
