"""Helpers for the names, sizes and shapes of a flat table, whose vectors span several columns."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.support.lazy import is_tensor
from infocensor.support.spec import suggest

MAX_CELLS, MAX_COLUMNS = 200_000_000, 20_000

# Keys of a frame's `attrs`: the vectors that were spread, and the model that released the rows.
VECTORS, ENCODER_HASH = "infocensor.vectors", "infocensor.encoder"
# Whether it was a matrix without column names, and the class names that its file stores, as JSON.
BARE, CLASS_NAMES = "infocensor.bare", "infocensor.classes"
# The shape of one row, for each vector that has several axes.
SHAPES = "infocensor.shapes"
# Set if the frame's file format does not distinguish text from numbers.
UNTYPED = "infocensor.untyped"
# The decimal marks by which texts were read as numbers: by column, and under "" the file's.
DECIMAL_MARKS = "infocensor.decimal"

NAMELESS = re.compile(r"(Unnamed: \d+(\.\d+)?|__index_level_\d+__)?")

# A function that decides from a column's name whether to read it.
Use = Callable[[str], bool]


def every_column(name: str) -> bool:
    """Accepts any column. It is the `Use` that reads a whole table."""
    return True


def fold(name: object) -> str:
    """Returns a column name in the form in which names are compared: stripped and case-folded.

    It also drops the apostrophe that our CSV files put before a name such as =id.
    """
    return re.sub(r"^'(?=[=+\-@])", "", str(name).strip()).casefold()


def with_parents(names: Iterable[str]) -> set[str]:
    """Returns the folded names, and those of the structs that they would be fields of."""
    paths = (fold(name).split(".") for name in names)
    return {".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)}


def is_within(name: str, folded_names: set[str]) -> bool:
    """Returns whether the column, or a struct that it is a field of, has one of these names."""
    return not folded_names.isdisjoint(with_parents([name]))


def _fields(frame: pd.DataFrame, name: str) -> list[str]:
    """Returns the columns that are fields of the struct with this name."""
    return [column for column in frame.columns if fold(column).startswith(f"{fold(name)}.")]


def _no_such_column(frame: pd.DataFrame, name: str, source: str) -> InputError:
    """Returns the error for a column that was not found, with the likeliest fix."""
    if fields := [field for field, _ in gather(_fields(frame, name))]:
        return InputError(
            f"{source}: '{name}' is a struct. Name one of its fields: {', '.join(fields[:10])}."
        )
    if name in frame.attrs.get(VECTORS, ()):
        return InputError(
            f"{source}: '{name}' holds a list in each cell, where one value is needed. Name its "
            f"entries one by one, as '{name}_0', or give each tag a column that says yes or no."
        )
    hint = suggest(name, frame.columns)
    if nested := [column for column in frame.columns if fold(column).endswith(f".{fold(name)}")]:
        hint = f"Did you mean the nested field '{nested[0]}'?"
    if frame.attrs.get(BARE):
        hint = "A bare matrix has no names: save it and its labels with np.savez(z=…, sex=…)."
    return InputError(f"{source} has no column '{name}'. {hint}")


def find_column(frame: pd.DataFrame, name: str, source: str) -> str:
    """Returns the frame's own spelling of `name`, ignoring case and surrounding spaces."""
    if name in frame.columns:
        return name
    matches = [str(c) for c in frame.columns if fold(c) == fold(name)]
    if len(matches) > 1:
        raise InputError(f"{source}: '{name}' may be '{matches[0]}' or '{matches[1]}'. Rename one.")
    if not matches:
        raise _no_such_column(frame, name, source)
    return matches[0]


def find_columns(frame: pd.DataFrame, name: str, source: str) -> list[str]:
    """Returns that column, or all the entries of that vector, or all the fields of that struct."""
    if name not in frame and f"{name}_0" in frame:
        return [c for c in frame.columns if re.fullmatch(rf"{re.escape(name)}_\d+", c)]
    if fold(name) not in map(fold, frame.columns) and (fields := _fields(frame, name)):
        return fields
    return [find_column(frame, name, source)]


