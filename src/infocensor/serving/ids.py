"""The id columns written beside a release. Each keeps its type if all its values share one."""

from collections.abc import Sequence
from contextlib import suppress

import pandas as pd
import pyarrow as pa

from infocensor.support.text import names_in
from infocensor.tables.frames import UNTYPED, find_column, fold
from infocensor.tables.writer import live_text

TEXT = "string"


def id_columns(id_column: str | None, group: str | Sequence[str] | None) -> list[str]:
    """Returns the names of the id column and the group columns, without duplicates."""
    names = (id_column, *names_in(group or ()))
    return list({fold(name): name for name in names if name}.values())


def _infer_type(column: pd.Series, untyped: bool) -> str:
    """Returns the name of an id column's type, which is text if its values have mixed types.

    Ids from a text file are `untyped`. They count as integers only if every one is a plain integer.
    """
    with suppress(OverflowError, ValueError, TypeError):
        if untyped:
            plain = column.astype("str").str.fullmatch(r"0|-?[1-9][0-9]{0,18}").all()
            return str(column.astype("int64").dtype) if plain else TEXT
        if not pd.api.types.infer_dtype(column).startswith("mixed"):
            kind = pa.array(column).type
            return TEXT if kind == pa.null() else str(kind).removeprefix("large_")
    return TEXT


def typed_ids(
    chunk: pd.DataFrame,
    names: Sequence[str],
    types: dict[str, str],
    source: str,
    *,
    escaped: bool = False,
) -> pd.DataFrame:
    """Returns the id columns, each in its type so far, or as text if this chunk does not fit that.

    `types` holds each column's type so far, and is updated. Pass `escaped` for a file that we
    wrote, to undo the escaping that keeps spreadsheets from running cells as formulas.
    """
    ids, untyped = chunk[[]], UNTYPED in chunk.attrs
    for name in names:
        header = find_column(chunk, name, source)
        column = chunk[header]
        if untyped and escaped:
            header, column = live_text(pd.Series([header])).iloc[0], live_text(column)
        kind = _infer_type(column, untyped)
        types[name] = kind if types.get(name, kind) == kind else TEXT
        if types[name] == TEXT:
            column = column.astype(object).map(str, na_action="ignore").astype("str")
        elif untyped:
            column = column.astype("int64")
        ids = pd.concat([ids, column.rename(header)], axis=1)
    return ids
