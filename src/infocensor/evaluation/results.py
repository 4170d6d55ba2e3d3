"""The results of attacks. Their fields are keys of an audit's JSON and of a run's ledger."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from infocensor.support.spec import Spec

# The metrics that a budget can be in. "exposure" is TPR − FPR at 1% FPR, for the worst class.
# Only the first two have certificates of their own.
BudgetMetric = Literal["accuracy", "balanced", "exposure"]
METRIC_NAMES = {"accuracy": "accuracy", "balanced": "balanced accuracy", "exposure": "exposure"}

Verdict = Literal["leaks", "certified", "no_leak_found", "inconclusive"]
PASSES = ("certified", "no_leak_found")

# One attacker's scores, as a ledger stores them:
#   attack                    The attacker's name.
#   accuracy, low, high       Its test accuracy, with the interval.
#   stop_accuracy, stop_loss  Its validation accuracy and loss. With no such rows the first is None.
#   stop_tie                  Validation accuracies this close together count as tied.
#   stop_error                The largest standard error that a validation accuracy can have.
#   sure                      Its Bonferroni-adjusted lower bound.
#   blind                     The majority-class baseline.
AttackResult = dict[str, Any]


class Attack(Spec):
    """The headline attack: its attacker, and its test accuracy with the interval."""

    name: str
    accuracy: float
    low: float
    high: float


class ValidationScore(Spec):
    """One attacker's accuracy on the validation rows."""

    name: str
    validation_accuracy: float


class ClassRecall(Spec):
    """How much of one class the balanced attack recognises. `scored_rows` are its test rows."""

    label: str
    rows: int
    scored_rows: int
    recall: float | None
    low: float
    high: float
    # Before version 4 this was not recorded.
    scored_people: int | None = None


class Exposure(Spec):
    """How well the attacker `name` picks out the class `label`, at a low false positive rate."""

    label: str
    name: str
    # The true and the false positive rate on the test rows.
    found: float
    wrongly_picked: float
    # The interval of TPR − FPR.
    low: float
    high: float
    # TPR − FPR on the validation rows.
    validation: float

    @property
    def advantage(self) -> float:
        """Returns TPR − FPR on the test rows."""
        return self.found - self.wrongly_picked


def most_exposed(exposures: Iterable[Exposure]) -> Exposure:
    """Returns the class with the highest TPR − FPR."""
    return max(exposures, key=lambda exposure: exposure.advantage)


def exposure_attack(exposures: Sequence[Exposure]) -> Attack:
    """Returns the attack on the most exposed class. Its interval is for the maximum over all."""
    worst = most_exposed(exposures)
    return Attack(
        name=worst.name,
        accuracy=worst.advantage,
        low=max(exposure.low for exposure in exposures),
        high=max(exposure.high for exposure in exposures),
    )


def chance_level(metric: BudgetMetric, majority: float, classes: int) -> float:
    """Returns what an attacker gets with no representation at all."""
    return {"accuracy": majority, "balanced": 1 / classes, "exposure": 0.0}[metric]
