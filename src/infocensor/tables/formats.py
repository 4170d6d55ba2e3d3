"""Reads each file format as its size and its rows. The size is known before any row is parsed.

A frame's index is the row's number in the file, counted from 1 under the header, for messages. A
column that the request's `use` rejects costs no memory: it is filled with False.
"""

import csv
import io
import json
import math
import re
import zipfile
from collections.abc import Iterator
from itertools import chain, dropwhile, islice, repeat
from operator import not_
from typing import IO, Any, NamedTuple

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.support.errors import InputError
from infocensor.tables import delimited
from infocensor.tables.column_types import TO_PANDAS, from_arrays, tidy_frame
from infocensor.tables.delimited import text_chunks
from infocensor.tables.frames import (
    CLASS_NAMES,
    MAX_CELLS,
    MAX_COLUMNS,
    check_size,
    fold,
    from_matrix,
    refuse_repeated_names,
    with_parents,
)
from infocensor.tables.layout import DELIMITERS
from infocensor.tables.limits import MAX_LINE_BYTES, BoundedLines, line_too_long
from infocensor.tables.request import Request
from infocensor.tables.shards import Shard

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz"}
# The key of the Parquet metadata in which a processed dataset describes itself.
PROCESSED = b"infocensor"
# A workbook is read whole, and slowly.
MAX_WORKBOOK_BYTES = 512 << 20


class Contents(NamedTuple):
    """A file's size, and a lazy iterator over its rows."""

    # A lower bound on the number of values. It counts only the columns in use, if the format can.
    values: int
    # The uncompressed size in bytes.
    unpacked: int
    chunks: Iterator[pd.DataFrame]


