"""Parses cells into numbers and dates, in the forms that people and spreadsheets write."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError

DecimalMark = Literal[".", ","]

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?", "-", "–", "—")

# A number with a decimal point. To parse a decimal comma, points and commas are swapped first.
_NUMBER = re.compile(
    r"[+-]?(((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)(e[+-]?\d+)?%?|inf(inity)?)"
)
_SWAP = str.maketrans(".,", ",.")

DateOrder = Literal["day-first", "month-first"]

_EPOCH = pd.Timestamp(0, unit="s", tz="UTC")
_DAY_SECONDS = 86_400
# A date that ends in its year, so that either the day or the month may come first.
_AMBIGUOUS = r"(\d{1,2})[-/.](\d{1,2})(?:[-/.]\d{4}|[-/]\d\d)"
# A date that spells out its month.
_NAMED = r"(?=.*\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(?=.*\b\d{4}\b)[\w ,.-]{8,30}"
_DATE = re.compile(
    rf"(?:\d{{4}}(?:[-/.]\d\d?){{2}}|\d{{4}}-[01]\d|{_AMBIGUOUS}|{_NAMED})(?:[ T,]+\d\d?:.*)?", re.I
)


def readings(cell: object) -> dict[DecimalMark, float]:
    """Returns the cell's value under each decimal mark with which it parses as a number.

    For example, 1,234 is 1234 with a decimal point and 1.234 with a decimal comma.
    """
    text = unicodedata.normalize("NFKC", str(cell))
    # A space between digits that does not group thousands separates the entries of a vector, and a
    # run of over 20 digits is a packed vector.
    if re.search(r"\d\s+(?!\d{3}(?!\d))\d|(?<![\d.,])\d{21}", text):
        return {}
    text = re.sub(r"[\s'’$€£¥]", "", text).casefold()
    text = {"true": "1", "false": "0"}.get(text, text)
    # Accountants write a negative number in parentheses.
    text = re.sub(r"^\((.*)\)$", r"-\1", text).replace("−", "-")
    forms: dict[DecimalMark, str] = {".": text, ",": text.translate(_SWAP)}
    return {
        mark: float(form.replace(",", "").rstrip("%")) / (100 if "%" in form else 1)
        for mark, form in forms.items()
        if _NUMBER.fullmatch(form)
    }


def is_number(cell: str) -> bool:
    """Returns whether the cell parses as a number with either decimal mark."""
    return bool(readings(cell))


def evident_mark(cells: Iterable[str]) -> DecimalMark | None:
    """Returns the commonest decimal mark among the cells that parse in only one way, or None."""
    votes = Counter(next(iter(parses)) for parses in map(readings, set(cells)) if len(parses) == 1)
    return max(get_args(DecimalMark), key=votes.__getitem__) if votes else None


def _ambiguous_number(column: pd.Series, cell: object, source: str) -> InputError:
    """Returns the error for a cell whose value depends on an unknown decimal mark."""
    low, high = sorted(readings(cell).values(), key=abs)
    return InputError(
        f"{source}, row {column.index[column == cell][0]}, column '{column.name}': "
        f"'{cell}' may mean {low:.12g} or {high:.12g}. "
        "Give the decimal mark, with --decimal ',' or --decimal '.'."
    )


def to_numbers(
    column: pd.Series, mark: DecimalMark | None, source: str, *, ambiguous_points: bool = False
) -> pd.Series | None:
    """Returns a text column as floats, or None if it holds something else.

    `mark` decides cells such as 1,234 when the column's other cells do not. Without a mark, 1,234
    is refused. So is 1.234 with `ambiguous_points`, and otherwise its point is a decimal point.
    """
    if mark == "." and all(is_number(c) or c in MISSING for c in column.dropna().iloc[:20]):
        with suppress(ValueError, TypeError):
            return pd.to_numeric(column.mask(column.isin(MISSING))).astype("float64")
    cells = [cell for cell in column.dropna().unique() if str(cell).strip() not in MISSING]
    if not all(map(is_number, cells)):
        return None
    mark, values = evident_mark(cells) or mark, {}
    for cell, parses in zip(cells, map(readings, cells), strict=True):
        if mark is None and len(set(parses.values())) > 1 and (ambiguous_points or "," in cell):
            raise _ambiguous_number(column, cell, source)
        values[cell] = parses.get(mark or ".", next(iter(parses.values())))
    return column.map(values).astype("float64")


def column_mark(column: pd.Series) -> DecimalMark | None:
    """Returns the decimal mark that a text column's own cells show, if they show one."""
    return evident_mark(map(str, column.dropna().unique()))


