"""When the Ritz pairs at the two ends of the spectrum count as converged and complete."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from talweg.linalg.lanczos import Array, RitzPairs

# A start that is nearly orthogonal to an eigenvector converges to the next one: at a gap of 5%,
# with probability 0.01. Two more steps divide the residual, and that probability, by about 100.
CONFIRMATION_STEPS, CONFIRMATION_FACTOR = 2, 0.01
_TINY = 1e-300


@dataclass(frozen=True)
class ConvergenceCriteria:
    top: int
    bottom: int
    tolerance: float
    machine_epsilon: float
    value_error: float = 0.0
    """A bound on the relative error that an approximate matvec causes in an eigenvalue."""

    @property
    def count(self) -> int:
        return self.top + self.bottom

    def get_requested_indices(self, ritz: RitzPairs) -> list[int]:
        size = len(ritz.values)
        return [*range(self.top), *range(size - self.bottom, size)]

    def compute_tolerances(self, values: Array, scale: float) -> Array:
        """The absolute tolerance of each value, with a lower bound for values near zero."""
        lower_bound = max(self.tolerance**2, 8 * self.machine_epsilon) * scale
        return np.maximum(self.tolerance * np.abs(values), lower_bound)

    def compute_residual_ratios(self, ritz: RitzPairs) -> Array:
        """Each requested pair's residual over its tolerance."""
        requested = self.get_requested_indices(ritz)
        tolerances = self.compute_tolerances(ritz.values[requested], ritz.scale)
        return ritz.residuals[requested] / tolerances.clip(_TINY)

    def iterate_search_limits(
        self, ritz: RitzPairs, is_random_start: bool
    ) -> Iterator[tuple[float, int]]:
        """Where a missed eigenvalue would have to lie to change the answer, and on which side."""
        for side, count, descending in self._iterate_sides(ritz):
            values = descending[:count]
            tolerances = self.compute_tolerances(values, ritz.scale)
            nearest = float(values[-1] + tolerances[-1])
            if not is_random_start:
                yield side * nearest, side
            elif (is_distinct := values > nearest).any():
                # A random start misses only further copies of the values that it found.
                lowest = values - tolerances - 2 * self.value_error * np.abs(values)
                yield side * max(float(lowest[is_distinct][-1]), nearest), side

    def is_selection_stable(self, ritz: RitzPairs) -> bool:
        """Whether errors of `value_error` leave the same pairs inside the requested range."""
        for _, count, descending in self._iterate_sides(ritz):
            boundary = descending[max(count - 2, 0) : count + 1]
            margins = self.compute_tolerances(boundary, ritz.scale)
            margins += self.value_error * np.abs(boundary)
            if (-np.diff(boundary) <= margins[:-1] + margins[1:]).any():
                return False
        return True

    def _iterate_sides(self, ritz: RitzPairs) -> Iterator[tuple[int, int, Array]]:
        """For each requested end: its sign, its count, and the signed values from that end."""
        for side, count in (1, self.top), (-1, self.bottom):
            if count:
                yield side, count, side * ritz.values[::side]
