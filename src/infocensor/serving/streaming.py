"""The client's half and the server's half, from file to file, in bounded memory."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from infocensor.data.schema import text_columns
from infocensor.data.storage import is_processed
from infocensor.serving.client import Client, Encoding, dense_client
from infocensor.serving.folder import ENCODER, folder_reader, model_folder
from infocensor.support.errors import InputError
from infocensor.tables.delimited import UNTYPED, Use
from infocensor.tables.frames import ENCODER_HASH, find_column, fold, spread
from infocensor.tables.reader import is_parquet, read_chunks
from infocensor.tables.values import DecimalMark
from infocensor.tables.writer import live_text, write_chunks

# Bounds the memory that a piece's images or representations take.
PIECE_ROWS = 8192
# Whether ids are to be whole numbers, to the output's pieces.
Pieces = Callable[[bool], Iterator[pd.DataFrame]]


class _TextIdsError(Exception):
    """An id that would not survive being stored as a number."""


def _converted(
    source: Path,
    convert: Callable[[pd.DataFrame, pd.Series | None], pd.DataFrame],
    id_column: str | None,
    whole_ids: bool,
    text: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    reads: Use = lambda name: name.startswith("z"),
) -> Iterator[pd.DataFrame]:
    """`convert` applied to each piece of the file and its ids, with the ids in front."""
    named = [id_column] if id_column else []

    def use(name: str) -> bool:
        return reads(name) or fold(name) in map(fold, named)

    for chunk in read_chunks(source, text=[*text, *named], decimal=decimal, use=use):
        given = chunk[find_column(chunk, id_column, str(source))] if id_column else None
        ids = chunk[[]] if given is None else given.to_frame()
        if UNTYPED in chunk.attrs and given is not None:
            ids = pd.DataFrame({live_text(ids.columns.to_series()).iloc[0]: live_text(given)})
        if whole_ids:
            if not ids.iloc[:, 0].astype("str").str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all():
                raise _TextIdsError
            ids = ids.astype("int64")
        for start in range(0, len(chunk), PIECE_ROWS):
            rows = slice(start, start + PIECE_ROWS)
            converted = convert(chunk.iloc[rows], None if given is None else given.iloc[rows])
            output = pd.concat([ids.iloc[rows].reset_index(drop=True), converted], axis=1)
            if output.columns.has_duplicates:
                raise InputError(
                    f"The id column cannot be '{id_column}': the output uses that name."
                )
            yield output


def _write(
    pieces: Pieces, source: Path, out: Path, id_column: str | None, force: bool, **attrs: Any
) -> int:
    """Ids keep their type. From a text file, they are numbers only if every one of them is."""
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"{out} is the input itself. Give another name to --out.")
    write = partial(write_chunks, path=out, attrs=attrs, has_ids=bool(id_column), force=force)
    if (
        id_column
        and source.is_file()
        and not (is_parquet(source) or "json" in source.name.partition(".")[2])
    ):
        with suppress(_TextIdsError):
            return write(pieces(True))
    return write(pieces(False))


def open_client(folder: Path, source: Path, *, trust_code: bool = False) -> Client:
    """What `encode_file` needs for this source, without torch if that will do."""
    if not is_processed(source) and (client := dense_client(folder)):
        return client
    from infocensor.serving.model import load

    return load(folder, trust_code=trust_code)


def encode_file(
    client: Client,
    source: Path,
    out: Path,
    *,
    id_column: str | None,
    decimal: DecimalMark | None,
    force: bool,
    **options: Any,
) -> int:
    """Writes the releases and nothing else but the id. The options are those of `Encoding`."""
    record = client.record
    if id_column and record.private_columns is None and not getattr(client, "report", None):
        warnings.warn(
            f"This model does not list its source's private columns. Make sure that '{id_column}' "
            "is none of them, or train the model again.",
            stacklevel=2,
        )

    def pieces(whole_ids: bool) -> Iterator[pd.DataFrame]:
        encoding = Encoding(client, source, id_name=id_column or None, **options)
        yield from _converted(
            source,
            lambda piece, ids: spread("z", encoding.release(piece, ids)),
            id_column,
            whole_ids,
            text_columns(record.inputs),
            decimal,
            record.reads(),
        )
        encoding.report_gaps()

    return _write(pieces, source, out, id_column, force, **{ENCODER_HASH: client.encoder_hash})


def predict_chunks(
    folder: Path, source: Path, id_column: str | None, whole_ids: bool = False
) -> Iterator[pd.DataFrame]:
    """Needs only model.json and head.safetensors of the model's files."""
    from infocensor.serving.model import answers
    from infocensor.serving.record import load_head, load_record

    read = folder_reader(model_folder(folder))
    record = load_record(read, folder)
    head = load_head(read, record, folder)

    def predicted(piece: pd.DataFrame, _: object) -> pd.DataFrame:
        table = answers(record, head, record.sha256[ENCODER], piece, str(source))
        return table.assign(prediction=record.typed(table["prediction"]))

    return _converted(source, predicted, id_column, whole_ids)


def predict_file(folder: Path, source: Path, out: Path, id_column: str | None, force: bool) -> int:
    return _write(partial(predict_chunks, folder, source, id_column), source, out, id_column, force)
