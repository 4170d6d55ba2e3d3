"""Numbers as people and spreadsheets type them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, get_args

import pandas as pd

from infocensor.support.errors import InputError

DecimalMark = Literal[".", ","]

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?", "-", "–", "—")

# With a decimal point. The other reading swaps the two marks first.
_NUMBER = re.compile(
    r"[+-]?(((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)(e[+-]?\d+)?%?|inf(inity)?)"
)
_SWAP = str.maketrans(".,", ",.")


def readings(cell: object) -> dict[DecimalMark, float]:
    """The cell's value under each decimal mark that it can have."""
    text = re.sub(r"[\s'’$€£¥]", "", unicodedata.normalize("NFKC", str(cell))).casefold()
    text = re.sub(r"^\((.*)\)$", r"-\1", {"true": "1", "false": "0"}.get(text, text)).replace(
        "−", "-"
    )
    forms: dict[DecimalMark, str] = {".": text, ",": text.translate(_SWAP)}
    return {
        mark: float(form.replace(",", "").rstrip("%")) / (100 if "%" in form else 1)
        for mark, form in forms.items()
        if _NUMBER.fullmatch(form)
    }


def is_number(cell: str) -> bool:
    return bool(readings(cell))


def evident_mark(cells: Iterable[str]) -> DecimalMark | None:
    """The decimal mark of most of the cells that can be read in one way only."""
    votes = Counter(next(iter(found)) for found in map(readings, set(cells)) if len(found) == 1)
    return max(get_args(DecimalMark), key=votes.__getitem__) if votes else None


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
    cells = [cell for cell in column.dropna().unique() if str(cell).strip() not in MISSING]
    if not all(map(is_number, cells)):
        return None
    mark, values = evident_mark(cells) or mark, {}
    for cell, found in zip(cells, map(readings, cells), strict=True):
        if mark is None and len(set(found.values())) > 1 and (doubt_points or "," in cell):
            low, high = sorted(found.values(), key=abs)
            raise InputError(
                f"{source}, row {column.index[column == cell][0]}, column '{column.name}': "
                f"'{cell}' may mean {low:.12g} or {high:.12g}. "
                "Give the decimal mark, with --decimal ',' or --decimal '.'."
            )
        values[cell] = found.get(mark or ".", next(iter(found.values())))
    return column.map(values).astype("float64")


def may_be_codes(cells: Sequence[str]) -> bool:
    """Whether a sample has a leading zero, or only digits of one width, where one may yet come."""
    digits = [cell for cell in cells if cell.isdecimal()]
    widths = set(map(len, digits))
    return any(len(cell) > 1 and cell[0] == "0" for cell in digits) or (
        len(widths) == 1 and min(widths) > 2
    )


def holds_codes(column: pd.Series) -> bool:
    """Nobody writes an amount as 03736."""
    return any(re.fullmatch(r"0\d+", str(cell).strip()) for cell in column.dropna().unique())
