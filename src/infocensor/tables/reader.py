"""The one reader of users' tables: Parquet, CSV or TSV, and NumPy's .npz.

A frame's index is the row's number in the file, counted from 1 under the header, for messages.
"""

import io
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from gzip import BadGzipFile, GzipFile
from numbers import Real
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.support.errors import InputError
from infocensor.support.spec import suggest
from infocensor.tables.layout import detect_layout
from infocensor.tables.numbers import DecimalMark, is_number, to_numbers

MAX_CELLS = 200_000_000
MAX_TEXT_BYTES = 2 << 30
MAX_COLUMNS = 20_000
CHUNK_CELLS = 4_000_000
# The key in a frame's `attrs` that names the vectors which were spread over its columns.
VECTORS = "infocensor.vectors"

_NAMELESS = re.compile(r"(Unnamed: \d+(\.\d+)?|__index_level_\d+__)?")
_DAMAGE = (pa.ArrowException, zipfile.BadZipFile, BadGzipFile, zlib.error, EOFError, UnicodeError)


def find_column(frame: pd.DataFrame, name: str, source: str) -> str:
    """The frame's own spelling of `name`, forgiving case and surrounding spaces."""
    if name in frame.columns:
        return name
    matches = [str(c) for c in frame.columns if str(c).casefold() == name.strip().casefold()]
    if len(matches) != 1:
        raise InputError(f"{source} has no column '{name}'. {suggest(name, frame.columns)}")
    return matches[0]


def check_size(source: str, size: int, limit: int, unit: str) -> None:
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


