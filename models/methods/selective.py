"""For embeddings with no target: only the rows that leak most are sent as noisy centroids.

A smooth map only hides a leak, and a patient attacker recovers much of it. Quantising destroys it.
Where few rows carry most of the leak, as with texts, quantising also costs less k-NN recall.
"""

import math

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from infocensor.models.dense import CENTROID_COSINE
from infocensor.models.methods.base import Batch, Problem
from infocensor.models.methods.no_target import FEWEST_CENTROIDS, CentroidConfig, WithCentroids
from infocensor.models.networks.centroids import SelectivelyQuantised, SelectiveQuantiser
from infocensor.models.search import Search, bisect
from infocensor.models.strategy import TiltSearch

BALANCING_STEPS = 40
# With fewer quantised rows for each centroid, the tilt would not generalise to new rows.
ROWS_PER_CENTROID = 100
KNEE_SHARES, SHARE_STEP = (0.1, 0.25, 0.45, 0.7), 0.015


class SelectiveConfig(CentroidConfig):
    # The share of rows to replace with a noisy centroid.
    share: float = Field(default=0.3, ge=0, le=1)
    # The noise's standard deviation on the other rows, on a scale where their entries have 1.
    noise: PositiveFloat = 0.05
    width: PositiveInt = 512
    count: int = Field(default=64, ge=2, le=256)


class ShareSearch(TiltSearch):
    """Searches the share of rows to quantise, which lies between 0 and 1."""

    usual_strength = 0.3

    def propose(self, search: Search) -> None:
        goal = search.goal
        if goal.is_knee:
            for share in KNEE_SHARES:
                search.attempt(share)
        elif goal.min_score is None:
            bisect(lambda kept: goal.safely_met_by(search.attempt(round(1 - kept, 3))), 0, 1, 5)
        else:
            search.attempt(self.strength_keeping(search, search.aim))

    def strength_keeping(self, search: Search, score: float) -> float:
        # The tilt is slow to solve and costs little recall, so the first search leaves it out.
        share = bisect(lambda quantised: search.score(quantised, lambda_=0) >= score, 0, 1, 7)
        while share and search.score(share) < score:
            share = max(0, round(share - SHARE_STEP, 3))
        return share


class Selective(WithCentroids[SelectiveConfig]):
    """Quantises a share of the rows, and sends the others with a little noise."""

    Strategy = ShareSearch
    Config = SelectiveConfig
    ranges = {"share": (0.05, 0.9)}
    release = "measured"
    strength_key = "share"

    def __init__(self, config: SelectiveConfig, problem: Problem) -> None:
        dim = min(config.width, problem.input_size)
        network = SelectivelyQuantised(
            dim=dim, count=config.count, outputs=problem.sensitive_classes
        )
        super().__init__(config, problem._replace(network=network))

    def _rows_to_quantise(self, quantiser: SelectiveQuantiser) -> torch.Tensor:
        """Sets the quantiser's selection rule, and returns the training rows that it selects.

        These are the rows that leak most. Their classes are balanced to match the prior, so that
        being quantised reveals nothing.
        """
        out_of_fold = self.reading.unseen.cpu()
        prior, count = out_of_fold.mean(0), max(1, round(self.config.share * len(out_of_fold)))
        quantiser.neutral.copy_(prior)
        quantiser.weights.copy_(prior.clamp_min(1e-6).rsqrt())
        for _ in range(BALANCING_STEPS):
            rows = quantiser.leak_scores(out_of_fold).topk(count).indices
            quantiser.neutral.add_(out_of_fold[rows].mean(0) - prior, alpha=0.1)
        leak_scores, rows = quantiser.leak_scores(out_of_fold).topk(count)
        # A new row may leak more or less than any of these, so shares of 0 and 1 need thresholds
        # that lie outside all scores.
        extreme_thresholds = {0.0: torch.finfo(leak_scores.dtype).max, 1.0: -1.0}
        quantiser.threshold.fill_(extreme_thresholds.get(self.config.share, float(leak_scores[-1])))
        return rows

    @torch.no_grad()
    def finish(self, training: Batch) -> None:
        censor, quantiser = self.censor, self.censor.backbone
        assert isinstance(quantiser, SelectiveQuantiser)
        rows = self._rows_to_quantise(quantiser)
        max_count = max(len(rows) // ROWS_PER_CENTROID, FEWEST_CENTROIDS)
        self.place_centroids(quantiser.coarse, training.inputs, rows, max_count)
        for weights in (*censor.mean.parameters(), *censor.log_variance.parameters()):
            weights.zero_()
        torch.nn.init.eye_(censor.mean.weight)
        log_variance = 2 * math.log(self.config.noise)
        censor.log_variance.bias.fill_(log_variance)
        # The last feature marks a quantised row, and raises the noise on it.
        censor.log_variance.weight[:, -1] = math.log(1 - CENTROID_COSINE**2) - log_variance
