"""Users' own datasets, declared in params.yaml: a table, a text table, or labelled images."""

from collections import Counter
from collections.abc import Container, Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

import pandas as pd
import pyarrow as pa
from pydantic import Field, StringConstraints, model_validator

from infocensor.data.backbone import Backbone, TextOptions
from infocensor.data.dataset import InputKind, Keeps
from infocensor.data.datasets.base import (
    DatasetSpec,
    Features,
    ImageDataset,
    Records,
    TextDataset,
)
from infocensor.data.images import IMAGE_SUFFIXES, Decoded, decode_images, squashed
from infocensor.data.pretrained import keeping_embeddings, library_versions, revision_of
from infocensor.data.raw import cut_share, texts
from infocensor.data.schema import CONTENT, InputFormat, input_columns
from infocensor.data.sources import read_source_table, source_files
from infocensor.data.storage import stack_images
from infocensor.data.tokens import tokenize_tweet
from infocensor.support.errors import warn
from infocensor.support.text import names_in, say
from infocensor.tables.column_transforms import Hints
from infocensor.tables.embeddings import failed_inputs, is_embedding
from infocensor.tables.frames import find_column, fold, is_within, with_parents
from infocensor.tables.input_columns import geometry_columns, named_columns, undeclared_codes
from infocensor.tables.people import person_column
from infocensor.tables.proxies import proxy_columns
from infocensor.tables.selection import Selection, select_columns
from infocensor.tables.vector_checks import refuse_false_vectors

# Such a name is safe in a DVC stage's name, a path and a shell command.
Name = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]*$")]


class Declared(DatasetSpec):
    """The settings that all of a user's datasets share, which say what its columns are."""

    # Without a target, the encoder preserves the inputs' nearest neighbours.
    target: str | None = None
    # The attribute's name in tasks and reports, and its column in the table.
    sensitive: dict[Name, str] = Field(min_length=1)
    # For a numeric label, by its column: a number of equally full bins, or their edges.
    bins: dict[str, Annotated[int, Field(ge=2)]] = {}
    # The column of people's ids, or the columns that together identify a person.
    group: str | tuple[str, ...] | None = None
    # With no group, this asserts that each row is a different person's, however alike they are.
    equal_rows: Literal["people"] | None = None
    # The words and numbers that mean "no value", if not only the usual ones.
    missing: tuple[str | float, ...] | None = None

    @property
    def keeps(self) -> Keeps:
        return "geometry" if self.target is None else "classes"

    def attributes(self) -> tuple[str, ...]:
        return tuple(self.sensitive)

    def _hides_identity(self) -> bool:
        """Returns whether the `group` column is itself a sensitive attribute.

        An attacker must then train on the same people that it is tested on, so the split is not by
        group.
        """
        names = names_in(self.group or ())
        return len(names) == 1 and fold(names[0]) in map(fold, self.sensitive.values())

    def _select(
        self, source: Path, text: tuple[str, ...] = (), drop: tuple[str, ...] = ()
    ) -> Selection:
        """Reads the source's table, and separates its labels and groups from the other columns."""
        named = [
            self.target,
            *self.sensitive.values(),
            *names_in(self.group or ()),
            self.split.column,
        ]
        columns = [*text, *filter(None, named)]
        needed, dropped = with_parents(columns), set(map(fold, drop))

        def optional(name: str) -> bool:
            is_input = self.input_kind == "vector" and not is_within(name, dropped)
            return not (is_input or fold(name) in needed)

        table = read_source_table(source, columns, optional)
        return select_columns(
            table,
            str(source),
            sensitive=list(self.sensitive.values()),
            target=self.target,
            group=None if self._hides_identity() else self.group,
            drop=(*drop, *filter(None, [self.split.column])),
            bins=self.bins,
            missing=self.missing,
        )

    def _records(
        self, source: Path, selection: Selection, raw: pd.DataFrame, reason: str
    ) -> Records:
        """Returns the records of the rows in `raw`, which are the usable ones of `selection`.

        The other rows are counted as dropped, under the name `reason`.
        """
        unusable = Counter(
            {"unlabelled_row": selection.unlabelled, reason: len(selection.rest) - len(raw)}
        )
        self.check_unusable(source, unusable, len(selection.rest) + selection.unlabelled, "rows")
        attributes = dict(zip(self.sensitive, selection.sensitive.values(), strict=True))
        target = {} if selection.target is None else {"target": selection.target}
        labels = pd.DataFrame(target | attributes).loc[raw.index]
        groups = None if selection.groups is None else selection.groups.loc[raw.index]
        private = (*filter(None, [self.target]), *self.sensitive.values())
        # The processed file numbers its rows, which leaks as much as the source's order does.
        others = selection.other_columns().assign(row_id=selection.rest.index)
        unused = selection.rest.drop(columns=list(raw), errors="ignore")
        split_column = None
        if self.split.column:
            split_column = find_column(selection.whole, self.split.column, selection.source)
        others = others.drop(columns=[split_column] if split_column else []).join(
            unused.rename(columns={"row_id": "row_id "})
        )
        proxies = proxy_columns(others, selection)
        may_repeat = self.group is None and self.equal_rows is None
        ids = (person_column(others, selection, name) for name in selection.sensitive if may_repeat)
        return Records(
            raw,
            labels,
            +unusable,
            groups,
            private_columns=private,
            bin_edges=selection.bin_edges,
            proxy_columns=proxies,
            text_target=selection.has_text_target(),
            may_repeat=may_repeat,
            person_column=next(filter(None, ids), None),
            group_columns=selection.joint_group(),
            parts=selection.whole.loc[raw.index, split_column] if split_column else None,
        )