def check_size(source: str, size: int, limit: float, unit: str) -> None:
    """Raises an `InputError` if `size` is over `limit`, with a fix that suits the `unit`."""
    if size > limit:
        fixes = {"columns": "Leave some out", "entries": "Reduce its dimension"}
        fix = fixes.get(unit.partition(",")[0], "Use a sample of it")
        raise InputError(f"{source} holds {size:,} {unit}, and the limit is {limit:,}. {fix}.")


def spread(name: str, matrix: np.ndarray) -> pd.DataFrame:
    """Returns an array as the columns name_0, name_1, …, or as one column if it has one axis.

    The frame's `attrs` record the vector, and the shape of a row that has several axes.
    """
    if matrix.ndim == 1:
        return pd.DataFrame({name: matrix})
    flat = matrix.reshape(len(matrix), -1)
    check_size(f"'{name}'", flat.shape[1], MAX_COLUMNS, "columns")
    frame = pd.DataFrame(flat, columns=[f"{name}_{i}" for i in range(flat.shape[1])])
    frame.attrs[VECTORS] = (name,)
    if np.sum(np.array(matrix.shape[1:]) > 1) > 1:
        frame.attrs[SHAPES] = {name: matrix.shape[1:]}
    return frame


def from_matrix(matrix: np.ndarray) -> pd.DataFrame:
    """Returns an array as a table: with its own fields if it is structured, and else as `z`."""
    frame = pd.DataFrame(matrix) if matrix.dtype.names else spread("z", matrix)
    frame.attrs[BARE] = not matrix.dtype.names
    return frame


def join_columns(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Joins frames side by side, and merges the vectors and shapes in their `attrs`."""
    frame = pd.concat(parts, axis=1)
    frame.attrs = dict(parts[0].attrs)
    frame.attrs[VECTORS] = tuple({name: 0 for p in parts for name in p.attrs.get(VECTORS, ())})
    if shapes := {name: shape for p in parts for name, shape in p.attrs.get(SHAPES, {}).items()}:
        frame.attrs[SHAPES] = shapes
    return frame


def gather(names: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Groups column names by vector, which undoes `spread`.

    A run x_0, x_1, … is listed under the name x, and any other column alone under its own name.
    """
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
    """Returns a tensor, a sparse matrix or a nested list as a dense NumPy array."""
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
        # Arrow gives a list of lists as an array of arrays.
        nested = isinstance(values, np.ndarray) and values.dtype == object and values.size
        if nested and isinstance(values.flat[0], np.ndarray):
            return np.stack(list(values))
        return np.asarray(values)
    except ValueError:
        raise InputError("The rows of the data differ in length.") from None


def refuse_repeated_names(names: Sequence[str], source: str) -> None:
    """Refuses a table in which two columns have the same name."""
    for name, count in Counter(names).items():
        if name and count > 1:
            places = " and ".join(str(at + 1) for at, other in enumerate(names) if other == name)
            raise InputError(
                f"{source} has {count} columns named '{name}' ({places}). Rename them."
            )


def _counts_rows(column: pd.Series) -> bool:
    """Returns whether a column only counts the rows. It may restart where files were joined."""
    if column.dtype.kind not in "iuf":
        return False
    values = column.to_numpy(float, na_value=np.nan)
    restarts = values[1:][np.diff(values) != 1]
    return len(restarts) <= 0.05 * len(values) and bool(np.isin(restarts, (0, 1)).all())


def without_row_counters(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the table without the nameless columns that are empty or only count the rows."""
    nameless = (frame[name] for name in frame.columns if NAMELESS.fullmatch(name))
    return frame.drop(columns=[c.name for c in nameless if c.isna().all() or _counts_rows(c)])
