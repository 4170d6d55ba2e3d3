"""The types that a column may hold, and how such columns are flattened into a table of scalars.

A column holds single values, vectors or structs. A vector x becomes the columns x_0, x_1, …, and a
struct x becomes x.a, x.b, …. Anything else is refused: nothing is turned into text to make it fit.
"""

import ast
import datetime
import enum
import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from infocensor.support.errors import InputError
from infocensor.tables.frames import (
    MAX_CELLS,
    MAX_COLUMNS,
    Use,
    as_array,
    check_size,
    every_column,
    fold,
    join_columns,
    refuse_repeated_names,
    spread,
)
from infocensor.tables.values import MISSING
from infocensor.tables.vectors import (
    SAVE_DENSE,
    as_vector,
    is_array,
    is_printed_vector,
    parse_printed_vector,
    unwrap,
)

SINGLE_VALUES = (
    *(str, bytes, Real, Decimal, np.bool_),
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64, pd.Period),
    *(uuid.UUID, enum.Enum, pd.Interval, os.PathLike),
)
# With these options, Arrow keeps large integers exact beside a null, and converts a map to a dict.
TO_PANDAS: dict[str, Any] = {"integer_object_nulls": True, "maps_as_pydicts": "lossy"}
MAX_DEPTH = 16
# Objects of numbers with more keys than this, most of which each row lacks, are sparse vectors.
MAX_OPTIONAL_FIELDS = 32

_EMPTY_TEXTS = {*MISSING, "None", "[]"}
# The start of an object, of a list of objects, or of a list of numbers in quotes.
_PRINTED_OBJECT = re.compile(r"""\s*(\{|\[\s*(\{|["']-?\d))""")


def _map_cells(function: Callable[[Any], Any], cells: pd.Series, source: str) -> pd.Series:
    """Applies the function to each cell, and adds the cell's place to any error."""
    results = np.empty(len(cells), object)
    for position, cell in enumerate(cells.tolist()):
        try:
            results[position] = function(cell)
        except InputError as error:
            place = f"{source}, row {cells.index[position]}"
            raise InputError(f"{place}: '{cells.name}' cannot be read: {error}") from None
    return pd.Series(results, cells.index, object, cells.name)


def _first_text(column: pd.Series) -> str:
    """Returns the first non-empty cell if it is a string, and otherwise the empty string."""
    for cell in column.dropna():
        if not isinstance(cell, str):
            break
        if cell.strip() not in _EMPTY_TEXTS:
            return cell
    return ""


def _filled_texts(column: pd.Series) -> pd.Series:
    """Returns the cells as strings, without those that are empty or stand for a missing value."""
    texts = column.dropna().astype(str)
    return texts[~texts.str.strip().isin(_EMPTY_TEXTS)]


def holds_printed_vectors(column: pd.Series) -> bool:
    """Returns whether the first non-empty cell is a vector written as text."""
    return is_printed_vector(_first_text(column))


def _holds_only_empty_lists(column: pd.Series) -> bool:
    """Returns whether the column starts with the text "[]" and holds only empty cells."""
    cells = column.dropna()
    first = next(iter(cells), None)
    return isinstance(first, str) and first == "[]" and _filled_texts(cells).empty


