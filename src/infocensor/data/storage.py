"""The processed dataset on disk: one Parquet file that describes itself."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from infocensor.data.dataset import GROUP, GROUP_HASH, PADDING, Dataset, encode_labels, no_target
from infocensor.data.membership import stack_hashes
from infocensor.data.schema import CONTENT, InputFormat, Schema, input_columns
from infocensor.data.splits import ROLE_COLUMNS
from infocensor.support.errors import InputError
from infocensor.support.files import atomic, json_bytes, parse_versioned
from infocensor.support.lazy import torch
from infocensor.tables.formats import PROCESSED
from infocensor.tables.shards import is_source, locate

FORMAT_VERSION = 4


class DatasetRecord(Schema):
    """The metadata of a processed dataset: what it holds, and what was left out."""

    format_version: int = FORMAT_VERSION
    rows: int
    features: int | None
    # Attributes that determine the target, such as identity. Fairness means nothing for those.
    identifying: tuple[str, ...]
    classes: dict[str, int]
    class_names: dict[str, tuple[str, ...]]
    dropped: dict[str, int]
    # Whether the source has the known size of the dataset that the paper used.
    published: bool
    # The reason to think that people have several rows, though no group was declared. With such a
    # reason, the dataset gets no certificate.
    undeclared: str | None = None
    # Which of `split.folds` this file is, and a description of the split for reports.
    fold: int | None = None
    protocol: str = ""


def write_dataset(path: Path, columns: dict[str, Any], record: DatasetRecord) -> None:
    """Writes the columns to a Parquet file atomically, with the record in its metadata."""
    metadata = {PROCESSED: json_bytes(record.model_dump(mode="json"))}
    with atomic(path) as scratch:
        pq.write_table(pa.table(columns, metadata=metadata), scratch, compression="zstd")


def find_record(path: Path | pa.Buffer | IO[bytes]) -> DatasetRecord | None:
    """Returns the record inside a Parquet file, or None if `preprocess` did not write the file."""
    try:
        content = (pq.read_schema(path).metadata or {}).get(PROCESSED)
    except pa.ArrowException:
        return None
    if content is None:
        return None
    return DatasetRecord.model_validate(parse_versioned(content, FORMAT_VERSION, path))


def read_record(path: Path) -> DatasetRecord:
    """Returns a processed file's record, or raises an InputError if it has none."""
    record = find_record(path) if path.is_file() else None
    if record is None:
        raise InputError(f"{path} is missing or damaged. Run `dvc repro preprocess` to make it.")
    return record


def pad_tokens(documents: Any) -> torch.Tensor:
    """Returns lists of token ids as one tensor, padded to the longest."""
    rows = [torch.tensor(np.asarray(ids), dtype=torch.int32) for ids in documents]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def stack_images(images: Any, side: int) -> torch.Tensor:
    """Returns the RGB bytes of square images as a tensor of shape (rows, side, side, 3)."""
    return torch.frombuffer(bytearray().join(images), dtype=torch.uint8).view(-1, side, side, 3)


def stored_inputs(frame: pd.DataFrame, inputs: InputFormat) -> torch.Tensor:
    """Returns the input tensor from the columns of a processed file."""
    if inputs.kind == "image":
        return stack_images(frame["pixels"], inputs.size)
    if inputs.kind == "tokens":
        return pad_tokens(frame["tokens"])
    return torch.from_numpy(frame[input_columns(inputs)].to_numpy(np.float32).copy(order="C"))


def read_dataset(path: Path) -> Dataset:
    """Loads a processed file."""
    return _dataset(read_record(path), pq.read_table(path).to_pandas())


def parse_dataset(content: bytes) -> tuple[Dataset, DatasetRecord]:
    """Loads a processed file from its bytes, and returns the dataset and its record."""
    record = find_record(pa.py_buffer(content))
    if record is None:
        raise InputError("The stored dataset is not one that `preprocess` wrote.")
    return _dataset(record, pq.read_table(pa.py_buffer(content)).to_pandas()), record


def _dataset(record: DatasetRecord, frame: pd.DataFrame) -> Dataset:
    labels = {name: encode_labels(frame[name], names) for name, names in record.class_names.items()}
    hashes = frame.get(GROUP_HASH) if record.group else None
    return Dataset(
        kind=record.inputs.kind,
        inputs=stored_inputs(frame, record.inputs),
        input_size=record.inputs.size,
        target=no_target(len(frame)) if record.target is None else labels[record.target],
        sensitive={name: labels[name] for name in record.sensitive},
        row_ids=frame["row_id"].to_numpy(str),
        roles={column: frame[column].to_numpy(str) for column in ROLE_COLUMNS if column in frame},
        groups=frame[GROUP].to_numpy() if record.group else None,
        keeps=record.keeps,
        shape=record.inputs.shape,
        contents=stack_hashes(frame[CONTENT]) if record.inputs.backbone else None,
        id_hashes=None if hashes is None else torch.tensor(hashes.to_numpy()),
    )


def source_record(data: Any) -> DatasetRecord | None:
    """Returns the record of a user's data if that is one processed file, and otherwise None."""
    if not is_source(data):
        return None
    system, path = locate(data)
    if not system.isfile(path):
        return None
    with system.open(path) as file:
        return find_record(file) if file.read(4) == b"PAR1" else None


def is_processed(data: Any) -> bool:
    """Returns whether a user's data is a file that `preprocess` wrote."""
    return source_record(data) is not None
