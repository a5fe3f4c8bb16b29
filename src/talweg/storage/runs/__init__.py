"""The run log: one append-only file of JSON lines in a run directory. See docs/formats.md."""

from talweg.storage.runs.reader import Event, Run, load_run
from talweg.storage.runs.sane_definition import SaneDefinition
from talweg.storage.runs.writer import RunLog

__all__ = ["Event", "Run", "RunLog", "SaneDefinition", "load_run"]
