"""How one column becomes network inputs: as a scaled number, or as indicators of categories."""

from collections.abc import Sequence
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec, added_later
from infocensor.tables.frames import (
    DECIMAL_MARKS,
    fold,
)
from infocensor.tables.labels import label_keys, missing_words, sort_classes
from infocensor.tables.magnitudes import Magnitude
from infocensor.tables.values import (
    MISSING,
    DateOrder,
    DecimalMark,
    column_mark,
    date_order,
    date_values,
    holds_codes,
    holds_dates,
    is_number,
    numeric_matrix,
    numeric_values,
    readings,
    refuse_encoded_vectors,
    to_numbers_as_trained,
)

MAX_CATEGORIES = 100
# Up to this many distinct values at each end count as outliers or codes, if their distance from the
# others is over this many times the others' range.
FAR_VALUES, FAR = 3, 3


class Hints(Spec):
    """What the user declares about the columns, which overrides the detected types."""

    # Columns to read as categories, even if they hold numbers.
    categorical: tuple[str, ...] = ()
    # Columns to read as numbers, even if they have leading zeros.
    numeric: tuple[str, ...] = ()
    # The order of day and month in an ambiguous date.
    dates: DateOrder | None = None
    # The words and numbers that mean "no value", if not only the usual ones.
    missing: tuple[str | float, ...] | None = None


def _is_text(column: pd.Series) -> bool:
    return not (pd.api.types.is_numeric_dtype(column) or column.dtype.kind in "mM")


def _decimal_mark(column: pd.Series) -> DecimalMark | None:
    """Returns the decimal mark that a column's numbers were written with, if they were texts."""
    marks: dict[str, DecimalMark] = column.attrs.get(DECIMAL_MARKS, {})
    evident = column_mark(column) if _is_text(column) else None
    return evident or marks.get(str(column.name)) or marks.get("")


def _numbers(
    column: pd.Series, source: str, missing: Sequence[str], mark: DecimalMark | None
) -> NDArray[np.float64]:
    """Returns a column as floats, with NaN for empty cells and for the `missing` values."""
    if _is_text(column):
        if missing:
            column = column.where(label_keys(column, missing).notna())
        numbers = to_numbers_as_trained(column, mark, source)
        column = column if numbers is None else numbers
    values = numeric_values(column, source, missing=True)
    return np.where(np.isin(values, codes_in(missing)), np.nan, values) if missing else values


def codes_in(missing: Sequence[str]) -> list[float]:
    """Returns the numeric codes among the user's words for a missing value."""
    return [next(iter(parses.values())) for parses in map(readings, missing) if parses]


class NumericColumn(Spec):
    """A column of numbers or dates, which becomes the input (value − offset) / scale.

    A missing value is replaced by `fill` first.
    """

    kind: Literal["numeric"] = "numeric"
    name: str
    offset: float
    scale: float
    fill: float
    # Whether training rows had missing values, which then get an indicator of their own.
    flag_missing: bool
    # A date's value is its seconds since 1970. The order is the training file's.
    time: bool | None = None
    order: DateOrder | None = None
    # The user's words and numbers for a missing value.
    missing: tuple[str, ...] | None = None
    # The decimal mark of the training table, which decides how a text such as 1,234 is read.
    decimal: DecimalMark | None = added_later(None)

    def features(self) -> list[str]:
        """Returns the names of the network inputs that this column becomes."""
        return [self.name, f"{self.name}=(missing)"] if self.flag_missing else [self.name]

    def describe(self) -> str:
        """Returns how the column is read, in words for the report."""
        order = f", {self.order.replace('-', ' ')}" if self.order else ""
        codes = f", with {' and '.join(self.missing)} as missing" if self.missing else ""
        return f"dates{order}" if self.time else f"numbers{codes}"

    def fits_float32(self) -> bool:
        """Returns whether rounding to float32 keeps enough precision and every missing code."""
        is_fine = abs(self.offset) < 1000 * self.scale and 1e-30 < self.scale < 1e30
        return is_fine and not (self.time or self.missing)

    def values(self, column: pd.Series, source: str) -> NDArray[np.float64]:
        """Returns the column's unscaled values, with NaN where one is missing."""
        if self.time:
            return date_values(column, self.order, source)
        return _numbers(column, source, self.missing or (), self.decimal)

    def blanks(self, column: pd.Series, source: str) -> int:
        """Returns the number of missing values in the column."""
        return int(np.isnan(self.values(column, source)).sum())


