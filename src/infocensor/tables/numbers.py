"""Numbers as people and spreadsheets type them."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import pandas as pd

from infocensor.support.errors import InputError

DecimalMark = Literal[".", ","]

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?", "-", "–", "—")

_DECORATION = re.compile(r"[\s'’$€£¥]")
_WORDS = {"true": "1", "false": "0"}


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}(\{thousands}\d{{3}})+)"
    return re.compile(rf"[+-]?(({whole}(\{decimal}\d*)?|\{decimal}\d+)(e[+-]?\d+)?%?|inf(inity)?)")


_NUMBER: dict[DecimalMark, re.Pattern[str]] = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _bare(cell: str) -> str:
    text = _DECORATION.sub("", unicodedata.normalize("NFKC", cell)).replace("−", "-").casefold()
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    return _WORDS.get(text, text)


def _readings(text: str) -> list[DecimalMark]:
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]


def _value(text: str, mark: DecimalMark) -> float:
    plain = text.replace("," if mark == "." else ".", "").replace(",", ".")
    return float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)


def evident_mark(cells: Iterable[str]) -> DecimalMark | None:
    """The decimal mark of most of the cells that can be read in one way only."""
    votes = [marks[0] for cell in set(cells) if len(marks := _readings(_bare(cell))) == 1]
    return max(_NUMBER, key=votes.count) if votes else None


def is_number(cell: str) -> bool:
    return bool(_readings(_bare(cell)))


def to_numbers(
    column: pd.Series, mark: DecimalMark | None, source: str, *, doubt_points: bool = False
) -> pd.Series | None:
    """A text column as floats, or None if it holds something else.

    `mark` settles cells such as 1,234 when the column's other cells do not. Without one, 1.234 is
    taken at face value, unless `doubt_points`.
    """
    if mark == ".":
        with suppress(ValueError, TypeError):
            return pd.to_numeric(column.mask(column.isin(MISSING))).astype("float64")
    texts = {}
    for cell in column.dropna().unique():
        if str(cell).strip() not in MISSING:
            texts[cell] = _bare(str(cell))
            if not _readings(texts[cell]):
                return None
    mark = evident_mark(texts.values()) or mark
    values = {}
    for cell, text in texts.items():
        readings = _readings(text)
        if mark is None and ("," in text or (doubt_points and "." in text)):
            low, high = sorted((_value(text, reading) for reading in readings), key=abs)
            raise InputError(
                f"{source}, row {column.index[column == cell][0]}, column '{column.name}': "
                f"'{cell}' may mean {low:.12g} or {high:.12g}. "
                "Give the decimal mark, with --decimal ',' or --decimal '.'."
            )
        values[cell] = _value(text, mark if mark in readings else readings[0])
    return column.map(values).astype("float64")
