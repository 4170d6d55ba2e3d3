"""Turns a column into labels: normalised classes, or continuous values and their bins."""

from __future__ import annotations

import re
import shlex
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from decimal import ROUND_FLOOR, Context
from itertools import pairwise

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.support.text import natural_order
from infocensor.tables.values import (
    MISSING,
    DecimalMark,
    evident_mark,
    holds_codes,
    is_number,
    numeric_values,
    to_numbers,
)

MAX_CLASSES = 1000
# A label with more distinct numbers than this may be continuous.
MANY_CLASSES = 20

# The words and numbers that mean "no value", beside an empty cell. None stands for the usual ones.
Missing = str | float | Sequence[str | float] | None

# Surveys and instruments write these for a missing value: -1 to -9, 99, 998, -9999, 999.9, ….
_NINES = [10**digits - less for digits in range(2, 11) for less in (0.1, 1, 2, 3)]
_CODES = np.array([*range(-9, 0), *_NINES, *np.negative(_NINES)])
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}")

# An attribute's bins: how many of equal size, or their inner edges.
Bins = Mapping[str, int | Sequence[float]]
# This share of a continuous label may be words that the user has not declared as missing.
FEW_WORDS = 0.01


def _clean(value: object) -> str:
    """Returns a value as text with normalised Unicode and spaces, and 1.0 written as 1."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def missing_words(missing: Missing) -> tuple[str, ...]:
    """Returns the words and numbers that the user has declared as missing, as normalised text."""
    return () if missing is None else tuple(map(_clean, np.array(missing, object).ravel()))


def likely_codes(values: pd.Series) -> list[float]:
    """Returns the numbers that are probably codes for a missing value.

    They are conventional codes, such as -1, -9 and 99999, that lie apart from the other values.
    """
    distinct = np.unique(values.dropna().to_numpy(float))
    coded = np.isin(distinct, _CODES)
    ordinary = distinct[~coded]
    if ordinary.size < 2:
        return []
    # On a rating scale such as -2 to 2, the negative numbers are real values.
    is_symmetric = distinct[0] == -distinct[-1] and distinct[0] < -1
    is_scale = is_symmetric or {-4, -3, -2, -1} <= set(distinct[:9])
    negative = (distinct < 0) & (ordinary.min() >= 0) & (not is_scale)
    far_apart = negative | (np.abs(distinct) > max(1.5 * np.abs(ordinary).max(), 10))
    return list(distinct[coded & far_apart].tolist())


def label_keys(column: pd.Series, missing: Missing = None) -> pd.Series:
    """Returns the key by which each label is compared, or None where it is missing.

    'Male ', 'male' and 'MALE' have the same key, as do 1 and 1.0.
    """
    words = missing_words(missing)
    # Declaring only numeric codes leaves the default words, such as NA, in force.
    if missing is None or (words and all(map(is_number, words))):
        words += MISSING
    absent = {_clean(word).casefold() for word in ("", *words)}
    codes, values = pd.factorize(column.to_numpy(object))
    folded = (_clean(value).casefold() for value in values)
    keys = [None if key in absent else key for key in folded]
    # An object array holds a long, repeated text only once. A missing value has the code -1, and so
    # selects the final None.
    return pd.Series(np.array([*keys, None], object)[codes], column.index, object, column.name)


def clean_labels(column: pd.Series, missing: Missing = None) -> pd.Series:
    """Returns each label in its commonest spelling, or NaN where it is missing.

    A label that differs from another only by a final full stop is merged with it, with a warning.
    """
    spellings: dict[str, str] = {}
    for text in map(_clean, column.astype(object).value_counts().index):
        spellings.setdefault(text.casefold(), text)
    for dotted in [key for key in spellings if key.endswith(".") and key[:-1] in spellings]:
        warnings.warn(
            f"In '{column.name}', '{spellings[dotted]}' is read as '{spellings[dotted[:-1]]}'.",
            stacklevel=2,
        )
        spellings[dotted] = spellings[dotted[:-1]]
    return label_keys(column, missing).map(spellings)


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct class names in natural order, so that 2 comes before 10."""
    return tuple(sorted(set(names), key=natural_order))


def too_many_classes(classes: int, rows: int) -> bool:
    """Returns whether there are more classes than the limit, or than half of the rows."""
    return classes > MAX_CLASSES or classes > rows / 2


def check_classes(column: pd.Series, source: str) -> None:
    """Refuses a label column that cannot be learned, since it has one class or too many."""
    count, name = column.nunique(), column.name
    if count < 2:
        raise InputError(
            f"{source}: '{name}' has {count} class, and at least two are needed. If a word such "
            "as NA is a class, pass --missing ''."
        )
    if too_many_classes(count, len(column)):
        raise InputError(
            f"{source}: '{name}' has {count:,} different values in {len(column):,} rows, so it is "
            f"an id or a measurement, not a class (the limit is {MAX_CLASSES:,} classes). "
            "Pass an id as --group, and bin a measurement with --bins."
        )


