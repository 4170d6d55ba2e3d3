"""For embeddings with no target: a learned map and some noise, which keep a row's neighbours.

Two critics oppose it, on whitened releases. One is a network. The other compares the classes' means
and covariances, which has a closed form and so cannot be outrun. Both are taught with p(s|x) in
place of the labels, which a map could memorise.
"""

import copy
import math

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from infocensor.data.dataset import Dataset
from infocensor.leakage.neighbours import nearest_rows
from infocensor.models.layers import follow
from infocensor.models.methods.base import Batch, Losses, Problem
from infocensor.models.methods.no_target import MAX_COVARIANCES, NoTarget
from infocensor.models.networks.embeddings import Residual
from infocensor.models.release import encode_all
from infocensor.models.search import Search, Trial, bisect
from infocensor.support.spec import Spec

# The weights of the network critic and the moment critic at λ = 1, and of staying near the start.
NETWORK, MOMENTS, ANCHOR = 5.0, 1.0, 0.2
# The map opposes the critic's accuracy, which this makes smooth. Opposing its loss leaves more.
SOFTNESS = 0.25
CRITIC_STEPS, WHITEN_EVERY = 2, 50
# A row comes with this many of its nearest, which are sought in blocks so that time stays linear.
COMPANIONS, NEAR, BLOCK = 3, 20, 20_000
# Each map takes as long as an audit's MLPs, so a search has few. Its noise is quick to change.
MAPS, LEAST_NOISE, MOST_NOISE = 3, 0.1, 3.0
# A narrow release may need as little as this, to tell its records apart.
FAINTEST = 1e-4


class GeometryConfig(Spec):
    lambda_: NonNegativeFloat = Field(default=1.0, alias="lambda")
    # The noise's standard deviation, where the release's entries have one of 1.
    noise: PositiveFloat = 0.25
    # The release's width, if the input is wider. A narrow one has fewer places to hide a leak in.
    width: PositiveInt = 96


