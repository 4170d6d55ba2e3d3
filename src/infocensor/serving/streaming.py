"""The client's half and the server's half, from file to file, in bounded memory."""

import warnings
from collections.abc import Callable, Iterator, Sequence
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
# The id columns that are to be whole numbers, to the output's pieces.
Pieces = Callable[[Sequence[str]], Iterator[pd.DataFrame]]


class _TextIdsError(Exception):
    """An id that would not survive being stored as a number. It is raised with its column."""


def _converted(
    source: Path,
    convert: Callable[[pd.DataFrame], pd.DataFrame],
    id_columns: Sequence[str],
    whole_ids: Sequence[str],
    text: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    reads: Use = lambda name: name.startswith("z"),
) -> Iterator[pd.DataFrame]:
    """`convert` applied to each piece of the file, with the ids in front."""

    def use(name: str) -> bool:
        return reads(name) or fold(name) in map(fold, id_columns)

    for chunk in read_chunks(source, text=[*text, *id_columns], decimal=decimal, use=use):
        ids = chunk[[]]
        for name in id_columns:
            column = chunk[found := find_column(chunk, name, str(source))]
            if UNTYPED in chunk.attrs:
                found, column = live_text(pd.Series([found])).iloc[0], live_text(column)
            if name in whole_ids:
                if not column.astype("str").str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all():
                    raise _TextIdsError(name)
                column = column.astype("int64")
            ids = pd.concat([ids, column.rename(found)], axis=1)
        for start in range(0, len(chunk), PIECE_ROWS):
            rows = slice(start, start + PIECE_ROWS)
            converted = convert(chunk.iloc[rows])
            output = pd.concat([ids.iloc[rows].reset_index(drop=True), converted], axis=1)
            for name in output.columns[output.columns.duplicated()]:
                raise InputError(f"The id column cannot be '{name}': the output uses that name.")
            yield output


def _write(
    pieces: Pieces, source: Path, out: Path, id_columns: Sequence[str], force: bool, **attrs: Any
) -> int:
    """Ids keep their type. From a text file, they are numbers only if every one of them is."""
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"{out} is the input itself. Give another name to --out.")
    typed = not source.is_file() or is_parquet(source) or "json" in source.name.partition(".")[2]
    whole = [] if typed else list(id_columns)
    while True:
        try:
            return write_chunks(pieces(whole), out, attrs, ids=len(id_columns), force=force)
        except _TextIdsError as error:
            whole.remove(error.args[0])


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
    group: str | None,
    decimal: DecimalMark | None,
    force: bool,
    **options: Any,
) -> int:
    """Writes the releases and nothing else but the ids. The options are those of `Encoding`."""
    record = client.record
    if id_column and record.private_columns is None and not getattr(client, "report", None):
        warnings.warn(
            f"This model does not list its source's private columns. Make sure that '{id_column}' "
            "is none of them, or train the model again.",
            stacklevel=2,
        )

    named = list({fold(name): name for name in (id_column, group) if name}.values())

    def pieces(whole_ids: Sequence[str]) -> Iterator[pd.DataFrame]:
        names: dict[str, Any] = {"id_name": id_column or None, "group_name": group or None}
        encoding = Encoding(client, source, **names, **options)

        def released(piece: pd.DataFrame) -> pd.DataFrame:
            ids, people = (
                piece[find_column(piece, n, str(source))] if n else None for n in names.values()
            )
            if people is not None and UNTYPED in piece.attrs:
                people = live_text(people)
            return spread("z", encoding.release(piece, ids, people))

        text = text_columns(record.inputs)
        yield from _converted(source, released, named, whole_ids, text, decimal, record.reads())
        encoding.report_gaps()

    return _write(pieces, source, out, named, force, **{ENCODER_HASH: client.encoder_hash})


def predict_chunks(
    folder: Path, source: Path, id_column: str | None, whole_ids: Sequence[str] = ()
) -> Iterator[pd.DataFrame]:
    """Needs only model.json and head.safetensors of the model's files."""
    from infocensor.serving.model import answers
    from infocensor.serving.record import load_head, load_record

    read = folder_reader(model_folder(folder))
    record = load_record(read, folder)
    head = load_head(read, record, folder)

    def predicted(piece: pd.DataFrame) -> pd.DataFrame:
        table = answers(record, head, record.sha256[ENCODER], piece, str(source))
        return table.assign(prediction=record.typed(table["prediction"]))

    return _converted(source, predicted, [id_column] if id_column else [], whole_ids)


def predict_file(folder: Path, source: Path, out: Path, id_column: str | None, force: bool) -> int:
    pieces = partial(predict_chunks, folder, source, id_column)
    return _write(pieces, source, out, [id_column] if id_column else [], force)
