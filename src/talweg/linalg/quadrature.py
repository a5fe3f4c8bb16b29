"""Lanczos as Gauss quadrature: spectral sums from a few runs."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from talweg.errors import ConvergenceError, InputError
from talweg.linalg.estimate import Estimate, estimate_mean
from talweg.linalg.lanczos import Array, Lanczos, check_finite, check_symmetry
from talweg.linalg.operator import LinearOperator, create_generator
from talweg.linalg.precision import (
    APPROXIMATION_ERRORS,
    measure_relative_error,
    rank_approximations,
)
from talweg.linalg.tridiagonal import Tridiagonal

# Nothing certifies the Ritz values afterwards, so only approximations like TF32 qualify: by their
# prior, and by their measured error. The error in a value is about a tenth of the matvec's.
_MAX_PRIOR_ERROR, _MAX_MEASURED_ERROR = 2e-3, 5e-3
# One that the user requested qualifies unless it computes another matrix.
_MAX_REQUESTED_ERROR = 0.2
# The leading eigenvalues converge within these steps, after which noise no longer moves them.
_EXACT_STEPS = 16


@dataclass(frozen=True)
class LanczosRuns:
    runs: list[Tridiagonal]
    precision: str
    method: str
    reference: Tridiagonal | None = None
    """If the runs used an approximation: half of the first, with the operator's own matvec."""


def tridiagonalize(operator: LinearOperator, steps: int, seed: int = 0) -> Tridiagonal:
    """Run Lanczos from a random vector, for `steps` or until the basis spans the full space."""
    space = _create_space(operator, steps, seed)
    space.expand(steps)
    return _extract_tridiagonal(space)


def run_lanczos(operator: LinearOperator, steps: int, seed: int = 0) -> LanczosRuns:
    """One run with no ghosts. All but its first steps may use an approximation."""
    space = _create_space(operator, steps, seed)
    space.expand(_EXACT_STEPS)
    exact_steps = space.expanded
    for approximate in _rank_accurate_approximations(operator, steps, steps - exact_steps, 1):
        # The recurrence gives the exact matvec of the last expanded vector.
        vector = space.basis[exact_steps - 1].to(operator.device)
        expected = space.basis.combine(space.projected[None, : space.vector_count, exact_steps - 1])
        try:
            space.operator = _verify_accuracy(operator, approximate, vector, expected[0])
            space.expand(steps)
            break
        except APPROXIMATION_ERRORS:
            space.operator = operator
            space.truncate(exact_steps)
    space.expand(steps)
    run = _extract_tridiagonal(space, 0 if operator.relative_error else exact_steps)
    return LanczosRuns([run], space.operator.precision, space.operator.method)


def sample_lanczos_runs(operator: LinearOperator, steps: int, seeds: Sequence[int]) -> LanczosRuns:
    """One run for each seed, for quadrature. A basis that does not fit in memory is not stored."""
    _check_steps(steps)
    if steps >= operator.dimension:
        return run_lanczos(operator, steps, seeds[0])
    if operator.count_affordable_vectors(steps + 1) <= steps:
        # No approximation is used, since its noise would widen the distance that ghosts merge at.
        runs = [_tridiagonalize_without_basis(operator, steps, seed) for seed in seeds]
        return LanczosRuns(runs, operator.precision, operator.method)
    reference_steps = math.ceil(steps / 2)
    approximations = _rank_accurate_approximations(
        operator, steps, steps * len(seeds), overhead=reference_steps + 2
    )
    if approximations:
        reference = tridiagonalize(operator, reference_steps, seeds[0])
        vector = operator.sample_normal(create_generator(seeds[0]))
        expected = operator.matvec(vector)
    for approximate in approximations:
        with suppress(*APPROXIMATION_ERRORS):
            verified = _verify_accuracy(operator, approximate, vector, expected)
            runs = [tridiagonalize(verified, steps, seed) for seed in seeds]
            return LanczosRuns(runs, verified.precision, verified.method, reference)
    runs = [tridiagonalize(operator, steps, seed) for seed in seeds]
    return LanczosRuns(runs, operator.precision, operator.method)