class CategoricalColumn(Spec):
    """A column that becomes one indicator per category.

    Rare, missing and unseen values set none of them.
    """

    kind: Literal["categorical"] = "categorical"
    name: str
    categories: tuple[str, ...]

    def features(self) -> list[str]:
        """Returns the names of the network inputs that this column becomes."""
        return [f"{self.name}={category}" for category in self.categories]

    def describe(self) -> str:
        """Returns how the column is read, in words for the report."""
        unused = f"unused, since no value is shared by {MIN_PEOPLE} people"
        return "categories" if self.categories else unused

    def blanks(self, column: pd.Series, source: str) -> int:
        """Returns the number of values that are missing or in none of the categories."""
        return int((~label_keys(column).isin(self.categories)).sum())

    def indicators(self, column: pd.Series) -> NDArray[np.float32]:
        """Returns the column's one-hot encoding."""
        codes = pd.Index(self.categories, dtype=object).get_indexer(
            pd.Index(label_keys(column), dtype=object)
        )
        return np.asarray(codes[:, None] == np.arange(len(self.categories)), dtype=np.float32)


def _holds_numbers(column: pd.Series, missing: Sequence[str]) -> bool:
    """Returns whether a column should be read as numbers.

    A column of numbers with a few typing errors counts, so that the errors get reported.
    """
    if pd.api.types.is_numeric_dtype(column) or column.dtype.kind == "m":
        return True
    if isinstance(column.dtype, pd.CategoricalDtype) or holds_codes(column):
        return False
    column = column[label_keys(column, missing).notna()] if missing else column
    distinct = [str(cell) for cell in column.dropna().unique()[:1000]]
    numbers = sum(is_number(cell) or cell.strip() in MISSING for cell in distinct)
    return numbers >= 0.95 * len(distinct)


