"""The paper's basic and de-censoring attacks (Algorithms 1 and 2), over a grid of settings.

Each setting has its own MLP, and these train together as the members of a `Stack`.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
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
    Logits,
    Setting,
    attacker_view,
)
from infocensor.attacks.counts import Lookup, counts_suffice
from infocensor.attacks.stack import Layers, Stack, run_layers
from infocensor.attacks.stopping import (
    MIN_ROWS_FOR_SHORTCUTS,
    Curve,
    Incumbent,
    patience_in_steps,
    validation_steps,
)
from infocensor.data.dataset import AttackRows, Labels
from infocensor.models.release import Release
from infocensor.support.randomness import seeded
from infocensor.support.runtime import on_device
from infocensor.training.trainer import rate_factor, shuffled_batches

# Maps row indices and members to those members' inputs: (members or 1, rows, features).
Feed = Callable[[Tensor, list[int]], Tensor]

# Batch norm's statistics are measured on this many training rows.
NORMALISATION_ROWS = 1024
# An attacker has found a leak if its loss is lower than that of the class prior by this share.
LEAK_GAIN = 0.005


class Objective(NamedTuple):
    """Class codes to predict, or vectors to regress on."""

    targets: Tensor
    outputs: int

    def losses(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Returns each member's mean loss, from outputs of shape (members, outputs, rows)."""
        targets = self.targets[rows]
        if targets.is_floating_point():
            return (outputs - targets.T).square().mean((1, 2))
        return -outputs.log_softmax(1).gather(1, targets.expand(len(outputs), 1, -1)).mean((1, 2))

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the gradient of those losses, given a batch's targets. May overwrite outputs."""
        if targets.is_floating_point():
            return outputs.sub_(targets.T).mul_(2 / targets.numel())
        truth = torch.arange(self.outputs, device=targets.device)[:, None] == targets
        return outputs.softmax(1).sub_(truth.float()).div_(len(targets))


@dataclass(frozen=True)
class Fitted:
    """Trained members. Each has the weights that it had at its lowest validation loss."""

    layers: Layers
    epochs: list[int]
    curves: list[Curve]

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
    """Returns these members' outputs on `rows`, as (members, outputs, rows)."""
    # Short chunks keep the activations in the processor's cache.
    return torch.cat([run_layers(layers, feed(part, members)) for part in rows.split(512)], 2)


def predict(fitted: Fitted, feed: Feed, rows: Tensor, seed: int) -> Tensor:
    """Returns all members' outputs on one release of each row, as (members, outputs, rows).

    The seed fixes that release, so it is the same for every attacker.
    """
    with seeded("release", seed):
        members, device = list(range(len(fitted.epochs))), fitted.layers[0][0].device
        return _outputs(fitted.layers, feed, rows.to(device), members)


