"""Loading a run log as columns."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from talweg.errors import InputError
from talweg.storage.runs.file import FILE_NAME, FORMAT, VERSION
from talweg.storage.runs.sane_definition import SaneDefinition
from talweg.storage.runs.writer import run_flush_hooks

Columns = dict[str, NDArray[Any]]
# Column names, and rows of a step followed by one number for each name.
_Block = tuple[list[str], NDArray[np.float64]]


@dataclass(frozen=True)
class Event:
    step: int
    kind: str
    details: dict[str, Any]


class Run(Columns):
    """A dict of equal-length columns with one row per step, which `pandas.DataFrame(run)` takes.

    Missing values are NaN. `layer_shares` and `spectra` are tables of the same
    kind, and `facts` holds the metadata of the tracker and of each averager.
    """

    def __init__(
        self,
        path: Path,
        tables: dict[str, Columns],
        events: list[Event],
        facts: dict[str, dict[str, Any]],
    ) -> None:
        super().__init__(tables["steps"])
        self.path = path
        self.layer_shares = tables["layer_shares"]
        self.spectra = tables["spectra"]
        self.events = events
        self.facts = facts

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def diverged_at(self) -> int | None:
        """The step from which the run had diverged, unless it recovered later."""
        transitions = [event for event in self.events if event.kind in ("diverged", "recovered")]
        return transitions[-1].step if transitions and transitions[-1].kind == "diverged" else None

    @property
    def sane_definition(self) -> SaneDefinition:
        """The definition of the column `sane`. Compare it only between runs where this is equal.

        In a log that was resumed under a later definition, the earlier values are in `sane_v1`.
        """
        return SaneDefinition.from_metadata(self.facts.get("tracker", {}))

    def series(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the steps at which column `name` has a value, and those values."""
        values = self.get(name, np.full(len(self["step"]), np.nan))
        is_present = ~np.isnan(values)
        return self["step"][is_present], values[is_present]

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {len(self['step'])} rows of {', '.join(self)})"


@dataclass
class _ParsedSegment:
    parent_id: str | None
    resume_step: int
    layouts: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    rows: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    events: list[Event] = field(default_factory=list)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)


def load_run(run: str | os.PathLike[str] | Run) -> Run:
    """Read a run directory or its log file. The run may be in progress or have been killed."""
    if isinstance(run, Run):
        return run
    path = Path(run).expanduser().resolve()
    file = path if path.is_file() else path / FILE_NAME
    run_flush_hooks(file.parent)
    if not file.is_file():
        raise InputError(
            f"{run} has no {FILE_NAME}. Pass the directory that a Tracker or an Averager "
            "was given as run=, once it has taken a step."
        )
    try:
        with file.open(encoding="utf-8-sig") as lines:
            _check_format(file, lines.readline(1000))
            return _build_run(file.parent, _read_segments(lines))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged, or is not a run log: {error!r}") from error


def _check_format(file: Path, first_line: str) -> None:
    header = json.loads(first_line)
    if header["format"] != FORMAT or header["version"] != VERSION:
        raise InputError(
            f"{file} has the format {header['format']!r}, version {header['version']}, but this "
            f"talweg reads {FORMAT!r}, version {VERSION}. A newer talweg may read it."
        )


def _read_segments(lines: Iterable[str]) -> dict[str, _ParsedSegment]:
    """Group the lines by segment, skipping truncated lines."""
    segments = {}
    segment = _ParsedSegment(None, 0)
    for line in lines:
        line = line.rstrip()
        if line[:1] == "[":
            if line[-1] == "]":
                layout, _, values = line[1:-1].partition(",")
                segment.rows[layout].append(values)
            continue
        try:
            entry = json.loads(line)
        except json.JSONDecodeError:
            continue
        if "segment" in entry:
            segment = segments[entry["segment"]] = _ParsedSegment(
                entry["continues"], entry["after"]
            )
        elif "layout" in entry:
            segment.layouts[str(entry["layout"])] = entry["table"], entry["columns"]
        elif "event" in entry:
            segment.events.append(Event(entry["step"], entry["event"], entry["details"]))
        else:
            segment.facts[entry["source"]] = entry["facts"]
    return segments


def _iterate_ancestors(
    segments: dict[str, _ParsedSegment],
) -> Iterator[tuple[_ParsedSegment, float]]:
    """Yield the newest segment and its ancestors, each with its last step that is still valid."""
    name, last_step = next(reversed(segments), None), math.inf
    while name in segments:
        segment = segments.pop(name)
        yield segment, last_step
        name, last_step = segment.parent_id, min(last_step, segment.resume_step)


def _build_run(path: Path, segments: dict[str, _ParsedSegment]) -> Run:
    blocks: dict[str, list[_Block]] = {"steps": [], "layer_shares": [], "spectra": []}
    events: list[Event] = []
    facts: dict[str, dict[str, Any]] = {}
    lineage = list(_iterate_ancestors(segments))[::-1]
    for segment, _ in lineage:
        for source, metadata in segment.facts.items():
            facts.setdefault(source, {}).update(metadata)
    sane_definition = SaneDefinition.from_metadata(facts.get("tracker", {}))
    for segment, last_step in lineage:
        segment_definition = SaneDefinition.from_metadata(segment.facts.get("tracker", {}))
        for layout, lines in segment.rows.items():
            table, names = segment.layouts[layout]
            if table == "steps" and segment_definition != sane_definition:
                names = ["sane_v1" if name == "sane" else name for name in names]
            rows = np.loadtxt(lines, delimiter=",", ndmin=2, comments=None)
            if (is_kept := rows[:, 0] <= last_step).any():
                blocks[table].append((names, rows[is_kept]))
        events += [event for event in segment.events if event.step <= last_step]
    events.sort(key=lambda event: event.step)
    return Run(
        path, {table: _merge_blocks(parts) for table, parts in blocks.items()}, events, facts
    )


def _merge_blocks(blocks: list[_Block]) -> Columns:
    steps = np.unique(np.concatenate([np.empty(0), *(rows[:, 0] for _, rows in blocks)]))
    columns: Columns = {"step": steps.astype(np.int64)}
    for names, rows in blocks:
        indices = np.searchsorted(steps, rows[:, 0])
        for name, values in zip(names, rows.T[1:], strict=True):
            if name not in columns:
                columns[name] = np.full(len(steps), np.nan)
            columns[name][indices] = values
    return columns