def is_continuous(column: pd.Series) -> bool:
    """Returns whether a column holds a continuous value, and not classes.

    It has many distinct numbers, and they have fractions or are too many to be classes.
    """
    cells = label_keys(column).dropna()
    distinct = cells.drop_duplicates()
    if (
        len(distinct) <= MANY_CLASSES
        or distinct.iloc[:1000].map(is_number).mean() <= 0.8
        or holds_codes(column)
    ):
        return False
    return too_many_classes(len(distinct), len(cells)) or bool(
        distinct.str.contains(r"\d[.,]\d").any()
    )


def read_continuous(
    column: pd.Series, source: str, decimal: DecimalMark | None = None
) -> np.ndarray:
    """Returns a continuous label as floats, with NaN where it is missing.

    People type words among the numbers. A few such rows count as unlabelled, with a warning, and
    more are an error. Outliers are kept, with a warning.
    """
    if not pd.api.types.is_numeric_dtype(column):
        cells = column.dropna().astype(str).str.strip()
        # Among numbers with decimal points, ',30' is more likely a typing error than 0.3.
        has_decimal_commas = evident_mark(cells) == "," and cells.str.match(r"\d+,").any()
        bad_starts = () if has_decimal_commas else (",",)
        counts = cells[~cells.isin(MISSING)].value_counts()
        words = counts[
            [not is_number(cell) or cell.startswith(bad_starts) for cell in counts.index]
        ]
        flags = " ".join(f"--missing {shlex.quote(word)}" for word in words.index[:10])
        if words.sum() > FEW_WORDS * len(column):
            raise InputError(
                f"{source}: {words.sum():,} values of '{column.name}' are not numbers, so it "
                f"cannot be read as continuous. To leave their rows out, pass {flags}."
            )
        if len(words):
            listed = ", ".join(f"'{word}' ({count})" for word, count in words[:10].items())
            warnings.warn(
                f"{words.sum():,} rows count as unlabelled, since '{column.name}' is not a number "
                f"there: {listed}.",
                stacklevel=2,
            )
        numbers = to_numbers(cells[~cells.isin(words.index)], decimal, source)
        column = column if numbers is None else numbers.reindex(column.index)
    values = pd.Series(numeric_values(column, source, missing=True))
    low, high = values.quantile([0.01, 0.99])
    outliers = values[(values - values.clip(low, high)).abs() > high - low]
    if high > low and outliers.size:
        listed = ", ".join(f"{value:g}" for value in sorted(set(outliers), key=abs)[-10:])
        warnings.warn(
            f"{len(outliers):,} values of '{column.name}' lie far from the rest, and are kept: "
            f"{listed}. If they are errors, name each with --missing.",
            stacklevel=2,
        )
    return values.to_numpy()


def _roundest(below: float, value: float) -> float:
    """Returns the number with the fewest digits that is over `below` and at most `value`.

    As a bin's edge it splits the rows as `value` does, which is one person's exact value and should
    not be stored.
    """
    for digits in range(1, 17):
        edge = float(Context(digits, ROUND_FLOOR).create_decimal(repr(float(value))))
        if edge > below:
            return edge
    return value


def bin_values(
    column: pd.Series, values: np.ndarray, bins: int | Sequence[float], source: str
) -> tuple[pd.Series, tuple[float, ...]]:
    """Returns the name of each value's bin, and the inner edges of the bins.

    `bins` is a number of quantile bins, or the inner edges. `column` supplies the index and name.
    """
    known = values[~np.isnan(values)]
    if isinstance(bins, int | np.integer):
        if bins < 2 or not len(known):
            raise InputError(
                f"{source}: binning '{column.name}' needs numbers and two bins or more."
            )
        quantiles = np.quantile(known, np.arange(1, bins) / bins, method="higher")
        inner = quantiles[quantiles > known.min()].tolist() or [known.max()]
        bins = [_roundest(known[known < edge].max(initial=-np.inf), edge) for edge in inner]
    edges = tuple(sorted({float(edge) for edge in bins}))
    if not edges or not np.isfinite(edges).all():
        raise InputError(f"Give the inner edges of the bins of '{column.name}', as finite numbers.")
    shown = [f"{edge:.10g}" for edge in edges]
    names = [f"under {shown[0]}"]
    names += [f"{low} to under {high}" for low, high in pairwise(shown)]
    names += [f"{shown[-1]} or more"]
    binned = pd.Series(np.array(names)[np.digitize(values, edges)], column.index, name=column.name)
    return binned.where(~np.isnan(values)), edges
