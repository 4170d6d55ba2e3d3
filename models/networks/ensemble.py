"""Calibrated posteriors of the target and the attributes, from cross-fitted classifiers."""

import math
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from infocensor.data.dataset import Dataset
from infocensor.data.splits import stratified_parts
from infocensor.models.layers import minimise
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.cnn import Cnn
from infocensor.models.networks.mlp import Mlp
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.models.networks.series import Conv1d
from infocensor.models.networks.text import Bag, Lstm
from infocensor.support.randomness import derive_seed

DEPTH = 4
SPLITS, LEAVES = 2**DEPTH - 1, 2**DEPTH
RATE, RIDGE, PATIENCE = 0.2, 10.0, 10
# A tree finds its splits on a sample of the rows, and its leaves' values on all of them.
SAMPLE = 4000

# With more classes than this, a label's trees would be slow to grow and large to ship.
MAX_TREE_CLASSES = 32


def _leaves(inputs: Tensor, feature: Tensor, threshold: Tensor) -> Tensor:
    """Returns each row's leaf in each tree. The children of node n are 2n + 1 and 2n + 2."""
    first = torch.arange(len(feature), device=inputs.device) * SPLITS
    node: Tensor = torch.zeros_like(first).expand(inputs.shape[0], -1)
    for _ in range(DEPTH):
        values = inputs.gather(1, feature.flatten()[first + node])
        node = 2 * node + 1 + (values > threshold.flatten()[first + node]).long()
    return node.sub(SPLITS)


