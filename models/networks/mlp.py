"""Networks for rows of numbers."""

from typing import Literal

from torch import Tensor, nn

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor
from infocensor.models.layers import dense_blocks, mlp
from infocensor.models.networks.base import Architecture


class VectorDecoder(nn.Module):
    """Reconstructs a vector from a code, and returns the squared error for the VAE."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, code: Tensor, inputs: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.layers(code), inputs, reduction="sum") / len(inputs)


class Mlp(Architecture):
    """Blocks of linear, batch norm, ReLU and dropout."""

    capturable = True

    kind: Literal["mlp"] = "mlp"

    def backbone(self, size: int) -> nn.Module:
        return dense_blocks([size, *self.hidden], self.dropout)

    def decoder(self, size: int, code: int) -> nn.Module:
        return VectorDecoder(mlp(code, self.hidden[::-1], size))

    def critic_view(self, size: int) -> tuple[nn.Module, int]:
        return nn.Identity(), size


class Bare(Architecture):
    """The architecture of a linear encoder: it has no backbone, and starts as the identity."""

    kind: Literal["bare"] = "bare"

    def backbone(self, size: int) -> nn.Module:
        return nn.Identity()

    def single(self) -> Architecture:
        return Mlp()

    def start(self, censor: Censor, data: Dataset) -> None:
        for weights in censor.parameters():
            nn.init.zeros_(weights)
        nn.init.eye_(censor.mean.weight)
