"""Working out a delimited text file's encoding, delimiter, header row and decimal mark."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from typing import IO, NamedTuple

import charset_normalizer

from infocensor.support.errors import InputError
from infocensor.tables.numbers import DecimalMark, evident_mark, is_number

# In order of preference: a comma is the likeliest of these to stand inside a value.
DELIMITERS = "\t;|,"
# A character that no text holds.
ONE_COLUMN = "\x1f"
BLOCK_BYTES = 1 << 20
SAMPLE_ROWS = 200


class Layout(NamedTuple):
    encoding: str
    delimiter: str
    names: list[str]
    # Lines up to and including the header.
    header_lines: int
    decimal: DecimalMark | None


def detect_encoding(content: bytes, source: str) -> str:
    match = charset_normalizer.from_bytes(
        content, threshold=1.0, cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], steps=1
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{source} is not a text file that can be read. Save it as UTF-8 CSV.")
    return "utf-8-sig" if match.encoding in ("ascii", "utf_8") else match.encoding


def _telling_block(file: IO[bytes]) -> bytes:
    """The first stretch of whole lines with more than ASCII in it, or else the start."""
    first = file.read(BLOCK_BYTES)
    if first.startswith((b"\xff\xfe", b"\xfe\xff")):
        return first[:4096]
    first += file.readline(BLOCK_BYTES)
    later = iter(lambda: file.read(BLOCK_BYTES) + file.readline(BLOCK_BYTES), b"")
    return next((block for block in chain([first], later) if not block.isascii()), first)


def _records(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error:
        return []
    return [(line, cells) for line, cells in rows if any(cells)]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _header(records: list[tuple[int, list[str]]], wanted: Sequence[str]) -> tuple[int, int]:
    """The header's position among the records, and the width of the rows under it."""
    widths = Counter(len(cells) for _, cells in records)
    width = max(widths, key=lambda w: (w > 1 and widths[w] > 1, widths[w], w))
    fullest = max(_filled(cells) for _, cells in records if len(cells) == width)
    names = {name.strip().casefold() for name in wanted}

    def rank(position: int) -> tuple[bool, bool, int]:
        cells = records[position][1]
        below = [cell for _, row in records[position + 1 : position + 2] for cell in row]
        named = _filled(cells) >= min(fullest, 2) and not names.isdisjoint(map(str.casefold, cells))
        # One name short, right above numbers, is a saved row index; otherwise it is a title.
        indexed = _filled(cells) == fullest - 1 and any(map(is_number, below))
        return named, _filled(cells) >= fullest or indexed, -position

    return max(range(min(len(records), 50)), key=rank), width


def _choose_delimiter(lines: list[str], wanted: Sequence[str]) -> str:
    """The one whose header has a wanted name; else the earliest header over even rows."""
    names = {name.strip().casefold() for name in wanted}
    found = {}
    for delimiter in DELIMITERS:
        if records := _records(lines, delimiter):
            position, width = _header(records, wanted)
            line, header = records[position]
            even = [len(cells) for _, cells in records[position:]].count(width) / len(records)
            if width > 1:
                named = not names.isdisjoint(map(str.casefold, header))
                found[delimiter] = named, even, (-line, len(header) == width)
    first = next((line.strip().strip('"').casefold() for line in lines if line.strip()), "")
    if first in names and not any(named for named, _, _ in found.values()):
        return ONE_COLUMN
    # A row or two of slack: a title with a comma in it must not outvote a better delimiter.
    enough = max((even for _, even, _ in found.values()), default=0) - 3 / max(len(lines), 12)
    return max(found, key=lambda d: (found[d][0], found[d][1] > enough, found[d][2]), default=",")


def detect_layout(file: IO[bytes], source: str, wanted: Sequence[str]) -> Layout:
    encoding = detect_encoding(_telling_block(file), source)
    file.seek(0)
    text = io.TextIOWrapper(file, encoding=encoding, newline="")
    lines = list(islice(text, SAMPLE_ROWS))
    text.detach().seek(0)

    delimiter = _choose_delimiter(lines, wanted)
    records = _records(lines, delimiter)
    if not records:
        raise InputError(f"{source} is empty. It needs a header row and data.")
    position, width = _header(records, wanted)
    header_lines, names = records[position]
    body = [cells for _, cells in records[position + 1 :]]
    if len(names) == width - 1 and any(cells[-1] for cells in body if len(cells) == width):
        names = ["", *names]
    names += [""] * (width - len(names))
    decimal = evident_mark(cell for cells in body for cell in cells)
    if (delimiter, decimal) == (",", ","):
        # Such cells are quoted, and say nothing of the file's other columns.
        decimal = None
    return Layout(encoding, delimiter, names, header_lines, decimal)
