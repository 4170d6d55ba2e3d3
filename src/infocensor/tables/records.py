"""Separates a delimited file's records from its other rows, such as units, totals and padding."""

import csv
import re
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.layout import Layout, numeric_columns
from infocensor.tables.request import Request
from infocensor.tables.values import (
    MISSING,
    is_number,
)

_HEADER_CELLS = ("{}", "{} ", "\ufeff{}", '\ufeff"{}"')
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\b.{0,12}", re.I)


def _is_units(layout: Layout) -> bool:
    """Returns whether the first row names units: it has only words, some in numeric columns."""
    first = layout.sample[0]
    words = any(first[at] not in MISSING for at in numeric_columns(layout) if at < len(first))
    return words and not any(map(is_number, first))


def _is_named_total(chunk: pd.DataFrame, *, by_name_alone: bool) -> bool:
    """Returns whether the last row starts with a word such as Total, and no row above it does.

    The row must also have more blank cells than any other. With `by_name_alone`, the word "total"
    itself is enough.
    """
    last, above = chunk.iloc[-1].dropna(), chunk.iloc[:-1]
    if last.empty:
        return False
    word = str(last.iloc[0]).strip()
    if not _TOTAL.fullmatch(word):
        return False
    if above[last.index[0]].isin([last.iloc[0]]).any():
        return False
    has_blanks = len(last) < above.notna().sum(axis=1).min()
    return has_blanks or (by_name_alone and bool(re.fullmatch(r"(?i)(grand |sub)?totals?:?", word)))


def _is_sum(chunk: pd.DataFrame) -> bool:
    """Returns whether the last row holds the sums of the rows above it."""
    last, above = chunk.iloc[-1].dropna(), chunk.iloc[:-1]
    values = pd.to_numeric(last.iloc[:50], errors="coerce").dropna().astype(float)
    parts = above[values.index].apply(pd.to_numeric, errors="coerce").astype(float)
    summable = (parts > 0).sum() >= 5
    sums = np.isclose(parts.sum(), values, rtol=1e-4) & (values > 2 * parts.abs().max())
    return bool(summable.any() and sums[summable].mean() >= 0.5)


def _is_cut_off(layout: Layout, line: str, last: pd.Series) -> bool:
    """Returns whether the last line has fewer cells than any row at the file's start."""
    cells = next(csv.reader([line], delimiter=layout.delimiter), [])
    min_cells = min(map(len, layout.sample[:-1]), default=0)
    quotes_are_closed = line.count('"') % 2 == 0
    return len(cells) < min_cells and quotes_are_closed and not last.iloc[len(cells) :].count()


def _blank_lines(ending: str) -> int:
    """Returns how many blank lines this text ends with."""
    breaks = ending[len(ending.rstrip("\r\n")) :]
    return max(0, len(breaks.splitlines()) - 1)


def _likely_non_records(
    chunk: pd.DataFrame, layout: Layout, *, first: bool, ending: str | None, every_row: bool
) -> Iterator[tuple[int, str]]:
    """Yields the number of each row that does not seem to be a record, with the reason."""
    if len(chunk) < 2 or not layout.sample:
        return
    only_dashes = not "".join(layout.sample[0]).strip("-–— ")
    # `every_row` is set when a model reads the file, and a model itself refuses a word in a numeric
    # column. So only a row of dashes needs to be caught here.
    if first and (only_dashes or (not every_row and _is_units(layout))):
        yield chunk.index[0], "names units"
    if ending is None:
        return
    last_line = re.split(r"[\r\n]", ending.rstrip())[-1]
    if _is_named_total(chunk, by_name_alone=not every_row) or _is_sum(chunk):
        yield chunk.index[-1], "is a total"
    elif _is_cut_off(layout, last_line, chunk.iloc[-1]):
        yield chunk.index[-1], "is cut off"


def _may_be_a_record(source: str, row: int, reason: str) -> InputError:
    """Returns the error for a row that can neither be used nor safely be left out."""
    return InputError(
        f"{source}, row {row} {reason}, but may be a record, and no record is ever left out. If it "
        "is not a record, delete it. If it is, write NA for its missing values, or save the table "
        "as Parquet."
    )


def _without_repeated_headers(chunk: pd.DataFrame, layout: Layout, source: str) -> pd.DataFrame:
    """Drops the repeated headers of files that were concatenated.

    A header with the columns in another order is an error.
    """
    named = {at: name for at, name in enumerate(layout.names) if name}
    if not named:
        return chunk
    # Excel starts each file with a byte order mark.
    spellings = {form.format(n): n for n in named.values() for form in _HEADER_CELLS}
    headers = chunk
    for at in named:
        if headers.empty:
            return chunk
        # A repeated header makes pandas read each column as text, so strings can be compared.
        headers = headers[headers[at].isin(spellings)]
    for row, cells in headers[list(named)].iterrows():
        names = [spellings[cell] for cell in cells]
        if len(set(names)) < len(names):
            # A record may hold one column's name in several cells.
            headers = headers.drop(row)
        elif names != list(named.values()):
            raise InputError(
                f"{source}, row {row} is a second header, with the columns in another order. Keep "
                "the files apart, and give their folder."
            )
    return chunk.drop(headers.index)


def records_only(
    chunk: pd.DataFrame,
    layout: Layout,
    source: str,
    request: Request,
    *,
    first: bool,
    ending: str | None,
) -> pd.DataFrame:
    """Returns the chunk, whose columns are numbered, without the rows that are not records.

    If the request has `every_row`, a row that might still be a record is refused. Otherwise it is
    left out, with a warning. `first` marks a file's first chunk. `ending` is the end of the file's
    text for its last chunk, and otherwise None.
    """
    every_row = request.every_row
    if len(layout.names) == 1:
        # Any line can be a record, even an empty one. Only the file's end may be padding.
        padding = _blank_lines(ending or "")
        if padding and every_row:
            raise _may_be_a_record(source, chunk.index[-1], "is empty")
        return chunk.iloc[: max(0, len(chunk) - padding)]
    if ending is not None and request.has_ids:
        chunk = chunk.loc[: chunk.last_valid_index() or 0]
    if every_row:
        empty = chunk.index[chunk.isna().all(axis=1)]
        if empty.size:
            raise _may_be_a_record(source, empty[0], "is empty")
    chunk = _without_repeated_headers(chunk, layout, source)
    non_records = _likely_non_records(
        chunk, layout, first=first, ending=ending, every_row=every_row
    )
    for row, reason in list(non_records):
        if every_row:
            raise _may_be_a_record(source, row, reason.replace("is ", "looks as if it is "))
        start = ", ".join(map(str, chunk.loc[row].dropna()[:3]))[:60]
        warnings.warn(
            f"{source}: left out 1 row, row {row} ({start}), which {reason}.", stacklevel=2
        )
        chunk = chunk.drop(row)
    return chunk
