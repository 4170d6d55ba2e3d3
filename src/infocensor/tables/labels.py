"""Class labels, whatever their type, case or spacing."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.support.lazy import torch
from infocensor.tables.numbers import MISSING

MAX_CLASSES = 1000
# More different numbers than this may be an amount.
MANY_CLASSES = 20

# The words that mean "no label", beside an empty cell. None stands for the usual ones.
Missing = str | Sequence[str] | None

_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}")


class Labels(NamedTuple):
    codes: torch.Tensor
    classes: tuple[str, ...]

    def to(self, device: torch.device | str) -> Labels:
        return Labels(self.codes.to(device), self.classes)

    def take(self, rows: torch.Tensor) -> Labels:
        return Labels(self.codes[rows], self.classes)


def _clean(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def label_keys(column: pd.Series, missing: Missing = None) -> pd.Series:
    """What makes two labels the same: 'Male ', 'male' and 'MALE' agree, as do 1 and 1.0."""
    words = MISSING if missing is None else [missing] if isinstance(missing, str) else missing
    absent = {_clean(word).casefold() for word in ("", *words)}
    codes, values = pd.factorize(column.to_numpy(object))
    keys = [None if (key := _clean(value).casefold()) in absent else key for value in values]
    # As objects, so that a long text which repeats is held once. A gap's code is -1.
    return pd.Series(np.array([*keys, None], object)[codes], column.index, object, column.name)


def clean_labels(column: pd.Series, missing: Missing = None) -> pd.Series:
    """Each label in its commonest spelling, with no stray full stop, or else missing."""
    spellings: dict[str, str] = {}
    for text in map(_clean, column.astype(object).value_counts().index):
        spellings.setdefault(text.casefold(), text)
    for twin in [key for key in spellings if key.endswith(".") and key[:-1] in spellings]:
        warnings.warn(
            f"In '{column.name}', '{spellings[twin]}' is read as '{spellings[twin[:-1]]}'.",
            stacklevel=2,
        )
        spellings[twin] = spellings[twin[:-1]]
    return label_keys(column, missing).map(spellings)


def sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Alphabetical whatever the case, with numbers in order of size."""

    def natural(name: str) -> list[tuple[int, str]]:
        parts = re.findall(r"\d{1,18}|\D+", name.casefold())
        return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts]

    return tuple(sorted(set(names), key=lambda name: (natural(name), name)))


def encode_labels(column: pd.Series, classes: tuple[str, ...] | None = None) -> Labels:
    """Codes for clean labels. One that is not among the given `classes` gets -1."""
    classes = classes or sort_classes(column.unique())
    positions = {name.casefold(): code for code, name in enumerate(classes)}
    codes = column.astype(str).str.casefold().map(positions).fillna(-1)
    return Labels(torch.tensor(codes.to_numpy(np.int64)), classes)


def too_many_classes(classes: int, rows: int) -> bool:
    return classes > MAX_CLASSES or classes > rows / 2


def check_classes(column: pd.Series, source: str) -> None:
    """Refuses a label column that nobody could learn: one class, or a class for each row."""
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
