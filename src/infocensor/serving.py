"""The client's half and the server's half, from file to file, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from infocensor.data.raw import model_inputs, raw_columns, text_columns
from infocensor.errors import InputError
from infocensor.model import Model, class_probabilities, released_matrix
from infocensor.model_files import folder_reader, load_head, load_record, model_folder
from infocensor.noise import NoiseSource
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.reader import find_column, read_chunks, spread
from infocensor.tables.writer import write_chunks

# Bounds the memory that a piece's images or representations take.
PIECE_ROWS = 8192


def _pieces(source: Path, text: list[str], decimal: DecimalMark | None) -> Iterator[pd.DataFrame]:
    for chunk in read_chunks(source, text=text, decimal=decimal):
        for start in range(0, len(chunk), PIECE_ROWS):
            yield chunk.iloc[start : start + PIECE_ROWS]


def _with_ids(
    output: pd.DataFrame, piece: pd.DataFrame, column: str | None, source: Path
) -> pd.DataFrame:
    if column is None:
        return output
    ids = piece[find_column(piece, column, str(source))].reset_index(drop=True)
    if ids.name in output:
        raise InputError(f"The id column cannot be named '{ids.name}', which the output uses.")
    # As text, so that every piece has the same type whatever gaps it holds.
    return pd.concat([ids.astype("str"), output], axis=1)


def _check_distinct(source: Path, out: Path) -> None:
    if out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"{out} is the input itself. Give another name to --out.")


def encode_file(
    model: Model,
    source: Path,
    out: Path,
    noise: NoiseSource,
    *,
    id_column: str | None = None,
    decimal: DecimalMark | None = None,
) -> int:
    """Writes the released representation and nothing else but the id. Returns the row count."""
    _check_distinct(source, out)
    record = model.record
    private = {
        name.casefold() for name in (*record.sensitive, record.target, *raw_columns(record.inputs))
    }
    if id_column is not None and id_column.strip().casefold() in private:
        raise InputError(
            f"'{id_column}' is the attribute, the target or an input of this model, and is never "
            "written out."
        )
    text = text_columns(record.inputs) + ([id_column] if id_column else [])

    def encoded(piece: pd.DataFrame) -> pd.DataFrame:
        released = model.release(model_inputs(piece, record.inputs, source, str(source)), noise)
        return _with_ids(spread("z", released), piece, id_column, source)

    return write_chunks(map(encoded, _pieces(source, text, decimal)), out)


def predict_chunks(folder: Path, source: Path, id_column: str | None) -> Iterator[pd.DataFrame]:
    """Needs only model.json and head.safetensors of the model's files."""
    read = folder_reader(model_folder(folder))
    record = load_record(read, folder)
    head = load_head(read, record, folder)
    for piece in _pieces(source, [id_column] if id_column else [], None):
        probabilities = class_probabilities(
            head, released_matrix(piece, record.network.dim, str(source))
        )
        output = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in record.classes])
        output.insert(0, "prediction", np.array(record.classes)[probabilities.argmax(1)])
        yield _with_ids(output, piece, id_column, source)


def predict_file(folder: Path, source: Path, out: Path, id_column: str | None = None) -> int:
    _check_distinct(source, out)
    return write_chunks(predict_chunks(folder, source, id_column), out)
