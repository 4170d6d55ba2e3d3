"""What the methods with no target share: reading the attributes, and placing tilted centroids."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from infocensor.data.dataset import Dataset
from infocensor.leakage.certificate import Metric
from infocensor.models.censor import CentroidCensor
from infocensor.models.methods.base import ConfigT, Method
from infocensor.models.networks.centroids import Place
from infocensor.models.networks.embeddings import (
    AttributeClassifiers,
    on_sphere,
    principal_axes,
    train_attribute_classifiers,
)
from infocensor.models.task import Task
from infocensor.models.tilt import TiltConfig, tilt_costs
from infocensor.support.randomness import seeded
from infocensor.support.settings import MIN_PEOPLE

# How often the centroids move to the rows that the tilt has given them.
MOVES = 2
FEWEST_CENTROIDS = 8
# The centroids start from k-means on no more rows than this.
MAX_CLUSTERED = 20_000
# Past this many classes, only their means are compared.
MAX_COVARIANCES = 32


class TrainedClassifiers(NamedTuple):
    readers: AttributeClassifiers
    # For each training row, from the reader that did not learn from it.
    unseen: Tensor


def read_attributes(data: Dataset, seed: int) -> TrainedClassifiers:
    rows = data.rows("train")
    labels = [attribute.take(rows) for attribute in data.sensitive.values()]
    with seeded("readers", seed):
        return TrainedClassifiers(
            *train_attribute_classifiers(
                data.inputs[rows], labels, torch.tensor(data.people())[rows]
            )
        )


class NoTarget(Method[ConfigT]):
    serves = ("geometry",)
    reading: TrainedClassifiers

    def prepare(self, data: Dataset, seed: int) -> None:
        self.reading = data.remembered(("reading", seed), lambda: read_attributes(data, seed))


class CentroidConfig(TiltConfig):
    count: int = Field(default=32, ge=2, le=256)
    # The release's width, if the input is wider.
    width: PositiveInt = 128


CentroidConfigT = TypeVar("CentroidConfigT", bound=CentroidConfig)


def _nearness(directions: Tensor, centroids: Tensor) -> Tensor:
    """Minus half the squared distance, but for a term that all centroids share."""
    return directions @ centroids.T - centroids.square().sum(1) / 2


def _moved(
    centroids: Tensor, chosen: Tensor, directions: Tensor, people: Tensor, last: bool
) -> Tensor:
    """Each to the mean of its people. Those that are stored must stand for enough of them."""
    (centroid, _), pair, rows = torch.stack([chosen, people]).unique(
        dim=1, return_inverse=True, return_counts=True
    )
    sizes = centroid.bincount(minlength=len(centroids))
    moved = centroids.index_add(0, chosen, directions / rows[pair, None]) / (sizes[:, None] + 1)
    shared = sizes >= MIN_PEOPLE * last
    return moved[shared] if shared.any() else directions.mean(0, keepdim=True)


class WithCentroids(NoTarget[CentroidConfigT]):
    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        return False

    @classmethod
    def usual_keys(cls, rows: int, metrics: Sequence[Metric]) -> dict[str, Any]:
        return TiltConfig.keys_for(metrics)

    def prepare(self, data: Dataset, seed: int) -> None:
        super().prepare(data, seed)
        self.seed, self.people = seed, torch.tensor(data.people())[data.rows("train")]

    @torch.no_grad()
    def place_centroids(
        self, censor: CentroidCensor, inputs: Tensor, rows: Tensor, most: int
    ) -> None:
        """For these `rows` of the training `inputs`."""
        from sklearn.cluster import KMeans  # Slow to import, and only this needs it.

        place = censor.backbone
        assert isinstance(place, Place)
        place.readers.load_state_dict(self.reading.readers.state_dict())
        place.axes.copy_(principal_axes(on_sphere(place.readers.scaled(inputs)), censor.dim))
        if len(self.people[rows].unique()) < MIN_PEOPLE:
            rows = torch.arange(len(inputs))
        directions, unseen = place.direction(inputs[rows]), self.reading.unseen.cpu()[rows]
        some = directions[:: 1 + len(directions) // MAX_CLUSTERED]
        count = min(most, self.config.count, len(some.unique(dim=0)))
        means = KMeans(count, n_init=3, random_state=self.seed % 2**32).fit(some.numpy())
        centroids = torch.tensor(means.cluster_centers_).float()
        secrets = unseen.split(list(self.problem.sensitive_classes), 1)
        for move in range(MOVES + 1):
            gains = _nearness(directions, centroids)
            costs = tilt_costs(gains, secrets, self.config.lambda_, self.config.metrics)
            if move < MOVES:
                chosen = (gains - unseen @ costs.T).argmax(1)
                centroids = _moved(
                    centroids, chosen, directions, self.people[rows], move + 1 == MOVES
                )
        # With too few different rows, the spare places repeat earlier ones.
        order = torch.arange(self.config.count) % len(centroids)
        censor.mean.weight.copy_(torch.cat([centroids, -costs], 1)[order])
        censor.mean.bias.copy_(-centroids.square().sum(1)[order] / 2)
        censor.centroids.copy_(centroids[order])
