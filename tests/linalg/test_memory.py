"""How many vectors the solvers hold when the budget is zero, counted from live tensors."""

import dataclasses
import weakref

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from talweg.errors import DerivativeError
from talweg.linalg import Approximation, LinearOperator, basis
from talweg.linalg.extremes import compute_extreme_eigenpairs
from talweg.linalg.operator import create_generator
from talweg.linalg.quadrature import estimate_spectral_sum, run_lanczos, sample_lanczos_runs
from talweg.linalg.warm_start import WarmStartEigensolver
from tests.linalg.operators import create_diagonal, create_spectrum

SIZE = 4000
VALUES = create_spectrum([10, 9.5, 7, 4, -20], SIZE - 5)


class VectorCounter(TorchFunctionMode):
    """The peak size of the tensors created in the mode, in vectors."""

    def __init__(self, *excluded):
        super().__init__()
        self.peak = 0
        self._excluded = {tensor.untyped_storage().data_ptr() for tensor in excluded}
        self._storages = weakref.WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            # A memory-mapped file is not resizable, and is off the device.
            if storage.resizable() and storage.data_ptr() not in self._excluded:
                self._storages.add(storage)
            self.peak = max(self.peak, sum(each.nbytes() // (4 * SIZE) for each in self._storages))
        return result


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Make a chunk a fraction of a vector, as it is in a large model."""
    monkeypatch.setattr(basis, "_MIN_CHUNK_COLUMNS", SIZE // 8)
    monkeypatch.setattr("talweg.linalg.operator._CHUNK_SIZE", SIZE // 8)


@pytest.fixture
def operator():
    return create_diagonal(VALUES, memory=0)


def test_the_counter_sees_a_full_basis(operator):
    with VectorCounter() as counter:
        compute_extreme_eigenpairs(dataclasses.replace(operator, memory=np.inf))
    assert counter.peak == 44


@pytest.mark.parametrize("variant", ["random start", "warm start", "bfloat16"])
def test_the_top_eigenpair_takes_five_vectors(operator, variant, monkeypatch):
    monkeypatch.setattr(basis, "_allocate_memory_map", None)
    start = torch.eye(2, SIZE)[1] if variant == "warm start" else None
    if variant == "bfloat16":
        rounded = torch.tensor(VALUES).bfloat16().float()
        approximation = Approximation(rounded.mul, "bfloat16", "exact", 1e-2)
        operator = dataclasses.replace(operator, approximations=[approximation])
    with VectorCounter() as counter:
        result = compute_extreme_eigenpairs(operator, start=start)
    assert counter.peak == 5
    assert result.values == pytest.approx([10], rel=1e-4)
    assert result.num_products < 100


def test_the_warm_start_solver_takes_five_vectors():
    operators = [create_diagonal(VALUES * (1 + step), memory=0) for step in range(3)]
    solver, results = WarmStartEigensolver(), []
    with VectorCounter() as counter:
        for operator in operators:
            top = solver.solve(operator)
            results.append((top.value, top.cosine))
            del top
    assert counter.peak == 5
    assert [value for value, _ in results] == pytest.approx([10, 20, 30], rel=1e-3)
    assert [cosine for _, cosine in results[1:]] == pytest.approx([1, 1], abs=0.01)


def test_the_warm_start_solver_adapts_to_a_changing_budget():
    solver = WarmStartEigensolver()
    signs = set()
    for vector_count in 100, 0, 20, 20, 0, 100:
        top = solver.solve(create_diagonal(VALUES, memory=vector_count * 4 * SIZE))
        assert top.value == pytest.approx(10, rel=1e-3)
        signs.add(round(float(top.vector[0])))
    assert len(signs) == 1


def test_a_spectrum_streams_its_basis(operator):
    with VectorCounter() as counter:
        values = run_lanczos(operator, 40).runs[0].compute_rule()[0]
    assert counter.peak <= 3
    np.testing.assert_allclose(values[:4], VALUES[:4], rtol=1e-4)


def test_a_density_stores_no_basis(operator, monkeypatch):
    monkeypatch.setattr(basis, "_allocate_memory_map", None)
    with VectorCounter() as counter:
        sample_lanczos_runs(operator, 10, range(2))
    assert counter.peak == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("outliers", [[1000, 100, 10], [40, 39.9, 9, 5, -30]])
def test_a_run_without_a_basis_has_no_ghosts(outliers, dtype):
    exact = create_spectrum(outliers)
    runs = sample_lanczos_runs(create_diagonal(exact, dtype, memory=0), 100, range(4)).runs
    for run in runs:
        for steps in range(50, 101, 5):
            values, weights, _ = run.compute_rule(steps)
            np.testing.assert_allclose(values[np.abs(values) > 2], outliers, rtol=1e-4)
            assert weights.sum() == pytest.approx(1)
    assert len(runs[0].compute_rule()[0]) < 100

    def function(values):
        return np.abs(values) / (np.abs(values) + 4)

    actual = estimate_spectral_sum(runs, function)
    assert abs(actual.value - function(exact).sum()) <= 2 * actual.error < 0.5 * actual.value


def test_a_run_without_a_basis_accepts_a_narrow_bulk():
    exact = [10, 9, 7, 4, *np.linspace(0.02, -0.01, 50_000)]
    for run in sample_lanczos_runs(create_diagonal(exact, memory=0), 30, range(2)).runs:
        np.testing.assert_allclose(run.compute_rule()[0][:4], exact[:4], rtol=1e-4)


@pytest.mark.parametrize("values", [[0] * 50, [3] * 20 + [1] * 5 + [0] * 25])
def test_a_run_without_a_basis_survives_a_breakdown(values):
    for run in sample_lanczos_runs(create_diagonal(values, memory=0), 20, range(3)).runs:
        np.testing.assert_allclose(run.compute_rule()[0], np.unique(values)[::-1], atol=1e-5)


def test_a_run_without_a_basis_detects_asymmetry():
    operator = LinearOperator.from_dense(torch.rand(30, 30, generator=create_generator(0)))
    with pytest.raises(DerivativeError, match="not symmetric"):
        sample_lanczos_runs(dataclasses.replace(operator, memory=0), 10, range(2))


def test_large_eigenvectors_come_from_a_small_basis_without_a_copy(operator, monkeypatch):
    monkeypatch.setattr(basis, "MIN_MAPPED_BYTES", 0)
    monkeypatch.setattr("talweg.linalg.extremes._MAX_CPU_BASIS_BYTES", 0)
    with VectorCounter() as counter:
        pairs = compute_extreme_eigenpairs(dataclasses.replace(operator, memory=np.inf), top=4)
    np.testing.assert_allclose(pairs.values, [10, 9.5, 7, 4], rtol=1e-5)
    for value, vector in zip(pairs.values, pairs.vectors.T, strict=True):
        assert (operator.matvec(vector) - value * vector).norm() < 1.01e-3 * value
    assert pairs.vectors.untyped_storage().nbytes() == 4 * operator.vector_bytes
    # A basis of 2·4 + 2 vectors, and four for the search.
    assert counter.peak <= 14
