"""The log file. Each start or resumption of training appends one segment to it."""

import itertools
import json
import uuid
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FILE_NAME = "run.jsonl"
FORMAT = "talweg-run"
VERSION = 1
# Segment id in the checkpoint of a rank that does not write, and so does not know the real id.
LATEST_SEGMENT = "latest"
# A table's name, a step, and finite values by column.
Row = tuple[str, int, dict[str, float]]


@dataclass(frozen=True)
class ResumePoint:
    """A new segment continues after `step` of `segment`. The default starts a new run."""

    segment: str | None = None
    step: int = 0


class SegmentWriter:
    """Appends to the directory's log if it contains `resume_point`, or else starts a new log."""

    def __init__(self, directory: Path, resume_point: ResumePoint) -> None:
        self.id = uuid.uuid4().hex
        self.sources: set[str] = set()
        self._layouts: dict[tuple[str, ...], int] = {}
        self._layout_ids = itertools.count()
        path = directory / FILE_NAME
        parent = _find_segment(path, resume_point.segment)
        if parent is None and path.exists():
            _archive_log(path)
        directory.mkdir(parents=True, exist_ok=True)
        # Kept open, so that writes follow the file if a later run archives it.
        self._file = path.open("ab" if parent else "xb", buffering=0)
        # Not at exit, where a source's own finalizer may still write its last rows.
        weakref.finalize(self, self._file.close).atexit = False
        self._has_partial_line = parent is not None
        try:
            if parent is None:
                self.write({"format": FORMAT, "version": VERSION})
            self.write({"segment": self.id, "continues": parent, "after": resume_point.step})
        except OSError:
            if parent is None:
                # Otherwise the next attempt would archive this file as another run's log.
                self._file.close()
                path.unlink()
            raise

    def write_rows(self, rows: Iterable[Row]) -> None:
        """Write the values only, in one system call. Column names go into layout lines, once."""
        entries = []
        for table, step, values in rows:
            key = (table, *values)
            if key not in self._layouts:
                index = next(self._layout_ids)
                self.write({"layout": index, "table": table, "columns": list(values)})
                self._layouts[key] = index
            entries.append([self._layouts[key], step, *values.values()])
        if entries:
            self.write(*entries)

    def write(self, *entries: dict[str, Any] | list[Any]) -> None:
        # A kill or a full disk may have left a partial line, which must be terminated first.
        line = ("\n" * self._has_partial_line + "\n".join(map(_encode, entries)) + "\n").encode()
        self._has_partial_line = True
        if self._file.write(line) != len(line):
            raise OSError(f"incomplete write to {self._file.name}")
        self._has_partial_line = False


_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


def _find_segment(path: Path, segment_id: str | None) -> str | None:
    if segment_id is None or not path.exists():
        return None
    with path.open("rb") as lines:
        headers = (line for line in lines if line.startswith(b'{"segment":'))
        segment_ids = [
            json.loads(line)["segment"] for line in headers if line.rstrip().endswith(b"}")
        ]
    if segment_id == LATEST_SEGMENT and segment_ids:
        return segment_ids[-1]
    return segment_id if segment_id in segment_ids else None


def _archive_log(path: Path) -> None:
    candidates = (path.parent / f"earlier-{index}" for index in itertools.count(1))
    directory = next(directory for directory in candidates if not directory.exists())
    directory.mkdir()
    path.rename(directory / FILE_NAME)
    warnings.warn(
        f"{path.parent} held the log of another run, which is now in {directory}. "
        "To continue a run, call load_state_dict before the first step.",
        stacklevel=2,
    )
