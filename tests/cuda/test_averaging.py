"""Averaging on a CUDA device, against the same computation on the CPU."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from talweg import EMA, PSWA, SWA, Averager, PowerEMA, Window, reconstruct_ema

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:.*NaN or an infinity", "ignore:Synchronization debug mode"),
]

RULES = [SWA(), EMA(0.9), EMA(lambda step: step / 20), PowerEMA(), Window(3), PSWA(0, 99)]


@contextmanager
def forbid_host_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def create_model(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.LayerNorm(300), nn.Linear(300, 7)).to(dtype)
    model.register_buffer("counter", torch.tensor(0))
    return model


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_average_equals_cpu_average_without_host_synchronization(rule, dtype, device, tmp_path):
    reference, model = create_model(dtype), create_model(dtype).cuda()
    expected = Averager(reference, rule)
    actual = Averager(model, rule, device=device, run=tmp_path)
    for value in (1, torch.nan, 6e4, torch.inf, -torch.inf, 2, 3):
        for parameter in reference.parameters():
            parameter.data.normal_()
        reference[0].weight.data[-1, -1] = value
        reference.counter += 1
        model.load_state_dict(reference.state_dict())
        expected.step()
        with forbid_host_synchronization():
            actual.step()
    assert (actual.num_samples, actual.num_skipped) == (expected.num_samples, 3)
    # The devices round differently, and one sample is 6e4.
    assert_close(actual.average(), expected.average(), rtol=1e-4, atol=1e-5)


def test_half_precision_model_of_several_batches_is_averaged_in_float32():
    model = nn.Sequential(nn.Linear(5000, 5001), nn.Linear(999, 99)).to("cuda", torch.bfloat16)
    averager, samples = Averager(model, SWA(1)), []
    for _ in range(3):
        samples.append({name: x.normal_().float().cpu() for name, x in model.state_dict().items()})
        averager.step()
    expected = {name: sum(sample[name] for sample in samples) / 3 for name in samples[0]}
    assert_close(averager.average(), expected)


@pytest.mark.parametrize("free_bytes", [0, 2**30])
def test_offloaded_sample_has_the_weights_of_its_step_and_does_not_wait_for_the_device(
    free_bytes, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 2**30))
    model = nn.Linear(4096, 4096, bias=False, device="cuda")
    averager = Averager(model, SWA(1), device="cpu")
    operand = torch.zeros(8192, 8192, device="cuda")
    for step in range(1, 6):
        model.weight.data.fill_(step)
        for _ in range(5):
            operand @ operand
        queued_work = torch.cuda.current_stream().record_event()
        averager.step()
        # The first two samples allocate page-locked memory, which may block.
        assert step <= 2 or not queued_work.query()
        model.weight.data.fill_(torch.nan)
    assert_close(averager.average()["weight"], torch.full((4096, 4096), 3.0))


def test_fused_step_skipped_by_the_scaler_is_not_sampled_and_does_not_synchronize():
    model, inputs = create_model().cuda(), torch.ones(2, 300, device="cuda")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    averager = Averager(model, EMA(0.9), optimizer=optimizer)
    for factor in (torch.inf, 1e-3, torch.inf, 1e-3):
        scaler.scale(factor * model(inputs).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        with forbid_host_synchronization():
            averager.step()
    assert (averager.num_samples, averager.num_skipped) == (2, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_teacher_follows_a_move_to_the_gpu_and_works_under_autocast(dtype):
    model, inputs = create_model(dtype), torch.randn(4, 300, device="cuda", dtype=dtype)
    averager = Averager(model, EMA(0.5, debias=False))
    teacher = averager.module
    model.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        teacher(inputs)
        for _ in range(3):
            with forbid_host_synchronization():
                model[0].weight.data += 0.01 * torch.randn_like(model[0].weight)
                averager.step()
                actual = teacher(inputs)
            with averager.applied():
                assert_close(actual, model(inputs), rtol=0, atol=0.02)


def test_recurrent_teacher_keeps_cudnn_weights_contiguous():
    model, inputs = nn.LSTM(80, 80).cuda(), torch.randn(5, 2, 80, device="cuda")
    averager = Averager(model, SWA())
    teacher = averager.module
    model.weight_hh_l0.data += 0.1
    averager.step()
    with warnings.catch_warnings(action="error"), averager.applied():
        assert_close(teacher(inputs)[0], model(inputs)[0])


@pytest.mark.parametrize("device", [None, "cpu"])
def test_snapshots_and_resume(device, tmp_path):
    model = create_model().cuda()
    options = {"device": device, "snapshot_directory": tmp_path, "snapshot_every": 2}
    averager = Averager(model, PowerEMA(), **options)
    for step in range(6):
        if step == 3:
            state, averager = averager.state_dict(), Averager(model, PowerEMA(), **options)
            averager.load_state_dict(state)
        model[0].weight.data.normal_()
        averager.step()
    assert_close(reconstruct_ema(tmp_path, 0.05).state_dict(), averager.average())


def test_fsdp2_with_cpu_offload_under_nccl(tmp_path):
    from safetensors.torch import load_file
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1)
    try:
        model = create_model()
        expected = copy.deepcopy(model.state_dict())
        fully_shard(model, offload_policy=CPUOffloadPolicy())
        averager = Averager(model, PowerEMA(), snapshot_directory=tmp_path / "s", snapshot_every=1)
        averager.step()
        averager.load_state_dict(averager.state_dict())
        averager.save(tmp_path / "average.safetensors")
    finally:
        dist.destroy_process_group()
    assert_close(load_file(tmp_path / "average.safetensors"), dict(expected))
    assert_close(reconstruct_ema(tmp_path / "s", 0.05).state_dict(), dict(expected))
