"""Releases one of a few centroids of the embeddings, chosen by the tilted rule.

The release is discrete, so its certificate is exact.
"""

from collections.abc import Sequence
from typing import Any

import torch

from infocensor.leakage.certificate import Metric
from infocensor.models.censor import CentroidCensor
from infocensor.models.methods.base import Batch, Problem
from infocensor.models.methods.no_target import FEWEST_CENTROIDS, CentroidConfig, WithCentroids
from infocensor.models.networks.centroids import Centroids
from infocensor.models.search import Search
from infocensor.models.strategy import TiltSearch

# With fewer rows, the tilt would overfit the training rows, and the certificate would be loose.
ROWS_PER_CENTROID = 300
# Each time that the certificate misses its budget, this share of the centroids is kept.
KEPT_SHARE = 0.7
MIN_COUNT = 4


class CentroidSearch(TiltSearch):
    """Sets the number of centroids from the rows, and lowers it to meet a budget."""

    usual_strength = 2.0

    def usual_keys(self, rows: int, metrics: Sequence[Metric]) -> dict[str, Any]:
        count = min(max(rows // ROWS_PER_CENTROID, FEWEST_CENTROIDS), CentroidConfig().count)
        return super().usual_keys(rows, metrics) | {"count": count}

    def propose(self, search: Search) -> None:
        """Tries the default strength, and then fewer centroids if that misses the budget.

        The default tilt already balances the attribute within every centroid, so a stronger one
        would not help.
        """
        goal, trial = search.goal, search.attempt(self.usual_strength)
        if goal.budget is None or goal.safely_met_by(trial):
            super().propose(search)
            return
        count = 0 if "count" in search.fixed else trial.centroids or 0
        while count > MIN_COUNT and not goal.safely_met_by(trial):
            count = max(MIN_COUNT, int(KEPT_SHARE * count))
            trial = search.measure(self.usual_strength, count=count)


class Centroid(WithCentroids[CentroidConfig]):
    """Quantises every row to a centroid. It has no gradient steps of its own."""

    Strategy = CentroidSearch
    Config = CentroidConfig
    release = "centroid"
    promises_certificate = True

    def __init__(self, config: CentroidConfig, problem: Problem) -> None:
        dim = min(config.width, problem.input_size)
        network = Centroids(dim=dim, count=config.count, outputs=problem.sensitive_classes)
        super().__init__(config, problem._replace(network=network))

    def finish(self, training: Batch) -> None:
        assert isinstance(self.censor, CentroidCensor)
        all_rows = torch.arange(len(training.inputs))
        self.place_centroids(self.censor, training.inputs, all_rows, self.config.count)