class Geometry(NoTarget[GeometryConfig]):
    Config = GeometryConfig
    release = "measured"
    usual_strength = 1.0
    late_keys = ("noise",)

    @classmethod
    def at_strength(cls, strength: float) -> Spec:
        width = min(256, max(16, 8 * round(12 / max(strength, 1e-3))))
        return GeometryConfig.model_validate({"lambda": strength, "width": width})

    @classmethod
    def propose(cls, search: Search) -> None:
        search.anticipate(*search.first_steps(cls.usual_strength))
        goal, best = search.goal, search.strengths(cls.usual_strength, MAPS)
        if best is None or goal.budget is None or goal.min_score is not None:
            return
        # More noise for a map that misses its budget, and less for one that meets it.
        met, noise = goal.safely_met_by(best), best.noise or LEAST_NOISE
        for _ in range(2 if met else 4):
            noise = round(min(MOST_NOISE, max(LEAST_NOISE, noise * (0.6 if met else 1.7))), 3)
            if goal.safely_met_by(search.measure(best.strength, noise=noise)) != met:
                return

    @classmethod
    def attempt(cls, search: Search, strength: float) -> Trial:
        """With as much noise as the goal's neighbours allow, and as leaves a record findable."""

        def enough(noise: float) -> bool:
            return search.score(strength, noise=noise) >= search.aim

        noise = GeometryConfig().noise
        if search.goal.min_score is not None:
            noise = bisect(enough, LEAST_NOISE, MOST_NOISE, 7)
        if not search.keeps_self_retrieval(strength, noise=noise):
            noise = bisect(
                lambda less: search.keeps_self_retrieval(strength, noise=less), FAINTEST, noise, 7
            )
        return search.measure(strength, noise=noise)

    def __init__(self, config: GeometryConfig, problem: Problem) -> None:
        network = Residual(dim=min(config.width, problem.input_size), hidden=problem.network.hidden)
        super().__init__(config, problem._replace(network=network))
        dim, classes = network.dim, sum(problem.sensitive_classes)
        # The encoder is a moving average of this one, which the critics keep on the move.
        self.learner = copy.deepcopy(self.censor.backbone)
        layers = [nn.Linear(dim, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
        self.critic = nn.Sequential(*layers, nn.Linear(128, classes))
        self.whitening, self.means = nn.Buffer(torch.eye(dim)), nn.Buffer(torch.zeros(classes, dim))
        self.covariances = nn.Buffer(torch.zeros(classes * (classes <= MAX_COVARIANCES), dim, dim))
        self.share, self.steps, self.taken = 1.0, 0, nn.Buffer(torch.zeros(()))

    def betas(self) -> tuple[float, float]:
        # Momentum would carry each player past the other.
        return 0.5, 0.99

    def players(self) -> dict[str, list[nn.Module]]:
        return {"model": [self.learner], "critic": [self.critic]}

    @torch.no_grad()
    def prepare(self, data: Dataset, seed: int) -> None:
        with torch.enable_grad():
            super().prepare(data, seed)
        self.learner.load_state_dict(self.censor.backbone.state_dict())
        self.adjust(self.config)
        self.inputs = data.inputs[rows := data.rows("train")]
        self.places = (
            torch.zeros(len(data), dtype=torch.int64)
            .index_put((rows,), torch.arange(len(rows)))
            .to(data.inputs.device)
        )
        self.soft = torch.cat([self.reading.readers(part) for part in self.inputs.split(4096)])
        blocks = torch.randperm(len(rows)).tensor_split(1 + len(rows) // BLOCK)
        near = [block[nearest_rows(self.inputs[block].cpu(), NEAR)] for block in blocks]
        self.near = torch.cat(near)[torch.cat(blocks).argsort()].to(self.inputs.device)
        self.prior = self.soft.mean(0).clamp_min(1e-6)
        self.starts = torch.cat([self.learner(part) for part in self.inputs.split(4096)])

    @torch.no_grad()
    def adjust(self, config: GeometryConfig) -> None:
        super().adjust(config)
        self.censor.log_variance.bias.fill_(2 * math.log(config.noise))

    def begin_epoch(self, progress: float) -> None:
        self.share, self.steps = min(1.0, 4 * progress), 0
        # The critic must stay ahead, and the map must come to rest.
        self.optimisers["critic"].param_groups[0]["lr"] *= 2
        self.optimisers["model"].param_groups[0]["lr"] *= min(1.0, 2.1 - 2 * progress)

    def _with_neighbours(self, places: Tensor) -> Tensor:
        """A random batch has few near rows, which are what the task is about."""
        anchors = places[: max(1, len(places) // (1 + COMPANIONS))]
        picks = torch.randint(self.near.shape[1], (len(anchors), COMPANIONS), device=places.device)
        return torch.cat([anchors, self.near[anchors[:, None], picks].flatten()])

    def _released(self, inputs: Tensor) -> Tensor:
        mean: Tensor = self.learner(inputs)
        return mean + self.config.noise * torch.randn_like(mean)

    def _log_softmax(self, scores: Tensor) -> Tensor:
        parts = scores.split(list(self.problem.sensitive_classes), 1)
        return torch.cat([part.log_softmax(1) for part in parts], 1)

    def _surprise(self, soft: Tensor) -> Tensor:
        """(classes, rows): weights under which a moment is zero if the release tells nothing."""
        return ((soft - self.prior) / self.prior.sqrt()).T

    def _teach_critics(self, size: int) -> None:
        rows = torch.randint(len(self.inputs), (CRITIC_STEPS * size,), device=self.inputs.device)
        with torch.no_grad():
            if self.steps % WHITEN_EVERY == 0:
                sample = self.learner(self.inputs[:: 1 + len(self.inputs) // 4096])
                variances, axes = torch.linalg.eigh(torch.atleast_2d(sample.T.cov()))
                self.whitening = axes * (variances + self.config.noise**2).rsqrt() @ axes.T
            whitened, soft = self._released(self.inputs[rows]) @ self.whitening, self.soft[rows]
            weights = self._surprise(soft) / len(rows)
            self.means.lerp_(weights @ whitened, 0.2)
            if len(self.covariances):
                self.covariances.lerp_((weights[:, :, None] * whitened).mT @ whitened, 0.05)
        for part, known in zip(whitened.split(size), soft.split(size), strict=True):
            logits = self._log_softmax(self.critic(part) + self.prior.log())
            self.descend(-(known * logits).sum(1).mean(), "critic")

    def step(self, batch: Batch) -> Losses:
        self._teach_critics(len(batch.inputs))
        self.steps += 1
        places = self._with_neighbours(self.places[self.rows])
        released = self._released(inputs := self.inputs[places])
        whitened, soft = released @ self.whitening, self.soft[places]
        witness = self.means @ whitened.T
        if len(self.covariances):
            witness = witness + (whitened @ self.covariances * whitened).sum(2) / 2
        moments = (self._surprise(soft) * witness).sum(0).mean()
        logits = self._log_softmax(self.critic(whitened) / SOFTNESS).exp()
        advantage = ((soft - self.prior) * logits).sum(1).mean()
        task = self.task.loss(released, inputs)
        drift = 1 - cosine_similarity(released, self.starts[places]).mean()
        penalty = self.share * self.config.lambda_ * (NETWORK * advantage + MOMENTS * moments)
        self.descend(task + ANCHOR * drift + penalty)
        follow(self.censor.backbone, self.learner, (8 / self.taken.add_(1)).clamp(0.01, 1))
        return {"task_loss": task, "advantage": advantage, "moments": moments}

    @torch.no_grad()
    def finish(self, training: Batch) -> None:
        """Centres the release, so that an index's plain cosine is the centred one."""
        self.censor.mean.bias.sub_(encode_all(self.censor, training.inputs).mean.mean(0))
