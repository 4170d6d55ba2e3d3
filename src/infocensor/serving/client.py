"""The client side, from a table's rows to their releases. Tables and embeddings need no torch."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from infocensor.data.backbone import LongTexts
from infocensor.data.raw import read_inputs, tabled, texts_as_table
from infocensor.data.schema import InputFormat
from infocensor.models.dense import DenseEncoder, Floats, is_dense
from infocensor.serving.encoding import Encoding, reader_options
from infocensor.serving.folder import (
    ENCODER,
    FORMAT_VERSION,
    HEAD,
    RECORD,
    ClientRecord,
    checksum_holds,
    folder_reader,
    leak_from_other_files,
    model_folder,
    read_verified,
)
from infocensor.serving.noise import Ids, NoiseSource
from infocensor.support.keys import key_for
from infocensor.support.runtime import DeviceChoice, with_device_and_jobs
from infocensor.tables.frames import find_column, fold
from infocensor.tables.ids import MAX_GROUP_COLUMNS
from infocensor.tables.reader import aligned, as_pandas, as_table
from infocensor.tables.shards import source_name
from infocensor.tables.values import DateOrder, DecimalMark


class Client(ABC):
    """The part of a model that `encode` needs."""

    record: ClientRecord

    @property
    @abstractmethod
    def encoder_hash(self) -> str:
        """The SHA-256 of encoder.safetensors, by which audits and cards name a model."""

    @property
    @abstractmethod
    def stochastic(self) -> bool:
        """Whether the encoder adds noise to its releases."""

    @abstractmethod
    def release(self, inputs: Any, noise: NoiseSource, ids: Ids | None, contents: Any) -> Floats:
        """Returns each row's release, before any personal rotation.

        `inputs` and `contents` are what `read` returned.
        """

    def read(self, frame: pd.DataFrame, layout: InputFormat, origin: Any) -> tuple[Any, Any]:
        """Returns the rows' encoder inputs, and the contents from which keyed noise is derived.

        See `Inputs` for the difference between the two.
        """
        return read_inputs(frame, layout, origin, source_name(origin))

    @with_device_and_jobs
    def encode(
        self,
        data: Any,
        *,
        ids: Any = None,
        group: Any = None,
        noise_key: str | bytes | None = None,
        seed: int | None = None,
        query: bool = False,
        long_texts: LongTexts | None = None,
        decimal: DecimalMark | None = None,
        dates: DateOrder | None = None,
        constant: str | Sequence[str] = (),
        unusual: str | Sequence[str] = (),
        accept_leak: bool = False,
        device: DeviceChoice | None = None,
        jobs: int | None = None,
    ) -> Floats:
        """Returns one release for each row, in the rows' order.

        If the model has a target, a blank text gets a row of NaN, and so no prediction.

        Args:
            data: A path, data frame, array or tensor, with the columns that the model reads. A
                text model also takes a list or series of texts.
            ids: A column's name, or an id for each row. With ids the noise is derived from a key,
                so a record that is sent again gets the same vector. Without them the noise is
                fresh, and each resend leaks more.
            group: The person that each row belongs to, as a column's name or a value for each row.
                Each person's own key is then derived from `noise_key`. With a list of column
                names, or a data frame, all the columns together identify a person.
            noise_key: A secret of 16 characters or more, or a key from `person_key`. By default it
                is `INFOCENSOR_NOISE_KEY`. A personal model needs one. Any other model takes one
                only with `ids`, and without one uses a key that is created once on this machine.
            seed: For tests only: whoever knows it can subtract the noise.
            query: The texts are queries, for which a backbone may have another prompt.
            long_texts: Whether texts past the backbone's length are "cut", or embedded in "parts".
            decimal, dates: How to parse texts such as 1,234 and 01/02/2024, if not as in training.
            constant: Inputs that are meant to be blank or unknown throughout.
            unusual: Inputs whose values are correct, though they look like another unit or scale.
            accept_leak: Use a model that failed its audit, or ids or an order of the rows that
                leak an attribute.
            device, jobs: As for `audit`. Only a backbone runs on a GPU.

        Example:
            z = model.encode(new_rows, ids="customer")
        """
        layout = self.record.inputs.reading(
            query=query, long_texts=long_texts, decimal=decimal, dates=dates
        )
        if layout.reads_texts:
            data = texts_as_table(data, str(layout.column))
        id_columns = _group_column_names(group, self.record)
        if isinstance(ids, str):
            id_columns.append(ids)
        options = reader_options(self.record, layout, id_columns, decimal, not accept_leak)
        options["has_ids"] = isinstance(ids, str) or isinstance(group, str)
        frame = as_table(tabled(data, layout.backbone), **options)
        row_ids = None if ids is None else _ids_by_row(ids, "ids", data, frame)
        people = None if group is None else _group_by_row(group, data, frame, self.record)
        encoding = Encoding(
            self,
            data,
            id_name=None if row_ids is None else str(row_ids.name),
            group_names=[] if people is None else list(people.columns),
            keeps_order=True,
            noise_key=noise_key,
            seed=seed,
            query=query,
            long_texts=long_texts,
            decimal=decimal,
            dates=dates,
            constant=constant,
            unusual=unusual,
            accept_leak=accept_leak,
        )
        released = encoding.release(frame, row_ids, people)
        encoding.finish()
        return released

    def person_key(self, key: str | bytes, person: object) -> str:
        """Derives the key for one person's devices. It works for no other person or model.

        Args:
            key: The backend's secret key, as `encode` takes it.
            person: Their id, as in `group`. If that has several parts, a tuple of them.

        Example:
            z = model.encode(query, noise_key=model.person_key(key, "u17"))
        """
        return key_for(key, self.encoder_hash, person, self.record.group_columns)


def _group_column_names(group: Any, record: ClientRecord) -> list[str]:
    """Returns `group` as a list of column names, or [] if it must be a value for each row."""
    if isinstance(group, str):
        return [group]
    is_short = isinstance(group, list | tuple) and len(group) <= MAX_GROUP_COLUMNS
    if is_short and all(isinstance(name, str) for name in group):
        return [] if any(map(record.reads(), group)) else list(group)
    return []


def _ids_by_row(ids: Any, role: str, data: Any, frame: pd.DataFrame) -> pd.Series:
    """Returns the column that is named, or the given values in the order of the rows."""
    if isinstance(ids, str):
        return frame[find_column(frame, ids, source_name(data))]
    # An object array keeps NumPy from rounding large integer ids in a list of mixed types.
    values = np.fromiter(ids, object) if isinstance(ids, list | tuple) else ids
    name = str(getattr(ids, "name", None) or "")
    return pd.Series(aligned(values, role, data, len(frame))[0], frame.index, name=name)


def _group_by_row(group: Any, data: Any, frame: pd.DataFrame, record: ClientRecord) -> pd.DataFrame:
    """Returns a column for each part of the id of each row's person."""
    names, parts = _group_column_names(group, record), [group]
    all_columns = len(names) > 1 and all(fold(name) in map(fold, frame.columns) for name in names)
    if names and (all_columns or len(names) != len(frame)):
        parts = list(names)
    elif isinstance(table := as_pandas(group), pd.DataFrame):
        parts = [column for _, column in table.items()]
    elif record.group_columns and all(isinstance(person, tuple | list) for person in group):
        # Each row has a tuple, as `person_key` takes it.
        parts = list(zip_longest(*group))
    return pd.concat([_ids_by_row(part, "group", data, frame) for part in parts], axis=1)


