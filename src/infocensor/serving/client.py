"""The client's half: from a table's rows to what is sent. Tables and embeddings need no torch."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from infocensor.data.backbone import LongTexts
from infocensor.data.raw import read_inputs, tabled
from infocensor.data.schema import InputFormat, text_columns
from infocensor.models.dense import DenseEncoder, Floats, is_dense
from infocensor.serving.folder import (
    ENCODER,
    FORMAT_VERSION,
    HEAD,
    RECORD,
    ClientRecord,
    checked,
    folder_reader,
    leak_beside,
    model_folder,
    refuse_leak,
    seal_holds,
)
from infocensor.serving.inspection import Inspection
from infocensor.serving.noise import Ids, NoiseSource, Secrets
from infocensor.support.errors import InputError
from infocensor.support.keys import QUERY, key_for, turned
from infocensor.support.runtime import DeviceChoice, placed
from infocensor.tables.frames import find_column, fold
from infocensor.tables.labels import id_texts
from infocensor.tables.reader import aligned, as_table
from infocensor.tables.shards import source_name


class Client(ABC):
    """What `encode` needs of a model."""

    record: ClientRecord

    @property
    @abstractmethod
    def encoder_hash(self) -> str:
        """The SHA-256 of encoder.safetensors, by which audits and cards name a model."""

    @property
    @abstractmethod
    def stochastic(self) -> bool: ...

    @abstractmethod
    def release(
        self, inputs: Any, noise: NoiseSource, ids: Ids | None, contents: Any
    ) -> Floats: ...

    def read(self, frame: pd.DataFrame, layout: InputFormat, origin: Any) -> tuple[Any, Any]:
        """The rows' inputs and contents, as in `Inputs`."""
        return read_inputs(frame, layout, origin, source_name(origin))

    @placed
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
        constant: str | Sequence[str] = (),
        unusual: str | Sequence[str] = (),
        accept_leak: bool = False,
        device: DeviceChoice | None = None,
        jobs: int | None = None,
    ) -> Floats:
        """One release of each row.

        Args:
            data: A path, data frame, array or tensor, with the columns that the model reads.
            ids: A column's name, or an id for each row. With ids the noise is keyed, so a resend
                is the same vector. Without them it is fresh, and each resend leaks more.
            group: Whose each row is, likewise. Their own key is then derived from `noise_key`.
            noise_key: A secret of 16 characters or more, or what `person_key` gave. By default it
                is `INFOCENSOR_NOISE_KEY`. A personal model needs one. For any other it goes with
                `ids`, and one is else made once for this machine.
            seed: For tests only: whoever knows it can subtract the noise.
            query: The texts are queries, for which a backbone may have another prompt.
            long_texts: Whether texts past the backbone's length are "cut", or embedded in "parts".
            constant: Inputs that are meant to be blank or unknown throughout.
            unusual: Inputs whose values are meant, though they look like another unit or scale.
            accept_leak: Use a model that did not pass its budget, or ids that tell an attribute.
            device, jobs: As for `audit`. Only a backbone runs on a GPU.

        Example:
            z = model.encode(new_rows, ids="customer")
        """

        def name_of(given: Any) -> str | None:
            named = given is None or isinstance(given, str)
            return given if named else str(getattr(given, "name", None) or "")

        encoding = Encoding(
            self,
            data,
            id_name=name_of(ids),
            group_name=name_of(group),
            noise_key=noise_key,
            seed=seed,
            query=query,
            long_texts=long_texts,
            constant=constant,
            unusual=unusual,
            accept_leak=accept_leak,
        )
        named, reads = [n for n in (ids, group) if isinstance(n, str)], self.record.reads()
        frame = as_table(
            tabled(data, self.record.inputs.backbone),
            [*text_columns(self.record.inputs), *named],
            use=lambda column: reads(column) or fold(column) in map(fold, named),
        )

        def column(given: Any, role: str) -> pd.Series | None:
            if isinstance(given, str):
                return frame[find_column(frame, given, source_name(data))]
            # As objects, or NumPy would round large ids that stand beside others.
            given = np.array(given, object) if isinstance(given, list | tuple) else given
            return given if given is None else pd.Series(aligned(given, role, data, len(frame))[0])

        released = encoding.release(frame, column(ids, "ids"), column(group, "group"))
        encoding.finish()
        return released

    def person_key(self, key: str | bytes, person: object) -> str:
        """The key for one person's devices. It is of no use for another person or model.

        Args:
            key: The backend's own, as `encode` takes it.
            person: Their id, as in `group`.

        Example:
            z = model.encode(query, noise_key=model.person_key(key, "u17"))
        """
        return key_for(key, self.encoder_hash, person)


