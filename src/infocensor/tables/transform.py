"""Turns a table's columns into network inputs.

The transform is fitted on the training rows, and stored as plain data.
"""

import math
from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec, added_later
from infocensor.tables.column_transforms import (
    CategoricalColumn,
    Hints,
    NumericColumn,
    fit_channels,
    fit_column,
    fit_embedding,
)
from infocensor.tables.embeddings import (
    MIN_EMBEDDING_DIMENSION,
    is_embedding,
    refuse_packed,
    vector_runs,
)
from infocensor.tables.frames import (
    BARE,
    SHAPES,
    VECTORS,
    find_column,
    fold,
    gather,
    is_within,
    with_parents,
)
from infocensor.tables.magnitudes import Magnitude
from infocensor.tables.values import (
    DateOrder,
    DecimalMark,
    numeric_matrix,
)

# Scaled inputs are clipped, so that one outlier cannot take an encoder far from its training data.
CLIP = 10.0


def _with_fields_of_null_structs(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Adds the fields of a struct that is null in every row, as missing values."""
    absent = [name for name in names if "." in name and name not in frame]
    structs = with_parents(absent) - set(map(fold, absent))
    null = {fold(c) for c in frame.columns if fold(c) in structs and frame[c].isna().all()}
    fields = [name for name in absent if is_within(name, null)]
    return frame.reindex(columns=[*frame.columns, *fields]) if fields else frame


class TableTransform(Spec):
    """The fitted mapping from a table's columns to a matrix of network inputs."""

    columns: tuple[NumericColumn | CategoricalColumn, ...]
    # The list columns x that were spread into x_0, x_1, …. None if that was not recorded.
    vectors: tuple[str, ...] | None = None
    magnitudes: tuple[Magnitude, ...] | None = None
    # The shape of a row, if the only input is an array of several axes, such as channels × steps.
    shape: tuple[int, ...] | None = None
    # Whether numbers are first rounded to float32. A text file holds only the shortest digits of a
    # float32, and the same record from Parquet would otherwise get different noise.
    rounds: bool = added_later(False)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        source: str,
        *,
        unit_range: bool = False,
        hints: Hints | None = None,
        keep_angles: bool = False,
        centred: bool = True,
        people: NDArray[np.intp] | None = None,
        min_people: int = MIN_PEOPLE,
    ) -> "TableTransform":
        """Fits the transform on these training rows.

        Numbers are standardised, or with `unit_range` scaled to [0, 1]. With `keep_angles`, an
        embedding's entries share one scale, which keeps its geometry. If `centred` is false, all
        columns are taken as one embedding and are not shifted, which keeps its cosines too.

        `people` numbers each row's person. By default each row is a person. A category is used only
        if `min_people` people share it.
        """
        if people is None:
            people = np.arange(len(frame))
        hints = hints or Hints()
        is_one_vector = not centred or (keep_angles and is_embedding(frame))
        runs = [list(frame.columns)] if is_one_vector else vector_runs(frame)
        magnitudes: list[Magnitude | None] = []
        for run in runs:
            matrix, name = numeric_matrix(frame[run], source, missing=True), gather(run)[0][0]
            if is_one_vector or name in frame.attrs.get(VECTORS, ()):
                refuse_packed(frame[run], name, source)
            embedding = len(run) >= MIN_EMBEDDING_DIMENSION and name not in frame.attrs.get(
                SHAPES, {}
            )
            magnitudes.append(
                Magnitude.of(
                    name, matrix, people, run, cosines_only=not centred, embedding=embedding
                )
            )
        columns: list[NumericColumn | CategoricalColumn] = []
        only_input = gather(runs[0])[0][0] if runs == [list(frame)] else None
        shape = frame.attrs.get(SHAPES, {}).get(only_input)
        if is_one_vector:
            columns += fit_embedding(frame, source, centred)
        elif shape:
            columns += fit_channels(frame, source, shape[0])
        if not columns:
            entries = set(chain(*runs))
            # The user's codes for a missing value do not apply to the entries of a vector.
            entry_hints = hints.model_copy(update={"missing": None})
            for _, column in frame.items():
                is_entry = column.name in entries
                column_hints = entry_hints if is_entry else hints
                fitted_column, magnitude = fit_column(
                    column, source, unit_range, column_hints, people, min_people
                )
                columns.append(fitted_column)
                magnitudes.append(None if is_entry else magnitude)
        fitted = cls(
            columns=tuple(columns),
            vectors=frame.attrs.get(VECTORS, ()),
            magnitudes=tuple(filter(None, magnitudes)),
            shape=shape,
            rounds=min_people > 1,
        )
        if not fitted.features():
            raise InputError(
                f"{source} has no usable feature columns beside its labels. A category is used "
                f"only if {min_people} people share it."
            )
        return fitted

    def features(self) -> list[str]:
        """Returns the names of all network inputs, in order."""
        return [feature for column in self.columns for feature in column.features()]

    def readings(self) -> dict[str, str]:
        """Returns a description of how each column is read, by the column's name."""
        return {column.name: column.describe() for column in self.columns}

    def text_columns(self) -> list[str]:
        """Returns the names of the categorical columns, whose texts must stay as typed."""
        return [column.name for column in self.columns if column.kind == "categorical"]

    def decimal_marks(self) -> dict[str, DecimalMark | None]:
        """Returns the stored decimal mark of each column of numbers, by its folded name."""
        return {fold(c.name): c.decimal for c in self.columns if c.kind == "numeric" and not c.time}

    def parsing(self, decimal: DecimalMark | None, dates: DateOrder | None) -> "TableTransform":
        """Returns the transform for a table with another decimal mark or order of dates."""
        stated = {key: value for key, value in (("decimal", decimal), ("order", dates)) if value}
        columns = (c.model_copy(update=stated) if c.kind == "numeric" else c for c in self.columns)
        return self.model_copy(update={"columns": tuple(columns)}) if stated else self

    def named(self, frame: pd.DataFrame, source: str) -> pd.DataFrame:
        """Returns the columns that the model uses, in its order and under its names.

        A matrix without column names is taken as the model's one vector. A vector of another
        dimension or shape than in training is refused.
        """
        names = [column.name for column in self.columns if column.features()]
        for shape in frame.attrs.get(SHAPES, {}).values():
            if self.shape and tuple(shape) != self.shape and math.prod(shape) == len(names):
                raise InputError(
                    f"{source}: a row's shape is {shape}, and was {self.shape} in training."
                )
        runs, frame_runs = gather(names), dict(gather(list(frame.columns)))
        if frame.attrs.get(BARE) and len(runs) == 1 and "z" in frame_runs:
            stem, entries = runs[0][0], frame_runs["z"]
            frame = frame[entries].set_axis([f"{stem}_{at}" for at in range(len(entries))], axis=1)
            frame_runs = {stem: entries}
        for stem, run in runs:
            if stem in frame and stem != run[0] and frame[stem].isna().all():
                # A vector that is null in every row has no entries yet.
                frame = frame.reindex(columns=[*frame.columns, *run])
                frame_runs[stem] = run
            if stem in (self.vectors or ()) and len(frame_runs.get(stem, run)) != len(run):
                raise InputError(
                    f"{source}: '{stem}' has {len(frame_runs[stem]):,} entries, and had "
                    f"{len(run):,} in training. Embed the rows as they were then."
                )
        frame = _with_fields_of_null_structs(frame, names)
        return frame[[find_column(frame, name, source) for name in names]].set_axis(names, axis=1)

    def numbers(self, frame: pd.DataFrame, source: str) -> pd.DataFrame:
        """Returns the unscaled values of the numeric columns, with NaN where one is missing."""
        frame = self.named(frame, source)
        numeric = [c for c in self.columns if c.kind == "numeric"]
        names = [column.name for column in numeric]
        typed = all(dtype.kind in "biuf" for dtype in set(frame.dtypes[names]))
        if not typed or any(column.time or column.missing for column in numeric):
            return pd.DataFrame({c.name: c.values(frame[c.name], source) for c in numeric})
        return pd.DataFrame(numeric_matrix(frame[names], source, missing=True), columns=names)

    def apply(self, frame: pd.DataFrame, source: str) -> NDArray[np.float32]:
        """Returns the table as a matrix of network inputs, with a column for each feature."""
        numbers = self.numbers(frame, source)
        values = numbers.to_numpy(copy=True)
        numeric = [c for c in self.columns if c.kind == "numeric"]
        # A value past the range of float32 becomes infinite, and is clipped below.
        with np.errstate(over="ignore", invalid="ignore"):
            if self.rounds:
                rounded = np.array([column.fits_float32() for column in numeric], bool)
                np.copyto(values, values.astype(np.float32), where=rounded)
            for vector in (magnitude for magnitude in self.magnitudes or () if magnitude.length):
                entries = numbers.columns.get_indexer(pd.Index(vector.columns))
                values[:, entries] = vector.rescaled(values[:, entries])
        fill, offset, scale = np.reshape([(c.fill, c.offset, c.scale) for c in numeric], (-1, 3)).T
        is_missing = np.isnan(values)
        scaled = np.clip((np.where(is_missing, fill, values) - offset) / scale, -CLIP, CLIP)
        if not any(c.kind == "categorical" or c.flag_missing for c in self.columns):
            return np.ascontiguousarray(scaled, np.float32)
        frame, positions = self.named(frame, source), count()
        parts: list[Any] = []
        for column in self.columns:
            if column.kind == "numeric":
                position = next(positions)
                parts.append(scaled[:, position])
                if column.flag_missing:
                    parts.append(is_missing[:, position])
            elif column.categories:
                parts += list(column.indicators(frame[column.name]).T)
        return np.stack(parts, 1, dtype=np.float32)
