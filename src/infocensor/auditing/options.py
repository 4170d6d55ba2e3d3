"""What an audit is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from infocensor.leakage.certificate import Metric
from infocensor.support.errors import InputError
from infocensor.support.plugins import Plugin

EqualRows = Literal["people", "copies"]

MAX_RELEASES = 1_000_000


@dataclass(frozen=True)
class Options:
    budget: float | None = None
    confidence: float = 0.95
    seed: int = 0
    repeated: bool = True
    progress: Callable[[str], None] = lambda _: None
    metric: Metric | None = None
    releases: int = 1
    min_accuracy: float | None = None
    keyed: bool = False
    equal_rows: EqualRows | None = None
    attackers: tuple[Plugin, ...] = ()
    # Whether only a certificate passes.
    certified: bool = False

    def __post_init__(self) -> None:
        if self.certified and self.budget is None:
            raise InputError("--certified needs a --budget for the certificate to meet.")
        if self.budget is not None and not 0 <= self.budget <= 100:
            raise InputError(
                f"The budget is in points of accuracy, from 0 to 100, not {self.budget}."
            )
        if not 0 < self.confidence < 1 or self.seed < 0:
            raise InputError(
                "The confidence must lie between 0 and 1, and the seed not be negative."
            )
        if self.confidence < 0.5 and (self.budget, self.min_accuracy) != (None, None):
            raise InputError(
                f"At a confidence of {self.confidence}, a verdict may be wrong more often than "
                f"not. Did you mean {1 - self.confidence:g}?"
            )
        if self.min_accuracy is not None and not 1 < self.min_accuracy <= 100:
            raise InputError(
                f"The least accuracy is in percent, above 1 and up to 100, not {self.min_accuracy}."
            )
        if not (isinstance(self.releases, Integral) and 1 <= self.releases <= MAX_RELEASES):
            raise InputError(f"releases must be a whole number from 1 to {MAX_RELEASES:,}.")
        for name, choices in (("metric", get_args(Metric)), ("equal_rows", get_args(EqualRows))):
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"{name} must be '{choices[0]}' or '{choices[1]}', not {value!r}.")

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """Those that the budget applies to."""
        return (self.metric,) if self.metric else get_args(Metric)
