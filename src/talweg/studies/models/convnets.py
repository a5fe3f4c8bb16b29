"""Convolutional networks. All but `create_fashion_cnn` take images of 32 by 32 pixels."""

from torch import Tensor, nn

from talweg.studies.models.mlp import create_mlp
from talweg.studies.study import Size


def _create_two_stage_stem(first_channels: int, second_channels: int) -> list[nn.Module]:
    return [
        *(nn.Conv2d(3, first_channels, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(first_channels, second_channels, 5), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
    ]


def create_toy_cnn(class_count: int, size: Size) -> nn.Module:
    """The paper gives the layers. Their widths are LeNet's."""
    first_channels, second_channels, hidden_width = map(size.scale_channels, (6, 16, 120))
    return nn.Sequential(
        *_create_two_stage_stem(first_channels, second_channels),
        *create_mlp((25 * second_channels, hidden_width, class_count)),
    )


def create_alexnet(class_count: int, size: Size) -> nn.Module:
    """Its last one, two and three layers have 0.2%, 10% and 86% of the parameters."""
    first_channels, second_channels, *hidden_widths = map(size.scale_channels, (64, 64, 384, 192))
    return nn.Sequential(
        *_create_two_stage_stem(first_channels, second_channels),
        *create_mlp((25 * second_channels, *hidden_widths, class_count)),
    )


def create_fashion_cnn() -> nn.Module:
    """Return two strided convolutions and an MLP, for Fashion-MNIST's flattened images."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 8, 4, stride=4), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        nn.Flatten(),
        *create_mlp((144, 32, 10)),
    )


def create_vgg16(class_count: int, size: Size) -> nn.Module:
    layers: list[nn.Module] = []
    in_channels = 3
    for width, layer_count in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for out_channels in [size.scale_channels(width)] * layer_count:
            convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
            nn.init.zeros_(convolution.get_parameter("bias"))
            layers, in_channels = [*layers, convolution, nn.ReLU()], out_channels
        layers.append(nn.MaxPool2d(2))
    layers.append(nn.Flatten())
    for _ in range(2):
        layers += [nn.Dropout(), nn.Linear(in_channels, in_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(in_channels, class_count))


class _ResidualBlock(nn.Module):
    """Pre-activation. Each convolution is (out_channels, kernel size, stride)."""

    def __init__(self, in_channels: int, convolutions: list[tuple[int, int, int]]) -> None:
        super().__init__()
        self.body, width = nn.Sequential(), in_channels
        for out_channels, kernel, stride in convolutions:
            convolution = nn.Conv2d(width, out_channels, kernel, stride, kernel // 2, bias=False)
            self.body.extend([nn.BatchNorm2d(width), nn.ReLU(), convolution])
            width = out_channels
        stride = max(stride for *_, stride in convolutions)
        preserves_shape = (width, stride) == (in_channels, 1)
        self.shortcut = (
            nn.Identity()
            if preserves_shape
            else nn.Conv2d(in_channels, width, 1, stride, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.body(x)


def _create_resnet(
    class_count: int, size: Size, blocks_per_stage: int, width: int, bottleneck: bool
) -> nn.Module:
    in_channels = min(16, size.scale_channels(width))
    layers: list[nn.Module] = [nn.Conv2d(3, in_channels, 3, padding=1, bias=False)]
    for stage in range(3):
        planes = size.scale_channels(width * 2**stage)
        for index in range(blocks_per_stage):
            stride = 2 if stage and not index else 1
            last_convolution = (4 * planes, 1, 1) if bottleneck else (planes, 3, 1)
            layers.append(
                _ResidualBlock(
                    in_channels,
                    [(planes, 1, 1)] * bottleneck + [(planes, 3, stride), last_convolution],
                )
            )
            in_channels = last_convolution[0]
    layers += [nn.BatchNorm2d(in_channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(in_channels, class_count))


def create_preresnet164(class_count: int, size: Size) -> nn.Module:
    return _create_resnet(class_count, size, 18, 16, bottleneck=True)


def create_wideresnet(class_count: int, size: Size) -> nn.Module:
    return _create_resnet(class_count, size, 4, 160, bottleneck=False)


ARCHITECTURES = {
    "VGG16": create_vgg16,
    "PreResNet-164": create_preresnet164,
    "WideResNet-28-10": create_wideresnet,
}
