"""Attacks that know uncensored vectors beside their releases, as anyone with the encoder does."""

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
# Of the raw vector's own size.
NOTHING_LEFT = 0.01
# The best-recovered rows are narrowed down to these shares. A release is unlike them if its squared
# Mahalanobis distance is this many times the usual one.
FAITHFUL_SHARES, UNUSUAL = (0.4, 0.15, 0.15), 4
# A map that was trained against an attacker gives its leak up only after a long plateau.
READING_MIN_GAIN, READING_PATIENCE = 0.002, 4


def _learnt(draw: Draw, targets: Tensor, case: Case, **stopping: float) -> Tensor:
    """A network's estimate of `targets` on the asked rows. It sees fresh noise in every epoch."""

    def feed(chosen: Tensor, members: list[int]) -> Tensor:
        return draw(chosen)[None]

    objective = Objective(targets, targets.shape[1])
    schedule = case.schedule.model_copy(update=stopping)
    fitted = fit_stack(feed, objective, case.rows, _SETTING, schedule, case.seed)
    return predict(fitted, feed, case.asked, case.seed)[0].T


def _reader(case: Case, raw: Tensor) -> AttributeClassifiers:
    if "reader" not in case.learnt:
        known = case.known(MAX_FIT_ROWS)
        labels = case.labels.take(known).to(raw.device)
        with seeded("reader", case.seed):
            case.learnt["reader"], _ = train_attribute_classifiers(raw[known], [labels], known)
    return cast(AttributeClassifiers, case.learnt["reader"])


def _view(case: Case) -> Draw:
    releases = case.releases.pin(case.asked).to(default_device())
    return attacker_view(releases, case.rows.train, whiten=True)


def _least_squares(released: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
    """The map from one to the other, and the inverse of the releases' second moments."""
    moments = (released.T @ released).double() / len(released)
    moments.diagonal().add_(1e-6)
    inverse = moments.inverse()
    return (inverse @ (released.T @ raw).double() / len(raw)).float(), inverse.float()


def _faithful_part(released: Tensor, raw: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows may be sent far more faithfully than the rest, and deserve a map of their own.

    Gives what it recovers of the `asked` releases, and which of them are like those rows.
    """
    released, asked = (pad(part, (0, 1), value=1.0) for part in (released, asked))
    rows = torch.arange(len(raw), device=raw.device)
    for share in FAITHFUL_SHARES:
        linear, _ = _least_squares(released[rows], raw[rows])
        count = min(len(raw), max(round(share * len(raw)), 3 * released.shape[1]))
        rows = (released @ linear - raw).square().sum(1).topk(count, largest=False).indices

    def like(part: Tensor, rows: Tensor) -> Tensor:
        _, inverse = _least_squares(released[rows], raw[rows])
        return (part @ inverse * part).sum(1) < UNUSUAL * part.shape[1]

    # The very best are too alike to say what a faithful row looks like.
    rows = like(released, rows)
    return asked @ _least_squares(released[rows], raw[rows])[0], like(asked, rows)


class Inversion(Attacker):
    """Learns to undo the release, and reads the attribute from the vector that it recovers."""

    uses_gpu = True

    @on_device()
    def attack(self, case: Case) -> list[Logits]:
        if case.raw is None:
            return []
        raw, known, draw = case.raw.to(default_device()), case.known(MAX_FIT_ROWS), _view(case)
        reader = _reader(case, raw)
        with seeded("inversion", case.seed):
            scaled, released, asked = reader.scaled(raw), draw(known), draw(case.asked)
            exact, like = _faithful_part(released, scaled[known], asked)
            # Least squares, which for whitened releases is one product. A network learns the rest.
            linear = released.T @ scaled[known] / len(known)
            for rows in torch.arange(len(raw)).split(CHUNK_ROWS):
                scaled[rows] -= draw(rows) @ linear
            recovered, rest = asked @ linear, scaled[known].square().mean().sqrt()
            if rest > NOTHING_LEFT:
                gain = case.schedule.transformer_min_gain
                recovered += rest * _learnt(draw, scaled.div_(rest), case, min_gain=gain)
        found = [reader.from_scaled(recovered).cpu()]
        if like.any() and not like.all():
            blind = case.labels.codes[known].bincount(minlength=found[0].shape[1]) / len(known)
            found.append(torch.where(like[:, None].cpu(), reader.from_scaled(exact).cpu(), blind))
        return [case.logits(posterior) for posterior in found]


class Distillation(Attacker):
    """Recovers only what a reader makes of the raw vector, a far less noisy lesson than a label."""

    uses_gpu = True

    @on_device()
    def attack(self, case: Case) -> list[Logits]:
        if case.raw is None:
            return []
        raw = case.raw.to(default_device())
        read = torch.cat([_reader(case, raw)(part) for part in raw.split(CHUNK_ROWS)])
        prior = read[case.rows.train].mean(0)
        spread = read[case.rows.train].std(0).mean().clamp_min(1e-6)
        patience = READING_PATIENCE * case.schedule.patience_steps
        stopping = {"min_gain": READING_MIN_GAIN, "patience_steps": patience}
        recovered = _learnt(_view(case), (read - prior) / spread, case, **stopping) * spread + prior
        return [case.logits(recovered.cpu().clamp_min(1e-4))]
