"""Input drift checks: whether a model's numeric inputs are like those that it was trained on.

This source is copied into an export's client.py, so it may need only NumPy. A `profile` is an entry
of `magnitudes` in model.json or inputs.json. A row's length is its Euclidean norm.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A length is unusual if it lies outside the training range by the first factor, and far off if by
# the second. A batch is rejected if most of its rows are unusual, or if all are far off.
UNUSUAL_FACTOR, FAR_FACTOR = 1.25, 20
# One row proves nothing against a wide training range. So a row counts as far above the range only
# if the ratio high / low is under the first number, and as far below only if under the second.
MAX_RATIO_ABOVE, MAX_RATIO_BELOW = 100, 2.5
# A batch is also rejected if at least this many of its rows, and this share, are far off.
FAR_ROWS, FAR_SHARE = 10, 0.1
# In fewer rows than this, a column may well be blank by chance.
MIN_BLANK_ROWS = 20
# The standard normal's quantile for a two-sided confidence of 99.9%.
_Z = 3.2905


def lengths_of(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns each row's length, or NaN for a row of zeros or with a missing value."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return np.where(lengths > 0, lengths, np.nan)


def are_whole(rows: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Returns which rows hold only whole numbers."""
    whole = rows[:, 0] % 1 == 0
    whole[whole] = (rows[whole] % 1 == 0).all(1)
    return np.asarray(whole)


def drift_counts(profile: Mapping[str, Any], rows: NDArray[np.float64]) -> NDArray[np.int64]:
    """Counts the rows that have a length, and those that are unlike the training rows.

    The five counts are of rows that have a length, that changed between whole numbers and
    fractions, that have an unusual length, a far-off length, and an unusual direction. The counts
    of several batches can be added.
    """
    lengths, low, high = lengths_of(rows), profile["low"], profile["high"]
    present, beyond = lengths > 0, np.fmax(lengths / high, low / lengths)
    far_off = (beyond > FAR_FACTOR) & (
        high < np.where(lengths > high, MAX_RATIO_ABOVE, MAX_RATIO_BELOW) * low
    )
    retyped, misdirected = np.zeros((2, len(rows)), bool)
    if profile.get("whole") is not None:
        retyped = present & (are_whole(rows) != profile["whole"])
    for direction in profile.get("directions", ()):
        cosines = rows @ np.array(direction["axis"]) / lengths
        misdirected |= (cosines < direction["low"]) | (cosines > direction["high"])
    return np.array(
        [kind.sum() for kind in (present, retyped, beyond > UNUSUAL_FACTOR, far_off, misdirected)]
    )


def _is_clear_majority(count: int, rows: int) -> bool:
    """Returns whether Wilson's interval for count / rows lies above one half."""
    return bool(2 * count - rows > _Z * rows**0.5)


def drift_problem(profile: Mapping[str, Any], counts: NDArray[np.int64]) -> str | None:
    """Returns why rows with these counts cannot be encoded, or None if they can."""
    name, (rows, retyped, unusual, far_off, misdirected) = profile["name"], counts.tolist()
    if not rows:
        return None
    if retyped > rows / 2:
        now, then = "whole numbers", "fractions"
        if profile["whole"]:
            now, then = then, now
        return f"'{name}' holds {now}, and held {then} in training: one is quantised."
    many_far_off = far_off == rows or far_off >= max(FAR_ROWS, FAR_SHARE * rows)
    if profile.get("length") is None and (many_far_off or _is_clear_majority(unusual, rows)):
        what = "values" if len(profile["columns"]) == 1 else "lengths"
        return (
            f"'{name}' seems to be in another unit or scale: in training its {what} lay from "
            f"{profile['low']:g} to {profile['high']:g}, and in {unusual:,} of {rows:,} rows they "
            "do not."
        )
    if _is_clear_majority(misdirected, rows):
        return (
            f"'{name}' seems to come from another embedder: {misdirected:,} of {rows:,} vectors "
            "point in directions that the training vectors did not."
        )
    return None


def is_lost(blank_rows: int, rows: int, variety: float) -> bool:
    """Returns whether a column is blank in every row, and in too many rows for that to be chance.

    `variety` is the share of the training rows that lacked the column's commonest value.
    """
    return blank_rows == rows and rows >= MIN_BLANK_ROWS and _Z**2 / (rows + _Z**2) < variety
