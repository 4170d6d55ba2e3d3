"""Networks that send one of a few centroids: for every row, or only for those that leak most."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from infocensor.data.dataset import Dataset
from infocensor.models.censor import Censor, CentroidCensor, ReleaseKind
from infocensor.models.dense import CENTROID_COSINE
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.embeddings import AttributeClassifiers, on_sphere
from infocensor.models.networks.mlp import Mlp


class CentroidFeatures(nn.Module):
    """Maps a row to its unit direction along the principal axes, followed by each p(s|x)."""

    def __init__(self, size: int, axes: int, classes: tuple[int, ...]) -> None:
        super().__init__()
        self.readers = AttributeClassifiers(size, classes)
        self.axes = nn.Buffer(torch.zeros(axes, size))

    def direction(self, inputs: Tensor) -> Tensor:
        """Returns the centred inputs, projected on the principal axes and normalised."""
        return normalize(self.readers.scaled(inputs) @ self.axes.T, dim=1)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.direction(inputs), self.readers(inputs)], 1)


class Centroids(Architecture):
    """The architecture of an encoder that releases one of `count` centroids for every row."""

    kind: Literal["centroids"] = "centroids"
    count: PositiveInt
    # The number of classes of each attribute.
    outputs: tuple[PositiveInt, ...]

    def backbone(self, size: int) -> CentroidFeatures:
        return CentroidFeatures(size, self.dim, self.outputs)

    def censor(self, size: int, release: ReleaseKind) -> CentroidCensor:
        return CentroidCensor(
            self.backbone(size), self.dim + sum(self.outputs), self.dim, self.count
        )

    def single(self) -> Architecture:
        return Mlp()

    def start(self, censor: Censor, data: Dataset) -> None:
        """Does nothing, since the method fits the centroids itself."""


class SelectiveQuantiser(nn.Module):
    """Maps a row to its own direction or, if it leaks too much, to its centroid.

    An extra last feature is 1 for a row that was replaced, and 0 otherwise.
    """

    def __init__(self, size: int, centroids: Centroids) -> None:
        super().__init__()
        self.coarse = centroids.censor(size, "centroid")
        self.neutral = nn.Buffer(torch.ones(sum(centroids.outputs)))
        self.weights = nn.Buffer(torch.ones(sum(centroids.outputs)))
        self.threshold = nn.Buffer(torch.zeros(()))

    def leak_scores(self, posteriors: Tensor) -> Tensor:
        """Returns each row's leak score: the weighted L1 distance of its p(s|x) from `neutral`."""
        return (posteriors - self.neutral).abs() @ self.weights

    def forward(self, inputs: Tensor) -> Tensor:
        features, dim = self.coarse.backbone(inputs), self.coarse.dim
        centroid = self.coarse.centroids[self.coarse.mean(features).argmax(1)]
        quantised = (self.leak_scores(features[:, dim:]) > self.threshold)[:, None]
        vector = torch.where(
            quantised, CENTROID_COSINE * on_sphere(centroid), on_sphere(features[:, :dim])
        )
        return torch.cat([vector, quantised.to(vector.dtype)], 1)


class SelectivelyQuantised(Architecture):
    """The architecture of an encoder that replaces only some rows with a noisy centroid."""

    # Stored models know this architecture as "veiled".
    kind: Literal["veiled"] = "veiled"
    # These two mean the same as in `Centroids`.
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
        """Does nothing, since the method sets all the weights itself."""
