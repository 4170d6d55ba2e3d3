"""How large an input was in training, so that another unit, scale or type is noticed."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec
from infocensor.support.statistics import wilson_interval

Floats = NDArray[np.float64]

# Lengths within this share of each other are one, as after rounding to half precision.
SAME_LENGTH = 0.01
# Most of a batch must lie beyond the training range by the first factor, or all by the second.
DRIFT, GROSS = 1.25, 20
# A single row proves nothing above a range that is wider than the first ratio, nor below one that
# is wider than the second.
NARROW, TIGHT = 100, 2.5


def _sizes(rows: Floats) -> Floats:
    """Each row's length. Gaps and zeros have none."""
    lengths: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return np.where(lengths > 0, lengths, np.nan)


def _whole(rows: Floats) -> NDArray[np.bool_]:
    found = rows[:, 0] % 1 == 0
    found[found] = (rows[found] % 1 == 0).all(1)
    return np.asarray(found)


class Magnitude(Spec):
    """Of a column's values, or of a vector's lengths, without zeros and the people at each end."""

    name: str
    columns: tuple[str, ...]
    low: float
    high: float
    # The length to which vectors are brought, if all had that one or only directions matter.
    length: float | None = None
    # Whether a vector's entries were whole numbers, as quantised ones are. None if only some were.
    whole: bool | None = None

    @classmethod
    def of(
        cls,
        name: str,
        rows: Floats,
        people: NDArray[np.intp],
        columns: Sequence[str] = (),
        *,
        directions: bool = False,
    ) -> Self | None:
        sizes = pd.Series(_sizes(rows), people).dropna()
        by_person, vector = sizes.groupby(level=0), rows.shape[1] > 1
        if by_person.ngroups < (1 if directions else 2 * MIN_PEOPLE):
            return None
        low, high = sorted(
            [
                by_person.min().nsmallest(MIN_PEOPLE).max(),
                by_person.max().nlargest(MIN_PEOPLE).min(),
            ]
        )
        alike = (sizes / sizes.median() - 1).abs().le(SAME_LENGTH / 2).mean() > 0.99
        whole = _whole(rows[_sizes(rows) > 0]).mean()
        scalable = vector and ((alike and whole < 0.01) or directions)
        return cls(
            name=name,
            columns=tuple(columns) or (name,),
            low=float(Context(2, ROUND_FLOOR).create_decimal(repr(float(low)))),
            high=float(Context(2, ROUND_CEILING).create_decimal(repr(float(high)))),
            length=float(f"{sizes.median():.4g}") if scalable else None,
            whole=bool(whole > 0.5) if vector and not 0.01 <= whole < 1 else None,
        )

    def rescaled(self, rows: Floats) -> Floats:
        """Rows that have the length already stay bit for bit."""
        ratios = (_sizes(rows) / (self.length or np.nan))[:, None]
        return np.where(np.abs(ratios - 1) > SAME_LENGTH, rows / ratios, rows)

    def counts(self, rows: Floats) -> NDArray[np.int64]:
        """The rows that have a size, and of those the retyped, the unusual and the gross."""
        sizes = _sizes(rows)
        beyond = np.fmax(sizes / self.high, self.low / sizes)
        gross = (beyond > GROSS) & (
            self.high < np.where(sizes > self.high, NARROW, TIGHT) * self.low
        )
        retyped = (sizes > 0) & (self.whole is not None) & (_whole(rows) != self.whole)
        return np.array([rows.sum() for rows in (sizes > 0, retyped, beyond > DRIFT, gross)])

    def fault(self, counts: NDArray[np.int64]) -> str | None:
        rows, retyped, unusual, gross = counts.tolist()
        if retyped > rows / 2:
            now, then = ("fractions", "whole numbers")[:: 1 if self.whole else -1]
            return f"'{self.name}' holds {now}, and held {then} in training: one is quantised."
        unlike = rows and (gross == rows or wilson_interval(unusual / rows, rows, 0.999)[0] > 0.5)
        if unlike and self.length is None:
            what = "values" if len(self.columns) == 1 else "lengths"
            return (
                f"'{self.name}' seems to be in another unit or scale: in training its {what} lay "
                f"from {self.low:g} to {self.high:g}, "
                f"and in {unusual:,} of {rows:,} rows they do not."
            )
        return None