class DeclaredTable(Declared, Hints):
    """A table whose other columns are the inputs."""

    input_kind = "vector"

    kind: Literal["table"] = "table"
    # Columns that are no inputs.
    drop: tuple[str, ...] = ()

    def read(self, source: Path) -> Records:
        selection = self._select(source, self.categorical, self.drop)
        for name in (*self.categorical, *self.numeric):
            find_column(selection.whole, name, selection.source)
        raw = named_columns(selection.rest)
        refuse_false_vectors(raw, selection.source)
        if not self.target:
            raw = geometry_columns(raw, selection.source)
        for name, codes in (selection.likely_codes | undeclared_codes(raw, self)).items():
            if listed := " and ".join(f"{code:.12g}" for code in codes):
                warn(
                    f"In '{name}', {listed} may stand for a missing value. If so, list that under "
                    "the dataset's `missing` in params.yaml. If not, set `missing: ['']`."
                )
        if is_embedding(raw):
            raw = raw.drop(failed_inputs(raw))
        return self._records(source, selection, raw, "failed_embedding")

    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        return self.table_features(raw, training, source, hints=self, keep_angles=not self.target)


class Embeddable(Declared):
    """A dataset of texts or images, which a pretrained backbone may embed first."""

    # A pretrained model that embeds the inputs: a Hugging Face name, or a folder.
    backbone: str | None = None
    # The commit that the backbone must have.
    revision: str | None = None

    @model_validator(mode="after")
    def _has_geometry(self) -> Self:
        if self.target is None and self.backbone is None:
            raise ValueError("give a `target`, or a `backbone` whose embeddings are to be kept.")
        return self

    def network_input(self) -> InputKind:
        return "vector" if self.backbone else self.input_kind

    def _backbone(self, kind: Literal["text", "image"], side: int | None = None) -> Backbone:
        text_options = self if isinstance(self, TextOptions) else None
        return Backbone.named(kind, str(self.backbone), side, self.revision, text_options)

    def fingerprint(self) -> object:
        if not self.backbone:
            return None
        return [revision_of(self.backbone, self.revision), library_versions()]


def _embedded(backbone: Backbone, column: str, records: Iterable[Any], count: int) -> Features:
    """Embeds the records, and returns their input format and columns."""
    with keeping_embeddings(say):
        values, hashes = backbone.embed(records, count)
    inputs = InputFormat(kind="vector", size=values.shape[1], column=column, backbone=backbone)
    contents = {CONTENT: pa.array(map(bytes, hashes.numpy()), pa.binary())}
    return inputs, dict(zip(input_columns(inputs), values.numpy().T, strict=True)) | contents


class DeclaredText(Embeddable, TextDataset, TextOptions):
    """A table with one column of texts as the input."""

    kind: Literal["text"] = "text"
    # The column of texts.
    text: str = "text"

    def text_column(self) -> str:
        return self.text

    def read(self, source: Path) -> Records:
        selection = self._select(source, (self.text,))
        documents = texts(selection.column(self.text))
        tokens = documents if self.backbone else documents.map(tokenize_tweet)
        raw = tokens[tokens.map(len) > 0].to_frame("tokens")
        return self._records(source, selection, raw, "empty_text")

    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        if self.backbone is None:
            return super().featurise(raw, training, source)
        backbone = self._backbone("text")
        inputs, columns = _embedded(backbone, self.text, raw["tokens"], len(raw))
        return inputs.model_copy(update={"cut": cut_share(raw["tokens"], backbone)}), columns


class DeclaredImages(Embeddable, ImageDataset):
    """A folder or archive of images, with one CSV or TSV file that names and labels them."""

    kind: Literal["images"] = "images"
    # The column with the images' paths.
    file: str = "file"

    def _sized(self) -> Backbone:
        """Returns the image backbone, at its own default size unless the user has set `side`."""
        return self._backbone("image", self.side if "side" in self.model_fields_set else None)

    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        if self.backbone is None:
            return super().featurise(raw, training, source)
        backbone = self._sized()
        images = (stack_images([pixels], backbone.shape[0])[0] for pixels in raw["pixels"])
        return _embedded(backbone, self.file, images, len(raw))

    def read_images(self, source: Path, only: Container[str] | None) -> Records:
        selection = self._select(source, (self.file,))
        files = (f for f in source_files(source) if f.has_suffix(*IMAGE_SUFFIXES))
        # The table may name an image by any trailing part of its path that no other image shares.
        by_path: dict[tuple[str, ...], Decoded | None] = {}
        resize = self._sized().framer() if self.backbone else squashed(self.side)
        for image in decode_images(((str(f.path), f.read()) for f in files), resize, only):
            parts = PurePosixPath(image.name).parts
            for start in range(len(parts)):
                by_path[parts[start:]] = None if parts[start:] in by_path else image
        names = (
            selection.column(self.file).fillna("").astype(str).str.strip().str.replace("\\", "/")
        )
        unknown = Decoded("", b"", None)
        images = [by_path.get(PurePosixPath(name).parts) or unknown for name in names]
        raw = pd.DataFrame(images, names.index, ["image", "digest", "pixels"]).dropna()
        return self._records(source, selection, raw, "missing_or_unreadable_image")
