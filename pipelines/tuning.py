"""A sweep's `search`: as many trials for each method, judged on validation rows alone.

Each fold has its own, since one fold's validation people are another's test people. A search keeps
no state: its sampler is seeded and its trials are cached jobs, so running it again resumes it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from infocensor.jobs.encoding import EncodeJob
from infocensor.jobs.ledger import Ledger
from infocensor.models.methods import method_class
from infocensor.models.task import TASKS
from infocensor.pipelines.plan import Planned, Source, entry_of, model_job, plan_model
from infocensor.project.params import Params
from infocensor.support.errors import InputError
from infocensor.support.randomness import derive_seed
from infocensor.support.spec import Spec, explained, suggest

UNDEFENDED = "standard"
# To the sampler, a point of accuracy that is lacking is as bad as so many points of leak.
SHORTFALL = 10


Range = tuple[float, float]


class Found(NamedTuple):
    accuracy: float
    attack: float


class Search(Spec):
    trials: int = Field(default=8, ge=1, le=1000)
    select: Literal["least_leak", "best_gap"] = "least_leak"
    # In points of accuracy, under the undefended model's best.
    within: NonNegativeFloat = 2.0
    seed: NonNegativeInt = 0
    # By method, in place of the ranges that it declares for those keys.
    ranges: dict[str, dict[str, Range]] = {}

    def cost(self, method: str, found: Found | None, undefended: float) -> tuple[float, ...]:
        """The least wins. A model that collapsed or diverged has no figures."""
        if found is None:
            return math.inf, 0, 0
        if method == UNDEFENDED:
            return 0, -found.accuracy, 0
        if self.select == "best_gap":
            return 0, found.attack - found.accuracy, 0
        lacking = max(0, undefended - self.within / 100 - found.accuracy)
        return lacking, found.attack, -found.accuracy

    def describe(self) -> str:
        rule = "the widest gap between accuracy and attack"
        if self.select == "least_leak":
            rule = (
                f"the least leak within {self.within:g} points of the undefended model's accuracy, "
                "or else the most accurate"
            )
        return (
            f"Each method had {self.trials} trials on each split's validation rows: its configured "
            f"settings, and then those of Optuna's TPE sampler. We took {rule}. The undefended "
            "model was tuned for accuracy alone. Only the winners were scored on the test rows."
        )


@dataclass
class _Arm:
    """One method's search, on one fold of one task."""

    task: str
    method: str
    source: Source
    # By key, as Optuna has them.
    ranges: Mapping[str, Any]
    configured: Mapping[str, Any]
    study: Any
    # Each trial's changed keys, its jobs, and its handle in the study.
    tried: list[tuple[dict[str, Any], Planned, Any]] = field(default_factory=list)
    found: list[Found | None] = field(default_factory=list)


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, value in values.items():
        block, _, name = key.rpartition(".")
        (changes.setdefault(block, {}) if block else changes)[name] = value
    return changes


