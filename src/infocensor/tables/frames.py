"""Any data frame, as a flat table with plain names. Vectors are spread over columns."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from infocensor.support.errors import InputError
from infocensor.support.lazy import is_tensor
from infocensor.support.spec import suggest

MAX_CELLS = 200_000_000

# Keys of a frame's `attrs`: the vectors that were spread, and the model that released the rows.
VECTORS, ENCODER_HASH = "infocensor.vectors", "infocensor.encoder"

NAMELESS = re.compile(r"(Unnamed: \d+(\.\d+)?|__index_level_\d+__)?")
# A list as Python, NumPy, torch or PostgreSQL print one.
_PRINTED = re.compile(
    r"\s*(?:\w+\()?[\[{]((?:[-+.,()\[\]\s\deE]|np\.[a-z]++|nan|inf)+)[\]}](?:.*\))?\s*"
)
_ENTRY = re.compile(r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)", re.I)


def fold(name: object) -> str:
    """What makes two column names the same. Our CSV files put a ' before one such as =id."""
    return re.sub(r"^'(?=[=+\-@])", "", str(name).strip()).casefold()


def find_column(frame: pd.DataFrame, name: str, source: str) -> str:
    """The frame's own spelling of `name`, forgiving case and surrounding spaces."""
    if name in frame.columns:
        return name
    matches = [str(c) for c in frame.columns if fold(c) == fold(name)]
    if len(matches) > 1:
        raise InputError(f"{source}: '{name}' may be '{matches[0]}' or '{matches[1]}'. Rename one.")
    if not matches:
        raise InputError(f"{source} has no column '{name}'. {suggest(name, frame.columns)}")
    return matches[0]


def find_columns(frame: pd.DataFrame, name: str, source: str) -> list[str]:
    """That column, or name_0, name_1 and so on if it was a list column."""
    if name not in frame and f"{name}_0" in frame:
        return [
            c
            for c in frame.columns
            if c.removeprefix(f"{name}_").isdecimal() and c.startswith(f"{name}_")
        ]
    return [find_column(frame, name, source)]


def check_size(source: str, size: int, limit: float, unit: str) -> None:
    if size > limit:
        raise InputError(
            f"{source} holds {size:,} {unit}, and the limit is {limit:,}. Use a sample of it."
        )


def spread(name: str, matrix: np.ndarray) -> pd.DataFrame:
    if matrix.ndim == 1:
        return pd.DataFrame({name: matrix})
    flat = matrix.reshape(len(matrix), -1)
    frame = pd.DataFrame(flat, columns=[f"{name}_{i}" for i in range(flat.shape[1])])
    frame.attrs[VECTORS] = (name,)
    return frame


