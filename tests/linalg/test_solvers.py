import dataclasses
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from talweg.errors import CapacityError, ConvergenceError, DerivativeError, NonFiniteError
from talweg.linalg import LinearOperator, lanczos
from talweg.linalg.extremes import compute_extreme_eigenpairs
from talweg.linalg.operator import create_generator
from talweg.linalg.quadrature import tridiagonalize
from tests.linalg.operators import create_diagonal, create_spectrum


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    groups=st.lists(st.tuples(st.floats(-60, 60), st.integers(1, 4)), min_size=1, max_size=8),
    bulk=st.sampled_from([0, 3, 500]),
    top=st.integers(0, 10),
    bottom=st.integers(0, 3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    vectors=st.sampled_from([0, 1000]),
    seed=st.integers(0, 100),
)
def test_extremes_with_repeated_eigenvalues(groups, bulk, top, bottom, dtype, vectors, seed):
    exact = create_spectrum(
        [round(value, 2) for value, copies in groups for _ in range(copies)], bulk
    )
    if not 0 < top + bottom <= len(exact):
        top, bottom = 1, 0
    operator = create_diagonal(exact, dtype, memory=vectors * 8 * len(exact))
    actual = compute_extreme_eigenpairs(operator, top, bottom, seed=seed)
    expected = [*exact[:top], *exact[len(exact) - bottom :]]
    scale = np.abs(exact).max()
    np.testing.assert_allclose(actual.values, expected, rtol=2e-3, atol=2e-6 * scale)
    columns = actual.vectors.double().numpy()
    np.testing.assert_allclose(columns.T @ columns, np.eye(top + bottom), atol=1e-4)
    residuals = np.linalg.norm((exact[:, None] - actual.values) * columns, axis=0)
    np.testing.assert_allclose(residuals, actual.residuals, atol=1e-5 * scale)


def test_a_copy_that_is_partly_in_the_space_already_is_found():
    operator = create_diagonal([1, 1, 0, 0, -1, -2, -2, -6, -6], memory=0)
    for seed in range(30):
        assert compute_extreme_eigenpairs(operator, 2, seed=seed).values == pytest.approx(
            [1, 1], 1e-3
        )


def test_sharpness_is_the_largest_signed_value():
    assert compute_extreme_eigenpairs(
        create_diagonal(create_spectrum([5, -80]))
    ).values == pytest.approx([5], 1e-3)


def test_a_warm_start_on_the_second_eigenvector_still_finds_the_top():
    operator, second = create_diagonal(create_spectrum([10.2, 10, 7])), torch.eye(2, 3003)[1]
    assert compute_extreme_eigenpairs(operator, start=second).values == pytest.approx([10.2], 1e-3)


def test_a_solver_that_does_not_converge_raises():
    with pytest.raises(ConvergenceError, match="after 5 products"):
        compute_extreme_eigenpairs(create_diagonal(np.linspace(0, 1, 999)), max_products=5)


def test_asymmetry_and_nan_are_errors():
    with pytest.raises(DerivativeError, match="not symmetric"):
        tridiagonalize(
            LinearOperator.from_dense(torch.rand(30, 30, generator=create_generator(0))), 10
        )
    with pytest.raises(NonFiniteError):
        tridiagonalize(create_diagonal([1, np.nan]), 2)


def test_a_long_run_has_no_ghosts():
    values = tridiagonalize(create_diagonal(create_spectrum([1000, 100, 10])), 100).compute_rule()[
        0
    ]
    np.testing.assert_allclose(values[:4], create_spectrum([1000, 100, 10])[:4], rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-8)])
def test_a_basis_on_disk_gives_the_same_values(dtype, tolerance):
    operator = create_diagonal(create_spectrum([40, 20, 9, 5, 3]), dtype)
    expected = tridiagonalize(operator, 100).compute_rule()[0]
    actual = tridiagonalize(dataclasses.replace(operator, memory=10 * operator.vector_bytes), 100)
    np.testing.assert_allclose(actual.compute_rule()[0], expected, atol=tolerance)


def test_a_basis_on_disk_stays_orthogonal_beside_a_narrow_bulk():
    exact = [10, 9, 7, 4, *np.linspace(0.02, -0.01, 50_000)]
    values = tridiagonalize(create_diagonal(exact, memory=0), 30).compute_rule()[0]
    np.testing.assert_allclose(values[:5], exact[:5], atol=1e-3)


def test_a_basis_larger_than_the_disk_raises_before_any_matvec(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    operator = LinearOperator(None, 82 * 10**6, torch.float32, torch.device("cpu"), memory=0)
    with pytest.raises(CapacityError, match=r"33\.1 GB.*fewer steps"):
        tridiagonalize(operator, 100)


@pytest.mark.parametrize("values", [create_spectrum([9, 9, 4]), [3] * 20 + [1] * 5 + [0] * 20])
def test_steps_queued_as_on_a_gpu_give_the_same_answer(values, monkeypatch):
    monkeypatch.setattr(lanczos.Lanczos, "_can_queue", True)
    np.testing.assert_allclose(
        compute_extreme_eigenpairs(create_diagonal(values), 3).values, values[:3], 1e-3
    )
    assert tridiagonalize(create_diagonal(values), 30).compute_rule()[0][0] == pytest.approx(
        values[0]
    )


def test_inner_products_stay_accurate_on_long_vectors():
    operator = LinearOperator(None, 30_000_000, torch.float32, torch.device("cpu"))
    assert float(operator.norm(torch.full((operator.size,), 0.1))) ** 2 == pytest.approx(
        3e5, rel=1e-4
    )


def test_a_start_nearly_orthogonal_to_the_top_eigenvector_still_finds_it():
    values = torch.cat([torch.tensor([1.05, 1, 0.6, 0.5]), torch.linspace(-0.01, 0.05, 96)])
    operator = LinearOperator.from_dense(values.diag())
    actual = [compute_extreme_eigenpairs(operator, seed=seed).values[0] for seed in range(1000)]
    assert actual == pytest.approx([1.05] * 1000, rel=1e-3)
