"""Small networks that read the attributes from a vector. Each learns from all folds but one."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from infocensor.data.dataset import Labels
from infocensor.models.layers import Dropout, follow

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


class Readers(nn.Module):
    """Gives the members' mean p(s|x), for the classes of all attributes side by side."""

    def __init__(self, size: int, classes: Sequence[int]) -> None:
        super().__init__()
        self.classes, self.scaled = list(classes), Scaled(size)
        # A narrow input has no entries to spare.
        self.thin, self.dropout = Dropout(0.2 * (size >= 64)), Dropout(0.3)
        self.first, self.second = (
            nn.Linear(size, MEMBERS * WIDTH),
            nn.Linear(WIDTH, MEMBERS * sum(classes)),
        )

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


def train_readers(
    inputs: Tensor, labels: Sequence[Labels], people: Tensor
) -> tuple[Readers, Tensor]:
    """The readers, and each row's posteriors from the one that did not learn from its person."""
    device, every = inputs.device, torch.arange(len(inputs), device=inputs.device)
    readers = Readers(inputs.shape[1], [len(own.classes) for own in labels]).to(device)
    readers.scaled.fit(inputs)
    distinct, person = people.unique(return_inverse=True)
    folds = (torch.randperm(len(distinct))[person] % MEMBERS).to(device)
    scaled, learns = readers.scaled(inputs), folds[:, None] != torch.arange(MEMBERS, device=device)

    def losses(scores: Tensor, rows: Tensor) -> Tensor:
        pairs = zip(scores.split(readers.classes, 2), labels, strict=True)
        each = [
            cross_entropy(
                own.mT, known.codes[rows, None].expand(-1, own.shape[1]), reduction="none"
            )
            for own, known in pairs
        ]
        return torch.stack(each).sum(0)

    learner, lowest, waited = copy.deepcopy(readers).train(), math.inf, 0
    optimiser = torch.optim.AdamW(learner.parameters(), 2e-3, weight_decay=0.05, fused=True)
    best, unseen = copy.deepcopy(readers.eval()), torch.zeros(len(inputs), sum(readers.classes))
    for _ in range(MAX_ROUNDS):
        for rows in torch.randint(
            len(inputs), (ROUND_STEPS, min(BATCH, len(inputs))), device=device
        ):
            optimiser.zero_grad()
            torch.autograd.backward(
                (losses(learner.scores(scaled[rows]), rows) * learns[rows]).mean()
            )
            optimiser.step()
            follow(readers, learner, 0.04)
        with torch.no_grad():
            scores = torch.cat([readers.scores(part) for part in scaled.split(4096)])[every, folds]
            loss = float(losses(scores[:, None], every).mean())
        waited = 0 if loss < lowest - MIN_GAIN else waited + 1
        if loss < lowest:
            best, lowest, unseen = copy.deepcopy(readers), loss, readers.posteriors(scores)
        if waited == PATIENCE:
            break
    return best.requires_grad_(False), unseen
