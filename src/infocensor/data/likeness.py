"""Finding duplicate and near-duplicate rows that may be one person's, in a table with no ids."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.data.membership import RARE, row_hashes
from infocensor.support.lazy import torch
from infocensor.tables.people import MANY_REPEATS, sets_look_like_people

Floats = NDArray[np.float64]
Sets = NDArray[np.intp]

# Duplicates count as chance if they are at most this many times as common as independent columns
# would make them.
CHANCE_FACTOR = 2.0
# Rows are projected onto AXES random axes, of which a k-d tree indexes INDEXED_AXES. Distances are
# measured from PROBES sampled rows to all others.
AXES, INDEXED_AXES, PROBES = 32, 12, 2000
# Squared distances are binned into this many levels, each half the last, from the typical one down.
LEVELS = 36
# Doubling a radius at least doubles the pairs within it, unless the rows form tight clusters. They
# count as clusters if a radius holds MIN_PAIRS pairs, and doubling it adds at most this share.
MAX_GROWTH, MIN_PAIRS = 0.3, 60


def _standardised(inputs: NDArray[Any]) -> Iterator[Floats]:
    """Yields the standardised rows in chunks. The mean and scale are estimated from a sample."""
    sample = inputs[:: 1 + inputs.size // (1 << 22)].astype(np.float64)
    centre, spread = sample.mean(0), np.where(np.ptp(sample, axis=0) > 0, sample.std(0), 1)
    return ((part - centre) / spread for part in np.array_split(inputs, 1 + (inputs.size >> 20)))


def _project(inputs: NDArray[Any]) -> tuple[Floats, float]:
    """Projects the rows onto random axes, scaled so that two rows typically lie 1 apart.

    It also returns the size of that unit on one axis, in the inputs' standard deviations.
    """
    dim = inputs.shape[1]
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, min(dim, AXES)))).Q
    points = np.concatenate([part @ axes for part in _standardised(inputs)])
    unit = float(np.sqrt(2 * points.var(0).sum())) or 1.0
    return points / unit, unit / axes.shape[1] ** 0.5


def _cluster_radii(points: Floats, codes: Sets) -> Iterator[float]:
    """Yields the radii at which the rows form tight clusters, the widest first.

    Such a radius holds many pairs, mostly of one class, and few pairs lie just beyond it.
    """
    probes = np.random.default_rng(0).permutation(len(points))[:PROBES]
    all_points, pairs = torch.from_numpy(points), torch.zeros(LEVELS + 1, dtype=torch.int64)
    norms, nearest = all_points.square().sum(1), []
    for rows in torch.from_numpy(probes).split(1 + (1 << 19) // len(points)):
        squares = torch.addmm(norms + norms[rows, None], all_points[rows], all_points.T, alpha=-2)
        squares[torch.arange(len(rows)), rows] = 1
        nearest.append(torch.stack(squares.min(1)))
        levels = squares[squares < 0.5].clamp_min(2.0**-LEVELS).log2().neg().long()
        pairs += levels.bincount(minlength=LEVELS + 1)
    squares, partners = torch.cat(nearest, 1).numpy()
    differ = codes[probes] != codes[partners.astype(int)]
    within, tried = pairs.flip(0).cumsum(0).flip(0).tolist(), np.inf
    for level in range(3, LEVELS + 1):
        close, count = squares <= 2.0**-level, within[level]
        differs_from_last = count < (1 - MAX_GROWTH) * tried
        # Two levels up, the radius is twice as large.
        is_tight = within[level - 2] <= (1 + MAX_GROWTH) * count
        if count >= MIN_PAIRS and differs_from_last and is_tight:
            tried = count
            if close.mean() > RARE and differ[close].mean() < (1 - _collision_rate(codes)) / 2:
                yield 2.0 ** (-level / 2)


def _sets_within(points: Floats, radius: float) -> Sets:
    """Clusters greedily: each row joins the first cluster whose first row is within `radius`."""
    from scipy.spatial import KDTree  # Slow to import, and few tables come this far.

    tree, sets = KDTree(points[:, :INDEXED_AXES]), np.full(len(points), -1)
    for row in range(len(points)):
        if sets[row] < 0:
            near = np.array(tree.query_ball_point(points[row, :INDEXED_AXES], radius))
            near = near[sets[near] < 0]
            sets[near[np.linalg.norm(points[near] - points[row], axis=1) <= radius]] = row
    return sets


def _collision_rate(values: NDArray[Any]) -> float:
    """Returns the share of all pairs of values that are equal."""
    counts = np.unique(values, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (len(values) * (len(values) - 1)))


def _columns(inputs: NDArray[Any], grain: float) -> Iterator[NDArray[Any]]:
    """Yields the columns rounded to `grain` standard deviations, with one-hot columns merged."""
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
    """Returns whether chance explains the clusters, because the columns have few distinct values.

    It multiplies the rates at which rows of different clusters agree in each column, and compares
    that with the share of pairs that lie in one cluster.
    """
    alike, expected = _collision_rate(sets), 1.0
    if inputs.dtype.kind != "f":
        return False
    for column in _columns(inputs, grain):
        expected *= max(0, _collision_rate(column) - alike)
        expected /= 1 - alike
        if expected * CHANCE_FACTOR < alike:
            return False
    return True


def equal_sets(inputs: torch.Tensor) -> Sets:
    """Returns a number for each row, which exact duplicates share."""
    return pd.factorize(row_hashes(inputs).numpy())[0]


def has_many_repeats(sets: Sets | None) -> bool:
    """Returns whether more than MANY_REPEATS of the rows repeat an earlier row's cluster."""
    return sets is not None and len(np.unique(sets)) < (1 - MANY_REPEATS) * len(sets)


def duplicate_clusters(inputs: torch.Tensor, labels: pd.DataFrame) -> Sets | None:
    """Returns a number for each row, which rows that seem to be one person's share.

    Those are duplicates or near-duplicates that agree in their labels, and that chance does not
    explain. It returns None if there are no such clusters.
    """
    codes = pd.factorize(pd.util.hash_pandas_object(labels, index=False))[0]
    values, equal = inputs.flatten(1).numpy(), equal_sets(inputs)

    def candidate_clusterings() -> Iterator[tuple[Sets, float]]:
        """Yields clusterings with their radius in standard deviations, exact duplicates last."""
        # Distances between token ids say nothing about how similar two texts are.
        if values.dtype.kind != "i":
            first = np.unique(equal, return_index=True)[1]
            points, unit = _project(values[first] if len(first) < len(values) else values)
            for radius in _cluster_radii(points, codes[first]):
                yield _sets_within(points, radius)[equal], radius * unit
        yield equal, 0.0

    for sets, grain in candidate_clusterings():
        if sets_look_like_people(sets, codes, RARE) and not _by_chance(values, sets, grain):
            return sets
    return None
