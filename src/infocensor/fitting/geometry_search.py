"""Searching for the strength and the noise at which an embedding best meets a goal."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import geometric_mean, mean
from typing import Any

import torch

from infocensor.fitting.search import Goal, Trial, search
from infocensor.fitting.trials import Bench, mean_accuracy
from infocensor.models.methods.base import Method
from infocensor.models.methods.centroid import Centroid
from infocensor.models.methods.geometry import Geometry
from infocensor.models.methods.no_target import usual_count
from infocensor.models.methods.selective import Selective
from infocensor.models.release import GaussianRelease, encode_all
from infocensor.support.defaults import shipped
from infocensor.training.trainer import Schedule

# Each map takes as long as the audit's MLPs, so there are few. Its noise is quick to change.
MAPS, STEPS = 3, 900
SCHEDULE = Schedule.model_validate(shipped()["baselines"]["geometry"]["schedule"])
KNEE_SHARES, SHARE_STEP = (0.1, 0.25, 0.45, 0.7), 0.015
LEAST_NOISE, MOST_NOISE = 0.1, 3.0
# Neighbours are aimed at with this much room, over the root of the rows, to hold on other rows.
ROOM = 0.6
# Of the centroids, this share stays each time that a certificate misses its budget.
FEWER, FEWEST = 0.7, 4


def geometry_bench(bench: Bench, epochs: int | None) -> Bench:
    steps = max(1, len(bench.data.rows("train")) // SCHEDULE.batch_size)
    # A small table has had all that it can give after fewer steps.
    usual = max(4, round(min(STEPS, 300 + 20 * steps) / steps))
    return replace(bench, schedule=SCHEDULE.model_copy(update={"epochs": epochs or usual}))


def validation_neighbours(bench: Bench, method: Method[Any], noise: float | None = None) -> float:
    """The share that is kept, with any other `noise` in place of the method's own."""
    inputs = bench.data.inputs[bench.data.rows("validation")]
    releases = encode_all(method.censor, inputs)
    if noise is not None:
        releases = GaussianRelease(releases.mean, torch.full_like(releases.mean, noise))
    return mean_accuracy(method, releases, inputs, torch.arange(len(inputs)))


