"""Searching the complement of a Krylov space for a missed eigenvalue.

One start vector spans one direction of each eigenspace, and a warm start may be orthogonal to the
top one. A second run, from a random vector and kept orthogonal to the space, either finds such
an eigenvalue or shows that there is none.

Rounding, or a later start, may have put part of its eigenvector in the space already. So the
run is on the Schur complement at the limit, which has an eigenvalue past it if and only if the
operator has more there than the space has Ritz values.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from talweg.linalg.lanczos import Array, Lanczos, RitzPairs, check_finite

# A random unit vector has less than this/n of its weight on a given direction 1 time in 1,250.
_UNLIKELY_WEIGHT = 1e-6


@dataclass
class _PolynomialFilter:
    """The run's orthonormal polynomials p at `limit`; `side` is +1 for above it, −1 for below.

    While no Ritz value has passed the limit, the start has weight at most 1/Σp² beyond it.
    Once one has, Σ p·q is a vector whose Rayleigh quotient lies beyond it too.
    """

    limit: float
    side: int
    filtered: Tensor
    previous: float = 0.0
    current: float = 1.0
    sum_of_squares: float = 1.0

    def advance(self, alpha: float, previous_beta: float, beta: float) -> bool:
        """Returns whether a Ritz value has now passed the limit."""
        scaled = (self.limit - alpha) * self.current - previous_beta * self.previous
        passed = scaled * self.current * self.side < 0
        self.previous, self.current = self.current, scaled / beta
        self.sum_of_squares += self.current * self.current
        return passed


def find_missed_eigenvalue(
    space: Lanczos, ritz: RitzPairs, limit: float, side: int, max_products: int
) -> Tensor | None:
    """Return a direction that adds a Ritz value past `limit`, or None if there is none.

    Also returns None once `space` has counted more than `max_products`.
    """
    if not (complement_dimension := space.operator.dimension - space.expanded):
        return None
    polynomial = _PolynomialFilter(limit, side, space.operator.allocate_vector().zero_())
    gaps = side * (limit - ritz.values)
    weights = np.where(
        gaps > 0, side / gaps.clip(space.operator.machine_epsilon * space.scale + 1e-30), 0
    )
    previous_beta = 0.0
    for vector, alpha, beta in _iterate_complement(
        space, ritz.residual_coordinates * weights @ ritz.residual_coordinates.T
    ):
        polynomial.filtered.add_(vector, alpha=polynomial.current)
        if polynomial.advance(alpha, previous_beta, beta):
            return polynomial.filtered
        if (
            polynomial.sum_of_squares >= complement_dimension / _UNLIKELY_WEIGHT
            or space.num_products > max_products
        ):
            break
        previous_beta = beta
    return None


def _iterate_complement(space: Lanczos, coupling: Array) -> Iterator[tuple[Tensor, float, float]]:
    """Lanczos on the complement of `space`, with `coupling` added on its pending vectors.

    The bound holds without storing the run's own vectors.
    """
    operator, basis = space.operator, space.basis
    vector = operator.sample_normal(space.generator)
    basis.project_out(vector, 0, space.expanded)
    vector /= operator.norm(vector)
    previous, beta, negated_coupling = vector, 0.0, operator.to_tensor(-coupling)
    while True:
        product = operator.matvec(vector).sub_(previous, alpha=beta)
        space.num_products += 1
        coordinates = basis.inner(vector, space.expanded, space.vector_count)
        basis.subtract_rows(product, negated_coupling @ coordinates, space.expanded)
        diagonal = operator.inner(vector, product)
        basis.project_out(product.addcmul_(vector, diagonal, value=-1), 0, space.expanded)
        alpha, beta = torch.stack([diagonal, operator.norm(product)]).tolist()
        check_finite(np.array([alpha, beta]))
        beta = max(beta, operator.machine_epsilon**2 * space.scale, 1e-30)
        yield vector, alpha, beta
        previous, vector = vector, product.div_(beta)
