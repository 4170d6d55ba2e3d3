"""What an attacker is: it whitens known releases, fits on them, and guesses on others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from infocensor.data.dataset import AttackRows, Labels
from infocensor.models.release import Release
from infocensor.support.randomness import seeded
from infocensor.support.spec import Share, Spec

PaperAttack = Literal["basic", "decensor"]
Rate = Annotated[float, Field(ge=0, lt=1)]

# Row numbers to one release of each row.
Draw = Callable[[Tensor], Tensor]

CHUNK_ROWS = 8192
# Directions with less variance than this, relative to the largest, are float32 rounding.
EMPTY_DIRECTION = 1e-13

# An estimator gets no more known rows than this.
MAX_FIT_ROWS = 200_000


class Setting(Spec):
    lr: PositiveFloat = 1e-3
    dropout: Rate = 0.0
    weight_decay: NonNegativeFloat = 0.0

    def __str__(self) -> str:
        return f"lr_{self.lr:g}-dropout_{self.dropout:g}-decay_{self.weight_decay:g}"


class Grid(Spec):
    lr: tuple[PositiveFloat, ...] = Field(default=(1e-3, 1e-4), min_length=1)
    dropout: tuple[Rate, ...] = Field(default=(0.0, 0.1), min_length=1)
    weight_decay: tuple[NonNegativeFloat, ...] = Field(default=(0.0, 2e-4), min_length=1)

    def settings(self) -> tuple[Setting, ...]:
        """Dropout varies fastest, so neighbours share a de-censoring transformer."""
        cells = dict.fromkeys(product(self.lr, self.weight_decay, self.dropout))
        return tuple(Setting(lr=lr, weight_decay=decay, dropout=rate) for lr, decay, rate in cells)


class AttackSchedule(Spec):
    epochs: PositiveInt = 40
    batch_size: int = Field(default=128, ge=2)
    hidden: tuple[PositiveInt, ...] = Field(default=(256, 256), min_length=1)
    whiten: bool = True
    lr_cuts: tuple[Share, ...] = (0.5, 0.75)
    # A setting stops when its loss on the stop rows has not fallen by the share `min_gain` for
    # `patience` epochs. Without patience, or without stop rows, all epochs run.
    patience: PositiveInt | None = 2
    min_gain: Rate = 0.001
    # Small datasets have few steps in an epoch, so patience also waits for this many steps.
    patience_steps: int = Field(default=150, ge=0)
    transformer_min_gain: Rate = 0.01
    # The attacker is judged by a moving average of its weights over this many steps. That removes
    # the noise of the last steps, so it is stronger sooner, and its curve is smooth.
    average_steps: int = Field(default=0, ge=0)
    # The validation loss is measured once an epoch, unless an epoch's steps lie outside this range.
    check_steps: tuple[PositiveInt, PositiveInt] | None = None
    # Whether a setting with a lower learning rate stops once it cannot catch up with the highest.
    race: bool = False
    # Whether a released class is attacked from its table of counts, with no training.
    count_classes: bool = False


@dataclass(frozen=True)
class Whitener:
    centre: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, releases: Release, rows: Tensor) -> "Whitener":
        """Fits in float64. A Gaussian's noise enters exactly, without being sampled."""
        chunks = rows.split(CHUNK_ROWS)
        centre = torch.stack([releases.mean[c].double().sum(0) for c in chunks]).sum(0) / len(rows)
        covariance = centre.new_zeros(len(centre), len(centre))
        for chunk in chunks:
            centred = releases.mean[chunk].double() - centre
            covariance += centred.T @ centred / len(rows)
            covariance.diagonal().add_(releases.variance(chunk).sum(0) / len(rows))
        # Standardising first keeps a leak in a column of tiny scale from looking empty.
        spread = covariance.diagonal().sqrt()
        inverse = torch.where(spread > 1e-14 * centre.abs(), 1 / spread, 0)
        variances, directions = torch.linalg.eigh(covariance * inverse * inverse[:, None])
        kept = variances > EMPTY_DIRECTION * variances[-1].clamp_min(1)
        if not kept.any():
            return cls(centre, centre.new_zeros(len(centre), 1))
        return cls(centre, inverse[:, None] * directions[:, kept] * variances[kept].rsqrt())

    def __call__(self, released: Tensor) -> Tensor:
        return ((released.double() - self.centre) @ self.matrix).float()


