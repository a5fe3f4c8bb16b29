"""Trained weights and reference values, computed once and optionally stored on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


class ModelCache:
    """The values for one model on one device. They are stored together so that they match."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._values: dict[str, Any] = torch.load(path) if path and path.exists() else {}

    def get_or_compute(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._values:
            self._values[key] = compute()
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(self._values, self._path)
        return self._values[key]