def _parse_object(text: str) -> Any:
    """Parses JSON, or a dict as pandas prints one into a CSV file."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text.strip())


def parse_printed_objects(column: pd.Series) -> pd.Series:
    """Parses a text column whose cells are all dicts or lists. Any other is returned unchanged."""
    if not _PRINTED_OBJECT.match(_first_text(column)):
        return column
    try:
        objects = _map_cells(_parse_object, _filled_texts(column), "")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return column
    if not all(isinstance(cell, dict | list) for cell in objects):
        return column
    return objects.reindex(column.index)


def _single_value(cell: Any, verbatim: bool) -> Any:
    """Returns the cell as a scalar, or raises an error that says what it holds."""
    if isinstance(cell, SINGLE_VALUES):
        return cell
    if getattr(cell, "ndim", None) == 0 and isinstance(cell.item(), SINGLE_VALUES):
        return cell.item()
    if is_array(cell) or isinstance(cell, Mapping | set | frozenset):
        raise InputError(
            "it holds several values here, where one is needed. Give each tag or field a column "
            "of its own."
        )
    # An id or a label may be of a library's own class, such as MongoDB's ObjectId.
    if verbatim and any("__str__" in vars(kind) for kind in type(cell).__mro__[:-1]):
        return cell
    raise InputError(
        f"it holds a {type(cell).__name__}. Give numbers, texts, dates, lists of numbers or "
        "structs."
    )


def single_values(column: pd.Series, source: str, *, verbatim: bool) -> pd.Series:
    """Returns a column of scalars, with a numeric dtype if they are numbers.

    A cell with several values is refused. `verbatim` marks ids and labels: their integers are not
    converted to floats, and they may be of any class that defines `__str__`.
    """
    if column.dtype != object:
        return column
    cells = column.dropna()
    if not all(issubclass(kind, SINGLE_VALUES) for kind in set(map(type, cells.tolist()))):
        cells = _map_cells(lambda cell: _single_value(cell, verbatim), cells, source)
        column = cells.reindex(column.index)
    kind = pd.api.types.infer_dtype(column)
    if kind == "floating" or (kind == "mixed-integer-float" and not verbatim):
        return column.astype(float)
    if kind in ("integer", "boolean"):
        # `convert_dtypes` would go through floats, and so round long ids.
        exact = pd.array(column.tolist()) if column.hasnans else column.infer_objects().array
        return pd.Series(exact, column.index, name=column.name)
    return column


def _vector_columns(vectors: pd.Series, rows: pd.Index, source: str) -> pd.DataFrame:
    """Returns a column for each entry. A row with no vector, or an empty one, gets NaN."""
    name = str(vectors.name)
    vectors = vectors.loc[[vector.size > 0 for vector in vectors]]
    if vectors.empty:
        return pd.DataFrame({name: np.nan}, rows)
    shapes = [vector.shape for vector in vectors]
    ((common, count),) = Counter(shapes).most_common(1)
    if count < len(shapes):
        row = next(row for row, shape in zip(vectors.index, shapes, strict=True) if shape != common)
        fix = "Correct that row."
        if count < 0.9 * len(shapes):
            fix = f"If these are tags, give each a column. If they are sparse vectors: {SAVE_DENSE}"
        raise InputError(
            f"{source}, row {row}: '{name}' does not have {' × '.join(map(str, common))} entries "
            f"there, like the others. {fix}"
        )
    matrix = np.stack(vectors.tolist())
    if matrix.dtype == bool:
        matrix = matrix.astype(np.uint8)
    return spread(name, matrix).set_axis(vectors.index).reindex(rows)


def _struct_fields(structs: pd.Series, rows: pd.Index, source: str) -> pd.DataFrame:
    """Returns a column for each field of the structs, one level deep."""
    name, keys = str(structs.name), Counter(key for struct in structs for key in struct)
    mostly_absent = keys.total() < len(keys) * len(structs) / 2
    numbered = bool(keys) and all(str(key).isdecimal() for key in keys)
    if numbered or (mostly_absent and len(keys) > MAX_OPTIONAL_FIELDS):
        values = (value for struct in structs for value in struct.values())
        if all(isinstance(value, Real | Decimal) for value in values):
            raise InputError(
                f"{source}: '{name}' holds sparse vectors that do not state their size. "
                f"{SAVE_DENSE}"
            )
    check_size(f"{source}: '{name}'", len(keys), MAX_COLUMNS, "columns")
    check_size(f"{source}: '{name}'", len(keys) * len(rows), MAX_CELLS, "values")
    if not keys:
        return pd.DataFrame({name: np.nan}, rows)
    # json_normalize is avoided, since it turns integers beside a missing value into floats.
    fields = pd.DataFrame(structs.tolist(), structs.index, dtype=object)
    return fields.add_prefix(f"{name}.").reindex(rows)


def _read_nested(cell: Any) -> Any:
    """Returns a cell without its wrappers, and as an array of numbers if it is a list."""
    cell = unwrap(cell)
    return as_vector(cell) if is_array(cell) else cell


def _flat_columns(
    column: pd.Series, source: str, verbatim: set[str], needed: Use, depth: int
) -> pd.DataFrame:
    """Flattens one column into columns of scalars.

    `verbatim` holds the folded names of the columns whose texts must not be parsed.
    """
    name, rows = str(column.name), column.index
    if column.dtype.kind == "c":
        raise InputError(f"{source}: '{name}' holds complex numbers. Give each part a column.")
    if isinstance(column.dtype, pd.ArrowDtype):
        column = pa.array(column).to_pandas(**TO_PANDAS).set_axis(rows).rename(name)
    if fold(name) not in verbatim:
        if holds_printed_vectors(column) or _holds_only_empty_lists(column):
            vectors = _map_cells(parse_printed_vector, _filled_texts(column), source)
            return _vector_columns(vectors, rows, source)
        column = parse_printed_objects(column)
    if column.dtype != object:
        return column.to_frame()

    cells = column.dropna()
    if not all(issubclass(kind, SINGLE_VALUES) for kind in set(map(type, cells.tolist()))):
        if len(cells):
            size = np.size(_map_cells(_read_nested, cells.iloc[:1], source).iloc[0])
            check_size(f"{source}: '{name}'", size, MAX_COLUMNS, "columns")
            check_size(f"{source}: '{name}'", size * len(rows), MAX_CELLS, "values")
        cells = _map_cells(_read_nested, cells, source).dropna()
        if len(cells) and all(map(is_array, cells.tolist())):
            return _vector_columns(cells, rows, source)
        if len(cells) and all(isinstance(cell, Mapping) for cell in cells.tolist()):
            if depth == MAX_DEPTH:
                raise InputError(f"{source}: '{name}' is nested over {MAX_DEPTH} levels deep.")
            return _flatten(
                _struct_fields(cells, rows, source), source, verbatim, needed, depth + 1
            )
        _refuse_mixture(cells, source)
        column = cells.reindex(rows)
    return single_values(column, source, verbatim=fold(name) in verbatim).to_frame()


def _refuse_mixture(cells: pd.Series, source: str) -> None:
    """Refuses a column whose rows differ in whether they hold a vector, a struct or one value."""

    def kind_of(cell: Any) -> str:
        if is_array(cell):
            return "a list"
        return "a struct" if isinstance(cell, Mapping) else "a single value"

    kinds = _map_cells(kind_of, cells, source).drop_duplicates()
    if len(kinds) > 1:
        raise InputError(
            f"{source}: '{cells.name}' holds {kinds.iloc[0]} in row {kinds.index[0]} and "
            f"{kinds.iloc[1]} in row {kinds.index[1]}. Give it one type, with null for a missing "
            "value."
        )


def _lone_texts(column: pd.Series) -> pd.Series | bool:
    """Returns the strings of a column of one-string lists, which may be ids, or else False."""

    def is_lone(cell: Any) -> bool:
        return (
            is_array(cell)
            and getattr(cell, "ndim", 1) == 1
            and len(cell) == 1
            and isinstance(cell[0], str)
        )

    cells = column.dropna()
    return cells.map(itemgetter(0)) if len(cells) and all(map(is_lone, cells)) else False


def _flatten(
    frame: pd.DataFrame, source: str, verbatim: set[str], needed: Use, depth: int
) -> pd.DataFrame:
    """Flattens each column of a table, or each field of a struct that is nested `depth` deep."""
    parts, start = [], 0
    for at, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biufmM" and not isinstance(dtype, pd.ArrowDtype):
            continue
        column = frame.iloc[:, at]
        try:
            flat = _flat_columns(column, source, verbatim, needed, depth)
        except InputError:
            if needed(str(column.name)):
                raise
            flat = pd.DataFrame({column.name: _lone_texts(column)}, frame.index)
        parts += [frame.iloc[:, start:at], flat]
        start = at + 1
    return join_columns([*parts, frame.iloc[:, start:]])


def flatten(
    frame: pd.DataFrame, source: str, text: Sequence[str] = (), needed: Use = every_column
) -> pd.DataFrame:
    """Returns the table with a column for each entry of a vector and each field of a struct.

    Texts in the columns named in `text` stay as they were typed. A column that cannot be read is an
    error if it is `needed`, and is otherwise filled with False.
    """
    frame = frame.set_axis([n or f"Unnamed: {at}" for at, n in enumerate(frame.columns)], axis=1)
    flat = _flatten(frame, source, set(map(fold, text)), needed, 0)
    check_size(source, flat.shape[1], MAX_COLUMNS, "columns")
    refuse_repeated_names(list(flat.columns), source)
    return flat


def tidy_frame(
    frame: pd.DataFrame,
    source: str,
    first_row: int = 1,
    text: Sequence[str] = (),
    needed: Use = every_column,
) -> pd.DataFrame:
    """Flattens a data frame. A named index becomes columns, and rows are numbered for messages."""
    levels = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    frame = frame.set_axis(
        ["_".join(filter(None, map(str, parts))).strip() for parts in levels], axis=1
    )
    frame = frame.reset_index([n for n in frame.index.names if n is not None and n not in frame])
    frame = frame.set_axis(pd.RangeIndex(first_row, first_row + len(frame)))
    return flatten(frame, source, text, needed)


def _as_column(values: Any) -> np.ndarray:
    """Returns an array with an entry for each row, even if the rows differ in length."""
    if isinstance(values, list | tuple) and any(isinstance(value, str) for value in values):
        # NumPy would turn the numbers beside a text into texts.
        return np.fromiter(values, object)
    try:
        return as_array(values)
    except InputError:
        if isinstance(values, list | tuple):
            return np.fromiter(values, object)
        raise


def from_arrays(
    arrays: Mapping[str, Any], source: str, text: Sequence[str] = (), needed: Use = every_column
) -> pd.DataFrame:
    """Returns a table with a column for each array, or several for a matrix of numbers."""
    columns = {str(name): _as_column(values) for name, values in arrays.items()}
    if len(lengths := {array.shape[:1] for array in columns.values()}) != 1 or () in lengths:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in columns.items())
        raise InputError(f"{source}: every array needs one entry per row, but it holds {shapes}.")
    parts = []
    for name, array in columns.items():
        if array.shape[1:] == (1,):
            array = array[:, 0]
        elif array.ndim > 1 and array.dtype.kind not in "biuf":
            array = np.fromiter(array, object)
        parts.append(spread(name, array))
    return tidy_frame(join_columns(parts), source, text=text, needed=needed)
