"""The latest steps of a run, in memory, from which its current phase and spikes are read."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from talweg.storage.runs import Event, Run

HISTORY_LENGTH = 500


class RecentHistory:
    def __init__(self) -> None:
        self._rows: dict[int, dict[str, float]] = {}
        self.events: deque[Event] = deque(maxlen=HISTORY_LENGTH)

    def add_values(self, step: int, values: Mapping[str, float]) -> None:
        self._rows.setdefault(step, {"step": step}).update(values)
        if len(self._rows) > HISTORY_LENGTH:
            del self._rows[next(iter(self._rows))]

    def get_values(self, step: int) -> Mapping[str, float]:
        return self._rows.get(step, {})

    def build_run(self, metadata: dict[str, Any]) -> Run:
        """Return these steps as `load_run` would, without layer shares and spectra."""
        rows = [self._rows[step] for step in sorted(self._rows)]
        names = {"step"}.union(*rows)
        table = {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}
        empty_table = {"step": np.empty(0)}
        tables = {"steps": table, "layer_shares": empty_table, "spectra": empty_table}
        return Run(Path(), tables, list(self.events), {"tracker": metadata})
