"""Turning a user's raw rows into a trained model's inputs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from infocensor.data.backbone import Backbone, Inputs
from infocensor.data.dataset import UNKNOWN
from infocensor.data.membership import stack_hashes
from infocensor.data.schema import CONTENT, InputFormat
from infocensor.data.storage import find_record, pad_tokens, stack_images, stored_inputs
from infocensor.data.tokens import token_ids
from infocensor.support.errors import InputError
from infocensor.support.lazy import torch
from infocensor.tables.frames import find_column
from infocensor.tables.selection import Selection

# A tensor for a user's own module stands in a table as this column of row numbers.
TENSOR_ROW = "tensor_row"


def open_backbone(
    data: Any,
    backbone: str | torch.nn.Module | None,
    text: str | None,
    image: str | None,
    side: int | None,
) -> Backbone | None:
    if side is not None and (image is None or not 8 <= side <= 1024):
        raise InputError("--image-size goes with --image, and is from 8 to 1,024 pixels.")
    columns = (text is not None) + (image is not None)
    if isinstance(backbone, torch.nn.Module) and not columns:
        return Backbone.of(backbone, data)
    if isinstance(backbone, torch.nn.Module) or columns != (backbone is not None):
        raise InputError(
            "Give one of --text COL and --image COL, with --backbone NAME: for instance "
            "sentence-transformers/all-MiniLM-L6-v2 for texts, or facebook/dinov2-small for images."
        )
    return Backbone.named("image" if image else "text", backbone, side) if backbone else None


def tabled(data: Any, backbone: Backbone | None) -> Any:
    """What to read as a table, in place of `data`."""
    if backbone is None or backbone.kind != "module":
        return data
    return pd.DataFrame({TENSOR_ROW: range(len(backbone.rows_of(data)))})


def texts(column: pd.Series) -> pd.Series:
    return column.astype(object).fillna("").astype(str).str.strip()


def with_text(chosen: Selection) -> Selection:
    """Without the rows in which its one column is blank."""
    if (blank := texts(chosen.rest.iloc[:, 0]) == "").any():
        warnings.warn(f"{blank.sum():,} rows have no text, and are left out.", stacklevel=3)
    return chosen.take(~blank)


def _images(names: pd.Series, origin: Any, side: int, source: str) -> Iterator[bytes]:
    from infocensor.data.images import decode_images  # A table needs no Pillow.

    folder = Path(origin).parent if isinstance(origin, str | Path) else Path()
    paths = (folder / name for name in texts(names))
    files = ((str(path), path.read_bytes() if path.is_file() else b"") for path in paths)
    for row, image in zip(names.index, decode_images(files, side), strict=True):
        if image.pixels is None:
            raise InputError(f"{source}, row {row}: {image.name} is missing or is not an image.")
        yield image.pixels


def embedded(column: pd.Series, backbone: Backbone, origin: Any, source: str) -> Inputs:
    records: Any = texts(column)
    if backbone.kind == "image":
        side = backbone.shape[0]
        records = (stack_images([p], side)[0] for p in _images(column, origin, side, source))
    elif backbone.kind == "module":
        records = map(backbone.rows_of(origin).__getitem__, column.tolist())
    return backbone.embed(records, len(column))


def read_inputs(frame: pd.DataFrame, inputs: InputFormat, origin: Any, source: str) -> Inputs:
    """`origin` is where the frame came from. If it is a path, images lie relative to it."""
    path = Path(origin) if isinstance(origin, str | Path) else None
    if path is not None and (record := find_record(path)) is not None:
        unused = {"table": {"vectors"}}
        if record.inputs.model_dump(exclude=unused) != inputs.model_dump(exclude=unused):
            raise InputError(f"{source} was processed differently from this model's training data.")
        values = stored_inputs(frame, inputs)
        return Inputs(values, stack_hashes(frame[CONTENT]) if inputs.backbone else values)
    if inputs.table is not None:
        return Inputs(values := torch.from_numpy(inputs.table.apply(frame, source)), values)
    column = frame[find_column(frame, str(inputs.column), source)]
    if inputs.backbone is not None:
        return embedded(column, inputs.backbone, origin, source)
    if inputs.kind == "image":
        values = stack_images(_images(column, origin, inputs.size, source), inputs.size)
    else:
        from infocensor.data.tokens import tokenize_tweet  # Nor the list of emoji.

        documents = (tokenize_tweet(text)[: inputs.max_tokens] for text in texts(column))
        ids = token_ids(documents, inputs.vocabulary or ())
        values = pad_tokens(document or [UNKNOWN] for document in ids)
    return Inputs(values, values)
