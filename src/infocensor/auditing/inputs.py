"""What is audited, and what is asked of it: a table's releases, their encoder and the options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from infocensor.data.membership import row_hashes, shared_inputs
from infocensor.evaluation.results import BudgetMetric
from infocensor.evaluation.threat_model import ALL_RECORDS, ThreatModel
from infocensor.models.layers import Head
from infocensor.models.release import Release, RescaledRelease
from infocensor.risks.results import RiskName
from infocensor.serving.model import Model
from infocensor.serving.noise import keyed_noise, trial_noise
from infocensor.serving.record import ModelRecord
from infocensor.support.errors import InputError, reject_unused_options
from infocensor.support.plugins import Plugin
from infocensor.tables.embeddings import embedding_among, packed_bits, vector_runs
from infocensor.tables.rounding import table_rounding
from infocensor.tables.selection import Selection
from infocensor.tables.values import dates_as_numbers, numeric_matrix, numeric_values

EqualRows = Literal["people", "copies"]

MAX_COUNT = 1_000_000

MAX_FEATURES = 4096
# Values further out than this many typical deviations are compressed.
OUTLIER_DEVIATIONS = 1e3
# Its square still fits in float32.
LARGEST = 1e18


@dataclass(frozen=True)
class Options:
    """What an audit is asked, checked once. `fit` audits under the same options."""

    budget: float | None = None
    confidence: float = 0.95
    seed: int = 0
    # Whether to also measure a server with fewer records of a person than the verdict is for.
    by_records: bool = True
    progress: Callable[[str], None] = lambda _: None
    metric: BudgetMetric | None = None
    releases: int = 1
    min_accuracy: float | None = None
    keyed: bool = False
    equal_rows: EqualRows | None = None
    attackers: tuple[Plugin, ...] = ()
    # Whether only a certificate passes.
    certified: bool = False
    # Whether the table says whose each row is, and how many of a person's the server can link.
    grouped: bool = False
    records: int | None = None
    unlinked: bool = False
    # Whether each person's releases are rotated, and how many texts of every account are known.
    personal: bool = False
    known: int = 0
    # The points above its baseline that each gated risk may reach.
    risk_limits: Mapping[RiskName, float] = field(default_factory=dict)
    show_words: bool = False

    def __post_init__(self) -> None:
        reject_unused_options(
            (
                "--records",
                self.records is not None and not self.linked,
                "--group, and no --unlinked",
            ),
            ("--known", self.known and not self.personal, "a personal model"),
            ("--unlinked", self.unlinked and not self.grouped, "--group"),
            ("--equal-rows", self.equal_rows and self.grouped, "a table with no --group"),
        )
        if self.personal and not (self.linked and self.records != 1):
            raise InputError(
                "A personal model needs each row's person as --group, and neither --unlinked nor "
                "--records 1: one rotated record reveals nothing, but the cosines among several do."
            )
        if not (isinstance(self.known, Integral) and 0 <= int(self.known) <= MAX_FEATURES):
            raise InputError(f"known must be a whole number from 0 to {MAX_FEATURES:,}.")
        if self.certified and self.budget is None:
            raise InputError("--certified needs a --budget for the certificate to meet.")
        if self.budget is not None and not 0 <= self.budget <= 100:
            raise InputError(
                f"The budget is in points of accuracy, from 0 to 100, not {self.budget}."
            )
        for points in self.risk_limits.values():
            if not 0 <= points <= 100:
                raise InputError(f"A risk's limit is in points, from 0 to 100, not {points}.")
        if not 0 < self.confidence < 1 or self.seed < 0:
            raise InputError(
                "The confidence must lie between 0 and 1, and the seed not be negative."
            )
        is_gate = self.risk_limits or (self.budget, self.min_accuracy) != (None, None)
        if self.confidence < 0.5 and is_gate:
            raise InputError(
                f"At a confidence of {self.confidence}, a verdict may be wrong more often than "
                f"not. Did you mean {1 - self.confidence:g}?"
            )
        if self.min_accuracy is not None and not 1 < self.min_accuracy <= 100:
            raise InputError(
                f"The least accuracy is in percent, above 1 and up to 100, not {self.min_accuracy}."
            )
        counts = {"releases": self.releases, "records": 1 if self.records is None else self.records}
        for name, count in counts.items():
            if not (isinstance(count, Integral) and 1 <= int(count) <= MAX_COUNT):
                raise InputError(f"{name} must be a whole number from 1 to {MAX_COUNT:,}.")
        for name, kind in (("metric", BudgetMetric), ("equal_rows", EqualRows)):
            if (value := getattr(self, name)) not in (None, *get_args(kind)):
                choices = " or ".join(map(repr, get_args(kind)))
                raise InputError(f"{name} must be {choices}, not {value!r}.")

    @property
    def metrics(self) -> tuple[BudgetMetric, ...]:
        """Returns the metrics that the budget applies to."""
        return (self.metric,) if self.metric else get_args(BudgetMetric)

    @property
    def linked(self) -> bool:
        """Returns whether the server can tell which records are one person's."""
        return self.grouped and not self.unlinked

    @property
    def threat_model(self) -> ThreatModel:
        """Returns the adversary that the verdict is for."""
        records = (self.records or ALL_RECORDS) if self.linked else None
        return ThreatModel(records, self.releases, self.known)


