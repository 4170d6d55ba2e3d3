"""Turning a user's raw rows into a trained model's inputs."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from infocensor.data.images import decode_images
from infocensor.data.schema import InputFormat
from infocensor.data.storage import find_record, pad_tokens, stack_images, stored_inputs
from infocensor.data.tweets import tokenize_tweet
from infocensor.data.vocabulary import UNKNOWN, token_ids
from infocensor.support.errors import InputError
from infocensor.tables.frames import find_column


def _images(names: pd.Series, folder: Path, side: int, source: str) -> Tensor:
    paths = [folder / str(name).strip() for name in names]
    files = ((str(path), path.read_bytes() if path.is_file() else b"") for path in paths)
    images = list(decode_images(files, side))
    for row, image in zip(names.index, images, strict=True):
        if image.pixels is None:
            raise InputError(f"{source}, row {row}: {image.name} is missing or is not an image.")
    return stack_images((image.pixels for image in images), side)


def model_inputs(frame: pd.DataFrame, inputs: InputFormat, origin: Any, source: str) -> Tensor:
    """`origin` is where the frame came from. If it is a path, images lie relative to it."""
    path = Path(origin) if isinstance(origin, str | Path) else None
    if path is not None and (record := find_record(path)) is not None:
        unused = {"table": {"vectors"}}
        if record.inputs.model_dump(exclude=unused) != inputs.model_dump(exclude=unused):
            raise InputError(f"{source} was processed differently from this model's training data.")
        return stored_inputs(frame, inputs)
    if inputs.table is not None:
        return torch.from_numpy(inputs.table.apply(frame, source))
    column = frame[find_column(frame, str(inputs.column), source)]
    if inputs.kind == "image":
        return _images(column, path.parent if path else Path(), inputs.size, source)
    documents = (
        tokenize_tweet(text)[: inputs.max_tokens] for text in column.fillna("").astype(str)
    )
    return pad_tokens(ids or [UNKNOWN] for ids in token_ids(documents, inputs.vocabulary or ()))
