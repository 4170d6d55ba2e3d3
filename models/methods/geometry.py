"""For embeddings with no target: a learned map plus noise, which preserve nearest neighbours.

The map trains against two critics, which see whitened releases. One is a network. The other
compares the classes' means and covariances; it has a closed form, so it cannot lag behind the map.
Both critics learn from soft labels p(s|x), because the map could memorise the hard labels.
"""

import copy
import math

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from infocensor.data.dataset import Dataset
from infocensor.leakage.neighbours import nearest_rows
from infocensor.models.layers import update_moving_average
from infocensor.models.methods.base import Batch, Losses, Problem
from infocensor.models.methods.no_target import MAX_COVARIANCES, NoTarget
from infocensor.models.networks.embeddings import Residual
from infocensor.models.release import encode_all
from infocensor.models.search import Search, Trial, bisect
from infocensor.models.strategy import SearchStrategy
from infocensor.support.spec import Spec

# The weights of the network critic and of the moment critic at λ = 1.
NETWORK_CRITIC_WEIGHT, MOMENT_CRITIC_WEIGHT = 5.0, 1.0
# The weight of the penalty on drifting away from the initial map.
DRIFT_WEIGHT = 0.2
# The map minimises the critic's accuracy, smoothed by a softmax at this temperature. Maximising
# the critic's loss instead leaves a larger leak.
CRITIC_TEMPERATURE = 0.25
CRITIC_STEPS, WHITEN_EVERY = 2, 50
# Each anchor row of a batch comes with this many rows, drawn from this many nearest neighbours.
NEIGHBOURS_PER_ANCHOR, NEIGHBOUR_POOL = 3, 20
# Neighbours are sought within blocks of this many rows, so that the time stays linear.
BLOCK_ROWS = 20_000
# Training a map takes as long as an audit's MLPs, so a search trains few.
MAX_MAPS = 3
# The range in which the noise is searched. Changing it needs no retraining.
LEAST_NOISE, MOST_NOISE = 0.1, 3.0
# A release with few dimensions may need as little noise as this to keep its self-retrieval recall.
MIN_NOISE_FOR_SELF_RETRIEVAL = 1e-4


class GeometryConfig(Spec):
    # The weight of hiding the attribute, against keeping the neighbours.
    lambda_: NonNegativeFloat = Field(default=1.0, alias="lambda")
    # The noise's standard deviation, on a scale where that of the release's entries is 1.
    noise: PositiveFloat = 0.25
    # The release's dimension, if the input's is larger. Fewer dimensions leave less room to leak.
    width: PositiveInt = 96


class GeometrySearch(SearchStrategy):
    """Trains a few maps, and tunes the noise of each without retraining it."""

    usual_strength = 1.0
    late_keys = ("noise",)

    def at_strength(self, strength: float) -> Spec:
        width = min(256, max(16, 8 * round(12 / max(strength, 1e-3))))
        return GeometryConfig.model_validate({"lambda": strength, "width": width})

    def propose(self, search: Search) -> None:
        """Searches over a few strengths. If the goal is only a budget, it then tunes the noise."""
        search.anticipate(*search.first_steps(self.usual_strength))
        goal, best = search.goal, search.strengths(self.usual_strength, MAX_MAPS)
        if best is None or goal.budget is None or goal.min_score is not None:
            return
        # A map that misses its budget gets more noise, and one that meets it gets less.
        met, noise = goal.safely_met_by(best), best.noise or LEAST_NOISE
        for _ in range(2 if met else 4):
            noise = round(min(MOST_NOISE, max(LEAST_NOISE, noise * (0.6 if met else 1.7))), 3)
            if goal.safely_met_by(search.measure(best.strength, noise=noise)) != met:
                return

    def attempt(self, search: Search, strength: float) -> Trial:
        """Returns the trial at this strength, with its noise tuned.

        If the goal requires a k-NN recall, the noise is the most that keeps it. The noise is then
        lowered if self-retrieval needs that.
        """

        def enough(noise: float) -> bool:
            return search.score(strength, noise=noise) >= search.aim

        noise = GeometryConfig().noise
        if search.goal.min_score is not None:
            noise = bisect(enough, LEAST_NOISE, MOST_NOISE, 7)
        if not search.keeps_self_retrieval(strength, noise=noise):
            noise = bisect(
                lambda less: search.keeps_self_retrieval(strength, noise=less),
                MIN_NOISE_FOR_SELF_RETRIEVAL,
                noise,
                7,
            )
        return search.measure(strength, noise=noise)


