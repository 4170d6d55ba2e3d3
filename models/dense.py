"""NumPy inference for the trained encoders of tables and embeddings.

All releases of these encoders are computed here, so a client does not need torch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Values = NDArray[np.float64]

# This keeps 1 / variance and its products within the range of float32.
LOG_VARIANCE_LIMIT = 20.0
# Every batch is padded to this size. Rounding depends on a batch's size, and must not reveal that
# a record was sent again.
BATCH_ROWS = 256
# The linear branch of a residual MLP is scaled by this, so it learns at this share of the rate.
LINEAR_BRANCH_SCALE = 0.3
# The cosine between a quantised row's release and its centroid. The rest is noise: without it,
# such rows would be near neighbours of all others.
CENTROID_COSINE = 0.55
# Torch's default epsilon for batch norm.
_EPSILON = 1e-5
# The number of modules in each block that `dense_blocks` builds.
_MODULES_PER_BLOCK = 4


def is_dense(network: object, release: object) -> bool:
    """Returns whether `DenseEncoder` can run this kind of network with this kind of release."""
    return network in ("mlp", "residual", "bare", "centroids", "veiled") and release != "label"


def _unit(rows: Values) -> Values:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))


def _on_sphere(rows: Values) -> Values:
    """Rescales each row so that its entries have a mean square of one."""
    return _unit(rows) * math.sqrt(rows.shape[1])


class DenseEncoder:
    """Runs a trained encoder from its `state_dict` and the `network` of its model's record."""

    def __init__(self, state: Mapping[str, Floats], network: Mapping[str, Any]) -> None:
        self.weights = {name: values.astype(np.float64) for name, values in state.items()}
        self.architecture: str = network["kind"]
        # The number of classes of each attribute, for the networks that hold classifiers.
        self.classes: Sequence[int] = network.get("outputs", ())
        # An MLP has a block for each hidden layer. The other architectures have no such blocks.
        self.block_count = len(network["hidden"]) if self.architecture == "mlp" else 0

    def _linear(self, name: str, rows: Values) -> Values:
        return rows @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _scaled(self, name: str, rows: Values) -> Values:
        """Applies the `Scaled` module of that name."""
        return (rows - self.weights[f"{name}.centre"]) / self.weights[f"{name}.spread"]

    def _blocks(self, hidden: Values) -> Values:
        """Runs an MLP's hidden blocks in eval mode: linear, batch norm and ReLU."""
        for index in range(0, _MODULES_PER_BLOCK * self.block_count, _MODULES_PER_BLOCK):
            centre, variance, gain, shift = (
                self.weights[f"backbone.{index + 1}.{name}"]
                for name in ("running_mean", "running_var", "weight", "bias")
            )
            centred = self._linear(f"backbone.{index}", hidden) - centre
            hidden = np.maximum(centred * (gain / np.sqrt(variance + _EPSILON)) + shift, 0)
        return hidden

    def _residual_mlp(self, rows: Values) -> Values:
        """Runs a `ResidualMlp`."""
        from scipy.special import ndtr  # Slow to import.

        directions = _on_sphere(self._scaled("backbone.scaled", rows))
        hidden = self._linear("backbone.hidden", directions)
        change = self._linear("backbone.change", hidden * ndtr(hidden))
        return _on_sphere(
            LINEAR_BRANCH_SCALE * self._linear("backbone.linear", directions) + change
        )

    def _centroids(self, prefix: str, rows: Values) -> tuple[Values, Values, Values]:
        """Runs the `CentroidCensor` whose weights' names start with `prefix`.

        Returns each row's centroid, its unit direction and its attribute posteriors.
        """
        classifiers, weights = f"{prefix}backbone.readers", self.weights
        scaled = self._scaled(f"{classifiers}.scaled", rows)
        second = weights[f"{classifiers}.second.weight"]
        second = second.reshape(-1, sum(self.classes), second.shape[1])
        hidden = (
            self._linear(f"{classifiers}.first", scaled).clip(0).reshape(len(rows), len(second), -1)
        )
        logits = hidden.swapaxes(0, 1) @ second.mT
        logits += weights[f"{classifiers}.second.bias"].reshape(len(second), 1, -1)
        parts = np.split(logits, np.cumsum(self.classes)[:-1], 2)
        exponentials = (np.exp(part - part.max(2, keepdims=True)) for part in parts)
        posteriors = np.hstack(
            [(part / part.sum(2, keepdims=True)).mean(0) for part in exponentials]
        )
        direction = _unit(scaled @ weights[f"{prefix}backbone.axes"].T)
        assignment = self._linear(f"{prefix}mean", np.hstack([direction, posteriors])).argmax(1)
        return weights[f"{prefix}centroids"][assignment], direction, posteriors

    def _quantise_selectively(self, rows: Values) -> Values:
        """Runs a `SelectiveQuantiser`."""
        centroid, direction, posteriors = self._centroids("backbone.coarse.", rows)
        neutral, weights, threshold = (
            self.weights[f"backbone.{name}"] for name in ("neutral", "weights", "threshold")
        )
        quantised = (np.abs(posteriors - neutral) @ weights > threshold)[:, None]
        vector = np.where(quantised, CENTROID_COSINE * _on_sphere(centroid), _on_sphere(direction))
        return np.hstack([vector, quantised])

    def _batch(self, rows: Values) -> tuple[Values, Values]:
        """Returns the mean and the standard deviation of each row of one batch."""
        if self.architecture == "centroids":
            centroid = self._centroids("", rows)[0]
            return centroid, np.zeros_like(centroid)
        backbones: dict[str, Callable[[Values], Values]] = {
            "mlp": self._blocks,
            "bare": np.asarray,
            "residual": self._residual_mlp,
            "veiled": self._quantise_selectively,
        }
        backbone = backbones[self.architecture]
        hidden, limits = backbone(rows), (-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)
        log_variance = self._linear("log_variance", hidden).clip(*limits)
        return self._linear("mean", hidden), np.exp(log_variance / 2)

    def distribution(self, inputs: Floats) -> tuple[Floats, Floats]:
        """Returns the mean and the standard deviation of p(z|x) for each row."""
        batches = []
        # Callers check that a release is finite, and say more than NumPy's warning would.
        with np.errstate(all="ignore"):
            for rows in np.split(inputs, range(BATCH_ROWS, len(inputs), BATCH_ROWS)):
                padded = np.pad(rows.astype(np.float64), ((0, BATCH_ROWS - len(rows)), (0, 0)))
                batches.append(np.array(self._batch(padded), np.float32)[:, : len(rows)])
        mean, scale = np.concatenate(batches, 1)
        return mean, scale
