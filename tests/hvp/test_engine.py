"""Stale graphs, custom Functions, finite differences, and running out of memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import talweg
from talweg.hvp import finite_difference, fused, validation
from talweg.hvp.engine import HVPEngine
from talweg.hvp.linearization import HessianLinearization
from tests.curvature.reference import (
    OnceDifferentiableSine,
    Sine,
    compute_dense_gauss_newton,
    compute_dense_hessian,
    compute_relative_error,
    create_direction,
    create_small_data,
    create_small_net,
    to_dense,
)
from tests.hvp.reference import compute_reference_hvp, list_rule_names

x, y = create_small_data(24)


def create_hessian(model, loss=F.cross_entropy, batches=((x, y),), mode=None, **options):
    return talweg.Hessian(talweg.Objective(model, list(batches), loss, mode=mode), **options)


def test_a_graph_follows_a_variable_in_a_closure():
    model, temperature = create_small_net(), 1.0

    def compute_loss(output, target):
        return F.cross_entropy(output / temperature, target)

    hessian = create_hessian(model, compute_loss)
    hessian.loss()
    temperature = 0.3
    assert_close(to_dense(hessian), compute_dense_hessian(model, x, y, compute_loss))


def test_a_graph_follows_a_permutation_that_keeps_the_loss():
    model = create_small_net()
    hessian = create_hessian(model)
    hessian.loss()
    for parameter, dim in ((model[0].weight, 0), (model[0].bias, 0), (model[2].weight, 1)):
        parameter.data.copy_(parameter.data.flip(dim))
    assert_close(to_dense(hessian), compute_dense_hessian(model, x, y))


def test_a_graph_follows_an_attribute_that_changes_only_the_derivatives():
    model = create_small_net()
    model.strength, anchor = 0.0, model[2].bias.detach().clone()

    def compute_loss(output, target):
        penalty = (model[2].bias - anchor).square().sum()
        return F.cross_entropy(output, target) + model.strength * penalty

    hessian = create_hessian(model, compute_loss)
    before = to_dense(hessian)
    model.strength = 2.0
    assert (to_dense(hessian) - before).trace() == pytest.approx(3 * 2 * 2.0)


def test_an_unchanged_graph_is_reused_and_a_model_is_validated_once(all_rules, monkeypatch):
    calls, verify = [], validation.verify_against_autograd
    monkeypatch.setattr(fused, "verify_against_autograd", lambda *a: calls.append(1) or verify(*a))
    model = create_small_net()
    hessian = create_hessian(model)
    hessian.loss()
    engine = hessian._engine
    hessian.gradient()
    assert hessian._engine is engine
    model[0].bias.data += 1
    assert create_hessian(model).tuned and len(calls) == 1


class Round(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (4 * x).round() / 4

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.is_unclipped = inputs[0].abs() < 0.5

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.is_unclipped


class OnceDifferentiableRound(Round):
    backward = staticmethod(torch.autograd.function.once_differentiable(Round.backward))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def create_net(function):
    return create_small_net(activation=lambda: Apply(function))


def test_a_straight_through_estimator_gives_the_hessian_at_the_rounded_values():
    model = create_net(Round.apply)
    assert_close(to_dense(create_hessian(model)), compute_dense_hessian(model, x, y))
    with pytest.raises(talweg.DerivativeError, match="not the derivative of the loss"):
        create_hessian(create_net(OnceDifferentiableRound.apply)).loss()


def test_a_function_is_checked_in_whichever_batch_it_first_runs():
    model = create_net(lambda z: Sine.apply(z) if len(z) == 9 else z.sin())
    batches = [(x[:15], y[:15]), (x[15:], y[15:])]
    loss = lambda output, target: 1.0 * F.cross_entropy(output, target)  # noqa: E731
    with pytest.raises(talweg.DerivativeError, match="Sine has no second derivative"):
        create_hessian(model, loss, batches, method="exact").loss()


def test_gauss_newton_needs_only_a_backward_that_is_linear():
    expected = compute_dense_gauss_newton(create_net(torch.sin), x, y)
    objective = talweg.Objective(create_net(Sine.apply), [(x, y)], F.cross_entropy)
    assert_close(to_dense(talweg.GaussNewton(objective)), expected)
    objective = objective.replace(model=create_net(OnceDifferentiableSine.apply))
    with pytest.raises(talweg.DerivativeError, match="OnceDifferentiableSine"):
        talweg.GaussNewton(objective).loss()


def sum_bags(z):
    return F.embedding_bag(torch.arange(len(z))[:, None], z.sin(), mode="sum")


@pytest.mark.parametrize(
    "function",
    [
        Sine.apply,
        sum_bags,
        lambda z: checkpoint(OnceDifferentiableSine.apply, z, use_reentrant=True),
    ],
    ids=["custom", "built in", "checkpointed"],
)
def test_finite_differences_serve_where_there_is_no_second_derivative(function):
    model = create_net(function).float()
    before = copy.deepcopy(model.state_dict())
    expected = compute_dense_hessian(create_net(torch.sin).float().double(), x.float().double(), y)
    hessian = create_hessian(model, batches=[(x.float(), y)])
    vector = create_direction(66)
    assert compute_relative_error(hessian @ vector, expected @ vector) < 1e-6
    pairs = talweg.eigenpairs(hessian)
    assert pairs.values.item() == pytest.approx(
        torch.linalg.eigvalsh(expected)[-1].item(), rel=1e-3
    )
    assert pairs.method == "finite_difference"
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_float32_differences_meet_their_tolerance_or_raise(monkeypatch):
    backend = finite_difference.FiniteDifferenceBackend
    monkeypatch.setattr(backend, "_try_float64", lambda *_: False)
    batches, vector = [(x.float(), y)], create_direction(66)
    hessian = create_hessian(
        create_small_net().float(), batches=batches, method="finite_difference"
    )
    assert (
        compute_relative_error(
            hessian @ vector, compute_dense_hessian(create_small_net(), x, y) @ vector
        )
        < 2e-4
    )
    kinked = create_small_net(activation=nn.ReLU).float()
    with pytest.raises(talweg.ConvergenceError, match="need float64"):
        create_hessian(kinked, batches=batches, method="finite_difference").loss()
    noisy = create_net(lambda z: z + (z.detach() * 1e7).sin() * 1e-4).float()
    with pytest.raises(talweg.TalwegError, match="Finite differences"):
        create_hessian(noisy, batches=batches, method="finite_difference") @ vector


def test_last_layers_of_a_model_with_a_fixed_batch_size(all_rules):
    model = create_net(lambda z: z.view(24, 7).tanh())
    hessian = create_hessian(model, last_layers=1)
    assert_close(to_dense(hessian), compute_dense_hessian(model, x, y)[42:, 42:])
    assert hessian.tuned


@pytest.mark.parametrize("method_name", ["__init__", "add_hvp"])
def test_an_out_of_memory_error_splits_the_batch_and_keeps_the_rules(
    method_name, all_rules, monkeypatch
):
    model, original = create_small_net(), getattr(HessianLinearization, method_name)
    hessian, failures = create_hessian(model), [torch.OutOfMemoryError()]

    def fail_once(*args):
        if failures:
            raise failures.pop()
        original(*args)

    monkeypatch.setattr(HessianLinearization, method_name, fail_once)
    assert_close(to_dense(hessian), compute_dense_hessian(model, x, y))
    assert hessian.tuned and len(hessian._engine._batches) == 2


def test_layers_with_batch_statistics_and_dropout_are_recomputed_exactly(all_rules):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.3))
        for width in (5, 7)
    ]
    model = nn.Sequential(*blocks, nn.Linear(7, 3)).double()
    before = copy.deepcopy(model.state_dict())
    hessian = create_hessian(model, mode="train")
    vector = create_direction(hessian.shape[0])
    with hessian.hold():
        expected = hessian @ vector
        HVPEngine._reduce_memory(hessian._engine)
        assert_close(hessian @ vector, expected)
    assert list_rule_names(hessian) == {"Recompute", "CrossEntropy"}
    assert_close(model.state_dict(), before, rtol=0, atol=0)


class QuantizedLinear(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.codes = nn.Buffer(torch.randint(-100, 100, (width, width), dtype=torch.int8))

    def forward(self, x):
        return F.linear(x, self.codes.to(x.dtype) / 1000)


class QuantizedMatmul(torch.autograd.Function):
    """As the kernels of bitsandbytes, its backward dequantizes the weight again."""

    @staticmethod
    def forward(ctx, x, codes):
        ctx.codes = codes
        return F.linear(x, codes.to(x.dtype) / 1000)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent @ (ctx.codes.to(cotangent.dtype) / 1000), None


class QuantizedKernelLinear(QuantizedLinear):
    def __init__(self, width, activation=torch.positive):
        super().__init__(width)
        self.activation = activation

    def forward(self, x):
        return self.activation(QuantizedMatmul.apply(x, self.codes))


def test_a_nonlinear_quantized_layer_keeps_its_curvature():
    model = create_small_net()
    model.insert(1, QuantizedKernelLinear(7, torch.sin))
    assert_close(to_dense(create_hessian(model)), compute_dense_hessian(model, x, y))


@pytest.mark.parametrize("layer_class", [QuantizedLinear, QuantizedKernelLinear])
def test_a_quantized_weight_is_not_kept_dequantized(layer_class):
    model = create_small_net(widths=(5, 200, 3))
    model.insert(1, layer_class(200))
    hessian = create_hessian(model, batches=[(x[:2], y[:2])])
    vector = create_direction(hessian.shape[0])
    expected = compute_reference_hvp(model, lambda m: F.cross_entropy(m(x[:2]), y[:2]), vector)
    assert_close(hessian @ vector, expected)
    assert hessian._engine._cache.linearizations[0].measure_retained_bytes() < 2 * 200**2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "precision must be one of"),
        ({"method": "fast"}, "method must be one of"),
        ({"precision": "bfloat16"}, "float64 model"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(talweg.InputError, match=message):
        create_hessian(create_small_net(), **options)


def create_bfloat16_case():
    """Return an operator whose HVP in bfloat16 is over 2% off, and its dense matrix."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(x.shape[1], 16), nn.Tanh(), nn.Linear(16, int(y.max()) + 1))
    with torch.no_grad():
        # A shift of all logits leaves the loss unchanged, and takes most of bfloat16's digits.
        model[2].bias += 100
    inputs = x.float()
    expected = compute_dense_hessian(copy.deepcopy(model).double(), inputs.double(), y)
    hessian = create_hessian(model, batches=[(inputs, y)], precision="bfloat16")
    vector = create_direction(len(expected))
    assert compute_relative_error(hessian @ vector, expected @ vector.double()) > 0.02
    return hessian, expected


