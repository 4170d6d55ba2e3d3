"""Boosted trees as plain tensors, so that they are stored and exported like any other weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

DEPTH = 4
SPLITS, LEAVES = 2**DEPTH - 1, 2**DEPTH
RATE, RIDGE, PATIENCE = 0.2, 10.0, 10
# A tree finds its splits on a sample of the rows, and its leaves' values on all of them.
SAMPLE = 4000


def _leaves(inputs: Tensor, feature: Tensor, threshold: Tensor) -> Tensor:
    """Each row's leaf in each tree. The children of node n are 2n + 1 and 2n + 2."""
    first = torch.arange(len(feature), device=inputs.device) * SPLITS
    node: Tensor = torch.zeros_like(first).expand(inputs.shape[0], -1)
    for _ in range(DEPTH):
        values = inputs.gather(1, feature.flatten()[first + node])
        node = 2 * node + 1 + (values > threshold.flatten()[first + node]).long()
    return node.sub(SPLITS)


class Trees(nn.Module):
    """Class scores. One tree serves all classes, and those not yet grown add nothing."""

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
        if tree.children_left[source] >= 0:
            self.feature[index, node] = int(tree.feature[source])
            self.threshold[index, node] = float(tree.threshold[source])
            self._copy_splits(index, tree, tree.children_left[source], 2 * node + 1)
            self._copy_splits(index, tree, tree.children_right[source], 2 * node + 2)

    def boost(self, inputs: Tensor, codes: Tensor, held: Tensor) -> None:
        """Learns from the rows that are not `held`, until those that are stop gaining.

        scikit-learn's own booster keeps its trees private, and grows one for every class.
        """
        from sklearn.tree import DecisionTreeRegressor  # Slow to import.

        known, classes, width = (~held).nonzero()[:, 0], self.value.shape[2], inputs.shape[1]
        truth = one_hot(codes[known], classes).float()
        prior = ((truth.sum(0) + 1) / (len(known) + classes)).log()
        scores, losses = prior.repeat(len(inputs), 1), list[float]()
        for index in range(len(self.value)):
            chances = scores[known].softmax(1)
            errors, sample = truth - chances, torch.randperm(len(known))[:SAMPLE]
            tree = DecisionTreeRegressor(
                max_depth=DEPTH,
                min_samples_leaf=10,
                max_features=min(width, max(8, math.isqrt(3 * width))),
                random_state=index,
            ).fit(inputs[known[sample]].numpy(), errors[sample].numpy())
            self._copy_splits(index, tree.tree_)
            leaves = _leaves(inputs, self.feature[index, None], self.threshold[index, None])[:, 0]
            members = one_hot(leaves[known], LEAVES).float().T
            newton = (members @ errors) / (members @ (chances * (1 - chances)) + RIDGE)
            self.value[index] = RATE * (1 - 1 / classes) * newton
            scores += self.value[index, leaves]
            losses.append(float(cross_entropy(scores[held], codes[held])))
            if index - losses.index(min(losses)) >= PATIENCE:
                break
        self.value[losses.index(min(losses)) + 1 :] = 0
        self.value[0] += prior
