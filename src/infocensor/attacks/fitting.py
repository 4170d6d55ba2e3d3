"""Training a stack on fresh releases, with each member stopping at its own best epoch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from infocensor.attacks.config import AttackSchedule, Setting
from infocensor.attacks.stack import Layers, Stack, run_layers
from infocensor.attacks.whitening import CHUNK_ROWS
from infocensor.data.dataset import AttackRows
from infocensor.support.randomness import seeded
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

    def total(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.losses(outputs, rows).sum()


@dataclass(frozen=True)
class Fitted:
    """Trained members. `curves` holds each one's loss on the stop rows, by epoch."""

    layers: Layers
    epochs: list[int]
    curves: list[list[float]]

    def __call__(self, inputs: Tensor, members: list[int]) -> Tensor:
        return run_layers(
            [(weight[members], bias[members]) for weight, bias in self.layers], inputs
        )


def _outputs(layers: Layers, feed: Feed, rows: Tensor, members: list[int]) -> Tensor:
    # Short chunks keep the activations in the processor's cache.
    return torch.cat([run_layers(layers, feed(part, members)) for part in rows.split(512)], 2)


def predict(fitted: Fitted, feed: Feed, rows: Tensor, seed: int) -> Tensor:
    """(members, outputs, rows) on one release of each row, the same for every attacker."""
    with seeded("release", seed):
        return _outputs(fitted.layers, feed, rows, list(range(len(fitted.epochs))))


def stack_epoch(stack: Stack, feed: Feed, objective: Objective, batches: Tensor) -> None:
    batches = batches.to(objective.targets.device)
    size = batches.shape[1]
    for chunk in batches.split(max(1, CHUNK_ROWS // 4 // size)):
        for inputs, rows in zip(
            feed(chunk.flatten(), stack.members).split(size, 1), chunk, strict=True
        ):
            stack.step(inputs, partial(objective.total, rows=rows))


def fit_stack(
    feed: Feed,
    objective: Objective,
    rows: AttackRows,
    settings: Sequence[Setting],
    schedule: AttackSchedule,
    seed: int,
) -> Fitted:
    count = len(settings)
    with seeded("attacker", seed):
        sample = shuffled_batches(rows.fit, NORMALISATION_ROWS)[0]
        widths = [feed(sample[:1], [0]).shape[-1], *schedule.hidden, objective.outputs]
        stack = Stack(widths, settings, objective.targets.device, schedule.average_steps)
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
            losses = objective.losses(_outputs(layers, feed, rows.stop, stack.members), rows.stop)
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
