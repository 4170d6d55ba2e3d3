"""The client's half and the server's half, from file to file, in bounded memory."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from infocensor.data.raw import read_inputs
from infocensor.data.schema import text_columns
from infocensor.data.storage import is_processed
from infocensor.model.dense_client import DenseClient, dense_client
from infocensor.model.folder import ENCODER, folder_reader, model_folder
from infocensor.model.gaps import Gaps
from infocensor.model.noise import Noise, NoiseSource, id_texts
from infocensor.support.errors import InputError
from infocensor.tables.frames import ENCODER_HASH, find_column, fold, spread
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.reader import UNTYPED, Use, is_parquet, read_chunks
from infocensor.tables.writer import live_text, write_chunks

if TYPE_CHECKING:
    from infocensor.model.api import Model

# Bounds the memory that a piece's images or representations take.
PIECE_ROWS = 8192


# Whether ids are to be whole numbers, to the output's pieces.
Pieces = Callable[[bool], Iterator[pd.DataFrame]]


class _TextIdsError(Exception):
    """An id that would not survive being stored as a number."""


def _converted(
    source: Path,
    convert: Callable[[pd.DataFrame], pd.DataFrame],
    id_column: str | None,
    whole_ids: bool,
    text: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    reads: Use = lambda name: name.startswith("z"),
) -> Iterator[pd.DataFrame]:
    """`convert` applied to each piece of the file, with the ids in front."""
    named = [id_column] if id_column else []

    def use(name: str) -> bool:
        return reads(name) or fold(name) in map(fold, named)

    for chunk in read_chunks(source, text=[*text, *named], decimal=decimal, use=use):
        ids = chunk[[find_column(chunk, id_column, str(source))] if id_column else []]
        if UNTYPED in chunk.attrs and id_column:
            ids = pd.DataFrame(
                {live_text(ids.columns.to_series()).iloc[0]: live_text(ids.iloc[:, 0])}
            )
        if whole_ids:
            if not ids.iloc[:, 0].astype("str").str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all():
                raise _TextIdsError
            ids = ids.astype("int64")
        for start in range(0, len(chunk), PIECE_ROWS):
            rows = slice(start, start + PIECE_ROWS)
            output = pd.concat(
                [ids.iloc[rows].reset_index(drop=True), convert(chunk.iloc[rows])], axis=1
            )
            if output.columns.has_duplicates:
                raise InputError(
                    f"The id column cannot be '{id_column}': the output uses that name."
                )
            yield output


def _write(pieces: Pieces, source: Path, out: Path, id_column: str | None, **attrs: Any) -> int:
    """Ids keep their type. From a text file, they are numbers only if every one of them is."""
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"{out} is the input itself. Give another name to --out.")
    if (
        id_column
        and source.is_file()
        and not (is_parquet(source) or "json" in source.name.partition(".")[2])
    ):
        with suppress(_TextIdsError):
            return write_chunks(pieces(True), out, attrs)
    return write_chunks(pieces(False), out, attrs)


def open_client(folder: Path, source: Path, *, trust_code: bool = False) -> "Model | DenseClient":
    """What `encode_file` needs for this source, without torch if that will do."""
    if not is_processed(source) and (client := dense_client(folder)):
        return client
    from infocensor.model.api import load

    return load(folder, trust_code=trust_code)


def encode_file(
    model: "Model | DenseClient",
    source: Path,
    out: Path,
    noise: NoiseSource,
    *,
    id_column: str | None = None,
    decimal: DecimalMark | None = None,
    constant: Sequence[str] = (),
) -> int:
    """Writes the released representation and nothing else but the id. Returns the row count."""
    record = model.record
    if id_column is not None and record.is_private(id_column):
        raise InputError(
            f"'{id_column}' is an attribute, the target or an input of this model, and is never "
            "written out."
        )
    if (
        id_column is not None
        and record.private_columns is None
        and not getattr(model, "report", None)
    ):
        warnings.warn(
            f"This model does not list its source's private columns. Make sure that '{id_column}' "
            "is none of them, or train the model again.",
            stacklevel=2,
        )

    def pieces(whole_ids: bool) -> Iterator[pd.DataFrame]:
        gaps, raw = Gaps(record, str(source), constant), not is_processed(source)

        def encoded(piece: pd.DataFrame) -> pd.DataFrame:
            ids = id_texts(piece[find_column(piece, id_column, str(source))]) if id_column else None
            if isinstance(model, DenseClient):
                assert record.inputs.table and isinstance(noise, Noise)
                gaps.count(piece, values := record.inputs.table.apply(piece, str(source)))
                return spread("z", model.release(values, noise, ids))
            inputs, contents = read_inputs(piece, record.inputs, source, str(source))
            if raw:
                gaps.count(piece, inputs)
            return spread("z", model.release(inputs, noise, ids, contents))

        text = text_columns(record.inputs)
        yield from _converted(source, encoded, id_column, whole_ids, text, decimal, record.reads())
        gaps.report()

    return _write(pieces, source, out, id_column, **{ENCODER_HASH: model.encoder_hash})


def predict_chunks(
    folder: Path, source: Path, id_column: str | None, whole_ids: bool = False, typed: bool = False
) -> Iterator[pd.DataFrame]:
    """Needs only model.json and head.safetensors of the model's files."""
    from infocensor.model.api import check_origin, head_outputs, released_matrix
    from infocensor.model.files import load_head, load_record

    read = folder_reader(model_folder(folder))
    record = load_record(read, folder)
    head, values = load_head(read, record, folder), record.class_values() if typed else {}

    def predicted(piece: pd.DataFrame) -> pd.DataFrame:
        check_origin(piece, record.sha256[ENCODER], str(source))
        released = released_matrix(piece, record.network.dim, str(source))
        answers = record.task.answers(head_outputs(head, released))
        return answers.assign(prediction=answers["prediction"].map(values)) if values else answers

    return _converted(source, predicted, id_column, whole_ids)


def predict_file(
    folder: Path, source: Path, out: Path, id_column: str | None = None, typed: bool = False
) -> int:
    return _write(
        partial(predict_chunks, folder, source, id_column, typed=typed), source, out, id_column
    )
