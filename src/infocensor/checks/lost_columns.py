"""Finds the inputs that are blank in the audited rows, or vary far less than in training."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd
from torch import Tensor

from infocensor.checks.issue import Issue, caveat, warning
from infocensor.data.schema import InputFormat, column_variety
from infocensor.support.errors import InputError
from infocensor.support.spec import suggest
from infocensor.support.statistics import wilson_interval

# A column that varies under the first share of what it did in training rules out a pass. Under
# the second share it gets a warning.
SEVERE_SHARE, WARNING_SHARE = 0.5, 0.8


def _is_blank(layout: InputFormat, frame: pd.DataFrame | None, name: str) -> bool:
    """Returns whether a constant input is blank in every row. A constant text or image counts."""
    if layout.table is None:
        return True
    if frame is None:
        return False
    column = next(column for column in layout.table.columns if column.name == name)
    return column.blanks(layout.table.named(frame, "")[name], "") == len(frame)


def lost_columns(
    layout: InputFormat,
    training_variety: Mapping[str, float],
    inputs: Tensor,
    frame: pd.DataFrame | None,
    constant: Sequence[str],
) -> Iterator[Issue]:
    """Yields the inputs that are blank, or that vary significantly less than in training.

    `frame` holds the raw rows, if there are any. The inputs named in `constant` are skipped, since
    the user has asserted that deployed rows lack them too.
    """
    varieties = column_variety(layout, inputs)
    asserted = {name.strip().casefold(): name for name in constant}
    for name in asserted.keys() - {name.casefold() for name in varieties}:
        raise InputError(f"The model has no input '{asserted[name]}'. {suggest(name, varieties)}")
    for name, variety in varieties.items():
        in_training = training_variety.get(name)
        _, at_most = wilson_interval(variety, len(inputs), 0.999)
        if name.casefold() in asserted or in_training == 0:
            continue
        hint = (
            "The results understate what complete rows would leak. Fix the column, or if deployed "
            f"rows will be like these, pass --constant '{name}'."
        )
        may_have_varied = in_training is None or at_most < in_training
        if not variety and may_have_varied and _is_blank(layout, frame, name):
            yield caveat(
                "lost_column", f"The input '{name}' is blank or unknown in every row.", hint
            )
        elif in_training is not None and at_most < WARNING_SHARE * in_training:
            as_issue = caveat if at_most < SEVERE_SHARE * in_training else warning
            yield as_issue(
                "lost_column",
                f"The model sees one value of '{name}' in {1 - variety:.0%} of the rows, against "
                f"{1 - in_training:.0%} in training: it is blank, unknown, constant or out of "
                "range.",
                hint,
            )
