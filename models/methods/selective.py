"""For embeddings with no target: only the rows that give an attribute away are sent as centroids.

A smooth map hides a leak, and a patient attacker finds much of it again. This destroys it, and
where few rows carry most of the leak, as with texts, it costs fewer neighbours.
"""

import math

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from infocensor.models.dense import LIKENESS
from infocensor.models.methods.base import Batch, Problem
from infocensor.models.methods.no_target import FEWEST_CENTROIDS, CentroidConfig, WithCentroids
from infocensor.models.networks.centroids import SelectivelyQuantised, SelectiveQuantiser
from infocensor.models.search import Search, bisect

BALANCING_STEPS = 40
# With fewer, the tilt would not hold on new rows.
VEILED_PER_CENTROID = 100
KNEE_SHARES, SHARE_STEP = (0.1, 0.25, 0.45, 0.7), 0.015


class SelectiveConfig(CentroidConfig):
    # The share of rows to veil.
    share: float = Field(default=0.3, ge=0, le=1)
    # Of the other rows, whose entries have a standard deviation of 1.
    noise: PositiveFloat = 0.05
    width: PositiveInt = 512
    count: int = Field(default=64, ge=2, le=256)


class Selective(WithCentroids[SelectiveConfig]):
    Config = SelectiveConfig
    ranges = {"share": (0.05, 0.9)}
    release = "measured"
    strength_key = "share"
    usual_strength = 0.3

    @classmethod
    def propose(cls, search: Search) -> None:
        goal = search.goal
        if goal.is_knee:
            for share in KNEE_SHARES:
                search.attempt(share)
        elif goal.min_score is None:
            bisect(lambda kept: goal.safely_met_by(search.attempt(round(1 - kept, 3))), 0, 1, 5)
        else:
            search.attempt(cls.strength_keeping(search, search.aim))

    @classmethod
    def strength_keeping(cls, search: Search, score: float) -> float:
        # The tilt is slow to solve and costs few neighbours, so the share is first sought without.
        share = bisect(lambda quantised: search.score(quantised, lambda_=0) >= score, 0, 1, 7)
        while share and search.score(share) < score:
            share = max(0, round(share - SHARE_STEP, 3))
        return share

    def __init__(self, config: SelectiveConfig, problem: Problem) -> None:
        dim = min(config.width, problem.input_size)
        network = SelectivelyQuantised(
            dim=dim, count=config.count, outputs=problem.sensitive_classes
        )
        super().__init__(config, problem._replace(network=network))

    def _rows_to_quantise(self, quantiser: SelectiveQuantiser) -> torch.Tensor:
        """The most telling ones, in such a mix that being veiled tells nothing."""
        unseen = self.reading.unseen.cpu()
        prior, count = unseen.mean(0), max(1, round(self.config.share * len(unseen)))
        quantiser.neutral.copy_(prior)
        quantiser.weights.copy_(prior.clamp_min(1e-6).rsqrt())
        for _ in range(BALANCING_STEPS):
            rows = quantiser.telling(unseen).topk(count).indices
            quantiser.neutral.add_(unseen[rows].mean(0) - prior, alpha=0.1)
        telling, rows = quantiser.telling(unseen).topk(count)
        # A new row may tell more, or less, than any of these.
        edges = {0.0: torch.finfo(telling.dtype).max, 1.0: -1.0}
        quantiser.threshold.fill_(edges.get(self.config.share, float(telling[-1])))
        return rows

    @torch.no_grad()
    def finish(self, training: Batch) -> None:
        censor, quantiser = self.censor, self.censor.backbone
        assert isinstance(quantiser, SelectiveQuantiser)
        rows = self._rows_to_quantise(quantiser)
        most = max(len(rows) // VEILED_PER_CENTROID, FEWEST_CENTROIDS)
        self.place_centroids(quantiser.coarse, training.inputs, rows, most)
        for weights in (*censor.mean.parameters(), *censor.log_variance.parameters()):
            weights.zero_()
        torch.nn.init.eye_(censor.mean.weight)
        faint = 2 * math.log(self.config.noise)
        censor.log_variance.bias.fill_(faint)
        censor.log_variance.weight[:, -1] = math.log(1 - LIKENESS**2) - faint
