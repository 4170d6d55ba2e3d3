"""Writing a table piece by piece, as Parquet, CSV or TSV. It appears whole or not at all."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.support.errors import InputError
from infocensor.support.files import atomic, recover

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = r"^(?=\s*[=+\-@]|[\t\r])(?![+-]?\d+(\.\d+)?$)"


def inert_text(text: pd.Series) -> pd.Series:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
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


def write_chunks(chunks: Iterator[pd.DataFrame], path: Path, attrs: Mapping[str, Any] = {}) -> int:
    """Returns the number of rows. Parquet also keeps `attrs`, where pandas finds them."""
    suffix, rows = path.suffix.lower(), 0
    if suffix not in (".parquet", *_DELIMITERS):
        raise InputError(f"{path}: the output's name must end in .parquet, .csv or .tsv.")
    filled = (chunk for chunk in chunks if len(chunk))
    if (first := next(filled, None)) is None:
        raise InputError("The input has no rows of data.")
    recover(path)
    with atomic(path) as scratch:
        if suffix == ".parquet":
            schema = pa.Schema.from_pandas(first, preserve_index=False)
            schema = schema.with_metadata(schema.metadata | {b"PANDAS_ATTRS": json.dumps(attrs)})
            with pq.ParquetWriter(scratch, schema) as writer:
                for chunk in chain([first], filled):
                    writer.write_table(pa.Table.from_pandas(chunk, schema, preserve_index=False))
                    rows += len(chunk)
            return rows
        with scratch.open("w", encoding="utf-8", newline="") as file:
            return write_delimited(chain([first], filled), file, _DELIMITERS[suffix])
