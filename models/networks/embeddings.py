"""Networks on embeddings: small attribute classifiers, and a map to fewer dimensions."""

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
from infocensor.models.dense import LINEAR_BRANCH_SCALE
from infocensor.models.layers import Adam, Dropout, update_moving_average
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.mlp import Mlp
from infocensor.support.cuda_graphs import StepGraph

# The number of attribute classifiers, the size of each one's hidden layer, and their batch size.
MEMBERS, WIDTH, BATCH = 4, 192, 256
# Training stops after a few rounds that do not lower the loss on each member's own fold.
ROUND_STEPS, MAX_ROUNDS, PATIENCE, MIN_GAIN = 60, 25, 2, 1e-3


class Scaled(nn.Module):
    """Centres vectors, and scales them by one factor so that their entries' mean square is one.

    A single factor preserves the angles between the centred vectors.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.centre, self.spread = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(()))

    def fit(self, inputs: Tensor) -> None:
        """Sets the centre and the scale from these inputs."""
        self.centre.copy_(inputs.mean(0))
        self.spread.copy_((inputs - self.centre).square().mean().sqrt().clamp_min(1e-20))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.centre) / self.spread


class AttributeClassifiers(nn.Module):
    """A cross-fitted ensemble of small MLPs that predict the sensitive attributes.

    Calling it returns the members' mean p(s|x), with the classes of all attributes concatenated.
    """

    def __init__(self, size: int, classes: Sequence[int]) -> None:
        super().__init__()
        self.classes, self.scaled = list(classes), Scaled(size)
        # An input with few dimensions has none to spare, so it gets no input dropout.
        self.thin, self.dropout = Dropout(0.2 if size >= 64 else 0.0), Dropout(0.3)
        self.first = nn.Linear(size, MEMBERS * WIDTH)
        self.second = nn.Linear(WIDTH, MEMBERS * sum(classes))

    def scores(self, scaled: Tensor) -> Tensor:
        """Returns every member's logits, of shape (rows, members, classes of all attributes)."""
        hidden: Tensor = self.dropout(self.first(self.thin(scaled)).relu())
        hidden = hidden.unflatten(1, (MEMBERS, WIDTH))
        weight = self.second.weight.view(MEMBERS, -1, WIDTH)
        products = (hidden.transpose(0, 1) @ weight.mT).transpose(0, 1)
        return products + self.second.bias.view(MEMBERS, -1)

    def posteriors(self, scores: Tensor) -> Tensor:
        """Applies a softmax to each attribute's logits separately."""
        return torch.cat([part.softmax(-1) for part in scores.split(self.classes, -1)], -1)

    def from_scaled(self, scaled: Tensor) -> Tensor:
        """Returns the members' mean p(s|x), for inputs that are already scaled."""
        return self.posteriors(self.scores(scaled)).mean(1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.from_scaled(self.scaled(inputs))


def train_attribute_classifiers(
    inputs: Tensor, labels: Sequence[Labels], people: Tensor
) -> tuple[AttributeClassifiers, Tensor]:
    """Trains the attribute classifiers, and returns them with each row's out-of-fold posteriors.

    A person's rows share a fold, so a row's posteriors come from the member that did not train on
    its person. The classifiers are a moving average of the weights in training.
    """
    device, all_rows = inputs.device, torch.arange(len(inputs), device=inputs.device)
    classifiers = AttributeClassifiers(
        inputs.shape[1], [len(attribute.classes) for attribute in labels]
    ).to(device)
    classifiers.scaled.fit(inputs)
    distinct, person = people.unique(return_inverse=True)
    folds = (torch.randperm(len(distinct))[person] % MEMBERS).to(device)
    scaled = classifiers.scaled(inputs)
    trains_on = folds[:, None] != torch.arange(MEMBERS, device=device)

    def losses(scores: Tensor, rows: Tensor) -> Tensor:
        pairs = zip(scores.split(classifiers.classes, 2), labels, strict=True)
        attribute_losses = [
            cross_entropy(
                logits.mT, truth.codes[rows, None].expand(-1, logits.shape[1]), reduction="none"
            )
            for logits, truth in pairs
        ]
        return torch.stack(attribute_losses).sum(0)

    learner, lowest, stale_rounds = copy.deepcopy(classifiers).train(), math.inf, 0
    optimiser = Adam(learner.parameters(), lr=2e-3, weight_decay=0.05, decoupled_weight_decay=True)
    best = copy.deepcopy(classifiers.eval())
    out_of_fold = torch.zeros(len(inputs), sum(classifiers.classes))

    def step(rows: Tensor) -> None:
        optimiser.descend((losses(learner.scores(scaled[rows]), rows) * trains_on[rows]).mean())
        update_moving_average(classifiers, learner, 0.04)

    graph = StepGraph[None]()
    for _ in range(MAX_ROUNDS):
        for rows in torch.randint(
            len(inputs), (ROUND_STEPS, min(BATCH, len(inputs))), device=device
        ):
            graph.run(step, rows)
        with torch.no_grad():
            scores = torch.cat([classifiers.scores(part) for part in scaled.split(4096)])[
                all_rows, folds
            ]
            loss = float(losses(scores[:, None], all_rows).mean())
        stale_rounds = 0 if loss < lowest - MIN_GAIN else stale_rounds + 1
        if loss < lowest:
            best = copy.deepcopy(classifiers)
            lowest = loss
            out_of_fold = classifiers.posteriors(scores)
        if stale_rounds == PATIENCE:
            break
    return best.requires_grad_(False), out_of_fold


def on_sphere(vectors: Tensor) -> Tensor:
    """Rescales each vector so that its entries have a mean square of one."""
    return torch.mul(normalize(vectors, dim=1), vectors.shape[1] ** 0.5)


def principal_axes(directions: Tensor, count: int) -> Tensor:
    """Returns the `count` leading principal axes as rows, that of the most variance first."""
    _, axes = torch.linalg.eigh((directions.T @ directions).double().cpu())
    return torch.flip(axes.T, [0])[:count].to(directions)


class ResidualMlp(nn.Module):
    """A linear map plus an MLP with one hidden layer. Inputs and outputs lie on a sphere."""

    def __init__(self, size: int, hidden: int, dim: int) -> None:
        super().__init__()
        self.scaled, self.linear = Scaled(size), nn.Linear(size, dim)
        self.hidden, self.change = nn.Linear(size, hidden), nn.Linear(hidden, dim, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        directions = on_sphere(self.scaled(inputs))
        change = self.change(gelu(self.hidden(directions)))
        # The output has a fixed length, or the map could scale it up until the noise is negligible.
        return on_sphere(LINEAR_BRANCH_SCALE * self.linear(directions) + change)


class Residual(Architecture):
    """The architecture of a residual MLP on embeddings, for data with no target."""

    kind: Literal["residual"] = "residual"
    # It is capped at the inputs' own dimension.
    dim: PositiveInt = 4096
    hidden: tuple[PositiveInt, ...] = Field(default=(384,), min_length=1, max_length=1)

    def backbone(self, size: int) -> ResidualMlp:
        return ResidualMlp(size, self.hidden[0], min(self.dim, size))

    def censor(self, size: int, release: ReleaseKind) -> Censor:
        dim = min(self.dim, size)
        return Censor(self.backbone(size), dim, dim, release=release)

    def single(self) -> Architecture:
        return Mlp()

    @torch.no_grad()
    def start(self, censor: Censor, data: Dataset) -> None:
        """Initialises the encoder as the projection on the training rows' principal axes."""
        residual, inputs = censor.backbone, data.inputs[data.rows("train")]
        assert isinstance(residual, ResidualMlp)
        residual.scaled.fit(inputs)
        residual.linear.weight.copy_(
            principal_axes(on_sphere(residual.scaled(inputs)), censor.dim) / LINEAR_BRANCH_SCALE
        )
        for weights in (
            residual.linear.bias,
            residual.change.weight,
            censor.mean.bias,
            *censor.log_variance.parameters(),
        ):
            weights.zero_()
        nn.init.eye_(censor.mean.weight)
