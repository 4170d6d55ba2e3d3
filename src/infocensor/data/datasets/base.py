"""What every dataset provides: its records, and their conversion into network inputs."""

from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import pyarrow as pa
from pydantic import Field, PositiveInt

from infocensor.data.dataset import InputKind, Keeps
from infocensor.data.schema import InputFormat
from infocensor.data.splits import SplitConfig
from infocensor.data.tokens import build_vocabulary, token_ids
from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.support.spec import Spec
from infocensor.tables.column_checks import PersonColumn
from infocensor.tables.transform import TableTransform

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
    # Columns of the source or of the processed file that give a label away.
    private_columns: tuple[str, ...] = ()
    bin_edges: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # As in `Schema`.
    proxy_columns: dict[str, str] = field(default_factory=dict)
    text_target: bool = False
    # Whether the user has left open if a person has several rows, and a column that suggests so.
    may_repeat: bool = False
    person_column: PersonColumn | None = None
    # As in `Schema`.
    group_columns: tuple[str, ...] = ()
    # The cells of `split.column`.
    parts: pd.Series | None = None


class DatasetSpec(Spec):
    input_kind: ClassVar[InputKind]
    # Attributes that fix the target.
    identifying: ClassVar[tuple[str, ...]] = ()
    # The paper's recipes have 1.
    min_people: ClassVar[int] = MIN_PEOPLE

    split: SplitConfig = SplitConfig()
    sample: PositiveInt | None = None
    max_unusable: float = Field(default=0.05, ge=0, le=1)

    @property
    def keeps(self) -> Keeps:
        return "classes"

    def network_input(self) -> InputKind:
        return self.input_kind

    @abstractmethod
    def attributes(self) -> tuple[str, ...]: ...

    @abstractmethod
    def read(self, source: Path) -> Records: ...

    @abstractmethod
    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        """The Parquet columns for `raw`. `training` numbers the people of the rows to fit on."""

    def table_features(
        self, raw: pd.DataFrame, training: pd.Series, source: str, **options: Any
    ) -> Features:
        """The options are those of `TableTransform.fit`."""
        options |= {"people": training.to_numpy(), "min_people": self.min_people}
        transform = TableTransform.fit(raw.iloc[training.index], source, **options)
        names, matrix = transform.features(), transform.apply(raw, source)
        inputs = InputFormat(kind="vector", size=len(names), table=transform)
        return inputs, dict(zip(names, matrix.T, strict=True))

    def fingerprint(self) -> object:
        """Whatever decides its features, beside its keys, its source and our code."""
        return None

    def download(self, cache: Path) -> Path | None:
        """A checked copy of the source in the folder `cache`, if it can be fetched at all."""
        return None

    def check_unusable(self, source: Path, unusable: Counter[str], total: int, unit: str) -> None:
        if not total:
            raise InputError(f"{source} holds no {unit}. Check the path.")
        if unusable.total() > self.max_unusable * total or unusable.total() == total:
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in (+unusable).items())
            raise InputError(
                f"{source}: {unusable.total():,} of {total:,} {unit} are unusable ({reasons}), "
                f"over the limit of {self.max_unusable:.0%}. Mend or fetch the source again, or "
                "raise this dataset's max_unusable under `preprocess` in params.yaml."
            )


class ImageDataset(DatasetSpec):
    """Its raw column `pixels` is already decoded and resized."""

    input_kind = "image"
    side: int = Field(default=50, ge=8, le=512)

    def featurise(self, raw: pd.DataFrame, training: pd.Series, source: str) -> Features:
        pixels = pa.array(raw["pixels"], pa.large_binary())
        return InputFormat(kind="image", size=self.side, column="file"), {"pixels": pixels}


class TextDataset(DatasetSpec):
    """Its raw column `tokens` holds lists of words."""

    input_kind = "tokens"
    min_count: PositiveInt = 2
    max_tokens: PositiveInt = 64

    def text_column(self) -> str:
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
