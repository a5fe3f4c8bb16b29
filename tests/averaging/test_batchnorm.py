import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from talweg import SWA, Averager, InputError, NonFiniteError, Objective
from talweg.averaging import refresh_batchnorm
from tests.averaging.training import (
    assert_identical,
    clone_state,
    compute_reference_statistics,
    create_batchnorm_mlp,
    create_examples,
    create_sgd,
    get_averaged_state,
    get_statistics,
    run_training_step,
    split_batches,
)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(sizes=st.lists(st.integers(1, 40), min_size=2, max_size=6), depth=st.integers(1, 5))
def test_any_batching_gives_the_statistics_of_one_batch(sizes, depth):
    model, (x, y) = create_batchnorm_mlp(depth, dropout=0.5), create_examples(sum(sizes))
    refresh_batchnorm(model, split_batches(x, y, sizes))
    assert_close(get_statistics(model), compute_reference_statistics(model, x))


def test_98_and_2_examples_give_the_moments_of_100():
    model, (x, y) = nn.BatchNorm1d(5).double(), create_examples()
    x[98:] += 10
    refresh_batchnorm(model, split_batches(x, y, [98, 2]))
    assert_close((model.running_var, model.running_mean), torch.var_mean(x, 0))


def test_deep_network_takes_one_pass_only_if_batches_are_homogeneous():
    model, (x, y) = create_batchnorm_mlp(depth=12), create_examples(4000)
    expected, calls = compute_reference_statistics(model, x), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    refresh_batchnorm(model, split_batches(x, y, 1000))
    assert len(calls) == 4
    assert_close(get_statistics(model), expected, rtol=0.02, atol=0.01)
    refresh_batchnorm(model, split_batches(x[y.argsort()], y, 1000))
    assert_close(get_statistics(model), expected)


def test_images_of_different_sizes_are_weighted_by_pixel_count():
    model, images = nn.BatchNorm2d(3), [torch.randn(2, 3, 4, 4), 3 + torch.randn(1, 3, 9, 2)]
    refresh_batchnorm(model, images)
    pixels = torch.cat([image.transpose(0, 1).flatten(1) for image in images], 1)
    assert_close((model.running_var, model.running_mean), torch.var_mean(pixels, 1))


class SiameseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.unused = nn.BatchNorm1d(5), nn.BatchNorm1d(5)

    def forward(self, left, right):
        return self.shared(left) + self.shared(input=right)


@pytest.mark.parametrize("kind", ["tuple", "mapping", "forward", "objective"])
def test_every_kind_of_batch_reaches_a_shared_layer(kind):
    model, left, right = SiameseModel(), torch.randn(10, 5), 2 + torch.randn(10, 5)
    pairs, options = split_batches(left, right, 4), {}
    batches = {
        "tuple": [(a, b, None) for a, b in pairs],
        "mapping": [{"left": a, "right": b, "labels": a} for a, b in pairs],
        "forward": pairs,
        "objective": Objective(model, pairs, forward=lambda m, batch: (m(*batch), None)),
    }[kind]
    if kind == "forward":
        options["forward"] = lambda m, batch: (m(*batch), None)
    refresh_batchnorm(model, batches, **options)
    assert_close(model.shared.running_var, torch.cat([left, right]).var(0))
    assert_identical(model.unused.running_var, torch.ones(5))


@pytest.mark.graphs
def test_graph_batches():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import BatchNorm

    model, graphs = BatchNorm(5), [Data(x=torch.randn(nodes, 5)) for nodes in (3, 8, 1)]
    batches = [Batch.from_data_list(graphs[:2]), Batch.from_data_list(graphs[2:])]
    with pytest.raises(InputError, match="forward="):
        Averager(model, SWA(), batchnorm_data=batches)
    averager = Averager(model, SWA(), batchnorm_data=batches, forward=lambda m, g: (m(g.x), g.y))
    nodes = torch.cat([graph.x for graph in graphs])
    assert_close(get_averaged_state(averager)["module.running_var"], nodes.var(0))


