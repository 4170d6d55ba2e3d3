"""Networks on embeddings: small readers of the attributes, and a map to narrower vectors."""

import copy
import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, normalize

from infocensor.data.dataset import Dataset, Labels
from infocensor.models.censor import Censor, ReleaseKind
from infocensor.models.dense import GENTLE
from infocensor.models.layers import Adam, Dropout, follow
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.mlp import Mlp
from infocensor.support.cuda_graphs import StepGraph

MEMBERS, WIDTH, BATCH = 4, 192, 256
# Training stops after a few rounds that do not lower the loss on each member's own fold.
ROUND_STEPS, MAX_ROUNDS, PATIENCE, MIN_GAIN = 60, 25, 2, 1e-3


class Scaled(nn.Module):
    """Centres vectors, and gives their entries a mean square of one. Angles stay."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.centre, self.spread = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(()))

    def fit(self, inputs: Tensor) -> None:
        self.centre.copy_(inputs.mean(0))
        self.spread.copy_((inputs - self.centre).square().mean().sqrt().clamp_min(1e-20))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.centre) / self.spread


class AttributeClassifiers(nn.Module):
    """Gives the members' mean p(s|x), for the classes of all attributes side by side."""

    def __init__(self, size: int, classes: Sequence[int]) -> None:
        super().__init__()
        self.classes, self.scaled = list(classes), Scaled(size)
        # A narrow input has no entries to spare.
        self.thin, self.dropout = Dropout(0.2 * (size >= 64)), Dropout(0.3)
        self.first = nn.Linear(size, MEMBERS * WIDTH)
        self.second = nn.Linear(WIDTH, MEMBERS * sum(classes))

    def scores(self, scaled: Tensor) -> Tensor:
        """(rows, members, classes of all attributes)."""
        hidden: Tensor = self.dropout(self.first(self.thin(scaled)).relu()).unflatten(
            1, (MEMBERS, WIDTH)
        )
        weight = self.second.weight.view(MEMBERS, -1, WIDTH)
        return (hidden.transpose(0, 1) @ weight.mT).transpose(0, 1) + self.second.bias.view(
            MEMBERS, -1
        )

    def posteriors(self, scores: Tensor) -> Tensor:
        return torch.cat([part.softmax(-1) for part in scores.split(self.classes, -1)], -1)

    def from_scaled(self, scaled: Tensor) -> Tensor:
        return self.posteriors(self.scores(scaled)).mean(1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.from_scaled(self.scaled(inputs))


def train_attribute_classifiers(
    inputs: Tensor, labels: Sequence[Labels], people: Tensor
) -> tuple[AttributeClassifiers, Tensor]:
    """The readers, and each row's posteriors from the one that did not learn from its person."""
    device, every = inputs.device, torch.arange(len(inputs), device=inputs.device)
    readers = AttributeClassifiers(
        inputs.shape[1], [len(attribute.classes) for attribute in labels]
    ).to(device)
    readers.scaled.fit(inputs)
    distinct, person = people.unique(return_inverse=True)
    folds = (torch.randperm(len(distinct))[person] % MEMBERS).to(device)
    scaled, learns = readers.scaled(inputs), folds[:, None] != torch.arange(MEMBERS, device=device)

    def losses(scores: Tensor, rows: Tensor) -> Tensor:
        pairs = zip(scores.split(readers.classes, 2), labels, strict=True)
        each = [
            cross_entropy(
                guessed.mT, known.codes[rows, None].expand(-1, guessed.shape[1]), reduction="none"
            )
            for guessed, known in pairs
        ]
        return torch.stack(each).sum(0)

    learner, lowest, waited = copy.deepcopy(readers).train(), math.inf, 0
    optimiser = Adam(learner.parameters(), lr=2e-3, weight_decay=0.05, decoupled_weight_decay=True)
    best, unseen = copy.deepcopy(readers.eval()), torch.zeros(len(inputs), sum(readers.classes))

    def step(rows: Tensor) -> None:
        optimiser.descend((losses(learner.scores(scaled[rows]), rows) * learns[rows]).mean())
        follow(readers, learner, 0.04)

    graph = StepGraph[None]()
    for _ in range(MAX_ROUNDS):
        for rows in torch.randint(
            len(inputs), (ROUND_STEPS, min(BATCH, len(inputs))), device=device
        ):
            graph.run(step, rows)
        with torch.no_grad():
            scores = torch.cat([readers.scores(part) for part in scaled.split(4096)])[every, folds]
            loss = float(losses(scores[:, None], every).mean())
        waited = 0 if loss < lowest - MIN_GAIN else waited + 1
        if loss < lowest:
            best, lowest, unseen = copy.deepcopy(readers), loss, readers.posteriors(scores)
        if waited == PATIENCE:
            break
    return best.requires_grad_(False), unseen


def on_sphere(vectors: Tensor) -> Tensor:
    """Only their directions, with entries of mean square one."""
    return torch.mul(normalize(vectors, dim=1), vectors.shape[1] ** 0.5)


def principal_axes(directions: Tensor, count: int) -> Tensor:
    """(count, size), the most varied first."""
    _, axes = torch.linalg.eigh((directions.T @ directions).double().cpu())
    return torch.flip(axes.T, [0])[:count].to(directions)


class ResidualMlp(nn.Module):
    def __init__(self, size: int, hidden: int, dim: int) -> None:
        super().__init__()
        self.scaled, self.linear = Scaled(size), nn.Linear(size, dim)
        self.hidden, self.change = nn.Linear(size, hidden), nn.Linear(hidden, dim, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        directions = on_sphere(self.scaled(inputs))
        # A fixed length, or the map would outgrow its noise.
        change = self.change(gelu(self.hidden(directions)))
        return on_sphere(GENTLE * self.linear(directions) + change)


class Residual(Architecture):
    kind: Literal["residual"] = "residual"
    # It is cut to the inputs' own width.
    dim: PositiveInt = 4096
    hidden: tuple[PositiveInt, ...] = Field(default=(384,), min_length=1, max_length=1)

    def backbone(self, size: int) -> ResidualMlp:
        return ResidualMlp(size, self.hidden[0], min(self.dim, size))

    def censor(self, size: int, release: ReleaseKind) -> Censor:
        return Censor(self.backbone(size), dim := min(self.dim, size), dim, release=release)

    def single(self) -> Architecture:
        return Mlp()

    @torch.no_grad()
    def start(self, censor: Censor, data: Dataset) -> None:
        residual, inputs = censor.backbone, data.inputs[data.rows("train")]
        assert isinstance(residual, ResidualMlp)
        residual.scaled.fit(inputs)
        residual.linear.weight.copy_(
            principal_axes(on_sphere(residual.scaled(inputs)), censor.dim) / GENTLE
        )
        for weights in (
            residual.linear.bias,
            residual.change.weight,
            censor.mean.bias,
            *censor.log_variance.parameters(),
        ):
            weights.zero_()
        nn.init.eye_(censor.mean.weight)
