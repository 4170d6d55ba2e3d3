"""Rows that are unlike a model's training rows, and would cost it accuracy in silence."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from infocensor.data.backbone import row_lengths
from infocensor.data.dataset import PADDING, UNKNOWN
from infocensor.data.raw import texts
from infocensor.data.schema import InputFormat, raw_columns
from infocensor.data.storage import is_processed
from infocensor.support.drift import drift_counts, drift_problem, is_lost
from infocensor.support.errors import InputError
from infocensor.support.statistics import wilson_interval
from infocensor.support.text import names_in
from infocensor.tables.frames import find_column, find_columns, gather
from infocensor.tables.magnitudes import Magnitude
from infocensor.tables.shards import source_name


class InputDriftCheck:
    """It counts a table piece by piece, and judges it as a whole."""

    def __init__(self, layout: InputFormat, origin: Any, unusual: str | Sequence[str]) -> None:
        """The user has vouched for the inputs that are `unusual`."""
        self.layout, self.origin, self.source = layout, origin, source_name(origin)
        self.rows, self.cut, self.gaps = 0, 0, Counter[str]()
        self.sizes: dict[Magnitude, Any] = {}
        self.raw, self.asserted = not is_processed(origin), self._named(unusual)

    def _named(self, names: str | Sequence[str]) -> set[str]:
        known = pd.DataFrame(columns=raw_columns(self.layout))
        return {c for name in names_in(names) for c in find_columns(known, name, "The model")}

    def _count_sizes(self, magnitude: Magnitude, rows: np.ndarray) -> None:
        self.sizes[magnitude] = self.sizes.get(magnitude, 0) + drift_counts(
            magnitude.profile(), rows
        )

    def count(self, frame: pd.DataFrame, inputs: Any) -> np.ndarray:
        """Returns which rows hold a text that is longer than the model reads."""
        layout, name, long = self.layout, str(self.layout.column), np.zeros(len(frame), bool)
        if not self.raw:
            return long
        self.rows += len(frame)
        if table := layout.table:
            numbers, named = table.numbers(frame, self.source), table.named(frame, self.source)
            self.gaps.update(dict(zip(numbers.columns, numbers.isna().sum(), strict=True)))
            for column in (c for c in table.columns if c.kind == "categorical" and c.categories):
                self.gaps[column.name] += column.blanks(named[column.name], self.source)
            for magnitude in table.magnitudes or ():
                rows = numbers[list(magnitude.columns)].to_numpy()
                if self.asserted.isdisjoint(magnitude.columns):
                    self._count_sizes(magnitude, rows)
                if len(magnitude.columns) > 1 and not magnitude.whole:
                    self.gaps.update(dict.fromkeys(magnitude.columns, int((~rows.any(1)).sum())))
        elif layout.kind == "tokens":
            self.gaps[name] += int((inputs <= UNKNOWN).all(1).sum())
            # A text that just fits counts too.
            self.cut += int(((inputs != PADDING).sum(1) == layout.max_tokens).sum())
        elif (backbone := layout.backbone) and backbone.kind == "text":
            written = texts(frame[find_column(frame, name, self.source)])
            self.gaps[name] += int((written == "").sum())
            long = backbone.are_long(written)
            self.cut += int(long.sum()) * (backbone.long_texts == "cut")
        elif backbone and backbone.magnitude and not self.asserted:
            tensor = backbone.rows_of(self.origin)[frame[name].tolist()]
            self._count_sizes(backbone.magnitude, row_lengths(tensor))
        return long

    def refuse_unlike(self) -> None:
        for magnitude, counts in self.sizes.items():
            if fault := drift_problem(magnitude.profile(), counts):
                name = magnitude.name if self.layout.table else self.layout.column
                raise InputError(
                    f"{self.source}: {fault} Give it as in training, or if these values are meant, "
                    f"pass --unusual '{name}'."
                )
            if magnitude.length and counts[2]:
                warnings.warn(
                    f"{counts[2]:,} vectors of '{magnitude.name}' were brought to the length that "
                    f"they had in training, {magnitude.length:g}.",
                    stacklevel=4,
                )
        if not self.cut or self.asserted & {self.layout.column}:
            return
        usual, backbone = self.layout.cut, self.layout.backbone
        found = f"{self.cut:,} of {self.rows:,} texts are longer than the model reads, and are cut"
        hint = f"If that is meant, pass --unusual '{self.layout.column}'."
        if backbone:
            hint = "Pass --long-texts parts to embed them in parts, or --long-texts cut."
        # An older model does not know its share.
        least = wilson_interval(self.cut / self.rows, self.rows, 0.999)[0]
        if usual is not None and least > min(2 * usual + 0.1, usual + 0.25):
            raise InputError(f"{self.source}: {found}, against {usual:.0%} in training. {hint}")
        if backbone and self.cut > (usual or 0) * self.rows:
            warnings.warn(f"{found}. {hint}", stacklevel=4)

    def report_gaps(self, variety: dict[str, float], constant: str | Sequence[str]) -> None:
        """Gaps in a column that had some in training are expected, up to half of it."""
        asserted = self._named(constant)
        columns = self.layout.table.columns if self.layout.table else ()
        usual = {c.name: self.rows / 2 for c in columns if c.kind == "numeric" and c.flag_missing}
        odd = []
        for stem, run in gather(raw_columns(self.layout)):
            # A vector that is lost as a whole is named once.
            whole = len({self.gaps[name] for name in run}) == 1
            for shown, name in [(stem, run[0])] if whole else zip(run, run, strict=True):
                count = self.gaps[name] * (name not in asserted)
                if is_lost(count, self.rows, variety.get(name, 1)):
                    raise InputError(
                        f"{self.source}: '{shown}' is blank or unknown to the model in all "
                        f"{count:,} rows, which would cost accuracy. Mend it, or if that is meant, "
                        f"pass --constant '{shown}'."
                    )
                odd += [f"'{shown}' in {count:,}"] * (count > usual.get(name, 0))
        if odd:
            more = f" and {len(odd) - 20:,} more columns" if len(odd) > 20 else ""
            listed = ", ".join(odd[:20]) + more
            warnings.warn(
                f"Of {self.rows:,} rows, some values are blank or unknown to the model: {listed}.",
                stacklevel=4,
            )
