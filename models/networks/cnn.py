"""Networks for square RGB images, given as bytes of shape (rows, side, side, 3)."""

import math
from itertools import pairwise
from typing import Literal

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from infocensor.models.layers import Dropout, dense_blocks
from infocensor.models.networks.base import Architecture
from infocensor.support.runtime import training_autocast


class Pixels(nn.Module):
    """Converts image bytes to floats, and leaves them channels-last, the CPU's fast layout."""

    def __init__(self, centred: bool) -> None:
        super().__init__()
        self.centred = centred

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2).float()
        return (pixels - 128) / 64 if self.centred else pixels / 255


class ImageLayers(nn.Sequential):
    """Layers that train in lower precision where that is faster, and always return float32."""

    def forward(self, input: Tensor) -> Tensor:
        with training_autocast(self.training, input.device):
            features: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return features.float()


class ImageDecoder(nn.Module):
    """Reconstructs an image from a code, and returns the squared error for the VAE.

    It has one linear layer and three transposed convolutions, each of which doubles the side.
    """

    def __init__(self, side: int, code: int) -> None:
        super().__init__()
        self.start = math.ceil(side / 8)
        self.linear = nn.Linear(code, 32 * self.start**2)
        self.layers = nn.Sequential(
            nn.ReLU(),
            nn.ConvTranspose2d(32, 16, 2, stride=2),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(16, 16, 2, stride=2),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(16, 3, 2, stride=2),
        )
        self.pixels = Pixels(centred=False)

    def forward(self, code: Tensor, images: Tensor) -> Tensor:
        rows, side = images.shape[:2]
        grid = self.linear(code).view(rows, self.start, self.start, -1).permute(0, 3, 1, 2)
        reconstruction = self.layers(grid).sigmoid()[:, :, :side, :side]
        return nn.functional.mse_loss(reconstruction, self.pixels(images), reduction="sum") / rows


class Cnn(Architecture):
    """Unpadded 3×3 convolutions, each with max-pooling, followed by dense layers."""

    capturable = True

    kind: Literal["cnn"] = "cnn"
    hidden: tuple[PositiveInt, ...] = Field(default=(128,), min_length=1)
    # The output channels of each convolution.
    channels: tuple[PositiveInt, ...] = Field(default=(16, 32, 64), min_length=1)
    # Whether pixels are centred around zero.
    centre_pixels: bool = True

    def output_side(self, side: int) -> int:
        """Returns the side of the last feature map, for images with this side."""
        for _ in self.channels:
            side = (side - 2) // 2
        return side

    def backbone(self, size: int) -> nn.Module:
        layers: list[nn.Module] = [Pixels(self.centre_pixels)]
        for fan_in, fan_out in pairwise([3, *self.channels]):
            # Pooling commutes with ReLU, and going first leaves it a quarter of the work.
            layers += [nn.Conv2d(fan_in, fan_out, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)]
            layers.append(Dropout(self.dropout))
        flat = self.channels[-1] * self.output_side(size) ** 2
        top = dense_blocks([flat, *self.hidden], self.dropout, normalise=False)
        return ImageLayers(*layers, nn.Flatten(), top)

    def decoder(self, size: int, code: int) -> nn.Module:
        return ImageDecoder(size, code)

    def critic_view(self, size: int) -> tuple[nn.Module, int]:
        view = ImageLayers(
            Pixels(centred=True),
            nn.Conv2d(3, 16, 5, stride=3, padding=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(32 * math.ceil(size / 6) ** 2, 128),
        )
        return view, 128
