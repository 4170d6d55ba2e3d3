"""The attacker's interface: its inputs and settings, whitening, and the logits it returns."""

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

# Maps row indices to one release of each row.
Draw = Callable[[Tensor], Tensor]

CHUNK_ROWS = 8192
# Directions with less variance than this, relative to the largest, are float32 rounding.
EMPTY_DIRECTION = 1e-13

# An estimator gets no more training rows than this.
MAX_FIT_ROWS = 200_000


class Setting(Spec):
    """The hyperparameters of one MLP attacker."""

    lr: PositiveFloat = 1e-3
    dropout: Rate = 0.0
    weight_decay: NonNegativeFloat = 0.0

    def __str__(self) -> str:
        return f"lr_{self.lr:g}-dropout_{self.dropout:g}-decay_{self.weight_decay:g}"


class Grid(Spec):
    """The values of each hyperparameter that the MLP attacks try."""

    # The learning rates.
    lr: tuple[PositiveFloat, ...] = Field(default=(1e-3, 1e-4), min_length=1)
    # The dropout rates.
    dropout: tuple[Rate, ...] = Field(default=(0.0, 0.1), min_length=1)
    # The weight decays.
    weight_decay: tuple[NonNegativeFloat, ...] = Field(default=(0.0, 2e-4), min_length=1)

    def settings(self) -> tuple[Setting, ...]:
        """Returns every distinct combination of the values.

        Dropout varies fastest, so that adjacent settings share a de-censoring transformer.
        """
        combinations = dict.fromkeys(product(self.lr, self.weight_decay, self.dropout))
        return tuple(
            Setting(lr=lr, weight_decay=decay, dropout=rate) for lr, decay, rate in combinations
        )


class AttackSchedule(Spec):
    """How the MLP attackers are built and trained, and when they stop."""

    # The most epochs that a setting trains for.
    epochs: PositiveInt = 40
    # The number of rows in a step.
    batch_size: int = Field(default=128, ge=2)
    # The sizes of the attacker's hidden layers.
    hidden: tuple[PositiveInt, ...] = Field(default=(256, 256), min_length=1)
    # Whether the releases are whitened first, which makes the attack stronger.
    whiten: bool = True
    # Shares of the epochs after which the learning rate is cut tenfold.
    lr_cuts: tuple[Share, ...] = (0.5, 0.75)
    # A setting stops when its validation loss has not fallen by the share `min_gain` for
    # `patience` epochs. Without patience, or without validation rows, all epochs run.
    patience: PositiveInt | None = 2
    # The share by which the validation loss must fall to count as a gain.
    min_gain: Rate = 0.001
    # Small datasets have few steps in an epoch, so patience also waits for this many steps.
    patience_steps: int = Field(default=150, ge=0)
    # This replaces `min_gain` for the de-censoring transformer and the inversion network.
    transformer_min_gain: Rate = 0.01
    # The attacker is scored with a moving average of its weights over this many steps. That removes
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
    """An affine map that whitens releases, and drops the directions with no variance."""

    centre: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, releases: Release, rows: Tensor) -> "Whitener":
        """Fits the map to these rows in float64. Gaussian noise enters exactly, not as samples."""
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
    """Returns a function that draws fresh releases of any rows on every call.

    With `whiten`, they are whitened by a map that is fitted to the attacker's own `rows`.
    """
    if not whiten:
        return releases.draw
    whitener = Whitener.fit(releases, rows)
    if not releases.noisy:
        return Release(torch.cat([whitener(p) for p in releases.mean.split(CHUNK_ROWS)])).draw
    return lambda batch: whitener(releases.draw(batch))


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
    """An attacker's inputs. It may use the labels of its training and validation rows only."""

    releases: Release
    labels: Labels
    rows: AttackRows
    seed: int
    settings: tuple[Setting, ...] = ()
    schedule: AttackSchedule = field(default_factory=AttackSchedule)
    decensoring: Decensoring | None = None
    # Each row's vector before it was censored. The attacker must not use those of the test rows.
    raw: Tensor | None = None
    # A cache of the models that were trained on `raw`. They serve any release of the same rows.
    learnt: dict[str, Any] = field(default_factory=dict)
    # The logits of the attackers that ran before this one, in the same task.
    earlier: Sequence[Logits] = ()

    @property
    def evaluation_rows(self) -> Tensor:
        """The rows that the attacker must predict: the validation rows, then the test rows."""
        return torch.cat([self.rows.validation, self.rows.test])

    def training_sample(self, limit: int) -> Tensor:
        """Returns up to `limit` training rows, in a random order that the seed fixes."""
        with seeded("known rows", self.seed):
            return self.rows.train[torch.randperm(len(self.rows.train))[:limit]]

    def logits(self, posteriors: Tensor) -> Logits:
        """Converts class probabilities on `evaluation_rows` to validation and test logits."""
        scores = posteriors.clamp_min(1e-30).log().float()
        return Logits(scores[: len(self.rows.validation)], scores[len(self.rows.validation) :])


class Attacker(Spec):
    """An attribute inference attacker. A subclass writes `fit`, or for full control `attack`.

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
        """Returns a fitted classifier, with scikit-learn's `predict_proba` and `classes_`."""
        raise NotImplementedError

    def attack(self, case: Case) -> list[Logits]:
        """Runs the attack, and returns the logits of each setting that it tries.

        The list is empty if the attacker does not apply to this case.
        """
        train_rows = case.training_sample(MAX_FIT_ROWS)
        codes = case.labels.codes[train_rows]
        if len(codes.unique()) < 2:
            return []
        with seeded("classical", case.seed):
            draw = attacker_view(Release(case.releases.once()), case.rows.train, whiten=self.whiten)
            fitted = self.fit(draw(train_rows).numpy(), codes.numpy(), case.seed)
            chunks = [
                fitted.predict_proba(draw(part).numpy())
                for part in case.evaluation_rows.split(16_384)
            ]
        probabilities = np.zeros((len(case.evaluation_rows), len(case.labels.classes)))
        probabilities[:, fitted.classes_] = np.concatenate(chunks)
        return [case.logits(torch.from_numpy(probabilities))]
