"""Writing a table piece by piece, as Parquet, CSV or TSV. It appears whole or not at all."""

import csv
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.support.errors import InputError
from infocensor.support.files import atomic, recover

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ATTRS = b"PANDAS_ATTRS"
# What differs from model to model, in the names of a release's and of a prediction's columns.
_NUMBERING = re.compile(r"(?<=^z_)\d+$|(?<=^p_).*")
_FORMULA = r"^(?=\s*[=+\-@]|[\t\r])(?![+-]?\d+(\.\d+)?$)"


def inert_text(text: pd.Series) -> pd.Series:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    if isinstance(next(iter(text.dropna()), None), bytes):
        text = text.map(bytes.hex, na_action="ignore")
    return text.astype("str").astype(object).str.replace(_FORMULA, "'", regex=True)


def live_text(text: pd.Series) -> pd.Series:
    """Undoes `inert_text`."""
    return text.astype(object).str.replace(f"^'{_FORMULA[1:]}", "", regex=True)


def write_delimited(chunks: Iterator[pd.DataFrame], file: TextIO, delimiter: str) -> int:
    rows = 0
    for chunk in chunks:
        for name in chunk.select_dtypes(exclude=["number", "bool"]):
            chunk[name] = inert_text(chunk[name])
        header = not rows and inert_text(chunk.columns.to_series()).tolist()
        chunk.to_csv(file, sep=delimiter, index=False, header=header)
        rows += len(chunk)
    return rows


def _is_earlier_output(path: Path, columns: list[str], ids: int, attrs: Collection[str]) -> bool:
    """Whether the file is of the kind that has these columns, of which the first are `ids`."""
    ours = columns[ids:]
    with suppress(ValueError, csv.Error, pa.ArrowException):
        if (suffix := path.suffix.lower()) in _DELIMITERS:
            # A text file bears no mark, so only the very same header will do.
            with path.open(encoding="utf-8", newline="") as file:
                header = next(csv.reader([file.readline(1 << 20)], delimiter=_DELIMITERS[suffix]))
            return list(live_text(pd.Series(header, dtype=object))) in (columns, ours)
        schema = pq.read_schema(path)
        # A table that pandas made from ours keeps the mark, and has further columns.
        marked = json.loads((schema.metadata or {}).get(_ATTRS, "")).keys() == set(attrs)
        names = schema.names[[*schema.names[:2], ours[0]].index(ours[0]) :]
        kinds = [{_NUMBERING.sub("", name) for name in listed} for listed in (names, ours)]
        return marked and names[:1] == ours[:1] and kinds[0] == kinds[1]
    return False


def write_chunks(
    chunks: Iterator[pd.DataFrame],
    path: Path,
    attrs: Mapping[str, Any] = {},
    *,
    ids: int = 0,
    force: bool = False,
) -> int:
    """Returns the number of rows. Parquet also keeps `attrs`, where pandas finds them."""
    suffix, rows = path.suffix.lower(), 0
    if suffix not in (".parquet", *_DELIMITERS):
        raise InputError(f"{path}: the output's name must end in .parquet, .csv or .tsv.")
    filled = (chunk for chunk in chunks if len(chunk))
    if (first := next(filled, None)) is None:
        raise InputError("The input has no rows of data.")
    recover(path)
    taken = path.exists() and path.stat().st_size
    if taken and not (force or _is_earlier_output(path, list(first.columns), ids, attrs)):
        raise InputError(
            f"{path} exists, and is no earlier output of this kind. Choose another name, or "
            "replace it with --force."
        )
    with atomic(path) as scratch:
        if suffix == ".parquet":
            schema = pa.Schema.from_pandas(first, preserve_index=False)
            schema = schema.with_metadata(schema.metadata | {_ATTRS: json.dumps(attrs)})
            with pq.ParquetWriter(scratch, schema) as writer:
                for chunk in chain([first], filled):
                    writer.write_table(pa.Table.from_pandas(chunk, schema, preserve_index=False))
                    rows += len(chunk)
            return rows
        with scratch.open("w", encoding="utf-8", newline="") as file:
            return write_delimited(chain([first], filled), file, _DELIMITERS[suffix])
