"""Detects inputs that are unlike a model's training rows, and would silently cost accuracy."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from infocensor.checks.issue import Issue, error, warning
from infocensor.data.backbone import row_lengths
from infocensor.data.dataset import PADDING, UNKNOWN
from infocensor.data.raw import texts
from infocensor.data.schema import InputFormat, raw_columns
from infocensor.data.storage import is_processed
from infocensor.support.drift import drift_counts, drift_problem, is_lost
from infocensor.support.statistics import wilson_interval
from infocensor.support.text import names_in
from infocensor.tables.frames import find_column, find_columns, gather
from infocensor.tables.magnitudes import Magnitude
from infocensor.tables.shards import source_name


class InputDriftCheck:
    """Gathers counts over a table chunk by chunk, and then checks the table as a whole."""

    def __init__(self, layout: InputFormat, origin: Any, unusual: str | Sequence[str]) -> None:
        """Starts the counts. The inputs named in `unusual` are exempt from drift checks."""
        self.layout, self.origin, self.source = layout, origin, source_name(origin)
        self.rows, self.cut = 0, 0
        # By column, the number of values that are blank or unknown to the model.
        self.missing = Counter[str]()
        # The sums of `drift_counts` over the chunks so far.
        self.drift_totals: dict[Magnitude, Any] = {}
        self.raw, self.exempt = not is_processed(origin), self._input_columns(unusual)

    def _input_columns(self, names: str | Sequence[str]) -> set[str]:
        """Returns the model's raw input columns that these names refer to."""
        known = pd.DataFrame(columns=raw_columns(self.layout))
        return {c for name in names_in(names) for c in find_columns(known, name, "The model")}

    def _count_drift(self, magnitude: Magnitude, rows: np.ndarray) -> None:
        self.drift_totals[magnitude] = self.drift_totals.get(magnitude, 0) + drift_counts(
            magnitude.profile(), rows
        )

    def count(self, frame: pd.DataFrame, inputs: Any) -> np.ndarray:
        """Counts a chunk's missing values, drifted values and truncated texts.

        Returns a mask of the rows whose text is longer than a text backbone reads.
        """
        layout, name = self.layout, str(self.layout.column)
        is_long = np.zeros(len(frame), bool)
        if not self.raw:
            return is_long
        self.rows += len(frame)
        if table := layout.table:
            numbers, categories = (
                table.numbers(frame, self.source),
                table.named(frame, self.source),
            )
            self.missing.update(dict(zip(numbers.columns, numbers.isna().sum(), strict=True)))
            for column in (c for c in table.columns if c.kind == "categorical" and c.categories):
                self.missing[column.name] += column.blanks(categories[column.name], self.source)
            for magnitude in table.magnitudes or ():
                rows = numbers[list(magnitude.columns)].to_numpy()
                if self.exempt.isdisjoint(magnitude.columns):
                    self._count_drift(magnitude, rows)
                if len(magnitude.columns) > 1 and not magnitude.whole:
                    self.missing.update(dict.fromkeys(magnitude.columns, int((~rows.any(1)).sum())))
        elif layout.kind == "tokens":
            self.missing[name] += int((inputs <= UNKNOWN).all(1).sum())
            # A text that fits exactly looks the same as one that was cut, so it counts too.
            self.cut += int(((inputs != PADDING).sum(1) == layout.max_tokens).sum())
        elif (backbone := layout.backbone) and backbone.kind == "text":
            cells = texts(frame[find_column(frame, name, self.source)])
            self.missing[name] += int((cells == "").sum())
            is_long = backbone.are_long(cells)
            if backbone.long_texts == "cut":
                self.cut += int(is_long.sum())
        elif backbone and backbone.magnitude and not self.exempt:
            tensor = backbone.rows_of(self.origin)[frame[name].tolist()]
            self._count_drift(backbone.magnitude, row_lengths(tensor))
        return is_long

    def issues(self) -> Iterator[Issue]:
        """Yields the issues of drifted values and of cut texts."""
        yield from self._drifted_values()
        yield from self._cut_texts()

    def _drifted_values(self) -> Iterator[Issue]:
        """Yields an error for each input that drifted, and a warning for rescaled vectors."""
        for magnitude, counts in self.drift_totals.items():
            if problem := drift_problem(magnitude.profile(), counts):
                name = magnitude.name if self.layout.table else self.layout.column
                yield error(
                    "input_drift",
                    f"{self.source}: {problem}",
                    "Give it as in training, or if these values are meant, pass "
                    f"--unusual '{name}'.",
                )
            rescaled = counts[2]
            if magnitude.length and rescaled:
                yield warning(
                    "rescaled_vectors",
                    f"{rescaled:,} vectors of '{magnitude.name}' were brought to the length that "
                    f"they had in training, {magnitude.length:g}.",
                )

    def _cut_texts(self) -> Iterator[Issue]:
        """Yields a warning if more texts are cut than in training, or an error if far more are."""
        if not self.cut or self.exempt & {self.layout.column}:
            return
        training_share, backbone = self.layout.cut, self.layout.backbone
        summary = (
            f"{self.cut:,} of {self.rows:,} texts are longer than the model reads, and are cut"
        )
        hint = f"If that is meant, pass --unusual '{self.layout.column}'."
        if backbone:
            hint = "Pass --long-texts parts to embed them in parts, or --long-texts cut."
        lower_bound = wilson_interval(self.cut / self.rows, self.rows, 0.999)[0]
        # An older model did not record the share of its training texts that were cut.
        if training_share is not None and lower_bound > min(
            2 * training_share + 0.1, training_share + 0.25
        ):
            message = f"{self.source}: {summary}, against {training_share:.0%} in training."
            yield error("cut_texts", message, hint)
        elif backbone and self.cut > (training_share or 0) * self.rows:
            yield warning("cut_texts", f"{summary}.", hint)

    def missing_values(
        self, variety: dict[str, float], constant: str | Sequence[str]
    ) -> Iterator[Issue]:
        """Yields an error for a column that is blank or unknown in all rows, and warns of others.

        A numeric column that had missing values in training may be up to half blank without a
        warning. Columns named in `constant` are exempt. `variety` is that of `ClientRecord`.
        """
        meant_constant = self._input_columns(constant)
        columns = self.layout.table.columns if self.layout.table else ()
        tolerated = {
            c.name: self.rows / 2 for c in columns if c.kind == "numeric" and c.flag_missing
        }
        notices = []
        for stem, entries in gather(raw_columns(self.layout)):
            # If all of a vector's entries are missing equally often, it is named once.
            same_count = len({self.missing[name] for name in entries}) == 1
            for shown, name in (
                [(stem, entries[0])] if same_count else zip(entries, entries, strict=True)
            ):
                count = 0 if name in meant_constant else self.missing[name]
                if is_lost(count, self.rows, variety.get(name, 1)):
                    yield error(
                        "lost_column",
                        f"{self.source}: '{shown}' is blank or unknown to the model in all "
                        f"{count:,} rows, which would cost accuracy.",
                        f"Fix it, or if that is meant, pass --constant '{shown}'.",
                    )
                if count > tolerated.get(name, 0):
                    notices.append(f"'{shown}' in {count:,}")
        if notices:
            more = f" and {len(notices) - 20:,} more columns" if len(notices) > 20 else ""
            listed = ", ".join(notices[:20]) + more
            yield warning(
                "missing_values",
                f"Of {self.rows:,} rows, some values are blank or unknown to the model: {listed}.",
            )
