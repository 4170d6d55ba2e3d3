"""Searching for a defence's strength. Its useful range is narrow, and ends in collapse."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from infocensor.support.spec import Spec
from infocensor.training.evaluation import Status

TRIALS = 7
FACTOR = 3.0
# Leaks this close together are a tie, which accuracy then breaks.
LEAK_TIE = 0.002
# If no model is accurate enough, those this close to the best one are the nearest misses.
ACCURACY_TIE = 0.005
# The search ends when less than this is left to gain: about the error of a rate on 10,000 rows.
FLAT = 0.005


class Trial(Spec):
    """One trained model, measured on the validation rows."""

    strength: float
    status: Status
    accuracy: float | None = None
    leak: float | None = None
    # The certificate, or for a deterministic encoder the top of its attack's interval.
    leak_bound: float | None = None
    # The largest excess of that bound over a blind guess, among the attributes and metrics.
    excess: float | None = None
    # What `leak` would be with no release.
    blind: float | None = None
    # With no target: the method, and the release's noise, width and number of centroids.
    method: str | None = None
    noise: float | None = None
    width: int | None = None
    centroids: int | None = None


class Goal(NamedTuple):
    """The least leak at `min_accuracy` or better; with `budget`, the best accuracy within it."""

    min_accuracy: float
    budget: float | None

    def met_by(self, trial: Trial) -> bool:
        if trial.status != "ok" or trial.accuracy is None or trial.excess is None:
            return False
        return (
            trial.accuracy >= self.min_accuracy
            if self.budget is None
            else trial.excess <= self.budget
        )

    def safely_met_by(self, trial: Trial) -> bool:
        """A budget must hold again on other rows, and at its very edge would fail half the time."""
        if self.budget is None or not self.met_by(trial):
            return self.met_by(trial)
        margin = (trial.leak_bound or 0) - (trial.leak or 0) if trial.leak_bound else 0
        return (trial.excess or 0) + min(margin, (self.budget - margin) / 2) <= self.budget

    def wants_stronger(self, trial: Trial) -> bool:
        return trial.status == "ok" and self.safely_met_by(trial) == (self.budget is None)

    def is_settled(self, weak: Trial | None, strong: Trial | None) -> bool:
        """Whether no strength between these two, the nearest on each side, could gain `FLAT`."""
        if self.budget is not None:
            ends = [own.accuracy or 0 for own in (weak, strong) if own and own.status == "ok"]
            return len(ends) == 2 and ends[0] - ends[1] < FLAT
        if weak is None or weak.leak is None:
            return False
        least = strong.leak if strong and strong.status == "ok" else weak.blind
        return least is not None and weak.leak - least < FLAT

    def choose(self, trials: Sequence[Trial]) -> Trial | None:
        """The best trial that safely meets the goal; else the nearest; None if all broke."""
        working = [trial for trial in trials if trial.status == "ok"]
        met = [trial for trial in working if self.safely_met_by(trial)]
        if self.budget is not None and not met:
            return min(working, key=lambda trial: trial.excess or 0, default=None)
        if self.budget is None and working:
            nearest = max(trial.accuracy or 0 for trial in working) - ACCURACY_TIE
            met = met or [trial for trial in working if (trial.accuracy or 0) >= nearest]
            least = min(trial.leak or 0 for trial in met)
            met = [trial for trial in met if (trial.leak or 0) <= least + LEAK_TIE]
        return max(met, key=lambda trial: trial.accuracy or 0, default=None)


def search(
    attempt: Callable[[float], Trial], start: float, goal: Goal, count: int = TRIALS
) -> list[Trial]:
    """Steps by a constant factor until the goal's edge is bracketed, then bisects in log space.

    It stops early where the curve is flat.
    """
    weak = strong = None
    strength, trials = start, []
    for _ in range(count):
        trials.append(trial := attempt(strength))
        weak, strong = (trial, strong) if goal.wants_stronger(trial) else (weak, trial)
        if goal.is_settled(weak, strong):
            break
        if weak and strong:
            between = math.sqrt(weak.strength * strong.strength)
        else:
            between = strength * FACTOR if weak else strength / FACTOR
        strength = float(f"{between:.3g}")
    return trials
