"""Confidence intervals, and reading a curve of accuracy against leak."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


def wilson_interval(rate: float, rows: float, confidence: float = 0.95) -> tuple[float, float]:
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (rate + z**2 / (2 * rows)) / (1 + z**2 / rows)
    half = z * math.sqrt(rate * (1 - rate) / rows + z**2 / (4 * rows**2)) / (1 + z**2 / rows)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def mean_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """Student's interval for the mean of independent runs. One run has none."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return math.nan, math.nan
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    half = float(stdtrit(len(values) - 1, (1 + confidence) / 2)) * error
    return float(np.mean(values)) - half, float(np.mean(values)) + half


def grouped_interval(
    hits: NDArray[np.bool_], groups: NDArray[np.intp], confidence: float = 0.95
) -> tuple[float, float]:
    """Wilson's interval for as many independent rows as the groups are worth.

    That number comes from the cluster-robust variance, and never exceeds the number of rows.
    """
    _, member, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rate, rows = float(hits.mean()), float(len(hits))
    if len(sizes) < len(hits):
        residuals = np.bincount(member, hits) - rate * sizes
        variance = (residuals**2).sum() / rows**2 * len(sizes) / max(len(sizes) - 1, 1)
        # Without any variation to go by, assume that a group's rows stand or fall together.
        worth = rate * (1 - rate) / variance if variance > 1e-12 else rows**2 / (sizes**2).sum()
        rows = min(rows, float(worth))
    return wilson_interval(rate, rows, confidence)


class Rate(NamedTuple):
    value: float
    low: float
    high: float


def weighted_sum(rates: Sequence[Rate], weights: Sequence[float]) -> Rate:
    """Of independent rates. Their errors add up in squares, on each side apart, as in Newcombe's
    interval for a difference."""
    value, *ends = np.array(rates).T * np.array(weights)
    under, over = np.linalg.norm(np.sort(ends, 0) - value, axis=1)
    total = min(1.0, float(value.sum()))
    return Rate(total, total - float(under), min(1.0, total + float(over)))


def bounded_mean_limit(mean: float, rows: int, failure: float) -> float:
    """The Hoeffding–Bentkus upper bound on the expected mean of independent values in [0, 1]."""
    from scipy.special import bdtr, rel_entr

    def chance(truth: float) -> float:
        """A bound on the chance of so low a mean, were this the truth."""
        divergence = rel_entr(mean, truth) + rel_entr(1 - mean, 1 - truth)
        binomial = bdtr(math.ceil(rows * mean), rows, truth)
        return float(min(math.exp(-rows * divergence), math.e * binomial))

    if mean >= 1:
        return 1.0
    low, high = mean, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if chance(middle) > failure else (low, middle)
    return high


def least_leak(points: Iterable[tuple[float, float]], accuracy: float) -> float | None:
    """The least leak that these (accuracy, leak) points offer at this accuracy or better.

    Between two models it is read off the straight line, which is what sending each record through
    one of the two at random would give.
    """
    known = list(points)
    leaks = [leak for reached, leak in known if reached >= accuracy]
    for (low, less), (high, more) in product(known, repeat=2):
        if low < accuracy <= high:
            leaks.append(less + (more - less) * (accuracy - low) / (high - low))
    return min(leaks, default=None)
