"""Detection of a diverged run."""

import math
from collections.abc import Mapping
from typing import Any

# A loss this many times its initial value counts as diverged, even if it stays finite.
DIVERGENCE_FACTOR = 1e4


class DivergenceDetector:
    """Monitors the objective's loss and the training loss, keyed by column name."""

    def __init__(self) -> None:
        self._initial_losses: dict[str, float] = {}
        self._is_diverged: dict[str, bool] = {}

    @property
    def has_diverged(self) -> bool:
        return any(self._is_diverged.values())

    def update(self, name: str, loss: float) -> str | None:
        """Return "diverged" or "recovered" if `loss` changes the run's status."""
        had_diverged = self.has_diverged
        self._is_diverged[name] = not math.isfinite(loss) or (
            loss > DIVERGENCE_FACTOR * max(abs(self._initial_losses.setdefault(name, loss)), 1)
        )
        if self.has_diverged == had_diverged:
            return None
        return "recovered" if had_diverged else "diverged"

    def state_dict(self) -> dict[str, Any]:
        return {"first": dict(self._initial_losses), "beyond": dict(self._is_diverged)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._initial_losses, self._is_diverged = dict(state["first"]), dict(state["beyond"])
