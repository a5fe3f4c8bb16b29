"""The eigenpairs at the two ends of the spectrum, from one Krylov space in bounded memory.

Where it saves time, the space is built with an approximate matvec. The operator's own matvec then
certifies the result: a Rayleigh-Ritz step on the k vectors gives their values and true residuals,
and block Lanczos continues from those that miss the tolerance.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from talweg.errors import ConvergenceError, InputError
from talweg.linalg.convergence import CONFIRMATION_FACTOR, CONFIRMATION_STEPS, ConvergenceCriteria
from talweg.linalg.lanczos import Array, Lanczos, RitzPairs
from talweg.linalg.operator import Approximation, LinearOperator
from talweg.linalg.precision import APPROXIMATION_ERRORS, check_noise_floor, rank_approximations
from talweg.linalg.search import find_missed_eigenvalue

# With a matvec's output or the result, that makes five vectors for one eigenpair.
_MIN_CAPACITY = 4
# A smaller basis has no capacity for a missed eigenvector, nor memory for the search.
_MIN_SEARCH_CAPACITY = 8
# Each step reads the basis twice. Past this size, that takes a CPU longer than the matvecs that a
# restart costs: up to 5% on three networks' spectra, and 25% on a fourth.
_MAX_CPU_BASIS_BYTES = 4_000_000_000
# Exact matvecs per pair that divide an approximation's residual by 10, as measured for bfloat16.
_REFINEMENT_COST = 1.3


@dataclass(frozen=True)
class ExtremeEigenpairs:
    values: Array
    vectors: Tensor
    residuals: Array
    num_products: int
    precision: str
    method: str


def count_useful_vectors(count: int) -> int:
    """How many vectors a solve for `count` pairs can use, its result included."""
    return 4 * count + 40


def estimate_matvec_count(count: int) -> int:
    """Typical of a neural network's Hessian: 10 matvecs for one pair, and 40 for ten."""
    return 7 + 10 * count // 3


def compute_extreme_eigenpairs(
    operator: LinearOperator,
    top: int = 1,
    bottom: int = 0,
    *,
    tolerance: float = 1e-3,
    start: Tensor | None = None,
    trust_start: bool = False,
    max_products: int = 2000,
    seed: int = 0,
) -> ExtremeEigenpairs:
    """Iterate until ‖Av − λv‖ ≤ tolerance·|λ| for each pair."""
    if min(top, bottom) < 0 or not 0 < top + bottom <= operator.dimension:
        raise InputError(
            f"top={top} and bottom={bottom} must sum to between 1 and {operator.dimension}, the "
            "number of eigenvalues."
        )
    if not 0 < tolerance < 1:
        raise InputError(f"tolerance must be between 0 and 1, got {tolerance}.")
    check_noise_floor(operator, tolerance, operator.relative_error)
    criteria = ConvergenceCriteria(top, bottom, tolerance, operator.machine_epsilon)
    solver = _Solver(operator, criteria, max_products, seed)
    iterated = operator
    if start is None:
        ritz, iterated = solver.solve_in_mixed_precision()
    else:
        solver.space.reset(operator, start)
        ritz = solver.converge(criteria) if trust_start else solver.solve_from_warm_start()
    ritz = solver.verify_residuals(ritz)
    requested = criteria.get_requested_indices(ritz)
    return ExtremeEigenpairs(
        ritz.values[requested],
        solver.space.basis.extract(ritz.coordinates[:, requested].T).T,
        ritz.residuals[requested],
        solver.space.num_products,
        iterated.precision,
        iterated.method,
    )


