"""The arguments of `audit`, grouped by what they are for. `fit` shares the first two groups.

Each field holds the argument of the same name, which `audit` and `fit` document. What to measure,
and for which threat model, is in `inputs.Options`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from infocensor.data.backbone import Backbone, LongTexts
from infocensor.data.raw import open_backbone
from infocensor.tables.frames import Use
from infocensor.tables.labels import Bins, Missing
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

    def load(
        self,
        data: Any,
        *,
        text: Sequence[str],
        inputs: Sequence[str],
        aside: Sequence[str],
        use: Use | None = None,
        task: TaskKind | None = "classification",
        may_lack_attributes: bool = False,
    ) -> Selection:
        """Loads the rows that have at least one attribute. The keywords are `load_selection`'s."""
        return load_selection(
            data,
            self.sensitive,
            target=self.target,
            group=self.group,
            drop=self.drop,
            bins=self.bins,
            decimal=self.decimal,
            missing=self.missing,
            partial=True,
            text=text,
            inputs=inputs,
            aside=aside,
            use=use,
            task=task,
            may_lack_attributes=may_lack_attributes,
        )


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
