"""A network that passes most rows on as they are, and puts a centroid in place of the others."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor, ReleaseKind
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.centroids import Centroids
from infocensor.models.networks.mlp import Mlp
from infocensor.models.networks.residual import on_sphere

# A veiled row's cosine with its centroid. The rest is noise, or such rows would be near to all.
LIKENESS = 0.55


class Veil(nn.Module):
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
        veiled = (self.telling(place[:, dim:]) > self.threshold)[:, None]
        vector = torch.where(veiled, LIKENESS * on_sphere(centroid), on_sphere(place[:, :dim]))
        return torch.cat([vector, veiled.to(vector.dtype)], 1)


class Veiled(Architecture):
    kind: Literal["veiled"] = "veiled"
    # As in `Centroids`.
    count: PositiveInt
    outputs: tuple[PositiveInt, ...]

    def backbone(self, size: int) -> Veil:
        return Veil(size, Centroids(dim=self.dim, count=self.count, outputs=self.outputs))

    def censor(self, size: int, release: ReleaseKind) -> Censor:
        return Censor(self.backbone(size), self.dim + 1, self.dim, release="measured")

    def single(self) -> Architecture:
        return Mlp()

    def start(self, censor: Censor, data: Dataset) -> None:
        """The method sets all of it."""
