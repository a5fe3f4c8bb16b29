import logging

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import talweg
from talweg.hvp.capture import CapturedMatvec
from talweg.hvp.tape import record_tape
from tests.curvature.reference import (
    compute_dense_hessian,
    create_small_data,
    create_small_net,
    to_dense,
)

CPU = torch.device("cpu")


def test_a_replayed_hessian_is_the_dense_one(tuned):
    net, (x, y) = create_small_net(), create_small_data()
    batches = [(x[:13], y[:13]), (x[13:], y[13:])]
    hessian = talweg.Hessian(talweg.Objective(net, batches, F.cross_entropy))
    assert_close(to_dense(hessian), compute_dense_hessian(net, x, y))
    assert all(capture.is_verified for capture in hessian._engine._captures.values())
    assert hessian._engine._captures


def test_a_tape_leaves_out_what_is_fixed_or_unused():
    fixed, unused = torch.ones(3), torch.zeros(3)

    def matvec(vector):
        unused.add_(vector)
        return torch.zeros(3).add_(vector * fixed.exp())

    input_buffer = torch.ones(3)
    replay, result = record_tape(matvec, input_buffer)
    fixed.zero_()
    for value in 2.0, 5.0:
        input_buffer.fill_(value)
        replay()
        assert_close(result, torch.full((3,), value * torch.e))
    assert unused.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "matvec",
    [
        lambda vector: torch.from_numpy(2 * vector.numpy()),
        lambda vector: vector * 2 if vector.sum().item() else vector,
    ],
    ids=["NumPy", "item"],
)
def test_a_matvec_that_leaves_torch_is_never_replayed(matvec, caplog):
    replay = CapturedMatvec(CPU)
    replay.expect(100)
    with caplog.at_level(logging.INFO, "talweg"):
        for value in 1.0, 1.0, 1.0, 0.0, 3.0, 4.0:
            assert replay.multiply(matvec, torch.full((2,), value)).tolist() == [2 * value] * 2
    assert not replay.is_verified and "not replayed" in caplog.text
