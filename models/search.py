"""The search for a defence's strength: its goal, its trials and the interface for a method.

Each method proposes its own candidates. The useful range of a strength is narrow, and beyond it the
model collapses.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean, mean
from typing import Any, NamedTuple

from infocensor.models.task import Status
from infocensor.support.spec import Spec

# The ratio between successive strengths, until the goal is bracketed.
STEP_FACTOR = 3.0
# Leaks this close together are a tie, which the score then breaks.
LEAK_TIE = 0.002
# If no model reaches the required score, those this close to the best one are considered.
SCORE_TIE = 0.005
# The search ends when less than this is left to gain: about the error of a rate on 10,000 rows.
MIN_GAIN = 0.005
# Further from the goal than this, a flat score may only mean that the defence is far too strong.
NEAR_GOAL = 0.03


class Trial(Spec):
    """One trained model, measured on the validation rows."""

    strength: float
    status: Status
    score: float | None = None
    # What the search minimises: an attack's result, or if `is_estimate`, the certificate's estimate
    # of the best possible attack. The estimate errs high where there is little noise.
    leak: float | None = None
    is_estimate: bool = False
    # An attack's result beside an estimate, for the candidates that `auto` compares.
    attack: float | None = None
    # The certified bound or, if there is none, the upper end of the attack's confidence interval.
    leak_bound: float | None = None
    # The largest excess of that bound over the majority-class baseline, among the attributes and
    # metrics, and the name of the metric in which it occurs.
    excess: float | None = None
    excess_in: str | None = None
    # The majority-class baseline: what `leak` would be with no release.
    blind: float | None = None
    method: str | None = None
    noise: float | None = None
    width: int | None = None
    centroids: int | None = None

    def leak_by_kind(self) -> tuple[float | None, ...]:
        """Returns the attack, its interval's upper end, the estimate and the certified bound."""
        if self.is_estimate:
            return self.attack, None, self.leak, self.leak_bound
        return self.leak, self.leak_bound, None, None


def knee(trials: Sequence[Trial], undefended: Trial) -> Trial | None:
    """Returns the trial at the knee of the privacy-utility curve, or None if all failed.

    The knee maximises the score plus the share of the undefended model's leak that is removed.
    """
    leak, baseline = undefended.leak or 0, undefended.blind or 0

    def gain(trial: Trial) -> float:
        # A leak under two points is not worth any score.
        return (trial.score or 0) + (leak - max(trial.leak or 0, baseline)) / max(
            leak - baseline, 0.02
        )

    return max((trial for trial in trials if trial.status == "ok"), key=gain, default=None)


class Goal(NamedTuple):
    """What the search optimises.

    With `budget`, it seeks the best score whose leak is within that budget. Otherwise it seeks the
    least leak at `min_score`. With neither, it seeks the knee.
    """

    min_score: float | None
    budget: float | None
    # The least self-retrieval recall@10 that a model must have, whatever the goal.
    min_found: float | None = None

    @property
    def is_knee(self) -> bool:
        """Whether neither a score nor a budget is required."""
        return self.min_score is None and self.budget is None

    def met_by(self, trial: Trial) -> bool:
        """Returns whether the trial succeeded and is within the budget, or else scores enough."""
        if trial.status != "ok" or trial.score is None or trial.excess is None:
            return False
        if self.budget is None:
            return self.min_score is None or trial.score >= self.min_score
        return trial.excess <= self.budget

    def safely_met_by(self, trial: Trial) -> bool:
        """Returns whether the trial meets the goal with a safety margin on the budget.

        A budget must hold again on other rows, and a trial right at it would fail half the time.
        """
        if self.budget is None or not self.met_by(trial):
            return self.met_by(trial)
        margin = (trial.leak_bound or 0) - (trial.leak or 0) if trial.leak_bound else 0
        return (trial.excess or 0) + min(margin, (self.budget - margin) / 2) <= self.budget

    def choose(self, trials: Sequence[Trial]) -> Trial | None:
        """Returns the best trial that safely meets the goal, or else the one nearest to it.

        Returns None if every trial failed.
        """
        successful = [trial for trial in trials if trial.status == "ok"]
        eligible = [trial for trial in successful if self.safely_met_by(trial)]
        if self.budget is not None and not eligible:
            return min(successful, key=lambda trial: trial.excess or 0, default=None)
        if self.budget is None and successful:
            score_floor = max(trial.score or 0 for trial in successful) - SCORE_TIE
            if not eligible:
                eligible = [trial for trial in successful if (trial.score or 0) >= score_floor]
            least_leak = min(trial.leak or 0 for trial in eligible)
            eligible = [trial for trial in eligible if (trial.leak or 0) <= least_leak + LEAK_TIE]
        return max(eligible, key=lambda trial: trial.score or 0, default=None)

    def _is_settled(self, weak: Trial | None, strong: Trial | None) -> bool:
        """Returns whether no strength between these two trials could gain `MIN_GAIN`.

        They are the nearest trials on the too-weak and the too-strong side of the goal.
        """
        if self.budget is not None:
            scores = [end.score or 0 for end in (weak, strong) if end and end.status == "ok"]
            return len(scores) == 2 and scores[0] - scores[1] < MIN_GAIN
        if weak is None or weak.leak is None:
            return False
        least_leak = strong.leak if strong and strong.status == "ok" else weak.blind
        return least_leak is not None and weak.leak - least_leak < MIN_GAIN

    def _has_stalled(self, trials: Sequence[Trial]) -> bool:
        """Returns whether weaker defences have stopped gaining score, just short of the goal."""
        scores = [trial.score or 0 for trial in trials[-3:] if trial.status == "ok"]
        if self.budget is not None or self.min_score is None or len(scores) < 3:
            return False
        return scores[-1] - scores[0] < MIN_GAIN and self.min_score - scores[-1] < NEAR_GOAL

    def seek(self, attempt: Callable[[float], Trial], start: float, count: int) -> list[Trial]:
        """Tries up to `count` strengths, beginning at `start`, and returns their trials.

        It steps by a constant factor until the goal's boundary is bracketed, and then bisects.
        """
        weak: Trial | None = None
        strong: Trial | None = None
        strength, trials = start, []
        for _ in range(count):
            trial = attempt(strength)
            trials.append(trial)
            if trial.status != "ok":
                too_weak = False
            elif self.budget is None:
                # The score is high enough, so a stronger defence may be affordable.
                too_weak = self.safely_met_by(trial)
            else:
                too_weak = not self.safely_met_by(trial)
            if too_weak:
                weak = trial
            else:
                strong = trial
            if self._is_settled(weak, strong) or (weak is None and self._has_stalled(trials)):
                break
            if strong is None and _has_saturated(trials):
                break
            if weak and strong:
                strength = _rounded(math.sqrt(weak.strength * strong.strength))
            else:
                strength = _rounded(strength * STEP_FACTOR if weak else strength / STEP_FACTOR)
        return trials


