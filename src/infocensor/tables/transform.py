"""Turning a table's columns into network inputs. Fitted on training rows; stored as plain data."""

from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec
from infocensor.tables.frames import VECTORS, find_column, fold, gather
from infocensor.tables.labels import label_keys, sort_classes
from infocensor.tables.values import (
    MISSING,
    DateOrder,
    date_order,
    date_values,
    holds_codes,
    holds_dates,
    is_number,
    numeric_values,
)

MAX_CATEGORIES = 100
# One wild value must not throw an encoder far outside what it was trained on.
CLIP = 10.0
EMBEDDING_WIDTH = 16


class Hints(Spec):
    """What the user says of the columns, in place of our guess."""

    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    dates: DateOrder | None = None


class NumericColumn(Spec):
    kind: Literal["numeric"] = "numeric"
    name: str
    offset: float
    scale: float
    fill: float
    # Whether training rows had gaps, which then get an indicator of their own.
    flag_missing: bool
    # A date's value is its seconds since 1970. The order is the training file's.
    time: bool | None = None
    order: DateOrder | None = None

    def features(self) -> list[str]:
        return [self.name, f"{self.name}=(missing)"] if self.flag_missing else [self.name]

    def describe(self) -> str:
        order = f", {self.order.replace('-', ' ')}" if self.order else ""
        return f"dates{order}" if self.time else "numbers"

    def values(self, column: pd.Series, source: str) -> NDArray[np.float64]:
        if self.time:
            return date_values(column, self.order, source)
        return numeric_values(column, source, missing=True)

    def blanks(self, column: pd.Series, source: str) -> int:
        return int(np.isnan(self.values(column, source)).sum())

    def apply(self, column: pd.Series, source: str) -> NDArray[np.float32]:
        values = self.values(column, source)
        gaps = np.isnan(values)
        scaled = np.clip(
            (np.where(gaps, self.fill, values) - self.offset) / self.scale, -CLIP, CLIP
        )
        return np.stack([scaled, gaps] if self.flag_missing else [scaled], 1).astype(np.float32)


class CategoricalColumn(Spec):
    """One indicator per category. Rare, missing and unseen values set none of them."""

    kind: Literal["categorical"] = "categorical"
    name: str
    categories: tuple[str, ...]

    def features(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories]

    def describe(self) -> str:
        return (
            "categories"
            if self.categories
            else f"unused, since no value is shared by {MIN_PEOPLE} people"
        )

    def blanks(self, column: pd.Series, source: str) -> int:
        return int((~label_keys(column).isin(self.categories)).sum())

    def apply(self, column: pd.Series, source: str) -> NDArray[np.float32]:
        codes = pd.Index(self.categories, dtype=object).get_indexer(
            pd.Index(label_keys(column), dtype=object)
        )
        return np.asarray(codes[:, None] == np.arange(len(self.categories)), dtype=np.float32)


def _holds_numbers(column: pd.Series) -> bool:
    """A column of numbers with a few typing errors is numeric, so that they get reported."""
    if pd.api.types.is_numeric_dtype(column) or column.dtype.kind == "m":
        return True
    if isinstance(column.dtype, pd.CategoricalDtype) or holds_codes(column):
        return False
    distinct = [str(cell) for cell in column.dropna().unique()[:1000]]
    numbers = sum(is_number(cell) or cell.strip() in MISSING for cell in distinct)
    return numbers >= 0.95 * len(distinct)


def _shareable(
    known: NDArray[np.float64], people: NDArray[np.intp], least: int
) -> tuple[NDArray[np.float64], float]:
    """The values to scale by, and one for gaps. Neither gives away what only a few people hold."""
    pairs = pd.DataFrame({"value": known, "person": people}).drop_duplicates()
    holders = pairs["value"].value_counts()
    commonest = holders.index[0] if len(holders) else 0.0
    if pairs.loc[pairs["value"] != commonest, "person"].nunique() < least:
        # A range, or a mean and a spread, would be solved for those few.
        usual = float(commonest) if holders.get(commonest, 0) >= least else 0.0
        return np.array([usual]), usual
    by_person = pairs.groupby("person")["value"]
    low, high = by_person.min().nsmallest(least).max(), by_person.max().nlargest(least).min()
    if low <= high and (tamed := known.clip(low, high)).var() < known.var() / 2:
        # The spread would be mostly that of the few at the ends.
        known = tamed
    median = float(np.median(known))
    if least == 1 or holders.get(median, 0) >= least:
        return known, median
    nearest = pairs.iloc[(pairs["value"] - median).abs().argsort().to_numpy()]
    return known, float(nearest.drop_duplicates("person")["value"].iloc[:least].mean())


