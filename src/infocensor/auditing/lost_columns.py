"""Finds the inputs that are blank in the audited rows, or vary far less than in training."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from infocensor.data.schema import column_variety
from infocensor.serving.record import ModelRecord
from infocensor.support.errors import InputError
from infocensor.support.spec import suggest
from infocensor.support.statistics import wilson_interval

# A column that varies under the first share of what it did in training rules out a pass. Under
# the second share it gets a warning.
SEVERE_SHARE, WARNING_SHARE = 0.5, 0.8


class LostColumn(NamedTuple):
    """An input column that carries less information than it did in training."""

    message: str
    # Whether so much is lost that the audit's results cannot be trusted.
    severe: bool


def _is_blank(record: ModelRecord, frame: pd.DataFrame | None, name: str) -> bool:
    """Returns whether a constant input is blank in every row. A constant text or image counts."""
    if record.inputs.table is None:
        return True
    if frame is None:
        return False
    column = next(column for column in record.inputs.table.columns if column.name == name)
    return column.blanks(record.inputs.table.named(frame, "")[name], "") == len(frame)


def lost_columns(
    record: ModelRecord, inputs: Tensor, frame: pd.DataFrame | None, constant: Sequence[str]
) -> Iterator[LostColumn]:
    """Yields the inputs that are blank, or that vary significantly less than in training.

    `frame` holds the raw rows, if there are any. The inputs named in `constant` are skipped, since
    the user has asserted that deployed rows lack them too.
    """
    varieties = column_variety(record.inputs, inputs)
    asserted = {name.strip().casefold(): name for name in constant}
    for name in asserted.keys() - {name.casefold() for name in varieties}:
        raise InputError(f"The model has no input '{asserted[name]}'. {suggest(name, varieties)}")
    for name, variety in varieties.items():
        in_training = record.variety.get(name)
        _, at_most = wilson_interval(variety, len(inputs), 0.999)
        if name.casefold() in asserted or in_training == 0:
            continue
        hint = (
            "The results understate what complete rows would leak. Fix the column, or if deployed "
            f"rows will be like these, pass --constant '{name}'."
        )
        may_have_varied = in_training is None or at_most < in_training
        if not variety and may_have_varied and _is_blank(record, frame, name):
            yield LostColumn(
                f"The input '{name}' is blank or unknown in every row. {hint}", severe=True
            )
        elif in_training is not None and at_most < WARNING_SHARE * in_training:
            yield LostColumn(
                f"The model sees one value of '{name}' in {1 - variety:.0%} of the rows, against "
                f"{1 - in_training:.0%} in training: it is blank, unknown, constant or out of "
                f"range. {hint}",
                severe=at_most < SEVERE_SHARE * in_training,
            )
