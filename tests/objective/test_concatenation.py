import pytest
import torch
import torch.nn.functional as F
from torch import nn

from talweg import Objective
from talweg.objective.concatenation import (
    are_examples_independent,
    concatenate_verified,
    split_verified,
)

torch.manual_seed(0)
inputs, labels = torch.randn(96, 6), torch.randint(4, (96,))
batches = list(zip(inputs.split(16), labels.split(16), strict=True))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden):
        return self.function(hidden)


def create_objective(*layers, loss=F.cross_entropy, mode=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), *layers, nn.Linear(8, 4))
    return Objective(model, batches, loss, mode=mode)


def test_independent_batches_are_concatenated_in_order_within_the_memory():
    objective = create_objective(nn.Tanh(), nn.BatchNorm1d(8))
    assert are_examples_independent(objective, batches)
    (merged,) = concatenate_verified(objective, batches)
    torch.testing.assert_close(merged, (inputs, labels))
    merged = concatenate_verified(objective, batches, memory=7000)
    assert [len(batch[1]) for batch in merged] == [32, 32, 32]
    assert concatenate_verified(objective, batches, memory=100) is batches


def test_only_neighbours_with_one_signature_are_concatenated():
    sequences = [{"input": torch.full((2, n), i + 0.0)} for i, n in enumerate([3, 3, 5, 3, 3])]

    def forward(model, batch):
        return model(batch["input"][:, :1]), batch["input"][:, :1]

    objective = Objective(nn.Linear(1, 1), sequences, F.mse_loss, forward=forward)
    merged = concatenate_verified(objective, sequences)
    assert [batch["input"][::2, 0].tolist() for batch in merged] == [[0, 1], [2], [3, 4]]


def test_decisions_are_reused_for_the_same_shapes_only():
    batch_sizes, decisions = [], {}
    objective = create_objective(Apply(lambda h: batch_sizes.append(len(h)) or h))
    concatenate_verified(objective, batches[:2], decisions=decisions)
    batch_sizes.clear()
    assert len(concatenate_verified(objective, batches[2:4], decisions=decisions)) == 1
    assert not batch_sizes
    concatenate_verified(objective, batches, decisions=decisions)
    assert max(batch_sizes) == 96


COUPLINGS = {
    "batch statistics": lambda: nn.BatchNorm1d(8),
    "softmax over examples": lambda: nn.Softmax(0),
    "capacity above the probe size": lambda: Apply(
        lambda h: h * (torch.arange(len(h)) < 90)[:, None]
    ),
    "fixed batch size": lambda: Apply(lambda h: h.view(16, 8)),
}


@pytest.mark.parametrize("has_zero_head", [False, True])
@pytest.mark.parametrize("name", COUPLINGS)
def test_coupled_examples_are_neither_concatenated_nor_split(name, has_zero_head):
    objective = create_objective(COUPLINGS[name](), mode="train")
    if has_zero_head:
        nn.init.zeros_(objective.model[-1].weight)
    assert concatenate_verified(objective, batches) is batches
    assert split_verified(objective, (inputs, labels), 2) is None
    assert not are_examples_independent(objective, [(inputs, labels)])
    assert bool(objective.model[-1].weight.any()) != has_zero_head


def test_routing_below_its_capacity_is_not_concatenated():
    objective = create_objective(Apply(lambda h: h * ((h > 0).cumsum(0) < 90)))
    assert concatenate_verified(objective, batches) is batches
    assert not are_examples_independent(objective, batches)


def test_dropout_allows_splitting_but_not_concatenation():
    attention = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)
    drop_path = Apply(lambda h: h * h.new_empty(len(h), 1).bernoulli_(0.8))
    layers = nn.Dropout(), drop_path, nn.Unflatten(1, (2, 4)), attention, nn.Flatten()
    objective = create_objective(*layers, mode="train")
    assert [len(y) for _, y in split_verified(objective, (inputs, labels), 5)] == [20, *4 * [19]]
    assert concatenate_verified(objective, batches) is batches
    assert split_verified(objective, (inputs[:1], labels[:1]), 2) is None


def test_the_parts_of_a_single_batch_get_verified_weights():
    objective = create_objective(loss=lambda o, t: 0.5 * F.cross_entropy(o, t, reduction="sum"))
    objective = objective.replace(batches=[(inputs, labels)])
    parts = split_verified(objective, (inputs, labels), 3)
    with objective.isolate_state():
        evaluations = [objective.evaluate(part) for part in parts]
    assert all(evaluation.summed for evaluation in evaluations)
    assert sum(e.loss.item() for e in evaluations) == pytest.approx(objective.value())