@dataclass(frozen=True)
class Encoder:
    """What is known when the audit has the model and its raw inputs."""

    record: ModelRecord
    inputs: Tensor
    # None if the model does not list the rows that it has seen.
    seen: NDArray[np.bool_] | None
    # The share of rows that may be new, but were taken for seen ones, and the likeliest of them.
    ambiguous_share: float = 0.0
    ambiguous: NDArray[np.bool_] | None = None
    head: Head | None = None
    sha256: str | None = None
    # Why no certificate would be true of these rows.
    no_certificate: str | None = None
    # What identifies each row's content, as in `Inputs`.
    contents: Tensor = field(default_factory=torch.Tensor)
    # Those of the seen rows that it trained on, where that is known. The others only tuned it.
    trained: NDArray[np.bool_] | None = None
    backbone: nn.Module | None = None

    def take(self, kept: NDArray[np.bool_]) -> "Encoder":
        by_row: dict[str, Any] = {
            n: v for n, v in vars(self).items() if isinstance(v, Tensor | np.ndarray) and len(v)
        }
        return replace(self, **{name: values[kept] for name, values in by_row.items()})


class AuditInput(NamedTuple):
    """A table's rows with their releases, and what else the audit knows of them."""

    table: Selection
    releases: Release
    encoder: Encoder | None = None
    # The vectors before they were censored, if the audit has them.
    raw: Tensor | None = None
    # The text that each row was made from, by the table's index.
    texts: pd.Series | None = None
    # Whether the audit embedded the rows itself, and so has their encoder.
    is_embedded: bool = False

    def take(self, kept: pd.Series) -> "AuditInput":
        if kept.all():
            return self
        mask = kept.to_numpy(bool, copy=True)
        releases = self.releases.take(torch.from_numpy(mask))
        return self._replace(
            table=self.table.take(kept),
            releases=releases,
            encoder=self.encoder and self.encoder.take(mask),
            raw=None if self.raw is None else self.raw[mask],
            texts=None if self.texts is None else self.texts[mask],
        )

    def with_texts(self, texts: pd.Series | None) -> "AuditInput":
        """Returns this input with each row's text, from the texts of all rows of its table."""
        return self if texts is None else self._replace(texts=texts.reindex(self.table.rest.index))

    def seen_people(self) -> NDArray[np.bool_]:
        """Marks all rows of each person whom the model has seen in training or tuning."""
        people = self.table.group_numbers()
        if self.encoder is None or self.encoder.seen is None:
            return np.zeros(len(people), bool)
        return pd.Series(self.encoder.seen).groupby(people).transform("any").to_numpy(bool)

    def usable(self) -> "AuditInput":
        """Returns the rows that have a text and whose embedding did not fail."""
        return self.take(self.table.usable())

    @property
    def inputs(self) -> Tensor:
        """Returns what two rows must share to be equal."""
        return self.encoder.inputs if self.encoder else self.releases.mean


