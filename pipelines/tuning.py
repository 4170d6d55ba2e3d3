"""A sweep's hyperparameter search: equal trials for each method, scored on validation rows.

Each fold has its own search, since one fold's validation people are another's test people. A search
keeps no state: its sampler is seeded and its trials are cached jobs, so running it again resumes
it.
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
# In the sampler's objective, each point of accuracy below the required level costs as much as this
# many points of attack accuracy.
SHORTFALL_PENALTY = 10


Range = tuple[float, float]


class TrialMetrics(NamedTuple):
    """A trial's task accuracy and its best attacker's accuracy, both on the validation rows."""

    accuracy: float
    attack: float


class Search(Spec):
    """The `search` section of a sweep's file."""

    # The number of trials for each method, task and fold.
    trials: int = Field(default=8, ge=1, le=1000)
    # The winner leaks least within `within`, or has the best gap between accuracy and attack.
    select: Literal["least_leak", "best_gap"] = "least_leak"
    # The accuracy that `least_leak` may give up, in points below the undefended model's best.
    within: NonNegativeFloat = 2.0
    # The seed of the sampler.
    seed: NonNegativeInt = 0
    # Ranges by method and key. They replace those that the method declares for the same keys.
    ranges: dict[str, dict[str, Range]] = {}

    def cost(
        self, method: str, metrics: TrialMetrics | None, undefended_accuracy: float
    ) -> tuple[float, ...]:
        """Returns a trial's sort key. The trial with the smallest one wins.

        The first element says how far the accuracy falls short of the required level, and the
        second is the objective. A model that collapsed or diverged has no metrics, and comes last.
        """
        if metrics is None:
            return math.inf, 0, 0
        if method == UNDEFENDED:
            return 0, -metrics.accuracy, 0
        if self.select == "best_gap":
            return 0, metrics.attack - metrics.accuracy, 0
        shortfall = max(0, undefended_accuracy - self.within / 100 - metrics.accuracy)
        return shortfall, metrics.attack, -metrics.accuracy

    def describe(self) -> str:
        """Returns the report's description of how the models were tuned."""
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
    # Optuna's distribution for each searched key.
    ranges: Mapping[str, Any]
    # The value of each searched key in params.yaml, which the first trial uses.
    configured: Mapping[str, Any]
    study: Any
    # Each trial's changed keys, its jobs, and its Optuna trial, which is None for the first.
    trials: list[tuple[dict[str, Any], Planned, Any]] = field(default_factory=list)
    # The metrics of each finished trial. A model that collapsed or diverged has None.
    metrics: list[TrialMetrics | None] = field(default_factory=list)


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted keys, such as `schedule.lr`, into nested dictionaries."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        block, _, name = key.rpartition(".")
        if block:
            changes.setdefault(block, {})[name] = value
        else:
            changes[name] = value
    return changes