class Geometry(NoTarget[GeometryConfig]):
    """Trains a residual MLP to keep neighbours, against a network critic and a moment critic."""

    Strategy = GeometrySearch
    Config = GeometryConfig
    release = "measured"

    def __init__(self, config: GeometryConfig, problem: Problem) -> None:
        network = Residual(dim=min(config.width, problem.input_size), hidden=problem.network.hidden)
        super().__init__(config, problem._replace(network=network))
        dim, classes = network.dim, sum(problem.sensitive_classes)
        # The critics keep this network oscillating, so the encoder is a moving average of it.
        self.learner = copy.deepcopy(self.censor.backbone)
        layers = [nn.Linear(dim, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
        self.critic = nn.Sequential(*layers, nn.Linear(128, classes))
        self.whitening, self.means = nn.Buffer(torch.eye(dim)), nn.Buffer(torch.zeros(classes, dim))
        covariance_count = classes if classes <= MAX_COVARIANCES else 0
        self.covariances = nn.Buffer(torch.zeros(covariance_count, dim, dim))
        # The share of λ that the warm-up has reached, the steps in this epoch, and those in all.
        self.share, self.steps, self.taken = 1.0, 0, nn.Buffer(torch.zeros(()))

    def betas(self) -> tuple[float, float]:
        # With more momentum, the map and the critic would overshoot each other.
        return 0.5, 0.99

    def players(self) -> dict[str, list[nn.Module]]:
        return {"model": [self.learner], "critic": [self.critic]}

    @torch.no_grad()
    def prepare(self, data: Dataset, seed: int) -> None:
        """Computes each training row's soft labels, nearest neighbours and initial output."""
        with torch.enable_grad():
            super().prepare(data, seed)
        self.learner.load_state_dict(self.censor.backbone.state_dict())
        self.adjust(self.config)
        rows = data.rows("train")
        self.inputs = data.inputs[rows]
        # This maps a row's index in the dataset to its position among the training rows.
        self.places = (
            torch.zeros(len(data), dtype=torch.int64)
            .index_put((rows,), torch.arange(len(rows)))
            .to(data.inputs.device)
        )
        self.soft = torch.cat([self.reading.readers(part) for part in self.inputs.split(4096)])
        blocks = torch.randperm(len(rows)).tensor_split(1 + len(rows) // BLOCK_ROWS)
        near = [block[nearest_rows(self.inputs[block].cpu(), NEIGHBOUR_POOL)] for block in blocks]
        self.near = torch.cat(near)[torch.cat(blocks).argsort()].to(self.inputs.device)
        self.prior = self.soft.mean(0).clamp_min(1e-6)
        self.starts = torch.cat([self.learner(part) for part in self.inputs.split(4096)])

    @torch.no_grad()
    def adjust(self, config: GeometryConfig) -> None:
        super().adjust(config)
        self.censor.log_variance.bias.fill_(2 * math.log(config.noise))

    def begin_epoch(self, progress: float) -> None:
        self.share, self.steps = min(1.0, 4 * progress), 0
        # The critic learns faster so that it stays ahead, and the map slows down to converge.
        self.optimisers["critic"].param_groups[0]["lr"] *= 2
        self.optimisers["model"].param_groups[0]["lr"] *= min(1.0, 2.1 - 2 * progress)

    def _with_neighbours(self, positions: Tensor) -> Tensor:
        """Returns a batch of anchors, taken from `positions`, and a few neighbours of each.

        A random batch has few pairs of neighbours, and those are what the task must preserve.
        """
        anchors = positions[: max(1, len(positions) // (1 + NEIGHBOURS_PER_ANCHOR))]
        picks = torch.randint(
            self.near.shape[1], (len(anchors), NEIGHBOURS_PER_ANCHOR), device=positions.device
        )
        return torch.cat([anchors, self.near[anchors[:, None], picks].flatten()])

    def _released(self, inputs: Tensor) -> Tensor:
        """Returns the output of the network in training, with noise."""
        mean: Tensor = self.learner(inputs)
        return mean + self.config.noise * torch.randn_like(mean)

    def _log_softmax(self, scores: Tensor) -> Tensor:
        """Applies a log-softmax to each attribute's logits separately."""
        parts = scores.split(list(self.problem.sensitive_classes), 1)
        return torch.cat([part.log_softmax(1) for part in parts], 1)

    def _class_contrasts(self, soft: Tensor) -> Tensor:
        """Returns (p(s|x) − p(s)) / √p(s), of shape (classes, rows).

        Under these weights, every moment of the release is zero if it is independent of s.
        """
        return ((soft - self.prior) / self.prior.sqrt()).T

    def _update_critics(self, size: int) -> None:
        """Updates the whitening, the moment critic's running moments and the network critic."""
        rows = torch.randint(len(self.inputs), (CRITIC_STEPS * size,), device=self.inputs.device)
        with torch.no_grad():
            if self.steps % WHITEN_EVERY == 0:
                sample = self.learner(self.inputs[:: 1 + len(self.inputs) // 4096])
                variances, axes = torch.linalg.eigh(torch.atleast_2d(sample.T.cov()))
                self.whitening = axes * (variances + self.config.noise**2).rsqrt() @ axes.T
            whitened, soft = self._released(self.inputs[rows]) @ self.whitening, self.soft[rows]
            weights = self._class_contrasts(soft) / len(rows)
            self.means.lerp_(weights @ whitened, 0.2)
            if len(self.covariances):
                self.covariances.lerp_((weights[:, :, None] * whitened).mT @ whitened, 0.05)
        for part, soft_labels in zip(whitened.split(size), soft.split(size), strict=True):
            log_probabilities = self._log_softmax(self.critic(part) + self.prior.log())
            self.descend(-(soft_labels * log_probabilities).sum(1).mean(), "critic")

    def step(self, batch: Batch) -> Losses:
        self._update_critics(len(batch.inputs))
        self.steps += 1
        positions = self._with_neighbours(self.places[self.rows])
        inputs = self.inputs[positions]
        released = self._released(inputs)
        whitened, soft = released @ self.whitening, self.soft[positions]
        witness = self.means @ whitened.T
        if len(self.covariances):
            witness = witness + (whitened @ self.covariances * whitened).sum(2) / 2
        moments = (self._class_contrasts(soft) * witness).sum(0).mean()
        probabilities = self._log_softmax(self.critic(whitened) / CRITIC_TEMPERATURE).exp()
        advantage = ((soft - self.prior) * probabilities).sum(1).mean()
        task = self.task.loss(released, inputs)
        drift = 1 - cosine_similarity(released, self.starts[positions]).mean()
        penalty = (
            self.share
            * self.config.lambda_
            * (NETWORK_CRITIC_WEIGHT * advantage + MOMENT_CRITIC_WEIGHT * moments)
        )
        self.descend(task + DRIFT_WEIGHT * drift + penalty)
        averaging_rate = (8 / self.taken.add_(1)).clamp(0.01, 1)
        update_moving_average(self.censor.backbone, self.learner, averaging_rate)
        return {"task_loss": task, "advantage": advantage, "moments": moments}

    @torch.no_grad()
    def finish(self, training: Batch) -> None:
        """Centres the release, so that a vector index's plain cosine equals the centred cosine."""
        self.censor.mean.bias.sub_(encode_all(self.censor, training.inputs).mean.mean(0))
