import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import talweg
from tests.curvature.reference import (
    compute_dense_hessian,
    create_small_data,
    create_small_net,
    to_dense,
)

SIZES = [7, 7, 6]


def split_batches(x, y):
    return list(zip(x.split(SIZES), y.split(SIZES), strict=True))


def count_graphs(hessian):
    return len(hessian._engine._cache.linearizations)


def test_small_batches_run_as_one(tuned):
    net, (x, y) = create_small_net(), create_small_data()
    hessian = talweg.Hessian(talweg.Objective(net, split_batches(x, y), F.cross_entropy))
    assert_close(to_dense(hessian), compute_dense_hessian(net, x, y))
    assert count_graphs(hessian) == 1


def add_small_penalty(output, target):
    return F.cross_entropy(output, target) + 1e-10 * output.square().sum()


@pytest.mark.parametrize(
    ("layer", "loss"),
    [
        (nn.BatchNorm1d(3, track_running_stats=False).double(), F.cross_entropy),
        (nn.Softmax(0), F.cross_entropy),
        (nn.Identity(), lambda z, _: F.cross_entropy(z @ z.T, torch.arange(len(z)))),
        (nn.Identity(), add_small_penalty),
    ],
    ids=["batch statistics", "examples that compete", "contrastive", "a penalty that is a sum"],
)
def test_batches_that_are_part_of_the_function_stay_apart(layer, loss):
    net, batches = create_small_net().append(layer), split_batches(*create_small_data())
    hessian = talweg.Hessian(talweg.Objective(net, batches, loss))
    expected = sum(len(x) * compute_dense_hessian(net, x, y, loss) for x, y in batches) / sum(SIZES)
    assert_close(to_dense(hessian), expected)
    assert count_graphs(hessian) == 3


def test_batches_added_after_the_first_use_are_not_concatenated_unverified():
    net, all_batches = create_small_net().append(nn.Softmax(0)), split_batches(*create_small_data())
    batches = all_batches[:1]
    hessian = talweg.Hessian(talweg.Objective(net, batches, F.cross_entropy))
    hessian.loss()
    batches += all_batches[1:]
    expected = sum(len(x) * compute_dense_hessian(net, x, y) for x, y in all_batches) / sum(SIZES)
    assert_close(to_dense(hessian), expected)