class Tuning:
    """Runs a search for each task, method and fold.

    The undefended method is always searched, because its accuracy is the others' reference.
    """

    def __init__(
        self, search: Search, params: Params, folds: Mapping[str, Sequence[Source]]
    ) -> None:
        self.search, self.params = search, params
        run = params.run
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
        """Checks a method's ranges, and starts its Optuna study for this task and fold."""
        import optuna  # Slow to import.
        from optuna.distributions import FloatDistribution, IntDistribution

        if not self.params.preprocess[source.data.name].split.validation:
            raise InputError(
                "A search needs validation rows. Set "
                f"preprocess.{source.data.name}.split.validation above 0."
            )
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        declared = (
            method_class(method, self.params.plugin(method))
            .strategy()
            .sweep_ranges(TASKS[source.record.keeps])
        )
        seed = derive_seed(self.search.seed, task, method, source.fold) % 2**32
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=self._first_round_trials - 1, seed=seed
        )
        network, schedule = self.params.training(method, task)
        current = {f"schedule.{key}": value for key, value in schedule} | {"dim": network.dim}
        current |= self.params.recipe(method, task).config.model_dump()
        numeric_types = {
            key: type(value) for key, value in current.items() if type(value) in (int, float)
        }
        ranges = {}
        for key, (low, high) in (declared | self.search.ranges.get(method, {})).items():
            if key not in numeric_types or low > high:
                raise InputError(
                    f"The range of {method}'s '{key}' must be [low, high], for a key that is a "
                    f"number. {suggest(key, numeric_types)}"
                )
            distribution = IntDistribution if numeric_types[key] is int else FloatDistribution
            ranges[key] = distribution(
                numeric_types[key](low), numeric_types[key](high), log=low > 0
            )
        configured = {key: current[key] for key in ranges}
        return _Arm(task, method, source, ranges, configured, optuna.create_study(sampler=sampler))

    @property
    def _first_round_trials(self) -> int:
        """The number of trials that need no earlier results: the configured and the random."""
        return math.ceil(self.search.trials / 2)

    def _ask(self, arm: _Arm) -> Planned:
        """Plans an arm's next trial. The first is as configured, and Optuna draws the rest.

        Drawn floats are rounded to three significant digits.
        """
        trial = arm.study.ask(arm.ranges) if arm.trials else None
        sampled = trial.params if trial else {}
        values = {
            key: value if isinstance(value, int) else float(f"{value:.3g}")
            for key, value in sampled.items()
        }
        with explained(f"The search's ranges for {arm.method}"):
            model = self._model(arm, self.params.run.seeds[0], values)
        job = EncodeJob(model=model, trial=True)
        entry = entry_of(self.params, arm.source, arm.task, arm.method, job)
        variant = {"trial": len(arm.trials) + 1, **arm.configured, **values}
        planned = Planned(entry.model_copy(update={"study": "search", "variant": variant}), [job])
        arm.trials.append((values, planned, trial))
        return planned

    def _model(self, arm: _Arm, seed: int, values: Mapping[str, Any]) -> Any:
        """Returns the job that trains the arm's method with this seed and these values."""
        return model_job(self.params, arm.source.data, arm.task, arm.method, seed, _nested(values))

    def rounds(self) -> Iterator[list[Planned]]:
        """Yields lists of trials that can run at the same time.

        Call `tell` with each round's results before you take the next round.
        """
        yield [self._ask(arm) for _ in range(self._first_round_trials) for arm in self.arms]
        for _ in range(self.search.trials - self._first_round_trials):
            yield [self._ask(arm) for arm in self.arms]

    def _costs(self, arm: _Arm) -> list[tuple[float, ...]]:
        """Returns the sort key of each of the arm's finished trials."""
        peers = (a for a in self.arms if (a.task, a.source.fold) == (arm.task, arm.source.fold))
        undefended = next(peer for peer in peers if peer.method == UNDEFENDED)
        best = max((metrics.accuracy for metrics in undefended.metrics if metrics), default=0)
        return [self.search.cost(arm.method, metrics, best) for metrics in arm.metrics]

    def tell(self, ledger: Ledger) -> None:
        """Records the metrics of the latest round's trials, and reports their costs to Optuna."""
        done = len(self.arms[0].metrics)
        for arm in self.arms:
            for _, (entry, _), _ in arm.trials[done:]:
                summary = ledger.results[entry.encoding].summary
                attack = summary.get("validation_attacks", {}).get(entry.attribute)
                if summary["status"] == "ok":
                    arm.metrics.append(TrialMetrics(summary["validation_accuracy"], attack))
                else:
                    arm.metrics.append(None)
        # Costs depend on the undefended model's accuracy, so all metrics are recorded first.
        for arm in self.arms:
            for (_, _, trial), cost in zip(arm.trials[done:], self._costs(arm)[done:], strict=True):
                if trial:
                    arm.study.tell(trial, SHORTFALL_PENALTY * min(cost[0], 1) + cost[1])

    def winners(self) -> Iterator[Planned]:
        """Yields the full plan of each listed method's best trial, for every fold and seed."""
        for arm in self.arms:
            if arm.method not in self.methods:
                continue
            costs = self._costs(arm)
            values = arm.trials[costs.index(min(costs))][0]
            for seed in self.params.run.seeds:
                model = self._model(arm, seed, values)
                entry, jobs = plan_model(self.params, arm.source, arm.task, arm.method, model)
                yield Planned(entry.model_copy(update={"tuned": values}), jobs)

    def run(self, measure: Callable[[list[Planned]], Ledger]) -> list[Planned]:
        """Runs all rounds through `measure`. Returns the winners' plans, followed by the trials'.

        The trials are computed by then, but the winners' attacks are not.
        """
        for trials in self.rounds():
            self.tell(measure(trials))
        return [*self.winners(), *(planned for arm in self.arms for _, planned, _ in arm.trials)]