class Tuning:
    def __init__(
        self, search: Search, params: Params, folds: Mapping[str, Sequence[Source]]
    ) -> None:
        self.search, self.params, run = search, params, params.run
        self.methods = run.methods + run.baselines
        for name in search.ranges.keys() - {*self.methods, UNDEFENDED}:
            raise InputError(
                f"search.ranges: unknown method '{name}'. {suggest(name, self.methods)}"
            )
        self.arms = [
            self._arm(task, method, source)
            for task, method in product(run.tasks, dict.fromkeys([UNDEFENDED, *self.methods]))
            if params.applies(method, task)
            for source in folds[params.known_tasks()[task][0]]
        ]

    def _arm(self, task: str, method: str, source: Source) -> _Arm:
        import optuna  # Slow to import.
        from optuna.distributions import FloatDistribution, IntDistribution

        if not self.params.preprocess[source.data.name].split.validation:
            raise InputError(f"A search needs validation rows. Raise {source.data.name}'s share.")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        declared = method_class(method, self.params.plugin(method)).searched(
            TASKS[source.record.keeps]
        )
        seed = derive_seed(self.search.seed, task, method, source.fold) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=self._at_random - 1, seed=seed)
        network, schedule = self.params.training(method, task)
        usual = {f"schedule.{key}": value for key, value in schedule} | {"dim": network.dim}
        usual |= self.params.recipe(method, task).config.model_dump()
        numbers = {key: type(value) for key, value in usual.items() if type(value) in (int, float)}
        ranges = {}
        for key, (low, high) in (declared | self.search.ranges.get(method, {})).items():
            if key not in numbers or low > high:
                raise InputError(
                    f"The range of {method}'s '{key}' must be [low, high], for a key that is a "
                    f"number. {suggest(key, numbers)}"
                )
            kind = IntDistribution if numbers[key] is int else FloatDistribution
            ranges[key] = kind(numbers[key](low), numbers[key](high), log=low > 0)
        configured = {key: usual[key] for key in ranges}
        return _Arm(task, method, source, ranges, configured, optuna.create_study(sampler=sampler))

    @property
    def _at_random(self) -> int:
        return math.ceil(self.search.trials / 2)

    def _ask(self, arm: _Arm) -> Planned:
        asked = arm.study.ask(arm.ranges) if arm.tried else None
        drawn = asked.params.items() if asked else ()
        values = {key: v if isinstance(v, int) else float(f"{v:.3g}") for key, v in drawn}
        with explained(f"The search's ranges for {arm.method}"):
            model = self._model(arm, self.params.run.seeds[0], values)
        job = EncodeJob(model=model, trial=True)
        entry = entry_of(self.params, arm.source, arm.task, arm.method, job)
        variant = {"trial": len(arm.tried) + 1, **arm.configured, **values}
        planned = Planned(entry.model_copy(update={"study": "search", "variant": variant}), [job])
        arm.tried.append((values, planned, asked))
        return planned

    def _model(self, arm: _Arm, seed: int, values: Mapping[str, Any]) -> Any:
        return model_job(self.params, arm.source.data, arm.task, arm.method, seed, _nested(values))

    def rounds(self) -> Iterator[list[Planned]]:
        """The trials that can run at once. Each round must be told before the next is asked for."""
        for count in (self._at_random, *[1] * (self.search.trials - self._at_random)):
            yield [self._ask(arm) for _ in range(count) for arm in self.arms]

    def _costs(self, arm: _Arm) -> list[tuple[float, ...]]:
        peers = (a for a in self.arms if (a.task, a.source.fold) == (arm.task, arm.source.fold))
        undefended = next(peer for peer in peers if peer.method == UNDEFENDED)
        best = max((found.accuracy for found in undefended.found if found), default=0)
        return [self.search.cost(arm.method, found, best) for found in arm.found]

    def tell(self, ledger: Ledger) -> None:
        told = len(self.arms[0].found)
        for arm in self.arms:
            for _, (entry, _), _ in arm.tried[told:]:
                summary = ledger.results[entry.encoding].summary
                attack = summary.get("validation_attacks", {}).get(entry.attribute)
                working = summary["status"] == "ok"
                arm.found.append(Found(summary["validation_accuracy"], attack) if working else None)
        for arm in self.arms:
            for (_, _, asked), cost in zip(arm.tried[told:], self._costs(arm)[told:], strict=True):
                if asked:
                    arm.study.tell(asked, SHORTFALL * min(cost[0], 1) + cost[1])

    def winners(self) -> Iterator[Planned]:
        for arm in (arm for arm in self.arms if arm.method in self.methods):
            costs = self._costs(arm)
            values = arm.tried[costs.index(min(costs))][0]
            for seed in self.params.run.seeds:
                model = self._model(arm, seed, values)
                entry, jobs = plan_model(self.params, arm.source, arm.task, arm.method, model)
                yield Planned(entry.model_copy(update={"tuned": values}), jobs)

    def run(self, measure: Callable[[list[Planned]], Ledger]) -> list[Planned]:
        """The winners' models and attacks, and then the trials, which are computed by now."""
        for trials in self.rounds():
            self.tell(measure(trials))
        return [*self.winners(), *(planned for arm in self.arms for _, planned, _ in arm.tried)]
