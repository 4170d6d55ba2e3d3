"""The one reader of users' tables: Parquet, CSV or TSV, JSON lines, and NumPy's .npz.

A frame's index is the row's number in the file, counted from 1 under the header, for messages.
A column that `use` turns down costs no memory: it comes as False throughout.
"""

import io
import json
import lzma
import math
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from gzip import BadGzipFile
from itertools import chain, pairwise, zip_longest
from pathlib import Path
from typing import IO, Any, cast

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.support.errors import InputError
from infocensor.tables.frames import (
    MAX_CELLS,
    NAMELESS,
    check_size,
    flatten,
    fold,
    from_arrays,
    refuse_repeated_names,
    tidy_frame,
)
from infocensor.tables.layout import MAX_COLUMNS, Layout, detect_layout
from infocensor.tables.numbers import DecimalMark, holds_codes, may_be_codes, to_numbers
from infocensor.tables.stray_rows import check_header, records_only

# Unpacked, for a table that must fit in memory.
MAX_TEXT_BYTES = 2 << 30
CHUNK_CELLS, CHUNK_BYTES = 4_000_000, 64 << 20
# In a frame's `attrs`, if its file does not tell text from numbers.
UNTYPED = "infocensor.untyped"

Use = Callable[[str], bool]

_DAMAGE = (
    pa.ArrowException,
    zipfile.BadZipFile,
    BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    UnicodeError,
)
_PACKINGS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz"}


def _every(name: str) -> bool:
    return True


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


def _rows(file: IO[bytes], layout: Layout, source: str, **options: Any) -> Iterator[pd.DataFrame]:
    lines, width = io.TextIOWrapper(file, encoding=layout.encoding), len(layout.names)
    for _ in range(layout.header_lines):
        lines.readline()
    # Only empty cells are gaps: a row that says NA throughout is a record, not a blank line.
    options |= {"na_values": [""], "keep_default_na": False, "skip_blank_lines": False}
    options |= {
        "names": range(width),
        "index_col": False,
        "skipinitialspace": True,
        "low_memory": False,
    }
    size = max(1, min(CHUNK_CELLS // width, CHUNK_BYTES // layout.line_bytes))
    try:
        chunks = pd.read_csv(lines, sep=layout.delimiter, chunksize=size, **options)
        while True:
            # Pandas only warns when it would cut a long first row short.
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                if (chunk := next(chunks, None)) is None:
                    return
            named = [at for at, name in enumerate(layout.names) if not NAMELESS.fullmatch(name)]
            yield chunk.set_axis(chunk.index + 1).dropna(how="all", subset=named)
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        detail = re.sub(
            r"(?<=line )\d+", lambda n: str(int(n[0]) + layout.header_lines), str(error)
        )
        raise InputError(
            f"{source} has a malformed row ({detail.split('error: ')[-1].strip()}). "
            "Quote values that hold the delimiter, and close every quote."
        ) from None
    finally:
        lines.close()


def text_chunks(
    file: IO[bytes],
    source: str,
    text: Sequence[str],
    decimal: DecimalMark | None,
    use: Use = _every,
    limit: float = math.inf,
) -> Iterator[pd.DataFrame]:
    """A delimited file in pieces. Columns named in `text`, and codes like 03736, stay as typed."""
    layout = detect_layout(file, source, text, limit)
    check_header(layout, text, source)
    mark, asked = decimal or layout.decimal, set(map(fold, text))
    # Where semicolons are in use, 1.234 is as likely to be a whole number.
    doubt = mark is None and layout.delimiter == ";"
    verbatim = {at for at, name in enumerate(layout.names) if fold(name) in asked}
    columns = enumerate(zip_longest(*layout.sample, fillvalue=""))
    coded = {at for at, cells in columns if may_be_codes(cells)}
    types = "str" if doubt else dict.fromkeys(verbatim | coded, "str")
    chunks = filter(len, _rows(file, layout, source, decimal=mark or ".", dtype=types))
    for number, (chunk, later) in enumerate(pairwise(chain(chunks, [None]))):
        assert chunk is not None
        chunk = records_only(chunk, layout, source, first=not number, last=later is None)
        typed: dict[str, Any] = {}
        for at, name in enumerate(layout.names):
            column = chunk[at].rename(name)
            if not use(name):
                typed[name] = False
            elif at in verbatim or pd.api.types.is_numeric_dtype(column) or holds_codes(column):
                typed[name] = column
            else:
                numbers = to_numbers(column, mark, source, doubt_points=doubt)
                typed[name] = column if numbers is None else numbers
        frame = flatten(pd.DataFrame(typed, chunk.index), source, text)
        frame.attrs[UNTYPED] = True
        yield frame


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
    use: Use = _every,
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
    path: Path, *, text: Sequence[str] = (), decimal: DecimalMark | None = None, use: Use = _every
) -> pd.DataFrame:
    """The whole table, within the size limits."""
    return join_chunks(
        read_chunks(path, text=text, decimal=decimal, limited=True, use=use), str(path)
    )
