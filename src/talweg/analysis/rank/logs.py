"""Ranking the steps of one run log, or several runs, from what a Tracker measured."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from talweg.analysis.rank.result import (
    CURVATURE_MEASURES,
    MEASURES,
    Candidate,
    Ranking,
    create_ranking,
    to_finite_or_none,
)
from talweg.errors import InputError
from talweg.storage.runs import Run, load_run

RunSource = str | os.PathLike[str] | Run


def rank_logs(sources: RunSource | Iterable[RunSource], by: str | None, at: str) -> Ranking:
    if at not in ("last", "best"):
        raise InputError(f"at must be 'last' or 'best', got {at!r}.")
    source_list = [sources] if isinstance(sources, str | os.PathLike | Run) else sources
    runs = [load_run(source) for source in source_list]
    metadata = [run.facts.get("tracker", {}) for run in runs]
    settings = {(m.get("spectrum_steps"), m.get("mode"), m.get("last_layers")) for m in metadata}
    rows = [_find_measured_rows(run) for run in runs]
    if len(settings) != 1:
        raise InputError(
            "Give one or more runs that were tracked with the same spectrum_steps, mode and "
            "last_layers: the measures cannot be compared across those."
        )
    if len(runs) == 1:
        candidates = [_read_candidate(runs[0], row, "") for row in rows[0]]
    else:
        are_names_unique = len({run.name for run in runs}) == len(runs)
        candidates = [
            _summarize_run(run, measured, at, run.name if are_names_unique else str(run.path))
            for run, measured in zip(runs, rows, strict=True)
        ]
    _check_example_counts(runs, rows)
    notes = []
    definitions = {run.sane_definition for run in runs if "sane" in run}
    if len(definitions) > 1:
        formulas = "; ".join(sorted(map(str, definitions)))
        conflict = f"The runs differ in the definition of SANE: {formulas}."
        if by == "sane":
            raise InputError(f"{conflict} Rank by another measure, or rank their checkpoints.")
        candidates = [dataclasses.replace(candidate, sane=None) for candidate in candidates]
        notes.append(f"SANE is omitted. {conflict}")
    else:
        notes += [f"SANE in these logs is {d}." for d in definitions if not d.is_current]
    steps, mode, _ = settings.pop()
    return create_ranking(candidates, by, steps, mode, notes)


def _check_example_counts(runs: list[Run], rows: list[list[int]]) -> None:
    counts = {
        run["curvature_examples"][indices[-1]]
        for run, indices in zip(runs, rows, strict=True)
        if indices and "curvature_examples" in run
    }
    if len(known := sorted(int(count) for count in counts if math.isfinite(count))) > 1:
        raise InputError(
            f"The runs measured curvature on different numbers of examples, {known}, and fewer "
            "examples inflate it. Rank their checkpoints on one objective instead."
        )


def _find_measured_rows(run: Run) -> list[int]:
    """Return the comparable rows with every curvature measure, and held-out loss if any has it."""
    present = [~np.isnan(run[name]) for name in CURVATURE_MEASURES if name in run]
    if not present and run.diverged_at is None:
        raise InputError(f"{run.path} has no sharpness, N_eff or SANE. A Tracker measures them.")
    complete = np.all(present, axis=0)
    if "held_out_loss" in run and (both := complete & ~np.isnan(run["held_out_loss"])).any():
        complete = both
    if not present or not complete.any():
        return []
    if "curvature_examples" in run and math.isfinite(
        (counts := run["curvature_examples"])[complete][-1]
    ):
        # A tracker's budget can change the example count, and with it the curvature.
        complete &= counts == counts[complete][-1]
    return np.flatnonzero(complete).tolist()


def _summarize_run(run: Run, rows: list[int], at: str, name: str) -> Candidate:
    if not rows or (at == "last" and run.diverged_at is not None):
        return Candidate(name, diverged=run.diverged_at is not None)
    if at == "last":
        return _read_candidate(run, rows[-1], f"{name}, ")
    if "held_out_loss" not in run or np.isnan(run["held_out_loss"][rows[0]]):
        raise InputError(
            f"{run.path} has no held-out loss at a measured step. Call tracker.measure() and "
            "tracker.log(held_out_loss=...) together."
        )
    return _read_candidate(run, rows[run["held_out_loss"][rows].argmin()], f"{name}, ")


def _read_candidate(run: Run, row: int, prefix: str) -> Candidate:
    values: dict[str, Any] = {
        name: to_finite_or_none(run[name][row]) for name in MEASURES if name in run
    }
    return Candidate(f"{prefix}step {run['step'][row]}", **values)
