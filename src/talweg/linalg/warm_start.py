"""The top eigenpair of a matrix that changes gradually.

A warm start alone misses an eigenvalue that overtakes from another direction. So each solve
also multiplies one fixed random probe z. The change in A·z has about the Frobenius norm
of the change in A, which bounds how far any eigenvalue can have risen, and it points along
the directions that rose. While the change could not have closed the spectral gap, that gap
bounds the error (Temple's inequality), and one product with the last eigenvector is often enough.
Otherwise the change is added to the start, and the solve continues to the full tolerance.

One start cannot separate two equal eigenvalues, and would track the one with the larger component.
So a close second eigenvalue that disappears from the Ritz values is recovered from a second start.

That history takes memory. Without enough, each solve starts from a random vector, in five vectors.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from talweg.errors import ConvergenceError
from talweg.linalg.basis import Basis
from talweg.linalg.convergence import CONFIRMATION_FACTOR
from talweg.linalg.extremes import compute_extreme_eigenpairs
from talweg.linalg.lanczos import Lanczos, RitzPairs
from talweg.linalg.operator import LinearOperator, create_generator

# Relative residual tolerances: with a known gap, and without.
_GAP_TOLERANCE, _FULL_TOLERANCE = 0.02, 0.002
# The error that a known gap must guarantee, and the steps that it is given to do so.
_MAX_VALUE_ERROR, _MAX_GAP_STEPS = 0.005, 3
# Start vector weights: of the subdominant vector, of the change per relative norm, and its minimum.
_SUBDOMINANT_WEIGHT, _CHANGE_GAIN, _MIN_CHANGE_WEIGHT = 0.3, 0.7, 0.4
# The relative gap below which the second eigenvalue is tracked, and its allowed growth per solve.
_SMALL_GAP, _MAX_GAP_GROWTH = 0.1, 0.02
# On the bound, because the probe and the second Ritz value are only estimates.
_SAFETY_FACTOR = 1.5
# A probe may be nearly orthogonal to a direction, so it is redrawn after this many solves.
_MAX_PROBE_AGE = 30
_MIN_STEPS = 4
# After a change of this relative norm, the start may be nearly orthogonal to the top eigenvector.
# It favours the previous one, so it needs more confirmation steps than a random start.
_LARGE_CHANGE, _MAX_CONFIRMATION_STEPS = 0.25, 4
# Vectors in the Krylov basis, and beside it: the history, the probe and the start.
_MIN_CAPACITY, _MAX_CAPACITY, _HISTORY_VECTORS = 12, 24, 8
_MAX_PRODUCTS = 2000
_TINY = 1e-30


@dataclass(frozen=True)
class Eigenpair:
    value: float
    vector: Tensor
    cosine: float | None
    """With the previous vector, whose sign this one's is matched to."""


@dataclass(frozen=True)
class _SpectrumSummary:
    """The state of a full-tolerance solve. Its vectors only initialize later ones, in bfloat16."""

    probe_product: Tensor
    second_bound: float
    """An upper bound on the second eigenvalue."""
    gap: float
    """Between the first two Ritz values, relative to the first."""
    subdominant: Tensor


