"""The HVP engine on a GPU, against float64 double backward."""

import copy
import logging

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import talweg
from talweg.distributed.communicator import Communicator
from talweg.hvp import capture, selection
from tests.curvature.reference import (
    compute_dense_hessian,
    compute_relative_error,
    create_direction,
    create_small_data,
    create_small_net,
    to_dense,
)
from tests.hvp.reference import compute_reference_hvp, list_rule_names

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Masked(nn.Module):
    def forward(self, x):
        return x + x[x > 0].square().mean()


def create_small_hessian(model):
    x, y = (tensor.cuda() for tensor in create_small_data())
    hessian = talweg.Hessian(talweg.Objective(model.cuda(), [(x, y)], F.cross_entropy))
    return hessian, compute_dense_hessian(model, x, y)


def draw_random_numbers():
    return torch.randn(4, device="cuda"), F.dropout(torch.ones(64, device="cuda"))


def test_a_captured_hvp_is_the_dense_one():
    hessian, expected = create_small_hessian(create_small_net())
    assert_close(to_dense(hessian), expected)
    assert [each.is_verified for each in hessian._engine._captures.values()] == [True]


@pytest.mark.parametrize("is_detected", [True, False], ids=["detected", "capture fails"])
def test_a_model_that_cannot_be_captured_leaves_cuda_usable(is_detected, monkeypatch, caplog):
    if not is_detected:
        monkeypatch.setattr(capture, "_check_asynchronous", lambda *_: None)
    hessian, expected = create_small_hessian(create_small_net().append(Masked()))
    torch.manual_seed(0)
    expected_numbers = draw_random_numbers()
    torch.manual_seed(0)
    with caplog.at_level(logging.INFO, "talweg"):
        assert_close(to_dense(hessian), expected)
    assert ("synchronizes" if is_detected else "not replayed") in caplog.text
    assert_close(draw_random_numbers(), expected_numbers, rtol=0, atol=0)
    torch.cuda.empty_cache()
    test_a_captured_hvp_is_the_dense_one()


def create_language_model(name, is_padded):
    import transformers

    torch.manual_seed(0)
    options = {"intermediate_size": 256, "num_key_value_heads": 2} if name == "llama" else {}
    config = transformers.AutoConfig.for_model(
        name,
        vocab_size=8191,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).cuda().eval()
    tokens = torch.randint(8191, (2, 600), device="cuda")
    mask = torch.ones_like(tokens)
    mask[1, 600 - 100 * is_padded :] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_language_models_in_each_precision_and_method(name, is_padded):
    model, batch = create_language_model(name, is_padded)
    vector = create_direction(sum(p.numel() for p in model.parameters())).cuda()
    expected = compute_reference_hvp(
        copy.deepcopy(model).double(), lambda m: m(**batch).loss, vector
    )
    objective = talweg.Objective(model, [batch])
    for precision, tolerance in {"auto": 2e-5, "tf32": 3e-3, "bfloat16": 3e-2}.items():
        hessian = talweg.Hessian(objective, precision=precision)
        assert compute_relative_error(hessian @ vector, expected) < tolerance
        assert {"Attention", "LinearCrossEntropy"} <= list_rule_names(hessian)
    assert (
        compute_relative_error(
            talweg.Hessian(objective, method="finite_difference") @ vector, expected
        )
        < 2e-4
    )


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_approximate_iterations_meet_the_tolerance(mode, monkeypatch):
    monkeypatch.setattr(selection, "_MIN_APPROXIMATED_GRAPH_BYTES", 0)
    model, batch = create_language_model("gpt2", False)
    hessian = talweg.Hessian(talweg.Objective(model, [batch], mode=mode))
    pairs = talweg.eigenpairs(hessian, top=3)
    residuals = (hessian @ pairs.vectors - pairs.vectors * pairs.values).norm(dim=0)
    assert pairs.precision != "highest" and hessian.tuned
    assert (residuals <= 1.01e-3 * pairs.values).all()


def test_running_out_of_memory_makes_the_job_smaller():
    model, batch = create_language_model("llama", False)
    batch = {name: tensor.repeat(32, 1) for name, tensor in batch.items()}
    hessian = talweg.Hessian(talweg.Objective(model, [batch]))
    vector = create_direction(hessian.shape[0]).cuda()
    expected = hessian @ vector
    hessian.release()
    torch.cuda.empty_cache()
    # Free memory is unchanged, so only the allocator's error reveals this limit.
    limit = torch.cuda.memory_reserved() + 1.2e9
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        assert compute_relative_error(hessian @ vector, expected.double()) < 2e-5
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert hessian.tuned


def test_fsdp2_with_cpu_offload_under_nccl(tmp_path):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    model, (x, y) = create_small_net(), create_small_data()
    expected = compute_dense_hessian(model, x, y)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        assert_close(Communicator().all_gather_rows(x, len(x)), x)
        fully_shard(model, offload_policy=CPUOffloadPolicy())
        objective = talweg.Objective(model, [(x, y)], F.cross_entropy)
        assert_close(to_dense(talweg.Hessian(objective)), expected)
        averager = talweg.Averager(model, talweg.SWA(0, 1))
        averager.step()
        averager.save(tmp_path / "average.pt")
        assert_close(torch.load(tmp_path / "average.pt"), create_small_net().state_dict())
    finally:
        dist.destroy_process_group()
