"""Register a custom encoder: layers that map (batch, channels, rows, columns) to a feature map."""

from torch import nn

import halfmode


def build_two_layer_encoder(input_channels: int) -> halfmode.Encoder:
    layers = [nn.Conv2d(input_channels, 16, 5, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()]
    return halfmode.Encoder(layers, features=32)


halfmode.register_encoder("two-layers", build_two_layer_encoder)

overrides = {"training.encoder": "two-layers", "training.validation_images": 50}
model = halfmode.lensing.train("zhang2022", "my-model", views=1000, overrides=overrides)
print(model)
