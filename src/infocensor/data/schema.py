"""What a table's columns are, and how its rows become inputs. Stored with datasets and models."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import get_args

import pandas as pd
from pydantic import PositiveInt

from infocensor.data.backbone import Backbone, LongTexts
from infocensor.data.dataset import InputKind, Keeps
from infocensor.data.membership import row_hashes
from infocensor.support.errors import InputError, reject_unused_options
from infocensor.support.lazy import torch
from infocensor.support.spec import Spec, added_later
from infocensor.tables.frames import fold, with_parents
from infocensor.tables.transform import TableTransform
from infocensor.tables.values import DateOrder, DecimalMark

# With a backbone, this column of a processed file holds each record's hash.
CONTENT = "content_hash"


class InputFormat(Spec):
    """How raw rows become a network's inputs."""

    kind: InputKind
    # The number of features, the image's side or the vocabulary's length.
    size: PositiveInt
    table: TableTransform | None = None
    vocabulary: tuple[str, ...] | None = None
    max_tokens: PositiveInt | None = None
    # The column of a user's table that holds the text or the image's path.
    column: str | None = None
    # The frozen network that turns that column into a vector of dimension `size`.
    backbone: Backbone | None = None
    # The share of the training texts that were truncated.
    cut: float | None = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of one row before it was flattened, if it was an array of several axes."""
        return self.table.shape if self.table else None

    @property
    def reads_texts(self) -> bool:
        """Whether the raw input is text, for a backbone or for our own tokeniser."""
        if self.backbone is not None:
            return self.backbone.kind == "text"
        return self.kind == "tokens"

    def reading(
        self,
        *,
        query: bool = False,
        long_texts: LongTexts | None = None,
        decimal: DecimalMark | None = None,
        dates: DateOrder | None = None,
    ) -> InputFormat:
        """Returns a copy that parses rows with these options, in place of those from training."""
        is_text = self.backbone is not None and self.backbone.kind == "text"
        reject_unused_options(
            ("--long-texts", long_texts and not is_text, "a text backbone"),
            ("--dates", dates and self.table is None, "a model that reads a table's columns"),
        )
        if decimal not in (None, *get_args(DecimalMark)):
            raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
        if dates not in (None, *get_args(DateOrder)):
            raise InputError(f"dates must be 'day-first' or 'month-first', not {dates!r}.")
        if self.table is not None:
            return self.model_copy(update={"table": self.table.parsing(decimal, dates)})
        if long_texts not in (None, *get_args(LongTexts)):
            raise InputError(f"long_texts must be 'cut' or 'parts', not {long_texts!r}.")
        if self.backbone is None or not is_text:
            return self
        backbone = self.backbone.for_queries() if query else self.backbone
        backbone = backbone.model_copy(update={"long_texts": long_texts or backbone.long_texts})
        # A user who sets `long_texts` knows about truncation. A share of 1 silences its warning.
        return self.model_copy(
            update={"backbone": backbone, "cut": 1.0 if long_texts else self.cut}
        )

    def readings(self) -> dict[str, str]:
        """Returns a description of how each column is converted, by column name."""
        if self.backbone:
            cut = f", and {self.cut:.1%} cut short" if self.cut else ""
            return {str(self.column): self.backbone.describe() + cut}
        return self.table.readings() if self.table else {}

    def origin(self) -> torch.Tensor:
        """Returns the point to which the input scaling maps an embedding of zeros.

        For a table that is not one embedding it returns zeros, the mean of standardised columns.
        """
        if self.table is None:
            return torch.zeros(self.size)
        columns = [column for column in self.table.columns if column.kind == "numeric"]
        if len(columns) != self.size or len({column.scale for column in columns}) > 1:
            return torch.zeros(self.size)
        return torch.tensor([-column.offset / column.scale for column in columns])


def raw_columns(inputs: InputFormat) -> list[str]:
    """Returns the names of the raw columns that the model reads."""
    if inputs.table:
        return [column.name for column in inputs.table.columns]
    return [str(inputs.column)]


def text_columns(inputs: InputFormat) -> list[str]:
    """Returns the names of the raw columns that must not be parsed as numbers."""
    return inputs.table.text_columns() if inputs.table else raw_columns(inputs)


def input_columns(inputs: InputFormat) -> list[str]:
    """Returns the names of the columns that hold the inputs in a processed file."""
    if inputs.table is not None:
        return inputs.table.features()
    if inputs.backbone is not None:
        return [f"embedding_{index}" for index in range(inputs.size)]
    return ["pixels" if inputs.kind == "image" else "tokens"]


class Schema(Spec):
    """The columns of a dataset and their roles, fitted on the training rows.

    The records of a dataset and of a model both extend it.
    """

    inputs: InputFormat
    target: str | None
    keeps: Keeps = "classes"
    sensitive: tuple[str, ...]
    group: str | None = None
    # The columns that together identify a person, if there are several.
    group_columns: tuple[str, ...] = added_later(())
    # Whether people's ids were hashed as they are. Before version 4, their case was folded first.
    exact_ids: bool = added_later(False)
    # Whether the target is known to be text, even if it spells numbers.
    text_target: bool = False
    # The inner edges of each binned column.
    bin_edges: dict[str, tuple[float, ...]] = {}
    # Further columns that reveal a label. None in version 1, which did not list them.
    private_columns: tuple[str, ...] | None = None
    # Columns that are not inputs, but would leak an attribute if they were sent as ids. Each maps
    # to that attribute.
    telling_columns: dict[str, str] = {}
    # The fewest people behind any stored category, fill value, word or centroid.
    min_people: int = 1

    @property
    def personal(self) -> bool:
        """Whether each person's releases get a secret rotation of their own."""
        return self.keeps == "own_geometry"

    def reads(self) -> Callable[[str], bool]:
        """Returns a predicate for whether a file's column holds inputs.

        The inputs may be raw or processed, and the column may be a single value, a vector or a
        struct.
        """
        names = {fold(name) for name in (*raw_columns(self.inputs), *input_columns(self.inputs))}
        names |= {re.sub(r"_\d+$", "", name) for name in names} | {CONTENT}
        structs = with_parents(raw_columns(self.inputs))
        return lambda column: fold(column) in names or fold(column) in structs

    def leaking_id_message(self, column: str) -> str | None:
        """Returns why this column must not be used as ids, or None if `fit` found no reason."""
        leaks = {fold(name): attribute for name, attribute in self.telling_columns.items()}
        if fold(column) not in leaks:
            return None
        return (
            f"The values in column '{column}' reveal {leaks[fold(column)]}, either directly or "
            "because people with equal inputs share them. Using them as ids would leak it. Give "
            "the records random ids, in a column of another name."
        )

    def is_private(self, column: str) -> bool:
        """Returns whether a column of this name must stay on the client."""
        names = [*self.sensitive, *filter(None, [self.target]), *(self.private_columns or ())]
        names += [CONTENT, *raw_columns(self.inputs), *input_columns(self.inputs)]
        return fold(column) in map(fold, names)


def column_variety(layout: InputFormat, inputs: torch.Tensor) -> dict[str, float]:
    """Returns, for each raw column, the share of rows that differ from its commonest value.

    Rows are compared as the model sees them, so missing values, unknown categories and clipped
    numbers all lower the share.
    """
    if layout.table is None:
        return {str(layout.column): 1 - _commonest_share(pd.Series(row_hashes(inputs).numpy()))}
    used = [column for column in layout.table.columns if column.features()]
    parts = inputs.cpu().split([len(column.features()) for column in used], 1)
    hashes = (pd.util.hash_pandas_object(pd.DataFrame(part.numpy()), index=False) for part in parts)
    return {
        column.name: 1 - _commonest_share(values)
        for column, values in zip(used, hashes, strict=True)
    }


def _commonest_share(values: pd.Series) -> float:
    return float(values.value_counts(normalize=True).iloc[0])
