import copy
import gc
from functools import partial

import numpy as np
import pytest
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim import SGD, AdamW, Muon, RMSprop

from talweg import Objective, Tracker, load_run
from talweg.dynamics.step_signals import SignalCollector
from tests.dynamics.problems import create_classifier, take_step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
RARELY = 1000


def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def create_muon_and_adamw(model):
    matrix, *others = model.parameters()
    return [Muon([matrix], lr=0.02), AdamW(others, lr=0.01, betas=(0.9, 0.9))]


def test_signals_of_two_optimizers_match_a_direct_computation(tmp_path):
    model, batch, objective = create_classifier()
    optimizers = create_muon_and_adamw(model)
    tracker = Tracker(objective, optimizers, every=RARELY, run=tmp_path)
    for step in range(1, 4):
        model.zero_grad()
        (loss := compute_loss(model, (batch[0] * step, batch[1]))).backward()
        unclipped_norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        before = parameters_to_vector(model.parameters()).detach()
        for optimizer in optimizers:
            optimizer.step()
        assert tracker.step(loss, gradient_norm=unclipped_norm) is None

    ratios = {
        name: (p.grad**2 / (state["exp_avg_sq"] / (1 - 0.9**3))).mean().sqrt().item()
        for name, p in model.named_parameters()
        if (state := optimizers[1].state.get(p))
    }
    update = parameters_to_vector(model.parameters()).detach() - before
    expected = {
        "training_loss": loss.item(),
        "learning_rate": 0.02,
        "learning_rate/0": 0.02,
        "learning_rate/1": 0.01,
        "training_gradient_norm": 0.05,
        "unclipped_gradient_norm": unclipped_norm.item(),
        "update_ratio": (update.norm() / before.norm()).item(),
        "second_moment_ratio": max(ratios.values()),
    }
    run = load_run(tmp_path)
    assert {name: run[name][-1] for name in expected} == pytest.approx(expected, rel=1e-4)
    metadata = run.facts["tracker"]
    tensor_name = metadata["parameter_names"][int(run["second_moment_tensor"][-1])]
    assert tensor_name == max(ratios, key=ratios.get)
    assert metadata["parameter_groups"] == ["Muon 0", "AdamW 0"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampled_statistics_of_large_tensors_are_close_to_the_exact_ones(tmp_path, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 64, 4), nn.Flatten(), nn.Linear(64, 256), nn.Linear(256, 3))
    model.to(dtype, memory_format=torch.channels_last)
    model[2].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2, dtype=dtype))
    batch = torch.randn(32, 16, 4, 4, dtype=dtype), torch.randint(3, (32,))
    optimizer = RMSprop(model.parameters(), lr=1e-3)
    tracker = Tracker(
        Objective(model, [batch], F.cross_entropy), optimizer, every=RARELY, run=tmp_path
    )
    trainable = [p for p in model.parameters() if p.requires_grad]
    before = torch.cat([p.detach().flatten() for p in trainable]).double()
    tracker.step(take_step(optimizer, compute_loss(model, batch)))

    update = torch.cat([p.detach().flatten() for p in trainable]).double() - before
    gradient = torch.cat([p.grad.flatten() for p in trainable if p.grad is not None]).double()
    run = load_run(tmp_path)
    assert run["training_gradient_norm"][0] == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert run["update_ratio"][0] == pytest.approx((update.norm() / before.norm()).item(), rel=0.03)
    # After one step v = 0.01·g².
    assert run["second_moment_ratio"][0] == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)])
def test_logged_rate_is_the_one_that_the_step_used(tmp_path, rate):
    model, batch, objective = create_classifier()
    optimizer = SGD(model.parameters(), lr=copy.copy(rate))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    tracker = Tracker(objective, optimizer, every=2, run=tmp_path)
    for _ in range(3):
        take_step(optimizer, compute_loss(model, batch))
        scheduler.step()
        tracker.step()
    run = load_run(tmp_path)
    assert run["learning_rate"] == pytest.approx([0.1, 0.05, 0.025])
    assert run["threshold"][1] == pytest.approx(2 / 0.05)