def bisect(enough: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """The edge up to which `enough` holds. Above zero, the steps are in log space."""
    middle_of = mean if low == 0 else geometric_mean
    for _ in range(steps):
        middle = float(f"{middle_of([low, high]):.3g}")
        low, high = (middle, high) if enough(middle) else (low, middle)
    return low


def knee(trials: list[Trial], raw: Trial) -> Trial | None:
    """The most neighbours kept plus leak removed, each as a share of all that there is."""
    working = [trial for trial in trials if trial.status == "ok"]
    return max(working, key=lambda t: (t.accuracy or 0) + removed(t, raw), default=None)


def removed(trial: Trial, raw: Trial) -> float:
    # A leak this small is not worth a neighbour.
    whole = max((raw.leak or 0) - (raw.blind or 0), 0.02)
    return ((raw.leak or 0) - max(trial.leak or 0, raw.blind or 0)) / whole


@dataclass
class GeometrySearch:
    """Of one method."""

    bench: Bench
    name: str
    kind: type[Method[Any]]
    # Its `min_accuracy` is the share of neighbours, or 0.
    goal: Goal
    dim: int | None
    centroids: int | None = None
    # By strength, noise and centroids.
    trials: dict[tuple[float, float | None, int | None], Trial] = field(default_factory=dict)

    @property
    def count(self) -> int | None:
        """Of the centroids that a certified release starts with."""
        usual = usual_count(len(self.bench.data.rows("train")))
        return self.centroids or usual if self.kind is Centroid else None

    def method(self, strength: float, noise: float | None = None, **keys: Any) -> Method[Any]:
        """Of the config's `keys`, those that are None stay as they are."""
        keys = {"width": self.dim, "count": self.count} | keys
        given = {key: own for key, own in keys.items() if own is not None}
        method = self.bench.at_strength(self.kind, strength, changes=given)
        if noise is not None and isinstance(method, Geometry):
            method.set_noise(noise)
        return method

    def _measured(
        self, strength: float, noise: float | None = None, count: int | None = None
    ) -> Trial:
        count = count or self.count
        if (key := (strength, noise, count)) not in self.trials:
            method = self.method(strength, noise, count=count)
            own = {"noise": getattr(method.config, "noise", None), "width": method.censor.dim}
            own |= {"method": self.name, "centroids": count}
            self.trials[key] = self.bench.measure(method, strength).model_copy(update=own)
        return self.trials[key]

    @property
    def aim(self) -> float:
        return self.goal.min_accuracy + ROOM / math.sqrt(len(self.bench.data.rows("validation")))

    def attempt(self, strength: float) -> Trial:
        if all(trial.strength != strength for trial in self.trials.values()):
            self.bench.options.progress(f"trying {self.name} at strength {strength:g}")
        if self.kind is not Geometry or not self.goal.min_accuracy:
            return self._measured(strength)
        method = self.method(strength)
        noise = bisect(
            lambda noise: validation_neighbours(self.bench, method, noise) >= self.aim,
            LEAST_NOISE,
            MOST_NOISE,
            7,
        )
        return self._measured(strength, noise)

    def keeping(self, neighbours: float) -> Trial:
        """`selective`, veiling as many rows as leaves this share of neighbours."""

        def enough(share: float, **keys: Any) -> bool:
            return validation_neighbours(self.bench, self.method(share, **keys)) >= neighbours

        # The tilt is slow to solve and costs few neighbours, so the share is first sought without.
        share = bisect(lambda own: enough(own, lambda_=0), 0, 1, 7)
        while share and not enough(share):
            share = max(0, round(share - SHARE_STEP, 3))
        return self.attempt(share)

    def _noises(self, best: Trial) -> None:
        """More noise for a map that misses its budget, and less for one that meets it."""
        met, noise = self.goal.safely_met_by(best), best.noise or LEAST_NOISE
        for _ in range(2 if met else 4):
            noise = round(min(MOST_NOISE, max(LEAST_NOISE, noise * (0.6 if met else 1.7))), 3)
            self.bench.options.progress(f"trying noise {noise:g}")
            if self.goal.safely_met_by(self._measured(best.strength, noise)) != met:
                return

    def _within_budget(self) -> None:
        """The usual tilt already balances every centroid. Past it, only fewer of them help."""
        trial = self.attempt(usual := self.kind.usual_strength)
        if self.goal.safely_met_by(trial):
            search(self.attempt, usual, self.goal, 5)
        count = trial.centroids or 0
        while count > FEWEST and not (self.centroids or self.goal.safely_met_by(trial)):
            count = max(FEWEST, int(FEWER * count))
            self.bench.options.progress(f"trying {count} centroids")
            trial = self._measured(usual, count=count)

    def _search_shares(self) -> None:
        if self.goal.min_accuracy:
            # Or `better_of` has found it already.
            if not self.trials:
                self.keeping(self.aim)
        elif self.goal.budget is not None:
            bisect(lambda kept: self.goal.safely_met_by(self.attempt(round(1 - kept, 3))), 0, 1, 5)
        else:
            for share in KNEE_SHARES:
                self.attempt(share)

    def _search_strengths(self, raw: Trial) -> None:
        goal, usual = self.goal, self.kind.usual_strength
        if goal.budget is None and not goal.min_accuracy:
            tried = [self.attempt(float(f"{usual * factor:.3g}")) for factor in (1, 1 / 3)]
            weaker = knee(tried, raw) is tried[-1]
            self.attempt(float(f"{usual * (1 / 9 if weaker else 3):.3g}"))
            return
        best = goal.choose(search(self.attempt, usual, goal, MAPS if self.kind is Geometry else 5))
        if best and self.kind is Geometry and not goal.min_accuracy:
            self._noises(best)

    def run(self, strength: float | None, raw: Trial) -> None:
        if strength is not None or not self.kind.has_strength():
            self.attempt(strength or 0.0)
        elif self.kind is Selective:
            self._search_shares()
        elif self.kind is Centroid and self.goal.budget is not None:
            self._within_budget()
        else:
            self._search_strengths(raw)


def better_of(maps: GeometrySearch, veils: GeometrySearch) -> GeometrySearch:
    """The one that leaks less, at a first try of each with the same neighbours."""
    first = maps.attempt(maps.kind.usual_strength)
    second = veils.keeping(veils.aim if veils.goal.min_accuracy else first.accuracy or 0)
    return maps if first.status == "ok" and (first.leak or 0) < (second.leak or 0) else veils


def choose(goal: Goal, trials: list[Trial], raw: Trial) -> Trial | None:
    return knee(trials, raw) if goal == Goal(0, None) else goal.choose(trials)
