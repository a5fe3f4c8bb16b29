"""State that is derived from the weights, through each way of obtaining the average."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from talweg import SWA, Averager, PowerEMA, reconstruct_ema


@pytest.mark.parametrize("spectral_norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("has_frozen_layer", [False, True])
def test_spectral_norm_of_the_average_is_one(spectral_norm, has_frozen_layer, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(spectral_norm(nn.Linear(6, 5, bias=False)), nn.Linear(5, 5))
    model[1].requires_grad_(not has_frozen_layer)
    averager = Averager(model, PowerEMA((0.25, 0.1)), snapshot_directory=tmp_path, snapshot_every=5)
    teacher, weight = averager.module, next(model[0].parameters())
    for _ in range(30):
        weight.data += 0.3 * torch.randn(5, 6)
        model(torch.ones(6))
        averager.step()

    def measure_norm(module):
        return torch.linalg.matrix_norm(module.eval()[0](torch.eye(6)), 2).item()

    with averager.applied():
        assert measure_norm(model) == pytest.approx(1, abs=1e-5)
    assert measure_norm(teacher) == pytest.approx(1, abs=0.02)
    model.load_state_dict(reconstruct_ema(tmp_path, 0.2).state_dict())
    assert measure_norm(model) == pytest.approx(1, abs=1e-5)


def test_pruning_mask_and_quantization_scale_come_from_the_newest_sample():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 5))
    prune.random_unstructured(model[0], "weight", 0.2)
    model[1].register_buffer("weight_codes", torch.zeros(5, 5, dtype=torch.int8))
    model[1].register_buffer("weight_scale", torch.full((5,), 0.5))
    averager = Averager(model, SWA())
    teacher = averager.module
    for _ in range(3):
        prune.random_unstructured(model[0], "weight", 0.2)
        model[1].weight_scale *= 2
        averager.step()
    for name, expected in model.named_buffers():
        assert_close(averager.average()[name], expected)
        assert_close(teacher.get_buffer(name), expected)
    assert_close(teacher(torch.ones(6)), model(torch.ones(6)))
