"""Reads a delimited file, such as CSV, in chunks."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from itertools import chain, pairwise, zip_longest
from typing import IO, Any

import charset_normalizer
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.column_types import flatten, holds_printed_vectors
from infocensor.tables.frames import (
    DECIMAL_MARKS,
    NAMELESS,
    UNTYPED,
    fold,
)
from infocensor.tables.layout import Layout, check_header, detect_layout
from infocensor.tables.limits import BoundedLines
from infocensor.tables.lines import checked_lines
from infocensor.tables.records import records_only
from infocensor.tables.request import Request
from infocensor.tables.values import (
    DecimalMark,
    column_mark,
    holds_codes,
    may_be_codes,
    to_numbers,
    to_numbers_as_trained,
)

# The encoding is detected from this many bytes at the start of the file.
ENCODING_BYTES = 64 << 20
CHUNK_CELLS, CHUNK_BYTES = 4_000_000, 64 << 20


def detect_encoding(content: bytes, source: str) -> str:
    """Returns the encoding of a text file: UTF-8, UTF-16 or Windows-1252."""
    match = charset_normalizer.from_bytes(
        content, threshold=1.0, cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], steps=1
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(
            f"{source} is not a text file, nor any other table that can be read. Save it as UTF-8 "
            "CSV, .xlsx or Parquet."
        )
    return "utf-8-sig" if match.encoding in ("ascii", "utf_8") else match.encoding


class _Text(io.TextIOWrapper):
    """A file's text for pandas to read. It enforces the size limits, and keeps the text's end."""

    def __init__(self, file: IO[bytes], source: str, limit: float) -> None:
        start = file.read(ENCODING_BYTES)
        # Only whole lines are used, since half a character is invalid in every encoding.
        whole = start.rpartition(b"\n")[0] if len(start) == ENCODING_BYTES else None
        file.seek(0)
        encoding = detect_encoding(whole or start, source)
        # Line breaks are not translated, since one may be a part of a quoted id.
        super().__init__(BoundedLines.around(file, source, limit), encoding=encoding, newline="")
        self.source, self.end = source, ""
        self.records: Iterator[str] = iter(self.readline, "")

    def read(self, size: int | None = -1, /) -> str:
        """Returns whole records, until they have at least `size` characters."""
        parts = []
        remaining = math.inf if size is None or size < 0 else size
        for record in self.records:
            parts.append(record)
            remaining -= len(record)
            if remaining <= 0:
                break
        block = "".join(parts)
        self.end = self.end[-(1 << 20) :] + block
        return block


def _rows(lines: _Text, layout: Layout, every_row: bool, **options: Any) -> Iterator[pd.DataFrame]:
    """Yields the rows under the header in chunks, with numbered columns, and closes the file.

    Rows with no values are dropped, unless `every_row` is set or there is only one column. The
    options go to `pandas.read_csv`.
    """
    source, column_count = lines.source, len(layout.names)
    for _ in range(layout.header_lines):
        lines.readline()
    lines.records = checked_lines(lines.records, layout, source, refuse_short=every_row)
    # Only empty cells count as missing here: a row of NAs is a record, not a blank line.
    options |= {"na_values": [""], "keep_default_na": False}
    # Skipping blank lines distinguishes them from records whose cells are all empty.
    options["skip_blank_lines"] = every_row and column_count > 1
    options |= {
        "names": range(column_count),
        "index_col": False,
        "skipinitialspace": True,
        "low_memory": False,
    }
    size = max(1, min(CHUNK_CELLS // column_count, CHUNK_BYTES // layout.line_bytes))
    try:
        chunks = pd.read_csv(lines, sep=layout.delimiter, chunksize=size, **options)
        while True:
            # Pandas only warns when it would cut a long first row short.
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                if (chunk := next(chunks, None)) is None:
                    return
            named = [at for at, name in enumerate(layout.names) if not NAMELESS.fullmatch(name)]
            chunk = chunk.set_axis(chunk.index + 1)
            if not every_row and column_count != 1:
                chunk = chunk.dropna(how="all", subset=named if len(named) > 1 else None)
            yield chunk
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        if "out of memory" in str(error):
            raise MemoryError from None
        detail = re.sub(
            r"(?<=line )\d+", lambda n: str(int(n[0]) + layout.header_lines), str(error)
        )
        raise InputError(
            f"{source} has a malformed row ({detail.split('error: ')[-1].strip()}). "
            "Quote values that hold the delimiter, and close every quote."
        ) from None
    finally:
        lines.close()


def _may_spell_numbers(column: pd.Series) -> bool:
    """Returns whether a column that pandas left as text may hold numbers, such as 1.234,5."""
    parsed = pd.api.types.is_numeric_dtype(column)
    return not (parsed or holds_printed_vectors(column) or holds_codes(column))


def _text_columns(layout: Layout, request: Request, mark: DecimalMark | None) -> set[int]:
    """Returns the positions of the columns that pandas must not parse as numbers."""
    verbatim = set(map(fold, request.text))
    names = dict(enumerate(map(fold, layout.names)))
    columns = enumerate(zip_longest(*layout.sample, fillvalue=""))
    return {
        *(at for at, name in names.items() if name in verbatim),
        *(at for at, cells in columns if may_be_codes(cells)),
        *(
            at
            for at, name in names.items()
            if name in request.marks and (request.marks[name] or ".") != (mark or ".")
        ),
    }


def text_chunks(file: IO[bytes], source: str, request: Request) -> Iterator[pd.DataFrame]:
    """Yields a delimited file in chunks. Codes such as 03736 stay as they were typed."""
    lines = _Text(file, source, request.limit)
    layout = detect_layout(lines, source, request.text, request.use)
    check_header(layout, request.text, source)
    mark, verbatim = request.decimal or layout.decimal, set(map(fold, request.text))
    # In a file with semicolons, the point in 1.234 is as likely to separate thousands.
    ambiguous = mark is None and layout.delimiter == ";"
    dtypes = "str" if ambiguous else dict.fromkeys(_text_columns(layout, request, mark), "str")

    def as_numbers(column: pd.Series) -> pd.Series | None:
        name = fold(column.name)
        if name in verbatim or request.optional(name) or not _may_spell_numbers(column):
            return None
        if name in request.marks:
            trained = request.marks[name]
            return to_numbers_as_trained(
                column, trained, source, file_mark=mark, ambiguous_points=ambiguous
            )
        return to_numbers(column, mark, source, ambiguous_points=ambiguous)

    chunks = filter(len, _rows(lines, layout, request.every_row, decimal=mark or ".", dtype=dtypes))
    for number, (chunk, next_chunk) in enumerate(pairwise(chain(chunks, [None]))):
        assert chunk is not None
        first, last = number == 0, next_chunk is None
        chunk = records_only(
            chunk, layout, source, request, first=first, ending=lines.end if last else None
        )
        typed: dict[str, Any] = {}
        marks = {"": mark}
        for at, header_name in enumerate(layout.names):
            name = header_name or f"Unnamed: {at}"
            typed[name] = column = chunk[at].rename(name)
            if not request.use(name):
                typed[name] = False
            elif (numbers := as_numbers(column)) is not None:
                typed[name], marks[name] = numbers, column_mark(column.iloc[:1000])
        frame = flatten(pd.DataFrame(typed, chunk.index), source, request.text, request.needed)
        frame.attrs |= {UNTYPED: True, DECIMAL_MARKS: marks}
        yield frame