def test_eigenpairs_in_a_named_precision_are_certified():
    hessian, expected = create_bfloat16_case()
    pairs = talweg.eigenpairs(hessian, top=3)
    values, vectors = pairs.values.double(), pairs.vectors.double()
    assert pairs.precision == "bfloat16"
    assert_close(values, torch.linalg.eigvalsh(expected).flip(0)[:3], rtol=1e-4, atol=0)
    assert ((expected @ vectors - vectors * values).norm(dim=0) <= 1.01e-3 * values).all()


def test_estimates_in_a_named_precision_cover_its_error():
    hessian, expected = create_bfloat16_case()
    eigenvalues = torch.linalg.eigvalsh(expected).numpy()
    spectrum, trace = talweg.spectrum(hessian, steps=30), talweg.trace(hessian)
    assert spectrum.precision == "bfloat16"
    distances = abs(spectrum.values[:, None] - eigenvalues).min(1)
    assert (distances <= spectrum.residuals + 1e-5).all()
    assert abs(trace.value - eigenvalues.sum()) <= 3 * trace.error + 1e-4


def test_a_named_precision_keeps_its_graph_and_a_float32_loss():
    hessian, _ = create_bfloat16_case()
    engine = hessian._engine
    assert hessian.loss() == pytest.approx(hessian.objective.value(), rel=1e-6)
    assert hessian._engine is engine