class _Solver:
    def __init__(
        self, operator: LinearOperator, criteria: ConvergenceCriteria, max_products: int, seed: int
    ) -> None:
        self._operator, self._criteria, self._max_products = operator, criteria, max_products
        self._restart_count = 0
        count = criteria.count
        affordable = operator.count_affordable_vectors(count_useful_vectors(count)) - count
        if count == 1:
            # A basis this small costs less in extra matvecs than a larger one in host transfers.
            capacity = max(affordable, _MIN_CAPACITY)
            operator = dataclasses.replace(operator, memory=math.inf)
        else:
            capacity = max(affordable, 2 * count + 6)
        if operator.device.type == "cpu" and not operator.approximations:
            fitting = int(operator.all_reduce_min(_MAX_CPU_BASIS_BYTES // operator.vector_bytes))
            capacity = min(capacity, max(fitting, 2 * count + 2, _MIN_SEARCH_CAPACITY))
        self._can_search = capacity >= _MIN_SEARCH_CAPACITY
        # Certification holds each pair's residual beside its vector.
        self._can_approximate = count == 1 or affordable >= 3 * count + 6
        self.space = Lanczos(operator, capacity=capacity, seed=seed, result_count=count)

    def solve_in_mixed_precision(self) -> tuple[RitzPairs, LinearOperator]:
        """Return the converged pairs, and the operator that most of the iterations used."""
        for approximate in self._rank_approximations():
            criteria = dataclasses.replace(
                self._criteria,
                tolerance=max(self._criteria.tolerance, approximate.relative_error / 10),
                value_error=approximate.relative_error,
            )
            self.space.reset(approximate)
            # Half of the remaining budget is reserved for the operator's own matvec.
            budget = (self.space.num_products + self._max_products) // 2
            try:
                ritz = self._solve(criteria, budget, is_random_start=True)
            except APPROXIMATION_ERRORS:
                continue
            return self._certify(ritz, criteria), approximate
        return self._solve_from_random_start(), self._operator

    def _rank_approximations(self) -> list[LinearOperator]:
        count, tolerance = self._criteria.count, self._criteria.tolerance

        def estimate_overhead(approximation: Approximation) -> float:
            digits = math.log10(max(approximation.relative_error / tolerance, 1))
            return count * (1 + _REFINEMENT_COST * digits)

        matvec_count = estimate_matvec_count(count)
        if not self._can_approximate or self._operator.dimension <= matvec_count:
            return []
        return rank_approximations(self._operator, matvec_count, estimate_overhead)

    def _certify(self, approximate: RitzPairs, criteria: ConvergenceCriteria) -> RitzPairs:
        """Continue with the operator's own matvec from pairs that met `criteria`."""
        exact = self._recompute_pairs(approximate)
        values = approximate.values[criteria.get_requested_indices(approximate)]
        max_errors = criteria.value_error * np.abs(values)
        max_errors += criteria.compute_tolerances(values, approximate.scale)
        is_within_prior = (np.abs(exact.values - values) <= max_errors).all()
        if is_within_prior and criteria.is_selection_stable(approximate):
            return self.converge(self._criteria)
        # The approximation may have put another eigenvalue outside the requested range.
        return self.solve_from_warm_start()

    def _recompute_pairs(self, ritz: RitzPairs) -> RitzPairs:
        """Apply the operator's own matvec to each requested vector, and to nothing else."""
        requested = self._criteria.get_requested_indices(ritz)
        self.space.reset_to_ritz_vectors(self._operator, ritz.coordinates[:, requested])
        self.space.expand(len(requested))
        return self.space.compute_ritz_pairs()

    def verify_residuals(self, ritz: RitzPairs) -> RitzPairs:
        """Measure the residuals: with a noisy matvec, those of the recurrence fall below them."""
        criteria = self._criteria
        values = ritz.values[criteria.get_requested_indices(ritz)]
        noise = self._operator.relative_error * ritz.scale
        if noise <= 0.1 * criteria.compute_tolerances(values, ritz.scale).min():
            return ritz
        ritz = self._recompute_pairs(ritz)
        if criteria.compute_residual_ratios(ritz).max() > 1:
            # The first matvecs had the largest norms, and so left the most noise.
            ritz = self._recompute_pairs(self.converge(criteria, CONFIRMATION_STEPS))
        noise_floor = criteria.tolerance * float(criteria.compute_residual_ratios(ritz).max())
        check_noise_floor(self._operator, criteria.tolerance, noise_floor)
        return ritz

    def solve_from_warm_start(self) -> RitzPairs:
        """Converge from the current space, which may be orthogonal to a requested eigenvector."""
        if not self._can_search:
            return self._solve_from_random_start()
        return self._solve(self._criteria, self._max_products, is_random_start=False)

    def _solve_from_random_start(self) -> RitzPairs:
        self.space.reset(self._operator)
        return self._solve(self._criteria, self._max_products, is_random_start=True)

    def _solve(
        self, criteria: ConvergenceCriteria, budget: int, is_random_start: bool
    ) -> RitzPairs:
        space = self.space
        # The search after a warm start covers what the confirmation steps would find.
        confirmation_steps = CONFIRMATION_STEPS if is_random_start else 0
        while True:
            ritz = self.converge(criteria, confirmation_steps, budget)
            searches = (
                find_missed_eigenvalue(space, ritz, limit, side, budget)
                for limit, side in criteria.iterate_search_limits(ritz, is_random_start)
            )
            missed = next((vector for vector in searches if vector is not None), None)
            self._check_budget(criteria, ritz, budget)
            if missed is None:
                return ritz
            if space.remaining_capacity < 2:
                self._restart()
            space.add_vector(missed)
            space.step()

    def converge(
        self, criteria: ConvergenceCriteria, confirmation_steps: int = 0, budget: int | None = None
    ) -> RitzPairs:
        space, steps_left = self.space, confirmation_steps
        budget = self._max_products if budget is None else budget
        space.expand(criteria.count - space.expanded)
        while True:
            ritz = space.compute_ritz_pairs()
            ratios, step_count = criteria.compute_residual_ratios(ritz), 1
            if (is_unconverged := ratios > 1).any():
                steps_left = confirmation_steps
                if space.pending_count == 1:
                    # A step rarely converges two pairs or gains two digits, so these are needed.
                    digits = min(math.log10(ratios.max()), -math.log10(criteria.tolerance))
                    step_count = max(int(is_unconverged.sum()) // 2, int(digits), 1)
            elif steps_left and (is_unconverged := ratios > CONFIRMATION_FACTOR).any():
                steps_left -= 1
            else:
                return ritz
            self._check_budget(criteria, ritz, budget)
            index = criteria.get_requested_indices(ritz)[is_unconverged.argmax()]
            space.prioritize_direction(ritz.residual_coordinates[:, index])
            if not space.remaining_capacity:
                self._restart()
            space.expand(min(step_count, budget + 1 - space.num_products))

    def _restart(self) -> None:
        """Keep the requested pairs, their neighbours, and the largest, which slow convergence."""
        space, top, bottom = self.space, self._criteria.top, self._criteria.bottom
        size = space.expanded
        free = space.capacity - space.pending_count - top - bottom
        extra = max(min(free // 2, size - top - bottom), 0)
        self._restart_count += 1
        if not self._can_search and self._restart_count % 3 == 0:
            # A small basis restarted at a fixed size repeats the same shifts, and stagnates.
            extra = max(extra - 1, 0)
        extra_top = extra
        if bottom:
            extra_top = extra // 2 if top or extra < 4 else extra // 3
        keep = [*range(top + extra_top), *range(size - bottom - extra + extra_top, size)]
        space.restart(space.compute_ritz_pairs(), keep)

    def _check_budget(self, criteria: ConvergenceCriteria, ritz: RitzPairs, budget: int) -> None:
        if self.space.num_products > budget:
            raise ConvergenceError(
                f"The eigenpairs did not converge after {budget} products: the largest residual "
                f"is {criteria.compute_residual_ratios(ritz).max():.2g} times its tolerance. "
                "Increase max_products or tolerance, or request fewer pairs."
            )
