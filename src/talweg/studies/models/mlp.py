"""Multilayer perceptrons."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import nn


def create_mlp(
    widths: Sequence[int] = (784, 32, 32, 32, 32, 10),
    activation: Callable[[], nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Return an MLP: by default the SANE paper's, which has 28,618 parameters."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), activation()]
    return nn.Sequential(*layers[:-1])
