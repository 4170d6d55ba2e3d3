"""Finds a delimited file's delimiter, header and decimal mark."""

import csv
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest
from statistics import multimode
from typing import IO, NamedTuple

from infocensor.support.errors import InputError
from infocensor.tables.frames import (
    MAX_COLUMNS,
    Use,
    check_size,
    fold,
    refuse_repeated_names,
)
from infocensor.tables.limits import MAX_LINE_BYTES
from infocensor.tables.values import (
    MISSING,
    DecimalMark,
    evident_mark,
    is_number,
)

# In a tie, the earlier delimiter wins.
DELIMITERS = "\t;|,"
# The layout is detected from this much of the file's start.
SAMPLE_BYTES, SAMPLE_ROWS = 8 << 20, 200
# The delimiter for a file of one column: a character that no text holds.
ONE_COLUMN = "\x1f"


class Layout(NamedTuple):
    """How a delimited file is laid out, as detected from its start."""

    delimiter: str
    names: list[str]
    # The number of lines up to and including the header.
    header_lines: int
    decimal: DecimalMark | None
    # The first rows under the header, and the length of the longest line at the file's start.
    sample: Sequence[list[str]] = ()
    line_bytes: int = 1


def _delimiter(lines: list[str], requested: set[str], use: Use) -> str:
    """Returns the likeliest delimiter of these lines.

    That is the one that separates the requested column names, or else the one that gives the most
    rows the same number of cells.
    """

    def score(delimiter: str) -> tuple[bool, int, float]:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        split_rows = [row for row in rows if len(row) > 1]
        named = not requested.isdisjoint(map(fold, chain(*split_rows[:50])))
        # A `use` that accepts any name is no evidence for a delimiter.
        used = 0 if use("") else max((sum(map(use, row)) for row in split_rows[:50]), default=0)
        return named, used, max(Counter(map(len, split_rows)).values(), default=0) / len(rows)

    best = max(DELIMITERS, key=score)
    return best if score(best)[-1] else ","


def detect_layout(text: IO[str], source: str, wanted: Sequence[str], use: Use) -> Layout:
    """Returns the layout of a delimited file, and rewinds the file.

    The header is the first row that holds one of the `wanted` names, or else the first full row.
    """
    lines = text.readlines(SAMPLE_BYTES)[:SAMPLE_ROWS]
    text.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES + SAMPLE_BYTES))
    nonblank = [line for line in lines if line.strip()]
    if not nonblank:
        raise InputError(f"{source} is empty. It needs a header row and data.")
    check_size(source, max(map(nonblank[0].count, DELIMITERS)), MAX_COLUMNS, "columns")
    requested = set(map(fold, wanted))
    delimiter = (
        ONE_COLUMN
        if len(requested) == 1
        and fold(nonblank[0].strip('"\r\n')) in requested
        and "\t" not in nonblank[0]
        else _delimiter(nonblank, requested, use)
    )
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ends, rows = zip(
        *((reader.line_num, [cell.strip() for cell in row]) for row in reader), strict=True
    )
    filled = [sum(map(bool, row)) for row in rows]
    column_count = max(multimode([len(row) for row in rows if sum(map(bool, row)) > 1] or [1]))
    fullest = (
        max(count for count, row in zip(filled, rows, strict=True) if len(row) <= column_count) or 1
    )

    def header_score(at: int) -> tuple[bool, bool]:
        """Returns whether this row holds a requested name, and whether it is full."""
        is_wide_enough = filled[at] >= min(fullest, 2) or len(rows[at]) == column_count
        named = is_wide_enough and not requested.isdisjoint(map(fold, rows[at]))
        # A row that lacks one name, right above numbers, is the header of a table with a saved
        # index. Elsewhere it is a title.
        lacks_one_name = fullest > 1 and filled[at] == fullest - 1
        indexed = lacks_one_name and any(map(is_number, chain(*rows[at + 1 : at + 2])))
        return named, filled[at] >= fullest or indexed

    at = max(range(min(len(rows), 50)), key=header_score)
    names, body = rows[at], [row for row in rows[at + 1 :] if any(row)]
    if len(names) == column_count - 1 and any(row[-1] for row in body if len(row) == column_count):
        names = ["", *names]
    names += [""] * (column_count - len(names))
    parsed = [place for place, name in enumerate(names) if fold(name) not in requested]
    decimal = evident_mark(row[place] for row in body for place in parsed if place < len(row))
    # In a comma-separated file, a decimal comma is quoted, and says nothing of other columns.
    decimal = None if decimal == delimiter else decimal
    return Layout(delimiter, names, ends[at], decimal, body, max(map(len, lines)))


def numeric_columns(layout: Layout) -> list[int]:
    """Returns the positions of the columns that hold only numbers in the sample.

    The sample's first and last rows are ignored, since they may be units or a total.
    """
    columns = zip_longest(*layout.sample[1:-1], fillvalue="")
    filled = ([cell for cell in column if cell not in MISSING] for column in columns)
    return [at for at, cells in enumerate(filled) if cells and all(map(is_number, cells[:20]))]


def check_header(layout: Layout, wanted: Sequence[str], source: str) -> None:
    """Refuses a file whose first row is data, or whose header repeats a name.

    A row of data has numbers above the numeric columns, or values that recur in later rows.
    """
    names = layout.names
    # Pandas names an array's columns 0, 1, 2 and so on.
    numbered = names == [str(position) for position in range(len(names))]
    named = not set(map(fold, wanted)).isdisjoint(map(fold, names))
    names_recur = any(
        row != names
        and any(cell != "" and cell == name for cell, name in zip(row, names, strict=False))
        for row in layout.sample
    )
    numbers = [is_number(names[at]) for at in numeric_columns(layout) if at < len(names)]
    looks_like_data = all(map(is_number, names)) or (
        wanted and (names_recur or (numbers and all(numbers)))
    )
    if looks_like_data and not (numbered or named):
        raise InputError(
            f"{source} has no header row: it starts with the values {', '.join(names[:3])}. "
            "Add a first line that names the columns."
        )
    refuse_repeated_names(names, source)
