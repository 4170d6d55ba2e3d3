"""Counting the values that an encoder cannot use, which would cost accuracy in silence."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.data.raw import texts
from infocensor.data.schema import raw_columns
from infocensor.data.vocabulary import UNKNOWN
from infocensor.model.folder import ClientRecord
from infocensor.support.errors import InputError
from infocensor.support.intervals import wilson_interval
from infocensor.support.lazy import torch
from infocensor.tables.frames import find_column

# In fewer rows than this, a column may well be blank by chance.
MIN_ROWS = 20


class Gaps:
    """The user has vouched for the columns in `constant`."""

    def __init__(
        self, record: ClientRecord, source: str, constant: str | Sequence[str] = ()
    ) -> None:
        self.record, self.source, self.rows, self.counts = record, source, 0, Counter[str]()
        names = pd.DataFrame(columns=raw_columns(record.inputs))
        vouched = {
            find_column(names, n, "The model")
            for n in ([constant] if isinstance(constant, str) else constant)
        }
        table = record.inputs.table
        self.columns = [
            c for c in (table.columns if table else ()) if c.features() and c.name not in vouched
        ]
        self.embedded = bool(record.inputs.backbone and record.inputs.backbone.kind == "text")
        reads_text = (self.embedded or record.inputs.kind == "tokens") and not vouched
        self.text = None if not reads_text else str(record.inputs.column)

    def count(self, frame: pd.DataFrame, inputs: torch.Tensor | NDArray[np.float32]) -> None:
        self.rows += len(frame)
        if self.text and self.embedded:
            own = frame[find_column(frame, self.text, self.source)]
            self.counts[self.text] += int((texts(own) == "").sum())
        elif self.text:
            self.counts[self.text] += int((inputs <= UNKNOWN).all(1).sum())
        for column in self.columns:
            self.counts[column.name] += column.blanks(
                frame[find_column(frame, column.name, self.source)], self.source
            )

    def report(self) -> None:
        """Gaps in a column that had some in training are expected, up to half of it."""
        at_most = wilson_interval(0, max(self.rows, 1), 0.999)[1]
        for name, count in self.counts.items():
            if count == self.rows >= MIN_ROWS and at_most < self.record.variety.get(name, 1):
                raise InputError(
                    f"{self.source}: '{name}' is blank or unknown to the model in all {count:,} "
                    "rows, which would "
                    f"cost accuracy. Mend it, or if that is meant, pass --constant '{name}'."
                )
        usual = {
            c.name: self.rows / 2 for c in self.columns if c.kind == "numeric" and c.flag_missing
        }
        if odd := [
            f"'{n}' in {count:,}" for n, count in self.counts.items() if count > usual.get(n, 0)
        ]:
            more = f" and {len(odd) - 20:,} more columns" if len(odd) > 20 else ""
            listed = ", ".join(odd[:20]) + more
            warnings.warn(
                f"Of {self.rows:,} rows, some values are blank or unknown to the model: {listed}.",
                stacklevel=3,
            )
