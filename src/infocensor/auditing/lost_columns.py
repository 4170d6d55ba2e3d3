"""Inputs that the audited rows lack, or hardly vary, against the model's training rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from infocensor.data.schema import column_variety
from infocensor.serving.record import ModelRecord
from infocensor.support.errors import InputError
from infocensor.support.spec import suggest
from infocensor.support.statistics import wilson_interval

# A column is lost once it varies this much less than in training, and thinned at the second.
LOST, THINNED = 0.5, 0.8


class Loss(NamedTuple):
    message: str
    # Whether no figure can be trusted.
    whole: bool


def _blank(record: ModelRecord, frame: pd.DataFrame | None, name: str) -> bool:
    if record.inputs.table is None:
        return True
    if frame is None:
        return False
    column = next(column for column in record.inputs.table.columns if column.name == name)
    return column.blanks(record.inputs.table.named(frame, "")[name], "") == len(frame)


def lost_columns(
    record: ModelRecord, inputs: Tensor, frame: pd.DataFrame | None, constant: Sequence[str]
) -> Iterator[Loss]:
    """`frame` holds the raw rows, if there are any. The user has vouched for `constant`."""
    now = column_variety(record.inputs, inputs)
    asserted = {name.strip().casefold(): name for name in constant}
    for name in asserted.keys() - {name.casefold() for name in now}:
        raise InputError(f"The model has no input '{asserted[name]}'. {suggest(name, now)}")
    for name, variety in now.items():
        usual, at_most = record.variety.get(name), wilson_interval(variety, len(inputs), 0.999)[1]
        hint = (
            "The figures understate what full rows would leak. Mend the column, or if deployed "
            f"rows will be like these, pass --constant '{name}'."
        )
        if name.casefold() in asserted or usual == 0:
            continue
        if not variety and (usual is None or at_most < usual) and _blank(record, frame, name):
            yield Loss(f"The input '{name}' is blank or unknown in every row. {hint}", True)
        elif usual is not None and at_most < THINNED * usual:
            yield Loss(
                f"The model sees one value of '{name}' in {1 - variety:.0%} of the rows, against "
                f"{1 - usual:.0%} in training: it is blank, unknown, constant or out of range. "
                f"{hint}",
                at_most < LOST * usual,
            )
