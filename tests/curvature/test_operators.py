import copy
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.sparse.linalg import eigsh
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import talweg
from talweg import memory as memory_module
from talweg.hvp import state, substitutions, validation
from talweg.hvp.rules import activation
from talweg.hvp.rules.dispatcher import RuleDispatcher
from talweg.objective.batches import PROBE_BATCH_SIZE
from tests.curvature.reference import (
    OnceDifferentiableSine,
    Sine,
    compute_dense_gauss_newton,
    compute_dense_hessian,
    create_direction,
    create_small_data,
    create_small_net,
    to_dense,
)


@pytest.fixture
def net():
    return create_small_net()


x, y = create_small_data(100)


def create_hessian(model, batches=None, loss=F.cross_entropy, mode=None, **options):
    batches = [(x, y)] if batches is None else batches
    return talweg.Hessian(talweg.Objective(model, batches, loss, mode=mode), **options)


@pytest.mark.parametrize("memory", [None, 1e5, 0])
def test_uneven_batches_give_the_one_batch_matrices_in_any_memory(net, memory):
    split = [(x[:90], y[:90]), (x[90:98], y[90:98]), (x[98:], y[98:])]
    objective = talweg.Objective(net, split, F.cross_entropy)
    assert_close(
        to_dense(talweg.Hessian(objective, memory=memory)), compute_dense_hessian(net, x, y)
    )
    assert_close(
        to_dense(talweg.GaussNewton(objective, memory=memory)),
        compute_dense_gauss_newton(net, x, y),
    )


def test_graphs_are_kept_within_the_budget(net):
    calls = []
    net.register_forward_hook(lambda *_: calls.append(1))
    rebuilt = []
    for memory in (None, 1e5, 0):
        operator = create_hessian(
            net,
            list(zip(x.split(10), y.split(10), strict=True)),
            memory=memory / 2 if memory else memory,
        )
        with operator.hold():
            operator.loss()
            calls.clear()
            operator @ torch.ones(66, 3)
        rebuilt.append(len(calls))
    assert rebuilt[0] == 0 < rebuilt[1] < rebuilt[2] == 10