class WarmStartEigensolver:
    """Call `solve` with each new matrix. It holds at most five vectors' memory between calls."""

    def __init__(self, seed: int = 0) -> None:
        self.num_products = 0
        self._generator = create_generator(seed)
        self._probe = torch.empty(0)
        self._probe_age = 0
        self._last_vector: Tensor | None = None
        self._capacity = _MAX_CAPACITY
        # An unstable optimiser oscillates with a period of two steps, so the matrix before the last
        # one is often the nearer.
        self._history: list[tuple[Eigenpair, _SpectrumSummary]] = []

    def solve(self, operator: LinearOperator) -> Eigenpair:
        affordable = operator.count_affordable_vectors(_MAX_CAPACITY + _HISTORY_VECTORS)
        self._capacity = affordable - _HISTORY_VECTORS
        # Noise in the probe's product would be mistaken for a change of the matrix.
        if self._capacity < _MIN_CAPACITY or operator.relative_error > _FULL_TOLERANCE:
            return self._solve_without_history(operator)
        if not self._history or self._probe_age >= _MAX_PROBE_AGE:
            return self._solve_from_random_start(operator)
        probe_product = self._multiply_probe(operator)
        top, summary = min(
            self._history,
            key=lambda entry: float(operator.norm(probe_product - entry[1].probe_product)),
        )
        change = probe_product - summary.probe_product
        change -= operator.inner(top.vector, change) * top.vector
        change_norm, scale = float(operator.norm(change)), max(abs(top.value), _TINY)
        if (
            second_bound := summary.second_bound + _SAFETY_FACTOR * change_norm
        ) < top.value - _MAX_VALUE_ERROR * scale:
            space = Lanczos(operator, top.vector, capacity=_MAX_GAP_STEPS + 1)
            if ritz := _converge_with_gap(space, second_bound):
                return self._record_result(space, ritz, summary)
            self.num_products += space.num_products
        change_weight = min(max(_CHANGE_GAIN * change_norm / scale, _MIN_CHANGE_WEIGHT), 1)
        start = change.mul_(change_weight / max(change_norm, _TINY)).add_(top.vector)
        start.add_(summary.subdominant, alpha=_SUBDOMINANT_WEIGHT)
        confirm = change_norm > _LARGE_CHANGE * scale
        return self._solve_to_full_tolerance(operator, start, probe_product, summary, confirm)

    def _solve_without_history(self, operator: LinearOperator) -> Eigenpair:
        self._history, self._probe = [], torch.empty(0)
        # The previous vector is kept off the device, for the cosine only.
        storage = Basis(dataclasses.replace(operator, memory=0), 1)[0]
        if self._last_vector is not None:
            self._last_vector = storage.copy_(self._last_vector)
        result = compute_extreme_eigenpairs(
            operator,
            tolerance=_MAX_VALUE_ERROR if operator.relative_error else _FULL_TOLERANCE,
            max_products=_MAX_PRODUCTS,
            seed=int(torch.randint(1 << 31, (), generator=self._generator)),
        )
        self.num_products += result.num_products
        top = self._align_sign(operator, float(result.values[0]), result.vectors[:, 0])
        self._last_vector = storage.copy_(top.vector)
        return top

    def _align_sign(self, operator: LinearOperator, value: float, vector: Tensor) -> Eigenpair:
        if self._last_vector is None:
            return Eigenpair(value, vector, None)
        cosine = float(operator.inner(self._last_vector.to(vector.device), vector))
        return Eigenpair(value, vector.mul_(math.copysign(1, cosine)), min(abs(cosine), 1.0))

    def _multiply_probe(self, operator: LinearOperator) -> Tensor:
        self._probe_age += 1
        self.num_products += 1
        return operator.matvec(self._probe.to(operator.dtype))

    def _solve_from_random_start(self, operator: LinearOperator) -> Eigenpair:
        closest = min((summary for _, summary in self._history), key=lambda s: s.gap, default=None)
        self._probe, self._probe_age = operator.sample_normal(self._generator).sign_().bfloat16(), 0
        probe_product, self._history = self._multiply_probe(operator), []
        # A·z is one step ahead of a random start, but has lost the eigenvalues at zero.
        start = _normalize(operator, probe_product) + 0.1 * _normalize(
            operator, operator.sample_normal(self._generator)
        )
        if self._last_vector is not None:
            start += self._last_vector.to(start.device)
        return self._solve_to_full_tolerance(operator, start, probe_product, closest, confirm=True)

    def _solve_to_full_tolerance(
        self,
        operator: LinearOperator,
        start: Tensor,
        probe_product: Tensor,
        before: _SpectrumSummary | None,
        confirm: bool,
    ) -> Eigenpair:
        space = Lanczos(operator, start, capacity=self._capacity)
        ritz = _converge(space, _MAX_CONFIRMATION_STEPS if confirm else 0)
        if before and before.gap < _SMALL_GAP and _compute_gap(ritz) > before.gap + _MAX_GAP_GROWTH:
            ritz = _recover_second_eigenpair(space, ritz, before)
        return self._record_result(space, ritz, _summarize_spectrum(space, ritz, probe_product))

    def _record_result(
        self, space: Lanczos, ritz: RitzPairs, summary: _SpectrumSummary
    ) -> Eigenpair:
        self.num_products += space.num_products
        value, vector = float(ritz.values[0]), _extract_top_vector(space, ritz)
        top = self._align_sign(space.operator, value, vector)
        self._last_vector, self._history = top.vector, [(top, summary), *self._history[:1]]
        return top


