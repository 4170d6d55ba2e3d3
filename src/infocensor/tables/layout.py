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

# In the order in which a tie is broken.
DELIMITERS = "\t;|,"
# The layout is told from the file's start.
SAMPLE_BYTES, SAMPLE_ROWS = 8 << 20, 200
# A character that no text holds.
ONE_COLUMN = "\x1f"


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    # Lines up to and including the header.
    header_lines: int
    decimal: DecimalMark | None
    # The first rows under the header, and the longest of their lines.
    sample: Sequence[list[str]] = ()
    line_bytes: int = 1


def _delimiter(lines: list[str], asked: set[str], use: Use) -> str:
    """The one that parts the names that are asked for, and else cuts most rows to one width."""

    def fit(mark: str) -> tuple[bool, int, float]:
        rows = list(csv.reader(lines, delimiter=mark, skipinitialspace=True))
        partitioned = [row for row in rows if len(row) > 1]
        named = not asked.isdisjoint(map(fold, chain(*partitioned[:50])))
        # A `use` that takes any name says nothing.
        used = 0 if use("") else max((sum(map(use, row)) for row in partitioned[:50]), default=0)
        return named, used, max(Counter(map(len, partitioned)).values(), default=0) / len(rows)

    best = max(DELIMITERS, key=fit)
    return best if fit(best)[-1] else ","


def detect_layout(text: IO[str], source: str, wanted: Sequence[str], use: Use) -> Layout:
    lines = text.readlines(SAMPLE_BYTES)[:SAMPLE_ROWS]
    text.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES + SAMPLE_BYTES))
    if not (written := [line for line in lines if line.strip()]):
        raise InputError(f"{source} is empty. It needs a header row and data.")
    check_size(source, max(map(written[0].count, DELIMITERS)), MAX_COLUMNS, "columns")
    asked = set(map(fold, wanted))
    delimiter = (
        ONE_COLUMN
        if len(asked) == 1 and fold(written[0].strip('"\r\n')) in asked and "\t" not in written[0]
        else _delimiter(written, asked, use)
    )
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ends, rows = zip(
        *((reader.line_num, [cell.strip() for cell in row]) for row in reader), strict=True
    )
    filled = [sum(map(bool, row)) for row in rows]
    width = max(multimode([len(row) for row in rows if sum(map(bool, row)) > 1] or [1]))
    fullest = max(count for count, row in zip(filled, rows, strict=True) if len(row) <= width) or 1

    def rank(at: int) -> tuple[bool, bool]:
        named = (filled[at] >= min(fullest, 2) or len(rows[at]) == width) and not asked.isdisjoint(
            map(fold, rows[at])
        )
        # One name short, right above numbers, is a saved row index; otherwise it is a title.
        indexed = filled[at] == fullest - 1 > 0 and any(
            map(is_number, chain(*rows[at + 1 : at + 2]))
        )
        return named, filled[at] >= fullest or indexed

    at = max(range(min(len(rows), 50)), key=rank)
    names, body = rows[at], [row for row in rows[at + 1 :] if any(row)]
    if len(names) == width - 1 and any(row[-1] for row in body if len(row) == width):
        names = ["", *names]
    names += [""] * (width - len(names))
    # Beside commas, a decimal comma is quoted, and says nothing of the file's other columns.
    parsed = [place for place, name in enumerate(names) if fold(name) not in asked]
    decimal = evident_mark(row[place] for row in body for place in parsed if place < len(row))
    decimal = None if decimal == delimiter else decimal
    return Layout(delimiter, names, ends[at], decimal, body, max(map(len, lines)))


def numeric_columns(layout: Layout) -> list[int]:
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
    numbers = [is_number(names[at]) for at in numeric_columns(layout) if at < len(names)]
    looks_like_data = all(map(is_number, names)) or (
        wanted and (again or (numbers and all(numbers)))
    )
    if looks_like_data and not (counted or named):
        raise InputError(
            f"{source} has no header row: it starts with the values {', '.join(names[:3])}. "
            "Add a first line that names the columns."
        )
    refuse_repeated_names(names, source)
