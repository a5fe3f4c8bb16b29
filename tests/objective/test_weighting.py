"""Batch weights of custom losses, against the loss of all examples in one batch."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from talweg import InputError, Objective
from tests.distributed.launch import launch

torch.manual_seed(0)
model = nn.Linear(6, 4).double()
inputs, values = torch.randn(50, 6).double(), torch.randn(50, 4).double()
labels = torch.randint(4, (50,))
padded = labels.where(torch.rand(50) < torch.linspace(0.1, 1, 50), -100)
mask = padded >= 0


def create_batches(targets):
    return list(zip(inputs.split(20), targets.split(20), strict=True))


def compute_chunked_loss(output, target):
    chunks = zip(output.split(3), target.split(3), strict=True)
    return sum(F.cross_entropy(*chunk, reduction="sum") for chunk in chunks) / (target >= 0).sum()


def compute_opaque_loss(output, target, ignore_index=-100):
    """Like a fused kernel, it shows no reduction to torch."""
    is_counted = target != ignore_index
    terms = -output.log_softmax(1)[is_counted, target[is_counted]].numpy(force=True)
    return torch.tensor(terms.mean() if len(terms) else torch.nan)


def divide_in_place(output, target):
    loss = F.cross_entropy(output, target, reduction="sum")
    loss /= len(target)
    return loss


LOSSES = {
    "scaled sum": (lambda o, t: 0.5 * F.mse_loss(o, t, reduction="sum"), values),
    "manual sum": (lambda o, t: (o - t).square().sum() / 2, values),
    "multi-label sum": (nn.MultiLabelSoftMarginLoss(reduction="sum"), (values > 0).double()),
    "masked mean": (lambda o, t: o[t].square().mean(), mask),
    "sum over mask": (lambda o, t: (o[:, 0].square() * t).sum() / t.sum(), mask),
    "mean with zeros": (lambda o, t: F.cross_entropy(o, t, reduction="none").mean(), padded),
    "sum divided in place": (divide_in_place, padded),
    "chunked": (compute_chunked_loss, padded),
    "fused": (compute_opaque_loss, padded),
    "weight decay": (lambda o, t: F.cross_entropy(o, t) + model.weight.square().sum(), padded),
    "two means": (lambda o, t: F.cross_entropy(o, t) + F.mse_loss(o, 0 * o), labels),
}


@pytest.mark.parametrize("name", LOSSES)
def test_custom_losses_give_the_combined_batch_value(name):
    loss, targets = LOSSES[name]
    expected = loss(model(inputs), targets).item()
    assert Objective(model, create_batches(targets), loss).value() == pytest.approx(expected)

    def forward(model, batch):
        return loss(model(batch[0]), batch[1]), batch[1]

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), 20)
    assert Objective(model, loader, forward=forward).value() == pytest.approx(expected)


def test_the_main_term_sets_the_weights_beside_a_negligible_one():
    def loss(output, target):
        return F.cross_entropy(output, target) + 1e-5 * F.mse_loss(output, 0 * output)

    actual = Objective(model, create_batches(padded), loss).value()
    assert actual == pytest.approx(loss(model(inputs), padded).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (lambda o, t: F.cross_entropy(o, t) + F.mse_loss(o, 0 * o), padded),
        (lambda o, t: F.cross_entropy(o, t) + 0.1 * o.square().sum(), labels),
        (lambda o, t: compute_opaque_loss(o, t, ignore_index=0), padded.clamp(min=0)),
    ],
    ids=["terms with different counts", "a mean and a sum", "an unknown mask"],
)
def test_a_loss_without_a_verified_weighting_needs_count(loss, targets):
    batches = create_batches(targets)
    with pytest.raises(InputError, match="Pass count="):
        Objective(model, batches, loss).pinned()
    expected = sum(loss(model(x), y).item() for x, y in batches) / 3
    assert Objective(model, batches, loss, count=lambda _: 1).value() == pytest.approx(expected)
    assert Objective(model, batches[:1], loss).value() == loss(model(inputs[:20]), targets[:20])


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: 2 * F.cross_entropy(o @ t.T, torch.arange(len(o))),
        lambda o, t: F.mse_loss(o, t).sqrt(),
        lambda o, t: 1 - (o.sigmoid() * t.abs()).sum().sqrt() / (o.sigmoid() + 1).sum().sqrt(),
    ],
    ids=["contrastive", "root mean square", "ratio"],
)
def test_coupled_examples_keep_their_batches(loss):
    batches = create_batches(values)
    expected = sum(len(x) * loss(model(x), y).item() for x, y in batches) / 50
    assert Objective(model, batches, loss).value() == pytest.approx(expected)


def test_batches_that_cannot_be_split_are_verified_by_their_outputs_or_refused():
    graphs = [SimpleNamespace(x=x, y=y) for x, y in create_batches(values)]
    loss, _ = LOSSES["scaled sum"]
    objective = Objective(model, graphs, loss, forward=lambda m, graph: (m(graph.x), graph.y))
    assert objective.value() == pytest.approx(loss(model(inputs), values).item())
    with pytest.raises(InputError, match="cannot be combined"):
        Objective(model, graphs, forward=lambda m, graph: loss(m(graph.x), graph.y)).value()


def test_a_token_count_in_the_batch_is_not_taken_for_a_constant():
    def forward(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / batch[2]

    batches = [(x, y, int((y >= 0).sum())) for x, y in create_batches(padded)]
    expected = F.cross_entropy(model(inputs), padded).item()
    assert Objective(model, batches, forward=forward).value() == pytest.approx(expected)


def compute_distributed_values(rank, world_size):
    def compute_value(name, module):
        loss, targets = LOSSES[name]
        return Objective(module, create_batches(targets)[rank::world_size], loss).value()

    sharded = fully_shard(copy.deepcopy(model), mesh=init_device_mesh("cpu", (world_size,)))
    return [compute_value(name, m) for m in (model, sharded) for name in ("scaled sum", "chunked")]


def test_ranks_with_unequal_shards_agree_on_the_weighting():
    cases = LOSSES["scaled sum"], LOSSES["chunked"]
    expected = [loss(model(inputs), targets).item() for loss, targets in cases] * 2
    assert launch(compute_distributed_values, 2) == [pytest.approx(expected)] * 2


@pytest.mark.parametrize("coefficient", [0.001, 0.5])
def test_a_router_loss_is_weighted_by_tokens(coefficient):
    import transformers  # Here, so that the ranks of the distributed test do not import it.

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    router = {"output_router_logits": True, "router_aux_loss_coef": coefficient}
    mixtral = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, **heads, **router)
    )
    tokens = torch.randint(20, (10, 8))
    is_token = torch.arange(8) < torch.randint(2, 9, (10, 1))
    columns = {
        "input_ids": tokens,
        "attention_mask": is_token,
        "labels": tokens.where(is_token, -100),
    }
    batches = [{k: v[part] for k, v in columns.items()} for part in (slice(6), slice(6, None))]
    actual = Objective(mixtral, batches).value()
    counts = [(batch["labels"][:, 1:] >= 0).sum() for batch in batches]
    total = sum(n * mixtral.eval()(**b).loss for n, b in zip(counts, batches, strict=True))
    assert actual == pytest.approx((total / sum(counts)).item(), rel=1e-6)
