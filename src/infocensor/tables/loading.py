"""A table from whatever Python callers hold: a path, a data frame, an array or a tensor."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import narwhals
import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.frames import (
    MAX_CELLS,
    as_array,
    check_size,
    fold,
    from_arrays,
    side_by_side,
    spread,
    tidy_frame,
)
from infocensor.tables.labels import Missing
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.reader import Use, read_table
from infocensor.tables.selection import Bins, Selection, TaskKind, select_columns


def source_name(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _as_pandas(data: Any) -> Any:
    """Anyone's data frame as pandas' own. Other things pass through."""
    wrapped = (
        data if isinstance(data, pd.DataFrame) else narwhals.from_native(data, pass_through=True)
    )
    wrapped = wrapped.collect() if isinstance(wrapped, narwhals.LazyFrame) else wrapped
    return (
        wrapped.to_arrow().to_pandas(integer_object_nulls=True)
        if isinstance(wrapped, narwhals.DataFrame)
        else data
    )


def as_table(
    data: Any,
    text: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    use: Use = lambda _: True,
) -> pd.DataFrame:
    if isinstance(data, str | os.PathLike):
        return read_table(Path(data), text=text, decimal=decimal, use=use)
    if isinstance(data, Mapping):
        return from_arrays(data, "the data")
    data = _as_pandas(data)
    table = data if isinstance(data, pd.DataFrame) else as_array(data)
    if not table.ndim or not table.size:
        raise InputError("The data is empty, or is not a path, data frame, array or tensor.")
    check_size("the data", table.size, MAX_CELLS, "values")
    if isinstance(table, np.ndarray):
        table = pd.DataFrame(table) if table.dtype.names else spread("z", table)
    return tidy_frame(table, "the data", text=text)


def aligned(values: Any, name: str, data: Any, rows: int) -> tuple[np.ndarray, np.ndarray | None]:
    """One value for each row of `data`, and their other order if there are two readings.

    A series follows a frame's index. An index that only counts the rows may have been lost on the
    way, as when a frame is made from an array, so it leaves the order in doubt.
    """
    labels = as_array(values)
    if labels.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"'{name}' has shape {labels.shape}, but {source_name(data)} has {rows:,} rows."
        )
    labels, counting = labels.ravel(), pd.RangeIndex(rows)
    if not isinstance(values, pd.Series | pd.DataFrame):
        return labels, None
    indexed = isinstance(data, pd.Series | pd.DataFrame)
    own, wanted = values.index, data.index if indexed else counting
    if own.equals(wanted):
        return labels, None
    if indexed and own.is_unique and wanted.is_unique and wanted.isin(own).all():
        in_doubt = wanted.equals(counting) or own.equals(counting)
        return labels[own.get_indexer(wanted)], labels if in_doubt else None
    if own.equals(counting) or (wanted.equals(counting) and own.is_monotonic_increasing):
        return labels, None
    if wanted.equals(counting):
        return labels, labels[own.astype(str).argsort() if own.dtype == object else own.argsort()]
    raise InputError(
        f"The index of '{name}' does not match the data's, so their rows cannot be paired. Give "
        "both one index, or pass .to_numpy() if they are in the same order."
    )


def order_warning(name: str) -> str:
    return (
        f"The index of '{name}' is in another order than the data's rows. Pairing them by index "
        "and by position gives different leaks: put the labels in the rows' order, and pass them "
        "with .to_numpy()."
    )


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
    missing: Missing = None,
    partial: bool = False,
    use: Use | None = None,
    task: TaskKind | None = "classification",
    aside: Sequence[str] = (),
) -> Selection:
    """Each label argument is a column's name, or holds one label per row.

    Of a file, only the labels and what `use` accepts are kept: by default, all but `drop`. The
    columns `aside` are read, but are not inputs.
    """
    source, attributes = source_name(data), _named(_as_pandas(sensitive))
    given = dict(attributes)
    roles: dict[str, str | None] = {}
    for role, value in (("target", target), ("group", group)):
        named = value is None or isinstance(value, str)
        # A column given as a series keeps its name, so that it leaves the features.
        roles[role] = value if named else str(getattr(value, "name", None) or role)
        if (name := roles[role]) is not None:
            given.setdefault(name, None if named else value)
    drop = [drop] if isinstance(drop, str) else drop
    needed, dropped = set(map(fold, [*given, *aside])), set(map(fold, drop))

    def used(name: str) -> bool:
        return fold(name) in needed or (use(name) if use else fold(name) not in dropped)

    columns = [name for name, own in given.items() if own is None and name not in (bins or {})]
    frame = as_table(data, [*text, *columns], decimal, used)
    orders = {n: aligned(v, n, data, len(frame)) for n, v in given.items() if v is not None}

    def select(labels: Mapping[str, np.ndarray]) -> Selection:
        own = pd.DataFrame(labels, frame.index)
        return select_columns(
            side_by_side([frame.drop(columns=list(labels), errors="ignore"), own]),
            source,
            sensitive=list(attributes),
            target=roles["target"],
            group=roles["group"],
            drop=[*drop, *aside],
            bins=bins,
            missing=missing,
            partial=partial,
            task=task,
            decimal=decimal,
        )

    likelier = {name: order for name, (order, _) in orders.items()}
    others = {name: other for name, (_, other) in orders.items() if other is not None}
    if not others:
        return select(likelier)
    why = order_warning(next(iter(others)))
    return replace(select(likelier), reordered=(select(likelier | others), why))
