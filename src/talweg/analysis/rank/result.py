"""The result of `rank`: candidates in order, and each measure's agreement with held-out loss."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import scipy

from talweg.errors import InputError

CURVATURE_MEASURES = ("sharpness", "effective_parameters", "sane")
MEASURES = ("loss", *CURVATURE_MEASURES, "held_out_loss")
MIN_CORRELATION_COUNT = 3
_CURVATURE_ORDER_NOTE = (
    "This order describes curvature, and is not a recommendation: in `talweg study regret`, the "
    "lowest SANE or N_eff was a worse choice than chance. Choose by held-out loss."
)
_DEFAULT_ORDER = ("held_out_loss", "sane", "effective_parameters", "sharpness", "loss")


@dataclass(frozen=True)
class Candidate:
    """A measure is None where it was not computed, or the model had diverged."""

    name: str
    loss: float | None = None
    sharpness: float | None = None
    effective_parameters: float | None = None
    sane: float | None = None
    held_out_loss: float | None = None
    diverged: bool = False


@dataclass(frozen=True)
class Agreement:
    """Spearman's correlation with held-out loss. At +1, lower by the measure is always better."""

    correlation: float
    p_value: float
    count: int


@dataclass(frozen=True)
class Ranking:
    candidates: list[Candidate]
    """Lowest first, by the measure `by`."""
    by: str
    agreement: dict[str, Agreement]
    spectrum_steps: int | None
    mode: str | None
    notes: list[str] = dataclasses.field(default_factory=list)
    """What to know before reading the order."""

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Return a header and rows of text, with the agreement in the last row."""
        measures = _find_available_measures(self.candidates)
        rows = [
            [c.name + " (diverged)" * c.diverged, *(_format_cell(getattr(c, m)) for m in measures)]
            for c in self.candidates
        ]
        if self.agreement:
            cells = {
                m: f"{a.correlation:+.2f} (p={a.p_value:.2g})" for m, a in self.agreement.items()
            }
            rows.append(["agreement with held-out loss", *(cells.get(m, "") for m in measures)])
        titles = {"effective_parameters": "N_eff", "sane": "SANE", "held_out_loss": "held-out loss"}
        return ["", *(titles.get(m, m) for m in measures)], rows

    def __str__(self) -> str:
        header, rows = self.table()
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows])


def _find_available_measures(candidates: list[Candidate]) -> list[str]:
    return [m for m in MEASURES if any(getattr(c, m) is not None for c in candidates)]


def _format_cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def to_finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def create_ranking(
    candidates: list[Candidate],
    by: str | None,
    steps: int | None,
    mode: str | None,
    notes: list[str],
) -> Ranking:
    available = _find_available_measures(candidates)
    if by is not None and available and by not in available:
        raise InputError(f"There is no {by} to rank by, only {', '.join(available)}.")
    key = by or next((m for m in _DEFAULT_ORDER if m in available), "sane")
    ordered = sorted(candidates, key=lambda c: math.inf if (v := getattr(c, key)) is None else v)
    if key in CURVATURE_MEASURES:
        notes = [*notes, _CURVATURE_ORDER_NOTE]
    return Ranking(ordered, key, dict(_compute_agreements(candidates)), steps, mode, notes)


def _compute_agreements(candidates: list[Candidate]) -> Iterator[tuple[str, Agreement]]:
    losses = [c.held_out_loss for c in candidates]
    for measure in ("loss", *CURVATURE_MEASURES):
        if agreement := compute_rank_correlation([getattr(c, measure) for c in candidates], losses):
            yield measure, agreement


def compute_rank_correlation(left: Any, right: Any) -> Agreement | None:
    """Return Spearman's over the finite pairs. None if they are too few or a side is constant."""
    pairs = np.array([left, right], dtype=float).T
    pairs = pairs[np.isfinite(pairs).all(1)]
    if len(pairs) < MIN_CORRELATION_COUNT or not np.ptp(pairs, axis=0).all():
        return None
    stats = scipy.stats
    correlation, p_value = stats.spearmanr(pairs)
    if len(pairs) <= 8:
        # The t approximation gives p = 0 for three models that are in order by chance.
        left, right = stats.zscore(stats.rankdata(pairs, axis=0)).T
        permuted = np.array(list(permutations(left))) @ right / len(pairs)
        p_value = np.mean(np.abs(permuted) >= abs(correlation) - 1e-9)
    return Agreement(float(correlation), float(p_value), len(pairs))
