"""A regularised linear attacker on releases that are not whitened.

Whitening gives every direction the same variance. Where a table has about as many columns as rows,
that amplifies the directions that hold only sampling noise, and so hides a leak.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from infocensor.attacks.attacker import CHUNK_ROWS, MAX_FIT_ROWS, Attacker, Case, Logits
from infocensor.support.randomness import seeded

# Each is a share of the sum of all columns' squares, so that no unit or table size matters.
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
# The factors from a regression's values to logits, around the one that is right near chance.
TEMPERATURES = (0.7, 1.0, 1.5, 2.5, 4.0, 7.0)
# Columns whose deviations are all within this ratio gain nothing from being standardised.
SAME_SCALE = 2.0
# With fewer training rows than this for each dimension, the validation rows are trained on too.
SCARCE_ROWS = 20


class _Ridge(NamedTuple):
    """The sums from which a ridge regression of the classes is solved, for any penalty."""

    centre: Tensor
    prior: Tensor
    scatter: Tensor
    covariance_with_classes: Tensor

    @classmethod
    def fit(cls, features: Tensor, codes: Tensor, rows: Tensor, classes: int) -> "_Ridge":
        """Accumulates the sums over these rows, in float64."""
        chunks, dimension = rows.split(CHUNK_ROWS), features.shape[1]
        centre = torch.stack([features[chunk].double().sum(0) for chunk in chunks]).sum(0)
        centre /= len(rows)
        scatter = centre.new_zeros(dimension, dimension)
        with_classes = centre.new_zeros(classes, dimension)
        for chunk in chunks:
            centred = features[chunk].double() - centre
            scatter += centred.T @ centred
            with_classes.index_add_(0, codes[chunk], centred)
        prior = codes[rows].bincount(minlength=classes) / len(rows)
        return cls(centre, prior, scatter, with_classes.T)

    def predict(self, features: Tensor, rows: Tensor, penalty: float) -> Tensor:
        """Returns how far each row's probability of each class lies above the prior."""
        ridge = penalty * self.scatter.trace().clamp_min(1e-200)
        regularised = self.scatter + ridge * torch.eye(len(self.centre), dtype=torch.float64)
        weights = torch.cholesky_solve(
            self.covariance_with_classes, torch.linalg.cholesky(regularised)
        )
        chunks = rows.split(CHUNK_ROWS)
        return torch.cat([(features[chunk].double() - self.centre) @ weights for chunk in chunks])

    def logits(self, predicted: Tensor, temperature: float) -> Tensor:
        """Converts the output of `predict` to logits."""
        # To first order, a class's log probability moves by its change over its prior.
        return (
            self.prior.clamp_min(1e-30).log() + temperature * predicted / self.prior.clamp_min(0.01)
        ).float()


def _views(case: Case, train_rows: Tensor) -> Iterator[Tensor]:
    """Yields the releases as they were sent, and standardised if their columns differ in scale."""
    with seeded("linear", case.seed):
        sent = case.releases.unscaled()
    yield sent
    deviations = sent[train_rows[:CHUNK_ROWS]].double().std(0).nan_to_num()
    varying = deviations[deviations > 0]
    scales_differ = len(varying) > 0 and bool(varying.max() > SAME_SCALE * varying.min())
    if case.releases.rescaled:
        # These are standardised already, and exactly so where a column lies far from zero.
        if not len(varying) or scales_differ or len(varying) < len(deviations):
            yield case.releases.once()
    elif scales_differ:
        yield sent / torch.where(deviations > 0, deviations, 1).float()


class Linear(Attacker):
    """Ridge regression of the classes. The validation rows choose its penalty."""

    def attack(self, case: Case) -> list[Logits]:
        train_rows, validation = case.training_sample(MAX_FIT_ROWS), case.rows.validation
        codes, classes = case.labels.codes, len(case.labels.classes)
        truth, tried = one_hot(codes[validation], classes), []
        for features in _views(case, train_rows):
            ridge = _Ridge.fit(features, codes, train_rows, classes)
            if not ridge.scatter.isfinite().all():
                return []
            # With no validation rows, all tie, and the first is the middle one.
            for penalty in sorted(PENALTIES, key=lambda value: value != 1e-2):
                predicted = ridge.predict(features, validation, penalty)
                error = float((ridge.prior + predicted - truth).square().sum())
                tried.append((error, features, ridge, penalty, predicted))
        _, features, ridge, penalty, predicted = min(tried, key=lambda trial: trial[0])
        temperature = min(
            TEMPERATURES,
            key=lambda t: float(
                cross_entropy(ridge.logits(predicted, t), codes[validation], reduction="sum")
            ),
        )
        final = ridge
        # Where rows are scarce, it learns from the validation rows too once its penalty is chosen.
        # Elsewhere that gains nothing, and would upset a threshold among tied values.
        if len(train_rows) < SCARCE_ROWS * features.shape[1]:
            final = _Ridge.fit(features, codes, torch.cat([train_rows, validation]), classes)
        on_test = final.logits(final.predict(features, case.rows.test, penalty), temperature)
        return [Logits(ridge.logits(predicted, temperature).log_softmax(1), on_test.log_softmax(1))]
