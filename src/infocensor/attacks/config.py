"""The attack grid and its schedule."""

from itertools import product
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from infocensor.support.spec import Share, Spec

PaperAttack = Literal["basic", "decensor"]
Rate = Annotated[float, Field(ge=0, lt=1)]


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
