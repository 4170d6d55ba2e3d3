"""Turns a table's columns into network inputs.

The transform is fitted on the training rows, and stored as plain data.
"""

import math
from collections.abc import Sequence
from itertools import chain, count, product
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec, added_later
from infocensor.tables.embeddings import (
    MIN_EMBEDDING_DIMENSION,
    is_embedding,
    refuse_packed,
    vector_runs,
)
from infocensor.tables.frames import (
    BARE,
    DECIMAL_MARKS,
    SHAPES,
    VECTORS,
    find_column,
    fold,
    gather,
    is_within,
    with_parents,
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
# Scaled inputs are clipped, so that one outlier cannot take an encoder far from its training data.
CLIP = 10.0
# Up to this many distinct values at each end count as outliers or codes, if their distance from the
# others is over this many times the others' range.
FAR_VALUES, FAR = 3, 3


class Hints(Spec):
    """What the user declares about the columns, which overrides the detected types."""

    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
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


def _fit_column(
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


def _fit_embedding(frame: pd.DataFrame, source: str, centred: bool) -> list[NumericColumn]:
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


def _fit_channels(frame: pd.DataFrame, source: str, channels: int) -> list[NumericColumn]:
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


def _with_fields_of_null_structs(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Adds the fields of a struct that is null in every row, as missing values."""
    absent = [name for name in names if "." in name and name not in frame]
    structs = with_parents(absent) - set(map(fold, absent))
    null = {fold(c) for c in frame.columns if fold(c) in structs and frame[c].isna().all()}
    fields = [name for name in absent if is_within(name, null)]
    return frame.reindex(columns=[*frame.columns, *fields]) if fields else frame


class TableTransform(Spec):
    """The fitted mapping from a table's columns to a matrix of network inputs."""

    columns: tuple[NumericColumn | CategoricalColumn, ...]
    # The list columns x that were spread into x_0, x_1, …. None if that was not recorded.
    vectors: tuple[str, ...] | None = None
    magnitudes: tuple[Magnitude, ...] | None = None
    # The shape of a row, if the only input is an array of several axes, such as channels × steps.
    shape: tuple[int, ...] | None = None
    # Whether numbers are first rounded to float32. A text file holds only the shortest digits of a
    # float32, and the same record from Parquet would otherwise get different noise.
    rounds: bool = added_later(False)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        source: str,
        *,
        unit_range: bool = False,
        hints: Hints | None = None,
        keep_angles: bool = False,
        centred: bool = True,
        people: NDArray[np.intp] | None = None,
        min_people: int = MIN_PEOPLE,
    ) -> "TableTransform":
        """Fits the transform on these training rows.

        Numbers are standardised, or with `unit_range` scaled to [0, 1]. With `keep_angles`, an
        embedding's entries share one scale, which keeps its geometry. If `centred` is false, all
        columns are taken as one embedding and are not shifted, which keeps its cosines too.

        `people` numbers each row's person. By default each row is a person. A category is used only
        if `min_people` people share it.
        """
        if people is None:
            people = np.arange(len(frame))
        hints = hints or Hints()
        is_one_vector = not centred or (keep_angles and is_embedding(frame))
        runs = [list(frame.columns)] if is_one_vector else vector_runs(frame)
        magnitudes: list[Magnitude | None] = []
        for run in runs:
            matrix, name = numeric_matrix(frame[run], source, missing=True), gather(run)[0][0]
            if is_one_vector or name in frame.attrs.get(VECTORS, ()):
                refuse_packed(frame[run], name, source)
            embedding = len(run) >= MIN_EMBEDDING_DIMENSION and name not in frame.attrs.get(
                SHAPES, {}
            )
            magnitudes.append(
                Magnitude.of(
                    name, matrix, people, run, cosines_only=not centred, embedding=embedding
                )
            )
        columns: list[NumericColumn | CategoricalColumn] = []
        only_input = gather(runs[0])[0][0] if runs == [list(frame)] else None
        shape = frame.attrs.get(SHAPES, {}).get(only_input)
        if is_one_vector:
            columns += _fit_embedding(frame, source, centred)
        elif shape:
            columns += _fit_channels(frame, source, shape[0])
        if not columns:
            entries = set(chain(*runs))
            # The user's codes for a missing value do not apply to the entries of a vector.
            entry_hints = hints.model_copy(update={"missing": None})
            for _, column in frame.items():
                is_entry = column.name in entries
                column_hints = entry_hints if is_entry else hints
                fitted_column, magnitude = _fit_column(
                    column, source, unit_range, column_hints, people, min_people
                )
                columns.append(fitted_column)
                magnitudes.append(None if is_entry else magnitude)
        fitted = cls(
            columns=tuple(columns),
            vectors=frame.attrs.get(VECTORS, ()),
            magnitudes=tuple(filter(None, magnitudes)),
            shape=shape,
            rounds=min_people > 1,
        )
        if not fitted.features():
            raise InputError(
                f"{source} has no usable feature columns beside its labels. A category is used "
                f"only if {min_people} people share it."
            )
        return fitted

    def features(self) -> list[str]:
        """Returns the names of all network inputs, in order."""
        return [feature for column in self.columns for feature in column.features()]

    def readings(self) -> dict[str, str]:
        """Returns a description of how each column is read, by the column's name."""
        return {column.name: column.describe() for column in self.columns}

    def text_columns(self) -> list[str]:
        """Returns the names of the categorical columns, whose texts must stay as typed."""
        return [column.name for column in self.columns if column.kind == "categorical"]

    def decimal_marks(self) -> dict[str, DecimalMark | None]:
        """Returns the stored decimal mark of each column of numbers, by its folded name."""
        return {fold(c.name): c.decimal for c in self.columns if c.kind == "numeric" and not c.time}

    def parsing(self, decimal: DecimalMark | None, dates: DateOrder | None) -> "TableTransform":
        """Returns the transform for a table with another decimal mark or order of dates."""
        stated = {key: value for key, value in (("decimal", decimal), ("order", dates)) if value}
        columns = (c.model_copy(update=stated) if c.kind == "numeric" else c for c in self.columns)
        return self.model_copy(update={"columns": tuple(columns)}) if stated else self

    def named(self, frame: pd.DataFrame, source: str) -> pd.DataFrame:
        """Returns the columns that the model uses, in its order and under its names.

        A matrix without column names is taken as the model's one vector. A vector of another
        dimension or shape than in training is refused.
        """
        names = [column.name for column in self.columns if column.features()]
        for shape in frame.attrs.get(SHAPES, {}).values():
            if self.shape and tuple(shape) != self.shape and math.prod(shape) == len(names):
                raise InputError(
                    f"{source}: a row's shape is {shape}, and was {self.shape} in training."
                )
        runs, frame_runs = gather(names), dict(gather(list(frame.columns)))
        if frame.attrs.get(BARE) and len(runs) == 1 and "z" in frame_runs:
            stem, entries = runs[0][0], frame_runs["z"]
            frame = frame[entries].set_axis([f"{stem}_{at}" for at in range(len(entries))], axis=1)
            frame_runs = {stem: entries}
        for stem, run in runs:
            if stem in frame and stem != run[0] and frame[stem].isna().all():
                # A vector that is null in every row has no entries yet.
                frame = frame.reindex(columns=[*frame.columns, *run])
                frame_runs[stem] = run
            if stem in (self.vectors or ()) and len(frame_runs.get(stem, run)) != len(run):
                raise InputError(
                    f"{source}: '{stem}' has {len(frame_runs[stem]):,} entries, and had "
                    f"{len(run):,} in training. Embed the rows as they were then."
                )
        frame = _with_fields_of_null_structs(frame, names)
        return frame[[find_column(frame, name, source) for name in names]].set_axis(names, axis=1)

    def numbers(self, frame: pd.DataFrame, source: str) -> pd.DataFrame:
        """Returns the unscaled values of the numeric columns, with NaN where one is missing."""
        frame = self.named(frame, source)
        numeric = [c for c in self.columns if c.kind == "numeric"]
        names = [column.name for column in numeric]
        typed = all(dtype.kind in "biuf" for dtype in set(frame.dtypes[names]))
        if not typed or any(column.time or column.missing for column in numeric):
            return pd.DataFrame({c.name: c.values(frame[c.name], source) for c in numeric})
        return pd.DataFrame(numeric_matrix(frame[names], source, missing=True), columns=names)

    def apply(self, frame: pd.DataFrame, source: str) -> NDArray[np.float32]:
        """Returns the table as a matrix of network inputs, with a column for each feature."""
        numbers = self.numbers(frame, source)
        values = numbers.to_numpy(copy=True)
        numeric = [c for c in self.columns if c.kind == "numeric"]
        # A value past the range of float32 becomes infinite, and is clipped below.
        with np.errstate(over="ignore", invalid="ignore"):
            if self.rounds:
                rounded = np.array([column.fits_float32() for column in numeric], bool)
                np.copyto(values, values.astype(np.float32), where=rounded)
            for vector in (magnitude for magnitude in self.magnitudes or () if magnitude.length):
                entries = numbers.columns.get_indexer(pd.Index(vector.columns))
                values[:, entries] = vector.rescaled(values[:, entries])
        fill, offset, scale = np.reshape([(c.fill, c.offset, c.scale) for c in numeric], (-1, 3)).T
        is_missing = np.isnan(values)
        scaled = np.clip((np.where(is_missing, fill, values) - offset) / scale, -CLIP, CLIP)
        if not any(c.kind == "categorical" or c.flag_missing for c in self.columns):
            return np.ascontiguousarray(scaled, np.float32)
        frame, positions = self.named(frame, source), count()
        parts: list[Any] = []
        for column in self.columns:
            if column.kind == "numeric":
                position = next(positions)
                parts.append(scaled[:, position])
                if column.flag_missing:
                    parts.append(is_missing[:, position])
            elif column.categories:
                parts += list(column.indicators(frame[column.name]).T)
        return np.stack(parts, 1, dtype=np.float32)
