"""One of a few centroids of the embeddings, chosen by the tilted rule. Its certificate is exact."""

import torch

from infocensor.models.censor import CentroidCensor
from infocensor.models.methods.base import Batch, Problem
from infocensor.models.methods.no_target import CentroidConfig, WithCentroids
from infocensor.models.networks.centroids import Centroids


class Centroid(WithCentroids[CentroidConfig]):
    Config = CentroidConfig
    release = "centroid"
    usual_strength = 2.0

    def __init__(self, config: CentroidConfig, problem: Problem) -> None:
        dim = min(config.width, problem.input_size)
        network = Centroids(dim=dim, count=config.count, outputs=problem.sensitive_classes)
        super().__init__(config, problem._replace(network=network))

    def finish(self, training: Batch) -> None:
        assert isinstance(self.censor, CentroidCensor)
        every = torch.arange(len(training.inputs))
        self.place_centroids(self.censor, training.inputs, every, self.config.count)
