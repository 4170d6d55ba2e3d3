"""Networks that send one of a few centroids: for every row, or only for the telling ones."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor, CentroidCensor, ReleaseKind
from infocensor.models.dense import LIKENESS
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.embeddings import AttributeClassifiers, on_sphere
from infocensor.models.networks.mlp import Mlp


class Place(nn.Module):
    """A row's direction along the principal axes, and then each p(s|x)."""

    def __init__(self, size: int, axes: int, classes: tuple[int, ...]) -> None:
        super().__init__()
        self.readers, self.axes = (
            AttributeClassifiers(size, classes),
            nn.Buffer(torch.zeros(axes, size)),
        )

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


class SelectiveQuantiser(nn.Module):
    """Gives the row's vector, and then 1 if it is veiled."""

    def __init__(self, size: int, centroids: Centroids) -> None:
        super().__init__()
        self.coarse = centroids.censor(size, "centroid")
        self.neutral, self.weights = (nn.Buffer(torch.ones(sum(centroids.outputs))) for _ in "ab")
        self.threshold = nn.Buffer(torch.zeros(()))

    def telling(self, posteriors: Tensor) -> Tensor:
        return (posteriors - self.neutral).abs() @ self.weights

    def forward(self, inputs: Tensor) -> Tensor:
        place, dim = self.coarse.backbone(inputs), self.coarse.dim
        centroid = self.coarse.centroids[self.coarse.mean(place).argmax(1)]
        quantised = (self.telling(place[:, dim:]) > self.threshold)[:, None]
        vector = torch.where(quantised, LIKENESS * on_sphere(centroid), on_sphere(place[:, :dim]))
        return torch.cat([vector, quantised.to(vector.dtype)], 1)


class SelectivelyQuantised(Architecture):
    kind: Literal["veiled"] = "veiled"
    # As in `Centroids`.
    count: PositiveInt
    outputs: tuple[PositiveInt, ...]

    def backbone(self, size: int) -> SelectiveQuantiser:
        return SelectiveQuantiser(
            size, Centroids(dim=self.dim, count=self.count, outputs=self.outputs)
        )

    def censor(self, size: int, release: ReleaseKind) -> Censor:
        return Censor(self.backbone(size), self.dim + 1, self.dim, release="measured")

    def single(self) -> Architecture:
        return Mlp()

    def start(self, censor: Censor, data: Dataset) -> None:
        """The method sets all of it."""
