"""Each rule against float64 double backward, on seeded random shapes and masks."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import talweg
from talweg.hvp.rules import attention, attention_blocks, cross_entropy, matmul
from tests.curvature.reference import (
    compute_relative_error,
    create_direction,
    create_small_data,
    create_small_net,
    to_dense,
)
from tests.hvp.reference import (
    Tensors,
    check_tensor_function,
    compute_reference_hvp,
    create_hessian,
    list_rule_names,
)

pytestmark = pytest.mark.usefixtures("all_rules")


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def create_mask(kind, batch_size, head_count, query_count, key_count):
    offsets = torch.arange(query_count)[:, None] - torch.arange(key_count)
    if kind == "boolean":
        mask = torch.rand(batch_size, head_count, query_count, key_count) < 0.6
        mask[0, 0, 1] = False
        return mask
    if kind == "padding":
        lengths = torch.randint(1, key_count + 1, (batch_size, 1, 1, 1))
        return torch.arange(key_count) < lengths
    if kind == "lowest finite":
        return (offsets < 1).double() * torch.finfo(torch.float64).min
    if kind == "additive":
        return draw(head_count, query_count, key_count)
    return (offsets >= 0) & (offsets < 3) if kind == "window" else None


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize(
    "kind", ["none", "causal", "boolean", "padding", "additive", "window", "lowest finite"]
)
def test_attention_on_random_shapes(kind, has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(attention.Attention, "_run_fused_kernel", lambda _: None)
    for seed in range(4):
        torch.manual_seed(seed)
        pick = random.Random(seed).randint
        batch_size, key_heads, group_size, width = pick(1, 3), pick(1, 3), pick(1, 2), pick(2, 4)
        query_count, key_count, head_count = pick(2, 9), pick(2, 9), key_heads * group_size
        options = {
            "attn_mask": create_mask(kind, batch_size, head_count, query_count, key_count),
            "is_causal": kind == "causal",
            "enable_gqa": group_size > 1,
            "scale": 0.7 if seed % 2 else None,
        }
        model = Tensors(
            lambda *inputs, options=options: (
                F.scaled_dot_product_attention(*inputs, **options).sin().sum()
            ),
            draw(batch_size, head_count, query_count, width),
            draw(batch_size, key_heads, key_count, width),
            draw(batch_size, key_heads, key_count, width + seed % 2),
        )
        model.tensors[seed % 3].requires_grad_(seed > 1)
        check_tensor_function(model, "Attention")


def test_regenerated_dropout_masks_give_the_derivative_of_the_gradient(monkeypatch):
    monkeypatch.setattr(attention_blocks, "_MAX_STORED_NOISE", 0)
    torch.manual_seed(0)
    model = Tensors(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, None, 0.4, True).sin().sum(),
        *(draw(2, 2, 7, 3) for _ in range(3)),
    )
    hessian = create_hessian(model)
    vector, center = (
        create_direction(hessian.shape[0]),
        nn.utils.parameters_to_vector(model.parameters()),
    )
    actual, gradients = hessian @ vector, []
    for step in (1e-6, -1e-6):
        nn.utils.vector_to_parameters(center + step * vector, model.parameters())
        gradients.append(hessian.gradient())
    assert compute_relative_error(actual, (gradients[0] - gradients[1]) / 2e-6) < 1e-7
    assert "Attention" in list_rule_names(hessian)


LAYOUTS = {
    "flattened": lambda logits, labels: (logits.view(-1, 7), labels.view(-1)),
    "shifted": lambda logits, labels: (
        logits[..., :-1, :].contiguous().view(-1, 7),
        labels[:, 1:].flatten(),
    ),
    "transposed": lambda logits, labels: (logits[:, :-1].mT, labels[:, 1:]),
    "selected": lambda logits, labels: (logits[labels > 1], labels[labels > 1]),
    "last token": lambda logits, labels: (logits[:, -1], labels[:, -1]),
    "scaled": lambda logits, labels: ((0.3 * logits / 2).mT, labels),
    "soft-capped": lambda logits, labels: ((torch.tanh(logits / 1.5) * 2.5).mT, labels),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing": 0.2, "reduction": "sum"}, {"weight": draw(7).exp()}],
    ids=["mean", "smoothed", "weighted"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_layer_is_fused_with_cross_entropy(layout, options, monkeypatch):
    monkeypatch.setitem(
        cross_entropy._ALIGNMENTS, "cpu", 4 if layout in ("flattened", "soft-capped") else 1
    )
    torch.manual_seed(0)
    tokens, labels = torch.randint(7, (2, 3, 7))
    labels[0, :4] = -100

    def compute_loss(embedding, bias):
        logits = F.linear(F.embedding(tokens, embedding).tanh(), embedding, bias)
        return F.cross_entropy(*LAYOUTS[layout](logits, labels), **options)

    check_tensor_function(Tensors(compute_loss, draw(7, 4), draw(7)), "LinearCrossEntropy")


@pytest.mark.parametrize(
    "transform",
    [
        lambda logits: logits.flip(1),
        lambda logits: logits[:, torch.tensor([1, 0, 2, 3, 4])],
        lambda logits: logits.mT,
        lambda logits: logits.mul_(2),
        lambda logits: logits[:, :4],
        lambda logits: logits.tanh().tanh(),
        lambda logits: logits * torch.arange(5),
        lambda logits: torch.div(2, logits.exp()),
    ],
    ids=[
        *("flipped", "classes permuted", "rows as classes", "scaled in place", "classes sliced"),
        *("capped twice", "scaled by class", "number first"),
    ],
)
def test_logits_that_were_changed_are_not_fused(transform):
    torch.manual_seed(0)
    labels = torch.randint(4, (5,))
    model = Tensors(
        lambda x, weight: F.cross_entropy(transform(F.linear(x, weight)), labels),
        *(draw(5, 3) for _ in range(2)),
    )
    check_tensor_function(model, "CrossEntropy")


def test_a_nonlinear_function_of_unreduced_losses():
    torch.manual_seed(0)
    labels = torch.tensor([0, 2, -100, 1, 1, 3])
    model = Tensors(
        lambda x, weight: F.cross_entropy(x @ weight, labels, reduction="none").square().sum(),
        draw(6, 3),
        draw(3, 4),
    )
    check_tensor_function(model, "LinearCrossEntropy")


@pytest.mark.parametrize(
    "gate",
    [
        lambda x, u: F.silu(x) * u,
        lambda x, u: u * F.gelu(x, approximate="tanh"),
        lambda x, u: x * x.sigmoid() + u,
        lambda x, u: (activated := x.tanh()) * u + activated,
        lambda x, u: x.sigmoid() * u.tanh(),
    ],
    ids=["SwiGLU", "GeGLU", "gated by itself", "activation reused", "two activations"],
)
def test_gated_activations_on_random_shapes(gate):
    for seed in range(3):
        torch.manual_seed(seed)
        shape = torch.randint(1, 5, (seed + 1,)).tolist()
        model = Tensors(lambda x, u: gate(x, u).sin().sum(), draw(*shape), draw(*shape))
        check_tensor_function(model, "GatedElementwise")


class HandWrittenNorm(nn.Module):
    def __init__(self, offset, is_centered=False):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.rand(7)), 1e-3
        self.offset, self.is_centered = offset, is_centered

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) if self.is_centered else x
        return (
            x
            * (x.pow(2).mean(-1, keepdim=True) + self.epsilon).rsqrt()
            * (self.weight + self.offset)
        )


class Activation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("create_layer", "rule_name", "is_applied"),
    [
        (lambda: HandWrittenNorm(0), "RMSNorm", True),
        (lambda: HandWrittenNorm(1), "RMSNorm", True),
        (lambda: HandWrittenNorm(0, is_centered=True), "RMSNorm", False),
        (lambda: Activation(lambda x: x * (1 + (x + x**3).tanh())), "RecordedElementwise", True),
        (lambda: Activation(lambda x: x * x.flip(1).tanh()), "RecordedElementwise", False),
    ],
)
def test_composite_modules_get_one_rule_only_if_they_match(create_layer, rule_name, is_applied):
    model, (x, y) = create_small_net(), create_small_data()
    model[1] = create_layer().double()
    hessian = talweg.Hessian(talweg.Objective(model, [(x, y)], F.cross_entropy))
    vector = create_direction(hessian.shape[0])
    expected = compute_reference_hvp(model, lambda m: F.cross_entropy(m(x), y), vector)
    assert_close(hessian @ vector, expected)
    assert hessian.tuned and (rule_name in list_rule_names(hessian)) == is_applied


def test_onednn_gives_the_same_matrix(monkeypatch):
    model, (x, y) = create_small_net().float(), create_small_data()
    objective = talweg.Objective(model, [(x.float(), y)], F.cross_entropy)
    expected = to_dense(talweg.Hessian(objective))
    monkeypatch.setattr(matmul, "_USE_ONEDNN", matmul.HAS_ONEDNN_LINEAR)
    monkeypatch.setattr(matmul, "_MIN_ONEDNN_MULTIPLICATIONS", 0)
    assert_close(to_dense(talweg.Hessian(objective)), expected)


@pytest.mark.parametrize("padding_index", [None, 0, -1])
@pytest.mark.parametrize("usage", ["plain", "tied", "computed"])
def test_embedding_on_random_indices(usage, padding_index):
    for seed, shape in enumerate([(), (9,), (3, 7)]):
        torch.manual_seed(seed)
        indices = torch.randint(4, shape)

        def compute_loss(table, indices=indices):
            source = table.tanh() if usage == "computed" else table
            rows = F.embedding(indices, source, padding_index)
            return (F.linear(rows, table) if usage == "tied" else rows).sin().sum().square()

        check_tensor_function(Tensors(compute_loss, draw(4, 3)), "Embedding")
