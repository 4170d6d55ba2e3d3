"""Users' own datasets, declared in params.yaml: a table, a text table, or labelled images."""

from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

import pandas as pd
from pydantic import Field, StringConstraints

from infocensor.data.datasets.base import (
    DatasetSpec,
    Features,
    ImageDataset,
    Records,
    TextDataset,
    table_features,
)
from infocensor.data.images import IMAGE_SUFFIXES, decode_images
from infocensor.data.sources import read_source_table, source_files
from infocensor.data.tweets import tokenize_tweet
from infocensor.tables.frames import find_column
from infocensor.tables.selection import Selection, select_columns
from infocensor.tables.transform import Hints

# Safe in a stage's name, a path and a shell command.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$")]


class Declared(DatasetSpec):
    target: str
    # The attribute's name in tasks and reports, and its column in the table.
    sensitive: dict[Name, str] = Field(min_length=1)
    bins: dict[str, Annotated[int, Field(ge=2)]] = {}
    group: str | None = None
    # The words that mean "no label", if not the usual ones.
    missing: tuple[str, ...] | None = None

    def attributes(self) -> tuple[str, ...]:
        return tuple(self.sensitive)

    def _select(
        self, source: Path, text: tuple[str, ...] = (), drop: tuple[str, ...] = ()
    ) -> Selection:
        columns = [self.target, *self.sensitive.values(), *([self.group] if self.group else [])]
        table = read_source_table(source, [*text, *columns])
        return select_columns(
            table,
            str(source),
            sensitive=list(self.sensitive.values()),
            target=self.target,
            group=self.group,
            drop=drop,
            bins=self.bins,
            missing=self.missing,
        )

    def _records(self, source: Path, chosen: Selection, raw: pd.DataFrame, reason: str) -> Records:
        """`raw` holds the rows of `chosen` that proved usable; `reason` names the others."""
        unusable = Counter(
            {"unlabelled_row": chosen.unlabelled, reason: len(chosen.rest) - len(raw)}
        )
        self.check_unusable(source, unusable, len(chosen.rest) + chosen.unlabelled, "rows")
        named = dict(zip(self.sensitive, chosen.sensitive.values(), strict=True))
        labels = pd.DataFrame({"target": chosen.target, **named}).loc[raw.index]
        groups = None if chosen.groups is None else chosen.groups.loc[raw.index]
        private = (self.target, *self.sensitive.values())
        return Records(
            raw, labels, +unusable, groups, private_columns=private, bin_edges=chosen.bin_edges
        )


class DeclaredTable(Declared, Hints):
    input_kind = "vector"

    kind: Literal["table"] = "table"
    drop: tuple[str, ...] = ()

    def read(self, source: Path) -> Records:
        chosen = self._select(source, self.categorical, self.drop)
        for name in (*self.categorical, *self.numeric):
            find_column(chosen.whole, name, chosen.source)
        return self._records(source, chosen, chosen.rest, "unusable_row")

    def featurise(self, raw: pd.DataFrame, training: pd.DataFrame, source: str) -> Features:
        return table_features(raw, training, source, hints=self)


class DeclaredText(Declared, TextDataset):
    kind: Literal["text"] = "text"
    text: str = "text"

    def text_column(self) -> str:
        return self.text

    def read(self, source: Path) -> Records:
        chosen = self._select(source, (self.text,))
        tokens = chosen.column(self.text).fillna("").astype(str).map(tokenize_tweet)
        raw = tokens[tokens.map(len) > 0].to_frame("tokens")
        return self._records(source, chosen, raw, "empty_text")


class DeclaredImages(Declared, ImageDataset):
    """A folder or archive of images, with one CSV or TSV file that names and labels them."""

    kind: Literal["images"] = "images"
    file: str = "file"

    def read(self, source: Path) -> Records:
        chosen = self._select(source, (self.file,))
        files = (f for f in source_files(source) if f.has_suffix(*IMAGE_SUFFIXES))
        # An image answers to every tail of its path that no other image shares.
        found: dict[tuple[str, ...], bytes | None] = {}
        for image in decode_images(((str(f.path), f.read()) for f in files), self.side):
            parts = PurePosixPath(image.name).parts
            for start in range(len(parts)):
                found[parts[start:]] = None if parts[start:] in found else image.pixels
        names = chosen.column(self.file).fillna("").astype(str).str.strip().str.replace("\\", "/")
        raw = (
            names.map(lambda name: found.get(PurePosixPath(name).parts)).dropna().to_frame("pixels")
        )
        return self._records(source, chosen, raw, "missing_or_unreadable_image")
