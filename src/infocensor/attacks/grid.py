"""The paper's two attacks, each under a stack of settings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infocensor.attacks.config import AttackSchedule, Setting
from infocensor.attacks.fitting import Feed, Objective, fit_stack, predict
from infocensor.attacks.whitening import attacker_view
from infocensor.data.dataset import AttackRows, Labels
from infocensor.models.release import Release


class Guesses(NamedTuple):
    """One trained attacker's class scores, (rows, classes), on the stop and the scored rows."""

    stop: Tensor
    score: Tensor
    epochs: int = 0
    curve: Sequence[float] = ()


class Decensoring(NamedTuple):
    """The auxiliary model's features for every row, and the transformer's hidden widths."""

    features: Tensor
    hidden: tuple[int, ...]


def _transformed(
    plain: Feed,
    decensoring: Decensoring,
    rows: AttackRows,
    settings: Sequence[Setting],
    schedule: AttackSchedule,
    seed: int,
) -> Feed:
    """Learns to map releases to the auxiliary features, and feeds each attacker its mapping."""
    # The transformer has no dropout, so settings that differ only there share one.
    needed = [setting.model_copy(update={"dropout": 0.0}) for setting in settings]
    distinct = list(dict.fromkeys(needed))
    own = {"hidden": decensoring.hidden, "min_gain": schedule.transformer_min_gain}
    objective = Objective(decensoring.features, decensoring.features.shape[1])
    transformers = fit_stack(
        plain, objective, rows, distinct, schedule.model_copy(update=own), seed
    )
    source = [distinct.index(setting) for setting in needed]

    def feed(chosen: Tensor, members: list[int]) -> Tensor:
        used = sorted({source[member] for member in members})
        mapped = transformers(plain(chosen, used), used)
        return mapped[[used.index(source[member]) for member in members]].mT

    return feed


def attack_grid(
    releases: Release,
    sensitive: Labels,
    rows: AttackRows,
    settings: Sequence[Setting],
    schedule: AttackSchedule,
    *,
    seed: int,
    decensoring: Decensoring | None = None,
) -> list[Guesses]:
    """The basic attack, or with `decensoring` the de-censoring attack, under each setting.

    A stack that does not fit in the device's memory is halved, which changes no result.
    """
    draw = attacker_view(releases, rows.fit, whiten=schedule.whiten)

    def plain(chosen: Tensor, members: list[int]) -> Tensor:
        return draw(chosen)[None]

    def attack(stacked: Sequence[Setting]) -> list[Guesses]:
        feed: Feed = plain
        if decensoring is not None:
            feed = _transformed(plain, decensoring, rows, stacked, schedule, seed)
        objective = Objective(sensitive.codes, len(sensitive.classes))
        fitted = fit_stack(feed, objective, rows, stacked, schedule, seed)
        scores = predict(fitted, feed, torch.cat([rows.stop, rows.score]), seed).mT.cpu()
        return [
            Guesses(own[: len(rows.stop)], own[len(rows.stop) :], epochs, curve)
            for own, epochs, curve in zip(scores, fitted.epochs, fitted.curves, strict=True)
        ]

    def within_memory(stacked: Sequence[Setting]) -> list[Guesses]:
        try:
            return attack(stacked)
        except torch.OutOfMemoryError:
            if len(stacked) == 1:
                raise
        # Outside the handler, so that the traceback no longer holds the failed stack.
        half = len(stacked) // 2
        return within_memory(stacked[:half]) + within_memory(stacked[half:])

    return within_memory(settings)


def accuracy(scores: Tensor, codes: Tensor) -> float | None:
    """The share of rows whose highest score is the true class; None without rows."""
    return float((scores.argmax(1) == codes.cpu()).double().mean()) if len(codes) else None
