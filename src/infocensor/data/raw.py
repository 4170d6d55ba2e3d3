"""Turning a user's raw rows into a trained model's inputs."""

from __future__ import annotations

import posixpath
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from infocensor.data.backbone import Backbone, Inputs, TextOptions
from infocensor.data.dataset import UNKNOWN
from infocensor.data.membership import stack_hashes
from infocensor.data.schema import CONTENT, InputFormat
from infocensor.data.storage import (
    is_processed,
    pad_tokens,
    source_record,
    stack_images,
    stored_inputs,
)
from infocensor.data.tokens import token_ids
from infocensor.support.errors import InputError, reject_unused_options
from infocensor.support.lazy import torch
from infocensor.support.spec import explained
from infocensor.tables.embeddings import failed_inputs, is_embedding
from infocensor.tables.frames import find_column
from infocensor.tables.selection import Selection
from infocensor.tables.shards import folder_of, is_source, source_name

# The input of a user's own module is a tensor. In a table, this column of row numbers stands in.
TENSOR_ROW = "tensor_row"


def open_backbone(
    data: Any,
    backbone: str | torch.nn.Module | None,
    text: str | None,
    image: str | None,
    side: int | None,
    **text_options: Any,
) -> Backbone | None:
    """Returns the backbone that the user's options name, or None if they name none.

    `text` and `image` name the input column. `text_options` are the keys of `TextOptions`.
    """
    for name, value in text_options.items():
        reject_unused_options(
            (f"--{name.replace('_', '-')}", value is not None and not text, "--text")
        )
    with explained("The backbone"):
        options = TextOptions(**text_options)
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
    if not backbone:
        return None
    return Backbone.named("image" if image else "text", backbone, side, texts=options)


def tabled(data: Any, backbone: Backbone | None) -> Any:
    """Returns `data`, or a table of its row numbers if it is the tensor for a user's own module."""
    if backbone is None or backbone.kind != "module":
        return data
    return pd.DataFrame({TENSOR_ROW: range(len(backbone.rows_of(data)))})


def texts_as_table(data: Any, column: str) -> Any:
    """Returns a list or series of texts as a table with that column, and other data as it is."""
    if isinstance(data, pd.Series):
        return data.to_frame(column)
    is_sequence = isinstance(data, list | tuple) or (
        isinstance(data, np.ndarray) and data.ndim == 1
    )
    if is_sequence and len(data) and all(text is None or isinstance(text, str) for text in data):
        return pd.DataFrame({column: list(data)})
    return data


def texts(column: pd.Series) -> pd.Series:
    """Returns the cells as stripped strings, with "" for a missing value."""
    return column.astype(object).fillna("").astype(str).str.strip()


def blank_texts(frame: pd.DataFrame, inputs: InputFormat, origin: Any) -> np.ndarray:
    """Returns which rows lack the text that a model reads."""
    if not inputs.reads_texts or is_processed(origin):
        return np.zeros(len(frame), bool)
    column = frame[find_column(frame, str(inputs.column), source_name(origin))]
    return (texts(column) == "").to_numpy(bool, copy=True)


def with_failures(selection: Selection, backbone: Backbone | None) -> Selection:
    """Returns the selection with the rows marked whose text is blank or whose embedding failed."""
    inputs = selection.rest
    if backbone is None:
        return replace(
            selection, failed=failed_inputs(inputs), partly_failed=not is_embedding(inputs)
        )
    if backbone.kind == "text" and inputs.shape[1] == 1:
        return replace(selection, failed=inputs.index[texts(inputs.iloc[:, 0]) == ""])
    return selection


def cut_share(column: pd.Series, backbone: Backbone) -> float | None:
    """Returns the share of the texts that the backbone truncates, and warns if there are any.

    It returns None if the backbone is not for text.
    """
    if backbone.kind != "text":
        return None
    long = backbone.are_long(texts(column)) if backbone.long_texts == "cut" else np.zeros(1)
    if long.any():
        warnings.warn(
            f"{long.sum():,} of {len(long):,} texts are longer than {backbone.name} reads, and are "
            "cut. To embed them in parts, pass --long-texts parts.",
            stacklevel=2,
        )
    return round(float(long.mean()), 3)


def image_paths(names: pd.Series, origin: Any) -> tuple[Any, list[str]]:
    """Returns the file system of the named images, and their paths on it."""
    system, folder = folder_of(origin if is_source(origin) else ".")
    return system, [posixpath.join(folder, Path(name).as_posix()) for name in texts(names)]


def _images(names: pd.Series, origin: Any, layout: Backbone | int, source: str) -> Iterator[bytes]:
    """Yields the pixels of each named image, resized for a backbone or to a given side."""
    # This is imported here, so that a model for tables needs no Pillow.
    from infocensor.data.images import IMAGE_SUFFIXES, decode_images, squashed

    system, paths = image_paths(names, origin)
    files = ((path, system.cat_file(path) if system.isfile(path) else b"") for path in paths)
    resize = layout.framer() if isinstance(layout, Backbone) else squashed(layout)
    for row, image in zip(names.index, decode_images(files, resize), strict=True):
        if image.pixels is None:
            # The cell may be a private text, in a column that was named by mistake.
            is_path = image.name.lower().endswith(tuple(IMAGE_SUFFIXES))
            shown = image.name if is_path else f"the file that '{names.name}' names"
            raise InputError(f"{source}, row {row}: {shown} is missing or is not an image.")
        yield image.pixels


def embedded(column: pd.Series, backbone: Backbone, origin: Any, source: str) -> Inputs:
    """Embeds a column of texts, of image paths, or of row numbers in the tensor `origin`."""
    records: Any = texts(column)
    if backbone.kind == "image":
        side = backbone.shape[0]
        records = (stack_images([p], side)[0] for p in _images(column, origin, backbone, source))
    elif backbone.kind == "module":
        records = map(backbone.rows_of(origin).__getitem__, column.tolist())
    return backbone.embed(records, len(column))


def read_inputs(frame: pd.DataFrame, inputs: InputFormat, origin: Any, source: str) -> Inputs:
    """Converts a frame of raw or already processed rows into a model's inputs.

    `origin` is where the frame came from. If that is a file, image paths are relative to its
    folder. `source` names the data in messages.
    """
    if (record := source_record(origin)) is not None:
        ignored: Any = {"table": {"vectors", "magnitudes", "shape"}, "cut": True}
        if record.inputs.model_dump(exclude=ignored) != inputs.model_dump(exclude=ignored):
            raise InputError(f"{source} was processed differently from this model's training data.")
        values = stored_inputs(frame, inputs)
        return Inputs(values, stack_hashes(frame[CONTENT]) if inputs.backbone else values)
    if inputs.table is not None:
        values = torch.from_numpy(inputs.table.apply(frame, source))
        return Inputs(values, values)
    column = frame[find_column(frame, str(inputs.column), source)]
    if inputs.backbone is not None:
        return embedded(column, inputs.backbone, origin, source)
    if inputs.kind == "image":
        values = stack_images(_images(column, origin, inputs.size, source), inputs.size)
    else:
        # This is imported here, so that other models need not load the list of emoji.
        from infocensor.data.tokens import tokenize_tweet

        documents = (tokenize_tweet(text)[: inputs.max_tokens] for text in texts(column))
        ids = token_ids(documents, inputs.vocabulary or ())
        values = pad_tokens(document or [UNKNOWN] for document in ids)
    return Inputs(values, values)
