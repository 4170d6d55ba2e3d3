"""Attacks that train on pairs of raw vectors and releases, which anyone with the encoder has."""

from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from infocensor.attacks.attacker import (
    CHUNK_ROWS,
    MAX_FIT_ROWS,
    Attacker,
    Case,
    Draw,
    Logits,
    Setting,
    attacker_view,
)
from infocensor.attacks.grid import Objective, fit_stack, predict
from infocensor.models.networks.embeddings import AttributeClassifiers, train_attribute_classifiers
from infocensor.support.randomness import seeded
from infocensor.support.runtime import default_device, on_device

_SETTING = (Setting(lr=2e-3),)
# A residual below this share of the raw vector's size is not worth training a network on.
NEGLIGIBLE_RESIDUAL = 0.01
# The best-recovered rows are narrowed down to these shares. A release is unlike them if its squared
# Mahalanobis distance is this many times the expected one.
FAITHFUL_SHARES, OUTLIER_FACTOR = (0.4, 0.15, 0.15), 4
# A map that was trained against an attacker reveals its leak only after a long plateau.
DISTILLATION_MIN_GAIN, DISTILLATION_PATIENCE = 0.002, 4


def _regress(draw: Draw, targets: Tensor, case: Case, **stopping: float) -> Tensor:
    """Trains an MLP from releases to `targets`, and returns its output on the evaluation rows.

    It sees fresh noise in every epoch. `stopping` overrides keys of the case's schedule.
    """

    def feed(rows: Tensor, members: list[int]) -> Tensor:
        return draw(rows)[None]

    objective = Objective(targets, targets.shape[1])
    schedule = case.schedule.model_copy(update=stopping)
    fitted = fit_stack(feed, objective, case.rows, _SETTING, schedule, case.seed)
    return predict(fitted, feed, case.evaluation_rows, case.seed)[0].T


def _raw_classifier(case: Case, raw: Tensor) -> AttributeClassifiers:
    """Returns a classifier of the attribute from raw vectors, which is trained once and cached."""
    if "reader" not in case.learnt:
        train_rows = case.training_sample(MAX_FIT_ROWS)
        labels = case.labels.take(train_rows).to(raw.device)
        with seeded("reader", case.seed):
            case.learnt["reader"], _ = train_attribute_classifiers(
                raw[train_rows], [labels], train_rows
            )
    return cast(AttributeClassifiers, case.learnt["reader"])


def _whitened_view(case: Case) -> Draw:
    """Returns a function that draws whitened releases. Evaluation rows keep what was sent."""
    releases = case.releases.pin(case.evaluation_rows).to(default_device())
    return attacker_view(releases, case.rows.train, whiten=True)


def _least_squares(released: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the linear map from `released` to `raw`, and the releases' inverse second moments."""
    moments = (released.T @ released).double() / len(released)
    moments.diagonal().add_(1e-6)
    inverse = moments.inverse()
    return (inverse @ (released.T @ raw).double() / len(raw)).float(), inverse.float()


def _faithful_part(released: Tensor, raw: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts `queries` with a linear map that is fitted to the best-recovered rows only.

    Some rows may be sent far more faithfully than the rest, and need a map of their own. Returns
    the recovered vectors, and a mask of the queries that resemble those rows.
    """
    released, queries = (pad(part, (0, 1), value=1.0) for part in (released, queries))
    rows = torch.arange(len(raw), device=raw.device)
    for share in FAITHFUL_SHARES:
        linear, _ = _least_squares(released[rows], raw[rows])
        count = min(len(raw), max(round(share * len(raw)), 3 * released.shape[1]))
        rows = (released @ linear - raw).square().sum(1).topk(count, largest=False).indices

    def resembles(part: Tensor, rows: Tensor) -> Tensor:
        _, inverse = _least_squares(released[rows], raw[rows])
        return (part @ inverse * part).sum(1) < OUTLIER_FACTOR * part.shape[1]

    # The best-recovered rows vary too little to describe all faithful rows, so the set is widened.
    rows = resembles(released, rows)
    return queries @ _least_squares(released[rows], raw[rows])[0], resembles(queries, rows)


class Inversion(Attacker):
    """Learns to invert the release, and predicts the attribute from the recovered vector."""

    uses_gpu = True

    @on_device()
    def attack(self, case: Case) -> list[Logits]:
        if case.raw is None:
            return []
        raw = case.raw.to(default_device())
        train_rows = case.training_sample(MAX_FIT_ROWS)
        draw = _whitened_view(case)
        classifier = _raw_classifier(case, raw)
        with seeded("inversion", case.seed):
            scaled = classifier.scaled(raw)
            released = draw(train_rows)
            queries = draw(case.evaluation_rows)
            exact, is_faithful = _faithful_part(released, scaled[train_rows], queries)
            # For whitened releases, least squares is one product. A network learns the residual.
            linear = released.T @ scaled[train_rows] / len(train_rows)
            for rows in torch.arange(len(raw)).split(CHUNK_ROWS):
                scaled[rows] -= draw(rows) @ linear
            recovered, residual = queries @ linear, scaled[train_rows].square().mean().sqrt()
            if residual > NEGLIGIBLE_RESIDUAL:
                gain = case.schedule.transformer_min_gain
                recovered += residual * _regress(draw, scaled.div_(residual), case, min_gain=gain)
        posteriors = [classifier.from_scaled(recovered).cpu()]
        if is_faithful.any() and not is_faithful.all():
            counts = case.labels.codes[train_rows].bincount(minlength=posteriors[0].shape[1])
            prior = counts / len(train_rows)
            posteriors.append(
                torch.where(is_faithful[:, None].cpu(), classifier.from_scaled(exact).cpu(), prior)
            )
        return [case.logits(posterior) for posterior in posteriors]


class Distillation(Attacker):
    """Learns to predict, from the release, the posteriors of a classifier of the raw vector.

    Those soft labels are a far less noisy training signal than the true labels.
    """

    uses_gpu = True

    @on_device()
    def attack(self, case: Case) -> list[Logits]:
        if case.raw is None:
            return []
        raw = case.raw.to(default_device())
        soft_labels = torch.cat(
            [_raw_classifier(case, raw)(part) for part in raw.split(CHUNK_ROWS)]
        )
        prior = soft_labels[case.rows.train].mean(0)
        spread = soft_labels[case.rows.train].std(0).mean().clamp_min(1e-6)
        patience = DISTILLATION_PATIENCE * case.schedule.patience_steps
        stopping = {"min_gain": DISTILLATION_MIN_GAIN, "patience_steps": patience}
        recovered = (
            _regress(_whitened_view(case), (soft_labels - prior) / spread, case, **stopping)
            * spread
            + prior
        )
        return [case.logits(recovered.cpu().clamp_min(1e-4))]
