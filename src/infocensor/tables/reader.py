"""Reads a user's table, from files or from a Python object. Every command goes through here."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from typing import Any
from xml.etree.ElementTree import ParseError

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa

from infocensor.support.errors import InputError
from infocensor.tables.column_types import TO_PANDAS, from_arrays, single_values, tidy_frame
from infocensor.tables.formats import Contents, contents_of
from infocensor.tables.frames import (
    CLASS_NAMES,
    DECIMAL_MARKS,
    ENCODER_HASH,
    MAX_CELLS,
    NAMELESS,
    VECTORS,
    Use,
    as_array,
    check_size,
    from_matrix,
    without_row_counters,
)
from infocensor.tables.request import Request
from infocensor.tables.shards import Shard, Source, is_source, shards_of, source_name

# The limit on the uncompressed size of a table that must fit in memory.
MAX_TEXT_BYTES = 2 << 30

# The errors that the parsers raise for a damaged or truncated file.
_DAMAGE = (
    pa.ArrowException,
    zipfile.BadZipFile,
    BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    ParseError,
    EOFError,
)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    """Turns the errors of reading a file into an `InputError` that says what to do."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{source} does not fit in memory. Leave columns out, or use a sample."
        ) from None
    except UnicodeError as error:
        raise InputError(
            f"{source} mixes encodings, or is cut short ({error}). Save it again, as UTF-8."
        ) from None
    except _DAMAGE as error:
        raise InputError(f"{source} is damaged or cut short ({error}). Save it again.") from None


@contextmanager
def _opened(shard: Shard, request: Request) -> Iterator[Contents]:
    """Opens a shard and yields its contents, with readable errors."""
    with _explained(shard.name), shard.open() as file:
        yield contents_of(shard, file, request)


def _has_parts(name: str, columns: Collection[str]) -> bool:
    """Returns whether the columns include entries or fields of a vector or struct of this name."""
    return f"{name}_0" in columns or any(column.startswith(f"{name}.") for column in columns)


def _with_earlier_columns(chunk: pd.DataFrame, earlier: dict[str, None]) -> pd.DataFrame:
    """Returns the chunk with the columns that only earlier chunks of its file had.

    JSON leaves missing values out, so a chunk may lack a column. `earlier` is updated in place.
    """
    lacking = [name for name in earlier if name not in chunk]
    earlier |= dict.fromkeys(chunk.columns)
    lacking = [name for name in lacking if not _has_parts(name, earlier)]
    return chunk.reindex(columns=[*chunk.columns, *lacking]) if lacking else chunk


def _refuse_unlike(first: pd.DataFrame, later: pd.DataFrame, names: str, use: Use) -> None:
    """Refuses two shards that differ in their used columns, their encoder or their class names."""
    unshared = set(first.columns.symmetric_difference(later.columns))
    # A vector or a struct that is missing throughout has no entries or fields.
    stems = tuple(name for name in unshared if _has_parts(name, unshared))
    parts = tuple(stem + separator for stem in stems for separator in "_.")
    unshared = {
        n for n in unshared - set(stems) if not (n.startswith(parts) or NAMELESS.fullmatch(n))
    }
    listed = sorted(name for name in unshared if use(name) and use(re.sub(r"_\d+$", "", name)))
    if listed:
        ellipsis = ", …" if len(listed) > 5 else ""
        reason = f"{', '.join(listed[:5])}{ellipsis} is in only one of them"
    elif first.attrs.get(ENCODER_HASH) != later.attrs.get(ENCODER_HASH):
        reason = "different models encoded them"
    elif first.attrs.get(CLASS_NAMES) != later.attrs.get(CLASS_NAMES):
        reason = "they name their classes differently"
    else:
        return
    raise InputError(f"{names} are not shards of one table: {reason}. Correct one, or move it.")


def _chunks(shards: Sequence[Shard], request: Request) -> Iterator[pd.DataFrame]:
    """Yields the chunks of all shards, with their partition columns and running row numbers."""
    first, last_row = None, 0
    for shard in shards:
        offset, partition, earlier = last_row, shard.partition(), dict[str, None]()
        with _opened(shard, request) as contents:
            for number, chunk in enumerate(filter(len, contents.chunks)):
                chunk = _with_earlier_columns(chunk, earlier)
                if added := {n: value for n, value in partition.items() if n not in chunk}:
                    attrs, columns = chunk.attrs, pd.DataFrame(added, chunk.index)
                    chunk = pd.concat([chunk, columns], axis=1)
                    chunk.attrs = attrs
                if first is None:
                    first = (shard.name, chunk.iloc[:0].copy())
                if number == 0:
                    _refuse_unlike(first[1], chunk, f"{first[0]} and {shard.name}", request.use)
                yield chunk.set_axis(chunk.index + offset)
                last_row = offset + chunk.index[-1]


def read_chunks(source: Source, **options: Any) -> Iterator[pd.DataFrame]:
    """Yields the table in chunks of bounded size. The options are those of `Request`.

    An .npz file comes as one chunk.
    """
    return _chunks(shards_of(source), Request(**options))


