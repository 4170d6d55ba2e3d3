"""Finds a column that identifies each row's person, where the user has not declared one."""

import re
from collections.abc import Iterator
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from infocensor.tables.column_transforms import MAX_CATEGORIES
from infocensor.tables.frames import (
    fold,
)
from infocensor.tables.input_columns import ID_NAME
from infocensor.tables.selection import Selection
from infocensor.tables.spare_columns import (
    SAMPLE_ROWS,
    STEM_END_CHARACTERS,
    cell_ends,
    sample_rows,
    scalar_columns,
)
from infocensor.tables.values import MISSING, holds_dates, is_number

# Rows count as one person's if their labels differ at less than this fraction of the chance rate.
MAX_DISAGREEMENT = 0.25
# A column with fewer distinct values than the first number holds categories, not people. If over
# the second fraction of the rows repeat an id, people have several records each.
MIN_SETS, MANY_REPEATS = 10, 0.05
PERSON_NAME = (
    r"(?i)(^|\.)(user|author|person|patient|speaker|participant)$|(user|author|person|patient|speaker"
    r"|participant|customer|client|subject|member|writer|employee|student)[\W_]?(id|key|no|number)$"
)
# Patterns for the stem of an id, which is the part that may identify its person.
_BREAK, _PART = "[#:_/|@.~ -]", "[^#:_/|@.~ -]+"
_STEMS = (
    # All but its last one, two or three parts, as in data/doc.pdf:3:0.
    *(rf"^(.+)(?:{_BREAK}{_PART}){{{parts}}}$" for parts in (1, 2, 3)),
    # What comes before an ending such as chunk_7.txt.
    rf"^(.+?){_BREAK}+[A-Za-z]*[_=-]?\d+(?:\.\w+)?$",
    # Its first part, all but that, and its last part.
    rf"^({_PART}){_BREAK}",
    rf"^{_PART}{_BREAK}(.+)$",
    rf"{_BREAK}({_PART})$",
)
# At most this many columns are tried in pairs, as the two parts of one id.
MAX_PAIRED_COLUMNS = 12
# A column of ages or years has at most this many distinct values.
MAX_DISTINCT_AGES = 150


def _sets_repeat(sets: np.ndarray, share: float) -> bool:
    """Returns whether there are enough sets, and over this share of the rows repeat one."""
    return MIN_SETS <= len(np.unique(sets)) < (1 - share) * len(sets)


def sets_look_like_people(sets: np.ndarray, codes: np.ndarray, repeats: float) -> bool:
    """Returns whether these sets of rows look like people: each has one class, and rows repeat.

    `sets` numbers each row's set, and `codes` its class. Over the share `repeats` of the rows must
    repeat another row's set, and a set's rows must share a class far more often than by chance.
    With only a few sets for each class, the sets count as categories.
    """
    if not _sets_repeat(sets, repeats) or len(np.unique(sets)) <= 2 * len(np.unique(codes)):
        return False
    return _share_a_class(sets, codes)


def _share_a_class(sets: np.ndarray, codes: np.ndarray) -> bool:
    """Returns whether the rows of each set share a class far more often than by chance."""
    # Rows are shuffled within each set, since the table may be sorted by the attribute.
    order = np.lexsort((np.random.default_rng(0).random(len(sets)), sets))
    differ = np.diff(codes[order])[np.diff(sets[order]) == 0] != 0
    by_chance = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    return bool(differ.size and differ.mean() < MAX_DISAGREEMENT * by_chance)


def _is_binned_into(cells: pd.Series, labels: pd.Series) -> bool:
    """Returns whether the labels are bins of this number or date, as age bands are of an age."""
    values, name = pd.to_numeric(cells, errors="coerce"), str(cells.name)
    # Ids are often assigned class by class too, but unlike a measurement they are consecutive.
    distinct = values.nunique()
    counter = values.min() in (0, 1) or (
        distinct > MAX_DISTINCT_AGES and distinct == np.ptp(values) + 1
    )
    if values.isna().any() and holds_dates(cells):
        values = pd.to_datetime(cells, errors="coerce", format="mixed", utc=True)
    if values.isna().any() or re.search(ID_NAME, name):
        return False
    ordered = labels[values.sort_values().index].to_numpy()
    is_continuous = not counter or fold(name) in fold(str(labels.name))
    return is_continuous and (ordered[1:] != ordered[:-1]).sum() < labels.nunique()


