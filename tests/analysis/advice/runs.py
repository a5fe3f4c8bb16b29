"""Small runs whose best average is known."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from talweg import Averager, Objective, PowerEMA
from tests.storage.checkpoints.formats import create_small_network, perturb_parameters


def create_regression_objective(example_count=600, seed=0, batch_size=100):
    """A linear model, whose loss is exactly quadratic, with its true weights at one."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(example_count, 20, generator=generator).double() * torch.linspace(0.5, 2, 20)
    y = x.sum(1, keepdim=True) + torch.randn(example_count, 1, generator=generator)
    batches = list(zip(x.split(batch_size), y.split(batch_size), strict=True))
    return Objective(nn.Linear(20, 1).double(), batches, F.mse_loss)


def sample_linear_states(offsets, noise=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "weight": 1 + offset + noise * torch.randn(1, 20, generator=generator).double(),
            "bias": noise * torch.randn(1, generator=generator).double(),
        }
        for offset in offsets
    ]


def create_classification_data(example_count=900, seed=0):
    x = torch.randn(example_count, 12, generator=torch.Generator().manual_seed(seed))
    return x * 2 + 1, (x[:, :3] + 0.5 * x.flip(0)[:, 3:6]).argmax(1)


def create_trained_net(seed=0):
    net, (x, y) = create_small_network(seed), create_classification_data(500, seed=1)
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net


def create_noisy_states():
    """Checkpoints of a network with BatchNorm, sampled around one solution."""
    net, states = create_trained_net(), []
    for seed in range(6):
        sample = perturb_parameters(copy.deepcopy(net), seed, 0.1)
        sample(create_classification_data(50, seed)[0])
        states.append(sample.state_dict())
    return states


def write_snapshots(model, states, directory, snapshot_every):
    averager = Averager(
        model,
        PowerEMA(),
        snapshot_directory=directory,
        snapshot_every=snapshot_every,
        refresh_batchnorm=False,
    )
    for state in states:
        model.load_state_dict(state)
        averager.step()
