"""One of a few centroids of the embeddings, chosen by the tilted rule. Its certificate is exact."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from infocensor.data.dataset import Dataset
from infocensor.models.censor import CentroidCensor
from infocensor.models.methods.base import Batch, Problem
from infocensor.models.methods.no_target import NoTarget
from infocensor.models.networks.centroids import Centroids, Place
from infocensor.models.networks.residual import on_sphere, principal_axes
from infocensor.models.tilt import TiltConfig, tilt_costs

# How often the centroids move to the rows that the tilt has given them.
MOVES = 2


class CentroidConfig(TiltConfig):
    count: int = Field(default=32, ge=2, le=256)
    # The release's width, if the input is wider.
    width: PositiveInt = 128


def _nearness(directions: Tensor, centroids: Tensor) -> Tensor:
    """Minus half the squared distance, but for a term that all centroids share."""
    return directions @ centroids.T - centroids.square().sum(1) / 2


class Centroid(NoTarget[CentroidConfig]):
    Config = CentroidConfig
    release = "centroid"
    usual_strength = 2.0
    has_steps = False

    def __init__(self, config: CentroidConfig, problem: Problem) -> None:
        dim = min(config.width, problem.input_size)
        network = Centroids(dim=dim, count=config.count, outputs=problem.sensitive_classes)
        super().__init__(config, problem._replace(network=network))

    def prepare(self, data: Dataset, seed: int) -> None:
        super().prepare(data, seed)
        self.seed = seed

    @torch.no_grad()
    def finish(self, training: Batch) -> None:
        from sklearn.cluster import KMeans  # Slow to import, and only this needs it.

        censor, place = self.censor, self.censor.backbone
        assert isinstance(censor, CentroidCensor) and isinstance(place, Place)
        place.readers.load_state_dict(self.reading.readers.state_dict())
        place.axes.copy_(
            principal_axes(on_sphere(place.readers.scaled(training.inputs)), censor.dim)
        )
        directions, unseen = place.direction(training.inputs), self.reading.unseen.cpu()
        count = min(self.config.count, len(directions.unique(dim=0)))
        means = KMeans(count, n_init=3, random_state=self.seed % 2**32).fit(directions.numpy())
        centroids = torch.tensor(means.cluster_centers_).float()
        secrets = unseen.split(list(self.problem.sensitive_classes), 1)
        for move in range(MOVES + 1):
            gains = _nearness(directions, centroids)
            costs = tilt_costs(gains, secrets, self.config.lambda_, self.config.metrics)
            if move < MOVES:
                chosen = (gains - unseen @ costs.T).argmax(1)
                sizes = chosen.bincount(minlength=count)[:, None] + 1
                centroids = centroids.index_add(0, chosen, directions) / sizes
        # With too few different rows, the spare places repeat earlier ones.
        order = torch.arange(self.config.count) % count
        censor.mean.weight.copy_(torch.cat([centroids, -costs], 1)[order])
        censor.mean.bias.copy_(-centroids.square().sum(1)[order] / 2)
        censor.centroids.copy_(centroids[order])