def _fit_column(
    column: pd.Series,
    source: str,
    unit_range: bool,
    hints: Hints,
    people: NDArray[np.intp],
    least: int,
) -> NumericColumn | CategoricalColumn:
    name = str(column.name)
    categorical, numeric = (
        fold(name) in map(fold, listed) for listed in (hints.categorical, hints.numeric)
    )
    time = not (categorical or numeric) and holds_dates(column)
    if categorical or not (numeric or time or _holds_numbers(column)):
        holders = pd.Series(people, column.index).groupby(label_keys(column).to_numpy()).nunique()
        shared = holders[holders >= least].sort_values(kind="stable")
        return CategoricalColumn(name=name, categories=sort_classes(shared.index[-MAX_CATEGORIES:]))
    order = date_order(column, hints.dates, source) if time else None
    values = (
        date_values(column, order, source) if time else numeric_values(column, source, missing=True)
    )
    gaps = np.isnan(values)
    known, fill = _shareable(values[~gaps], people[~gaps], least)
    # Indicators keep their range: standardising a rare one would blow it up.
    if unit_range or len(np.unique(known)) <= 2:
        offset, scale = known.min(), np.ptp(known)
    else:
        offset, scale = known.mean(), known.std()
    return NumericColumn(
        name=name,
        offset=float(offset),
        scale=float(scale) or 1.0,
        fill=fill,
        flag_missing=bool(gaps.any()),
        time=time or None,
        order=order,
    )


def is_embedding(frame: pd.DataFrame) -> bool:
    """A list column, or many columns of fractions. Others are measures, each in its own unit."""
    if [name for name, _ in gather(list(frame.columns))] in (
        [n] for n in frame.attrs.get(VECTORS, ())
    ):
        return True
    return frame.shape[1] >= EMBEDDING_WIDTH and all(kind.kind == "f" for kind in frame.dtypes)


def embedding_among(frame: pd.DataFrame) -> list[str] | None:
    """The columns of the one embedding that the table holds beside others, if it does."""
    runs = [
        run
        for name, run in gather(list(frame.columns))
        if len(run) > 1 and (len(run) >= EMBEDDING_WIDTH or name in frame.attrs.get(VECTORS, ()))
    ]
    runs = runs or [[str(name) for name, column in frame.items() if column.dtype.kind == "f"]]
    return runs[0] if len(runs) == 1 and is_embedding(frame[runs[0]]) else None


class TableTransform(Spec):
    columns: tuple[NumericColumn | CategoricalColumn, ...]
    # The list columns x that were spread into x_0, x_1, …. None if that was not recorded.
    vectors: tuple[str, ...] | None = None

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
        """Standardises numbers, or with `unit_range` scales them to [0, 1].

        With `keep_angles`, an embedding's entries share one scale, so that its geometry stays.
        Unless it is `centred`, the columns are an embedding, and even its cosines stay.
        `people` numbers each row's person; by default each row is one.
        """
        people = np.arange(len(frame)) if people is None else people
        columns: tuple[NumericColumn | CategoricalColumn, ...]
        if not centred or (keep_angles and is_embedding(frame)):
            matrix = np.stack([numeric_values(c, source, missing=False) for _, c in frame.items()])
            centres = matrix.mean(1) if centred else np.zeros(len(matrix))
            scale = float(np.abs(matrix - centres[:, None]).max()) or 1.0
            columns = tuple(
                NumericColumn(
                    name=name, offset=centre, scale=scale, fill=centre, flag_missing=False
                )
                for name, centre in zip(frame.columns, centres.tolist(), strict=True)
            )
        else:
            options = source, unit_range, hints or Hints(), people, min_people
            columns = tuple(_fit_column(column, *options) for _, column in frame.items())
        fitted = cls(columns=columns, vectors=frame.attrs.get(VECTORS, ()))
        if not fitted.features():
            raise InputError(
                f"{source} has no usable feature columns beside its labels. A category is used "
                f"only if {min_people} people share it."
            )
        return fitted

    def features(self) -> list[str]:
        return [feature for column in self.columns for feature in column.features()]

    def readings(self) -> dict[str, str]:
        return {column.name: column.describe() for column in self.columns}

    def text_columns(self) -> list[str]:
        return [column.name for column in self.columns if column.kind == "categorical"]

    def apply(self, frame: pd.DataFrame, source: str) -> NDArray[np.float32]:
        used = [column for column in self.columns if column.features()]
        return np.hstack([c.apply(frame[find_column(frame, c.name, source)], source) for c in used])