def stack_epoch(stack: Stack, feed: Feed, objective: Objective, batches: Tensor) -> None:
    """Takes a training step on each of these batches of row indices."""
    batches = batches.to(objective.targets.device)
    size = batches.shape[1]
    for chunk in batches.split(max(1, CHUNK_ROWS // 4 // size)):
        inputs = feed(chunk.flatten(), stack.members).split(size, 1)
        for batch, targets in zip(inputs, objective.targets[chunk], strict=True):
            stack.step(batch, targets, objective.gradient)


def _train_until_each(
    stack: Stack,
    feed: Feed,
    objective: Objective,
    rows: Tensor,
    schedule: AttackSchedule,
    seed: int,
    pauses: Sequence[int],
) -> Generator[int, None, None]:
    """Trains for all epochs, and yields after each number of steps in `pauses`."""
    taken = 0
    for epoch in range(schedule.epochs):
        stack.scale_rates(rate_factor(epoch, schedule.epochs, schedule.lr_cuts))
        with seeded("attack epoch", seed, epoch):
            batches = shuffled_batches(rows, schedule.batch_size)
            cuts = [step - taken for step in pauses if 0 < step - taken < len(batches)]
            for part in batches.tensor_split(cuts):
                stack_epoch(stack, feed, objective, part)
                taken += len(part)
                if taken in pauses:
                    yield taken


def fit_stack(
    feed: Feed,
    objective: Objective,
    rows: AttackRows,
    settings: Sequence[Setting],
    schedule: AttackSchedule,
    seed: int,
    loss_to_beat: float = math.inf,
) -> Fitted:
    """Trains an MLP for each setting, until its validation loss stops falling.

    A setting also stops once it would not reach `loss_to_beat` at its present pace.
    """
    device = objective.targets.device
    validation = rows.validation.to(device)
    with seeded("attacker", seed):
        sample = shuffled_batches(rows.train, NORMALISATION_ROWS)[0].to(device)
        widths = [feed(sample[:1], [0]).shape[-1], *schedule.hidden, objective.outputs]
        stack = Stack(widths, settings, device, schedule.average_steps)
        best = stack.freeze(feed(sample, stack.members))
    steps_per_epoch = max(1, len(rows.train) // schedule.batch_size)
    patience = patience_in_steps(schedule, steps_per_epoch)
    stopping = schedule.patience is not None and len(validation) > 0
    pauses = validation_steps(schedule, steps_per_epoch) if stopping else []
    curves = [Curve() for _ in settings]

    with closing(
        _train_until_each(stack, feed, objective, rows.train, schedule, seed, pauses)
    ) as run:
        for step in run:
            with seeded("stop", seed):
                layers = stack.freeze(feed(sample, stack.members))
                outputs = _outputs(layers, feed, validation, stack.members)
            still_training: list[int] = []
            for position, loss in enumerate(objective.losses(outputs, validation).tolist()):
                member = stack.members[position]
                curve = curves[member]
                if loss < curve.lowest:
                    for kept, fresh in zip(best, layers, strict=True):
                        kept[0][member], kept[1][member] = fresh[0][position], fresh[1][position]
                curve.add(step, loss)
                if curve.is_improving(patience, schedule.min_gain):
                    curve.eliminated = not curve.could_reach(loss_to_beat, patience)
                    if not curve.eliminated:
                        still_training.append(member)
            if not still_training:
                break
            if still_training != stack.members:
                stack.keep(still_training)

    if not stopping:
        with seeded("stop", seed):
            best = stack.freeze(feed(sample, stack.members))
        return Fitted(best, [schedule.epochs] * len(settings), curves)
    return Fitted(best, [math.ceil(curve.steps[-1] / steps_per_epoch) for curve in curves], curves)


def _transformed(
    plain: Feed,
    decensoring: Decensoring,
    rows: AttackRows,
    settings: Sequence[Setting],
    schedule: AttackSchedule,
    seed: int,
    loss_to_beat: float,
) -> tuple[Feed, float]:
    """Trains the transformers from releases to auxiliary features (Algorithm 2, step 2).

    Returns a feed that gives each attacker its own transformer's output, and the transformers'
    lowest validation loss.
    """
    # The transformer has no dropout, so settings that differ only there share one.
    needed = [setting.model_copy(update={"dropout": 0.0}) for setting in settings]
    distinct = list(dict.fromkeys(needed))
    changes = {"hidden": decensoring.hidden, "min_gain": schedule.transformer_min_gain}
    objective = Objective(decensoring.features, decensoring.features.shape[1])
    transformers = fit_stack(
        plain, objective, rows, distinct, schedule.model_copy(update=changes), seed, loss_to_beat
    )
    source = [distinct.index(setting) for setting in needed]

    def feed(batch: Tensor, members: list[int]) -> Tensor:
        used = sorted({source[member] for member in members})
        mapped = transformers(plain(batch, used), used)
        return _select(mapped, [used.index(source[member]) for member in members]).mT

    return feed, min(curve.lowest for curve in transformers.curves)


def _loss_of_prior(labels: Labels, rows: AttackRows) -> float:
    """Returns the validation loss of an attacker that ignores the releases."""
    counts = labels.codes[rows.train].bincount(minlength=len(labels.classes)) + 1
    return float(-(counts / counts.sum()).log()[labels.codes[rows.validation]].mean())


class GridResult(NamedTuple):
    """The result of an attack over a grid, and the losses that slower settings must beat."""

    # The logits of each setting.
    attacks: list[Logits]
    incumbent: Incumbent


def attack_grid(
    releases: Release,
    sensitive: Labels,
    rows: AttackRows,
    settings: Sequence[Setting],
    schedule: AttackSchedule,
    *,
    seed: int,
    decensoring: Decensoring | None = None,
    incumbent: Incumbent | None = None,
) -> GridResult:
    """Runs the basic attack, or with `decensoring` the de-censoring attack, under each setting.

    In a race, the settings with the highest learning rate train first. If they are not among
    `settings`, pass their result as `incumbent`.
    """
    draw = attacker_view(releases, rows.train, whiten=schedule.whiten)
    results: dict[Setting, Logits] = {}

    def plain(batch: Tensor, members: list[int]) -> Tensor:
        return draw(batch)[None]

    def attack(stacked: Sequence[Setting], to_beat: Incumbent) -> Incumbent:
        feed: Feed = plain
        transformer_loss = math.inf
        if decensoring is not None:
            feed, transformer_loss = _transformed(
                plain, decensoring, rows, stacked, schedule, seed, to_beat.transformer_loss
            )
        objective = Objective(sensitive.codes, len(sensitive.classes))
        fitted = fit_stack(feed, objective, rows, stacked, schedule, seed, to_beat.attack_loss)
        scores = predict(fitted, feed, torch.cat([rows.validation, rows.test]), seed).mT.cpu()
        for setting, logits, epochs, curve in zip(
            stacked, scores, fitted.epochs, fitted.curves, strict=True
        ):
            validation, test = logits.split([len(rows.validation), len(rows.test)])
            results[setting] = Logits(
                validation, test, epochs, curve.losses, curve.steps, curve.eliminated
            )
        return Incumbent(min(curve.lowest for curve in fitted.curves), transformer_loss)

    def within_memory(stacked: Sequence[Setting], to_beat: Incumbent) -> Incumbent:
        """Halves a stack that does not fit in the device's memory, which changes no result."""
        try:
            return attack(stacked, to_beat)
        except torch.OutOfMemoryError:
            if len(stacked) == 1:
                raise
        # Outside the handler, so that the traceback no longer holds the failed stack.
        halves = stacked[: len(stacked) // 2], stacked[len(stacked) // 2 :]
        return Incumbent.best_of([within_memory(half, to_beat) for half in halves])

    nothing_to_beat = Incumbent()
    # With few validation rows, a setting that trails in loss may still lead in accuracy.
    race = schedule.race and len(rows.validation) >= MIN_ROWS_FOR_SHORTCUTS
    if incumbent is None:
        top_rate = max(setting.lr for setting in settings)
        first = [setting for setting in settings if setting.lr == top_rate or not race]
        incumbent = within_memory(first, nothing_to_beat)
    if slower := [setting for setting in settings if setting not in results]:
        # If the fast settings found nothing, a verdict of "safe" rests on the slow ones.
        leaks = incumbent.attack_loss < (1 - LEAK_GAIN) * _loss_of_prior(sensitive, rows)
        within_memory(slower, incumbent if race and leaks else nothing_to_beat)
    return GridResult([results[setting] for setting in settings], incumbent)


def accuracy(scores: Tensor, codes: Tensor) -> float | None:
    """Returns the share of rows whose highest score is the true class, or None with no rows."""
    return float((scores.argmax(1) == codes.cpu()).double().mean()) if len(codes) else None


class Mlps(Attacker):
    """The paper's basic attack, or with the case's auxiliary features its de-censoring attack."""

    def attack(self, case: Case) -> list[Logits]:
        return self.race(case).attacks

    def race(self, case: Case, incumbent: Incumbent | None = None) -> GridResult:
        """Runs the attack, and also returns the result that slower settings must beat."""
        if counts_suffice(case):
            return GridResult(Lookup().attack(case) * len(case.settings), Incumbent())
        with on_device() as device:
            decensoring = case.decensoring
            if decensoring is not None:
                decensoring = decensoring._replace(features=decensoring.features.to(device))
            return attack_grid(
                case.releases.pin(case.evaluation_rows).to(device),
                case.labels.to(device),
                case.rows,
                case.settings,
                case.schedule,
                seed=case.seed,
                decensoring=decensoring,
                incumbent=incumbent,
            )
