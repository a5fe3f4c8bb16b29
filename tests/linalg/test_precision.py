"""Solvers with approximate matvecs: dense matrices and vectors rounded to a lower precision."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from talweg.errors import ConvergenceError
from talweg.linalg import Approximation, LinearOperator
from talweg.linalg.extremes import compute_extreme_eigenpairs
from talweg.linalg.operator import create_generator
from talweg.linalg.quadrature import estimate_spectral_sum, run_lanczos, sample_lanczos_runs
from talweg.linalg.trace import estimate_trace
from talweg.linalg.warm_start import WarmStartEigensolver
from tests.linalg.operators import create_spectrum

SIZE = 300
OUTLIERS = [40, 31, 22, 17, 12, 9, 7, 5, 4, 3, 2]
ROTATION = torch.linalg.qr(torch.randn(SIZE, SIZE, generator=create_generator(0)).double()).Q
# float16 has the mantissa of TF32.
LEVELS = {"bfloat16": (torch.bfloat16, 1e-2), "tf32": (torch.float16, 1e-3)}


class Problem:
    """Records the precision of each matvec in `calls`."""

    def __init__(self, outliers=OUTLIERS):
        self.values = create_spectrum(outliers, SIZE - len(outliers))
        self.dense = (ROTATION * torch.from_numpy(self.values) @ ROTATION.T).float()
        self.calls = []

    def create_approximation(self, precision, dense=None, relative_cost=0.2):
        dtype, relative_error = LEVELS[precision]
        rounded = (self.dense if dense is None else dense).to(dtype).float()

        def matvec(vector):
            self.calls.append(precision)
            return rounded.mv(vector.to(dtype).float()).to(dtype).float()

        return Approximation(matvec, precision, "exact", relative_error, relative_cost)

    def create_operator(self, *approximations, **options):
        def matvec(vector):
            self.calls.append("highest")
            return self.dense.mv(vector)

        approximations = [
            self.create_approximation(each) if isinstance(each, str) else each
            for each in approximations
        ]
        operator = LinearOperator.from_dense(self.dense)
        return dataclasses.replace(
            operator, matvec=matvec, approximations=approximations, **options
        )

    def create_forced_operator(self, precision):
        return self.create_operator().with_approximation(self.create_approximation(precision))

    def get_precision_sequence(self):
        return [precision for precision, _ in itertools.groupby(self.calls)]

    def check_eigenpairs(self, result, top, bottom=0, tolerance=1e-3):
        expected = [*self.values[:top], *self.values[SIZE - bottom :]]
        np.testing.assert_allclose(result.values, expected, rtol=tolerance)
        vectors = result.vectors.double()
        errors = self.dense.double() @ vectors - vectors * torch.from_numpy(result.values)
        residuals = errors.norm(dim=0).numpy()
        np.testing.assert_allclose(result.residuals, residuals, atol=3e-5)
        assert (residuals <= tolerance * np.abs(expected) + 1e-5).all()
        assert result.num_products == len(self.calls)


@pytest.mark.parametrize("precision", LEVELS)
@pytest.mark.parametrize(("top", "bottom"), [(1, 0), (3, 0), (10, 0), (2, 1)])
def test_eigenpairs_are_certified_after_one_switch(precision, top, bottom):
    problem = Problem([*OUTLIERS, -6])
    result = compute_extreme_eigenpairs(problem.create_operator(precision), top, bottom)
    problem.check_eigenpairs(result, top, bottom)
    assert (result.precision, result.method) == (precision, "exact")
    assert problem.get_precision_sequence() == [precision, "highest"]
    assert problem.calls.count("highest") <= (1 if precision == "tf32" else 3) * (top + bottom) + 1


def test_refinement_reaches_a_tolerance_far_below_the_noise():
    problem = Problem()
    result = compute_extreme_eigenpairs(problem.create_operator("tf32"), 2, tolerance=1e-5)
    problem.check_eigenpairs(result, 2, tolerance=1e-5)
    assert result.precision == "tf32"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("outliers", "top"),
    [([20, 20, 20, 9, 5], 4), ([20, 9.05, 9.05, 9, 5], 3), ([20, 9, 9, 9, 5], 2), ([9.03, 9], 1)],
)
def test_repeated_and_close_eigenvalues_survive_bfloat16(outliers, top, seed):
    problem = Problem(outliers)
    result = compute_extreme_eigenpairs(problem.create_operator("bfloat16"), top, seed=seed)
    problem.check_eigenpairs(result, top)


@pytest.mark.parametrize("memory", [0, np.inf])
@pytest.mark.parametrize("wrong_outliers", [[9.97, 9.95], [12, 5]])
def test_an_approximation_that_swaps_the_top_two_is_corrected(wrong_outliers, memory):
    problem = Problem([10, 9.93])
    values = torch.from_numpy(problem.values.copy())
    values[:2] = torch.tensor(wrong_outliers[::-1])
    swapped = (ROTATION * values @ ROTATION.T).float()
    approximation = Approximation(swapped.mv, "bfloat16", "exact", 1e-2, 0.2)
    result = compute_extreme_eigenpairs(problem.create_operator(approximation, memory=memory))
    assert result.values == pytest.approx([10], rel=1e-3)


def test_the_level_with_the_lowest_total_cost_is_chosen():
    problem = Problem()
    bfloat16 = problem.create_approximation("bfloat16", relative_cost=0.5)
    tf32 = problem.create_approximation("tf32", relative_cost=0.55)
    assert compute_extreme_eigenpairs(problem.create_operator(bfloat16), 10).precision == "highest"
    assert compute_extreme_eigenpairs(problem.create_operator(bfloat16, tf32)).precision == "tf32"
    assert "bfloat16" not in problem.calls


def solve_each(operator):
    """The top eigenvalue or the trace from each solver, and the precision that it reports."""
    pairs, spectrum = compute_extreme_eigenpairs(operator), run_lanczos(operator, 40)
    density = sample_lanczos_runs(operator, 30, range(3))
    # A small basis leaves most of the trace to the probes.
    trace = estimate_trace(dataclasses.replace(operator, memory=0), [SIZE])
    tops = [pairs.values[0], *(each.runs[0].compute_rule()[0][0] for each in (spectrum, density))]
    return tops, trace.total, {each.precision for each in (pairs, spectrum, density, trace)}


@pytest.mark.parametrize(
    ("failure", "first_failure"),
    [("error", 0), ("error", 7), ("nan", 0), ("nan", 7), ("asymmetry", 0)],
)
def test_a_failing_approximation_is_skipped(failure, first_failure):
    problem = Problem()
    working = problem.create_approximation("tf32")

    def matvec(vector):
        # Each solver's exact matvecs reset the count.
        recent = itertools.takewhile("tf32".__eq__, reversed(problem.calls))
        if len(list(recent)) < first_failure:
            return working.matvec(vector)
        if failure == "error":
            raise ConvergenceError("No radius meets the tolerance.")
        return vector * np.nan if failure == "nan" else 50 * vector.roll(1)

    operator = problem.create_operator(dataclasses.replace(working, matvec=matvec))
    tops, trace, precisions = solve_each(operator)
    assert tops == pytest.approx([40] * 3, rel=1e-5)
    assert abs(trace.value - problem.values.sum()) <= 3 * trace.error
    assert precisions == {"highest"}


def test_every_solver_uses_tf32():
    problem = Problem()
    tops, trace, precisions = solve_each(problem.create_operator("tf32"))
    assert tops == pytest.approx([40] * 3, rel=2e-4)
    assert abs(trace.value - problem.values.sum()) <= 3 * trace.error <= 0.03 * trace.value
    assert precisions == {"tf32"}


def test_ritz_values_stay_within_their_residuals_of_an_eigenvalue():
    problem = Problem()
    result = run_lanczos(problem.create_operator("bfloat16", "tf32"), 100)
    values, _, residuals = result.runs[0].compute_rule()
    distances = np.abs(values[:, None] - problem.values).min(1)
    assert (distances <= residuals + 2e-5).all()
    np.testing.assert_allclose(values[:10], problem.values[:10], rtol=1e-4)
    assert problem.get_precision_sequence() == ["highest", "tf32"]


def test_a_spectral_sum_includes_the_measured_bias():
    # With eigenvalues ±1 the sum of squares has no sampling or quadrature error.
    signs = torch.arange(SIZE) % 2 * 2.0 - 1
    biased = Approximation(lambda vector: 1.004 * signs * vector, "tf32", "exact", 1e-3)
    operator = dataclasses.replace(LinearOperator.from_dense(signs.diag()), approximations=[biased])
    result = sample_lanczos_runs(operator, 20, range(4))
    actual = estimate_spectral_sum(result.runs, np.square, result.reference)
    assert actual.value == pytest.approx(SIZE * 1.004**2)
    assert actual.error == pytest.approx(actual.value - SIZE, rel=0.01)


@pytest.mark.parametrize(("factor", "precision"), [(1.001, "bfloat16"), (1.05, "highest")])
def test_the_trace_includes_a_small_bias_and_rejects_a_large_one(factor, precision):
    identity = LinearOperator.from_dense(torch.linspace(0.9, 1.1, SIZE).diag())
    biased = Approximation(lambda v: factor * identity.matvec(v), "bfloat16", "exact", 1e-2)
    result = estimate_trace(dataclasses.replace(identity, approximations=[biased]), [SIZE])
    exact = estimate_trace(identity, [SIZE])
    assert result.precision == precision
    assert result.total.error <= 0.01 * result.total.value
    assert (result.total == exact.total) == (precision == "highest")
    assert abs(result.total.value - SIZE) <= 3 * result.total.error


def test_a_forced_precision_meets_a_tolerance_above_its_noise():
    problem = Problem()
    result = compute_extreme_eigenpairs(
        problem.create_forced_operator("bfloat16"), 3, tolerance=0.02
    )
    vectors = result.vectors
    residuals = (problem.dense @ vectors - vectors * torch.tensor(result.values)).norm(dim=0)
    assert result.precision == "bfloat16"
    assert (residuals.numpy() <= 0.02 * result.values).all()
    assert (result.residuals > 0.2 * residuals.numpy()).all()
    top = WarmStartEigensolver().solve(problem.create_forced_operator("tf32"))
    assert top.value == pytest.approx(40, rel=1e-3)


def test_a_tolerance_below_the_noise_floor_raises():
    problem = Problem()
    operator = problem.create_forced_operator("bfloat16")
    for solve in compute_extreme_eigenpairs, lambda each: estimate_trace(each, [SIZE]):
        with pytest.raises(ConvergenceError, match=r"noise floor.*'bfloat16'"):
            solve(operator)
    assert not problem.calls
    # The prior allows this tolerance, and the measured residuals do not.
    with pytest.raises(ConvergenceError, match="noise floor"):
        compute_extreme_eigenpairs(dataclasses.replace(operator, relative_error=1e-3))
    assert len(problem.calls) < 30


def test_wrapping_covers_the_approximations():
    problem = Problem()
    doubled = problem.create_operator("tf32").wrap_matvecs(lambda matvec: lambda v: 2 * matvec(v))
    assert compute_extreme_eigenpairs(doubled).values == pytest.approx([80], rel=1e-3)
    assert problem.calls.count("highest") == 1


def test_a_requested_approximation_is_used_without_a_saving():
    problem = Problem()
    slow = problem.create_approximation("bfloat16", relative_cost=2)
    assert solve_each(problem.create_operator(slow))[2] == {"highest"}
    tops, trace, precisions = solve_each(
        problem.create_operator(slow, is_approximation_requested=True)
    )
    assert tops == pytest.approx([40] * 3, rel=3e-3)
    assert abs(trace.value - problem.values.sum()) <= 3 * trace.error <= 0.03 * trace.value
    assert precisions == {"bfloat16"}
