"""A loss or a metric for each example, so that two models can be compared with paired errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from talweg.linalg.estimate import Estimate, estimate_mean

Array = NDArray[np.float64]
# A batch's terms, of shape (examples, terms), and the weight of each example.
BatchTerms = tuple[Array, Array]

MAX_TERMS_PER_EXAMPLE = 256


@dataclass(frozen=True)
class Scores:
    """The mean is Σ totals / Σ counts. An example's total may be over many tokens or pixels."""

    totals: Array
    counts: Array
    batch_indices: NDArray[np.int64]
    terms: NDArray[np.float32]
    """Per-token values, subsampled to `MAX_TERMS_PER_EXAMPLE`."""
    summed: bool = False
    """Whether the objective's value is Σ totals instead of the mean."""
    predictions: NDArray[np.float32] | None = None
    """A classifier's probabilities, of shape (examples, classes), unless there are too many."""
    sketch: NDArray[np.float32] | None = None
    """Where there are too many, a random projection of their square roots."""

    @staticmethod
    def from_batches(batches: Sequence[BatchTerms], summed: bool = False) -> "Scores":
        return Scores(
            np.concatenate([terms.sum(1) for terms, _ in batches]),
            np.concatenate([counts for _, counts in batches]),
            np.repeat(np.arange(len(batches)), [len(counts) for _, counts in batches]),
            np.concatenate([_subsample(terms).ravel() for terms, _ in batches], dtype=np.float32),
            summed,
        )

    @staticmethod
    def concatenate(parts: Sequence["Scores"]) -> "Scores":
        """Return the scores of all the examples of `parts`, which cover different batches."""

        def concatenate_field(name: str) -> Any:
            arrays = [getattr(part, name) for part in parts]
            return None if any(array is None for array in arrays) else np.concatenate(arrays)

        offsets = np.cumsum([0, *(part.batch_indices[-1] + 1 for part in parts[:-1])])
        return Scores(
            concatenate_field("totals"),
            concatenate_field("counts"),
            np.concatenate([p.batch_indices + o for p, o in zip(parts, offsets, strict=True)]),
            concatenate_field("terms"),
            parts[0].summed,
            concatenate_field("predictions"),
            concatenate_field("sketch"),
        )

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.counts.sum())

    def select(self, mask: NDArray[np.bool_]) -> "Scores":
        totals = self.totals[mask]
        return Scores(
            totals,
            self.counts[mask],
            self.batch_indices[mask],
            totals.astype(np.float32),
            self.summed,
            None if self.predictions is None else self.predictions[mask],
        )

    def estimate_difference(self, other: "Scores") -> Estimate:
        """Return `self.mean - other.mean`, with the standard error of paired examples."""
        difference = self.mean - other.mean
        residuals = (self.totals - other.totals - difference * self.counts) / self.counts.mean()
        error = estimate_mean(residuals).error
        # In data sorted by class or source, the residuals within a batch are correlated.
        steps = np.diff(np.bincount(self.batch_indices, residuals)) / len(residuals)
        batch_error = math.sqrt((len(steps) + 1) * np.mean(steps**2) / 2) if len(steps) > 3 else 0.0
        return Estimate(difference, batch_error if batch_error > 1.5 * error else error)


def _subsample(terms: Array) -> Array:
    return terms[:, :: math.ceil(terms.shape[1] / MAX_TERMS_PER_EXAMPLE)]
