"""Checks that a delimited file's lines make whole records, which pandas takes on trust.

After a stray quote, pandas reads the next records as a part of one cell. After a line break in an
unquoted text, it reads the rest of that text as a record, whose first cell may be the id.
"""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from infocensor.support.errors import InputError
from infocensor.tables.layout import ONE_COLUMN, Layout

_NUMBER = re.compile(r"-?\d+(\.\d+)?\s*")
# A line of prose may start with a number and a comma too, as in "1,000 fans" or "2019, at last".
_PROSE_COMMA = re.compile(r"\d+,( |\d{3}\b(?!,))")


def _quoted_record(first: str, rest: Iterator[str], delimiter: str) -> tuple[list[str], int]:
    """Returns the lines of the record that starts with this one, and its number of cells."""
    taken = []

    def lines() -> Iterator[str]:
        for line in chain([first], rest):
            taken.append(line)
            yield line

    cells = next(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True))
    return taken, len(cells)


def _swallows_records(lines: list[str], layout: Layout) -> bool:
    """Returns whether the quoted cell that spans these lines seems to start at a stray quote."""
    try:
        next(csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # A second stray quote can close the first, but then each line looks like a record by itself.
    rows = [line.split(layout.delimiter) for line in lines]
    if layout.delimiter == ONE_COLUMN or any(len(row) != len(layout.names) for row in rows):
        return False
    if any(map(_PROSE_COMMA.match, lines[1:])):
        return False
    return layout.delimiter == "\t" or any(
        all(map(_NUMBER.fullmatch, cells)) for cells in zip(*rows, strict=True)
    )


def checked_lines(
    lines: Iterator[str], layout: Layout, source: str, *, refuse_short: bool
) -> Iterator[str]:
    """Yields the text of each record, and refuses a stray quote.

    `lines` starts under the header. With `refuse_short`, a record that lacks cells is refused too.
    """
    delimiter, number = layout.delimiter, layout.header_lines
    named = [at for at, name in enumerate(layout.names, 1) if name]
    min_cells = max(named, default=0) if refuse_short else 0
    for line in lines:
        number += 1
        record, cells, more_lines = line, min_cells, 0
        if '"' in line:
            try:
                taken, cells = _quoted_record(line, lines, delimiter)
                is_stray = len(taken) > 1 and _swallows_records(taken, layout)
            except csv.Error:
                # The cell is over the size limit.
                is_stray = True
            if is_stray:
                raise InputError(
                    f"{source} has a malformed row: a quote in line {number} does not close its "
                    "cell, so the next lines would be lost in it. Save the table with quoting, "
                    "which doubles each quote inside a text, or save it as Parquet."
                )
            record, more_lines = "".join(taken), len(taken) - 1
        elif refuse_short:
            cells = line.count(delimiter) + 1
        if cells < min_cells and line.strip():
            raise InputError(
                f"{source}, line {number} has {cells} of {min_cells} cells, so it is cut off, or "
                "is the rest of a text that holds a line break. Put such a text in quotes, and "
                "write every cell, even an empty one. If the line is not a record, delete it."
            )
        number += more_lines
        yield record
