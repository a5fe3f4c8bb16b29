from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector

import talweg
from talweg.dynamics.previous_weights import PreviousWeights

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    # The tracker turns its own exceptions into warnings.
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
DEVICE = "cuda"


def create_model():
    torch.manual_seed(0)
    layers = nn.Linear(16, 96), nn.BatchNorm1d(96), nn.GELU(), nn.Dropout(0.1), nn.Linear(96, 4)
    return nn.Sequential(*layers).to(DEVICE)


def sample_batch():
    inputs = torch.randn(512, 16, device=DEVICE)
    return inputs, inputs[:, :4].argmax(1)


def create_optimizers(name, model):
    matrix, *others = model.parameters()
    if name == "muon":
        return [torch.optim.Muon([matrix], 0.01), torch.optim.AdamW(others, 0.01, fused=True)]
    rate = torch.tensor(0.01, device=DEVICE) if name == "tensor rate" else 0.01
    return [torch.optim.AdamW(model.parameters(), rate, fused=name != "foreach")]


def take_step(model, optimizers, batch, scaler=None):
    model.zero_grad()
    with torch.autocast(DEVICE, torch.float16, enabled=scaler is not None):
        loss = F.cross_entropy(model(batch[0]), batch[1])
    (scaler.scale(loss) if scaler else loss).backward()
    for optimizer in optimizers:
        scaler.step(optimizer) if scaler else optimizer.step()
    if scaler:
        scaler.update()
    return loss


def create_tracker(model, optimizers, **options):
    objective = talweg.Objective(model, [sample_batch()], F.cross_entropy)
    return talweg.Tracker(objective, optimizers, **options)


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["fused", "foreach", "tensor rate", "muon"])
def test_per_step_signals_do_not_synchronize(tmp_path, name):
    model = create_model()
    optimizers = create_optimizers(name, model)
    tracker, losses = create_tracker(model, optimizers, every=1000, run=tmp_path), []
    losses.append(take_step(model, optimizers, sample_batch()))
    tracker.step(losses[-1])
    with forbid_synchronization():
        for _ in range(8):
            losses.append(take_step(model, optimizers, batch := sample_batch()))
            norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
            tracker.step(losses[-1], batch=batch, gradient_norm=norm)
    run = talweg.load_run(tmp_path)
    assert run["training_loss"].tolist() == [loss.item() for loss in losses]
    assert run["training_gradient_norm"][1:] == pytest.approx(
        run["unclipped_gradient_norm"][1:], rel=1e-4
    )
    assert run["learning_rate"] == pytest.approx([0.01] * 9)
    assert len(run.series("second_moment_ratio")[0]) == len(run.series("update_ratio")[0]) == 9


@pytest.mark.parametrize("name", ["fused", "foreach"])
def test_float16_with_a_gradient_scaler(tmp_path, name):
    model = create_model()
    optimizers = create_optimizers(name, model)
    # The first steps overflow, and are skipped.
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**30, backoff_factor=2.0**-4)
    tracker, records = create_tracker(model, optimizers, every=1, run=tmp_path), []
    for _ in range(7):
        batch = sample_batch()
        records.append(tracker.step(take_step(model, optimizers, batch, scaler), batch=batch))
    assert not records[0].keys() & {"threshold", "training_gradient_norm"}
    # After a step, both kinds of optimiser hold unscaled gradients.
    expected_norm = nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert records[-1]["training_gradient_norm"] == pytest.approx(expected_norm, rel=1e-3)
    assert records[-1]["learning_rate_headroom"] > 1 and records[-1]["stability_ratio"] > 0
    assert not tracker.diverged


@pytest.mark.parametrize("options", [{"every": 10}, {}])
def test_tracked_run_with_a_spike_equals_the_untracked_run_bit_for_bit(options):
    def train(is_tracked):
        model, notifications = create_model(), []
        optimizers = create_optimizers("muon", model)
        tracker = create_tracker(
            model,
            optimizers if is_tracked else None,
            on_instability=notifications.append,
            **options,
        )
        for step in range(1, 61):
            inputs, labels = sample_batch()
            batch = inputs, (labels + 1) % 4 if step == 45 else labels
            loss = take_step(model, optimizers, batch)
            if is_tracked:
                tracker.step(loss, batch=batch)
        if is_tracked:
            assert [each.peak for each in notifications] == [45]
            assert not options or notifications[0].cause == "batch"
        states = [optimizer.state_dict()["state"] for optimizer in optimizers]
        return model.state_dict(), states, torch.rand(8, device=DEVICE)

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_previous_weights_are_saved_without_synchronization_and_restored_exactly():
    model = create_model()
    optimizers = create_optimizers("muon", model)
    weights, before = PreviousWeights(optimizers), parameters_to_vector(model.parameters())
    with forbid_synchronization():
        for optimizer in optimizers:
            weights.save(optimizer, 1)
    take_step(model, optimizers, sample_batch())
    after = parameters_to_vector(model.parameters())
    assert weights.is_available(1) and not torch.equal(before, after)
    with weights.apply():
        assert torch.equal(parameters_to_vector(model.parameters()), before)
    assert torch.equal(parameters_to_vector(model.parameters()), after)
