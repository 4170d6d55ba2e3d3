"""Equal and near-equal rows that may be one person's, in a table that does not say so."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.data.membership import RARE, row_hashes
from infocensor.support.lazy import torch
from infocensor.tables.column_checks import MANY_REPEATS, keep_to_one_class

Floats = NDArray[np.float64]
Sets = NDArray[np.intp]

# Equal rows are chance if they are at most this many times as common as the columns foretell.
CHANCE_FACTOR = 2.0
# Distances are taken on so many random axes, from so many rows to all others.
AXES, INDEXED_AXES, PROBES = 32, 12, 2000
# Squared distances are sorted into levels that each halve the last, from the usual one down.
LEVELS = 36
# Doubling a radius at least doubles the pairs within it, unless the rows come in tight sets. They
# do if it adds only this share, to at least so many pairs.
GAP, MIN_PAIRS = 0.3, 60


def _standardised(inputs: NDArray[Any]) -> Iterator[Floats]:
    """In pieces."""
    sample = inputs[:: 1 + inputs.size // (1 << 22)].astype(np.float64)
    centre, spread = sample.mean(0), np.where(np.ptp(sample, axis=0) > 0, sample.std(0), 1)
    return ((part - centre) / spread for part in np.array_split(inputs, 1 + (inputs.size >> 20)))


def _points(inputs: NDArray[Any]) -> tuple[Floats, float]:
    """The rows on a few axes, where two lie about 1 apart, and that unit in standard deviations."""
    width = inputs.shape[1]
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(width, min(width, AXES)))).Q
    points = np.concatenate([part @ axes for part in _standardised(inputs)])
    unit = float(np.sqrt(2 * points.var(0).sum())) or 1.0
    return points / unit, unit / axes.shape[1] ** 0.5


def _gaps(points: Floats, codes: Sets) -> Iterator[float]:
    """Radii that hold many pairs, mostly of one class, with few just beyond. Widest first."""
    probes = np.random.default_rng(0).permutation(len(points))[:PROBES]
    every, pairs = torch.from_numpy(points), torch.zeros(LEVELS + 1, dtype=torch.int64)
    norms, nearest = every.square().sum(1), []
    for rows in torch.from_numpy(probes).split(1 + (1 << 19) // len(points)):
        squares = torch.addmm(norms + norms[rows, None], every[rows], every.T, alpha=-2)
        squares[torch.arange(len(rows)), rows] = 1
        nearest.append(torch.stack(squares.min(1)))
        levels = squares[squares < 0.5].clamp_min(2.0**-LEVELS).log2().neg().long()
        pairs += levels.bincount(minlength=LEVELS + 1)
    squares, partners = torch.cat(nearest, 1).numpy()
    differ = codes[probes] != codes[partners.astype(int)]
    within, tried = pairs.flip(0).cumsum(0).flip(0).tolist(), np.inf
    for level in range(3, LEVELS + 1):
        close, count = squares <= 2.0**-level, within[level]
        if MIN_PAIRS <= count < (1 - GAP) * tried and within[level - 2] <= (1 + GAP) * count:
            tried = count
            if close.mean() > RARE and differ[close].mean() < (1 - _equal_pairs(codes)) / 2:
                yield 2.0 ** (-level / 2)


def _sets_within(points: Floats, radius: float) -> Sets:
    """Each row joins the first that lies so near."""
    from scipy.spatial import KDTree  # Slow to import, and few tables come this far.

    tree, sets = KDTree(points[:, :INDEXED_AXES]), np.full(len(points), -1)
    for row in range(len(points)):
        if sets[row] < 0:
            near = np.array(tree.query_ball_point(points[row, :INDEXED_AXES], radius))
            near = near[sets[near] < 0]
            sets[near[np.linalg.norm(points[near] - points[row], axis=1) <= radius]] = row
    return sets


def _equal_pairs(values: NDArray[Any]) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (len(values) * (len(values) - 1)))


def _columns(inputs: NDArray[Any], grain: float) -> Iterator[NDArray[Any]]:
    """Rounded to `grain` standard deviations. The indicators of one category are one column."""
    category = np.zeros(len(inputs), np.intp)
    for column in inputs.T:
        marked = column == column.max()
        if not (marked | (column == column.min())).all():
            step = grain * column.std(dtype=np.float64)
            yield np.round(column / step) if step else column
            continue
        if category[marked].any():
            yield category
            category = np.zeros_like(category)
        category[marked] = category.max() + 1
    yield category


def _by_chance(inputs: NDArray[Any], sets: Sets, grain: float) -> bool:
    """Whether unlike rows agree so often, column by column, that some must agree throughout."""
    alike, expected = _equal_pairs(sets), 1.0
    for column in _columns(inputs, grain) if inputs.dtype.kind == "f" else ():
        expected *= max(0, _equal_pairs(column) - alike)
        expected /= 1 - alike
        if expected * CHANCE_FACTOR < alike:
            return False
    return inputs.dtype.kind == "f"


def equal_sets(inputs: torch.Tensor) -> Sets:
    return pd.factorize(row_hashes(inputs).numpy())[0]


def has_many_repeats(sets: Sets | None) -> bool:
    return sets is not None and len(np.unique(sets)) < (1 - MANY_REPEATS) * len(sets)


def alike_sets(inputs: torch.Tensor, labels: pd.DataFrame) -> Sets | None:
    """A number for each row, shared by those that seem one person's. None if none do."""
    codes = pd.factorize(pd.util.hash_pandas_object(labels, index=False))[0]
    values, equal = inputs.flatten(1).numpy(), equal_sets(inputs)

    def readings() -> Iterator[tuple[Sets, float]]:
        # The numbers of words say nothing of how near two texts are.
        if values.dtype.kind != "i":
            first = np.unique(equal, return_index=True)[1]
            points, unit = _points(values[first] if len(first) < len(values) else values)
            for radius in _gaps(points, codes[first]):
                yield _sets_within(points, radius)[equal], radius * unit
        yield equal, 0.0

    for sets, grain in readings():
        if keep_to_one_class(sets, codes, RARE) and not _by_chance(values, sets, grain):
            return sets
    return None