def _inliers(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Returns a mask of the values that are neither missing nor extreme outliers.

    A few far-off values would otherwise set the scale, and squeeze all others together.
    """
    distinct = np.unique(values[~np.isnan(values)])
    for low, high in sorted(product(range(FAR_VALUES + 1), repeat=2), key=sum, reverse=True):
        core = distinct[low : len(distinct) - high]
        if len(core) > FAR_VALUES:
            ends = [*distinct[:low], *distinct[len(distinct) - high :]]
            if (np.abs(ends - np.clip(ends, core[0], core[-1])) > FAR * np.ptp(core)).all():
                return np.asarray((core[0] <= values) & (values <= core[-1]))
    return ~np.isnan(values)


def _scaling_values(
    known: NDArray[np.float64], people: NDArray[np.intp], min_people: int
) -> tuple[NDArray[np.float64], float]:
    """Returns the values from which to compute a column's scale, and its fill for missing values.

    The scale and the fill are stored in the model, so neither may reveal a value that fewer than
    `min_people` people hold.
    """
    pairs = pd.DataFrame({"value": known, "person": people}).drop_duplicates()
    holders = pairs["value"].value_counts()
    commonest = holders.index[0] if len(holders) else 0.0
    if pairs.loc[pairs["value"] != commonest, "person"].nunique() < min_people:
        # The values of those few people could be solved for from a range, or a mean and a spread.
        constant = float(commonest) if holders.get(commonest, 0) >= min_people else 0.0
        return np.array([constant]), constant
    by_person = pairs.groupby("person")["value"]
    low = by_person.min().nsmallest(min_people).max()
    high = by_person.max().nlargest(min_people).min()
    if low <= high:
        clipped = known.clip(low, high)
        if clipped.var() < known.var() / 2:
            # The variance would otherwise come mostly from the few people at the ends.
            known = clipped
    median = float(np.median(known))
    if min_people == 1 or holders.get(median, 0) >= min_people:
        return known, median
    nearest = pairs.iloc[(pairs["value"] - median).abs().argsort().to_numpy()]
    return known, float(nearest.drop_duplicates("person")["value"].iloc[:min_people].mean())


def fit_column(
    column: pd.Series,
    source: str,
    unit_range: bool,
    hints: Hints,
    people: NDArray[np.intp],
    min_people: int,
) -> tuple[NumericColumn | CategoricalColumn, Magnitude | None]:
    """Decides whether a column is numeric or categorical, and fits its transform.

    It also returns the magnitude for the input drift check, which categories and dates lack.
    """
    name, missing = str(column.name), tuple(filter(None, missing_words(hints.missing)))
    categorical = fold(name) in map(fold, hints.categorical)
    numeric = fold(name) in map(fold, hints.numeric)
    time = not (categorical or numeric) and holds_dates(column)
    if categorical or not (numeric or time or _holds_numbers(column, missing)):
        keys = label_keys(column, (*missing, *MISSING)).to_numpy()
        holders = pd.Series(people, column.index).groupby(keys).nunique()
        shared = holders[holders >= min_people].sort_values(kind="stable")
        if not categorical:
            # A hash of 64 characters is an id, which gets a warning elsewhere.
            refuse_encoded_vectors(column, source, 64 if shared.empty else 512)
        categories = sort_classes(shared.index[-MAX_CATEGORIES:])
        return CategoricalColumn(name=name, categories=categories), None
    order = date_order(column, hints.dates, source) if time else None
    mark = None if time else _decimal_mark(column)
    values = date_values(column, order, source) if time else _numbers(column, source, missing, mark)
    # The paper's preprocessing has no minimum number of people, and scales by every value.
    inliers = _inliers(values) if min_people > 1 else ~np.isnan(values)
    known, fill = _scaling_values(values[inliers], people[inliers], min_people)
    # Indicators keep their range: standardising a rare one would blow it up.
    if unit_range or len(np.unique(known)) <= 2:
        offset, scale = known.min(), np.ptp(known)
    else:
        offset, scale = known.mean(), known.std()
    fitted = NumericColumn(
        name=name,
        offset=float(offset),
        scale=float(scale) or 1.0,
        fill=fill,
        flag_missing=bool(np.isnan(values).any()),
        time=time or None,
        order=order,
        missing=None if time else missing or None,
        decimal=mark,
    )
    return fitted, None if time else Magnitude.of(name, values[:, None], people)


def _vector_entry(column: pd.Series, centre: float, scale: float) -> NumericColumn:
    """Returns the transform of one entry of a vector. A missing value becomes the centre."""
    name, mark = str(column.name), _decimal_mark(column)
    return NumericColumn(
        name=name, offset=centre, scale=scale, fill=centre, flag_missing=False, decimal=mark
    )


def fit_embedding(frame: pd.DataFrame, source: str, centred: bool) -> list[NumericColumn]:
    """Returns transforms that give all entries of an embedding one scale, to keep its angles."""
    matrix = numeric_matrix(frame, source, missing=False)
    # One outlying row must not set the scale for all others.
    lengths = np.linalg.norm(matrix, axis=1)
    matrix = matrix[lengths <= 100 * np.median(lengths)].T.copy()
    centres = matrix.mean(1) if centred else np.zeros(len(matrix))
    scale = float(np.abs(matrix - centres[:, None]).max()) or 1.0
    return [
        _vector_entry(column, centre, scale)
        for (_, column), centre in zip(frame.items(), centres.tolist(), strict=True)
    ]


def fit_channels(frame: pd.DataFrame, source: str, channels: int) -> list[NumericColumn]:
    """Returns transforms that standardise each channel of a time series.

    A channel's steps share one scale, so that the signal keeps its shape. A missing value gets the
    channel's mean.
    """
    values = numeric_matrix(frame, source, missing=True).reshape(len(frame), channels, -1)
    scales = []
    for channel in values.transpose(1, 0, 2):
        known = channel[_inliers(channel)] if np.isfinite(channel).any() else np.zeros(1)
        scales += [(float(known.mean()), float(known.std()) or 1.0)] * values.shape[2]
    return [
        _vector_entry(column, mean, spread)
        for (_, column), (mean, spread) in zip(frame.items(), scales, strict=True)
    ]