def lost_as_zeros(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the frame with zeros for each missing vector, since both reveal the same."""
    for run in vector_runs(frame) or [embedding_among(frame) or list(frame.columns)]:
        if len(run) > 1 and (lost := frame[run].isna().all(axis=1)).any():
            frame = frame.mask(np.outer(lost, frame.columns.isin(run)), 0)
    return frame


def embeddings(table: Selection) -> AuditInput:
    """Returns a table's feature columns as releases.

    They are rescaled in float64, so that no column's size, offset or outlier hides in float32.
    """
    table = replace(table, rest=dates_as_numbers(table.rest, table.source))
    rows, features = table.rest.shape
    if not 0 < features <= MAX_FEATURES:
        raise InputError(
            f"{table.source} has {features:,} feature columns; an audit takes 1 to "
            f"{MAX_FEATURES:,}."
        )
    frame = lost_as_zeros(table.rest)
    rounding = table_rounding(frame, table.source)
    if (bits := packed_bits(frame)) is not None:
        # The numbers stay beside them, but must not outweigh them in a cosine.
        numbers = numeric_matrix(frame, table.source, missing=False)
        frame = pd.DataFrame(np.hstack([numbers / np.abs(numbers).max(0).clip(1), bits]))
    matrix, original = np.empty((2, rows, frame.shape[1]), np.float32)
    for position, (_, column) in enumerate(frame.items()):
        values = numeric_values(column, table.source, missing=False)
        original[:, position] = values.clip(-LARGEST, LARGEST)
        values = values / 2 - np.median(values / 2)
        sizes = np.abs(values)
        if (
            sizes.any()
            and (wild := sizes / OUTLIER_DEVIATIONS > (usual := np.median(sizes[sizes > 0]))).any()
        ):
            edge = OUTLIER_DEVIATIONS * usual
            values[wild] = np.sign(values[wild]) * edge * (1 + np.log(sizes[wild]) - np.log(edge))
        values /= np.abs(values).max() or 1
        matrix[:, position] = values / (values.std() or 1)
    digits = None if rounding is None else torch.from_numpy(rounding)
    return AuditInput(
        table, RescaledRelease(torch.from_numpy(matrix), torch.from_numpy(original), digits)
    )


def encoded(
    table: Selection,
    model: Model,
    inputs: Tensor,
    seen: NDArray[np.bool_] | None,
    options: Options,
    ambiguous_share: float = 0.0,
    contents: Tensor | None = None,
) -> AuditInput:
    """Returns the rows as a client would send them. Only the noise's secret is the audit's own."""
    ids: Sequence[str] | None = None
    noise = trial_noise(options.seed)
    if options.keyed:
        noise = keyed_noise(
            [f"the audit's own key {options.seed}".encode()] * len(inputs), model.encoder_hash
        )
        ids = table.group_numbers().astype(str).tolist()
    known, releases = model.training_rows, model.sent(inputs, noise, ids, contents)
    contents = inputs if contents is None else contents
    trained = None
    if seen is not None and model.fitted_rows is not None:
        trained = seen & torch.isin(row_hashes(contents), model.fitted_rows).numpy()
    encoder = Encoder(
        model.record,
        inputs,
        seen,
        ambiguous_share,
        shared_inputs(contents, known) if ambiguous_share and known is not None else None,
        model.head,
        model.encoder_hash,
        contents=contents,
        trained=trained,
        backbone=model.censor.backbone,
    )
    if not releases.once().isfinite().all():
        raise InputError(f"The model's releases of {table.source} are not finite. Train it again.")
    vectors = model.record.inputs.kind == "vector"
    return AuditInput(table, releases, encoder, inputs if vectors else None)
