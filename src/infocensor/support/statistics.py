"""Confidence intervals, and interpolation on a curve of accuracy against leakage."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


def wilson_interval(rate: float, rows: float, confidence: float = 0.95) -> tuple[float, float]:
    """Returns Wilson's score interval for a rate that was measured on so many independent rows."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = (rate + z**2 / (2 * rows)) / (1 + z**2 / rows)
    half = z * math.sqrt(rate * (1 - rate) / rows + z**2 / (4 * rows**2)) / (1 + z**2 / rows)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def mean_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """Returns Student's t interval for the mean of independent runs, or NaNs for a single run."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return math.nan, math.nan
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    half = float(stdtrit(len(values) - 1, (1 + confidence) / 2)) * error
    return float(np.mean(values)) - half, float(np.mean(values)) + half


def grouped_interval(
    hits: NDArray[np.bool_], groups: NDArray[np.intp], confidence: float = 0.95
) -> tuple[float, float]:
    """Returns Wilson's interval for the mean of `hits`, when rows of one group are correlated.

    It uses the effective sample size, which comes from the cluster-robust variance and never
    exceeds the number of rows.
    """
    if len(np.unique(groups)) == len(hits):
        return wilson_interval(float(hits.mean()), len(hits), confidence)
    return ratio_interval(hits.astype(np.int64), np.ones(len(hits), np.int64), groups, confidence)[
        1:
    ]


class Rate(NamedTuple):
    """A rate and its confidence interval."""

    value: float
    low: float
    high: float


def ratio_interval(
    successes: NDArray[np.int64],
    trials: NDArray[np.int64],
    groups: NDArray[np.intp],
    confidence: float,
) -> Rate:
    """Returns the share of all trials that succeeded, from each row's counts of both.

    Its interval is Wilson's at the effective sample size, when a group's trials are correlated.
    """
    member, total = np.unique(groups, return_inverse=True)[1], float(trials.sum())
    rate, count = float(successes.sum()) / total, int(member.max()) + 1
    residuals = np.bincount(member, successes - rate * trials)
    variance = (residuals**2).sum() / total**2 * count / max(count - 1, 1)
    if variance > 1e-12:
        effective = rate * (1 - rate) / variance
    else:
        # With no variance to estimate from, assume that a group's trials are fully correlated.
        effective = total**2 / (np.bincount(member, trials) ** 2).sum()
    return Rate(rate, *wilson_interval(rate, min(total, float(effective)), confidence))


def weighted_sum(rates: Sequence[Rate], weights: Sequence[float]) -> Rate:
    """Returns the weighted sum of independent rates, with its confidence interval.

    The errors add in quadrature, separately on each side, as in Newcombe's interval for a
    difference.
    """
    value, *ends = np.array(rates).T * np.array(weights)
    under, over = np.linalg.norm(np.sort(ends, 0) - value, axis=1)
    total = min(1.0, float(value.sum()))
    return Rate(total, total - float(under), min(1.0, total + float(over)))


def bounded_mean_upper_bound(mean: float, rows: int, failure: float) -> float:
    """Returns the Hoeffding–Bentkus upper bound on the expected mean of values in [0, 1].

    `mean` is the observed mean of `rows` independent values. The bound is wrong with probability at
    most `failure`.
    """
    from scipy.special import bdtr, rel_entr

    def tail_probability(true_mean: float) -> float:
        """Bounds the probability of so low an observed mean, if `true_mean` is its expectation."""
        divergence = rel_entr(mean, true_mean) + rel_entr(1 - mean, 1 - true_mean)
        binomial = bdtr(math.ceil(rows * mean), rows, true_mean)
        return float(min(math.exp(-rows * divergence), math.e * binomial))

    if mean >= 1:
        return 1.0
    low, high = mean, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if tail_probability(middle) > failure else (low, middle)
    return high


def least_leak(points: Iterable[tuple[float, float]], accuracy: float) -> float | None:
    """Returns the lowest leak that these (accuracy, leak) points give at this accuracy or better.

    Between two models it interpolates linearly, which is what sending each record through one of
    the two at random would give. It returns None if no point reaches the accuracy.
    """
    curve = list(points)
    leaks = [leak for reached, leak in curve if reached >= accuracy]
    for (low, low_leak), (high, high_leak) in product(curve, repeat=2):
        if low < accuracy <= high:
            leaks.append(low_leak + (high_leak - low_leak) * (accuracy - low) / (high - low))
    return min(leaks, default=None)