def test_a_tight_budget_is_filled_by_what_graphs_really_take(tuned):
    torch.manual_seed(0)
    blocks = [(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(*sum(blocks, ()), nn.Linear(32, 32), nn.GELU(), nn.Flatten())
    batches = [(torch.randn(200, 8, 40), torch.randint(3, (200,))) for _ in range(20)]
    budget = 4e7
    operator = create_hessian(model, batches, memory=budget)
    with torch.profiler.profile(profile_memory=True) as profile:
        operator @ torch.ones(operator.shape[0], 3)
    still_allocated = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    assert budget / 3 < still_allocated < budget


def test_a_batch_of_padding_has_zero_weight(net, tuned):
    padding = torch.full((4,), -100)
    assert_close(
        to_dense(create_hessian(net, [(x[:4], padding), (x, y)])), compute_dense_hessian(net, x, y)
    )


@pytest.mark.parametrize("memory", [None, 0])
def test_shuffling_augmentation_and_dropout_give_one_matrix(memory):
    model = nn.Sequential(create_small_net(), nn.Dropout(0.5))

    def augment(rows):
        inputs, labels = torch.utils.data.default_collate(rows)
        return inputs + torch.rand(1) + random.random() + np.random.rand(), labels

    loader = DataLoader(TensorDataset(x, y), 32, shuffle=True, collate_fn=augment)
    operator = create_hessian(model, loader, mode="train", memory=memory)
    columns = torch.stack([operator @ column for column in torch.eye(66)])
    assert_close(columns, columns.T)
    assert not torch.allclose(columns, to_dense(create_hessian(model, loader)))


def test_it_follows_the_weights_and_the_data(net):
    inputs = x.clone()
    operator = create_hessian(net, [(inputs, y)])
    to_dense(operator)
    net[0].weight.data.neg_()
    assert_close(to_dense(operator), compute_dense_hessian(net, x, y))
    net.load_state_dict(create_small_net(5).state_dict(), assign=True)
    assert_close(to_dense(operator), compute_dense_hessian(net, x, y))
    inputs *= 2
    assert_close(to_dense(operator), compute_dense_hessian(net, 2 * x, y))


def test_a_penalty_on_parameters_held_from_outside_counts(net):
    parameters = list(net.parameters())

    def compute_penalized_loss(output, target):
        return (
            F.cross_entropy(output, target)
            + torch.cat([p.view(-1) for p in parameters]).square().sum()
        )

    assert_close(
        to_dense(create_hessian(net, loss=compute_penalized_loss)),
        compute_dense_hessian(net, x, y) + 2 * torch.eye(66),
    )


def test_loss_gradient_and_scipy(net):
    operator = create_hessian(net)
    loss = F.cross_entropy(net(x), y)
    assert operator.loss() == pytest.approx(loss.item())
    expected = torch.cat([g.view(-1) for g in torch.autograd.grad(loss, net.parameters())])
    assert_close(operator.gradient(), expected)
    assert_close(talweg.GaussNewton(operator.objective).gradient(), expected)
    top = eigsh(operator.to_scipy(), 2, which="LA")[0]
    np.testing.assert_allclose(top, torch.linalg.eigvalsh(compute_dense_hessian(net, x, y))[-2:])


def test_params_picks_a_block_in_the_order_given(net):
    indices = [*range(63, 66), *range(42)]
    expected = compute_dense_hessian(net, x, y)[indices][:, indices]
    assert_close(to_dense(create_hessian(net, params=[net[2].bias, net[0]])), expected)
    assert_close(to_dense(create_hessian(net, params=["2.bias", "0"])), expected)


class OutOfOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.spare, self.first = nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(5, 4)
        self.middle = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

    def forward(self, x):
        output = self.head(self.middle(self.first(x).tanh()).tanh())
        self.spare(output)
        return output


def test_last_layers_go_by_execution_and_run_the_earlier_ones_once():
    model = OutOfOrder().double()
    operator = create_hessian(model, last_layers=2)
    assert list(operator.layers) == ["head", "middle"]
    rows = []
    model.first.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    talweg.spectrum(operator, 20)
    assert sum(count for count in rows if count > PROBE_BATCH_SIZE) == 100
    assert_close(to_dense(operator), to_dense(create_hessian(model, params=["head", "middle"])))


def test_a_tied_head_is_measured_with_the_embedding_fixed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(3, 4), nn.Tanh(), nn.Linear(4, 3, bias=False)).double()
    model[2].weight = model[0].weight
    head = copy.deepcopy(model[2])
    expected = compute_dense_hessian(head, model[:2](y.flip(0)).detach(), y)
    assert_close(to_dense(create_hessian(model, [(y.flip(0), y)], last_layers=1)), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_measuring_changes_nothing(fails, tuned):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(5, 4)), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)
    ).double()
    model[2].eval()
    model[3].bias.requires_grad_(False)
    F.cross_entropy(model(x), y).backward()
    hooked = []
    model[3].weight.register_hook(hooked.append)
    generator = torch.Generator()
    loader = DataLoader(TensorDataset(x, y), 50, shuffle=True, generator=generator)

    def capture_state():
        tensors = [*model.parameters(), *model.buffers(), model[0].weight]
        return (
            [(id(t), t._version, t.requires_grad, t.tolist()) for t in tensors],
            [p.grad.tolist() for p in model.parameters() if p.requires_grad],
            [m.training for m in model.modules()],
            (torch.get_rng_state().tolist(), generator.get_state().tolist()),
            (random.getstate(), np.random.get_state()[1].tolist()),
            (torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.conv.fp32_precision),
            (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()),
        )

    before = capture_state()
    operator = create_hessian(
        model, loader, (lambda *_: 1 / 0) if fails else F.cross_entropy, "train"
    )
    if fails:
        with pytest.raises(ZeroDivisionError):
            talweg.spectrum(operator, 5)
    else:
        talweg.spectrum(operator, 5)
    assert capture_state() == before
    assert not hooked


def test_a_wrong_rule_is_caught_and_autograd_is_used(net, monkeypatch, caplog):
    monkeypatch.setattr(RuleDispatcher, "should_apply", lambda *_: True)
    operator = create_hessian(net)
    assert operator.tuned
    monkeypatch.setattr(activation.Elementwise, "hvp", lambda self, output_tangent, x: (x * 0,))
    with caplog.at_level(logging.INFO, "talweg"):
        assert_close(to_dense(create_hessian(copy.deepcopy(net))), compute_dense_hessian(net, x, y))
    assert "differs from plain double backward" in caplog.text
    # An operator that passed once is checked again as the weights move on.
    for _ in range(state._BUILDS_BETWEEN_VALIDATIONS):
        net[0].bias.data += 1e-3
        operator.loss()
    assert not operator.tuned


