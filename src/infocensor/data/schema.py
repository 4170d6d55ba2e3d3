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
    kind: InputKind
    # The number of features, the image's side or the vocabulary's length.
    size: PositiveInt
    table: TableTransform | None = None
    vocabulary: tuple[str, ...] | None = None
    max_tokens: PositiveInt | None = None
    # The column of a user's table that holds the text or the image's path.
    column: str | None = None
    # It turns that column into a vector of `size`.
    backbone: Backbone | None = None
    # The share of the training texts that were cut.
    cut: float | None = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.table.shape if self.table else None

    @property
    def reads_texts(self) -> bool:
        return (self.backbone or self).kind in ("text", "tokens")

    def reading(
        self,
        *,
        query: bool = False,
        long_texts: LongTexts | None = None,
        decimal: DecimalMark | None = None,
        dates: DateOrder | None = None,
    ) -> InputFormat:
        """Returns a copy that reads rows as the user has said, in place of as in training."""
        is_text = self.backbone is not None and self.backbone.kind == "text"
        reject_unused_options(
            ("--long-texts", long_texts and not is_text, "a text backbone"),
            ("--dates", dates and self.table is None, "a model that reads a table's columns"),
        )
        if decimal not in (None, *get_args(DecimalMark)):
            raise InputError(f"decimal is '.' or ',', not {decimal!r}.")
        if dates not in (None, *get_args(DateOrder)):
            raise InputError(f"dates is 'day-first' or 'month-first', not {dates!r}.")
        if self.table is not None:
            return self.model_copy(update={"table": self.table.parsing(decimal, dates)})
        if long_texts not in (None, *get_args(LongTexts)):
            raise InputError(f"long_texts is 'cut' or 'parts', not {long_texts!r}.")
        if self.backbone is None or not is_text:
            return self
        backbone = self.backbone.for_queries() if query else self.backbone
        backbone = backbone.model_copy(update={"long_texts": long_texts or backbone.long_texts})
        # Whoever asks for it knows that texts are cut.
        return self.model_copy(
            update={"backbone": backbone, "cut": 1.0 if long_texts else self.cut}
        )

    def readings(self) -> dict[str, str]:
        """How each column is read, in words."""
        if self.backbone:
            cut = f", and {self.cut:.1%} cut short" if self.cut else ""
            return {str(self.column): self.backbone.describe() + cut}
        return self.table.readings() if self.table else {}

    def origin(self) -> torch.Tensor:
        """Where an embedding of zeros lies among the inputs. For measures, it is their mean."""
        columns = [c for c in (self.table.columns if self.table else ()) if c.kind == "numeric"]
        if len(columns) != self.size or len({column.scale for column in columns}) > 1:
            return torch.zeros(self.size)
        return torch.tensor([-column.offset / column.scale for column in columns])


def raw_columns(inputs: InputFormat) -> list[str]:
    """The columns that the model reads."""
    return (
        [column.name for column in inputs.table.columns] if inputs.table else [str(inputs.column)]
    )


def text_columns(inputs: InputFormat) -> list[str]:
    """Those of them that must not be read as numbers."""
    return inputs.table.text_columns() if inputs.table else raw_columns(inputs)


def input_columns(inputs: InputFormat) -> list[str]:
    if inputs.table is not None:
        return inputs.table.features()
    if inputs.backbone is not None:
        return [f"embedding_{index}" for index in range(inputs.size)]
    return ["pixels" if inputs.kind == "image" else "tokens"]


class Schema(Spec):
    """Fitted on the training rows. The records of a dataset and of a model both extend it."""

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
    # Further columns that give a label away. None in version 1, which did not list them.
    private_columns: tuple[str, ...] | None = None
    # Columns that are no inputs and would tell an attribute as an id, each with that attribute.
    proxy_columns: dict[str, str] = {}
    # The fewest people behind any stored category, fill value, word or centroid.
    min_people: int = 1

    @property
    def personal(self) -> bool:
        """Whether each person's releases are turned by a secret rotation."""
        return self.keeps == "own_geometry"

    def reads(self) -> Callable[[str], bool]:
        """Tells whether a file's column holds inputs, raw or processed, alone or as a vector."""
        names = {fold(name) for name in (*raw_columns(self.inputs), *input_columns(self.inputs))}
        names |= {re.sub(r"_\d+$", "", name) for name in names} | {CONTENT}
        structs = with_parents(raw_columns(self.inputs))
        return lambda column: fold(column) in names or fold(column) in structs

    def leaking_id_message(self, column: str) -> str | None:
        """Why a column of this name must not be sent as the id, if `fit` found a reason."""
        told = {fold(name): attribute for name, attribute in self.proxy_columns.items()}
        if fold(column) not in told:
            return None
        return (
            f"'{column}' tells {told[fold(column)]} as an id: by itself, or since people with "
            "equal inputs share it. Give the records random ids, in a column of another name."
        )

    def is_private(self, column: str) -> bool:
        """Whether a column of this name must stay on the client."""
        names = [*self.sensitive, *filter(None, [self.target]), *(self.private_columns or ())]
        names += [CONTENT, *raw_columns(self.inputs), *input_columns(self.inputs)]
        return fold(column) in map(fold, names)


def column_variety(layout: InputFormat, inputs: torch.Tensor) -> dict[str, float]:
    """By raw column, the share of rows that the model can tell from its commonest value.

    Gaps, unknown categories and clipped numbers all lower it.
    """
    if layout.table is None:
        return {str(layout.column): 1 - _commonest(pd.Series(row_hashes(inputs).numpy()))}
    used = [column for column in layout.table.columns if column.features()]
    parts = inputs.cpu().split([len(column.features()) for column in used], 1)
    hashes = (pd.util.hash_pandas_object(pd.DataFrame(part.numpy()), index=False) for part in parts)
    return {column.name: 1 - _commonest(seen) for column, seen in zip(used, hashes, strict=True)}


def _commonest(values: pd.Series) -> float:
    return float(values.value_counts(normalize=True).iloc[0])
