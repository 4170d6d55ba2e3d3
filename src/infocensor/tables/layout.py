"""A delimited file's encoding, delimiter and header row, from a look at its two ends."""

import csv
import io
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from statistics import multimode
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

import charset_normalizer

from infocensor.support.errors import InputError
from infocensor.tables.frames import check_size, fold
from infocensor.tables.numbers import DecimalMark, evident_mark, is_number

DELIMITERS = "\t;|,"
BLOCK_BYTES = 1 << 20
SAMPLE_ROWS = 200
MAX_COLUMNS = 20_000
# A character that no text holds.
ONE_COLUMN = "\x1f"
_SNIFF = """SELECT Delimiter FROM sniff_csv(?, all_varchar = true, quote = '"', escape = '"',
    comment = '', null_padding = true, parallel = false)"""


class Layout(NamedTuple):
    encoding: str
    delimiter: str
    names: list[str]
    # Lines up to and including the header.
    header_lines: int
    decimal: DecimalMark | None
    # The first rows under the header, the longest of their lines, and the file's last line.
    sample: Sequence[list[str]] = ()
    line_bytes: int = 1
    last_line: str = ""


def detect_encoding(content: bytes, source: str) -> str:
    match = charset_normalizer.from_bytes(
        content, threshold=1.0, cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], steps=1
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{source} is not a text file that can be read. Save it as UTF-8 CSV.")
    return "utf-8-sig" if match.encoding in ("ascii", "utf_8") else match.encoding


def _scan(file: IO[bytes], source: str, limit: float) -> tuple[str, str]:
    """The encoding, which shows in the first block with more than ASCII, and the last block."""
    telling = block = file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES)
    while later := file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES):
        check_size(source, file.tell(), limit, "bytes or more")
        telling, block = later if telling.isascii() else telling, block[-BLOCK_BYTES:] + later
    encoding = detect_encoding(telling[: 4096 if telling[:1] in b"\xff\xfe" else None], source)
    file.seek(0)
    return encoding, block.decode(encoding, "replace")


def _delimiter(lines: list[str], asked: set[str]) -> str:
    import duckdb  # Only text files need it.

    sniffed = ONE_COLUMN
    with TemporaryDirectory() as folder, suppress(duckdb.Error):
        Path(folder, "sample.csv").write_text("".join(lines), encoding="utf-8")
        offline = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
        sniffed = offline.execute(_SNIFF, [f"{folder}/sample.csv"]).fetchall()[0][0][0]
    # DuckDB gives up on stray quotes, and on a sample that ends inside a quoted text.
    headers = [line for line in lines[:50] if asked & set(map(fold, re.split('[,;|\t"]', line)))]
    present = [mark for mark in DELIMITERS if mark in "".join(headers or lines[:10])]
    return sniffed if sniffed in present else max(present or ",", key=(headers or lines)[0].count)


def detect_layout(
    file: IO[bytes], source: str, wanted: Sequence[str], limit: float = math.inf
) -> Layout:
    encoding, end = _scan(file, source, limit)
    text = io.TextIOWrapper(file, encoding=encoding)
    lines = text.readlines(8 * BLOCK_BYTES)[:SAMPLE_ROWS]
    text.detach().seek(0)
    if not (written := [line for line in lines if line.strip()]):
        raise InputError(f"{source} is empty. It needs a header row and data.")
    check_size(source, max(map(written[0].count, DELIMITERS)), MAX_COLUMNS, "columns")
    asked = set(map(fold, wanted))
    delimiter = (
        ONE_COLUMN
        if len(asked) == 1 and fold(written[0].strip('"\n')) in asked
        else _delimiter(written, asked)
    )
    csv.field_size_limit(max(csv.field_size_limit(), 8 * BLOCK_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ends, rows = zip(
        *((reader.line_num, [cell.strip() for cell in row]) for row in reader), strict=True
    )
    filled = [sum(map(bool, row)) for row in rows]
    width = max(multimode([len(row) for row in rows if sum(map(bool, row)) > 1] or [1]))
    fullest = max(count for count, row in zip(filled, rows, strict=True) if len(row) <= width) or 1

    def rank(at: int) -> tuple[bool, bool]:
        named = filled[at] >= min(fullest, 2) and not asked.isdisjoint(map(fold, rows[at]))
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
    decimal = evident_mark(chain(*body))
    decimal = None if decimal == delimiter else decimal
    last = end.rstrip().splitlines()[-1:] or [""]
    return Layout(
        encoding, delimiter, names, ends[at], decimal, body, max(map(len, lines)), last[0]
    )
