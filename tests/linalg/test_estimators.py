"""Over many seeds, two errors must cover the exact value about 95% of the time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from talweg.curvature.measures import compute_effective_dimension
from talweg.errors import ConvergenceError
from talweg.linalg import LinearOperator
from talweg.linalg.lanczos import Lanczos
from talweg.linalg.quadrature import estimate_spectral_sum, tridiagonalize
from talweg.linalg.trace import estimate_trace
from talweg.linalg.tridiagonal import Tridiagonal
from tests.curvature.reference import compute_dense_hessian, create_small_data, create_small_net
from tests.linalg.operators import create_diagonal


@pytest.fixture(scope="module")
def dense():
    net, (x, y) = create_small_net(widths=(20, 24, 10, 5)), create_small_data(200, 20, 5)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(30):
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return compute_dense_hessian(net, x, y).float()


def compute_coverage(estimates, exact):
    return np.mean([abs(actual.value - exact) <= 2 * actual.error for actual in estimates])


def test_errors_of_the_trace_and_its_blocks(dense):
    operator, blocks = LinearOperator.from_dense(dense), [504, len(dense) - 504]
    actual = [estimate_trace(operator, blocks, tolerance=0.03, seed=seed) for seed in range(150)]
    assert 0.9 <= compute_coverage([each.total for each in actual], float(dense.trace())) <= 0.99
    assert (
        0.9
        <= compute_coverage([each.blocks[0] for each in actual], float(dense[:504, :504].trace()))
        <= 0.99
    )
    assert all(each.total.error <= 0.03 * each.total.value for each in actual)


@pytest.mark.parametrize("steps", [20, 60])
def test_errors_of_a_spectral_sum_cover_the_quadrature_too(dense, steps):
    operator, exact = (
        LinearOperator.from_dense(dense),
        torch.linalg.eigvalsh(dense.double()).numpy(),
    )

    def sane(values):
        return compute_effective_dimension(np.abs(values), 0.1 * np.sort(np.abs(exact))[-2])

    runs = [tridiagonalize(operator, steps, seed) for seed in range(240)]
    actual = [estimate_spectral_sum(runs[i : i + 4], sane) for i in range(0, 240, 4)]
    assert compute_coverage(actual, sane(exact).sum()) >= 0.9
    # The stated errors must not be far larger than the actual ones.
    rms_error = np.sqrt(np.mean([(each.value - sane(exact).sum()) ** 2 for each in actual]))
    assert np.median([each.error for each in actual]) < 3 * rms_error


def test_unconverged_trace_raises(dense):
    with pytest.raises(ConvergenceError, match="The trace is"):
        estimate_trace(
            LinearOperator.from_dense(dense), [len(dense)], tolerance=1e-5, max_products=40
        )


def test_many_eigenvalues_below_the_rounding_error_still_count():
    values = torch.cat([torch.tensor([100.0, 50.0]), torch.full((100_000,), 2e-5)])
    runs = [tridiagonalize(create_diagonal(values), 3, seed) for seed in range(2)]
    actual = estimate_spectral_sum(runs, lambda nodes: nodes * (nodes < 1))
    assert actual.value == pytest.approx(2, rel=0.05)


def test_the_error_covers_a_bulk_that_is_too_narrow_to_resolve():
    # A weighted start represents 2e8 eigenvalues, without sampling error.
    ranks = np.unique(np.geomspace(1, 1e8, 300).astype(int))
    values = np.concatenate([100 / ranks[:-1] + 3e-5, -20 / ranks[:-1] - 3e-5])
    counts = np.tile(np.diff(ranks), 2)
    space = Lanczos(create_diagonal(values, torch.float64), torch.tensor(counts**0.5), capacity=101)
    space.run()
    diagonal, off_diagonal = space.projected.diagonal()[:-1], space.projected.diagonal(-1)
    runs = [Tridiagonal(diagonal, off_diagonal, counts.sum(), 1e-16)] * 2
    magnitudes = estimate_spectral_sum(runs, np.abs)
    expected = counts @ np.abs(values)
    assert 0.2 * expected < expected - magnitudes.value < 2 * magnitudes.error
    assert estimate_spectral_sum(runs, np.square).error < 1e-6 * counts @ values**2
