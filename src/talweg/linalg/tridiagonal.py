"""The tridiagonal matrix of a Lanczos run, and its Gauss quadrature rule."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import scipy

from talweg.linalg.lanczos import Array

# How far a ghost can be from the eigenvalue that it repeats, in units of the matvec's error.
_GHOST_DISTANCE = 30


@dataclass(frozen=True)
class Tridiagonal:
    """The coefficients of one Lanczos run. The last off-diagonal entry is the residual norm."""

    diagonal: Array
    off_diagonal: Array
    dimension: int
    machine_epsilon: float
    relative_error: float = 0.0
    """That of the matvec, in the steps from `first_noisy_step` on."""
    first_noisy_step: int = 0
    is_orthogonal: bool = True
    """False for a run without reorthogonalization, which repeats converged eigenvalues."""

    def compute_rule(self, steps: int | None = None) -> tuple[Array, Array, Array]:
        """Ritz values in descending order, their weights and residuals, after that many steps."""
        steps = steps or len(self.diagonal)
        values, vectors = scipy.linalg.eigh_tridiagonal(
            self.diagonal[:steps], self.off_diagonal[: steps - 1]
        )
        weights, norms = vectors[0] ** 2, self.compute_matvec_norms()
        scale, counts = norms.max(), self.dimension * weights
        # Rounding errors average out over the eigenvalues that a node represents.
        rounding_errors = 4 * self.machine_epsilon * scale / np.sqrt(counts.clip(1))
        values[np.abs(values) <= rounding_errors] = 0
        residuals = np.abs(vectors[-1] * self.off_diagonal[steps - 1])
        if self.relative_error:
            # A step's error enters twice: in its own column, and through symmetrization.
            noisy = slice(self.first_noisy_step, steps)
            step_errors = 2 * self.relative_error * norms[noisy]
            residuals += step_errors @ np.abs(vectors[noisy])
        rule = np.stack([values, weights, residuals])
        if not self.is_orthogonal:
            distance = _GHOST_DISTANCE * max(self.machine_epsilon, self.relative_error) * scale
            rule = _merge_ghosts(rule, distance**2 / self.dimension)
        values, weights, residuals = rule[:, ::-1].copy()
        return values, weights, residuals

    def compute_split_rule(self) -> tuple[Array, Array]:
        """Nodes and weights with the same moments, in which the heaviest node is split in two.

        That node represents the bulk, whose width the run may not resolve. This is the widest bulk
        that fits the run, so it bounds the error for a function with a kink there, such as |λ|.
        """
        values, vectors = scipy.linalg.eigh_tridiagonal(self.diagonal, self.off_diagonal[:-1])
        heaviest = int(np.abs(vectors[0]).argmax())
        # At an end of the spectrum, as in a Gauss-Newton matrix, a split would leave its range.
        if not 0 < heaviest < len(values) - 1:
            nodes, weights, _ = self.compute_rule()
            return nodes, weights
        # The next diagonal entry is unknown. This choice puts the new node on the heaviest one.
        gaps, couplings = values - values[heaviest], (self.off_diagonal[-1] * vectors[-1]) ** 2
        entry = values[heaviest] + (couplings[gaps != 0] / gaps[gaps != 0]).sum()
        extended = dataclasses.replace(
            self,
            diagonal=np.append(self.diagonal, entry),
            off_diagonal=np.append(self.off_diagonal, 0),
        )
        nodes, weights, _ = extended.compute_rule()
        return nodes.clip(values[0], values[-1]), weights

    def compute_matvec_norms(self) -> Array:
        """‖A·q‖ for each step."""
        previous = np.append(0, self.off_diagonal[:-1])
        return np.sqrt(previous**2 + self.diagonal**2 + self.off_diagonal**2)


def _merge_ghosts(rule: Array, max_variance: float) -> Array:
    """Merge adjacent nodes whose separation adds less than `max_variance` to the measure.

    Without reorthogonalization, the rule is exact for a measure that spreads each eigenvalue over
    a tiny interval (Greenbaum, 1989). So a ghost is either very close to its eigenvalue, or has a
    negligible weight. Merging preserves the total weight and the mean.
    """
    rule = rule.copy()
    while rule.shape[1] > 1:
        values, weights, _ = rule
        variances = np.minimum(weights[:-1], weights[1:]) * np.diff(values) ** 2
        if variances[index := int(variances.argmin())] > max_variance:
            break
        kept, merged = sorted([index, index + 1], key=weights.__getitem__, reverse=True)
        weights[kept] += weights[merged]
        if weights[merged]:
            values[kept] += (values[merged] - values[kept]) * weights[merged] / weights[kept]
        rule = np.delete(rule, merged, axis=1)
    return rule