def _check_id(record: ClientRecord, name: str, accept_leak: bool) -> None:
    if record.is_private(name):
        raise InputError(
            f"'{name}' is an attribute, the target or an input of this model, so it cannot be "
            "the id, and is never written out."
        )
    if (reason := record.telling_id(name)) and not accept_leak:
        raise InputError(
            f"{reason} To send it all the same, pass --accept-leak, or accept_leak=True in Python."
        )


class Encoding:
    """One pass of a client over a table, piece by piece. It first refuses whatever would leak."""

    def __init__(
        self,
        client: Client,
        origin: Any,
        *,
        id_name: str | None,
        group_name: str | None,
        noise_key: str | bytes | None,
        seed: int | None,
        query: bool,
        long_texts: LongTexts | None,
        constant: str | Sequence[str],
        unusual: str | Sequence[str],
        accept_leak: bool,
    ) -> None:
        """A name is None with no such column, and empty for values that have no name."""
        record, self.client, self.origin = client.record, client, origin
        refuse_leak(record.known_leak, accept_leak)
        for name in filter(None, (id_name, group_name)):
            _check_id(record, name, accept_leak)
        self.secrets = Secrets(
            seed,
            noise_key,
            client.encoder_hash,
            has_ids=id_name is not None,
            personal=record.personal,
        )
        if record.personal and group_name is None:
            self.secrets.keys(None, 0)
        self.layout = record.inputs.reading(query=query, long_texts=long_texts)
        self.inspection, self.constant = Inspection(self.layout, origin, unusual), constant

    def release(
        self, frame: pd.DataFrame, ids: pd.Series | None, group: pd.Series | None
    ) -> Floats:
        inputs, contents = self.client.read(frame, self.layout, self.origin)
        long, source = self.inspection.count(frame, inputs), self.inspection.source
        names, people = (
            None if given is None else id_texts(given.set_axis(frame.index), source)
            for given in (ids, group)
        )
        if names and self.client.stochastic and not self.secrets.unkeyed:
            if None in names:
                row = frame.index[names.index(None)]
                raise InputError(
                    f"{source}, row {row} has no id, which keys its noise. Fill it in."
                )
            names = self._kept_apart(names, long)
        released = self.client.release(inputs, self.secrets.noise(people), names, contents)
        return (
            turned(released, self.secrets.keys(people, len(frame)))
            if self.secrets.personal
            else released
        )

    def _kept_apart(self, ids: Ids, long: np.ndarray) -> list[str | None]:
        """One text that is embedded in two ways must not get the same noise, which would cancel."""
        now, usual = self.layout.backbone, self.client.record.inputs.backbone
        if now is None or usual is None:
            return list(ids)
        asked, other = QUERY * (now.prompt != usual.prompt), now.long_texts != usual.long_texts
        marks = (f"{now.long_texts}\0" * (other and cut) for cut in long.tolist())
        return [f"{asked}{mark}{name}" for mark, name in zip(marks, ids, strict=True)]

    def finish(self) -> None:
        self.inspection.refuse_unlike()
        self.inspection.report_gaps(self.client.record.variety, self.constant)


@dataclass(frozen=True)
class DenseClient(Client):
    """It sends the very bytes that the `Model` of the same folder would, with NumPy alone."""

    record: ClientRecord
    encoder: DenseEncoder
    samples: bool

    @property
    def encoder_hash(self) -> str:
        return self.record.sha256[ENCODER]

    @property
    def stochastic(self) -> bool:
        return self.samples

    def read(self, frame: pd.DataFrame, layout: InputFormat, origin: Any) -> tuple[Floats, Floats]:
        assert layout.table is not None
        return (values := layout.table.apply(frame, source_name(origin))), values

    def release(
        self, inputs: Floats, noise: NoiseSource, ids: Ids | None, contents: Floats
    ) -> Floats:
        mean, scale = self.encoder.distribution(inputs)
        if not self.samples:
            return mean
        # As `add_noise` has it: the float64 noise makes this a float64 sum.
        return np.asarray(mean + scale * noise(contents, mean.shape[1], ids), np.float32)


def dense_client(path: Path) -> DenseClient | None:
    """None unless the folder holds such a model, whole and sealed. `load` says what is wrong."""
    read = folder_reader(folder := model_folder(path))
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(read(RECORD))
        version, known = document["format_version"], ClientRecord.model_fields
        document["known_leak"] = document.get("known_leak") or leak_beside(folder, version)
        record = ClientRecord(**{name: document[name] for name in known if name in document})
        encoder, _ = (checked(read, name, record, path) for name in (ENCODER, HEAD))
        network, release = document["network"], document["release"]
        sound = version <= FORMAT_VERSION and seal_holds(read)
        if sound and is_dense(network["kind"], release) and record.inputs.table:
            dense = DenseEncoder(safetensors.numpy.load(encoder), network.get("outputs", ()))
            return DenseClient(record, dense, release in ("sample", "measured"))
    return None
