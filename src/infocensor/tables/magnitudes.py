"""Records how large each input was in training, to detect another unit, scale or type later."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.drift import are_whole, lengths_of
from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec, added_later
from infocensor.tables.directions import Direction, fit_directions

Floats = NDArray[np.float64]

# Lengths within this fraction of each other count as equal, as after rounding to half precision.
SAME_LENGTH = 0.01


class Magnitude(Spec):
    """The training range of a column's absolute values, or of a vector's lengths.

    The range leaves out zeros, and the few people at each end.
    """

    name: str
    columns: tuple[str, ...]
    low: float
    high: float
    # The length to which vectors are rescaled, if all had that length or only directions matter.
    length: float | None = None
    # Whether a vector's entries were whole numbers, as quantised ones are. None if only some were.
    whole: bool | None = None
    # For an embedding, the directions that distinguish its embedder from another.
    directions: tuple[Direction, ...] = added_later(())

    @classmethod
    def of(
        cls,
        name: str,
        rows: Floats,
        people: NDArray[np.intp],
        columns: Sequence[str] = (),
        *,
        cosines_only: bool = False,
        embedding: bool = False,
    ) -> Self | None:
        """Returns the magnitude of these training rows, or None if there are too few people.

        `people` numbers each row's person. With `cosines_only`, a vector's length is irrelevant.
        With `embedding`, the directions of its embedder are recorded too.
        """
        lengths = pd.Series(lengths_of(rows), people).dropna()
        by_person, is_vector = lengths.groupby(level=0), rows.shape[1] > 1
        min_people = 1 if cosines_only else 2 * MIN_PEOPLE
        if by_person.ngroups < min_people:
            return None
        low, high = sorted(
            [
                by_person.min().nsmallest(MIN_PEOPLE).max(),
                by_person.max().nlargest(MIN_PEOPLE).min(),
            ]
        )
        same_length = (lengths / lengths.median() - 1).abs().le(SAME_LENGTH / 2).mean() > 0.99
        present = lengths_of(rows) > 0
        whole_share = are_whole(rows[present]).mean()
        scalable = is_vector and ((same_length and whole_share < 0.01) or cosines_only)
        return cls(
            name=name,
            columns=tuple(columns) or (name,),
            low=float(Context(2, ROUND_FLOOR).create_decimal(repr(float(low)))),
            high=float(Context(2, ROUND_CEILING).create_decimal(repr(float(high)))),
            length=float(f"{lengths.median():.4g}") if scalable else None,
            whole=bool(whole_share > 0.5) if is_vector and not 0.01 <= whole_share < 1 else None,
            directions=fit_directions(rows[present], people[present]) if embedding else (),
        )

    def rescaled(self, rows: Floats) -> Floats:
        """Returns the rows rescaled to `length`. Rows that already have it stay bit for bit."""
        ratios = (lengths_of(rows) / (self.length or np.nan))[:, None]
        return np.where(np.abs(ratios - 1) > SAME_LENGTH, rows / ratios, rows)

    def profile(self) -> dict[str, Any]:
        """Returns this magnitude as the dict that the checks in `support.drift` take."""
        return self.model_dump()