def read_shards(shards: Sequence[Shard], source: str, **options: Any) -> pd.DataFrame:
    """Returns the whole table, if it is within the limits. The options are those of `Request`."""
    request, values, size = Request(limit=MAX_TEXT_BYTES, **options), 0, 0
    for shard in shards:
        with _opened(shard, request) as contents:
            size += contents.unpacked
            values += contents.values
            check_size(source, size, MAX_TEXT_BYTES, "bytes or more")
            check_size(source, values, MAX_CELLS, "values or more")
    chunks, values = [], 0
    for chunk in _chunks(shards, request):
        chunks.append(chunk)
        values += chunk.size
        check_size(source, values, MAX_CELLS, "values or more")
    if not values:
        raise InputError(f"{source} has no rows of data.")
    # Joined with chunks of another type, integers would become floats, and long ids lose digits.
    kinds = pd.DataFrame([chunk.dtypes for chunk in chunks]).map(lambda t: getattr(t, "kind", "O"))
    mixed = {
        n: object
        for n, column_kinds in kinds.items()
        if n in request.text and len(set(column_kinds)) > 1
    }
    chunks = [chunk.astype({n: object for n in mixed if n in chunk}) for chunk in chunks]
    with _explained(source):
        table = pd.concat(chunks)
    vectors = tuple({name: 0 for chunk in chunks for name in chunk.attrs.get(VECTORS, ())})
    table.attrs = chunks[0].attrs | {VECTORS: vectors}
    # A vector or a struct that is null throughout one chunk leaves an empty column of its name.
    partial = set(table.columns).difference(set.intersection(*(set(c.columns) for c in chunks)))
    stems = (name for name in table.columns if name in partial and _has_parts(name, partial))
    empty = [name for name in stems if table[name].isna().all()]
    return without_row_counters(table.drop(columns=empty))


def read_table(source: Source, **options: Any) -> pd.DataFrame:
    """Returns the whole table at a path, glob or URL. The options are those of `Request`."""
    return read_shards(shards_of(source), source_name(source), **options)


def as_pandas(data: Any) -> Any:
    """Converts any library's data frame to pandas. Anything else is returned unchanged."""
    if isinstance(data, pd.DataFrame):
        return data
    wrapped = narwhals.from_native(data, pass_through=True)
    if isinstance(wrapped, narwhals.LazyFrame):
        wrapped = wrapped.collect()
    is_frame = isinstance(wrapped, narwhals.DataFrame)
    return wrapped.to_arrow().to_pandas(**TO_PANDAS) if is_frame else data


def as_table(data: Any, **options: Any) -> pd.DataFrame:
    """Returns a file, frame or array as a flat table. The options are those of `Request`."""
    if is_source(data):
        return read_table(data, **options)
    request = Request(**options)
    if isinstance(data, Mapping):
        table = from_arrays(data, "the data", request.text, request.needed)
    else:
        is_records = isinstance(data, list | tuple) and data and isinstance(data[0], Mapping)
        data = pd.DataFrame(data) if is_records else as_pandas(data)
        values = data if isinstance(data, pd.DataFrame) else as_array(data)
        if not values.ndim or not values.size:
            raise InputError("The data is empty, or is not a path, data frame, array or tensor.")
        check_size("the data", values.size, MAX_CELLS, "values")
        frame = from_matrix(values) if isinstance(values, np.ndarray) else values
        table = tidy_frame(frame, "the data", text=request.text, needed=request.needed)
        table = without_row_counters(table)
    table.attrs[DECIMAL_MARKS] = {"": request.decimal}
    return table


def aligned(values: Any, name: str, data: Any, rows: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns one value for each row of `data`, and a second ordering if the pairing is ambiguous.

    A series is paired with a frame by their indexes. An index that only counts the rows may have
    replaced the original one, as when a frame is made from an array. The values may then be meant
    by index or by position, so both orderings are returned, the likelier first.
    """
    try:
        labels = as_array(values)
    except InputError:
        labels = np.fromiter(values, object)
    if labels.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"'{name}' has shape {labels.shape}, but {source_name(data)} has {rows:,} rows."
        )
    labels, positions = labels.ravel(), pd.RangeIndex(rows)
    if labels.dtype == object:
        single_values(pd.Series(labels, positions + 1, object, name), "the data", verbatim=True)
    if not isinstance(values, pd.Series | pd.DataFrame):
        return labels, None
    indexed = isinstance(data, pd.Series | pd.DataFrame)
    index, data_index = values.index, data.index if indexed else positions
    if index.equals(data_index):
        return labels, None
    if indexed and index.is_unique and data_index.is_unique and data_index.isin(index).all():
        is_ambiguous = data_index.equals(positions) or index.equals(positions)
        return labels[index.get_indexer(data_index)], labels if is_ambiguous else None
    if index.equals(positions) or (data_index.equals(positions) and index.is_monotonic_increasing):
        return labels, None
    if data_index.equals(positions):
        order = index.astype(str).argsort() if index.dtype == object else index.argsort()
        return labels, labels[order]
    raise InputError(
        f"The index of '{name}' does not match the data's, so their rows cannot be paired. Give "
        "both one index, or pass .to_numpy() if they are in the same order."
    )


def order_warning(name: str) -> str:
    """Returns the warning for labels that `aligned` can pair with the rows in two ways."""
    return (
        f"The index of '{name}' is in another order than the data's rows. Pairing them by index "
        "and by position gives different leaks: put the labels in the rows' order, and pass them "
        "with .to_numpy()."
    )
