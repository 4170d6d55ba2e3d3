"""Checks for label and input columns that the user may have misdeclared."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from infocensor.checks.issue import Issue, warning
from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.tables.column_transforms import MAX_CATEGORIES, Hints
from infocensor.tables.embeddings import vector_entries
from infocensor.tables.frames import find_column, fold
from infocensor.tables.input_columns import MAX_ID_LENGTH, copies, looks_like_id, undeclared_codes
from infocensor.tables.labels import MANY_CLASSES
from infocensor.tables.selection import Selection
from infocensor.tables.values import holds_dates, is_number, refuse_encoded_vectors


def missing_value_codes(by_column: Mapping[str, Sequence[float]]) -> Iterator[Issue]:
    """Yields an issue for each column with numbers that may be codes for a missing value."""
    for name, codes in by_column.items():
        if listed := [f"{code:.12g}" for code in codes]:
            flags = " ".join(f"--missing={code}" for code in listed)
            yield warning(
                "missing_value_code",
                f"In '{name}', {' and '.join(listed)} may stand for a missing value.",
                f"If so, pass {flags}, and if not, --missing ''.",
            )


def numbers_as_classes(labels: pd.Series, *, is_target: bool) -> Issue | None:
    """Finds a label whose many different numbers would each become a class."""
    classes, name = labels.unique(), labels.name
    if len(classes) <= MANY_CLASSES or np.mean(list(map(is_number, classes))) <= 0.8:
        return None
    regression = "--task regression or " if is_target else ""
    return warning(
        "numbers_as_classes",
        f"'{name}' has {len(classes)} different numbers, and each becomes a class of its own.",
        f"If they are continuous values, pass {regression}--bins '{name}=4'. If they are classes, "
        f"pass --categorical '{name}'.",
    )


def id_as_input(column: pd.Series, source: str) -> Issue | None:
    """Finds an input that holds row ids."""
    if not looks_like_id(column):
        return None
    refuse_encoded_vectors(column, source, MAX_ID_LENGTH)
    return warning("id_as_input", f"'{column.name}' looks like an id.", "Leave it out with --drop.")


def copy_of_target(column: pd.Series, target: pd.Series | None) -> Issue | None:
    """Finds an input that determines the target by itself."""
    if target is None or not copies(column, target):
        return None
    return warning(
        "copy_of_target",
        f"'{column.name}' copies the target, which makes the accuracy meaningless.",
        "Leave it out with --drop.",
    )


def too_many_categories(column: pd.Series) -> Issue | None:
    """Finds an input with more categories than a model uses."""
    if pd.api.types.is_numeric_dtype(column) or column.nunique() <= MAX_CATEGORIES:
        return None
    return warning(
        "too_many_categories",
        f"'{column.name}' has {column.nunique():,} different values. At most {MAX_CATEGORIES} are "
        f"used as categories, and only those that {MIN_PEOPLE} people share.",
        "If they are numbers, pass --numeric.",
    )


def ids_as_features(features: pd.DataFrame) -> Iterator[Issue]:
    """Yields an issue for each audited feature that looks like an id."""
    entries = vector_entries(features)
    for name, column in features.items():
        if name not in entries and looks_like_id(column) and not holds_dates(column):
            yield warning(
                "id_as_input",
                f"'{name}' looks like an id, but is audited as a feature.",
                "If the server does not get it, leave it out with --drop.",
            )


def leaking_ids(
    proxies: Mapping[str, str], columns: pd.DataFrame, declared: Collection[str]
) -> Iterator[Issue]:
    """Yields an issue for each proxy of an attribute that may be used as an id.

    `proxies` maps a column to the attribute that it predicts. The user has `declared` some columns
    as dropped or as the group.
    """
    folded = set(map(fold, declared))
    for name, attribute in proxies.items():
        if fold(name) in folded or looks_like_id(columns[name].dropna()):
            yield warning(
                "leaking_id",
                f"The values in column '{name}' reveal {attribute}. Sending them as ids would leak "
                "it, so `encode` will not accept this column for `--id` or `--group`.",
                "Use random ids.",
            )


def _declared_columns(table: Selection, hints: Hints) -> set[str]:
    """Returns the columns whose type the user has stated."""
    for both in set(map(fold, hints.categorical)) & set(map(fold, hints.numeric)):
        raise InputError(f"'{both}' cannot be both --categorical and --numeric.")
    names = (*hints.categorical, *hints.numeric)
    return {find_column(table.whole, name, table.source) for name in names}


def label_issues(table: Selection, hints: Hints, *, task_is_stated: bool) -> Iterator[Issue]:
    """Checks the target and the attributes of a fit.

    If the user has stated the kind of task, a target with many numeric classes is intended.
    """
    declared, columns = _declared_columns(table, hints), list(table.sensitive.values())
    if table.target is not None and not task_is_stated:
        columns.insert(0, table.target)
    for labels in columns:
        issue = numbers_as_classes(labels, is_target=labels is table.target)
        if issue and labels.name not in declared:
            yield issue
    if table.amounts is None and table.target is not None and hints.missing is None:
        numbers = pd.to_numeric(table.target, errors="coerce").to_frame()
        yield from missing_value_codes(undeclared_codes(numbers, hints))


def input_issues(table: Selection, hints: Hints) -> Iterator[Issue]:
    """Checks the input columns of a fit."""
    yield from missing_value_codes(undeclared_codes(table.rest, hints))
    declared, entries = _declared_columns(table, hints), vector_entries(table.rest)
    for name, column in table.rest.items():
        if holds_dates(column) or name in declared:
            continue
        as_id = None if name in entries else id_as_input(column, table.source)
        if issue := as_id or copy_of_target(column, table.target) or too_many_categories(column):
            yield issue
