"""Rows of a delimited file that are not what they seem: headers, units, totals and torn ends."""

import csv
import re
import warnings
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.frames import fold, refuse_repeated_names
from infocensor.tables.layout import Layout
from infocensor.tables.numbers import MISSING, is_number

_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\b.{0,12}", re.I)


def _numeric(layout: Layout) -> list[int]:
    """The columns that hold only numbers, from the second row on."""
    columns = zip_longest(*layout.sample[1:-1], fillvalue="")
    filled = ([cell for cell in column if cell not in MISSING] for column in columns)
    return [at for at, cells in enumerate(filled) if cells and all(map(is_number, cells[:20]))]


def check_header(layout: Layout, wanted: Sequence[str], source: str) -> None:
    """A row of data in its place has numbers over the numbers, or values that come again."""
    names = layout.names
    # Pandas names an array's columns 0, 1, 2 and so on.
    counted = names == [str(position) for position in range(len(names))]
    named = not set(map(fold, wanted)).isdisjoint(map(fold, names))
    again = any(
        row != names and any(a == b != "" for a, b in zip(row, names, strict=False))
        for row in layout.sample
    )
    numbers = [is_number(names[at]) for at in _numeric(layout) if at < len(names)]
    looks_like_data = all(map(is_number, names)) or (
        wanted and (again or (numbers and all(numbers)))
    )
    if looks_like_data and not (counted or named):
        raise InputError(
            f"{source} has no header row: it starts with the values {', '.join(names[:3])}. "
            "Add a first line that names the columns."
        )
    refuse_repeated_names(names, source)


def _is_units(layout: Layout) -> bool:
    first = layout.sample[0] if layout.sample else []
    words = any(first[at] not in MISSING for at in _numeric(layout) if at < len(first))
    dashes = bool(first) and not "".join(first).strip("-–— ")
    return dashes or (words and not any(map(is_number, first)))


def _is_total(chunk: pd.DataFrame) -> bool:
    """It says so and no row above does, or it holds nothing but the sums of those rows."""
    last, above = chunk.iloc[-1].dropna(), chunk.iloc[:-1]
    if _TOTAL.fullmatch(str(last.iloc[0]).strip()):
        blank = len(last) < above.notna().sum(axis=1).min()
        alone = not above[last.index[0]].isin([last.iloc[0]]).any()
        if alone and (blank or "total" in str(last.iloc[0]).casefold()):
            return True
    values = pd.to_numeric(last.iloc[:50], errors="coerce").dropna().astype(float)
    parts = above[values.index].apply(pd.to_numeric, errors="coerce").astype(float)
    telling = (parts > 0).sum() >= 5
    sums = np.isclose(parts.sum(), values, rtol=1e-4) & (values > 2 * parts.abs().max())
    return bool(telling.any() and sums[telling].mean() >= 0.5)


def _is_cut_off(layout: Layout, last: pd.Series) -> bool:
    """Unless the file leaves out empty cells at the end of other rows too."""
    cells = next(csv.reader([layout.last_line], delimiter=layout.delimiter), [])
    usual = min(map(len, layout.sample[:-1]), default=0)
    return (
        len(cells) < usual
        and not layout.last_line.count('"') % 2
        and not last.iloc[len(cells) :].count()
    )


def records_only(
    chunk: pd.DataFrame, layout: Layout, source: str, *, first: bool, last: bool
) -> pd.DataFrame:
    """The chunk's columns are numbered. Each row that is left out gets a warning."""
    # Files joined end to end repeat their header.
    named = [at for at, name in enumerate(layout.names) if name][:3]
    chunk = chunk[~(chunk[named] == [layout.names[at] for at in named]).all(axis=1)]
    checks: list[tuple[int, str, Callable[[], bool]]] = [
        (0, "names units", lambda: first and _is_units(layout)),
        (-1, "is a total", lambda: last and _is_total(chunk)),
        (-1, "is cut off", lambda: last and _is_cut_off(layout, chunk.iloc[-1])),
    ]
    for at, what, applies in checks:
        if len(chunk) > 1 and applies():
            start = ", ".join(map(str, chunk.iloc[at].dropna()[:3]))[:60]
            warnings.warn(
                f"{source}: left out 1 row, row {chunk.index[at]} ({start}), which {what}.",
                stacklevel=2,
            )
            chunk = chunk.drop(chunk.index[at])
    return chunk