@dataclass(frozen=True)
class DenseClient(Client):
    """A client in NumPy alone. Its releases equal those of the same folder's `Model` exactly."""

    record: ClientRecord
    encoder: DenseEncoder
    adds_noise: bool

    @property
    def encoder_hash(self) -> str:
        return self.record.sha256[ENCODER]

    @property
    def stochastic(self) -> bool:
        return self.adds_noise

    def read(self, frame: pd.DataFrame, layout: InputFormat, origin: Any) -> tuple[Floats, Floats]:
        assert layout.table is not None
        values = layout.table.apply(frame, source_name(origin))
        return values, values

    def release(
        self, inputs: Floats, noise: NoiseSource, ids: Ids | None, contents: Floats
    ) -> Floats:
        mean, scale = self.encoder.distribution(inputs)
        if not self.adds_noise:
            return mean
        # The noise is float64, so the sum is computed in float64, exactly as in `add_noise`.
        return np.asarray(mean + scale * noise(contents, mean.shape[1], ids), np.float32)


def dense_client(path: Path) -> DenseClient | None:
    """Loads a `DenseClient`, or returns None if the folder holds no intact dense model of tables.

    The model must have a valid checksum. If it is damaged, `load` says what is wrong.
    """
    read = folder_reader(folder := model_folder(path))
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(read(RECORD))
        version, field_names = document["format_version"], ClientRecord.model_fields
        document["known_leak"] = document.get("known_leak") or leak_from_other_files(
            folder, document
        )
        record = ClientRecord(**{name: document[name] for name in field_names if name in document})
        encoder, _ = (read_verified(read, name, record, path) for name in (ENCODER, HEAD))
        network, release = document["network"], document["release"]
        is_intact = version <= FORMAT_VERSION and checksum_holds(read)
        if is_intact and is_dense(network["kind"], release) and record.inputs.table:
            dense = DenseEncoder(safetensors.numpy.load(encoder), network)
            return DenseClient(record, dense, release in ("sample", "measured"))
    return None