def attacker_view(releases: Release, rows: Tensor, *, whiten: bool) -> Draw:
    """Fresh releases on every call, whitened as the attacker's own `rows` dictate."""
    if not whiten:
        return releases.draw
    whitener = Whitener.fit(releases, rows)
    if not releases.noisy:
        return Release(torch.cat([whitener(p) for p in releases.mean.split(CHUNK_ROWS)])).draw
    return lambda chosen: whitener(releases.draw(chosen))


class Logits(NamedTuple):
    """One trained attacker's logits, (rows, classes), on its validation and test rows."""

    validation: Tensor
    test: Tensor
    epochs: int = 0
    # Its validation losses, and the steps after which they were measured if not once an epoch.
    curve: Sequence[float] = ()
    steps: Sequence[int] = ()
    # Whether it lost the race against a setting with a higher learning rate.
    eliminated: bool = False


class Decensoring(NamedTuple):
    """The auxiliary model's features for every row, and the transformer's hidden widths."""

    features: Tensor
    hidden: tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """What an attacker is given. It may use the labels of its training and validation rows only."""

    releases: Release
    labels: Labels
    rows: AttackRows
    seed: int
    settings: tuple[Setting, ...] = ()
    schedule: AttackSchedule = field(default_factory=AttackSchedule)
    decensoring: Decensoring | None = None
    # Each row's vector before it was censored. Those of the scored rows are not the attacker's.
    raw: Tensor | None = None
    # What an attacker has learnt from `raw`, which serves for any release of the same rows.
    learnt: dict[str, Any] = field(default_factory=dict)

    @property
    def asked(self) -> Tensor:
        return torch.cat([self.rows.validation, self.rows.test])

    def known(self, limit: int) -> Tensor:
        with seeded("known rows", self.seed):
            return self.rows.train[torch.randperm(len(self.rows.train))[:limit]]

    def logits(self, posteriors: Tensor) -> Logits:
        """From each class's probability on the `asked` rows."""
        scores = posteriors.clamp_min(1e-30).log().float()
        return Logits(scores[: len(self.rows.validation)], scores[len(self.rows.validation) :])


class Attacker(Spec):
    """An attacker. A subclass writes `fit`, or for full control `attack`.

    Attributes:
        whiten: Whether `fit` gets whitened releases. A subclass's fields are its settings.
        uses_gpu: Whether the pipeline runs it on a GPU worker, where there is one.

    Example:
        class Bayes(infocensor.Attacker):
            def fit(self, released, codes, seed):
                return GaussianNB().fit(released, codes)
    """

    whiten: ClassVar[bool] = True
    uses_gpu: ClassVar[bool] = False

    def fit(self, released: np.ndarray, codes: np.ndarray, seed: int) -> Any:
        """A fitted classifier, with scikit-learn's `predict_proba` and `classes_`."""
        raise NotImplementedError

    def attack(self, case: Case) -> list[Logits]:
        """One for each setting that it tries, and none where it does not apply."""
        known = case.known(MAX_FIT_ROWS)
        if len((codes := case.labels.codes[known]).unique()) < 2:
            return []
        with seeded("classical", case.seed):
            draw = attacker_view(Release(case.releases.once()), case.rows.train, whiten=self.whiten)
            fitted = self.fit(draw(known).numpy(), codes.numpy(), case.seed)
            found = [fitted.predict_proba(draw(part).numpy()) for part in case.asked.split(16_384)]
        probabilities = np.zeros((len(case.asked), len(case.labels.classes)))
        probabilities[:, fitted.classes_] = np.concatenate(found)
        return [case.logits(torch.from_numpy(probabilities))]
