"""The search for a defence's strength, as a method sees it. Each proposes its own candidates.

A strength's useful range is narrow, and ends in collapse.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

from infocensor.models.task import Status
from infocensor.support.spec import Spec

FACTOR = 3.0
# Leaks this close together are a tie, which the score then breaks.
LEAK_TIE = 0.002
# If no model scores enough, those this close to the best one are the nearest misses.
SCORE_TIE = 0.005
# The search ends when less than this is left to gain: about the error of a rate on 10,000 rows.
FLAT = 0.005


class Trial(Spec):
    """One trained model, measured on the validation rows."""

    strength: float
    status: Status
    score: float | None = None
    leak: float | None = None
    # The certificate, or with none the top of the attack's interval.
    leak_bound: float | None = None
    # The largest excess of that bound over a blind guess, among the attributes and metrics.
    excess: float | None = None
    excess_in: str | None = None
    # What `leak` would be with no release.
    blind: float | None = None
    method: str | None = None
    noise: float | None = None
    width: int | None = None
    centroids: int | None = None


def knee(trials: Sequence[Trial], undefended: Trial) -> Trial | None:
    """The most score kept plus leak removed, each as a share of all that there is."""
    leak, blind = undefended.leak or 0, undefended.blind or 0

    def gain(trial: Trial) -> float:
        # A leak under two points is not worth any score.
        return (trial.score or 0) + (leak - max(trial.leak or 0, blind)) / max(leak - blind, 0.02)

    return max((trial for trial in trials if trial.status == "ok"), key=gain, default=None)


class Goal(NamedTuple):
    """The least leak at `min_score`; with `budget`, the best score within it; else the knee."""

    min_score: float | None
    budget: float | None
    # Whatever the goal, this share of records must be returned for their own content.
    min_found: float | None = None

    @property
    def is_knee(self) -> bool:
        return self.min_score is None and self.budget is None

    def met_by(self, trial: Trial) -> bool:
        if trial.status != "ok" or trial.score is None or trial.excess is None:
            return False
        if self.budget is None:
            return self.min_score is None or trial.score >= self.min_score
        return trial.excess <= self.budget

    def safely_met_by(self, trial: Trial) -> bool:
        """A budget must hold again on other rows, and at its very edge would fail half the time."""
        if self.budget is None or not self.met_by(trial):
            return self.met_by(trial)
        margin = (trial.leak_bound or 0) - (trial.leak or 0) if trial.leak_bound else 0
        return (trial.excess or 0) + min(margin, (self.budget - margin) / 2) <= self.budget

    def choose(self, trials: Sequence[Trial]) -> Trial | None:
        """The best trial that safely meets the goal; else the nearest; None if all broke."""
        working = [trial for trial in trials if trial.status == "ok"]
        met = [trial for trial in working if self.safely_met_by(trial)]
        if self.budget is not None and not met:
            return min(working, key=lambda trial: trial.excess or 0, default=None)
        if self.budget is None and working:
            nearest = max(trial.score or 0 for trial in working) - SCORE_TIE
            met = met or [trial for trial in working if (trial.score or 0) >= nearest]
            least = min(trial.leak or 0 for trial in met)
            met = [trial for trial in met if (trial.leak or 0) <= least + LEAK_TIE]
        return max(met, key=lambda trial: trial.score or 0, default=None)

    def _is_settled(self, weak: Trial | None, strong: Trial | None) -> bool:
        """Whether no strength between these two, the nearest on each side, could gain `FLAT`."""
        if self.budget is not None:
            ends = [end.score or 0 for end in (weak, strong) if end and end.status == "ok"]
            return len(ends) == 2 and ends[0] - ends[1] < FLAT
        if weak is None or weak.leak is None:
            return False
        least = strong.leak if strong and strong.status == "ok" else weak.blind
        return least is not None and weak.leak - least < FLAT

    def seek(self, attempt: Callable[[float], Trial], start: float, count: int) -> list[Trial]:
        """Steps by a constant factor until the goal's edge is bracketed, and then bisects."""
        weak = strong = None
        strength, trials = start, []
        for _ in range(count):
            trials.append(trial := attempt(strength))
            too_weak = trial.status == "ok" and self.safely_met_by(trial) == (self.budget is None)
            weak, strong = (trial, strong) if too_weak else (weak, trial)
            if self._is_settled(weak, strong):
                break
            if weak and strong:
                strength = _rounded(math.sqrt(weak.strength * strong.strength))
            else:
                strength = _rounded(strength * FACTOR if weak else strength / FACTOR)
        return trials


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def bisect(enough: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """The edge up to which `enough` holds. Above zero, the steps are in log space."""
    middle_of = mean if low == 0 else geometric_mean
    for _ in range(steps):
        middle = _rounded(middle_of([low, high]))
        low, high = (middle, high) if enough(middle) else (low, middle)
    return low


class Search(ABC):
    """Of one method. `keys` are those of its config, in place of what the strength gives them."""

    goal: Goal
    # The keys that the user has set.
    fixed: Mapping[str, Any]
    most_trials: int
    # The goal's score, with some room so that it holds on other rows too.
    aim: float

    @property
    @abstractmethod
    def trials(self) -> list[Trial]: ...

    @abstractmethod
    def undefended(self) -> Trial: ...

    @abstractmethod
    def attempt(self, strength: float) -> Trial:
        """Through the method's own `attempt`."""

    @abstractmethod
    def anticipate(self, *strengths: float) -> None:
        """Attempts the first, and on idle cores the next. Each is a trial only once asked for."""

    @abstractmethod
    def measure(self, strength: float, **keys: Any) -> Trial:
        """Trains and attacks that candidate, once."""

    @abstractmethod
    def score(self, strength: float, **keys: Any) -> float:
        """Its score alone, which is quick. That makes no trial."""

    @abstractmethod
    def keeps_self_retrieval(self, strength: float, **keys: Any) -> bool:
        """Whether it finds as many records as the goal asks, which is as quick."""

    def first_steps(self, usual: float) -> list[float]:
        """Where `strengths` goes first, the likeliest in front."""
        factors = (1, 1 / FACTOR, FACTOR) if self.goal.is_knee else (1, FACTOR, 1 / FACTOR)
        return [_rounded(usual * factor) for factor in factors]

    def strengths(self, usual: float, count: int | None = None) -> Trial | None:
        """The usual way through a method's strengths. Returns the best."""
        if not self.goal.is_knee:
            return self.goal.choose(self.goal.seek(self.attempt, usual, count or self.most_trials))
        tried = list(map(self.attempt, self.first_steps(usual)[:2]))
        weaker = knee(tried, self.undefended()) is tried[-1]
        tried.append(self.attempt(_rounded(usual * (FACTOR**-2 if weaker else FACTOR))))
        return knee(tried, self.undefended())
