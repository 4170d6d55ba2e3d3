"""The client's half: from a table's rows to what is sent. A table's model needs no torch."""

import json
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from infocensor.data.dataset import UNKNOWN
from infocensor.data.raw import read_inputs, tabled, texts
from infocensor.data.schema import raw_columns, text_columns
from infocensor.data.storage import is_processed
from infocensor.models.dense import Floats, dense_distribution, is_dense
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
from infocensor.serving.noise import Ids, NoiseSource, Secrets, id_texts
from infocensor.support.errors import InputError
from infocensor.support.keys import key_for, turned
from infocensor.support.statistics import wilson_interval
from infocensor.support.text import names_in
from infocensor.tables.frames import find_column, fold
from infocensor.tables.reader import aligned, as_table, source_name

# In fewer rows than this, a column may well be blank by chance.
MIN_ROWS = 20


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

    def read(self, frame: pd.DataFrame, origin: Any) -> tuple[Any, Any]:
        """The rows' inputs and contents, as in `Inputs`."""
        return read_inputs(frame, self.record.inputs, origin, source_name(origin))

    def encode(
        self,
        data: Any,
        *,
        ids: Any = None,
        group: Any = None,
        noise_key: str | bytes | None = None,
        seed: int | None = None,
        constant: str | Sequence[str] = (),
        accept_leak: bool = False,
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
            constant: Inputs that are meant to be blank or unknown throughout.
            accept_leak: Use a model that did not pass its budget, or ids that tell an attribute.

        Example:
            z = model.encode(new_rows, ids="customer")
        """

        def name_of(given: Any) -> str | None:
            return (
                given
                if given is None or isinstance(given, str)
                else str(getattr(given, "name", None) or "")
            )

        encoding = Encoding(
            self,
            data,
            id_name=name_of(ids),
            group_name=name_of(group),
            noise_key=noise_key,
            seed=seed,
            constant=constant,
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
        encoding.report_gaps()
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
    """One pass of a client over a table, piece by piece. It first refuses whatever would leak.

    It also counts the values that the encoder cannot use, which would cost accuracy in silence.
    """

    def __init__(
        self,
        client: Client,
        origin: Any,
        *,
        id_name: str | None,
        group_name: str | None,
        noise_key: str | bytes | None,
        seed: int | None,
        constant: str | Sequence[str],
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
        names = pd.DataFrame(columns=raw_columns(record.inputs))
        vouched = {find_column(names, name, "The model") for name in names_in(constant)}
        self.watched = set() if is_processed(origin) else set(names.columns) - vouched
        self.source, self.rows, self.gaps = source_name(origin), 0, Counter[str]()

    def release(
        self, frame: pd.DataFrame, ids: pd.Series | None, group: pd.Series | None
    ) -> Floats:
        inputs, contents = self.client.read(frame, self.origin)
        self._count_gaps(frame, inputs)
        names, people = (None if given is None else id_texts(given) for given in (ids, group))
        released = self.client.release(inputs, self.secrets.noise(people), names, contents)
        return (
            turned(released, self.secrets.keys(people, len(frame)))
            if self.secrets.personal
            else released
        )

    def _count_gaps(self, frame: pd.DataFrame, inputs: Any) -> None:
        layout, name = self.client.record.inputs, str(self.client.record.inputs.column)
        self.rows += len(frame)
        for column in layout.table.columns if layout.table else ():
            if column.features() and column.name in self.watched:
                cells = frame[find_column(frame, column.name, self.source)]
                self.gaps[column.name] += column.blanks(cells, self.source)
        if name in self.watched and layout.kind == "tokens":
            self.gaps[name] += int((inputs <= UNKNOWN).all(1).sum())
        elif name in self.watched and layout.backbone and layout.backbone.kind == "text":
            self.gaps[name] += int(
                (texts(frame[find_column(frame, name, self.source)]) == "").sum()
            )

    def report_gaps(self) -> None:
        """Gaps in a column that had some in training are expected, up to half of it."""
        record, at_most = self.client.record, wilson_interval(0, max(self.rows, 1), 0.999)[1]
        for name, count in self.gaps.items():
            if count == self.rows >= MIN_ROWS and at_most < record.variety.get(name, 1):
                raise InputError(
                    f"{self.source}: '{name}' is blank or unknown to the model in all {count:,} "
                    f"rows, which would cost accuracy. Mend it, or if that is meant, pass "
                    f"--constant '{name}'."
                )
        columns = record.inputs.table.columns if record.inputs.table else ()
        usual = {c.name: self.rows / 2 for c in columns if c.kind == "numeric" and c.flag_missing}
        odd = [f"'{n}' in {count:,}" for n, count in self.gaps.items() if count > usual.get(n, 0)]
        if odd:
            more = f" and {len(odd) - 20:,} more columns" if len(odd) > 20 else ""
            listed = ", ".join(odd[:20]) + more
            warnings.warn(
                f"Of {self.rows:,} rows, some values are blank or unknown to the model: {listed}.",
                stacklevel=3,
            )


@dataclass(frozen=True)
class DenseClient(Client):
    """It sends the very bytes that the `Model` of the same folder would, with NumPy alone."""

    record: ClientRecord
    weights: Mapping[str, Floats]
    samples: bool

    @property
    def encoder_hash(self) -> str:
        return self.record.sha256[ENCODER]

    @property
    def stochastic(self) -> bool:
        return self.samples

    def read(self, frame: pd.DataFrame, origin: Any) -> tuple[Floats, Floats]:
        assert self.record.inputs.table is not None
        return (values := self.record.inputs.table.apply(frame, source_name(origin))), values

    def release(
        self, inputs: Floats, noise: NoiseSource, ids: Ids | None, contents: Floats
    ) -> Floats:
        mean, scale = dense_distribution(self.weights, inputs)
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
        if (
            version <= FORMAT_VERSION
            and seal_holds(read)
            and is_dense(document["network"]["kind"], document["release"])
            and record.inputs.table
        ):
            weights = safetensors.numpy.load(encoder)
            return DenseClient(record, weights, document["release"] == "sample")
    return None
