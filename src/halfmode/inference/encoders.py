"""Convolutional encoders, which map images (batch, channels, rows, columns) to features (batch, features)."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from halfmode.runtime.errors import InputError, suggest_name


class Encoder(nn.Module):
    """Applies `layers`, which must output `features` channels, and then global average pooling."""

    def __init__(self, layers: Sequence[nn.Module], features: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.features = features

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images).float().mean((-2, -1))


def _build_convolution_layers(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


def _build_convolution_block(in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3) -> nn.Module:
    return nn.Sequential(
        *_build_convolution_layers(in_channels, out_channels, stride, kernel_size), nn.ReLU(inplace=True)
    )


class _ResidualBlock(nn.Module):
    """The basic block of He et al. 2016 (arXiv:1512.03385)."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _build_convolution_block(in_channels, out_channels, stride),
            *_build_convolution_layers(out_channels, out_channels),
        )
        preserves_shape = in_channels == out_channels and stride == 1
        self.shortcut = nn.Sequential(
            *([] if preserves_shape else _build_convolution_layers(in_channels, out_channels, stride, kernel_size=1))
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        return (self.branch(feature_maps) + self.shortcut(feature_maps)).relu_()


def _build_compact_encoder(channels: int) -> Encoder:
    widths, strides = (channels, 16, 32, 32, 64, 96), (2, 2, 1, 2, 2)
    return Encoder(
        [_build_convolution_block(*arguments) for arguments in zip(widths, widths[1:], strides, strict=False)],
        widths[-1],
    )


def _build_resnet18_encoder(channels: int) -> Encoder:
    layers = [_build_convolution_block(channels, 64, stride=2, kernel_size=7), nn.MaxPool2d(3, 2, 1)]
    for in_channels, out_channels in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [
            _ResidualBlock(in_channels, out_channels, out_channels // in_channels),
            _ResidualBlock(out_channels, out_channels),
        ]
    return Encoder(layers, 512)


_BUILDERS: dict[str, Callable[[int], Encoder]] = {
    "compact": _build_compact_encoder,
    "resnet18": _build_resnet18_encoder,
}


def register_encoder(name: str, build: Callable[[int], Encoder]) -> None:
    """Register an encoder architecture. Register it again in every process that loads the model.

    Args:
        name: The value of the config key `training.encoder` that selects it.
        build: A function that returns the encoder for a number of input channels.
    """
    _BUILDERS[name.lower()] = build


def build_encoder(name: str, channels: int) -> Encoder:
    """Build the encoder registered as `name` (case-insensitive) for images with `channels` channels."""
    if name.lower() not in _BUILDERS:
        raise InputError(f"unknown encoder '{name}'; {suggest_name(name, _BUILDERS)}")
    return _BUILDERS[name.lower()](channels)
