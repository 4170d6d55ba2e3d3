"""Dates and times, as seconds since 1970 in UTC."""

import re
import unicodedata
from datetime import date
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError
from infocensor.tables.numbers import MISSING

DateOrder = Literal["day-first", "month-first"]

_EPOCH = pd.Timestamp(0, unit="s", tz="UTC")
_AMBIGUOUS = r"(\d{1,2})[-/.](\d{1,2})(?:[-/.]\d{4}|[-/]\d\d)"
_NAMED = r"(?=.*\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(?=.*\b\d{4}\b)[\w ,.-]{8,30}"
_DATE = re.compile(
    rf"(?:\d{{4}}(?:[-/.]\d\d?){{2}}|\d{{4}}-[01]\d|{_AMBIGUOUS}|{_NAMED})(?:[ T,]+\d\d?:.*)?", re.I
)


def _texts(column: pd.Series) -> pd.Series:
    """The distinct cells that are not gaps, as text, under their own values."""
    cells = column.dropna().drop_duplicates().astype(object)
    texts = pd.Series(
        [unicodedata.normalize("NFKC", str(c)).strip() for c in cells],
        pd.Index(cells, dtype="object"),
        object,
    )
    return texts[~texts.isin(MISSING)]


def _parse(texts: pd.Series, order: DateOrder | None) -> pd.Series:
    # Only where the year comes last: pandas would also swap the ends of 2024/01/02.
    swapped = texts.str.match(_AMBIGUOUS) & (order == "day-first")
    shaped = texts.where(texts.map(_DATE.fullmatch).notna())
    usual, other = (
        pd.to_datetime(
            shaped.where(swapped == flag), format="mixed", dayfirst=flag, utc=True, errors="coerce"
        )
        for flag in (False, True)
    )
    return (usual - _EPOCH).dt.total_seconds().fillna((other - _EPOCH).dt.total_seconds())


def holds_dates(column: pd.Series) -> bool:
    """A few typing errors are allowed here, so that they get reported."""
    if pd.api.types.is_numeric_dtype(column) or column.isna().all():
        return False
    texts = _texts(column.dropna().iloc[:1000])
    return isinstance(column.dropna().iloc[0], date) or bool(
        len(texts) and _parse(texts, None).notna().mean() >= 0.95
    )


def date_order(column: pd.Series, given: DateOrder | None, source: str) -> DateOrder | None:
    """What the column shows, or else what was given. None if the order makes no difference."""
    pairs = _texts(column).str.extract(f"^{_AMBIGUOUS}").dropna().astype(int)
    day_first, month_first = (pairs > 12).any()
    if day_first != month_first:
        return "day-first" if day_first else "month-first"
    if day_first:
        raise InputError(
            f"{source}: '{column.name}' mixes dates with the day first and the month first. Write "
            "them as 2024-01-31."
        )
    if given is None and (unclear := pairs.index[pairs[0] != pairs[1]]).size:
        raise InputError(
            f"{source}, column '{column.name}': '{unclear[0]}' has two readings. Fit with --dates "
            "day-first or "
            "--dates month-first, or write dates as 2024-01-31."
        )
    return given


def date_values(column: pd.Series, order: DateOrder | None, source: str) -> NDArray[np.float64]:
    if column.dtype.kind == "M":
        return np.asarray((pd.to_datetime(column, utc=True) - _EPOCH).dt.total_seconds(), float)
    if (texts := _texts(column)).empty:
        return np.full(len(column), np.nan)
    seconds = _parse(texts, date_order(column, order, source))
    if (bad := seconds.index[seconds.isna()]).size:
        raise InputError(
            f"{source}, row {column.index[column == bad[0]][0]}, column '{column.name}': "
            f"'{str(bad[0])[:40]}' is not a date. "
            "Write it as 2024-01-31, or fit with that column as --categorical."
        )
    return column.astype(object).map(seconds).to_numpy(np.float64)