def estimate_spectral_sum(
    runs: list[Tridiagonal],
    function: Callable[[Array], Array],
    reference: Tridiagonal | None = None,
) -> Estimate:
    """Σ function(λ) over all eigenvalues. The error covers sampling, quadrature and precision."""
    steps, dimension = len(runs[0].diagonal), runs[0].dimension

    def integrate(runs: list[Tridiagonal], steps: int) -> Array:
        rules = (run.compute_rule(steps) for run in runs)
        return np.array([dimension * weights @ function(nodes) for nodes, weights, _ in rules])

    if steps == dimension:
        value, errors = float(function(runs[0].compute_rule()[0]).sum()), []
    else:
        sampled = estimate_mean(integrate(runs, steps))
        # The change over the second half of the steps estimates the quadrature error.
        step_counts = np.unique(np.linspace(max(steps // 2, 1), steps, 8).astype(int))
        changes = [abs(integrate(runs, count).mean() - sampled.value) for count in step_counts]
        # That misses a bulk too narrow to resolve. Two errors must reach the sum for the widest.
        split_rules = (run.compute_split_rule() for run in runs)
        widest = np.mean([dimension * weights @ function(nodes) for nodes, weights in split_rules])
        changes.append(abs(widest - sampled.value) / 2)
        value, errors = sampled.value, [sampled.error, max(changes)]
    if reference is not None:
        exact, approximate = integrate([reference, runs[0]], len(reference.diagonal))
        errors.append(approximate - exact)
    # No run shows the bias of the operator's own matvec, so its prior is used.
    errors.append((reference or runs[0]).relative_error * value)
    return Estimate(value, math.hypot(*errors))


def _check_steps(steps: int) -> None:
    if steps < 1:
        raise InputError(f"steps must be at least 1, got {steps}.")


def _create_space(operator: LinearOperator, steps: int, seed: int) -> Lanczos:
    _check_steps(steps)
    return Lanczos(operator, capacity=steps + 1, seed=seed)


def _extract_tridiagonal(space: Lanczos, first_noisy_step: int = 0) -> Tridiagonal:
    operator, projected = space.operator, space.projected[:, : space.expanded]
    return Tridiagonal(
        projected.diagonal().copy(),
        projected.diagonal(-1).copy(),
        operator.dimension,
        operator.machine_epsilon,
        operator.relative_error,
        first_noisy_step,
    )


def _rank_accurate_approximations(
    operator: LinearOperator, steps: int, matvec_count: int, overhead: int
) -> list[LinearOperator]:
    # A complete run is documented as exact.
    if steps >= operator.dimension:
        return []
    ranked = rank_approximations(operator, matvec_count, lambda _: overhead)
    max_error = _MAX_REQUESTED_ERROR if operator.is_approximation_requested else _MAX_PRIOR_ERROR
    return [each for each in ranked if each.relative_error <= max_error]


def _verify_accuracy(
    operator: LinearOperator, approximate: LinearOperator, vector: Tensor, expected: Tensor
) -> LinearOperator:
    """Return `approximate` with its measured error, or raise if that is too large."""
    error = measure_relative_error(approximate, vector, expected)
    max_error = _MAX_REQUESTED_ERROR if operator.is_approximation_requested else _MAX_MEASURED_ERROR
    if not error <= max_error:
        raise ConvergenceError(f"The approximate matvec has a relative error of {error:.1e}.")
    error = max(error, approximate.relative_error) + operator.relative_error
    return dataclasses.replace(approximate, relative_error=error)


def _tridiagonalize_without_basis(operator: LinearOperator, steps: int, seed: int) -> Tridiagonal:
    """The three-term recurrence, in three vectors and with one host synchronization."""

    def project_out(target: Tensor, direction: Tensor) -> Tensor:
        coefficient = operator.inner(direction, target)
        target.addcmul_(direction, coefficient, value=-1)
        return coefficient

    tiny = torch.finfo(operator.dtype).tiny
    vector = operator.sample_normal(create_generator(seed))
    vector /= operator.norm(vector)
    previous, beta, rows = torch.zeros_like(vector), vector.new_zeros(()), []
    for _ in range(steps):
        product = operator.matvec(vector).addcmul_(previous, beta, value=-1)
        alpha = project_out(product, vector)
        # The second pass keeps neighbours orthogonal, so that this coefficient is the asymmetry.
        excess = project_out(product, previous)
        alpha += project_out(product, vector)
        beta = operator.norm(product)
        rows.append(torch.stack([alpha, beta, excess]))
        previous, vector = vector, product.div_(beta.clamp_min(tiny))
    coefficients = np.array(torch.stack(rows).tolist())
    check_finite(coefficients)
    diagonal, off_diagonal, asymmetries = coefficients.T
    run = Tridiagonal(
        diagonal,
        off_diagonal,
        operator.dimension,
        operator.machine_epsilon,
        operator.relative_error,
        is_orthogonal=False,
    )
    # After a breakdown, the loss of orthogonality would be mistaken for asymmetry.
    norms = run.compute_matvec_norms()
    is_reliable = np.logical_and.accumulate(off_diagonal > operator.machine_epsilon**0.5 * norms)
    asymmetry = np.abs(asymmetries[1:][is_reliable[:-1]]).max(initial=0)
    check_symmetry(operator, asymmetry, norms.max())
    return run
