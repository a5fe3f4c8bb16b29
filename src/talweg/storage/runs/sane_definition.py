"""The definition of SANE under which a log's values were computed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class SaneDefinition:
    """SANE values are comparable only if their definitions are equal."""

    eigenvalues: Literal["magnitudes", "positive"]
    epsilon: float
    reference: int

    @classmethod
    def from_metadata(cls, tracker_metadata: Mapping[str, Any]) -> "SaneDefinition":
        # The first release recorded no definition, and had only this one.
        stored = tracker_metadata.get("sane")
        if stored is None:
            return cls("positive", 0.01, 2)
        return cls(stored["eigenvalues"], stored["epsilon"], stored["reference"])

    def to_metadata(self) -> dict[str, Any]:
        stored = {
            "eigenvalues": self.eigenvalues,
            "epsilon": self.epsilon,
            "reference": self.reference,
        }
        return {"sane": stored}

    @property
    def is_current(self) -> bool:
        return self.eigenvalues == "magnitudes"

    def __str__(self) -> str:
        index = str(self.reference).translate(str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉"))
        if self.is_current:
            return f"Σ |λ| / (|λ| + {self.epsilon:g}·|λ|{index})"
        return f"Σ λ / (λ + {self.epsilon:g}·λ{index}) over positive λ (the earlier definition)"
