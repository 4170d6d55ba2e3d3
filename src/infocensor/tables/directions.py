"""Directions that distinguish one embedder's vectors from another's, for the input drift check.

Two kinds are used. An embedder's vectors are aligned with their mean. And most embedders end in a
layer normalisation, which leaves a few directions empty: every vector is orthogonal to them,
whatever the texts or images are.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec

Floats = NDArray[np.float64]

MAX_ROWS, MAX_DIMENSION = 5000, 2048
# More empty directions than this are a property of these rows, and not of their embedder.
MAX_EMPTY = 4
# A direction is empty below the first fraction of a typical cosine, 1/√dimension, and clearly
# occupied above the second.
EMPTY, OCCUPIED = 0.005, 0.04


class Direction(Spec):
    """A unit vector, and the range in which the training vectors' cosines with it lay."""

    axis: tuple[float, ...]
    low: float
    high: float


def _direction(axis: Floats, low: float, high: float) -> Direction:
    """Returns a `Direction` that is rounded to four decimals for storage."""
    return Direction(axis=tuple(axis.round(4).tolist()), low=round(low, 4), high=round(high, 4))


def _mean_direction(units: Floats, people: NDArray[np.intp]) -> list[Direction]:
    """Returns the mean direction of these unit vectors, if they are aligned with it.

    Each person counts once, so that the stored mean does not reveal one person's vector.
    """
    mean = pd.DataFrame(units).groupby(people).mean().to_numpy().mean(0)
    length = float(np.linalg.norm(mean))
    if length == 0:
        return []
    lowest = float(np.quantile(units @ mean / length, 0.01))
    # The bound has a margin, since texts of another kind are less aligned with this mean.
    low = min(length / 2, lowest - (length - lowest) / 4)
    return [_direction(mean / length, low, 2)] if low > -(units.shape[1] ** -0.5) else []


def _empty_directions(units: Floats) -> list[Direction]:
    """Returns the directions to which these unit vectors are orthogonal, also on held-out rows."""
    held_out, fitted = np.split(units, [max(2 * MIN_PEOPLE, len(units) // 10)])
    dimension = units.shape[1]
    is_sparse = np.mean(units == 0) > 0.1
    if is_sparse or dimension > MAX_DIMENSION or len(fitted) < 1.1 * dimension:
        return []
    axes = np.linalg.eigh(fitted.T @ fitted).eigenvectors.T[: MAX_EMPTY + 1]
    typical_cosine = dimension**-0.5
    empty = axes[np.sqrt(np.square(held_out @ axes.T).mean(0)) < EMPTY * typical_cosine]
    if len(empty) > MAX_EMPTY:
        return []
    return [
        _direction(axis, -OCCUPIED * typical_cosine, OCCUPIED * typical_cosine) for axis in empty
    ]


def fit_directions(vectors: Floats, people: NDArray[np.intp]) -> tuple[Direction, ...]:
    """Returns the mean direction and the empty directions of these vectors, where they exist.

    No vector may be zero or missing. With too few people, there are no directions.
    """
    sample = np.random.default_rng(0).permutation(len(vectors))[:MAX_ROWS]
    if len(np.unique(people[sample])) < 2 * MIN_PEOPLE:
        return ()
    units = vectors[sample] / np.linalg.norm(vectors[sample], axis=1, keepdims=True)
    return (*_mean_direction(units, people[sample]), *_empty_directions(units))
