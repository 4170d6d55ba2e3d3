"""The trained encoders of tables and embeddings, in NumPy.

All their releases come from here, so a client needs no torch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Values = NDArray[np.float64]

# Keeps 1 / variance and its products inside float32.
LOG_VARIANCE_LIMIT = 20.0
# Whole batches only: rounding depends on a batch's size, and must not betray a resend.
BATCH_ROWS = 256
# A map's linear part learns at this share of the rate.
GENTLE = 0.3
# A veiled row's cosine with its centroid. The rest is noise, or such rows would be near to all.
LIKENESS = 0.55
# Batch norm's, as torch sets it.
_EPSILON = 1e-5
# The modules of one of `dense_blocks`.
_BLOCK = 4


def is_dense(network: object, release: object) -> bool:
    return network in ("mlp", "residual", "bare", "centroids", "veiled") and release != "label"


def _unit(rows: Values) -> Values:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))


def _on_sphere(rows: Values) -> Values:
    return _unit(rows) * math.sqrt(rows.shape[1])


class DenseEncoder:
    """Runs a trained encoder from its `state_dict` and the `network` of its model's record."""

    def __init__(self, state: Mapping[str, Floats], network: Mapping[str, Any]) -> None:
        self.weights = {name: values.astype(np.float64) for name, values in state.items()}
        self.architecture: str = network["kind"]
        # The number of classes of each attribute, for the networks that hold classifiers.
        self.classes: Sequence[int] = network.get("outputs", ())
        # A hidden block for each of an MLP's widths. The other architectures have no such blocks.
        self.block_count = len(network["hidden"]) if self.architecture == "mlp" else 0

    def _linear(self, name: str, rows: Values) -> Values:
        return rows @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _scaled(self, name: str, rows: Values) -> Values:
        return (rows - self.weights[f"{name}.centre"]) / self.weights[f"{name}.spread"]

    def _blocks(self, hidden: Values) -> Values:
        for at in range(0, _BLOCK * self.block_count, _BLOCK):
            centre, variance, gain, shift = (
                self.weights[f"backbone.{at + 1}.{name}"]
                for name in ("running_mean", "running_var", "weight", "bias")
            )
            centred = self._linear(f"backbone.{at}", hidden) - centre
            hidden = np.maximum(centred * (gain / np.sqrt(variance + _EPSILON)) + shift, 0)
        return hidden

    def _residual_mlp(self, rows: Values) -> Values:
        from scipy.special import ndtr  # Slow to import.

        directions = _on_sphere(self._scaled("backbone.scaled", rows))
        hidden = self._linear("backbone.hidden", directions)
        change = self._linear("backbone.change", hidden * ndtr(hidden))
        return _on_sphere(GENTLE * self._linear("backbone.linear", directions) + change)

    def _centroids(self, at: str, rows: Values) -> tuple[Values, Values, Values]:
        """Each row's centroid, direction and posteriors, from the `CentroidCensor` there."""
        readers, weights = f"{at}backbone.readers", self.weights
        scaled = self._scaled(f"{readers}.scaled", rows)
        second = weights[f"{readers}.second.weight"]
        second = second.reshape(-1, sum(self.classes), second.shape[1])
        hidden = (
            self._linear(f"{readers}.first", scaled).clip(0).reshape(len(rows), len(second), -1)
        )
        scores = hidden.swapaxes(0, 1) @ second.mT
        scores += weights[f"{readers}.second.bias"].reshape(len(second), 1, -1)
        parts = np.split(scores, np.cumsum(self.classes)[:-1], 2)
        odds = (np.exp(part - part.max(2, keepdims=True)) for part in parts)
        posteriors = np.hstack([(part / part.sum(2, keepdims=True)).mean(0) for part in odds])
        direction = _unit(scaled @ weights[f"{at}backbone.axes"].T)
        chosen = self._linear(f"{at}mean", np.hstack([direction, posteriors])).argmax(1)
        return weights[f"{at}centroids"][chosen], direction, posteriors

    def _quantise_selectively(self, rows: Values) -> Values:
        centroid, direction, posteriors = self._centroids("backbone.coarse.", rows)
        neutral, weights, threshold = (
            self.weights[f"backbone.{name}"] for name in ("neutral", "weights", "threshold")
        )
        quantised = (np.abs(posteriors - neutral) @ weights > threshold)[:, None]
        vector = np.where(quantised, LIKENESS * _on_sphere(centroid), _on_sphere(direction))
        return np.hstack([vector, quantised])

    def _batch(self, rows: Values) -> tuple[Values, Values]:
        if self.architecture == "centroids":
            return (centroid := self._centroids("", rows)[0]), np.zeros_like(centroid)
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
        """Each row's mean and scale."""
        found = []
        # Callers check that a release is finite, and say more than NumPy's warning would.
        with np.errstate(all="ignore"):
            for rows in np.split(inputs, range(BATCH_ROWS, len(inputs), BATCH_ROWS)):
                whole = np.pad(rows.astype(np.float64), ((0, BATCH_ROWS - len(rows)), (0, 0)))
                found.append(np.array(self._batch(whole), np.float32)[:, : len(rows)])
        mean, scale = np.concatenate(found, 1)
        return mean, scale
