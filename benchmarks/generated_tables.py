"""Generated tables with a planted leak of a known kind, or with none."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.int64]

NARROW, WIDE = 16, 256
ROWS, RECORDS_PER_PERSON = 2400, 4
# The share of a feature's variance that a person's records have in common.
SHARED_VARIANCE = 0.3


class Table(NamedTuple):
    """Features, with each row's class and, if people have several rows, each row's person."""

    features: NDArray[np.float32]
    classes: Codes
    people: Codes | None


def _direction(dimension: int, rng: np.random.Generator) -> Floats:
    direction = rng.normal(size=dimension)
    return direction / np.linalg.norm(direction)


def _dense(noise: Floats, classes: Codes, rng: np.random.Generator) -> Floats:
    """Shifts every column a little."""
    return noise + 0.9 * np.outer(classes, _direction(noise.shape[1], rng))


def _embedding(noise: Floats, classes: Codes, rng: np.random.Generator) -> Floats:
    """Shifts the leading directions of a decaying spectrum, and rotates and normalises the rows."""
    dimension = noise.shape[1]
    spread = np.arange(1, dimension + 1) ** -0.5
    shift = _direction(dimension, rng) * spread
    shifted = (noise + 0.9 * np.outer(classes, shift / np.linalg.norm(shift))) * spread
    rotated = shifted @ np.linalg.qr(rng.normal(size=(dimension, dimension)))[0]
    lengths: Floats = np.linalg.norm(rotated, axis=1, keepdims=True)
    return np.asarray(rotated / lengths)


def _few_columns(noise: Floats, classes: Codes, rng: np.random.Generator) -> Floats:
    """Shifts three columns, and then skews all columns and gives each its own unit."""
    noise[:, :3] += 0.5 * classes[:, None]
    return np.exp(noise) * 10 ** rng.uniform(-1, 3, noise.shape[1])


def _interaction(noise: Floats, classes: Codes, rng: np.random.Generator) -> Floats:
    """Makes the signs of two columns agree in one class, and differ in the other, mostly."""
    signs = np.sign(noise[:, 0]) * (2 * classes - 1)
    noise[:, 1] += 0.8 * signs
    return noise


def _variance(noise: Floats, classes: Codes, rng: np.random.Generator) -> Floats:
    """Widens four columns in one class."""
    noise[:, :4] *= 1 + 0.4 * classes[:, None]
    return noise


def _four_classes(noise: Floats, classes: Codes, rng: np.random.Generator) -> Floats:
    """Gives each of four classes its own mean, and bends the columns."""
    means = np.stack([_direction(noise.shape[1], rng) for _ in range(4)])
    return np.tanh(noise + means[classes])


Leak = Callable[[Floats, Codes, np.random.Generator], Floats]
# Each kind of leak, with the shares of its classes.
LEAKS: dict[str, tuple[Leak, list[float]]] = {
    "dense shift": (_dense, [0.5, 0.5]),
    "embedding": (_embedding, [0.55, 0.45]),
    "few columns": (_few_columns, [0.6, 0.4]),
    "interaction": (_interaction, [0.5, 0.5]),
    "variance": (_variance, [0.5, 0.5]),
    "four classes": (_four_classes, [0.4, 0.3, 0.2, 0.1]),
}


def generated_tables(seed: int, *, leaky: bool = True) -> Iterator[tuple[str, Table]]:
    """Yields 24 named tables: each kind of leak, narrow and wide, with and without people.

    Unless they are `leaky`, their classes are drawn again, and so are independent of the features.
    """
    cases = product(LEAKS, (NARROW, WIDE), (1, RECORDS_PER_PERSON))
    for number, (kind, dimension, records) in enumerate(cases):
        rng, (leak, shares) = np.random.default_rng([seed, number]), LEAKS[kind]
        people, count = np.arange(ROWS) // records, ROWS // records
        classes = rng.choice(len(shares), count, p=shares)[people]
        noise = SHARED_VARIANCE**0.5 * rng.normal(size=(count, dimension))[people]
        noise += (1 - SHARED_VARIANCE) ** 0.5 * rng.normal(size=(ROWS, dimension))
        features = leak(noise, classes, rng).astype(np.float32)
        if not leaky:
            classes = rng.choice(len(shares), count, p=shares)[people]
        name = f"{kind}, {dimension} columns" + (", people" if records > 1 else "")
        yield name, Table(features, classes, people if records > 1 else None)
