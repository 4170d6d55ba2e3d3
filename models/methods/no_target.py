"""What the methods with no target share: attribute classifiers, and fitting tilted centroids."""

from typing import NamedTuple, TypeVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from infocensor.data.dataset import Dataset
from infocensor.models.censor import CentroidCensor
from infocensor.models.methods.base import ConfigT, Method
from infocensor.models.networks.centroids import CentroidFeatures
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

# How many times the centroids are recomputed from the rows that the tilt assigns to them.
CENTROID_UPDATES = 2
FEWEST_CENTROIDS = 8
# The centroids start from k-means on no more rows than this.
MAX_CLUSTERED = 20_000
# With more classes than this, only their means are compared, and not their covariances.
MAX_COVARIANCES = 32


class TrainedClassifiers(NamedTuple):
    """The attribute classifiers, and their out-of-fold posteriors for the training rows."""

    readers: AttributeClassifiers
    # Each training row's p(s|x), from the member that did not train on it.
    unseen: Tensor


def fit_attribute_classifiers(data: Dataset, seed: int) -> TrainedClassifiers:
    """Trains classifiers of all sensitive attributes on the dataset's training rows."""
    rows = data.rows("train")
    labels = [attribute.take(rows) for attribute in data.sensitive.values()]
    with seeded("readers", seed):
        return TrainedClassifiers(
            *train_attribute_classifiers(
                data.inputs[rows], labels, torch.tensor(data.people())[rows]
            )
        )


class NoTarget(Method[ConfigT]):
    """A method for embeddings with no target. It first trains classifiers of the attributes."""

    serves = ("geometry",)
    # `prepare` sets this. It is cached on the dataset, so all candidates of a search share it.
    reading: TrainedClassifiers

    def prepare(self, data: Dataset, seed: int) -> None:
        self.reading = data.remembered(
            ("reading", seed), lambda: fit_attribute_classifiers(data, seed)
        )


class CentroidConfig(TiltConfig):
    # The most centroids that there may be.
    count: int = Field(default=32, ge=2, le=256)
    # The release's dimension, if the input's is larger.
    width: PositiveInt = 128


CentroidConfigT = TypeVar("CentroidConfigT", bound=CentroidConfig)


def _similarities(directions: Tensor, centroids: Tensor) -> Tensor:
    """Returns minus half the squared distance to each centroid, up to a constant for each row."""
    return directions @ centroids.T - centroids.square().sum(1) / 2


def _updated_centroids(
    centroids: Tensor, assignment: Tensor, directions: Tensor, people: Tensor, last: bool
) -> Tensor:
    """Returns the centroids, each moved to the mean of the people whose rows it was assigned.

    Each person counts once, and so does the old centroid. The `last` update gives the centroids
    that are stored, so it drops those with fewer than `MIN_PEOPLE` people.
    """
    (centroid, _), pair, rows_per_pair = torch.stack([assignment, people]).unique(
        dim=1, return_inverse=True, return_counts=True
    )
    sizes = centroid.bincount(minlength=len(centroids))
    moved = centroids.index_add(0, assignment, directions / rows_per_pair[pair, None]) / (
        sizes[:, None] + 1
    )
    kept = sizes >= (MIN_PEOPLE if last else 0)
    return moved[kept] if kept.any() else directions.mean(0, keepdim=True)


class WithCentroids(NoTarget[CentroidConfigT]):
    """A method that fits tilted centroids in `finish`, and takes no gradient steps."""

    @classmethod
    def has_steps(cls, task: Task | type[Task]) -> bool:
        return False

    def prepare(self, data: Dataset, seed: int) -> None:
        super().prepare(data, seed)
        self.seed, self.people = seed, torch.tensor(data.people())[data.rows("train")]

    @torch.no_grad()
    def place_centroids(
        self, censor: CentroidCensor, inputs: Tensor, rows: Tensor, max_count: int
    ) -> None:
        """Fits up to `max_count` centroids to these `rows` of the training `inputs`.

        It starts from k-means, and then alternates between solving the tilt and moving the
        centroids. The result is written into `censor`.
        """
        from sklearn.cluster import KMeans  # Slow to import, and only this needs it.

        backbone = censor.backbone
        assert isinstance(backbone, CentroidFeatures)
        backbone.readers.load_state_dict(self.reading.readers.state_dict())
        backbone.axes.copy_(principal_axes(on_sphere(backbone.readers.scaled(inputs)), censor.dim))
        if len(self.people[rows].unique()) < MIN_PEOPLE:
            rows = torch.arange(len(inputs))
        directions, out_of_fold = backbone.direction(inputs[rows]), self.reading.unseen.cpu()[rows]
        sample = directions[:: 1 + len(directions) // MAX_CLUSTERED]
        count = min(max_count, self.config.count, len(sample.unique(dim=0)))
        k_means = KMeans(count, n_init=3, random_state=self.seed % 2**32).fit(sample.numpy())
        centroids = torch.tensor(k_means.cluster_centers_).float()
        posteriors = out_of_fold.split(list(self.problem.sensitive_classes), 1)
        for update in range(CENTROID_UPDATES + 1):
            gains = _similarities(directions, centroids)
            costs = tilt_costs(gains, posteriors, self.config.lambda_, self.config.metrics)
            if update < CENTROID_UPDATES:
                assignment = (gains - out_of_fold @ costs.T).argmax(1)
                centroids = _updated_centroids(
                    centroids,
                    assignment,
                    directions,
                    self.people[rows],
                    update + 1 == CENTROID_UPDATES,
                )
        # If there are fewer centroids than slots, the spare slots repeat earlier centroids.
        order = torch.arange(self.config.count) % len(centroids)
        censor.mean.weight.copy_(torch.cat([centroids, -costs], 1)[order])
        censor.mean.bias.copy_(-centroids.square().sum(1)[order] / 2)
        censor.centroids.copy_(centroids[order])
