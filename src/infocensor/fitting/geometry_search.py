"""Searching for the strength and the noise at which an embedding best meets a goal."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from infocensor.fitting.search import Goal, Trial, search
from infocensor.fitting.trials import Bench, mean_accuracy
from infocensor.models.methods.base import Method
from infocensor.models.methods.geometry import Geometry
from infocensor.models.release import Release, encode_all
from infocensor.support.defaults import shipped
from infocensor.training.trainer import Schedule

# Each map takes as long as the audit's MLPs, so there are few. Its noise is quick to change.
MAPS, STEPS = 3, 900
SCHEDULE = Schedule.model_validate(shipped()["baselines"]["geometry"]["schedule"])
ROWS_PER_CENTROID = 300
LEAST_NOISE, MOST_NOISE = 0.1, 3.0
# Neighbours are aimed at with this much room, over the root of the rows, to hold on other rows.
ROOM = 0.6


def geometry_bench(bench: Bench, epochs: int | None) -> Bench:
    steps = max(1, len(bench.data.rows("train")) // SCHEDULE.batch_size)
    # A small table has had all that it can give after fewer steps.
    usual = max(4, round(min(STEPS, 300 + 20 * steps) / steps))
    return replace(bench, schedule=SCHEDULE.model_copy(update={"epochs": epochs or usual}))


def with_noise(releases: Release, noise: float) -> Release:
    return replace(releases, scale=torch.full_like(releases.mean, noise))  # type: ignore[call-arg]


def most_noise(enough: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """Bisects for the edge up to which `enough` holds, in log space."""
    for _ in range(steps):
        middle = float(f"{math.sqrt(low * high):.3g}")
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
    bench: Bench
    kind: type[Method[Any]]
    # Its `min_accuracy` is the share of neighbours, or 0.
    goal: Goal
    dim: int | None
    centroids: int | None = None
    trials: list[Trial] = field(default_factory=list)

    def method(self, strength: float, noise: float | None = None) -> Method[Any]:
        keys = {} if self.dim is None else {"width": self.dim}
        # Each centroid loosens the certificate, unless there are rows enough to pin it down.
        usual = min(max(len(self.bench.data.rows("train")) // ROWS_PER_CENTROID, 8), 32)
        keys["count"] = self.centroids or usual
        method = self.bench.at_strength(self.kind, strength, changes=keys)
        if noise is not None and isinstance(method, Geometry):
            method.set_noise(noise)
        return method

    def _measured(self, strength: float, noise: float | None = None) -> Trial:
        method = self.method(strength, noise)
        own = {"noise": getattr(method.config, "noise", None), "width": method.censor.dim}
        self.trials.append(self.bench.measure(method, strength).model_copy(update=own))
        return self.trials[-1]

    def _noise_for_neighbours(self, strength: float) -> float:
        method, rows = self.method(strength), self.bench.data.rows("validation")
        inputs = self.bench.data.inputs[rows]
        releases, every = encode_all(method.censor, inputs), torch.arange(len(rows))
        aim = self.goal.min_accuracy + ROOM / math.sqrt(len(rows))
        return most_noise(
            lambda noise: mean_accuracy(method, with_noise(releases, noise), inputs, every) >= aim,
            LEAST_NOISE,
            MOST_NOISE,
            7,
        )

    def attempt(self, strength: float) -> Trial:
        self.bench.options.progress(f"training at strength {strength:g}")
        aims = self.kind is Geometry and self.goal.min_accuracy
        return self._measured(strength, self._noise_for_neighbours(strength) if aims else None)

    def _noises(self, best: Trial) -> Iterator[Trial]:
        """More noise for a map that misses its budget, and less for one that meets it."""
        met, noise = self.goal.safely_met_by(best), best.noise or LEAST_NOISE
        for _ in range(2 if met else 4):
            noise = round(min(MOST_NOISE, max(LEAST_NOISE, noise * (0.6 if met else 1.7))), 3)
            self.bench.options.progress(f"trying noise {noise:g}")
            yield (trial := self._measured(best.strength, noise))
            if self.goal.safely_met_by(trial) != met:
                return

    def run(self, strength: float | None, raw: Trial) -> Trial | None:
        goal, usual = self.goal, self.kind.usual_strength
        if strength is not None or not self.kind.has_strength():
            self.attempt(strength or 0.0)
        elif goal.budget is None and not goal.min_accuracy:
            for factor in (1, 1 / 3):
                self.attempt(float(f"{usual * factor:.3g}"))
            weaker = knee(self.trials, raw) is self.trials[-1]
            self.attempt(float(f"{usual * (1 / 9 if weaker else 3):.3g}"))
            return knee(self.trials, raw)
        else:
            search(self.attempt, usual, goal, MAPS if self.kind is Geometry else 5)
        best = goal.choose(self.trials)
        if best and self.kind is Geometry and goal.budget is not None and not goal.min_accuracy:
            list(self._noises(best))
        return goal.choose(self.trials)