def join_columns(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    frame = pd.concat(parts, axis=1)
    frame.attrs = dict(parts[0].attrs)
    frame.attrs[VECTORS] = tuple({name: 0 for p in parts for name in p.attrs.get(VECTORS, ())})
    return frame


def gather(names: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Undoes `spread`: each run x_0, x_1, … under its name x, and any other column alone."""
    runs: list[tuple[str, list[str]]] = []
    for name in names:
        if runs and runs[-1][1][0].endswith("_0"):
            stem = runs[-1][1][0].removesuffix("_0")
            if name == f"{stem}_{len(runs[-1][1])}":
                runs[-1] = stem, runs[-1][1]
                runs[-1][1].append(name)
                continue
        runs.append((name, [name]))
    return runs


def as_array(values: Any) -> np.ndarray:
    # scipy's sparse arrays have `toarray`, and it is slow to import.
    if is_tensor(values) or hasattr(type(values), "toarray"):
        check_size("the data", math.prod(values.shape), MAX_CELLS, "values")
        if not is_tensor(values):
            return np.asarray(values.toarray())
        values = values.detach().cpu().to_dense()
        # NumPy has no bfloat16.
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    elif isinstance(values, list | tuple) and any(map(is_tensor, values[:1])):
        values = list(map(as_array, values))
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError("The rows of the data differ in length.") from None


def from_arrays(arrays: Mapping[str, Any], source: str) -> pd.DataFrame:
    """A column for each array, or several for a matrix."""
    found = {str(name): as_array(values) for name, values in arrays.items()}
    if len({array.shape[:1] for array in found.values()} - {()}) != 1 or any(
        not a.ndim for a in found.values()
    ):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in found.items())
        raise InputError(f"{source}: every array needs one entry per row, but it holds {shapes}.")
    parts = [spread(n, a[:, 0] if a.shape[1:] == (1,) else a) for n, a in found.items()]
    return tidy_frame(join_columns(parts), source)


def _parsed(column: pd.Series, source: str) -> pd.Series:
    """Printed vectors as arrays. A cell that is not one counts as missing."""
    if column.str.contains(r"\.\.\.[,\s]", na=False).any():
        raise InputError(
            f"{source}: the vectors in '{column.name}' were printed with '...' for their middle, "
            "which is lost. Save them again as Parquet, or as lists with .tolist()."
        )
    found = (isinstance(cell, str) and _PRINTED.fullmatch(cell) for cell in column)
    return pd.Series(
        [np.array(_ENTRY.findall(f[1]), float) if f else None for f in found], column.index, object
    )


def _flat(column: pd.Series, source: str, verbatim: bool) -> pd.DataFrame:
    """Vectors become a column per entry. Other lists, such as tags, and structs become text."""
    if isinstance(column.dtype, pd.ArrowDtype):
        plain = pa.array(column).to_pandas(integer_object_nulls=True)
        column = plain.set_axis(column.index).rename(column.name)
    first = None if column.dtype.kind != "O" else next(iter(column.dropna()), None)
    printed = isinstance(first, str) and not verbatim and _PRINTED.fullmatch(first)
    if not (printed or is_tensor(first) or isinstance(first, list | tuple | np.ndarray | dict)):
        # Whole numbers with gaps come as objects, so that long ids lose no digit.
        return (column.convert_dtypes() if isinstance(first, int) else column).to_frame()
    cells = _parsed(column, source) if printed else column.map(as_array, na_action="ignore")
    lengths, entries = cells.map(np.size, na_action="ignore"), cells.dropna().iloc[0].ravel()
    odd = column.index[lengths != lengths.mode()[0]]
    if len(entries) and isinstance(entries[0], Real) and not len(odd):
        return spread(str(column.name), np.stack(cells.tolist())).set_axis(column.index)
    if (
        entries.dtype.kind == "f"
        and (not printed or "." in str(first))
        and len(odd) < len(column) / 2
    ):
        raise InputError(
            f"{source}, row {odd[0]}: the list in '{column.name}' is missing or does not have "
            f"{lengths.mode()[0]:.0f} entries like the others. Remove that row."
        )
    return column.map(str, na_action="ignore").to_frame()


def refuse_repeated_names(names: Sequence[str], source: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            places = " and ".join(str(at + 1) for at, other in enumerate(names) if other == name)
            raise InputError(
                f"{source} has {count} columns named '{name}' ({places}). Rename them."
            )


def flatten(frame: pd.DataFrame, source: str, text: Sequence[str] = ()) -> pd.DataFrame:
    """Columns named in `text` stay as they were typed."""
    verbatim = set(map(fold, text))
    named = (column for name, column in frame.items() if not NAMELESS.fullmatch(str(name)))
    parts = [_flat(column, source, fold(column.name) in verbatim) for column in named]
    flat = join_columns(parts) if parts else frame.iloc[:, :0]
    refuse_repeated_names(list(flat.columns), source)
    return flat


def tidy_frame(
    frame: pd.DataFrame, source: str, first_row: int = 1, text: Sequence[str] = ()
) -> pd.DataFrame:
    """Names as text, a named index as columns, and the rows counted for messages."""
    levels = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    frame = frame.set_axis(
        ["_".join(filter(None, map(str, parts))).strip() for parts in levels], axis=1
    )
    frame = frame.reset_index([n for n in frame.index.names if n is not None and n not in frame])
    return flatten(frame.set_axis(pd.RangeIndex(first_row, first_row + len(frame))), source, text)
