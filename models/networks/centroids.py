"""A network that scores a few centroids, by nearness and by what each would give away."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor, CentroidCensor, ReleaseKind
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.mlp import Mlp
from infocensor.models.networks.readers import Readers


class Place(nn.Module):
    """A row's direction along the principal axes, and then each p(s|x)."""

    def __init__(self, size: int, axes: int, classes: tuple[int, ...]) -> None:
        super().__init__()
        self.readers, self.axes = Readers(size, classes), nn.Buffer(torch.zeros(axes, size))

    def direction(self, inputs: Tensor) -> Tensor:
        return normalize(self.readers.scaled(inputs) @ self.axes.T, dim=1)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.direction(inputs), self.readers(inputs)], 1)


class Centroids(Architecture):
    kind: Literal["centroids"] = "centroids"
    count: PositiveInt
    # The number of classes of each attribute.
    outputs: tuple[PositiveInt, ...]

    def backbone(self, size: int) -> Place:
        return Place(size, self.dim, self.outputs)

    def censor(self, size: int, release: ReleaseKind) -> CentroidCensor:
        return CentroidCensor(
            self.backbone(size), self.dim + sum(self.outputs), self.dim, self.count
        )

    def single(self) -> Architecture:
        return Mlp()

    def start(self, censor: Censor, data: Dataset) -> None:
        """The method finds the centroids itself."""
