"""Transformers models as users load them, and the memory that their graphs keep."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import talweg
from talweg import memory
from talweg.hvp import validation
from talweg.hvp.rules.linear import Linear
from tests.curvature.reference import compute_relative_error, create_direction
from tests.hvp.reference import compute_reference_hvp, list_rule_names

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
CONFIGS = {
    "llama": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 9},
    "gpt2": {**SIZES, "bos_token_id": 0, "eos_token_id": 0},
    "gemma2": {**LLAMA, "attn_logit_softcapping": 0.01, "initializer_range": 0.3},
}


def create_model(name, attention="sdpa", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **{**CONFIGS[name], **options})
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def create_batch(batch_size=2, length=40, is_padded=True):
    tokens = torch.randint(50, (batch_size, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[-1, length - 7 * is_padded :] = 0
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def compute_expected(model, batch, vector):
    reference = copy.deepcopy(model).double().eval()
    reference.set_attn_implementation("eager")

    def compute_loss(model):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])

    return compute_reference_hvp(reference, compute_loss, vector)


@pytest.mark.parametrize(
    ("name", "attention", "rule_names"),
    [
        ("llama", "sdpa", {"Attention", "LinearCrossEntropy", "RMSNorm", "GatedElementwise"}),
        ("llama", "flex_attention", {"Attention"}),
        ("mistral", "eager", {"Attention"}),
        ("gpt2", "eager", {"Attention", "LinearCrossEntropy", "RecordedElementwise"}),
        # "sdpa" would drop the soft-capping, so validation rejects it.
        ("gemma2", "eager", {"Softmax", "RMSNorm", "LinearCrossEntropy"}),
    ],
)
def test_any_attention_implementation_with_checkpointing(name, attention, rule_names, all_rules):
    model, batch = create_model(name, attention), create_batch()
    model.gradient_checkpointing_enable()
    mode = "eval" if name == "gpt2" else "train"
    hessian = talweg.Hessian(talweg.Objective(model, [batch], mode=mode))
    vector = create_direction(hessian.shape[0])
    assert compute_relative_error(hessian @ vector, compute_expected(model, batch, vector)) < 2e-5
    assert rule_names <= list_rule_names(hessian)
    assert model.config._attn_implementation == attention


def measure_retained_bytes(hessian):
    hessian.loss()
    return sum(
        each.measure_retained_bytes() for each in hessian._engine._cache.linearizations.values()
    )


def test_the_graph_is_linear_in_the_length_and_keeps_no_logits():
    model = create_model("llama", vocab_size=16384, num_hidden_layers=1)
    sizes = [
        measure_retained_bytes(
            talweg.Hessian(talweg.Objective(model, [create_batch(1, length, False)]))
        )
        for length in (512, 1024)
    ]
    assert sizes[1] < 2.05 * sizes[0]
    # A quarter of the scores of one layer, and a sixteenth of the logits.
    assert sizes[1] < 4 * 1024**2


@pytest.mark.parametrize("are_targets_flat", [False, True])
def test_validation_runs_only_a_short_probe_unfused(are_targets_flat):
    model, lengths = create_model("llama"), []
    tokens = create_batch(2, 100)["input_ids"]
    labels = tokens.masked_fill(torch.arange(100) < 60, -100)

    def run_forward(model, batch):
        lengths.append(batch[0].shape[1])
        return model(batch[0]).logits.flatten(0, 1), batch[1].flatten()

    batch = tokens, labels.flatten() if are_targets_flat else labels
    assert talweg.Hessian(
        talweg.Objective(model, [batch], F.cross_entropy, forward=run_forward)
    ).tuned
    assert lengths == [100, 16, 16]


@pytest.mark.parametrize("is_rule_correct", [True, False])
def test_a_large_model_is_validated_by_one_blocks_variables(
    is_rule_correct, all_rules, monkeypatch
):
    monkeypatch.setattr(validation, "_MIN_SAMPLED_SIZE", 0)
    if not is_rule_correct:
        monkeypatch.setattr(Linear, "add_deferred_terms", lambda _, terms: terms)
    model, batch = create_model("llama", num_hidden_layers=3).bfloat16(), create_batch()
    hessian = talweg.Hessian(talweg.Objective(model, [batch]))
    names = validation.select_representatives(hessian._subset).parameters
    assert list(names) == [n for n in hessian.parameters if ".1." not in n and ".2." not in n]
    vector = create_direction(hessian.shape[0])
    assert compute_relative_error(hessian @ vector, compute_expected(model, batch, vector)) < 2e-5
    assert hessian.tuned == is_rule_correct


def test_a_frozen_bfloat16_base_gets_no_float32_copy():
    model = create_model("llama", hidden_size=256, intermediate_size=512).bfloat16()
    model.requires_grad_(False).model.layers[0].self_attn.k_proj.requires_grad_()
    batch = create_batch(1, 4, False)
    hessian = talweg.Hessian(talweg.Objective(model, [batch]))
    vector = create_direction(hessian.shape[0])
    assert compute_relative_error(hessian @ vector, compute_expected(model, batch, vector)) < 2e-5
    assert measure_retained_bytes(hessian) < sum(p.nbytes for p in model.parameters()) / 2


@pytest.mark.parametrize(("batch_size", "graph_bytes"), [(8, 1.5e6), (1, 1.5e6)])
def test_a_batch_that_does_not_fit_is_split_or_recomputed(batch_size, graph_bytes, monkeypatch):
    model = create_model("llama", num_hidden_layers=2 if batch_size > 1 else 12)
    batch = create_batch(batch_size)
    budget = memory.MemoryBudget(0, graph_bytes)
    monkeypatch.setattr(memory.MemoryBudget, "measure", lambda *_: budget)
    monkeypatch.setattr("talweg.hvp.fused.verify_against_autograd", lambda *_: True)
    hessian = talweg.Hessian(talweg.Objective(model, [batch]), method="exact")
    vector = create_direction(hessian.shape[0])
    assert compute_relative_error(hessian @ vector, compute_expected(model, batch, vector)) < 2e-5
    if batch_size > 1:
        assert len(hessian._engine._batches) > 1
    else:
        assert list_rule_names(hessian) >= {"Recompute"}


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_bfloat16_is_used_only_on_request_and_is_close(name, all_rules):
    model, batch = create_model(name), create_batch()
    objective = talweg.Objective(model, [batch])
    hessian = talweg.Hessian(objective, precision="bfloat16")
    vector = create_direction(hessian.shape[0])
    assert (
        1e-4
        < compute_relative_error(hessian @ vector, compute_expected(model, batch, vector))
        < 3e-2
    )
    assert "LinearCrossEntropy" in list_rule_names(hessian)
    assert talweg.eigenpairs(talweg.Hessian(objective), tolerance=0.1).precision == "highest"
