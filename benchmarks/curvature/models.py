"""The benchmark's networks, each trained briefly on Fashion-MNIST so that its spectrum is real."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.curvature.cache import ModelCache
from talweg.studies.data import load_fashion_subset
from talweg.studies.models import create_mlp


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *create_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            *create_conv_norm(out_channels, out_channels, 3, 1),
        )
        shortcut = create_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else []
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.body(x))


def create_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


def create_resnet() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *create_conv_norm(1, 16, 3, 1),
        nn.ReLU(),
        ResidualBlock(16, 16, 1),
        ResidualBlock(16, 32, 2),
        ResidualBlock(32, 64, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


class VisionTransformer(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(49, width))
        self.patches = nn.Conv2d(1, width, 4, 4)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(depth)]
        self.layers = nn.Sequential(*layers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patches(x.view(-1, 1, 28, 28)).flatten(2).mT + self.positions
        return self.head(self.norm(self.layers(tokens)).mean(1))


# Name: (constructor, number of examples).
MODELS = {
    "small MLP": (create_mlp, 1000),
    "wide MLP": (lambda: create_mlp((784, 200, 200, 10)), 3000),
    "ResNet": (create_resnet, 128),
    "transformer": (VisionTransformer, 128),
}


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    batches: list[tuple[Tensor, Tensor]]


@functools.cache
def train_model(name: str, device: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    model = MODELS[name][0]().to(device)
    images, labels = (tensor.to(device) for tensor in load_fashion_subset())
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for indices in torch.randint(len(images), (150, 64)):
        F.cross_entropy(model(images[indices]), labels[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def case(name: str, batches: int = 1, device: str = "cpu", cache: ModelCache | None = None) -> Case:
    """The model and its examples, split evenly into `batches`."""
    model = MODELS[name][0]().to(device).eval()
    model.load_state_dict(
        (cache or ModelCache()).get_or_compute("weights", lambda: train_model(name, device))
    )
    images, labels = (tensor.to(device) for tensor in load_fashion_subset(rows=MODELS[name][1]))
    pairs = list(zip(images.chunk(batches), labels.chunk(batches), strict=True))
    return Case(name, model, pairs)