class Trees(nn.Module):
    """Gradient-boosted trees, stored as tensors, that map inputs to logits.

    Each tree serves all classes. A tree that is not yet grown adds nothing.
    """

    feature: Tensor
    threshold: Tensor
    value: Tensor

    def __init__(self, rounds: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("feature", torch.zeros(rounds, SPLITS, dtype=torch.long))
        self.register_buffer("threshold", torch.full((rounds, SPLITS), torch.finfo().max))
        self.register_buffer("value", torch.zeros(rounds, LEAVES, classes))

    def forward(self, inputs: Tensor) -> Tensor:
        first = torch.arange(len(self.value), device=inputs.device) * LEAVES
        leaves = first + _leaves(inputs, self.feature, self.threshold)
        return self.value.flatten(0, 1)[leaves].sum(1)

    def _copy_splits(self, index: int, tree: Any, source: int = 0, node: int = 0) -> None:
        """Copies a scikit-learn tree's splits, from its node `source` down, to tree `index`."""
        if tree.children_left[source] >= 0:
            self.feature[index, node] = int(tree.feature[source])
            self.threshold[index, node] = float(tree.threshold[source])
            self._copy_splits(index, tree, tree.children_left[source], 2 * node + 1)
            self._copy_splits(index, tree, tree.children_right[source], 2 * node + 2)

    def boost(self, inputs: Tensor, codes: Tensor, held_out: Tensor) -> None:
        """Grows trees on the rows outside `held_out`, until the held-out loss stops falling.

        scikit-learn's own booster is not used: it keeps its trees private, and grows one for every
        class.
        """
        from sklearn.tree import DecisionTreeRegressor  # Slow to import.

        train_rows = (~held_out).nonzero()[:, 0]
        classes = self.value.shape[2]
        width = inputs.shape[1]
        truth = one_hot(codes[train_rows], classes).float()
        prior = ((truth.sum(0) + 1) / (len(train_rows) + classes)).log()
        logits, losses = prior.repeat(len(inputs), 1), list[float]()
        for index in range(len(self.value)):
            probabilities = logits[train_rows].softmax(1)
            errors, sample = truth - probabilities, torch.randperm(len(train_rows))[:SAMPLE]
            tree = DecisionTreeRegressor(
                max_depth=DEPTH,
                min_samples_leaf=10,
                max_features=min(width, max(8, math.isqrt(3 * width))),
                random_state=index,
            ).fit(inputs[train_rows[sample]].numpy(), errors[sample].numpy())
            self._copy_splits(index, tree.tree_)
            leaves = _leaves(inputs, self.feature[index, None], self.threshold[index, None])[:, 0]
            members = one_hot(leaves[train_rows], LEAVES).float().T
            newton = (members @ errors) / (members @ (probabilities * (1 - probabilities)) + RIDGE)
            self.value[index] = RATE * (1 - 1 / classes) * newton
            logits += self.value[index, leaves]
            losses.append(float(cross_entropy(logits[held_out], codes[held_out])))
            if index - losses.index(min(losses)) >= PATIENCE:
                break
        self.value[losses.index(min(losses)) + 1 :] = 0
        self.value[0] += prior


class CrossFittedEnsemble(Architecture):
    """A classifier for each fold of the training rows, which learns from the other folds."""

    # Stored models know this architecture as "committee".
    kind: Literal["committee"] = "committee"
    member: Annotated[Mlp | Conv1d | Cnn | Lstm | Bag | PluginNetwork, Field(discriminator="kind")]
    # The number of classes of the target, and then of each attribute.
    outputs: tuple[PositiveInt, ...]
    folds: int = Field(ge=2)
    trees: NonNegativeInt
    mirror: bool

    def backbone(self, size: int) -> "Posteriors":
        return Posteriors(self, size)

    def can_capture(self) -> bool:
        return self.member.can_capture()

    def single(self) -> Architecture:
        return self.member

    def draw_folds(self, data: Dataset, seed: int) -> Tensor:
        """Returns each training row's fold, and −1 for other rows. A person's rows share a fold."""
        parts = stratified_parts(
            data.rows("train").numpy(),
            np.zeros(len(data), dtype=int),
            data.people(),
            [1 / self.folds] * (self.folds - 1),
            np.random.default_rng(derive_seed("folds", seed)),
        )
        folds = torch.full((len(data),), -1)
        for fold, rows in enumerate(parts):
            folds[rows] = fold
        return folds


class Member(nn.Module):
    """One fold's classifier of the target and the attributes: a network, and optionally trees."""

    def __init__(self, ensemble: CrossFittedEnsemble, size: int) -> None:
        super().__init__()
        self.outputs = list(ensemble.outputs)
        self.mirror = ensemble.mirror
        architecture = ensemble.member
        self.network = nn.Sequential(
            architecture.backbone(size), nn.Linear(architecture.hidden[-1], sum(self.outputs))
        )
        self.trees = nn.ModuleDict(
            {
                str(label): Trees(ensemble.trees, classes)
                for label, classes in enumerate(self.outputs)
                if ensemble.trees and classes <= MAX_TREE_CLASSES
            }
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns the network's and the trees' logits, as (rows, classes of all labels, 2)."""
        scores = self.network(inputs)
        if self.mirror:
            scores = (scores + self.network(inputs.flip(2))) / 2
        by_trees = [
            self.trees[str(label)](inputs) if str(label) in self.trees else torch.zeros_like(part)
            for label, part in enumerate(scores.split(self.outputs, 1))
        ]
        return torch.stack([scores, torch.cat(by_trees, 1)], 2)


class Posteriors(nn.Module):
    """Maps inputs to the members' mean p(y|x) and each p(s|x), and a tie-breaker for each y."""

    blend: Tensor
    shift: Tensor

    def __init__(self, ensemble: CrossFittedEnsemble, size: int) -> None:
        super().__init__()
        self.committee, self.outputs = ensemble, list(ensemble.outputs)
        self.members = nn.ModuleList(Member(ensemble, size) for _ in range(ensemble.folds))
        self.register_buffer("blend", torch.ones(sum(self.outputs), 2))
        self.register_buffer("shift", torch.zeros(sum(self.outputs)))

    def _calibrated(self, scores: Tensor) -> Tensor:
        """Blends a member's network and tree logits, and returns calibrated posteriors."""
        labels = ((scores * self.blend).sum(2) + self.shift).split(self.outputs, 1)
        return torch.cat([label.softmax(1) for label in labels], 1)

    def _with_tie_breakers(self, posteriors: Tensor, inputs: Tensor) -> Tensor:
        """Appends a pseudo-random value for each target class, computed from the input alone.

        With these, a rule can split rows that have equal posteriors, and still send the same class
        for a record every time.
        """
        angle = inputs.flatten(1).float().sin().sum(1, keepdim=True)
        frequencies = torch.arange(self.outputs[0], device=inputs.device).mul(7.0).add(20).sqrt()
        return torch.cat([posteriors, (angle * frequencies).sin()], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        by_member = [self._calibrated(member(inputs)) for member in self.members]
        return self._with_tie_breakers(torch.stack(by_member).mean(0), inputs)

    @torch.no_grad()
    def _out_of_fold_logits(self, inputs: Tensor, folds: Tensor) -> Tensor:
        """Returns each training row's logits from the member that did not train on it."""
        scores = torch.empty(len(inputs), sum(self.outputs), 2)
        for fold, member in enumerate(self.members):
            for rows in (folds == fold).nonzero()[:, 0].split(256):
                scores[rows] = member(inputs[rows]) if len(rows) else 0
        return scores

    def unseen(self, inputs: Tensor, folds: Tensor) -> Tensor:
        """Returns the out-of-fold posteriors of training rows, followed by their tie-breakers."""
        return self._with_tie_breakers(
            self._calibrated(self._out_of_fold_logits(inputs, folds)), inputs
        )

    def complete(self, inputs: Tensor, labels: list[Tensor], folds: Tensor) -> None:
        """Grows the trees, and calibrates their blend with the networks, which must be trained."""
        for fold, member in enumerate(self.members):
            assert isinstance(member, Member)
            for label, trees in member.trees.items():
                if isinstance(trees, Trees) and (held_out := folds == fold).any():
                    trees.boost(inputs, labels[int(label)], held_out)
        scores = self._out_of_fold_logits(inputs, folds).split(self.outputs, 1)
        blends, shifts = zip(*map(_calibration, scores, labels), strict=True)
        self.blend, self.shift = torch.cat(blends), torch.cat(shifts)


def _calibration(scores: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Fits the weights that blend network and tree logits, and a bias for each class."""
    blend = torch.full((2,), 0.5, requires_grad=True)
    shift = torch.zeros(scores.shape[1], requires_grad=True)

    def loss() -> Tensor:
        ridge = (shift.square().sum() + blend.square().sum()) / len(codes)
        return nn.functional.cross_entropy(scores @ blend + shift, codes) + 0.1 * ridge

    minimise(loss, [blend, shift])
    return blend.detach().expand(len(shift), 2), shift.detach()
