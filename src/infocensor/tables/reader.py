"""The one reader of users' tables: a file, or whatever a caller holds in Python.

A frame's index is the row's number in the file, counted from 1 under the header, for messages.
A column that `use` turns down costs no memory: it comes as False throughout.
"""

import io
import json
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from gzip import BadGzipFile
from pathlib import Path
from typing import IO, Any, cast

import fsspec
import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.support.errors import InputError
from infocensor.tables.delimited import (
    CHUNK_BYTES,
    CHUNK_CELLS,
    MAX_COLUMNS,
    Use,
    every_column,
    text_chunks,
)
from infocensor.tables.frames import (
    MAX_CELLS,
    as_array,
    check_size,
    from_arrays,
    refuse_repeated_names,
    spread,
    tidy_frame,
)
from infocensor.tables.values import DecimalMark

# Unpacked, for a table that must fit in memory.
MAX_TEXT_BYTES = 2 << 30

_DAMAGE = (
    pa.ArrowException,
    zipfile.BadZipFile,
    BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
)
_PACKINGS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz"}


def _parquet_chunks(
    path: Path, limited: bool, text: Sequence[str], use: Use
) -> Iterator[pd.DataFrame]:
    meta, source = pq.read_metadata(path), str(path)
    check_size(source, meta.num_columns, MAX_COLUMNS, "columns")
    schema = meta.schema.to_arrow_schema()
    refuse_repeated_names(schema.names, source)
    unused = {name for name in schema.names if not use(name)}
    groups = map(meta.row_group, range(meta.num_row_groups))
    parts = [group.column(at) for group in groups for at in range(meta.num_columns)]
    parts = [p for p in parts if p.path_in_schema.partition(".list.")[0] not in unused]
    cells, size = sum(p.num_values for p in parts), sum(p.total_uncompressed_size for p in parts)
    if limited:
        check_size(source, cells, MAX_CELLS, "values")
        check_size(source, size, MAX_TEXT_BYTES, "bytes")
    # A text that repeats is stored once, and must not be unpacked once for each row.
    texts = [f.name for f in schema if f.type in (pa.string(), pa.large_string())]
    # Buffered, since one row group can be larger than memory.
    file = pq.ParquetFile(
        path, metadata=meta, read_dictionary=texts, pre_buffer=False, buffer_size=1 << 16
    )
    rows = int(meta.num_rows / max(cells / CHUNK_CELLS, size / CHUNK_BYTES, 1)) or 1
    # Pandas stores consecutive ids as a range, which a part of the file would lose.
    indexes = (schema.pandas_metadata or {}).get("index_columns", ())
    ranges = {
        i["name"]: range(i["start"], i["stop"], i["step"]) for i in indexes if isinstance(i, dict)
    }
    start = 0
    for batch in file.iter_batches(rows, columns=[n for n in schema.names if n not in unused]):
        frame = batch.to_pandas(integer_object_nulls=True, ignore_metadata=True)
        frame = frame.astype({name: object for name in texts if name in frame})
        ids = {
            n: r[start : start + len(frame)]
            for n, r in ranges.items()
            if n and n not in frame and len(r) == meta.num_rows
        }
        others = pd.DataFrame(dict.fromkeys(unused, False) | ids, frame.index)
        frame = pd.concat([frame, others], axis=1)
        frame.attrs = json.loads((schema.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
        yield tidy_frame(frame, source, start + 1, text)
        start += len(batch)


def _npz_frame(path: Path) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        check_size(str(path), sum(m.file_size for m in archive.infolist()), 8 * MAX_CELLS, "bytes")
    try:
        with np.load(path, allow_pickle=False) as stored:
            return from_arrays({n: array for n, array in stored.items() if array.ndim}, str(path))
    except InputError:
        raise
    except ValueError:
        raise InputError(
            f"{path} holds Python objects, which are never unpickled. Save text labels as "
            "labels.astype(str)."
        ) from None


def _json_chunks(
    file: IO[bytes], source: str, text: Sequence[str], use: Use
) -> Iterator[pd.DataFrame]:
    start, exact = (
        1,
        {"dtype": False, "convert_dates": False, "convert_axes": False, "precise_float": True},
    )
    while lines := file.readlines(CHUNK_BYTES):
        try:
            frame = pd.read_json(
                io.StringIO(b"".join(lines).decode("utf-8-sig")), lines=True, **exact
            )  # type: ignore[call-overload]
        except (ValueError, AttributeError) as error:
            raise InputError(f"{source} needs one JSON object on each line ({error}).") from None
        yield tidy_frame(
            frame.assign(**{n: False for n in frame if not use(str(n))}), source, start, text
        )
        start += len(frame)


def _open_text(path: Path, limit: float, stack: ExitStack) -> IO[bytes]:
    file = stack.enter_context(path.open("rb"))
    start, size = file.peek(8), path.stat().st_size
    packing = next((name for magic, name in _PACKINGS.items() if start.startswith(magic)), None)
    if packing == "gzip":
        # Its last bytes give the unpacked size, modulo 4 GiB. A file cut short has others there.
        stated = int.from_bytes(os.pread(file.fileno(), 4, max(0, size - 4)), "little")
        size = stated if stated < 1100 * size else size
    elif start.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(file))
        tables = [
            m for m in archive.infolist() if re.search(r"(^|/)[^./][^/]*\.[ct]sv$", m.filename)
        ]
        if len(tables) != 1:
            raise InputError(
                f"{path} is a workbook, or an archive without exactly one table. Save the table "
                "as CSV or Parquet."
            )
        file, size = cast(Any, stack.enter_context(archive.open(tables[0]))), tables[0].file_size
    check_size(str(path), size, limit, "bytes")
    return cast(IO[bytes], stack.enter_context(fsspec.compression.compr[packing](file, mode="rb")))


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")


def read_chunks(
    path: Path,
    *,
    text: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    limited: bool = False,
    use: Use = every_column,
) -> Iterator[pd.DataFrame]:
    """The table in pieces of bounded size. An .npz file comes as one piece."""
    if not path.is_file():
        raise InputError(
            f"{path} is not a file. Give a Parquet, CSV, TSV, JSON lines or .npz table."
        )
    limit, stack = MAX_TEXT_BYTES if limited else math.inf, ExitStack()
    try:
        if is_parquet(path):
            yield from _parquet_chunks(path, limited, text, use)
        elif path.suffix.lower() == ".npz":
            yield _npz_frame(path)
        elif re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", path.name, re.I):
            yield from _json_chunks(_open_text(path, limit, stack), str(path), text, use)
        else:
            yield from text_chunks(
                _open_text(path, limit, stack), str(path), text, decimal, use, limit
            )
    except MemoryError:
        raise InputError(
            f"{path} does not fit in memory. Leave columns out, or use a sample."
        ) from None
    except UnicodeError as error:
        raise InputError(
            f"{path} mixes encodings, or is cut short ({error}). Save it again, as UTF-8."
        ) from None
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Save it again.") from None
    finally:
        stack.close()


def join_chunks(chunks: Iterator[pd.DataFrame], source: str) -> pd.DataFrame:
    kept, cells = [], 0
    for chunk in chunks:
        kept.append(chunk)
        check_size(source, cells := cells + chunk.size, MAX_CELLS, "values or more")
    if not cells:
        raise InputError(f"{source} has no rows of data.")
    return pd.concat(kept)


def read_table(
    path: Path,
    *,
    text: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    use: Use = every_column,
) -> pd.DataFrame:
    """The whole table, within the size limits."""
    return join_chunks(
        read_chunks(path, text=text, decimal=decimal, limited=True, use=use), str(path)
    )


def source_name(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def as_pandas(data: Any) -> Any:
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
    data = as_pandas(data)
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
    index, wanted = values.index, data.index if indexed else counting
    if index.equals(wanted):
        return labels, None
    if indexed and index.is_unique and wanted.is_unique and wanted.isin(index).all():
        in_doubt = wanted.equals(counting) or index.equals(counting)
        return labels[index.get_indexer(wanted)], labels if in_doubt else None
    if index.equals(counting) or (wanted.equals(counting) and index.is_monotonic_increasing):
        return labels, None
    if wanted.equals(counting):
        return labels, labels[
            index.astype(str).argsort() if index.dtype == object else index.argsort()
        ]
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
