import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from talweg.linalg import LinearOperator
from talweg.linalg.warm_start import WarmStartEigensolver
from tests.dynamics.problems import create_matrix_with_spectrum
from tests.linalg.operators import create_diagonal


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dense_bulk", [False, True])
@pytest.mark.parametrize("drift", [0.0, 0.002])
def test_an_eigenvalue_that_overtakes_from_an_unrelated_direction_is_found(seed, dense_bulk, drift):
    generator = torch.Generator().manual_seed(0)
    bulk = torch.rand(2000, generator=generator) * (8 if dense_bulk else 0.5)
    solver = WarmStartEigensolver(seed)
    for step in range(120):
        values = torch.cat([torch.tensor([10.0, 8.0, 7.0]), bulk]) * (1 + drift * step)
        values[100] = min(0.3 * step, 14)
        values[200] = 20 * (70 <= step < 110)
        values[300] = 0.8 * max(step - 80, 0)
        assert solver.solve(create_diagonal(values)).value == pytest.approx(
            values.max().item(), rel=0.01
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rate", [0.02, 0.05, 0.1])
def test_top_eigenvalue_is_tracked_through_a_slow_crossing(seed, rate):
    generator = torch.Generator().manual_seed(seed)
    bulk, solver = 4 * torch.rand(500, generator=generator), WarmStartEigensolver(seed)
    for step in range(-20, 25):
        noisy = bulk * (1 + 0.01 * torch.randn(len(bulk), generator=generator))
        values = torch.cat([torch.tensor([10, 10 + rate * step, 6]), noisy])
        assert solver.solve(create_diagonal(values)).value == pytest.approx(
            values.max().item(), rel=0.01
        )


def test_slow_crossing_is_tracked_above_other_close_eigenvalues():
    generator = torch.Generator().manual_seed(5)
    # These draws make a case in which a second start needs more than four steps.
    torch.rand(8, generator=generator)
    bulk, solver = 6.642 * torch.rand(1000, generator=generator), WarmStartEigensolver(5)
    for step in range(100):
        noisy = bulk * (1 + 0.00583 * torch.randn(len(bulk), generator=generator))
        second_value = 10 + 0.00896 * (step - 59.45)
        values = torch.cat([torch.tensor([10, second_value, 7.379, 8.281]), noisy])
        assert solver.solve(create_diagonal(values)).value == pytest.approx(
            max(second_value, 10), rel=0.002
        )


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(1, 60), st.integers(0, 1000), st.sampled_from([0.01, 0.1, 1.0]))
@example(60, 674, 1.0)
@example(60, 50, 0.3)
@example(60, 25, 0.1)
def test_tracks_a_path_between_two_matrices(size, seed, rate):
    values = torch.randn(2, size, generator=torch.Generator().manual_seed(seed)) ** 3
    first, second = (
        create_matrix_with_spectrum(values[0], seed),
        create_matrix_with_spectrum(values[1], seed + 1),
    )
    solver, previous = WarmStartEigensolver(), None
    for step in range(25):
        angle = torch.tensor(rate * step)
        dense = angle.cos() * first + angle.sin() * second
        top = solver.solve(LinearOperator.from_dense(dense))
        assert top.value == pytest.approx(float(torch.linalg.eigvalsh(dense)[-1]), rel=0.01)
        if previous is not None:
            assert top.cosine == pytest.approx(float(previous @ top.vector))
        previous = top.vector


def test_a_slow_change_takes_fewer_products_than_cold_solves():
    values = torch.cat([torch.tensor([10.0]), torch.linspace(-3, 6, 100)])
    first, second = create_matrix_with_spectrum(values, 0), create_matrix_with_spectrum(values, 1)
    warm, cold = WarmStartEigensolver(), 0
    for step in range(40):
        operator = LinearOperator.from_dense(first + 1e-4 * step * second)
        warm.solve(operator)
        (fresh := WarmStartEigensolver()).solve(operator)
        cold += fresh.num_products
    assert warm.num_products < min(0.6 * cold, 3 * 40)


@pytest.mark.parametrize("values", [[0.0, 0.0, 0.0], [-1.0, -5.0], [1.0, -50.0, 0.5], [2.0]])
def test_the_top_is_the_largest_signed_value(values):
    solver = WarmStartEigensolver()
    for _ in range(25):
        top = solver.solve(create_diagonal(torch.tensor(values)))
        assert top.value == pytest.approx(max(values), abs=1e-3)
        assert float(top.vector.norm()) == pytest.approx(1)