def to_numbers_as_trained(
    column: pd.Series,
    mark: DecimalMark | None,
    source: str,
    *,
    file_mark: DecimalMark | None = None,
    ambiguous_points: bool = False,
) -> pd.Series | None:
    """Parses a column like `to_numbers`, but a cell's value never depends on the other cells.

    A cell such as 1,234 is read by the `mark` that a model stores. It is refused if the other
    cells, or the `file_mark` of the file's other columns, indicate the other mark.
    """
    used = mark or "."
    if (numbers := to_numbers(column, used, source)) is None:
        return None
    cells = list(map(str, column.dropna().unique()))
    points_only = used == "." and file_mark != "," and not any("," in cell for cell in cells)
    if points_only and not ambiguous_points:
        return numbers
    evident = evident_mark(cells) or file_mark
    for cell in cells:
        unknown = (mark is None and "," in cell) or (ambiguous_points and used == ".")
        if evident != used and (evident or unknown) and len(set(readings(cell).values())) > 1:
            raise _ambiguous_number(column.astype(str), cell, source)
    return numbers


def may_be_codes(cells: Sequence[str]) -> bool:
    """Returns whether a sample of a column's cells suggests codes, which must stay text.

    The signs are a leading zero, over 20 digits, or a fixed number of digits. In the last case, a
    later row may still have a leading zero.
    """
    digits = [cell for cell in cells if cell.isdecimal()]
    widths = set(map(len, digits))
    return any(len(cell) > 1 and cell[0] == "0" for cell in digits) or (
        bool(widths) and (max(widths) > 20 or (len(widths) == 1 and min(widths) > 2))
    )


def holds_codes(column: pd.Series) -> bool:
    """Returns whether any cell has a leading zero, as in 03736, which marks it as a code."""
    return any(re.fullmatch(r"0\d+", str(cell).strip()) for cell in column.dropna().unique())


def _texts(column: pd.Series) -> pd.Series:
    """Returns the distinct non-missing cells as normalised text, indexed by the original cell."""
    cells = column.dropna().drop_duplicates().astype(object)
    texts = pd.Series(
        [unicodedata.normalize("NFKC", str(c)).strip() for c in cells],
        pd.Index(cells, dtype="object"),
        object,
    )
    return texts[~texts.isin(MISSING)]


def _parse_dates(texts: pd.Series, order: DateOrder | None) -> pd.Series:
    """Returns each text as seconds since 1970, or NaN if it is not a date."""
    # `dayfirst` is set only where the year comes last, since pandas would also apply it to
    # 2024/01/02.
    swapped = texts.str.match(_AMBIGUOUS) & (order == "day-first")
    shaped = texts.where(texts.map(_DATE.fullmatch).notna())
    as_written, day_first = (
        pd.to_datetime(
            shaped.where(swapped == flag), format="mixed", dayfirst=flag, utc=True, errors="coerce"
        )
        for flag in (False, True)
    )
    return (as_written - _EPOCH).dt.total_seconds().fillna((day_first - _EPOCH).dt.total_seconds())


def holds_dates(column: pd.Series) -> bool:
    """Returns whether a column holds dates.

    A few typing errors are allowed here, so that `date_values` reports them.
    """
    if pd.api.types.is_numeric_dtype(column) or column.isna().all():
        return False
    texts = _texts(column.dropna().iloc[:1000])
    return isinstance(column.dropna().iloc[0], date) or bool(
        len(texts) and _parse_dates(texts, None).notna().mean() >= 0.95
    )


def _day_month_pairs(column: pd.Series) -> pd.DataFrame:
    """Returns the first two numbers of each distinct date that ends in its year."""
    return _texts(column).str.extract(f"^{_AMBIGUOUS}").dropna().astype(int)


def date_order(column: pd.Series, default: DateOrder | None, source: str) -> DateOrder | None:
    """Returns the order of day and month that the column's own cells show, or else `default`."""
    day_first, month_first = (_day_month_pairs(column) > 12).any()
    if day_first and month_first:
        raise InputError(
            f"{source}: '{column.name}' mixes dates with the day first and the month first. Write "
            "them as 2024-01-31."
        )
    if day_first or month_first:
        return "day-first" if day_first else "month-first"
    return default


def _checked_order(column: pd.Series, order: DateOrder | None, source: str) -> DateOrder | None:
    """Returns the order of day and month in which to parse a column.

    An ambiguous date such as 01/02/2024 is refused, unless `order` is known and no other cell
    contradicts it.
    """
    evident, pairs = date_order(column, order, source), _day_month_pairs(column)
    unclear = pairs.index[(pairs[0] != pairs[1]) & (pairs <= 12).all(axis=1)]
    if len(unclear) and (order is None or evident != order):
        problem = f"'{unclear[0]}' has two readings. Pass --dates day-first or --dates month-first"
        if order:
            problem = (
                f"'{unclear[0]}' has two readings. It was to be read as {order}, but "
                f"'{pairs.index[(pairs > 12).any(axis=1)][0]}' is {evident}. Pass --dates {evident}"
            )
        raise InputError(
            f"{source}, column '{column.name}': {problem}, or write dates as 2024-01-31."
        )
    return evident


def date_values(column: pd.Series, order: DateOrder | None, source: str) -> NDArray[np.float64]:
    """Returns dates as seconds since 1970, or raises an error that names the first bad cell."""
    if column.dtype.kind == "M":
        return np.asarray((pd.to_datetime(column, utc=True) - _EPOCH).dt.total_seconds(), float)
    texts = _texts(column)
    if texts.empty:
        return np.full(len(column), np.nan)
    seconds = _parse_dates(texts, _checked_order(column, order, source))
    bad = seconds.index[seconds.isna()]
    if bad.size:
        raise InputError(
            f"{source}, row {column.index[column == bad[0]][0]}, column '{column.name}': "
            f"'{str(bad[0])[:40]}' is not a date. "
            "Write it as 2024-01-31, or fit with that column as --categorical."
        )
    return column.astype(object).map(seconds).to_numpy(np.float64)


