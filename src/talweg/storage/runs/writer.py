"""Writing a run log. All sources that are given one directory share one file."""

import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, SupportsFloat

from talweg.errors import InputError
from talweg.storage.runs.file import FILE_NAME, LATEST_SEGMENT, ResumePoint, Row, SegmentWriter

# The newest log of each (directory, source).
_active_logs: weakref.WeakValueDictionary[tuple[Path, str], "RunLog"] = (
    weakref.WeakValueDictionary()
)


class RunLog:
    """Writes what one `source`, such as "tracker" or "averager/fast", records about `model`.

    Whether a run is new or resumed is known only at its first step, so entries before that step
    are deferred and an earlier run's log is left in place. Exactly one rank has `writes=True`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        source: str,
        model: object = None,
        writes: bool = True,
    ) -> None:
        self.directory = Path(directory).expanduser().resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._source = source
        self._model, self._writes = model, writes
        self._resume_point = ResumePoint()
        self._segment: SegmentWriter | None = None
        self._provisional_segment: SegmentWriter | None = None
        self._metadata: dict[str, Any] = {}
        self._has_unwritten_metadata = True
        self._deferred_rows: list[Row] = []
        self._deferred_events: list[dict[str, Any]] = []
        self._has_warned = False
        self._flush_hook: tuple[int, weakref.WeakMethod[Callable[[], None]]] | None = None
        _active_logs[self.directory, source] = self

    def record_values(
        self, step: int, values: Mapping[str, SupportsFloat], table: str = "steps"
    ) -> None:
        """Add `values` to the row of `step`, omitting those that are not finite."""
        if table == "steps" and "step" in values:
            raise InputError('The column name "step" is reserved. Choose another name.')
        row = {name: x for name, value in values.items() if math.isfinite(x := float(value))}
        if not row or not self._writes:
            return
        with self._warn_on_write_error():
            if self._is_before_first_step(step):
                self._deferred_rows.append((table, step, row))
                self._write_provisional_row(table, step, row)
            else:
                self._open_segment().write_rows([(table, step, row)])

    def record_rows(self, rows: Iterable[Row]) -> None:
        """Write the rows of steps that training has taken, at less cost than one by one."""
        if self._writes:
            with self._warn_on_write_error():
                self._open_segment().write_rows(rows)

    def record_event(self, step: int, kind: str, **details: Any) -> None:
        entry = {"event": kind, "step": step, "details": details}
        if self._is_before_first_step(step):
            self._deferred_events.append(entry)
        elif self._writes:
            with self._warn_on_write_error():
                self._open_segment().write(entry)

    def update_metadata(self, **metadata: Any) -> None:
        """Set metadata of the whole run. A later value replaces an earlier one of the same key."""
        self._metadata.update(metadata)
        self._has_unwritten_metadata = True
        if self._segment is not None:
            with self._warn_on_write_error():
                self._open_segment()

    def begin_training(self) -> None:
        """Signal that training has taken a step. Only the first call does any work."""
        if self._segment is None and self._writes:
            with self._warn_on_write_error():
                self._open_segment()

    def get_position(self) -> str | None:
        """Return the segment id that a checkpoint must store for `resume`."""
        if not self._writes:
            return LATEST_SEGMENT
        return self._segment.id if self._segment else self._resume_point.segment

    def resume(self, position: str | None, step: int) -> None:
        """Continue after `step`. Entries beyond it stay in the file, but are no longer loaded."""
        sharing = [log for log in self._get_other_logs() if log._segment is self._segment]
        for log in [self, *sharing]:
            log._resume_point = ResumePoint(position or log._resume_point.segment, step)
            log._segment = log._provisional_segment = None
        self._deferred_rows.clear()
        self._deferred_events.clear()

    def register_flush_hook(self, method: Callable[[], None]) -> None:
        """Have `load_run` in this thread call the bound `method` first. It is held weakly."""
        self._flush_hook = threading.get_ident(), weakref.WeakMethod(method)

    def _is_before_first_step(self, step: int) -> bool:
        return self._segment is None and step <= self._resume_point.step

    @contextmanager
    def _warn_on_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A full disk must not end the training run.
            if not self._has_warned:
                message = f"The run log in {self.directory} is losing lines: {error}"
                warnings.warn(message, stacklevel=4)
            self._has_warned = True

    def _open_segment(self) -> SegmentWriter:
        """Return the current segment, with all metadata and deferred entries written to it."""
        if self._segment is not None:
            self._write_pending(self._segment)
            return self._segment
        others = self._get_other_logs()
        running = (log._segment for log in others if log._model is self._model)
        segment = next((s for s in running if s and self._source not in s.sources), None)
        segment = segment or SegmentWriter(self.directory, self._find_resume_point())
        starting = self._get_unstarted_logs()
        for log in starting:
            log._segment, log._provisional_segment = segment, None
            log._has_unwritten_metadata = True
            segment.sources.add(log._source)
        for log in starting:
            log._write_pending(segment)
        return segment

    def _write_pending(self, segment: SegmentWriter) -> None:
        if self._has_unwritten_metadata:
            self._write_metadata(segment)
            self._has_unwritten_metadata = False
        while self._deferred_rows:
            segment.write_rows([self._deferred_rows.pop(0)])
        while self._deferred_events:
            segment.write(self._deferred_events.pop(0))

    def _write_provisional_row(self, table: str, step: int, row: dict[str, float]) -> None:
        """Store a deferred row at once, since no step may follow.

        Another source may still resume, and so abandon this segment. The first step therefore
        writes the deferred rows again, which is idempotent.
        """
        if self._provisional_segment is not None:
            self._provisional_segment.write_rows([(table, step, row)])
            return
        resume_point = self._find_resume_point()
        is_in_use = any(log._segment for log in self._get_other_logs())
        if is_in_use or (resume_point.segment is None and (self.directory / FILE_NAME).exists()):
            return
        segment = SegmentWriter(self.directory, resume_point)
        for log in self._get_unstarted_logs():
            log._provisional_segment = segment
            log._resume_point = ResumePoint(segment.id, resume_point.step)
            log._write_metadata(segment)
            segment.write_rows(log._deferred_rows)

    def _write_metadata(self, segment: SegmentWriter) -> None:
        segment.write({"source": self._source, "facts": self._metadata})

    def _find_resume_point(self) -> ResumePoint:
        points = (log._resume_point for log in self._get_unstarted_logs())
        return max(points, key=lambda point: (point.step, point.segment is not None))

    def _get_unstarted_logs(self) -> list["RunLog"]:
        return [self, *(log for log in self._get_other_logs() if log._segment is None)]

    def _get_other_logs(self) -> list["RunLog"]:
        return [log for log in _get_logs(self.directory) if log._source != self._source]


def run_flush_hooks(directory: Path) -> None:
    """Make this thread's sources write the rows that they have buffered for `directory`."""
    for thread_id, reference in filter(None, (log._flush_hook for log in _get_logs(directory))):
        if thread_id == threading.get_ident() and (method := reference()) is not None:
            method()


def _get_logs(directory: Path) -> list[RunLog]:
    return [log for log in list(_active_logs.values()) if log.directory == directory]
