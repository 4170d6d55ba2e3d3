"""A trained `mlp` encoder in NumPy. All its releases come from here, so a client needs no torch."""

from collections.abc import Mapping
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Keeps 1 / variance and its products inside float32.
LOG_VARIANCE_LIMIT = 20.0
# Whole batches only: rounding depends on a batch's size, and must not betray a resend.
BATCH_ROWS = 256
# Batch norm's, as torch sets it.
_EPSILON = 1e-5
# The modules of one of `dense_blocks`.
_BLOCK = 4


def is_dense(network: object, release: object) -> bool:
    return network == "mlp" and release in ("mean", "sample")


def dense_distribution(state: Mapping[str, Floats], inputs: Floats) -> tuple[Floats, Floats]:
    """Each row's mean and scale, from the encoder's `state_dict`."""
    weights = {name: values.astype(np.float64) for name, values in state.items()}
    blocks = list(takewhile(lambda at: f"backbone.{at}.weight" in weights, count(0, _BLOCK)))

    def linear(name: str, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def batch(rows: Floats) -> Floats:
        hidden = np.pad(rows.astype(np.float64), ((0, BATCH_ROWS - len(rows)), (0, 0)))
        for at in blocks:
            centre, variance, gain, shift = (
                weights[f"backbone.{at + 1}.{name}"]
                for name in ("running_mean", "running_var", "weight", "bias")
            )
            centred = linear(f"backbone.{at}", hidden) - centre
            hidden = np.maximum(centred * (gain / np.sqrt(variance + _EPSILON)) + shift, 0)
        log_variance = linear("log_variance", hidden).clip(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT)
        both = np.stack([linear("mean", hidden), np.exp(log_variance / 2)])
        return both[:, : len(rows)].astype(np.float32)

    # Callers check that a release is finite, and say more than NumPy's warning would.
    with np.errstate(all="ignore"):
        parts = np.split(inputs, range(BATCH_ROWS, len(inputs), BATCH_ROWS))
        mean, scale = np.concatenate([batch(rows) for rows in parts], 1)
    return mean, scale