def test_rounding_across_a_kink_does_not_disable_the_rules(monkeypatch):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 200), nn.ReLU(), nn.Linear(200, 3)).double()
    net[0].bias.data[0] = -net[0].weight.data[0, 0]
    batch = torch.ones(2, 1, dtype=torch.float64), torch.tensor([0, 1])
    exact, before = activation.ReLU.forward, copy.deepcopy(net.state_dict())

    def round_up(ctx, x, inplace):
        return exact(ctx, x + 1e-16, inplace)

    monkeypatch.setattr(RuleDispatcher, "should_apply", lambda *_: True)
    monkeypatch.setattr(activation.ReLU, "forward", round_up)
    operator = create_hessian(net, [batch])
    assert operator.tuned
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    vector = create_direction(operator.shape[0], torch.float64)
    actual = operator @ vector
    monkeypatch.setattr(validation, "_PERTURBATION_COUNT", 0)
    assert not create_hessian(copy.deepcopy(net), [batch]).tuned
    # The HVP is that of the weights as they are, on the side of the kink that rounding chose.
    net[0].bias.data[0] += 1e-12
    assert_close(actual, compute_dense_hessian(net, *batch) @ vector)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (Sine.apply, "Sine has no second derivative"),
        (OnceDifferentiableSine.apply, "OnceDifferentiableSine has no second derivative"),
        (
            lambda z: F.embedding_bag(torch.arange(len(z))[:, None].expand(-1, 2), z),
            "no second derivative for _embedding_bag",
        ),
    ],
)
def test_an_operation_without_a_second_derivative_is_named(net, operation, message):
    def loss(output, target):
        return F.cross_entropy(operation(output), target)

    with pytest.raises(talweg.DerivativeError, match=message):
        talweg.eigenpairs(create_hessian(net, loss=loss, method="exact"))


def test_a_wrong_double_backward_shows_as_asymmetry(net, monkeypatch):
    monkeypatch.delitem(substitutions.SUBSTITUTIONS, torch._weight_norm)
    nn.utils.parametrizations.weight_norm(net[0])
    with pytest.raises(talweg.DerivativeError, match="not symmetric"):
        talweg.eigenpairs(create_hessian(net))


def test_jobs_that_cannot_fit_are_refused_with_their_size(net, monkeypatch):
    monkeypatch.setattr(memory_module, "get_free_memory", lambda _: 2_950)
    with pytest.raises(talweg.CapacityError, match=r"one batch needs more .* GB.*smaller batches"):
        talweg.spectrum(create_hessian(net, method="exact"))
    monkeypatch.setattr(memory_module, "get_free_memory", lambda _: 100)
    with pytest.raises(talweg.CapacityError, match=r"66 parameters needs .* last_layers"):
        talweg.spectrum(create_hessian(net))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: create_hessian(net, []).loss(), "nothing to measure"),
        (lambda net: create_hessian(net, [], last_layers=1), "nothing to measure"),
        (lambda net: create_hessian(net, last_layers=3), "has 2 trainable layers"),
        (lambda net: create_hessian(net, last_layers=1, params=net), "not both"),
        (lambda net: create_hessian(net, params=[torch.ones(1)]), "not one of the model's"),
        (lambda net: create_hessian(net, params="head"), "named 'head'"),
        (lambda net: create_hessian(net.requires_grad_(False)), "no parameters"),
        (lambda net: create_hessian(net) @ create_direction(5), r"not \(66,\)"),
        (lambda net: talweg.Hessian(net), "takes an Objective"),
        (
            lambda net: talweg.GaussNewton(talweg.Objective(net, [(x, y)], F.nll_loss)).loss(),
            "would be zero",
        ),
    ],
)
def test_bad_input_is_named(net, call, message):
    with pytest.raises(talweg.InputError, match=message):
        call(net)


def test_nan_is_never_a_measurement(net, tuned):
    net[0].weight.data[0, 0] = torch.nan
    with pytest.raises(talweg.NonFiniteError, match="loss is nan"):
        talweg.eigenpairs(create_hessian(net))


def test_a_vector_unflattens_to_the_parameters_shapes():
    net = create_small_net()
    parts = create_hessian(net, [(x, y)]).unflatten(
        torch.nn.utils.parameters_to_vector(net.parameters())
    )
    torch.testing.assert_close(parts, dict(net.named_parameters()))
