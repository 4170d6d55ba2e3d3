"""What every dataset provides: its records, and their conversion into network inputs."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from infocensor.data.dataset import InputKind, Keeps
from infocensor.data.schema import InputFormat
from infocensor.data.splits import SplitConfig
from infocensor.data.tokens import build_vocabulary, token_ids
from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec
from infocensor.tables.people import PersonColumn
from infocensor.tables.transform import TableTransform

# The input format, and the processed file's input columns by name.
Features = tuple[InputFormat, dict[str, Any]]


@dataclass(frozen=True)
class Records:
    """The usable rows of a source. The frames share one index: the row ids."""

    raw: pd.DataFrame
    # Any target first, then the sensitive attributes, as text.
    labels: pd.DataFrame
    dropped: Counter[str]
    # Rows with equal values here stay on one side of every split.
    groups: pd.Series | None = None
    published: bool = False
    # Columns of the source or of the processed file that reveal a label.
    private_columns: tuple[str, ...] = ()
    bin_edges: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # As in `Schema`.
    proxy_columns: dict[str, str] = field(default_factory=dict)
    text_target: bool = False
    # True if the user has not said whether people have several rows. `person_column` is then any
    # column that looks like their ids.
    may_repeat: bool = False
    person_column: PersonColumn | None = None
    # As in `Schema`.
    group_columns: tuple[str, ...] = ()
    # The cells of `split.column`.
    parts: pd.Series | None = None


class DatasetSpec(Spec):
    """A dataset's settings, and how to read and featurise its source."""

    input_kind: ClassVar[InputKind]
    # Attributes that determine the target, such as identity.
    identifying: ClassVar[tuple[str, ...]] = ()
    # The fewest people behind any value that the model stores. The paper's preprocessing uses 1.
    min_people: ClassVar[int] = MIN_PEOPLE

    # How the rows are split.
    split: SplitConfig = SplitConfig()
    # Keep only this many random rows.
    sample: PositiveInt | None = None
    # The share of the source that may be damaged or unlabelled before it is refused.
    max_unusable: float = Field(default=0.05, ge=0, le=1)

    @property
    def keeps(self) -> Keeps:
        """What a representation of this dataset must preserve."""
        return "classes"

    def network_input(self) -> InputKind:
        """Returns the kind of input that the encoder gets, after any backbone."""
        return self.input_kind

    @abstractmethod
    def attributes(self) -> tuple[str, ...]:
        """Returns the names of the sensitive attributes."""

    @abstractmethod
    def read(self, source: Path) -> Records:
        """Reads the source, and returns its usable rows with counts of those that were dropped."""

    @abstractmethod
    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        """Fits the input format on the training rows, and returns it with the columns for `raw`.

        The index of `training` holds those rows' positions, and its values number their people.
        """

    def sampled_rows(self, count: int) -> NDArray[np.int64]:
        """Returns the positions, among `count` usable rows, of those that `sample` keeps."""
        if self.sample is None or self.sample >= count:
            return np.arange(count)
        return np.sort(np.random.default_rng(self.split.seed).permutation(count)[: self.sample])

    def table_features(
        self, raw: pd.DataFrame, training: pd.Series, source: str, **options: Any
    ) -> Features:
        """Featurises a table with a `TableTransform`. The options are those of its `fit`."""
        options |= {"people": training.to_numpy(), "min_people": self.min_people}
        transform = TableTransform.fit(raw.iloc[training.index], source, **options)
        names, matrix = transform.features(), transform.apply(raw, source)
        inputs = InputFormat(kind="vector", size=len(names), table=transform)
        return inputs, dict(zip(names, matrix.T, strict=True))

    def fingerprint(self) -> object:
        """Returns whatever else the features depend on, besides settings, source and our code."""
        return None

    def download(self, cache: Path) -> Path | None:
        """Returns a verified copy of the source in `cache`, or None if it cannot be downloaded."""
        return None

    def check_unusable(self, source: Path, unusable: Counter[str], total: int, unit: str) -> None:
        """Raises an InputError if the source is empty, or over `max_unusable` of it is unusable."""
        if not total:
            raise InputError(f"{source} holds no {unit}. Check the path.")
        if unusable.total() > self.max_unusable * total or unusable.total() == total:
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in (+unusable).items())
            raise InputError(
                f"{source}: {unusable.total():,} of {total:,} {unit} are unusable ({reasons}), "
                f"over the limit of {self.max_unusable:.0%}. Fix or fetch the source again, or "
                "raise this dataset's max_unusable under `preprocess` in params.yaml."
            )


class ImageDataset(DatasetSpec):
    """A dataset of images. Its raw column `pixels` is already decoded and resized."""

    input_kind = "image"
    # Images are resized to a square of this many pixels a side.
    side: int = Field(default=50, ge=8, le=512)

    @abstractmethod
    def read_images(self, source: Path, only: Container[str] | None) -> Records:
        """Reads the source, with each image's name in the raw column `image`.

        With `only`, images of other names are taken as readable, and get empty pixels.
        """

    def read(self, source: Path) -> Records:
        """Reads the source. With `sample`, only the images of the sampled rows are decoded."""
        if self.sample is not None:
            listed = self.read_images(source, ()).raw["image"]
            records = self.read_images(source, set(listed.iloc[self.sampled_rows(len(listed))]))
            # If a sampled image is unreadable, other rows are sampled in its place.
            if len(records.raw) == len(listed):
                return records
        return self.read_images(source, None)

    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        pixels = pa.array(raw["pixels"], pa.large_binary())
        return InputFormat(kind="image", size=self.side, column="file"), {"pixels": pixels}


class TextDataset(DatasetSpec):
    """A dataset of texts. Its raw column `tokens` holds lists of words."""

    input_kind = "tokens"
    # A word that occurs less often in the training rows counts as unknown.
    min_count: PositiveInt = 2
    # A text is cut after this many tokens.
    max_tokens: PositiveInt = 64

    def text_column(self) -> str:
        """Returns the column in which a trained model expects the text."""
        return "text"

    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        vocabulary = build_vocabulary(
            raw["tokens"].iloc[training.index].tolist(), training, self.min_count, self.min_people
        )
        ids = token_ids((tokens[: self.max_tokens] for tokens in raw["tokens"]), vocabulary)
        inputs = InputFormat(
            kind="tokens",
            size=len(vocabulary),
            vocabulary=vocabulary,
            max_tokens=self.max_tokens,
            column=self.text_column(),
            cut=round(float((raw["tokens"].map(len) > self.max_tokens).mean()), 3),
        )
        return inputs, {"tokens": pa.array(ids, pa.list_(pa.int32()))}
