"""A rate's standard error across people and runs, and a paired test between two methods."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# People are dealt into this many buckets, which are the clusters of the variance estimate.
BUCKETS = 100

# Two lists: the number of hits in each bucket, and the number of rows in each.
Tally = list[list[int]]
# For each run, the tallies whose mean is that run's result.
Runs = Sequence[Sequence[Tally]]


def tally(hits: NDArray[np.bool_], people: NDArray[np.intp]) -> Tally:
    """Counts the hits and the rows in each bucket of people."""
    buckets = people % BUCKETS
    return [np.bincount(buckets, weights, BUCKETS).astype(int).tolist() for weights in (hits, None)]


class Estimate(NamedTuple):
    """A value with its standard error and its degrees of freedom."""

    value: float
    error: float
    freedom: float

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Returns Student's t interval."""
        from scipy.special import stdtrit

        half = self.error * float(stdtrit(self.freedom, (1 + confidence) / 2))
        return self.value - half, self.value + half

    def p_value(self) -> float:
        """Returns the two-sided p-value for the hypothesis that the true value is zero."""
        from scipy.special import stdtr

        if not self.error:
            return float(not self.value)
        return 2 * float(stdtr(self.freedom, -abs(self.value) / self.error))


def estimate(runs: Runs, subtract: Runs | None = None) -> Estimate:
    """Returns the mean of the runs' rates, or its paired difference from another method's.

    The runs to `subtract` must be on the same rows. The variance is that between people plus that
    between runs. When the runs are folds, the second term counts some of the first again, which
    allows for the training rows that their models share.
    """
    counts = np.array([np.mean(run, 0) for run in runs])
    hits, rows = counts[:, 0], counts[:, 1]
    if subtract is not None:
        hits = hits - np.array([np.mean(run, 0)[0] for run in subtract])
    sizes = rows.sum(1, keepdims=True)
    rates = hits.sum(1) / sizes[:, 0]
    value = float(rates.mean())
    residuals = ((hits - value * rows) / sizes).mean(0)
    buckets = int(rows.any(0).sum())
    if buckets < 2:
        return Estimate(value, math.nan, math.nan)
    variance, freedom = float(np.square(residuals).sum()) * buckets / (buckets - 1), buckets - 1
    if len(rates) > 1:
        variance = variance + rates.var(ddof=1) / len(rates)
        # Take the smaller degrees of freedom: with three seeds, Satterthwaite's approximation
        # gives too many false positives.
        freedom = min(freedom, len(rates) - 1)
    return Estimate(value, math.sqrt(variance), freedom)


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns Holm-adjusted p-values, which control the family-wise error rate. NaN counts as 1."""
    unadjusted = np.nan_to_num(np.array(p_values, float), nan=1.0)
    order, adjusted = unadjusted.argsort(), np.empty(len(unadjusted))
    adjusted[order] = np.maximum.accumulate(unadjusted[order] * np.arange(len(unadjusted), 0, -1))
    return list(adjusted.clip(max=1).tolist())
