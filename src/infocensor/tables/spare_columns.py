"""Samples the columns that are neither inputs nor labels, for the checks that look for ids."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.column_types import flatten, parse_printed_objects
from infocensor.tables.embeddings import MIN_EMBEDDING_DIMENSION
from infocensor.tables.frames import (
    every_column,
    fold,
    gather,
    is_within,
    with_parents,
)
from infocensor.tables.reader import read_chunks
from infocensor.tables.selection import Selection
from infocensor.tables.shards import Source, is_source

# A column is checked on a sample of its rows, and by this many characters at each end.
SAMPLE_ROWS, END_CHARACTERS = 20_000, 16
# The stem of an id (doc in doc#chunk7) is looked for in this many characters at each end.
STEM_END_CHARACTERS = 128


def cell_ends(column: pd.Series, end: int = END_CHARACTERS) -> pd.Series:
    """Returns each cell as text, without the middle of a long one."""
    cells = column.astype(object).map(str).astype(object).str.strip()
    return cells.where(cells.str.len() <= 2 * end, cells.str[:end] + cells.str[-end:])


def sample_rows(selection: Selection) -> pd.Index:
    """Returns the index of a fixed random sample of the rows."""
    order = np.random.default_rng(0).permutation(len(selection.rest))
    return selection.rest.index[order[:SAMPLE_ROWS]]


def scalar_columns(columns: pd.DataFrame) -> list[str]:
    """Returns the names of the columns that are not entries of a long vector."""
    runs = gather(list(columns.columns))
    return [name for _, run in runs if len(run) < MIN_EMBEDDING_DIMENSION for name in run]


def _id_like_cells(part: pd.DataFrame, wanted: set[str]) -> pd.DataFrame:
    """Returns the wanted columns and their fields that hold single values, cut to a short text."""
    columns = [name for name in scalar_columns(part) if is_within(name, wanted)]
    # The reader has left these texts as they were, and some may hold JSON.
    objects = pd.DataFrame({name: parse_printed_objects(part[name]) for name in columns})
    flat = flatten(objects, "", columns, needed=lambda name: False)
    return pd.DataFrame(
        {name: cell_ends(flat[name], STEM_END_CHARACTERS) for name in scalar_columns(flat)}
    )


def _unread_columns(path: Source, names: Sequence[str], selection: Selection) -> pd.DataFrame:
    """Returns a sample of the columns that were skipped on loading, read in bounded memory."""
    wanted, rows = set(map(fold, names)), sample_rows(selection)
    request: dict[str, Any] = {
        "text": [*names, *selection.sensitive],
        "use": lambda name: fold(name) in with_parents(wanted),
        # A column that cannot be read cannot be an id either.
        "optional": every_column,
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            chunks = read_chunks(path, **request)
            return pd.concat(_id_like_cells(c[c.index.isin(rows)], wanted) for c in chunks)
    except InputError:
        # One column is too large, or its name clashes with another's, so each is tried alone.
        each = [_unread_columns(path, [name], selection) for name in names if len(names) > 1]
        return pd.concat([pd.DataFrame(index=rows), *each], axis=1)


def spare_columns(selection: Selection, origin: Any) -> pd.DataFrame:
    """Returns the columns that are neither inputs nor labels.

    Columns that were skipped when the file `origin` was loaded have values only for a sample of the
    rows.
    """
    others = selection.other_columns()
    unread = scalar_columns(pd.DataFrame(columns=list(selection.unread)))
    if unread and is_source(origin):
        sampled = _unread_columns(origin, unread, selection)
        others = others.drop(columns=[*unread, *sampled], errors="ignore").join(sampled)
    return others
