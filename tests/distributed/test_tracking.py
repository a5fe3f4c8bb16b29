import pytest
import torch
import torch.nn.functional as F
from torch import nn

import talweg
from tests.distributed.launch import launch

CORRUPT_STEP, CORRUPT_INDEX = 17, 29


def train_tracked(wrapper, rank, world_size, directory, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    inputs = torch.randn(25, 32, 4)
    targets = 3 + 0.1 * torch.randn(25, 32, 1)
    targets[CORRUPT_STEP, CORRUPT_INDEX] += 50
    batches = [
        (x.chunk(world_size)[rank], y.chunk(world_size)[rank])
        for x, y in zip(inputs, targets, strict=True)
    ]
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    elif wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, notifications = torch.optim.AdamW(model.parameters(), 1e-3), []
    objective = talweg.Objective(model, batches[:1], F.mse_loss)
    tracker = talweg.Tracker(
        objective, optimizer, run=directory, on_instability=notifications.append, **options
    )
    for batch in batches[1:]:
        optimizer.zero_grad()
        (loss := F.mse_loss(model(batch[0]), batch[1])).backward()
        optimizer.step()
        tracker.step(loss, batch=batch)
    return notifications


OPTIONS = {"every": 12, "measures": "learning_rate_headroom"}


def train_on_rank(rank, world_size, directory):
    train_tracked("ddp", rank, world_size, directory / "budget")
    return {
        wrapper: train_tracked(wrapper, rank, world_size, directory / wrapper, **OPTIONS)
        for wrapper in ("ddp", "fsdp")
    }


def test_two_ranks_log_and_diagnose_as_one_process_does(tmp_path):
    results = launch(train_on_rank, 2, tmp_path)
    train_tracked(None, 0, 1, tmp_path / "single", **OPTIONS)
    expected = talweg.load_run(tmp_path / "single")
    for wrapper in ("ddp", "fsdp"):
        actual = talweg.load_run(tmp_path / wrapper)
        assert actual.keys() == expected.keys() >= {"learning_rate_headroom", "second_moment_ratio"}
        # The gradients are compared on rank 0's shard, and equal ratios tie between tensors.
        excluded = {"training_gradient_cosine", "training_gradient_scale", "second_moment_tensor"}
        for column in expected.keys() - excluded:
            assert actual[column] == pytest.approx(expected[column], rel=2e-3, nan_ok=True), column
        for (instability,) in (result[wrapper] for result in results):
            assert (instability.cause, instability.cause_step) == ("batch", CORRUPT_STEP)
    worst = results[0]["ddp"][0].worst_examples[0]
    assert (worst.rank, worst.index) == (1, CORRUPT_INDEX - 16)
    budgeted = talweg.load_run(tmp_path / "budget")
    assert budgeted["training_loss"] == pytest.approx(expected["training_loss"], rel=1e-4)
    assert "failed" not in {event.kind for event in budgeted.events}