def create_wrapped_sgd(parameters):
    return schedulefree.ScheduleFreeWrapper(SGD(parameters, lr=0.1), momentum=0.9)


@pytest.mark.parametrize(
    ("create_optimizer", "rates"),
    [
        (partial(schedulefree.AdamWScheduleFree, lr=0.04, warmup_steps=4), [0.01, 0.02, 0.03]),
        (create_wrapped_sgd, [0.1, 0.1, 0.1]),
    ],
)
def test_schedule_free_optimizers_get_their_rate_and_whole_update(create_optimizer, rates):
    model, batch, objective = create_classifier()
    optimizer = create_optimizer(model.parameters())
    optimizer.train()
    tracker = Tracker(objective, optimizer, every=1)
    for rate in rates:
        before = parameters_to_vector(model.parameters()).detach()
        record = tracker.step(take_step(optimizer, compute_loss(model, batch)), batch=batch)
        update = parameters_to_vector(model.parameters()).detach() - before
        assert record["learning_rate"] == pytest.approx(rate)
        assert record["update_ratio"] == pytest.approx((update.norm() / before.norm()).item())
        assert record["learning_rate_headroom"] > 1 and "threshold" not in record


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler_is_unscaled_and_its_skipped_steps_are_harmless(fused):
    model, (inputs, targets), _ = create_classifier()
    model, batch = model.float(), (inputs.float(), targets)
    optimizer = AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    tracker, records = Tracker(Objective(model, [batch], F.cross_entropy), optimizer, every=1), []
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        gradients = torch.autograd.grad(compute_loss(model, batch), list(model.parameters()))
        scaler.scale(factor * (loss := compute_loss(model, batch))).backward()
        scaler.step(optimizer)
        scaler.update()
        records.append(tracker.step(loss, batch=batch))
    skipped, taken = records
    assert "sharpness" in skipped and not skipped.keys() & {"threshold", "learning_rate_headroom"}
    expected_norm = nn.utils.get_total_norm(gradients).item()
    assert taken["training_gradient_norm"] == pytest.approx(expected_norm, rel=1e-4)
    assert taken["second_moment_ratio"] == pytest.approx(1, rel=1e-3)


def test_sparse_gradients_and_groups_added_later_are_included(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 3))
    batch = torch.tensor([1, 1, 5]), torch.tensor([0, 1, 2])
    optimizer = SGD(model[0].parameters(), lr=0.1)
    tracker = Tracker(
        Objective(model, [batch], F.cross_entropy), optimizer, every=RARELY, run=tmp_path
    )
    tracker.step(take_step(optimizer, compute_loss(model, batch)))
    optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.3})
    tracker.step(take_step(optimizer, compute_loss(model, batch)))
    run = load_run(tmp_path)
    expected_norm = nn.utils.get_total_norm([p.grad.to_dense() for p in model.parameters()]).item()
    assert run["training_gradient_norm"][-1] == pytest.approx(expected_norm)
    assert run["learning_rate"].tolist() == [0.1, 0.3]


def test_rows_still_on_the_device_are_written_on_reading_and_on_collection(tmp_path, monkeypatch):
    pop_signals = SignalCollector.pop_signals
    monkeypatch.setattr(
        SignalCollector, "pop_signals", lambda self, wait: pop_signals(self, True) if wait else []
    )
    tracker = Tracker(create_classifier()[2], every=RARELY, run=tmp_path)
    tracker.step(1.0)
    assert "training_loss" not in (tmp_path / "run.jsonl").read_text()
    assert load_run(tmp_path)["training_loss"].tolist() == [1.0]
    tracker.step(2.0)
    del tracker
    gc.collect()
    np.testing.assert_equal(load_run(tmp_path)["training_loss"], [1.0, 2.0])
