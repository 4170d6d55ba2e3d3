"""Writes a table in chunks, as Parquet, CSV or TSV. The file appears whole or not at all."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.support.errors import InputError
from infocensor.support.files import atomic, check_writable, recover

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ATTRS = b"PANDAS_ATTRS"
# The part of a column's name that differs between models: 7 in z_7, and the class in p_yes.
_NUMBERING = re.compile(r"(?<=^z_)\d+$|(?<=^p_).*")
# Matches the start of a formula. One that already has apostrophes gets one more, so that escaping
# can be undone.
_FORMULA = r"^(?='*(?:\s*[=+\-@]|[\t\r]))(?![+-]?\d+(\.\d+)?\Z)"
# Python's writer does not quote a carriage return or a leading space, although readers end a row
# at the first and skip the second.
_NEEDS_QUOTES = r"\r|^\s"


def inert_text(text: pd.Series) -> pd.Series:
    """Returns the texts with an apostrophe before any that a spreadsheet would run as a formula.

    Bytes are written as hex.
    """
    if isinstance(next(iter(text.dropna()), None), bytes):
        text = text.map(bytes.hex, na_action="ignore")
    return text.astype("str").astype(object).str.replace(_FORMULA, "'", regex=True)


def live_text(text: pd.Series) -> pd.Series:
    """Removes the apostrophes that `inert_text` added."""
    return text.astype(object).str.replace(f"^'{_FORMULA[1:]}", "", regex=True)


def write_delimited(chunks: Iterator[pd.DataFrame], file: TextIO, delimiter: str) -> int:
    """Writes the chunks as one table with a header, and returns the number of rows."""
    rows = 0
    for chunk in chunks:
        names = inert_text(chunk.columns.to_series())
        texts = [names]
        for name, dtype in chunk.dtypes.items():
            if dtype.kind not in "biuf":
                chunk[name] = inert_text(chunk[name]).fillna("")
                texts.append(chunk[name])
            elif dtype.kind != "f" and chunk[name].hasnans:
                chunk[name] = chunk[name].astype(object).fillna("")
        every_text = pd.concat(texts)
        if every_text.str.contains("\0", regex=False).any():
            raise InputError(
                "An id holds a zero byte, which a text file cannot store. Write Parquet instead."
            )
        quoted = every_text.str.contains(_NEEDS_QUOTES).any()
        chunk.to_csv(
            file,
            sep=delimiter,
            index=False,
            header=False if rows else names.tolist(),
            # A row of empty cells would look like a spreadsheet's padding.
            na_rep="NaN",
            quoting=csv.QUOTE_NONNUMERIC if quoted else csv.QUOTE_MINIMAL,
        )
        rows += len(chunk)
    return rows


def _is_earlier_output(path: Path, columns: list[str], ids: int, attrs: Collection[str]) -> bool:
    """Returns whether the file is an earlier output of the same kind, and so may be replaced.

    The new output has these `columns`, of which the first `ids` hold ids, and these `attrs`.
    """
    ours = columns[ids:]
    with suppress(ValueError, csv.Error, pa.ArrowException):
        suffix = path.suffix.lower()
        if suffix in _DELIMITERS:
            # A text file has no metadata, so its header must match exactly.
            with path.open(encoding="utf-8", newline="") as file:
                header = next(csv.reader([file.readline(1 << 20)], delimiter=_DELIMITERS[suffix]))
            return list(live_text(pd.Series(header, dtype=object))) in (columns, ours)
        schema = pq.read_schema(path)
        # The columns are compared too, since a table that pandas made from ours keeps the metadata.
        has_our_attrs = json.loads((schema.metadata or {}).get(_ATTRS, "")).keys() == set(attrs)
        # Our columns start after the file's id columns, whose number may differ from `ids`.
        leading = schema.names[: max(2, ids)]
        start = leading.index(ours[0]) if ours[0] in leading else len(leading)
        names = schema.names[start:]
        kinds = [{_NUMBERING.sub("", name) for name in listed} for listed in (names, ours)]
        return has_our_attrs and names[:1] == ours[:1] and kinds[0] == kinds[1]
    return False


def write_chunks(
    chunks: Iterator[pd.DataFrame],
    path: Path,
    attrs: Mapping[str, Any] = {},
    *,
    ids: int = 0,
    force: bool = False,
    reorder: Callable[[Iterator[pd.DataFrame]], Iterator[pd.DataFrame]] = iter,
) -> int:
    """Writes the chunks to `path`, and returns the number of rows.

    Parquet also keeps `attrs`, where pandas finds them. `reorder` gets the chunks only after the
    path has been checked, since it may need all of them before it yields one.
    """
    suffix, rows = path.suffix.lower(), 0
    if suffix not in (".parquet", *_DELIMITERS):
        raise InputError(f"{path}: the output's name must end in .parquet, .csv or .tsv.")
    check_writable(path)
    nonempty = (chunk for chunk in chunks if len(chunk))
    first = next(nonempty, None)
    if first is None:
        raise InputError("The input has no rows of data.")
    recover(path)
    has_content = path.exists() and path.stat().st_size > 0
    if has_content and not (force or _is_earlier_output(path, list(first.columns), ids, attrs)):
        raise InputError(
            f"{path} exists, and is not an earlier output of this kind. Choose another name, or "
            "replace it with --force."
        )
    with atomic(path) as scratch:
        ordered = reorder(chain([first], nonempty))
        if suffix == ".parquet":
            schema = pa.Schema.from_pandas(first, preserve_index=False)
            schema = schema.with_metadata(schema.metadata | {_ATTRS: json.dumps(attrs)})
            with pq.ParquetWriter(scratch, schema) as writer:
                for chunk in ordered:
                    writer.write_table(pa.Table.from_pandas(chunk, schema, preserve_index=False))
                    rows += len(chunk)
            return rows
        with scratch.open("w", encoding="utf-8", newline="") as file:
            return write_delimited(ordered, file, _DELIMITERS[suffix])