def _converge_with_gap(space: Lanczos, second_bound: float) -> RitzPairs | None:
    """The top pair, if it converges quickly, given an upper bound on the other eigenvalues."""
    while space.remaining_capacity:
        space.step()
        ritz = space.compute_ritz_pairs()
        value, residual = ritz.values[0], ritz.residuals[0]
        if value + residual <= second_bound:
            break
        is_bounded = residual**2 < _MAX_VALUE_ERROR * abs(value) * (value - second_bound)
        if is_bounded and residual <= _GAP_TOLERANCE * abs(value):
            return ritz
    return None


def _converge(space: Lanczos, confirmation_steps: int = 0) -> RitzPairs:
    space.expand(_MIN_STEPS - space.expanded)
    steps_left = confirmation_steps
    while True:
        ritz = space.compute_ritz_pairs()
        # An eigenvalue near zero can be known only relative to the others.
        tolerance = _FULL_TOLERANCE * max(abs(ritz.values[0]), 1e-3 * space.scale)
        if ritz.residuals[0] > tolerance:
            steps_left = confirmation_steps
        elif not confirmation_steps or ritz.residuals[0] <= CONFIRMATION_FACTOR * tolerance:
            return ritz
        elif steps_left:
            steps_left -= 1
        # A second Ritz value that may still pass the first shows a missed eigenvector emerging.
        elif _bound_second_value(ritz) < ritz.values[0]:
            return ritz
        if space.num_products > _MAX_PRODUCTS:
            raise ConvergenceError(f"The eigenvalue did not converge in {_MAX_PRODUCTS} products.")
        if not space.remaining_capacity:
            space.restart(ritz, list(range(space.capacity // 2)))
        space.prioritize_direction(ritz.residual_coordinates[:, 0])
        space.step()


def _recover_second_eigenpair(
    space: Lanczos, ritz: RitzPairs, before: _SpectrumSummary
) -> RitzPairs:
    if space.capacity <= space.operator.dimension and space.remaining_capacity <= _MIN_STEPS:
        space.restart(ritz, list(range(space.capacity // 2)))
    space.add_vector(before.subdominant.to(space.operator.dtype))
    for step_count in range(1, space.remaining_capacity + 1):
        space.step()
        ritz = space.compute_ritz_pairs()
        may_be_close = _bound_second_value(ritz) > ritz.values[0] - before.gap * abs(ritz.values[0])
        if _compute_gap(ritz) <= before.gap + _MAX_GAP_GROWTH / 4 or (
            step_count >= _MIN_STEPS and not may_be_close
        ):
            break
        # The newest vector continues the second start and not the first.
        newest = np.eye(space.pending_count)[-1:].ravel()
        space.prioritize_direction(ritz.residual_coordinates[:, 1] if may_be_close else newest)
    return _converge(space)


def _bound_second_value(ritz: RitzPairs) -> float:
    return float(max(ritz.values[1:2] + ritz.residuals[1:2], default=-math.inf))


def _compute_gap(ritz: RitzPairs) -> float:
    second = max(ritz.values[1:2], default=-math.inf)
    return float(ritz.values[0] - second) / max(float(abs(ritz.values[0])), _TINY)


def _extract_top_vector(space: Lanczos, ritz: RitzPairs) -> Tensor:
    # The residual is already in the basis, so adding it is a step of power iteration for free.
    coordinates = np.vstack(
        [ritz.coordinates[:, :1], ritz.residual_coordinates[:, :1] / max(space.scale, _TINY)]
    )
    return space.compute_vectors(coordinates / np.linalg.norm(coordinates))[:, 0]


def _summarize_spectrum(space: Lanczos, ritz: RitzPairs, probe_product: Tensor) -> _SpectrumSummary:
    # One vector represents all the other Ritz vectors, weighted by their values.
    magnitudes = (ritz.values[1:] / max(abs(ritz.values[0]), _TINY)).clip(0.01, 1) ** 2
    weights = np.copysign(magnitudes / np.linalg.norm(magnitudes), ritz.coordinates[0, 1:])
    subdominant = space.compute_vectors(ritz.coordinates[:, 1:] @ weights[:, None])[:, 0]
    return _SpectrumSummary(
        probe_product.bfloat16(),
        _bound_second_value(ritz),
        _compute_gap(ritz),
        subdominant.bfloat16(),
    )


def _normalize(operator: LinearOperator, vector: Tensor) -> Tensor:
    return vector / operator.norm(vector).clamp_min(_TINY)
