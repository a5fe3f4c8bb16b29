import pytest
import torch
import torch.nn.functional as F
from torch import nn

from talweg import Objective
from talweg.objective.concatenation import concatenate_verified, split_verified

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def create_problem(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), *layers, nn.Flatten(), nn.Linear(32 * 36, 4))
    return model.cuda(), torch.randn(64, 3, 8, 8), torch.randint(4, (64,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_does_not_forbid_concatenation_or_splitting(dtype):
    model, images, labels = create_problem(nn.GELU(), nn.Dropout())
    images = images.to(dtype)
    batches = list(zip(images.split(16), labels.split(16), strict=True))
    objective = Objective(model.to(dtype), batches, F.cross_entropy)
    assert len(concatenate_verified(objective, batches)) == 1
    assert len(split_verified(objective.replace(mode="train"), (images, labels), 3)) == 3


def test_a_scaled_sum_adds_up():
    def loss(output, target):
        return 0.5 * F.cross_entropy(output, target, reduction="sum")

    model, images, labels = create_problem(nn.GELU())
    batches = list(zip(images.split(20), labels.split(20), strict=True))
    expected = loss(model(images.cuda()), labels.cuda()).item()
    assert Objective(model, batches, loss).value() == pytest.approx(expected, rel=1e-3)


def test_isolation_restores_state_without_synchronising():
    model, images, _ = create_problem(nn.BatchNorm2d(32), nn.Dropout())
    images, bias = images.cuda(), model[0].bias.detach().clone()
    model(images)
    rng_state = torch.cuda.get_rng_state()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Objective(model, [], mode="train").isolate_state():
            model[0].bias.data.add_(1)
            model(images)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(model[0].bias, bias)
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)
