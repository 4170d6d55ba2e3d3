"""A rate's error over people and over runs, and a paired test between two methods."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# More people than this are dealt into so many lots, which stand for them.
LOTS = 100

# For each lot, its hits; and then for each, its rows.
Tally = list[list[int]]
# By run. Each has the tallies that it is the mean of.
Runs = Sequence[Sequence[Tally]]


def tally(hits: NDArray[np.bool_], people: NDArray[np.intp]) -> Tally:
    return [np.bincount(people % LOTS, w, LOTS).astype(int).tolist() for w in (hits, None)]


class Estimate(NamedTuple):
    value: float
    error: float
    freedom: float

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        from scipy.special import stdtrit

        half = self.error * float(stdtrit(self.freedom, (1 + confidence) / 2))
        return self.value - half, self.value + half

    def p_value(self) -> float:
        """Of a value so far from zero, on either side."""
        from scipy.special import stdtr

        if not self.error:
            return float(not self.value)
        return 2 * float(stdtr(self.freedom, -abs(self.value) / self.error))


def estimate(runs: Runs, less: Runs | None = None) -> Estimate:
    """The mean of the runs' rates, less those of another method on the same rows.

    Its variance is that between people plus that between runs. Between folds the second holds some
    of the first again, which allows for the rows that their models share.
    """
    counts = np.array([np.mean(run, 0) for run in runs])
    hits, rows = counts[:, 0], counts[:, 1]
    if less is not None:
        hits = hits - np.array([np.mean(run, 0)[0] for run in less])
    sizes = rows.sum(1, keepdims=True)
    value = float((rates := hits.sum(1) / sizes[:, 0]).mean())
    residuals = ((hits - value * rows) / sizes).mean(0)
    if (lots := int(rows.any(0).sum())) < 2:
        return Estimate(value, math.nan, math.nan)
    variance, freedom = float(np.square(residuals).sum()) * lots / (lots - 1), lots - 1
    if len(rates) > 1:
        # The fewer degrees of freedom. Satterthwaite's found too many differences in three seeds.
        variance, freedom = variance + rates.var(ddof=1) / len(rates), min(freedom, len(rates) - 1)
    return Estimate(value, math.sqrt(variance), freedom)


def holm(p_values: Sequence[float]) -> list[float]:
    """Each as it stands among them all. Holding these to a level bounds any false finding by it."""
    given = np.nan_to_num(np.array(p_values, float), nan=1.0)
    order, adjusted = given.argsort(), np.empty(len(given))
    adjusted[order] = np.maximum.accumulate(given[order] * np.arange(len(given), 0, -1))
    return list(adjusted.clip(max=1).tolist())
