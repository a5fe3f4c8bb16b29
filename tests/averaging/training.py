"""A small training run that the averaging tests share."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def create_mlp(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(dtype)


def create_batchnorm_mlp(depth=3, dtype=torch.float64, dropout=0.0):
    torch.manual_seed(0)
    blocks = [
        layer
        for _ in range(depth)
        for layer in (nn.BatchNorm1d(7), nn.ReLU(), nn.Dropout(dropout), nn.Linear(7, 7))
    ]
    return nn.Sequential(nn.Linear(5, 7), *blocks, nn.Linear(7, 3)).to(dtype)


def create_examples(count=100, dtype=torch.float64, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 5, generator=generator, dtype=dtype)
    return x, x[:, :3].argmax(1)


def split_batches(x, y, sizes):
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def create_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def run_training_step(model, optimizer, step):
    x, y = create_examples(16, next(model.parameters()).dtype, seed=100 + step)
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def clone_state(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def get_averaged_state(averager):
    with averager.applied() as model:
        return clone_state(model)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def compute_reference_statistics(model, x):
    """The state that torch's own refresh gives when all rows are one batch, without dropout."""
    reference = copy.deepcopy(model)
    for module in reference.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    torch.optim.swa_utils.update_bn([x], reference)
    return get_statistics(reference)


def get_statistics(model):
    return {name: value for name, value in clone_state(model).items() if "running_" in name}
