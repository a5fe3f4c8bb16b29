"""The solvers on a CUDA device: queued steps, a basis on the host, and peak memory."""

import dataclasses

import numpy as np
import pytest
import torch

from talweg.linalg import Approximation, LinearOperator
from talweg.linalg.extremes import compute_extreme_eigenpairs
from talweg.linalg.quadrature import run_lanczos, sample_lanczos_runs
from talweg.linalg.trace import estimate_trace
from talweg.linalg.warm_start import WarmStartEigensolver

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

OUTLIERS = [10.0, 9.0, 7.0, 7.0, 4.0]


def create_operator(size, **options):
    values = torch.linspace(-0.01, 0.02, size, device="cuda")
    values[: len(OUTLIERS)] = torch.tensor(OUTLIERS)
    return LinearOperator(values.mul, size, values.dtype, values.device, **options), values


@pytest.mark.parametrize("vector_count", [0, 6, 1000])
def test_results_do_not_depend_on_where_the_basis_is(vector_count):
    size = 100_000
    operator, values = create_operator(size, memory=vector_count * 4 * size)
    assert compute_extreme_eigenpairs(operator, 5).values == pytest.approx(OUTLIERS, rel=1e-4)
    for result in run_lanczos(operator, 40), sample_lanczos_runs(operator, 40, range(2)):
        assert result.runs[0].compute_rule()[0][:3] == pytest.approx(OUTLIERS[:3], rel=1e-4)
    total = estimate_trace(operator, [size]).total
    assert abs(total.value - float(values.sum())) <= 4 * total.error


@pytest.mark.parametrize("solve", [compute_extreme_eigenpairs, WarmStartEigensolver().solve])
def test_the_top_eigenpair_takes_five_vectors(solve):
    operator, _ = create_operator(50_000_000, memory=0)
    solve(operator)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    solve(operator)
    assert torch.cuda.max_memory_allocated() - before < 5.2 * operator.vector_bytes


def test_bfloat16_iterations_give_a_float32_result():
    operator, values = create_operator(100_000)
    rounded = values.bfloat16()
    approximation = Approximation(
        lambda vector: (rounded * vector.bfloat16()).float(), "bfloat16", "exact", 1e-2
    )
    operator = dataclasses.replace(operator, approximations=[approximation])
    result = compute_extreme_eigenpairs(operator)
    assert result.precision == "bfloat16"
    np.testing.assert_allclose(result.values, OUTLIERS[:1], rtol=1e-5)