def _parquet(file: IO[bytes], source: str, request: Request) -> Contents:
    """Returns the contents of a Parquet file. Its size is taken from the metadata."""
    meta = pq.read_metadata(file)
    check_size(source, meta.num_columns, MAX_COLUMNS, "columns")
    schema = meta.schema.to_arrow_schema()
    refuse_repeated_names(schema.names, source)
    unused = {name for name in schema.names if not request.use(name)}
    in_use = set(map(fold, schema.names)) - set(map(fold, unused))
    paths = (meta.schema.column(at).path for at in range(meta.num_columns))
    leaves = [at for at, path in enumerate(paths) if not in_use.isdisjoint(with_parents([path]))]
    parts = []
    for group in map(meta.row_group, range(meta.num_row_groups)):
        columns = [group.column(at) for at in leaves]
        parts += columns
        group_bytes = sum(column.total_uncompressed_size for column in columns)
        if group_bytes > MAX_LINE_BYTES * max(group.num_rows, 1):
            raise line_too_long(source)
    cells, size = sum(p.num_values for p in parts), sum(p.total_uncompressed_size for p in parts)
    check_size(source, cells // (meta.num_rows or 1), MAX_COLUMNS, "columns, counting list entries")
    metadata = schema.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {n: f["names"] for n, f in features.items() if isinstance(f, dict) and "names" in f}
    # The class names are one string, since pandas copies a frame's `attrs` at every step.
    attrs = json.loads(metadata.get(b"PANDAS_ATTRS", "{}")) | {CLASS_NAMES: json.dumps(classes)}
    # Pandas stores consecutive ids as a range, which a part of the file would lose.
    indexes = (schema.pandas_metadata or {}).get("index_columns", ())
    ranges = {
        i["name"]: range(i["start"], i["stop"], i["step"]) for i in indexes if isinstance(i, dict)
    }
    ranges = {n: r for n, r in ranges.items() if n and len(r) == meta.num_rows}

    def chunks() -> Iterator[pd.DataFrame]:
        # A text that repeats is stored once, and must not be unpacked once for each row.
        texts = [f.name for f in schema if f.type in (pa.string(), pa.large_string())]
        # Reads are buffered, since one row group can be larger than memory.
        options = {"read_dictionary": texts, "pre_buffer": False, "buffer_size": 1 << 16}
        cells_in_memory = cells + meta.num_rows * len(unused) / 8
        chunk_count = max(cells_in_memory / delimited.CHUNK_CELLS, size / delimited.CHUNK_BYTES, 1)
        start, used = 0, [name for name in schema.names if name not in unused]
        table = pq.ParquetFile(file, metadata=meta, **options)
        for batch in table.iter_batches(int(meta.num_rows / chunk_count) or 1, columns=used):
            frame = batch.to_pandas(ignore_metadata=True, **TO_PANDAS)
            frame = frame.astype({name: object for name in texts if name in frame})
            ids = {n: r[start : start + len(frame)] for n, r in ranges.items() if n not in frame}
            others = pd.DataFrame(dict.fromkeys(unused, False) | ids, frame.index)
            frame = pd.concat([frame, others], axis=1)
            frame.attrs = attrs
            if PROCESSED in metadata and "tokens" in used:
                # A processed dataset's token lists differ in length, and are not vectors.
                tokens = frame.pop("tokens").map(tuple).to_numpy()
                yield tidy_frame(frame, source, start + 1, request.text).assign(tokens=tokens)
            else:
                yield tidy_frame(frame, source, start + 1, request.text, request.needed)
            start += len(batch)

    return Contents(cells, size, chunks())


def _array_header(file: IO[bytes], source: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns an .npy array's shape, whether it is in column order, and its dtype."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, by_column, dtype = read(file)
    if dtype.hasobject:
        raise InputError(
            f"{source} holds Python objects, which are never unpickled. Save text labels as "
            "labels.astype(str), and vectors as np.stack(vectors)."
        )
    check_size(source, math.prod(shape[1:]), MAX_COLUMNS, "columns")
    return shape, by_column, dtype


def _npy(file: IO[bytes], source: str) -> Contents:
    """Returns the contents of an .npy file, which is a matrix without column names."""
    shape, by_column, dtype = _array_header(file, source)

    def chunks() -> Iterator[pd.DataFrame]:
        rows, dimension = shape[0], math.prod(shape[1:])
        step = rows if by_column else delimited.CHUNK_CELLS // dimension
        for start in range(0, rows, step):
            count = min(step, rows - start)
            size = count * dimension * dtype.itemsize
            content = file.read(size)
            if len(content) < size:
                raise EOFError("it ends early")
            part = np.ndarray((count, *shape[1:]), dtype, content, order="F" if by_column else "C")
            yield tidy_frame(from_matrix(part.astype(dtype.newbyteorder("="))), source, start + 1)

    values = math.prod(shape)
    return Contents(values, 0, chunks() if shape and values else iter(()))


def _npz(archive: zipfile.ZipFile, source: str, request: Request) -> Contents:
    """Returns the contents of an .npz file as one chunk. Each array is a column or a vector."""
    shapes = {name: _array_header(archive.open(name), source)[0] for name in archive.namelist()}
    values = sum(map(math.prod, shapes.values()))
    check_size(source, values, MAX_CELLS, "values")

    def chunks() -> Iterator[pd.DataFrame]:
        names = (name for name, shape in shapes.items() if shape)
        arrays = {name[:-4]: np.lib.format.read_array(archive.open(name)) for name in names}
        yield from_arrays(arrays, source, request.text, request.needed)

    return Contents(values, sum(member.file_size for member in archive.infolist()), chunks())


def _sheet_rows(sheet: Any, every_row: bool) -> Iterator[tuple[Any, ...]]:
    """Yields the rows that hold a value. With `every_row`, also the empty rows between them."""
    empty = 0
    for row in sheet.values:
        if row.count(None) == len(row):
            empty += 1
            continue
        if every_row:
            yield from repeat((), empty)
        empty = 0
        yield tuple(row)


def _workbook(file: IO[bytes], source: str, request: Request) -> Iterator[pd.DataFrame]:
    """Yields the chunks of the one visible sheet that has the requested columns.

    The sheet is read as a delimited file, since people lay out both in the same ways.
    """
    import openpyxl  # Slow to import.

    sheets, requested = dict[str, Any](), set(map(fold, request.text))
    for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
        # The size that a sheet states also counts cells that were only formatted.
        sheet.reset_dimensions()
        rows = _sheet_rows(sheet, request.every_row)
        if sheet.sheet_state == "visible" and (top := list(islice(dropwhile(not_, rows), 50))):
            named = sum(fold(cell) in requested or bool(request.use(str(cell))) for cell in top[0])
            has_columns = (
                not requested.isdisjoint(map(fold, chain(*top))) if requested else named > 0
            )
            sheets[sheet.title] = has_columns, top, chain(top, rows)
    candidates = [name for name, (has_columns, *_) in sheets.items() if has_columns] or list(sheets)
    if len(candidates) > 1:
        raise InputError(
            f"{source}: the table may be on any of the sheets {', '.join(candidates)}. Hide the "
            "others, or save each as a file of one folder."
        )
    lines = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    for _, top, rows in map(sheets.__getitem__, candidates):
        writer, column_count = csv.writer(lines, delimiter="\t"), max(map(len, top))
        for row in rows:
            cells = row if any(row[column_count:]) else row[:column_count]
            padding = [""] * (column_count - len(row))
            writer.writerow([*cells, *padding])
            check_size(source, lines.buffer.tell(), MAX_WORKBOOK_BYTES, "bytes or more")
    lines.seek(0)
    yield from text_chunks(lines.detach(), source, request)


def _json_lines(file: IO[bytes], source: str, request: Request) -> Iterator[pd.DataFrame]:
    """Yields the chunks of a file that has one JSON object on each line."""
    start, bounded = 1, BoundedLines.around(file, source, request.limit)
    # The chunks are smaller, since a parsed number takes several times the memory of its text.
    while lines := bounded.readlines(delimited.CHUNK_BYTES // 4):
        try:
            # Pandas' own parser would turn integers beside a missing value into floats.
            records = [{**json.loads(line)} for line in lines if line.strip()]
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"{source} needs one JSON object on each line, in UTF-8 ({error})."
            ) from None
        keys = len(set(chain.from_iterable(records)))
        check_size(source, keys, MAX_COLUMNS, "columns")
        check_size(source, keys * len(records), MAX_CELLS, "values")
        frame = pd.DataFrame(records, dtype=object)
        frame = frame.assign(**{name: False for name in frame.columns if not request.use(name)})
        yield tidy_frame(frame, source, start, request.text, request.needed)
        start += len(frame)


def _text(file: IO[bytes], size: int, name: str, source: str, request: Request) -> Contents:
    """Returns the contents of a text file: JSON lines if its name says so, and else delimited."""
    start = file.read(1 << 20)
    file.seek(0)
    separators = max(map(start.count, map(str.encode, DELIMITERS))) + start.count(b"\n")
    # The count is extrapolated from the first rows, so it has a margin.
    values = int(0.8 * separators * size / (len(start) or 1))
    if re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", name, re.I):
        return Contents(values, size, _json_lines(file, source, request))
    return Contents(values, size, text_chunks(file, source, request))


def _zipped(file: IO[bytes], source: str, request: Request) -> Contents:
    """Returns the contents of a ZIP archive: a workbook, an .npz file or one text table."""
    archive = zipfile.ZipFile(file)
    names, size = archive.namelist(), sum(member.file_size for member in archive.infolist())
    if "xl/workbook.xml" in names:
        check_size(source, size, MAX_WORKBOOK_BYTES, "unpacked bytes")
        return Contents(0, size, _workbook(file, source, request))
    if all(name.endswith(".npy") for name in names):
        return _npz(archive, source, request)
    tables = [n for n in names if re.search(r"(^|/)[^./][^/]*\.([ct]sv|jsonl|ndjson)$", n, re.I)]
    if len(tables) != 1:
        raise InputError(
            f"{source} is an archive without exactly one table. Unpack it, or save the table as "
            "CSV, .xlsx or Parquet."
        )
    member = archive.getinfo(tables[0])
    return _text(archive.open(member), member.file_size, tables[0], source, request)


def contents_of(shard: Shard, file: IO[bytes], request: Request) -> Contents:
    """Detects an open file's format from its first bytes or its name, and returns its contents."""
    start, size, source = file.read(8), shard.size, shard.name
    codec = next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)
    if codec == "gzip":
        # The last four bytes hold the uncompressed size, modulo 4 GiB. In a truncated file they are
        # arbitrary, so a size beyond gzip's best compression ratio is ignored.
        file.seek(max(0, size - 4))
        stated = int.from_bytes(file.read(4), "little")
        if stated < 1100 * size:
            size = stated
    file.seek(0)
    if start.startswith(b"PAR1") or source.lower().endswith((".parquet", ".pq")):
        return _parquet(file, source, request)
    if start.startswith(b"\x93NUMPY"):
        return _npy(file, source)
    if start.startswith(b"PK\x03\x04") or source.lower().endswith(".npz"):
        return _zipped(file, source, request)
    return _text(fsspec.compression.compr[codec](file, mode="rb"), size, source, source, request)
