"""The paper's two attacks: MLPs that train side by side, one for each setting of the grid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from infocensor.attacks.attacker import (
    CHUNK_ROWS,
    Attacker,
    AttackSchedule,
    Case,
    Decensoring,
    Guesses,
    Setting,
    attacker_view,
)
from infocensor.attacks.stack import Layers, Stack, run_layers
from infocensor.data.dataset import AttackRows, Labels
from infocensor.models.release import Release
from infocensor.support.randomness import seeded
from infocensor.support.runtime import on_device
from infocensor.training.trainer import rate_factor, shuffled_batches

# Row numbers and members to those members' inputs: (members or 1, rows, features).
Feed = Callable[[Tensor, list[int]], Tensor]

NORMALISATION_ROWS = 1024


class Objective(NamedTuple):
    """Class codes to predict, or vectors to regress on."""

    targets: Tensor
    outputs: int

    def losses(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Each member's mean loss, from outputs of shape (members, outputs, rows)."""
        wanted = self.targets[rows]
        if wanted.is_floating_point():
            return (outputs - wanted.T).square().mean((1, 2))
        return -outputs.log_softmax(1).gather(1, wanted.expand(len(outputs), 1, -1)).mean((1, 2))

    def gradient(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        """Returns the gradient of those losses, given a batch's targets. May overwrite outputs."""
        if wanted.is_floating_point():
            return outputs.sub_(wanted.T).mul_(2 / wanted.numel())
        truth = torch.arange(self.outputs, device=wanted.device)[:, None] == wanted
        return outputs.softmax(1).sub_(truth.float()).div_(len(wanted))


@dataclass(frozen=True)
class Fitted:
    """Trained members. `curves` holds each one's loss on the stop rows, by epoch."""

    layers: Layers
    epochs: list[int]
    curves: list[list[float]]

    def __call__(self, inputs: Tensor, members: list[int]) -> Tensor:
        layers = [
            (_select(weight, members), _select(bias, members)) for weight, bias in self.layers
        ]
        return run_layers(layers, inputs)


def _select(stacked: Tensor, members: list[int]) -> Tensor:
    """Returns `stacked[members]`, without the wait for a GPU that indexing by a list causes."""
    if members == list(range(len(stacked))):
        return stacked
    return torch.stack([stacked[member] for member in members])


def _outputs(layers: Layers, feed: Feed, rows: Tensor, members: list[int]) -> Tensor:
    # Short chunks keep the activations in the processor's cache.
    return torch.cat([run_layers(layers, feed(part, members)) for part in rows.split(512)], 2)


def predict(fitted: Fitted, feed: Feed, rows: Tensor, seed: int) -> Tensor:
    """(members, outputs, rows) on one release of each row, the same for every attacker."""
    with seeded("release", seed):
        members, device = list(range(len(fitted.epochs))), fitted.layers[0][0].device
        return _outputs(fitted.layers, feed, rows.to(device), members)


def stack_epoch(stack: Stack, feed: Feed, objective: Objective, batches: Tensor) -> None:
    batches = batches.to(objective.targets.device)
    size = batches.shape[1]
    for chunk in batches.split(max(1, CHUNK_ROWS // 4 // size)):
        inputs = feed(chunk.flatten(), stack.members).split(size, 1)
        for batch, targets in zip(inputs, objective.targets[chunk], strict=True):
            stack.step(batch, targets, objective.gradient)


def fit_stack(
    feed: Feed,
    objective: Objective,
    rows: AttackRows,
    settings: Sequence[Setting],
    schedule: AttackSchedule,
    seed: int,
) -> Fitted:
    count, device = len(settings), objective.targets.device
    validation = rows.stop.to(device)
    with seeded("attacker", seed):
        sample = shuffled_batches(rows.fit, NORMALISATION_ROWS)[0].to(device)
        widths = [feed(sample[:1], [0]).shape[-1], *schedule.hidden, objective.outputs]
        stack = Stack(widths, settings, device, schedule.average_steps)
        best = stack.freeze(feed(sample, stack.members))
    steps = max(1, len(rows.fit) // schedule.batch_size)
    patience = max(schedule.patience or 0, math.ceil(schedule.patience_steps / steps))
    stopping = schedule.patience is not None and len(rows.stop) > 0
    curves: list[list[float]] = [[] for _ in settings]
    epochs = [schedule.epochs] * count

    for epoch in range(schedule.epochs):
        stack.scale_rates(rate_factor(epoch, schedule.epochs, schedule.lr_cuts))
        with seeded("attack epoch", seed, epoch):
            stack_epoch(stack, feed, objective, shuffled_batches(rows.fit, schedule.batch_size))
        if not stopping:
            continue
        with seeded("stop", seed):
            layers = stack.freeze(feed(sample, stack.members))
            losses = objective.losses(_outputs(layers, feed, validation, stack.members), validation)
        going = []
        for position, (member, loss) in enumerate(zip(stack.members, losses.tolist(), strict=True)):
            if loss < min(curves[member], default=math.inf):
                for kept, fresh in zip(best, layers, strict=True):
                    kept[0][member], kept[1][member] = fresh[0][position], fresh[1][position]
            curves[member].append(loss)
            epochs[member] = epoch + 1
            if still_improving(curves[member], patience, schedule.min_gain):
                going.append(member)
        if not going:
            break
        if going != stack.members:
            stack.keep(going)

    if not stopping:
        with seeded("stop", seed):
            best = stack.freeze(feed(sample, stack.members))
    return Fitted(best, epochs, curves)


def still_improving(curve: Sequence[float], patience: int, min_gain: float) -> bool:
    """Whether the last `patience` losses beat all those before them by the share `min_gain`."""
    return min(curve[-patience:]) < min(curve[:-patience], default=math.inf) * (1 - min_gain)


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
    changes = {"hidden": decensoring.hidden, "min_gain": schedule.transformer_min_gain}
    objective = Objective(decensoring.features, decensoring.features.shape[1])
    transformers = fit_stack(
        plain, objective, rows, distinct, schedule.model_copy(update=changes), seed
    )
    source = [distinct.index(setting) for setting in needed]

    def feed(chosen: Tensor, members: list[int]) -> Tensor:
        used = sorted({source[member] for member in members})
        mapped = transformers(plain(chosen, used), used)
        return _select(mapped, [used.index(source[member]) for member in members]).mT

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
            Guesses(guessed[: len(rows.stop)], guessed[len(rows.stop) :], epochs, curve)
            for guessed, epochs, curve in zip(scores, fitted.epochs, fitted.curves, strict=True)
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


class Mlps(Attacker):
    """The paper's basic attack, or with the case's auxiliary features its de-censoring attack."""

    def attack(self, case: Case) -> list[Guesses]:
        with on_device() as device:
            decensoring = case.decensoring
            if decensoring is not None:
                decensoring = decensoring._replace(features=decensoring.features.to(device))
            return attack_grid(
                case.releases.pin(case.asked).to(device),
                case.labels.to(device),
                case.rows,
                case.settings,
                case.schedule,
                seed=case.seed,
                decensoring=decensoring,
            )
