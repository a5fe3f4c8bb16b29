import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import talweg

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def create_run(directory):
    """Return a token classifier with a large vocabulary, its batches, and save noisy copies."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 500)).double()
    inputs = torch.randn(80, 6, 8, dtype=torch.float64)
    labels = model(inputs).argmax(2)
    for step in range(4):
        state = {n: t + 0.05 * torch.randn_like(t) for n, t in model.state_dict().items()}
        torch.save(state, directory / f"step-{step}.pt")
    model.load_state_dict(state)
    return model, list(zip(inputs.split(20), labels.split(20), strict=True))


def compute_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def test_advice_and_slices_equal_those_on_the_cpu(tmp_path):
    model, batches = create_run(tmp_path)
    results = []
    for device in "cpu", "cuda":
        objective = talweg.Objective(copy.deepcopy(model).to(device), batches, compute_loss)
        advice = talweg.advise(objective, tmp_path)
        line = talweg.segment(objective, tmp_path / "step-0.pt", tmp_path / "step-3.pt", points=3)
        torch.testing.assert_close(objective.model.cpu().state_dict(), model.state_dict())
        results.append(
            [*advice.choice.weights, advice.gain.value, advice.explanation.predicted, *line.losses]
        )
    assert results[1] == pytest.approx(results[0], rel=1e-4)
