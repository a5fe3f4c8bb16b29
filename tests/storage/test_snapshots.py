"""Version 1 of the snapshot directory, from 20 steps of a weight that equals the step."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from talweg import Averager, PowerEMA, reconstruct_ema
from talweg.storage.snapshots import open_snapshots

SAMPLE = Path(__file__).parent / "snapshots-v1"


def compute_expected_weight(step_count):
    """The exponent of relative_std=0.1 is 6.94 (Karras et al. 2024)."""
    steps = torch.arange(step_count + 1.0)
    return pytest.approx(float(((steps / step_count) ** 7.94).diff() @ steps[1:]), rel=1e-4)


def test_version_1_reconstructs():
    actual = {name: x.item() for name, x in reconstruct_ema(SAMPLE, 0.1).state_dict().items()}
    weight = compute_expected_weight(20)
    assert actual == {"weight": weight, "tied": weight, "bias": 7, "counter": 20}
    assert open_snapshots(SAMPLE).open_last_weights().tensors["weight"].read().item() == 20


def test_version_1_resumes(tmp_path):
    directory, model = shutil.copytree(SAMPLE, tmp_path / "copy"), nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    model.register_buffer("counter", torch.tensor(20))
    averager = Averager(model, PowerEMA(), snapshot_directory=directory, snapshot_every=10)
    averager.load_state_dict(torch.load(directory / "averager.pt", weights_only=True))
    for step in range(21, 31):
        model.weight.data.fill_(step)
        averager.step()
    result = reconstruct_ema(directory, 0.1)
    assert result.snapshot_count == 3
    assert result.state_dict()["weight"].item() == compute_expected_weight(30)
