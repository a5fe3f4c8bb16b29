"""HVPs on every kind of layer, against differences of the gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import talweg
from tests.curvature.reference import (
    compute_dense_gauss_newton,
    compute_difference_hvp,
    compute_relative_error,
    create_direction,
    to_dense,
)


class Wrapped(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, x):
        return self.run(x, *self.layers)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


def randomize_parameters(norm):
    """Away from the initial ones and zeros, which would hide a missing factor."""
    for tensor in [*norm.parameters(), *norm.buffers()]:
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def freeze(layer, *names):
    for name in names:
        getattr(layer, name).requires_grad_(False)
    return layer


def create_image_layers(*layers):
    return [nn.Unflatten(2, (2, 3)), nn.Conv2d(4, 4, 1), *layers]


def create_encoder(**options):
    return nn.TransformerEncoderLayer(6, 2, 8, 0.2, "gelu", batch_first=True, **options)


def attend(x, layer, **options):
    q, k, v = layer(x).unflatten(-1, (3, 2, 3)).permute(2, 0, 3, 1, 4)
    if options.get("enable_gqa"):
        k, v = k[:, :1], v[:, :1]
    return F.scaled_dot_product_attention(q, k, v, **options)


def create_recurrent_layer(kind):
    return Wrapped(lambda x, rnn: rnn(x)[0], kind(6, 3, 2, batch_first=True, bidirectional=True))


def create_checkpointed_layer(reentrant):
    def run(x, layer):
        # The reference's autograd.grad cannot pass a reentrant checkpoint.
        is_substitute = not isinstance(layer.weight, nn.Parameter)
        return checkpoint(layer, x.tanh(), use_reentrant=reentrant and is_substitute).tanh()

    return Wrapped(run, nn.Linear(6, 6))


def create_tied_layers():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return [first, nn.Tanh(), second]


MASK = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]).bool()
LAYERS = {
    "activations": lambda: [nn.GELU(), nn.SiLU(), nn.Mish(), nn.Sigmoid(), nn.GELU("tanh")],
    "in place": lambda: [nn.SiLU(True), nn.Linear(6, 6), nn.ReLU(True), nn.Hardswish()],
    "hardsigmoid": lambda: [nn.Hardsigmoid(), nn.Linear(6, 6), nn.Hardsigmoid(True)],
    "dropout": lambda: [nn.Dropout(0.3), nn.Tanh()],
    "layer norm": lambda: [
        randomize_parameters(nn.LayerNorm(6)),
        nn.LayerNorm(6, elementwise_affine=False),
    ],
    "frozen norm": lambda: [freeze(randomize_parameters(nn.LayerNorm(6)), "weight")],
    "other norms": lambda: [nn.RMSNorm(6), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True)],
    "group norm": lambda: [
        randomize_parameters(nn.GroupNorm(4, 4)),
        nn.GroupNorm(1, 4, affine=False),
        *create_image_layers(
            randomize_parameters(nn.GroupNorm(2, 4)),
            freeze(randomize_parameters(nn.GroupNorm(2, 4)), "weight"),
        ),
    ],
    "batch norm 1d": lambda: [
        randomize_parameters(nn.BatchNorm1d(4)),
        nn.Tanh(),
        nn.BatchNorm1d(4, affine=False),
    ],
    "conv and batch norm": lambda: create_image_layers(
        randomize_parameters(nn.BatchNorm2d(4)), nn.ReLU(), nn.MaxPool2d(2)
    ),
    "conv and view": lambda: create_image_layers(Wrapped(lambda x: x.view(len(x), -1))),
    "conv geometry": lambda: create_image_layers(
        nn.Tanh(),
        nn.ConvTranspose2d(4, 4, 3, 2, output_padding=1, groups=2),
        randomize_parameters(nn.BatchNorm2d(4)),
        nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=4, bias=False),
        nn.Conv2d(4, 2, (2, 3), (2, 1), 1, padding_mode="reflect"),
    ),
    "conv 1d": lambda: [nn.Conv1d(4, 3, 3), nn.Tanh(), freeze(nn.Conv1d(3, 3, 2), "weight")],
    "frozen weights": lambda: [freeze(nn.Linear(6, 6), "weight"), freeze(nn.Linear(6, 6), "bias")],
    "tied": create_tied_layers,
    "reused": lambda: [randomize_parameters(nn.LayerNorm(6)), nn.Tanh()] * 2,
    "unused": lambda: [Wrapped(lambda x, _: x.tanh(), nn.Linear(2, 2))],
    "transformer": lambda: [create_encoder(), create_encoder(norm_first=True)],
    "attention weights": lambda: [
        Wrapped(
            lambda x, heads: heads(x, x.flip(1), x)[0],
            nn.MultiheadAttention(6, 2, batch_first=True),
        )
    ],
    "causal": lambda: [Wrapped(lambda *a: attend(*a, is_causal=True), nn.Linear(6, 18))],
    "masked": lambda: [Wrapped(lambda *a: attend(*a, attn_mask=MASK, scale=0.7), nn.Linear(6, 18))],
    "grouped": lambda: [Wrapped(lambda *a: attend(*a, enable_gqa=True), nn.Linear(6, 18))],
    "lstm": lambda: [create_recurrent_layer(nn.LSTM)],
    "gru": lambda: [create_recurrent_layer(nn.GRU)],
    "weight norm": lambda: [parametrizations.weight_norm(nn.Linear(6, 6)), nn.Tanh()],
    "checkpoint": lambda: [create_checkpointed_layer(False), create_checkpointed_layer(True)],
    "custom function": lambda: [Wrapped(Cubed.apply)],
}


def build_model(name):
    torch.manual_seed(0)
    x, y = torch.randn(9, 4, 6), torch.tensor([0, 1, 2, -100, 1, 0, 2, 2, 1])
    model = nn.Sequential(nn.Linear(6, 6), *LAYERS[name](), nn.Flatten()).eval()
    model.append(nn.Linear(model(x).shape[1], 3))
    return model, x, y


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("name", LAYERS)
def test_hvps_agree_with_differences_of_the_gradient(name, mode, tuned):
    model, x, y = build_model(name)
    model.train(mode == "train")
    vector = create_direction(sum(p.numel() for p in model.parameters() if p.requires_grad))
    expected = compute_difference_hvp(model, lambda m: F.cross_entropy(m(x.double()), y), vector)
    for dtype, tolerance in ((torch.float32, 2e-5), (torch.float64, 1e-8)):
        objective = talweg.Objective(
            model.to(dtype), [(x.to(dtype), y)], F.cross_entropy, mode=mode
        )
        hessian = talweg.Hessian(objective)
        assert compute_relative_error(hessian @ vector, expected) < tolerance
        assert hessian.tuned == tuned


@pytest.mark.parametrize(
    "name", ["tied", "reused", "conv and batch norm", "group norm", "transformer", "weight norm"]
)
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_the_matrix_that_a_trace_samples_has_the_same_diagonal_and_less_beside_it(
    name, mode, tuned
):
    model, x, y = build_model(name)
    objective = talweg.Objective(model.double(), [(x.double(), y)], F.cross_entropy, mode=mode)
    hessian = talweg.Hessian(objective)
    full, sampled = to_dense(hessian), to_dense(hessian._with_same_diagonal())
    assert_close(sampled.diagonal(), full.diagonal())
    assert_close(sampled, sampled.T)
    assert sampled.norm() < full.norm()


@pytest.mark.parametrize("name", ["activations", "conv and batch norm", "transformer", "tied"])
def test_gauss_newton_is_the_dense_one(name, tuned):
    model, x, y = build_model(name)
    operator = talweg.GaussNewton(talweg.Objective(model, [(x, y)], F.cross_entropy))
    vector = create_direction(operator.shape[0])
    actual = operator @ vector
    assert operator.tuned == tuned
    assert (
        compute_relative_error(
            actual, compute_dense_gauss_newton(model.double(), x.double(), y) @ vector
        )
        < 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_get_float32_arithmetic(dtype, tuned):
    model, x, y = build_model("transformer")
    model.to(dtype).eval()
    x = x.to(dtype)
    objective = talweg.Objective(
        model, [(x, y)], F.cross_entropy, forward=lambda m, b: (m(b[0].to(dtype)), b[1])
    )
    hessian = talweg.Hessian(objective)
    vector = create_direction(hessian.shape[0])
    expected = compute_difference_hvp(model, lambda m: F.cross_entropy(m(x.double()), y), vector)
    assert (hessian @ vector).dtype == torch.float32
    assert compute_relative_error(hessian @ vector, expected) < 2e-5


def test_autocast_and_inference_mode_around_or_inside_change_nothing(tuned):
    model, x, y = build_model("layer norm")
    plain = talweg.Hessian(talweg.Objective(model, [(x, y)], F.cross_entropy))
    vector = create_direction(plain.shape[0])
    forward = torch.autocast("cpu")(lambda model, batch: (model(batch[0]), batch[1]))
    with torch.inference_mode(), torch.autocast("cpu"):
        objective = talweg.Objective(
            model, [(x.clone(), y.clone())], F.cross_entropy, forward=forward
        )
        actual = talweg.Hessian(objective) @ vector
        sharpness = talweg.eigenpairs(talweg.Hessian(objective)).values
    torch.testing.assert_close(actual, plain @ vector)
    torch.testing.assert_close(sharpness, talweg.eigenpairs(plain).values)


def test_a_loss_that_holds_gradients_of_the_model(tuned):
    model, x, _ = build_model("activations")
    model, x = model.double(), x.double()

    def compute_penalty(model, x=x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    hessian = talweg.Hessian(talweg.Objective(model, [x], forward=compute_penalty))
    vector = create_direction(hessian.shape[0])
    assert (
        compute_relative_error(
            hessian @ vector, compute_difference_hvp(model, compute_penalty, vector)
        )
        < 1e-8
    )


def test_sparse_embeddings_and_compiled_models():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Tanh(), nn.Linear(4, 3)).double()
    x, y = torch.tensor([0, 1, 1, 4]), torch.tensor([0, 2, 1, 1])
    vector = create_direction(35)
    expected = compute_difference_hvp(model, lambda m: F.cross_entropy(m(x), y), vector)
    model[2].compile()
    hessian = talweg.Hessian(talweg.Objective(torch.compile(model), [(x, y)], F.cross_entropy))
    assert compute_relative_error(hessian @ vector, expected) < 1e-8
