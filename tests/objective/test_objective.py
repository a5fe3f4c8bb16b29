import functools
import itertools
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from talweg import InputError, Objective
from talweg.objective.materialization import materialize_batches
from tests.curvature.reference import create_small_data, create_small_net

model, (x, y) = create_small_net(), create_small_data(30)
padded = y.where(torch.arange(30) % 3 > 0, -100)
weights = torch.tensor([0.1, 1.0, 5.0], dtype=torch.float64)
LOSSES = [
    (F.cross_entropy, padded),
    (nn.CrossEntropyLoss(weights, label_smoothing=0.1), y),
    (functools.partial(F.cross_entropy, ignore_index=1), y),
    (lambda output, target: 2 * F.nll_loss(output.log_softmax(1), target, weights), padded),
    (nn.CrossEntropyLoss(weights), x[:, :3].softmax(1)),
    (nn.MSELoss(reduction="sum"), x[:, :3]),
    (lambda output, target: (output - target).abs().mean(), x[:, :3]),
]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(LOSSES), st.sets(st.integers(1, 29), max_size=5))
def test_the_value_does_not_depend_on_batching(case, boundaries):
    loss, target = case
    batches = list(
        zip(
            x.tensor_split(sorted(boundaries)), target.tensor_split(sorted(boundaries)), strict=True
        )
    )
    assert Objective(model, batches, loss).value() == pytest.approx(loss(model(x), target).item())


def test_count_weights_a_custom_loss():
    def compute_masked_mean(output, mask):
        return output[mask].mean()

    mask = y > 0
    batches = [(x[:25], mask[:25]), (x[25:], mask[25:])]
    actual = Objective(
        model, batches, compute_masked_mean, count=lambda batch: batch[1].sum()
    ).value()
    assert actual == pytest.approx(compute_masked_mean(model(x), mask).item())


class TwoInputs(nn.Module):
    def forward(self, left, right):
        return model(left + right)


class ModelWithLoss(nn.Module):
    def forward(self, inputs, labels):
        return {"loss": F.cross_entropy(model(inputs), labels)}


@pytest.mark.parametrize(
    ("module", "batch", "options"),
    [
        (TwoInputs(), ((x / 2, x / 2), y), {}),
        (TwoInputs(), [x / 2, x / 2, y], {}),
        (TwoInputs(), ({"left": x / 2, "right": x / 2}, y), {}),
        (TwoInputs(), {"left": x / 2, "right": x / 2, "labels": y}, {}),
        (ModelWithLoss(), {"inputs": x, "labels": y}, {"loss": None}),
        (nn.DataParallel(model), namedtuple("Pair", "x y")(x, y), {}),
        (model, range(30), {"forward": lambda model, index: (model(x[index]), y[index])}),
    ],
)
def test_batch_structures(module, batch, options):
    objective = Objective(module, [batch], **{"loss": F.cross_entropy, **options})
    assert objective.value() == pytest.approx(F.cross_entropy(model(x), y).item())


def test_an_iterator_is_reusable_even_if_it_reuses_its_buffer():
    def generate_batches():
        buffer = torch.empty_like(x[:10])
        for inputs, labels in zip(x.split(10), y.split(10), strict=True):
            yield buffer.copy_(inputs), labels

    objective = Objective(model, generate_batches(), F.cross_entropy)
    assert (
        objective.value() == objective.value() == pytest.approx(F.cross_entropy(model(x), y).item())
    )


def test_batches_over_the_budget_spill_to_disk():
    batches = materialize_batches(DataLoader(TensorDataset(x, y), 10), memory=500)
    assert [type(batch).__name__ for batch in batches._batches] == ["list", *2 * ["_SpilledBatch"]]
    assert torch.equal(torch.cat([inputs for inputs, _ in batches]), x)


@pytest.mark.filterwarnings("ignore:.*is multi-threaded")
def test_a_pass_in_the_middle_of_an_epoch_does_not_change_the_epoch():
    # Other start methods import torch again in each worker.
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(TensorDataset(x, y), 10, **workers)
    seen = []
    for inputs, _ in itertools.islice(loader, 5):
        seen.append(inputs)
        Objective(model, loader, F.cross_entropy).value()
    assert torch.equal(torch.cat(seen), x)


def test_train_mode_keeps_frozen_layers_frozen():
    normalized = nn.Sequential(model, nn.BatchNorm1d(3), nn.BatchNorm1d(3)).double()
    normalized[2].eval()
    actual = Objective(normalized, [(x, y)], F.cross_entropy, mode="train").value()
    assert actual == pytest.approx(F.cross_entropy(normalized(x), y).item())


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ((x, y), {}, "single batch"),
        ([], {}, "nothing to measure"),
        ([x], {}, "no target"),
        (["text"], {}, "Pass forward="),
        ([(x, y)], {"loss": None}, "has no loss"),
        ([(x, y)], {"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ([(x, y)], {"mode": "test"}, "'eval' or 'train'"),
        (itertools.repeat((x[:1], y[:1])), {}, "go on past 10,000"),
    ],
)
def test_bad_input_raises_input_error(batches, options, message):
    with pytest.raises(InputError, match=message):
        Objective(model, batches, **{"loss": F.cross_entropy, **options}).value()