def _has_saturated(trials: Sequence[Trial]) -> bool:
    """Returns whether the last two increases of the strength changed neither score nor leak."""
    last = [(trial.score or 0, trial.leak or 0) for trial in trials[-3:]]
    return len(last) == 3 and all(
        max(values) - min(values) < LEAK_TIE for values in zip(*last, strict=True)
    )


def _rounded(value: float) -> float:
    """Rounds to three significant digits."""
    return float(f"{value:.3g}")


def bisect(enough: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """Returns the largest value found by bisection for which `enough` holds, or else `low`.

    If `low` is above zero, it bisects in log space.
    """
    middle_of = mean if low == 0 else geometric_mean
    for _ in range(steps):
        middle = _rounded(middle_of([low, high]))
        low, high = (middle, high) if enough(middle) else (low, middle)
    return low


class Search(ABC):
    """One method's hyperparameter search, as that method sees it.

    Where a function takes `keys`, they override the config values that the strength implies.
    """

    goal: Goal
    # The keys that the user has set.
    fixed: Mapping[str, Any]
    most_trials: int
    # The goal's score plus a margin, so that the goal holds on other rows too.
    aim: float

    @property
    @abstractmethod
    def trials(self) -> list[Trial]:
        """The trials so far."""

    @abstractmethod
    def undefended(self) -> Trial:
        """Returns the trial of the model with no defence."""

    @abstractmethod
    def attempt(self, strength: float) -> Trial:
        """Returns the trial at this strength, made by the `attempt` of the method's strategy."""

    @abstractmethod
    def anticipate(self, *strengths: float) -> None:
        """Precomputes the attempts at the first few strengths, one on each core.

        A result counts as a trial only once it is asked for.
        """

    @abstractmethod
    def measure(self, strength: float, **keys: Any) -> Trial:
        """Trains and attacks this candidate, and returns its trial. The result is cached."""

    @abstractmethod
    def score(self, strength: float, **keys: Any) -> float:
        """Returns the candidate's task score, without attacking it or recording a trial."""

    @abstractmethod
    def keeps_self_retrieval(self, strength: float, **keys: Any) -> bool:
        """Returns whether the candidate has the goal's self-retrieval recall. It runs no attack."""

    def first_steps(self, start: float) -> list[float]:
        """Returns the strengths that `strengths` may try first, the likeliest first."""
        factors = (
            (1, 1 / STEP_FACTOR, STEP_FACTOR)
            if self.goal.is_knee
            else (1, STEP_FACTOR, 1 / STEP_FACTOR)
        )
        return [_rounded(start * factor) for factor in factors]

    def strengths(self, start: float, count: int | None = None) -> Trial | None:
        """Runs the default search over strengths from `start`, and returns the best trial."""
        if not self.goal.is_knee:
            return self.goal.choose(self.goal.seek(self.attempt, start, count or self.most_trials))
        tried = list(map(self.attempt, self.first_steps(start)[:2]))
        prefers_weaker = knee(tried, self.undefended()) is tried[-1]
        tried.append(
            self.attempt(_rounded(start * (STEP_FACTOR**-2 if prefers_weaker else STEP_FACTOR)))
        )
        return knee(tried, self.undefended())