def test_infinite_loader_is_read_up_to_max_batches():
    model, counter = nn.BatchNorm1d(1), itertools.count()
    refresh_batchnorm(model, (torch.full((2, 1), float(n)) for n in counter))
    assert model.running_mean.item() == 24.5 and next(counter) == 50


@pytest.mark.parametrize("container", [list, lambda loader: loader], ids=["list", "loader"])
def test_sorted_data_is_sampled_over_its_whole_length(container):
    model, values = nn.BatchNorm1d(1), torch.arange(1000.0)[:, None]
    refresh_batchnorm(model, container(DataLoader(values, 4)), max_batches=10)
    assert model.running_mean.item() == pytest.approx(values.mean().item(), rel=0.01)
    assert model.running_var.item() == pytest.approx(values.var().item(), rel=0.02)


def test_stream_is_read_from_its_start():
    class Stream(IterableDataset):
        def __iter__(self):
            return (torch.tensor([float(index)]) for index in itertools.count())

    model = nn.BatchNorm1d(1)
    refresh_batchnorm(model, DataLoader(Stream(), 4), max_batches=5)
    assert model.running_mean.item() == 9.5


def generate_failing_batches():
    yield create_examples()
    raise OSError("The disk is gone.")


@pytest.mark.parametrize(
    ("batches", "error"),
    [
        (list, InputError),
        (generate_failing_batches, OSError),
        (lambda: [create_examples(1)], InputError),
        (lambda: create_examples(), InputError),
        (lambda: [create_examples(), (torch.zeros(4, 6).double(), None)], RuntimeError),
        (
            lambda: [create_examples(), (torch.full((4, 5), torch.nan).double(), None)],
            NonFiniteError,
        ),
    ],
)
def test_bad_data_is_an_error_and_changes_nothing(batches, error):
    model = create_batchnorm_mlp()
    run_training_step(model, create_sgd(model), 0)
    before = clone_state(model)
    with pytest.raises(error):
        refresh_batchnorm(model, batches())
    assert_identical(clone_state(model), before)
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())


def test_frozen_layer_is_kept_even_after_the_model_is_put_in_eval_mode():
    model, (x, y) = create_batchnorm_mlp(depth=2), create_examples()
    optimizer = create_sgd(model)
    averager = Averager(model, SWA(), batchnorm_data=split_batches(x, y, 30))
    model[1].eval().running_mean.fill_(0.25)
    run_training_step(model, optimizer, 0)
    averager.step()
    model.eval()
    with averager.applied():
        assert_identical(model[1].running_mean, torch.full((7,), 0.25).double())
        assert_close(model[5].running_var, model[:5](x).var(0))


def test_model_without_data_for_batchnorm_raises_immediately():
    model = create_batchnorm_mlp(depth=1)
    with pytest.raises(InputError, match="batchnorm_data"):
        Averager(model, SWA(1000))
    with pytest.raises(InputError, match="batchnorm_data"):
        Averager(model.eval(), SWA(1000))
    model.train()[1].eval()
    averager = Averager(model, SWA(1000))
    model.train()
    with pytest.raises(InputError, match="batchnorm_data"):
        averager.step()


def test_running_statistics_can_be_averaged_instead():
    model = nn.BatchNorm1d(1)
    averager = Averager(model, SWA(), refresh_batchnorm=False)
    model.running_mean.fill_(3)
    averager.step()
    assert get_averaged_state(averager)["running_mean"].item() == 1.5


def test_refreshing_from_the_training_loader_does_not_change_training():
    def train(averaging):
        model, generator = create_batchnorm_mlp(dropout=0.3), torch.Generator().manual_seed(3)
        loader = DataLoader(
            TensorDataset(*create_examples()), 25, shuffle=True, generator=generator
        )
        optimizer = create_sgd(model)
        averager = Averager(model, SWA(), batchnorm_data=loader) if averaging else None
        for x, y in itertools.chain(loader, loader):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if averager:
                averager.step()
                for _ in range(2):
                    with averager.applied():
                        assert_close(
                            get_statistics(model),
                            compute_reference_statistics(model, create_examples()[0]),
                        )
        return clone_state(model)

    assert_identical(train(True), train(False))
