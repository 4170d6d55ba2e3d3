"""When an attacker's validation loss is measured, and when the attacker stops training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from infocensor.attacks.attacker import AttackSchedule

MAX_CHECKS_PER_EPOCH = 3

# With fewer validation rows than this, no setting is raced and no attacker is left out.
MIN_ROWS_FOR_SHORTCUTS = 1000


@dataclass
class Curve:
    """One attacker's validation losses, and the number of steps that it had taken at each."""

    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # Whether it was stopped because it could not catch up with a faster setting.
    eliminated: bool = False

    @property
    def lowest(self) -> float:
        """The lowest finite loss so far, or infinity if there is none."""
        return min(filter(math.isfinite, self.losses), default=math.inf)

    def add(self, step: int, loss: float) -> None:
        """Records the validation loss after this many steps."""
        self.steps.append(step)
        self.losses.append(loss)

    def is_improving(self, patience: int, min_gain: float) -> bool:
        """Returns whether the last `patience` steps lowered the loss by the share `min_gain`."""
        before, since = self._lowest_before_and_in_last(patience)
        return since < before * (1 - min_gain)

    def could_reach(self, loss: float, patience: int) -> bool:
        """Returns whether it would reach that loss by gaining again what the last steps gained."""
        before, since = self._lowest_before_and_in_last(patience)
        return since - (before - since) <= loss

    def _lowest_before_and_in_last(self, steps: int) -> tuple[float, float]:
        """Returns the lowest loss before the last `steps` steps, and the lowest within them."""
        old = sum(step <= self.steps[-1] - steps for step in self.steps)
        return min(self.losses[:old], default=math.inf), min(self.losses[old:])


class Incumbent(NamedTuple):
    """The best that the grid's highest learning rate achieved, which slower settings must beat.

    They race these finished results and not each other, so no result depends on how the grid is
    divided among jobs.
    """

    attack_loss: float = math.inf
    transformer_loss: float = math.inf

    @classmethod
    def best_of(cls, incumbents: Sequence["Incumbent"]) -> "Incumbent":
        """Returns the lowest of each loss among these results."""
        return cls(*map(min, zip(*incumbents, strict=True)))

    def to_json(self) -> dict[str, Any]:
        """Returns the finite losses by name, since JSON has no infinity."""
        return {name: value for name, value in self._asdict().items() if math.isfinite(value)}


def patience_in_steps(schedule: AttackSchedule, steps_per_epoch: int) -> int:
    """Returns how many steps without gain end the training."""
    return max((schedule.patience or 0) * steps_per_epoch, schedule.patience_steps)


def validation_steps(schedule: AttackSchedule, steps_per_epoch: int) -> list[int]:
    """Returns the steps after which the validation loss is measured.

    That is once an epoch, unless an epoch's length lies outside `check_steps`. Measuring costs as
    much as ten steps or a tenth of an epoch, so short epochs are grouped and long ones divided.
    """
    if schedule.check_steps is None:
        return list(range(steps_per_epoch, schedule.epochs * steps_per_epoch + 1, steps_per_epoch))
    fewest, most = schedule.check_steps
    if steps_per_epoch > most:
        parts = min(MAX_CHECKS_PER_EPOCH, math.ceil(steps_per_epoch / most))
        return [steps_per_epoch * part // parts for part in range(1, schedule.epochs * parts + 1)]
    checked_epochs = [1]
    while checked_epochs[-1] < schedule.epochs:
        # On a small table the best epoch is often among the first, so those are all measured.
        interval = min(math.ceil(fewest / steps_per_epoch), max(1, checked_epochs[-1] // 3))
        checked_epochs.append(min(schedule.epochs, checked_epochs[-1] + interval))
    return [steps_per_epoch * count for count in checked_epochs]