class PersonColumn(NamedTuple):
    """A column, or a pair of columns, that seems to identify each row's person."""

    names: tuple[str, ...]
    # What identifies the person: the whole value, a stem such as doc in doc#chunk7, or the value in
    # lower case.
    by: Literal["value", "stem", "lower case"] = "value"

    def describe(self) -> str:
        """Returns a phrase for the column that can be the subject of a sentence."""
        quoted = " with ".join(f"'{name}'" for name in self.names)
        forms = {"value": "{}", "stem": "A part of {}", "lower case": "In lower case, {}"}
        return forms[self.by].format(quoted)

    def remedy(self) -> str:
        """Returns what the user should do so that the audit groups rows by these people."""
        return {
            "value": "pass " + " ".join(f"--group '{name}'" for name in self.names),
            "stem": "put that part into a column of its own, and pass that as --group",
            "lower case": "give each person one spelling",
        }[self.by]


def _set_numbers(cells: pd.Series) -> np.ndarray:
    """Returns a number for each row, which equal cells share. An empty cell gets its own."""
    numbers = pd.factorize(cells.mask(cells.isin([*MISSING, "None"])))[0]
    return np.where(numbers < 0, -1 - np.arange(len(numbers)), numbers)


def _stems(cells: pd.Series) -> Iterator[pd.Series]:
    """Yields the possible stems of ids that have several parts."""
    first = cells.iloc[:20]
    is_prose = first.str.count(" ").mean() > 2
    if not (is_prose or all(map(is_number, first)) or holds_dates(first)):
        for pattern in _STEMS:
            yield cells.str.extract(pattern, expand=False)


def _pair_of_columns(
    sets: dict[str, np.ndarray], codes: np.ndarray, repeats: float
) -> PersonColumn | None:
    """Returns two columns that identify a person only together, as tenant and seat do."""
    mixed = [
        n
        for n in sets
        if 1 < len(np.unique(sets[n])) < len(codes) and not _share_a_class(sets[n], codes)
    ]
    for pair in combinations(mixed[:MAX_PAIRED_COLUMNS], 2):
        joint = np.unique(np.stack([sets[name] for name in pair]), axis=1, return_inverse=True)[1]
        if sets_look_like_people(joint.ravel(), codes, repeats):
            return PersonColumn(pair)
    return None


def person_column(spare: pd.DataFrame, selection: Selection, attribute: str) -> PersonColumn | None:
    """Returns the first column that looks like a person's id, or None.

    Its values or their stems repeat, and either it is named like a person's id or each value has
    one class. If the user's groups already have several rows, only a column with such a name
    counts, and only if its values span several groups.
    """
    labels = selection.sensitive[attribute][sample_rows(selection)].dropna()
    has_repeated_groups = (
        selection.groups is not None and selection.groups.dropna().duplicated().any()
    )
    if selection.groups is not None:
        labels = labels[~selection.groups[labels.index].duplicated()]
    codes = pd.factorize(labels)[0]
    # A sample holds fewer of each person's rows, so fewer repeats are required of it.
    repeats = MANY_REPEATS * min(1, SAMPLE_ROWS / len(selection.rest))
    # An input column is checked only if it is named like an id, or has too many categories to use.
    inputs = [
        cells
        for name, cells in selection.rest[scalar_columns(selection.rest)].items()
        if any(re.search(pattern, str(name)) for pattern in (PERSON_NAME, ID_NAME))
        or (cells.dtype.kind not in "biuf" and cells.nunique() > MAX_CATEGORIES)
    ]
    by_stem, by_name, candidates = None, None, {}
    for column in (*(spare[name] for name in scalar_columns(spare)), *inputs):
        name = str(column.name)
        # One part of a person's id repeats by design, as a user's number does in each tenant.
        named = re.search(PERSON_NAME, name) and name not in selection.group_columns
        if has_repeated_groups and not named:
            continue
        cells = cell_ends(column.reindex(labels.index), STEM_END_CHARACTERS)
        candidates[name] = sets = _set_numbers(cells)
        if named and _sets_repeat(sets, repeats) and by_name is None:
            by_name = PersonColumn((name,))
        if selection.groups is None and sets_look_like_people(sets, codes, repeats):
            if named or not _is_binned_into(cells[sets >= 0], labels[sets >= 0]):
                return PersonColumn((name,))
        elif not (has_repeated_groups or by_stem) and column.dtype.kind not in "biufmM":
            stems = map(_set_numbers, _stems(cells))
            if any(sets_look_like_people(numbers, codes, repeats) for numbers in stems):
                by_stem = PersonColumn((name,), "stem")
    if selection.groups is None:
        # A stem comes last, since whole columns are easier to pass as the group.
        return _pair_of_columns(candidates, codes, repeats) or by_name or by_stem
    folded = _set_numbers(selection.groups[labels.index].astype(str).str.casefold())
    # Ids that are alike by chance, as short ones in base 64 are, do not share a class.
    if sets_look_like_people(folded, codes, repeats):
        return PersonColumn(tuple(selection.group_columns) or ("group",), "lower case")
    return by_name or by_stem