def side_by_side(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    frame = pd.concat(parts, axis=1)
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


def _nested(column: pd.Series, source: str, first_row: int) -> pd.DataFrame:
    """Vectors become a column per entry. Other lists, such as tags, and structs become text."""
    first = np.asarray(column.dropna().iloc[0], dtype=object).ravel()[:1].tolist()
    lengths = column.map(np.size, na_action="ignore")
    odd = np.flatnonzero(lengths != lengths.mode()[0])
    if first and isinstance(first[0], Real) and not len(odd):
        return spread(str(column.name), np.stack(column.tolist()))
    if first and isinstance(first[0], float | np.floating) and len(odd) < len(column) / 2:
        raise InputError(
            f"{source}, row {odd[0] + first_row}: the list in '{column.name}' is missing or does "
            f"not have {lengths.mode()[0]:.0f} entries like the others. Remove that row."
        )
    return column.map(str, na_action="ignore").to_frame()


def tidy_frame(frame: pd.DataFrame, source: str, first_row: int = 1) -> pd.DataFrame:
    """Names as text, a named index as a column, and list columns spread into one per entry."""
    frame = frame.reset_index(drop=all(n is None or n in frame for n in frame.index.names))
    frame.columns = pd.Index([str(name).strip() for name in frame.columns])
    parts = []
    for name, column in frame.items():
        first = next(iter(column.dropna()), None) if column.dtype == object else None
        if isinstance(first, list | tuple | np.ndarray | dict):
            parts.append(_nested(column, source, first_row))
        elif not _NAMELESS.fullmatch(str(name)):
            parts.append(column.to_frame())
    tidy = side_by_side(parts) if parts else frame.iloc[:, :0]
    _refuse_repeated_names(list(tidy.columns), source)
    return tidy.set_axis(pd.RangeIndex(first_row, first_row + len(tidy)))


def _refuse_repeated_names(names: list[str], source: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(f"{source} has {count} columns named '{name}'. Rename them.")


def _parquet_chunks(path: Path, limited: bool) -> Iterator[pd.DataFrame]:
    # Buffered, since one row group can be larger than memory.
    file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
    groups = [file.metadata.row_group(i) for i in range(file.metadata.num_row_groups)]
    cells = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
    if limited:
        check_size(str(path), cells, MAX_CELLS, "values")
    row = 1
    for batch in file.iter_batches(max(1, CHUNK_CELLS * file.metadata.num_rows // max(cells, 1))):
        frame = batch.to_pandas(integer_object_nulls=True)
        # Pandas stores consecutive ids as a range, which a part of the file would lose.
        for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] is not None:
                ids = range(index["start"], index["stop"], index["step"])[row - 1 :][: len(frame)]
                frame.index = (
                    pd.Index(ids, name=index["name"]) if len(ids) == len(frame) else frame.index
                )
        yield tidy_frame(frame, str(path), row)
        row += len(batch)


def _npz_frame(path: Path) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_size(str(path), size, 8 * MAX_CELLS, "bytes")
    try:
        with np.load(path, allow_pickle=False) as stored:
            arrays = {name: stored[name] for name in stored.files if stored[name].ndim}
    except ValueError:
        raise InputError(
            f"{path} holds Python objects, which are never unpickled. "
            "Save text labels as labels.astype(str)."
        ) from None
    if len({len(array) for array in arrays.values()}) != 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"{path}: every array needs one entry per row, but it holds {shapes}.")
    parts = [
        spread(name, array[:, 0] if array.shape[1:] == (1,) else array)
        for name, array in arrays.items()
    ]
    return tidy_frame(side_by_side(parts), str(path))


def text_chunks(
    file: IO[bytes], source: str, text: Sequence[str], decimal: DecimalMark | None
) -> Iterator[pd.DataFrame]:
    """A delimited file in pieces. Columns named in `text` stay as they were typed."""
    layout = detect_layout(file, source, text)
    check_size(source, len(layout.names), MAX_COLUMNS, "columns")
    _refuse_repeated_names(layout.names, source)
    # Pandas names an array's columns 0, 1, 2 and so on.
    counted = layout.names == [str(position) for position in range(len(layout.names))]
    if all(map(is_number, layout.names)) and not (counted or set(text) & set(layout.names)):
        raise InputError(f"{source} has no header row. Add one that names the columns.")
    folded = {name.strip().casefold() for name in text}
    verbatim = [i for i, name in enumerate(layout.names) if name.casefold() in folded]
    named = [i for i, name in enumerate(layout.names) if not _NAMELESS.fullmatch(name)]
    mark = decimal or layout.decimal
    # Where semicolons are in use, 1.234 is as likely to be a whole number.
    doubt = mark is None and layout.delimiter == ";"
    lines = io.TextIOWrapper(file, encoding=layout.encoding, newline="")
    for _ in range(layout.header_lines):
        lines.readline()
    chunks = pd.read_csv(
        lines,
        sep=layout.delimiter,
        header=None,
        names=range(len(layout.names)),
        index_col=False,
        decimal=mark or ".",
        dtype="str" if doubt else dict.fromkeys(verbatim, "str"),
        # Only empty cells: a row that says NA throughout is a record, not a blank line.
        na_values=[""],
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        low_memory=False,
        chunksize=max(1, CHUNK_CELLS // len(layout.names)),
    )
    while (chunk := _next_chunk(chunks, source, layout.header_lines)) is not None:
        chunk = chunk.set_axis(chunk.index + 1)[named].dropna(how="all")
        # Files joined end to end repeat their header.
        repeats = (chunk.iloc[:, :3] == [layout.names[i] for i in named[:3]]).all(axis=1)
        chunk = chunk[~repeats]
        for position in named:
            column = chunk[position].rename(layout.names[position])
            if position not in verbatim and not pd.api.types.is_numeric_dtype(column):
                numbers = to_numbers(column, mark, source, doubt_points=doubt)
                chunk[position] = column if numbers is None else numbers
        yield chunk.rename(columns=dict(enumerate(layout.names)))


def _next_chunk(chunks: Iterator[Any], source: str, header_lines: int) -> pd.DataFrame | None:
    with warnings.catch_warnings():
        # Pandas only warns when it would cut a long first row short.
        warnings.simplefilter("error", pd.errors.ParserWarning)
        try:
            return next(chunks, None)
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            detail = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + header_lines), str(error))
            raise InputError(
                f"{source} has a malformed row ({detail.split('error: ')[-1].strip()}). "
                "Quote values that hold the delimiter, and close every quote."
            ) from None


@contextmanager
def _open_text(path: Path, limited: bool) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        magic, size = file.read(4), path.stat().st_size
        file.seek(0)
        if magic.startswith(b"\x1f\x8b"):
            file = cast(IO[bytes], stack.enter_context(GzipFile(fileobj=file)))
        elif magic == b"PK\x03\x04":
            archive = stack.enter_context(zipfile.ZipFile(file))
            tables = [
                m for m in archive.infolist() if re.search(r"(^|/)[^./][^/]*\.[ct]sv$", m.filename)
            ]
            if len(tables) != 1:
                raise InputError(
                    f"{path} is a workbook, or an archive without exactly one table. "
                    "Save the table as CSV or Parquet."
                )
            file, size = stack.enter_context(archive.open(tables[0])), tables[0].file_size
        if limited:
            check_size(str(path), size, MAX_TEXT_BYTES, "bytes")
        yield file


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")


def read_chunks(
    path: Path,
    *,
    text: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    limited: bool = False,
) -> Iterator[pd.DataFrame]:
    """The table in pieces of bounded size. An .npz file comes as one piece."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a Parquet, CSV, TSV or .npz table.")
    try:
        if is_parquet(path):
            yield from _parquet_chunks(path, limited)
        elif path.suffix.lower() == ".npz":
            yield _npz_frame(path)
        else:
            with _open_text(path, limited) as file:
                yield from text_chunks(file, str(path), text, decimal)
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Save it again.") from None


def join_chunks(chunks: Iterator[pd.DataFrame], source: str) -> pd.DataFrame:
    kept, cells = [], 0
    for chunk in chunks:
        kept.append(chunk)
        cells += chunk.size
        check_size(source, cells, MAX_CELLS, "values or more")
    if not cells:
        raise InputError(f"{source} has no rows of data.")
    return pd.concat(kept)


def read_table(
    path: Path, *, text: Sequence[str] = (), decimal: DecimalMark | None = None
) -> pd.DataFrame:
    """The whole table, within the size limits."""
    return join_chunks(read_chunks(path, text=text, decimal=decimal, limited=True), str(path))
