"""What `fit` was given: a table, read into a dataset, and the options that every search has."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from infocensor.auditing.options import Options
from infocensor.data.backbone import Backbone
from infocensor.data.dataset import Dataset
from infocensor.data.raw import texts
from infocensor.data.schema import InputFormat, Schema
from infocensor.data.table import geometry_columns
from infocensor.models.methods.base import Method
from infocensor.serving.model import Model
from infocensor.support.errors import InputError
from infocensor.tables.frames import find_columns
from infocensor.tables.selection import Selection
from infocensor.tables.transform import MIN_PEOPLE


def open_backbone(
    data: Any,
    backbone: str | nn.Module | None,
    text: str | None,
    image: str | None,
    side: int | None,
) -> Backbone | None:
    if side is not None and (image is None or not 8 <= side <= 1024):
        raise InputError("--image-size goes with --image, and is from 8 to 1,024 pixels.")
    columns = (text is not None) + (image is not None)
    if isinstance(backbone, nn.Module) and not columns:
        return Backbone.of(backbone, data)
    if isinstance(backbone, nn.Module) or columns != (backbone is not None):
        raise InputError(
            "Give one of --text COL and --image COL, with --backbone NAME: for instance "
            "sentence-transformers/all-MiniLM-L6-v2 for texts, or facebook/dinov2-small for images."
        )
    return (
        None
        if backbone is None
        else Backbone.named("image" if image else "text", str(backbone), side)
    )


def with_inputs(labelled: Selection, named: Sequence[str], *, embeds_text: bool) -> Selection:
    """The selection with only its input columns left: those `named`, or else the evident ones."""
    source, rest = labelled.source, labelled.rest
    wanted = dict.fromkeys(
        own for name in named for own in find_columns(labelled.whole, name, source)
    )
    for name in wanted.keys() - set(rest.columns):
        raise InputError(f"'{name}' cannot be an input, since it is a label or is dropped.")
    if wanted or labelled.target is None:
        labelled = labelled.reading(list(wanted or geometry_columns(rest, source).columns))
    if embeds_text and (blank := texts(labelled.rest.iloc[:, 0]) == "").any():
        warnings.warn(f"{blank.sum():,} rows have no text, and are left out.", stacklevel=2)
        return labelled.take(~blank)
    return labelled


@dataclass(frozen=True)
class Request:
    # The rows with any attribute, of which `data` holds those with every label.
    labelled: Selection
    data: Dataset
    layout: InputFormat
    # The file or tensor that the rows came from.
    origin: Any
    options: Options
    group: str | None = None
    probes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    telling: Mapping[str, str] = field(default_factory=dict)

    def model(self, name: str, method: Method[Any]) -> Model:
        chosen = self.labelled.complete()
        schema = Schema(
            inputs=self.layout,
            target=None if chosen.target is None else str(chosen.target.name),
            sensitive=tuple(self.data.sensitive),
            group=self.group,
            bin_edges=chosen.bin_edges,
            private_columns=self.probes,
            text_target=chosen.has_text_target(),
            telling_columns=dict(self.telling),
            min_people=MIN_PEOPLE,
        )
        return Model.of(name, method, self.data, schema)

    def described(self) -> dict[str, Any]:
        """The fields that every report has."""
        layout, roles = self.layout, ("train", "validation", "test")
        columns = layout.table.readings() if layout.table else {}
        return {
            "columns": {str(layout.column): layout.backbone.describe()}
            if layout.backbone
            else columns,
            "rows": {role: len(self.data.rows(role)) for role in roles},
        }
