"""Any data frame, as a flat table with plain names. Vectors are spread over columns."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from infocensor.support.errors import InputError
from infocensor.support.lazy import is_tensor
from infocensor.support.spec import suggest

MAX_CELLS, MAX_COLUMNS = 200_000_000, 20_000

# Keys of a frame's `attrs`: the vectors that were spread, and the model that released the rows.
VECTORS, ENCODER_HASH = "infocensor.vectors", "infocensor.encoder"
# Whether it was a bare matrix, and as JSON the names that its file gives to a column's classes.
BARE, CLASS_NAMES = "infocensor.bare", "infocensor.classes"
# By vector, the shape of one row, if that has several axes.
SHAPES = "infocensor.shapes"

NAMELESS = re.compile(r"(Unnamed: \d+(\.\d+)?|__index_level_\d+__)?")
# A list as Python, NumPy, torch or PostgreSQL print one.
_PRINTED = re.compile(
    r"\s*(?:\w+\()?[\[{]((?:[-+.,()\[\]\s\deE]|np\.[a-z]++|nan|inf)+)[\]}](?:.*\))?\s*"
)
# As pgvector prints a binary vector. No amount has so many digits.
_BITS = re.compile(r"\s*(?:[bB]'|0b)?([01](?:[ ,]?[01]){15,})'?\s*")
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
        cure = suggest(name, frame.columns)
        if frame.attrs.get(BARE):
            cure = "A bare matrix has no names: save it and its labels with np.savez(z=…, sex=…)."
        raise InputError(f"{source} has no column '{name}'. {cure}")
    return matches[0]


def find_columns(frame: pd.DataFrame, name: str, source: str) -> list[str]:
    """That column, or name_0, name_1 and so on if it was a list column."""
    if name not in frame and f"{name}_0" in frame:
        return [c for c in frame.columns if re.fullmatch(rf"{re.escape(name)}_\d+", c)]
    return [find_column(frame, name, source)]


def check_size(source: str, size: int, limit: float, unit: str) -> None:
    if size > limit:
        cure = "Leave some out" if "columns" in unit else "Use a sample of it"
        raise InputError(f"{source} holds {size:,} {unit}, and the limit is {limit:,}. {cure}.")


def spread(name: str, matrix: np.ndarray) -> pd.DataFrame:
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
    frame = pd.DataFrame(matrix) if matrix.dtype.names else spread("z", matrix)
    frame.attrs[BARE] = not matrix.dtype.names
    return frame


def join_columns(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    frame = pd.concat(parts, axis=1)
    frame.attrs = dict(parts[0].attrs)
    frame.attrs[VECTORS] = tuple({name: 0 for p in parts for name in p.attrs.get(VECTORS, ())})
    if shapes := {name: shape for p in parts for name, shape in p.attrs.get(SHAPES, {}).items()}:
        frame.attrs[SHAPES] = shapes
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
        # Arrow gives a list of lists as an array of arrays.
        nested = isinstance(values, np.ndarray) and values.dtype == object and values.size
        if nested and isinstance(values.flat[0], np.ndarray):
            return np.stack(list(values))
        return np.asarray(values)
    except ValueError:
        raise InputError("The rows of the data differ in length.") from None


def from_arrays(arrays: Mapping[str, Any], source: str) -> pd.DataFrame:
    """A column for each array, or several for a matrix."""
    found = {str(name): as_array(values) for name, values in arrays.items()}
    if len(lengths := {array.shape[:1] for array in found.values()}) != 1 or () in lengths:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in found.items())
        raise InputError(f"{source}: every array needs one entry per row, but it holds {shapes}.")
    parts = [spread(n, a[:, 0] if a.shape[1:] == (1,) else a) for n, a in found.items()]
    return tidy_frame(join_columns(parts), source)


def _printed_vector(cell: object) -> np.ndarray | None:
    if not isinstance(cell, str):
        return None
    if bits := _BITS.fullmatch(cell):
        return np.frombuffer(re.sub("[ ,]", "", bits[1]).encode(), np.uint8) - 48.0
    return np.array(_ENTRY.findall(f[1]), float) if (f := _PRINTED.fullmatch(cell)) else None


def holds_printed_vectors(column: pd.Series) -> bool:
    first = next(iter(column.dropna()), None)
    return isinstance(first, str) and bool(_BITS.fullmatch(first) or _PRINTED.fullmatch(first))


def _scalars(column: pd.Series, verbatim: bool) -> pd.Series:
    """Whole numbers with gaps come as objects, so that long ids lose no digit."""
    kind = pd.api.types.infer_dtype(column) if column.dtype == object else None
    if kind == "floating" or (kind == "mixed-integer-float" and not verbatim):
        return column.astype(float)
    if kind in ("integer", "boolean"):
        # Not `convert_dtypes`, which goes through floats.
        exact = pd.array(column.tolist()) if column.hasnans else column.infer_objects().array
        return pd.Series(exact, column.index, name=column.name)
    return column


def _flat(column: pd.Series, source: str, verbatim: bool) -> pd.DataFrame:
    """Vectors become a column per entry, with NaN for a lost one. Tags and structs become text."""
    if isinstance(column.dtype, pd.ArrowDtype):
        plain = pa.array(column).to_pandas(integer_object_nulls=True)
        column = plain.set_axis(column.index).rename(column.name)
    name, first = str(column.name), next(iter(column.dropna()), None)
    printed = not verbatim and holds_printed_vectors(column)
    if not (printed or is_tensor(first) or isinstance(first, list | tuple | np.ndarray | dict)):
        return _scalars(column, verbatim).to_frame()
    if printed and column.str.contains(r"\.\.\.[,\s]", na=False).any():
        raise InputError(
            f"{source}: the vectors in '{name}' were printed with '...' for their middle, which is "
            "lost. Save them again as Parquet, or as lists with .tolist()."
        )
    parse: Any = _printed_vector if printed else as_array
    check_size(f"{source}: '{name}'", np.size(parse(first)), MAX_COLUMNS, "columns")
    cells = [parse(cell) for cell in column.dropna()]
    lengths = pd.Series([-1 if c is None else c.size for c in cells], column.dropna().index)
    if printed:
        lengths[column.dropna().str.fullmatch(r"\s*(\[\s*\]|NA|nan|NaN|null|NULL|None)?\s*")] = 0
    if (lengths > 0).any():
        width = lengths[lengths > 0].mode()[0]
        whole = [cell for cell, length in zip(cells, lengths, strict=True) if length == width]
        kind, odd = whole[0].dtype.kind, lengths.index[(lengths != width) & (lengths != 0)]
        if kind in "biuf" and not len(odd):
            # Bits as numbers, which can stand beside a gap.
            matrix = np.stack(whole).astype(np.uint8) if kind == "b" else np.stack(whole)
            return spread(name, matrix).set_axis(lengths.index[lengths > 0]).reindex(column.index)
        if printed and _BITS.fullmatch(str(first)):
            cure = "If they are bits, a spreadsheet may have dropped their leading zeros."
        elif kind == "f" and (not printed or "." in str(first)) and len(odd) < len(column) / 2:
            cure = "Mend that row."
        else:
            return column.map(str, na_action="ignore").to_frame()
        raise InputError(
            f"{source}, row {odd[0]}: '{name}' does not have {width} entries there, like the "
            f"others. {cure}"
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
    nested = [at for at, kind in enumerate(frame.dtypes) if kind.kind == "O"]
    nested += [at for at, kind in enumerate(frame.dtypes) if isinstance(kind, pd.ArrowDtype)]
    frame = frame.set_axis([n or f"Unnamed: {at}" for at, n in enumerate(frame.columns)], axis=1)
    parts, start = [], 0
    for at in sorted(set(nested)):
        parts += [frame.iloc[:, start:at]]
        parts += [_flat(frame.iloc[:, at], source, fold(frame.columns[at]) in verbatim)]
        start = at + 1
    flat = join_columns([*parts, frame.iloc[:, start:]])
    check_size(source, flat.shape[1], MAX_COLUMNS, "columns")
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


def _counts_rows(column: pd.Series) -> bool:
    """It may start again, where files were joined."""
    if column.dtype.kind not in "iuf":
        return False
    values = column.to_numpy(float, na_value=np.nan)
    restarts = values[1:][np.diff(values) != 1]
    return len(restarts) <= 0.05 * len(values) and bool(np.isin(restarts, (0, 1)).all())


def without_row_counters(frame: pd.DataFrame) -> pd.DataFrame:
    """Of the columns with no name, only those go that are empty or merely count the rows."""
    nameless = (frame[name] for name in frame.columns if NAMELESS.fullmatch(name))
    return frame.drop(columns=[c.name for c in nameless if c.isna().all() or _counts_rows(c)])
