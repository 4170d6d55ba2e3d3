"""Encoding and predicting from file to file, in bounded memory."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from infocensor.data.storage import is_processed
from infocensor.serving.client import Client, dense_client
from infocensor.serving.encoding import Encoding, reader_options
from infocensor.serving.folder import ENCODER, folder_reader, model_folder
from infocensor.serving.id_order import in_id_order
from infocensor.serving.ids import TEXT, id_columns, typed_ids
from infocensor.support.errors import InputError
from infocensor.tables.frames import ENCODER_HASH, find_column, fold, spread, with_parents
from infocensor.tables.reader import read_chunks
from infocensor.tables.shards import Source, holds, source_name
from infocensor.tables.values import DecimalMark
from infocensor.tables.writer import write_chunks

# Rows are converted this many at a time, to bound the memory of their images or representations.
PIECE_ROWS = 8192
# Takes the id columns that must be written as text, and yields the output piece by piece.
Pieces = Callable[[Sequence[str]], Iterator[pd.DataFrame]]


class _TextIdsError(Exception):
    """Raised with the name of an id column whose values do not fit its type so far."""


def _convert_pieces(
    source: Source,
    read_options: dict[str, Any],
    convert: Callable[[pd.DataFrame], pd.DataFrame],
    id_names: Sequence[str],
    text_ids: Sequence[str],
    *,
    escaped: bool = False,
) -> Iterator[pd.DataFrame]:
    """Yields `convert` of each piece of the table, with the id columns in front."""
    types = dict.fromkeys(text_ids, TEXT)
    for chunk in read_chunks(source, **read_options):
        before = dict(types)
        ids = typed_ids(chunk, id_names, types, source_name(source), escaped=escaped)
        for name in before:
            if types[name] != before[name]:
                raise _TextIdsError(name)
        for start in range(0, len(chunk), PIECE_ROWS):
            rows = slice(start, start + PIECE_ROWS)
            converted = convert(chunk.iloc[rows])
            output = pd.concat([ids.iloc[rows].reset_index(drop=True), converted], axis=1)
            if output.columns.has_duplicates:
                name = output.columns[output.columns.duplicated()][0]
                raise InputError(f"The id column cannot be '{name}': the output uses that name.")
            yield output


def _write(pieces: Pieces, source: Source, out: Path, **options: Any) -> int:
    """Writes the pieces, and returns the number of rows. The options are those of `write_chunks`.

    If an id column turns out to be text partway through, it starts again. That spares most tables
    a separate pass to find the types.
    """
    if holds(source, out):
        raise InputError(
            f"{out} is the input itself, or would be part of it. Choose another --out."
        )
    as_text: list[str] = []
    while True:
        try:
            return write_chunks(pieces(as_text), out, **options)
        except _TextIdsError as error:
            as_text.append(error.args[0])


def open_client(folder: Path, source: Source | None = None, *, trust_code: bool = False) -> Client:
    """Loads a model as a client for this source, without importing torch if possible."""
    if not is_processed(source) and (client := dense_client(folder)):
        return client
    from infocensor.serving.model import load

    return load(folder, trust_code=trust_code)


def encode_file(
    client: Client,
    source: Source,
    out: Path,
    *,
    id_column: str | None,
    group: str | Sequence[str] | None,
    decimal: DecimalMark | None,
    force: bool,
    text_ids: Sequence[str] = (),
    **options: Any,
) -> int:
    """Writes a release for each row, and nothing else but the ids. Returns the number of rows.

    With ids, the rows are ordered by a hash of the ids. The options are those of `Encoding`.
    """
    record = client.record
    if id_column and record.private_columns is None and not getattr(client, "report", None):
        warnings.warn(
            f"This model does not list its source's private columns. Make sure that '{id_column}' "
            "is none of them, or train the model again.",
            stacklevel=2,
        )

    id_names, source_label = id_columns(id_column, group), source_name(source)
    group_names = id_columns(None, group)

    def pieces(as_text: Sequence[str]) -> Iterator[pd.DataFrame]:
        encoding = Encoding(
            client,
            source,
            id_name=id_column or None,
            group_names=group_names,
            keeps_order=not id_column,
            decimal=decimal,
            **options,
        )

        def released(piece: pd.DataFrame) -> pd.DataFrame:
            ids = piece[find_column(piece, id_column, source_label)] if id_column else None
            people = (
                piece[[find_column(piece, n, source_label) for n in group_names]] if group else None
            )
            vectors = encoding.release(piece, ids, people)
            if ids is not None and ids.hasnans:
                warnings.warn(
                    f"Some rows have no '{id_column}'. The output is ordered by the ids, so "
                    "those releases cannot be matched to their records.",
                    stacklevel=2,
                )
            return spread("z", vectors)

        read_options = reader_options(
            record, encoding.layout, id_names, decimal, encoding.checks_order
        )
        yield from _convert_pieces(source, read_options, released, id_names, [*text_ids, *as_text])
        encoding.finish()

    return _write(
        pieces,
        source,
        out,
        attrs={ENCODER_HASH: client.encoder_hash},
        ids=len(id_names),
        force=force,
        reorder=partial(in_id_order, folder=out.parent) if id_column else iter,
    )


def predict_chunks(
    folder: Path, source: Source, id_column: str | None, text_ids: Sequence[str]
) -> Iterator[pd.DataFrame]:
    """Yields the predictions for a file of releases, piece by piece.

    Of the model's files, it needs only model.json and head.safetensors.
    """
    from infocensor.serving.model import predict_releases
    from infocensor.serving.record import load_head, load_record

    read = folder_reader(model_folder(folder))
    record = load_record(read, folder)
    head = load_head(read, record, folder)

    def predicted(piece: pd.DataFrame) -> pd.DataFrame:
        table = predict_releases(record, head, record.sha256[ENCODER], piece, source_name(source))
        return table.assign(prediction=record.typed(table["prediction"]))

    id_names = [id_column] if id_column else []
    ids = with_parents(id_names)
    read_options = {
        "text": id_names,
        "use": lambda name: name.startswith("z") or fold(name) in ids,
        "every_row": True,
        "has_ids": bool(id_names),
    }
    return _convert_pieces(source, read_options, predicted, id_names, text_ids, escaped=True)


def predict_file(
    folder: Path, source: Source, out: Path, id_column: str | None, force: bool
) -> int:
    """Writes the predictions for a file of releases, and returns the number of rows."""
    pieces = partial(predict_chunks, folder, source, id_column)
    return _write(pieces, source, out, ids=1 if id_column else 0, force=force)
