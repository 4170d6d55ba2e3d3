"""A table from whatever Python callers hold: a path, a data frame, an array or a tensor."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from infocensor.errors import InputError
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.reader import MAX_CELLS, check_size, read_table, spread, tidy_frame
from infocensor.tables.selection import Bins, Selection, select_columns


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError("The rows of the data differ in length.") from None


def source_name(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def as_table(
    data: Any, text: Sequence[str] = (), decimal: DecimalMark | None = None
) -> pd.DataFrame:
    if isinstance(data, str | os.PathLike):
        return read_table(Path(data), text=text, decimal=decimal)
    table = data if isinstance(data, pd.DataFrame) else as_array(data)
    if not table.ndim or not table.size:
        raise InputError("The data is empty, or is not a path, data frame, array or tensor.")
    check_size("the data", table.size, MAX_CELLS, "values")
    return tidy_frame(table if isinstance(table, pd.DataFrame) else spread("z", table), "the data")


def _named(sensitive: Any) -> dict[str, Any]:
    """Each attribute's name, and its labels unless they are a column of the table."""
    if isinstance(sensitive, str):
        return {sensitive: None}
    if isinstance(sensitive, Mapping | pd.DataFrame):
        return {str(name): values for name, values in sensitive.items()}
    # Repeats tell a list of labels from a list of column names.
    if isinstance(sensitive, list | tuple) and all(isinstance(name, str) for name in sensitive):
        names = dict.fromkeys(sensitive)
        return (
            names
            if len(names) > len(sensitive) / 2 or len(sensitive) < 10
            else {"sensitive": sensitive}
        )
    return {str(getattr(sensitive, "name", None) or "sensitive"): sensitive}


def load_selection(
    data: Any,
    sensitive: Any,
    *,
    target: Any,
    group: Any,
    drop: str | Sequence[str],
    bins: Bins | None,
    decimal: DecimalMark | None,
    text: Sequence[str] = (),
) -> Selection:
    """Each label argument is a column's name, or holds one label per row."""
    source, attributes = source_name(data), _named(sensitive)
    given = dict(attributes)
    roles: dict[str, str | None] = {}
    for role, value in (("target", target), ("group", group)):
        named = value is None or isinstance(value, str)
        # A column given as a series keeps its name, so that it leaves the features.
        roles[role] = value if named else str(getattr(value, "name", None) or role)
        if (name := roles[role]) is not None:
            given.setdefault(name, None if named else value)
    frame = as_table(data, [*text, *(name for name in given if name not in (bins or {}))], decimal)
    for name, values in given.items():
        if values is None:
            continue
        labels = as_array(values)
        if labels.shape not in ((len(frame),), (len(frame), 1)):
            raise InputError(
                f"'{name}' has shape {labels.shape}, but {source} has {len(frame):,} rows."
            )
        frame = pd.concat(
            [
                frame.drop(columns=name, errors="ignore"),
                pd.Series(labels.ravel(), frame.index, name=name),
            ],
            axis=1,
        )
    return select_columns(
        frame,
        source,
        sensitive=list(attributes),
        target=roles["target"],
        group=roles["group"],
        drop=[drop] if isinstance(drop, str) else drop,
        bins=bins,
    )