def refuse_encoded_vectors(column: pd.Series, source: str, longer_than: int) -> None:
    """Refuses a column whose first cell seems to be an encoded vector of over this length.

    Bytes, hex and base64 cannot be decoded, since they do not say whether they hold bits, bytes or
    floats.
    """
    cell = next(iter(column.dropna()), "")
    text = cell.hex() if isinstance(cell, bytes) else str(cell).strip()
    forms = (
        r"[\w+/=\\-]+|(\w+[(<])?[-+\d\s.,:;|eE{}()\[\]/\"'>]+|b['\"].*|\{.*(indices|binary|int8).*"
    )
    if len(text) > longer_than and re.fullmatch(forms, text, re.ASCII | re.DOTALL):
        raise InputError(
            f"{source}: '{column.name}' seems to hold encoded vectors, such as '{text[:24]}…'. "
            "Save each as a full list of numbers in brackets, with its zeros, such as [0.1, 0, 2]. "
            "np.frombuffer decodes bytes, and np.unpackbits their bits. Leave the column out only "
            "if it is not a vector."
        )


def _is_vector_entry(column: pd.Series) -> bool:
    """Returns whether the column is named like an entry of a vector, such as z_7.

    Messages must not suggest dropping such a column, which would hide a part of the embedding.
    """
    return bool(re.search(r"(^|_)\d+$", str(column.name)))


def numeric_values(column: pd.Series, source: str, *, missing: bool) -> NDArray[np.float64]:
    """Returns the column as floats, or raises an error that names its first bad cell.

    Missing values are allowed, as NaN, only if `missing` is set.
    """
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    numbers: pd.Series | None = column
    if not pd.api.types.is_numeric_dtype(column):
        # Trying the first rows alone rejects a column of long texts quickly.
        starts_with_numbers = to_numbers(column.iloc[:20], ".", source) is not None
        numbers = to_numbers(column, ".", source) if starts_with_numbers else None
    if numbers is None:
        if not holds_dates(column):
            refuse_encoded_vectors(column, source, 15)
        cells = ((row, str(cell)) for row, cell in column.dropna().items())
        row, cell = next((r, c) for r, c in cells if not (is_number(c) or c.strip() in MISSING))
        fix = (
            "Correct it. If the column holds categories, `fit` can read it as --categorical, and "
            "`audit` needs a column of 0 and 1 for each category. Leave it out with --drop only if "
            "the server does not get it."
        )
        raise InputError(
            f"{source}, row {row}, column '{column.name}': '{cell[:40]}' is not a number. "
            + ("Correct it." if _is_vector_entry(column) else fix)
        )
    values = numbers.to_numpy(np.float64, na_value=np.nan)
    wrong = np.isinf(values) if missing else ~np.isfinite(values)
    if wrong.any():
        problem = "infinite" if np.isinf(values[wrong][0]) else "missing or NaN"
        fix = "Embed those rows again, or remove them."
        if not _is_vector_entry(column):
            fix = (
                "Write the number that the server gets there, since a missing value can leak too. "
                "If the server does not get this column, `audit` and `fit` can leave it out with "
                "--drop."
            )
        raise InputError(
            f"{source}, row {column.index[wrong][0]}, column '{column.name}': the value is "
            f"{problem} ({wrong.sum():,} such rows). {fix}"
        )
    return values


def dates_as_numbers(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Returns the table with each column of dates as seconds since 1970, and as calendar fields.

    From the seconds alone, an attacker would not learn that one group writes at night.
    """
    numbers: dict[str, np.ndarray] = {}
    for name, kind in frame.dtypes.items():
        if kind.kind not in "biufm" and holds_dates(column := frame[name]):
            seconds = date_values(column, date_order(column, None, source), source)
            moments = pd.to_datetime(seconds, unit="s")
            numbers |= {
                str(name): seconds,
                f"{name} (time of day)": seconds % _DAY_SECONDS,
                f"{name} (weekday)": moments.day_of_week.to_numpy(),
                f"{name} (day of month)": moments.day.to_numpy(),
                f"{name} (month)": moments.month.to_numpy(),
            }
    return frame.assign(**numbers) if numbers else frame


def numeric_matrix(frame: pd.DataFrame, source: str, *, missing: bool) -> NDArray[np.float64]:
    """Returns the table as a matrix of floats, with the checks of `numeric_values`."""
    if all(kind.kind in "biuf" for kind in set(frame.dtypes)):
        matrix = frame.to_numpy(np.float64, na_value=np.nan, copy=True)
        if not (np.isinf(matrix) if missing else ~np.isfinite(matrix)).any():
            return matrix
    return np.stack([numeric_values(c, source, missing=missing) for _, c in frame.items()], 1)
