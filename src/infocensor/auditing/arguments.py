"""The arguments of `audit`, grouped by what they are for. `fit` shares the first two groups.

Each field holds the argument of the same name, which `audit` and `fit` document. What to measure,
and for which threat model, is in `inputs.Options`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from torch import nn

from infocensor.data.backbone import Backbone, LongTexts
from infocensor.data.raw import open_backbone
from infocensor.support.errors import InputError
from infocensor.tables.frames import Use, find_column
from infocensor.tables.labels import Bins, Missing
from infocensor.tables.reader import aligned, order_warning
from infocensor.tables.selection import Selection, TaskKind, load_selection
from infocensor.tables.values import DateOrder, DecimalMark


@dataclass(frozen=True, kw_only=True, eq=False)
class TableOptions:
    """How to read the table: where its labels and ids are, and how its values are written."""

    # Each of these three names columns, or holds a value for each row.
    sensitive: Any
    target: Any
    group: Any
    drop: str | Sequence[str]
    bins: Bins | None
    missing: Missing
    decimal: DecimalMark | None
    dates: DateOrder | None
    # The text that each ready embedding was made from: a column's name, or a text for each row.
    source_text: Any = None

    def load(
        self,
        data: Any,
        *,
        text: Sequence[str],
        inputs: Sequence[str],
        aside: Sequence[str],
        use: Use | None = None,
        task: TaskKind | None = "classification",
        may_lack_attributes: bool = True,
    ) -> Selection:
        """Loads the rows that have at least one attribute. The keywords are `load_selection`'s."""
        # The source text is no feature, unless it is the very column that a backbone embeds.
        is_aside = isinstance(self.source_text, str) and self.source_text not in text
        text_column = [self.source_text] if is_aside else []
        table = load_selection(
            data,
            self.sensitive,
            target=self.target,
            group=self.group,
            drop=self.drop,
            bins=self.bins,
            decimal=self.decimal,
            missing=self.missing,
            partial=True,
            text=[*text, *text_column],
            inputs=inputs,
            aside=[*aside, *text_column],
            use=use,
            task=task,
            may_lack_attributes=may_lack_attributes,
        )
        has_outside_texts = not (self.source_text is None or isinstance(self.source_text, str))
        return replace(table, has_outside_labels=True) if has_outside_texts else table

    def texts(self, table: Selection, data: Any, embedded: str | None) -> pd.Series | None:
        """Returns each row's text: `source_text`, or else the column that is `embedded`, if any."""
        given = embedded if self.source_text is None else self.source_text
        if given is None:
            return None
        if isinstance(given, str):
            return table.whole[find_column(table.whole, given, table.source)]
        values, other_order = aligned(given, "source_text", data, len(table.all_rows))
        if other_order is not None:
            raise InputError(order_warning("source_text"))
        return pd.Series(values, table.all_rows, name=getattr(given, "name", None))


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbeddingOptions:
    """How to embed raw texts, images or tensors with a pretrained backbone."""

    backbone: str | nn.Module | None
    text: str | None
    image: str | None
    image_size: int | None
    prompt: str | None
    long_texts: LongTexts | None
    query_prompt: str | None = None

    @property
    def columns(self) -> list[str]:
        """The name of the column of texts or images, in a list that is empty if there is none."""
        return [name for name in (self.text, self.image) if name]

    def open(self, data: Any) -> Backbone | None:
        """Checks these options, and returns the backbone, or None if nothing is to be embedded."""
        return open_backbone(
            data,
            self.backbone,
            self.text,
            self.image,
            self.image_size,
            prompt=self.prompt,
            query_prompt=self.query_prompt,
            long_texts=self.long_texts,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelOptions:
    """What only an audit with a model takes: the user's assertions about the rows, and queries."""

    all_new: bool
    constant: str | Sequence[str]
    unusual: str | Sequence[str]
    queries: Any
