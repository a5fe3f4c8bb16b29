"""Curvature on real processes, against the one-process answer on the same batches."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import talweg
from talweg.distributed.communicator import Communicator
from talweg.linalg.basis import Basis
from talweg.memory import MemoryBudget
from tests.distributed.launch import launch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(7, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 5, 0.0, batch_first=True)
        self.mix = nn.Parameter(torch.randn(2, 3))
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 7)
        self.head.weight = self.embedding.weight
        self.block.linear1.weight.requires_grad_(False)
        self.double()

    def forward(self, tokens):
        mixed = self.block(self.embedding(tokens)).mT @ self.mix.T
        return self.head(self.norm(mixed.sum(2)))


def create_batches():
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(7, (30, 3), generator=generator)
    labels = torch.randint(7, (30,), generator=generator)
    labels[-2:] = -100
    return list(zip(*(t.split([14, 3, 11, 2]) for t in (tokens, labels)), strict=True))


def measure(model, batches):
    objective = talweg.Objective(model, batches, F.cross_entropy)
    hessian = talweg.Hessian(objective)
    spectrum, trace = talweg.spectrum(hessian, 6), talweg.trace(hessian, tolerance=0.5)
    in_train_mode = talweg.Hessian(objective.replace(mode="train"), memory=0)
    tracker = talweg.Tracker(objective, torch.optim.SGD(model.parameters(), 0.1), every=1)
    record = tracker.step()
    return {
        "loss": [objective.value(), hessian.loss()],
        "eigenvalues": talweg.eigenpairs(hessian, 2, tolerance=1e-2).values.tolist(),
        "spectrum": [*spectrum.values, spectrum.sane()],
        "trace": [trace.value, *(part.value for part in trace.by_layer.values())],
        "train": talweg.spectrum(in_train_mode, 3).values,
        "gauss newton": talweg.spectrum(talweg.GaussNewton(objective), 3).values,
        "reduced": talweg.spectrum(talweg.Hessian(objective, last_layers=2), 3).values,
        "tracked": [record["sharpness"], record["gradient_norm"]],
    }


def measure_batch_sharpness(model, batches):
    objective = talweg.Objective(model, batches, F.cross_entropy)
    return talweg.Tracker(objective, every=1, measures="batch_sharpness").step()["batch_sharpness"]


def capture_error_of_one_rank(model, batches, rank):
    calls = []

    def fail_late(*_):
        calls.append(1)
        if rank == 0 and len(calls) >= 6:
            raise MemoryError("on purpose")

    handle = model.block.register_forward_hook(fail_late)
    try:
        talweg.spectrum(talweg.Hessian(talweg.Objective(model, batches, F.cross_entropy), memory=0))
    except (MemoryError, talweg.TalwegError) as error:
        return str(error)
    finally:
        handle.remove()


def run_rank(rank, world_size):
    local_batches, result, widths = create_batches()[rank::world_size], {}, []
    allocate = Basis.__init__
    Basis.__init__ = lambda self, m, *args: widths.append(m.size) or allocate(self, m, *args)

    model = nn.parallel.DistributedDataParallel(Net())
    result["ddp error"] = capture_error_of_one_rank(model.module, local_batches, rank)
    result["basis width"] = widths[0]
    result["ddp"] = measure(model, local_batches)
    result["batch sharpness"] = measure_batch_sharpness(model, local_batches)
    imbalanced = talweg.Hessian(
        talweg.Objective(model, [] if rank else create_batches(), F.cross_entropy)
    )
    pairs = talweg.eigenpairs(imbalanced)
    result["vectors"] = pairs.vectors, imbalanced @ pairs.vectors
    model.module.mix.data += rank
    with pytest.raises(talweg.InputError, match="different weights"):
        imbalanced.loss()

    model, mesh = Net(), init_device_mesh("cpu", (world_size,))
    for module in (model.block, model):
        fully_shard(module, mesh=mesh)
    with torch.no_grad():
        model.eval()(local_batches[0][0])
    result["fsdp error"] = capture_error_of_one_rank(model, local_batches, rank)
    result["fsdp"] = measure(model, local_batches)
    result["peak gathered"] = measure_peak_gathered_elements(model, local_batches)
    result["differences"] = measure_differences(model, local_batches)
    # FSDP2's local_batches hooks are back.
    F.cross_entropy(model(local_batches[0][0]), local_batches[0][1]).backward()
    assert model.mix.grad.full_tensor().abs().sum() > 0
    return result


def measure_differences(model, batches):
    """Return the error against the exact HVP, and whether FSDP2's hooks computed it."""
    objective = talweg.Objective(model, batches, F.cross_entropy)
    hessian = talweg.Hessian(objective)
    # Only one rank lacks the memory for an exact HVP, and all must switch together.
    budget = MemoryBudget(0, 1e9 if Communicator().rank else 1)
    with mock.patch.object(MemoryBudget, "measure", return_value=budget):
        hessian.loss()
    before = [parameter.to_local().clone() for parameter in model.parameters()]
    vector = talweg.Hessian(objective).gradient()
    actual, expected = hessian @ vector, talweg.Hessian(objective) @ vector
    assert_close([parameter.to_local() for parameter in model.parameters()], before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    return float(
        (actual - expected).norm() / expected.norm()
    ), hessian._engine._cache.backend._uses_fsdp_hooks


def measure_peak_gathered_elements(model, batches):
    from torch.multiprocessing.reductions import StorageWeakRef

    all_gather_rows, live_tensors, peaks = Communicator.all_gather_rows, [], []

    def record_gather(self, part, rows):
        gathered = all_gather_rows(self, part, rows)
        live_tensors[:] = [pair for pair in live_tensors if not pair[0].expired()]
        live_tensors.append((StorageWeakRef(gathered.untyped_storage()), gathered.numel()))
        peaks.append(sum(size for _, size in live_tensors))
        return gathered

    Communicator.all_gather_rows = record_gather
    talweg.spectrum(talweg.Hessian(talweg.Objective(model, batches, F.cross_entropy)), 2)
    return max(peaks)


@pytest.fixture(scope="module", params=[2, 3])
def results(request):
    return launch(run_rank, request.param, seconds=300)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_results_equal_one_process(results, kind, monkeypatch):
    if kind == "fsdp":
        # Its trace samples the full Hessian, so only the same sampling gives the same digits.
        monkeypatch.setattr(talweg.Hessian, "_with_same_diagonal", lambda self: self)
    for name, expected in measure(Net(), create_batches()).items():
        for result in results:
            # The tracker promises 1%, and a start vector that depends on nothing is not its goal.
            tolerance = 1e-2 if name == "tracked" else 1e-7
            np.testing.assert_allclose(result[kind][name], expected, tolerance, 1e-10, err_msg=name)


def test_finite_differences_run_through_the_hooks_of_fsdp2(results):
    for error, uses_hooks in (result["differences"] for result in results):
        assert error < 1e-6 and uses_hooks


def test_batch_sharpness_is_over_all_the_ranks_batches(results):
    expected = measure_batch_sharpness(Net(), create_batches()[:-1])
    assert [result["batch sharpness"] for result in results] == [pytest.approx(expected)] * len(
        results
    )


def test_ranks_without_data_get_full_vectors(results):
    hessian = talweg.Hessian(talweg.Objective(Net(), create_batches(), F.cross_entropy))
    expected = talweg.eigenpairs(hessian).vectors
    for result in results:
        assert_close(result["vectors"], (expected, hessian @ expected))


def test_no_rank_holds_a_full_basis_or_all_the_weights(results):
    size = sum(p.numel() for p in Net().parameters() if p.requires_grad)
    assert sum(result["basis width"] for result in results) == size
    assert max(result["basis width"] for result in results) == -(-size // len(results))
    # The largest layer and its tangent, and the small matrix that the model transposes.
    assert max(result["peak gathered"] for result in results) <= 2 * 60 + 2 * 6 * 3 < size


@pytest.mark.parametrize("kind", ["ddp error", "fsdp error"])
def test_an_error_on_one_rank_ends_the_call_on_all(results, kind):
    errors = [result[kind] for result in results]
    assert errors.pop(0) == "on purpose"
    assert set(errors) == {"Rank 0 failed with MemoryError: on purpose"}
