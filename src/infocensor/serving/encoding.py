"""One encoding pass over a table, with all the checks that come before a release is sent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from infocensor.checks.input_drift import InputDriftCheck
from infocensor.checks.issue import enforce
from infocensor.checks.record_counts import RecordCountCheck
from infocensor.checks.row_order import OrderCheck
from infocensor.data.backbone import LongTexts
from infocensor.data.raw import blank_texts
from infocensor.data.schema import InputFormat, text_columns
from infocensor.models.dense import Floats
from infocensor.serving.folder import ClientRecord, refuse_leak
from infocensor.serving.noise import Ids, Secrets
from infocensor.support.errors import InputError
from infocensor.support.keys import QUERY, person_text, turned
from infocensor.tables.frames import fold, with_parents
from infocensor.tables.ids import id_texts, person_ids
from infocensor.tables.values import DateOrder, DecimalMark

if TYPE_CHECKING:
    from infocensor.serving.client import Client


def _check_id(record: ClientRecord, name: str, accept_leak: bool) -> None:
    """Refuses an id column that is private, or that leaks an attribute unless that is accepted."""
    if record.is_private(name):
        raise InputError(
            f"'{name}' is an attribute, the target or an input of this model, so it cannot be "
            "the id, and is never written out."
        )
    if (reason := record.leaking_id_message(name)) and not accept_leak:
        raise InputError(
            f"{reason} To send it all the same, pass --accept-leak, or accept_leak=True in Python."
        )


def reader_options(
    record: ClientRecord,
    layout: InputFormat,
    id_columns: Sequence[str],
    decimal: DecimalMark | None,
    with_attributes: bool,
) -> dict[str, Any]:
    """Returns the options that make the table reader keep every row, and parse it as in training.

    The attributes, if the table has them, are read only to check the order of the rows.
    """
    reads, ids = record.reads(), with_parents(id_columns)
    attributes = with_parents(record.sensitive if with_attributes else ())
    return {
        "text": [*text_columns(layout), *id_columns],
        "use": lambda name: reads(name) or fold(name) in ids or fold(name) in attributes,
        "optional": lambda name: not (reads(name) or fold(name) in ids),
        "decimal": decimal,
        "marks": layout.table.decimal_marks() if layout.table else {},
        "every_row": True,
        "has_ids": bool(id_columns),
    }


class Encoding:
    """Encodes a table chunk by chunk. Call `finish` before any release is used."""

    def __init__(
        self,
        client: "Client",
        origin: Any,
        *,
        id_name: str | None,
        group_names: Sequence[str],
        keeps_order: bool,
        noise_key: str | bytes | None,
        seed: int | None,
        query: bool,
        long_texts: LongTexts | None,
        decimal: DecimalMark | None,
        dates: DateOrder | None = None,
        constant: str | Sequence[str],
        unusual: str | Sequence[str],
        accept_leak: bool,
    ) -> None:
        """Checks the model, the id columns and the key before any row is read.

        `id_name` is None if there are no ids. It, or one of `group_names`, is empty for values that
        came without a column name. `keeps_order` says that the output keeps the order of the input,
        which must then not leak an attribute. The other options are those of `encode`.
        """
        record, self.client, self.origin = client.record, client, origin
        refuse_leak(record.known_leak, accept_leak)
        for name in filter(None, (id_name, *group_names)):
            _check_id(record, name, accept_leak)
        if group_names:
            # This raises an error if a part of a person's id is missing.
            person_text(list(group_names), record.group_columns)
        self.secrets = Secrets(
            seed,
            noise_key,
            client.encoder_hash,
            has_ids=id_name is not None,
            personal=record.personal,
        )
        if record.personal and not group_names:
            # This raises an error unless the key is one person's own.
            self.secrets.keys(None, 0)
        self.layout = record.inputs.reading(
            query=query, long_texts=long_texts, decimal=decimal, dates=dates
        )
        self.constant = constant
        self.drift_check = InputDriftCheck(self.layout, origin, unusual)
        self.record_counts = RecordCountCheck(record.audited_records)
        self.checks_order = keeps_order and not accept_leak
        attributes = record.sensitive if self.checks_order else ()
        self.order_check = OrderCheck(attributes, self.drift_check.source)

    def release(
        self, frame: pd.DataFrame, ids: pd.Series | None, group: pd.DataFrame | None
    ) -> Floats:
        """Returns one release for each row. `group` holds the parts of each row's person's id."""
        inputs, contents = self.client.read(frame, self.layout, self.origin)
        is_long = self.drift_check.count(frame, inputs)
        source = self.drift_check.source
        row_ids = None if ids is None else id_texts(ids.set_axis(frame.index), source)
        people = None if group is None else self._people(group.set_axis(frame.index))
        self.order_check.add(frame, people)
        self.record_counts.add(people)
        if row_ids and self.client.stochastic and not self.secrets.unkeyed:
            if None in row_ids:
                row = frame.index[row_ids.index(None)]
                raise InputError(
                    f"{source}, row {row} has no id, and its noise is derived from the id. "
                    "Fill it in."
                )
            row_ids = self._mark_embedding_mode(row_ids, is_long)
        owners = None if people is None else people.tolist()
        released = self.client.release(inputs, self.secrets.noise(owners), row_ids, contents)
        if self.secrets.personal:
            return turned(released, self.secrets.keys(owners, len(frame)))
        if self.client.record.target is not None:
            # Otherwise the head would make a confident prediction from a blank text.
            released[blank_texts(frame, self.layout, self.origin)] = np.nan
        return released

    def _people(self, group: pd.DataFrame) -> pd.Series:
        """Returns each row's person, with the parts of the id in the model's order."""
        stored, given = list(map(fold, self.client.record.group_columns)), list(map(fold, group))
        if sorted(stored) == sorted(given):
            group = group.iloc[:, [given.index(name) for name in stored]]
        return person_ids(group, self.drift_check.source)

    def _mark_embedding_mode(self, ids: Ids, long: np.ndarray) -> list[str | None]:
        """Prefixes the ids of texts that are embedded with another prompt or long-text mode.

        Two different embeddings of one text must not get the same noise, because subtracting their
        releases would cancel it.
        """
        current, trained = self.layout.backbone, self.client.record.inputs.backbone
        if current is None or trained is None:
            return list(ids)
        query_mark = QUERY if current.prompt != trained.prompt else ""
        long_mark = f"{current.long_texts}\0" if current.long_texts != trained.long_texts else ""
        return [
            f"{query_mark}{long_mark if is_long else ''}{name}"
            for is_long, name in zip(long.tolist(), ids, strict=True)
        ]

    def finish(self) -> None:
        """Runs the checks that need the whole table, such as input drift and row order."""
        enforce(self.drift_check.issues())
        enforce(self.drift_check.missing_values(self.client.record.variety, self.constant))
        enforce(self.order_check.issues())
        enforce(self.record_counts.issues())
