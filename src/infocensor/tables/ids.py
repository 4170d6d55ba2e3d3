"""The rule for when two ids are the same, which every command uses."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.support.keys import id_text, joint_id

MAX_GROUP_COLUMNS = 8


def id_texts(ids: pd.Series, source: str) -> list[str | None]:
    """Returns each id in its canonical spelling, or None where a row has no id."""
    if isinstance(ids.dtype, np.dtype) and ids.dtype.kind in "iu":
        return list(map(str, ids.tolist()))
    texts: list[str | None] = []
    try:
        texts.extend(None if pd.isna(value) is True else id_text(value) for value in ids.array)
    except InputError as error:
        raise InputError(f"{source}, row {ids.index[len(texts)]}: {error}") from None
    return texts


def group_name(columns: Sequence[str]) -> str:
    """Returns how messages and reports name the columns that identify a person."""
    return " + ".join(columns)


def person_ids(columns: pd.DataFrame, source: str, missing: Sequence[str] = ()) -> pd.Series:
    """Returns the id of each row's person, who is identified by all of these columns together.

    A row has no person if any of its cells is empty or is one of the `missing` words.
    """
    parts = [id_texts(column, source) for _, column in columns.items()]
    if missing:
        parts = [[None if text in missing else text for text in part] for part in parts]
    people = parts[0] if len(parts) == 1 else list(map(joint_id, zip(*parts, strict=True)))
    return pd.Series(people, columns.index, object, group_name(list(columns.columns)))


def warn_of_case(people: pd.Series) -> None:
    """Warns of ids that differ only in case, since they may be one person typed in two ways."""
    distinct = people.dropna().drop_duplicates()
    if twins := len(distinct) - distinct.str.casefold().nunique():
        warnings.warn(
            f"{twins:,} ids in '{people.name}' differ from another only in upper and lower case. "
            "They count as different people. If they are not, give each person one spelling.",
            stacklevel=2,
        )
