"""Training candidate models and measuring them, without touching the test rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from infocensor.auditing.inputs import Options
from infocensor.data.dataset import Dataset, Labels
from infocensor.evaluation.cuts import cuts_of
from infocensor.evaluation.evaluator import Evaluator, search_rows
from infocensor.evaluation.joint import auditable_joint
from infocensor.evaluation.results import METRIC_NAMES, BudgetMetric, chance_level
from infocensor.evaluation.scoring import Predictions
from infocensor.evaluation.suites import SuiteName
from infocensor.leakage.certificate import Metric
from infocensor.leakage.neighbours import self_retrieval_recall
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.networks import Conv1d
from infocensor.models.networks.base import Architecture
from infocensor.models.release import Release, encode_all
from infocensor.models.search import Goal, Search, Trial
from infocensor.models.task import TASKS, Task
from infocensor.support.processes import parallel_map, usable_cores
from infocensor.support.randomness import seeded
from infocensor.support.spec import Spec, explained
from infocensor.training.trainer import History, Schedule, diverged, train

# Validation losses this close together count as tied.
LOSS_TIE = 0.01
# The search aims above the goal by this over the root of the rows, so that it holds on new rows.
ROOM = 0.6
# Likewise, it allows only this share of the self-retrieval failures that the goal allows.
LOST_SHARE = 0.2

Kind = type[Method[Any]]


@dataclass(frozen=True)
class SearchContext:
    """The rows, the network and the schedule that all candidates share."""

    data: Dataset
    task: Task
    network: Architecture
    schedule: Schedule
    options: Options
    _trained: dict[Any, Method[Any]] = field(default_factory=dict, init=False)
    # By attribute. What their attackers learn of the raw inputs serves every trial.
    _evaluators: dict[int, Evaluator] = field(default_factory=dict, init=False)

    @classmethod
    def tuned(cls, data: Dataset, options: Options, dim: int | None, epochs: int | None) -> Self:
        """Returns a context with the task's schedule that suits an undefended model best.

        An overfitted one would lower the score that a defence is held to.
        """
        task, given = TASKS[data.keeps].of(data), {"epochs": epochs} if epochs else {}
        schedules = (
            Schedule.model_validate(keys | given)
            for keys in task.schedules(len(data.rows("train")))
        )
        network = task.network(dim)
        if task.predicts and len(shape := data.shape or ()) == 2 and 2 * shape[0] <= shape[1]:
            network = Conv1d(dim=network.dim)
        contexts = [cls(data, task, network, schedule, options) for schedule in schedules]
        if len(contexts) == 1:
            return contexts[0]
        options.progress("choosing a schedule on undefended models")
        kind = METHODS["standard"]
        tried = parallel_map([partial(b._train, kind, kind.Config(), True) for b in contexts])
        losses = [math.inf if diverged(h) else h[-1]["validation_loss"] for _, h in tried]
        # Defences need steps to learn their noise, so a near tie goes to the longer schedule.
        best = next(at for at, loss in enumerate(losses) if loss <= min(losses) + LOSS_TIE)
        contexts[best]._trained[kind, kind.Config().model_dump_json()] = tried[best][0]
        return contexts[best]

    def _train(self, kind: Kind, config: Spec, validate: bool) -> tuple[Method[Any], History]:
        size = int(self.schedule.batch_size * kind.strategy().batch_factor)
        schedule = self.schedule.model_copy(update={"batch_size": size})
        base = self.base(kind, config)
        start, seed = (base.censor, base.head) if base else None, self.options.seed
        return train(
            kind, config, self.network, schedule, self.data, seed, base=start, validate=validate
        )

    def trained(self, kind: Kind, config: Spec) -> Method[Any]:
        """Returns the model with this config, and trains it the first time."""
        if (key := (kind, config.model_dump_json())) not in self._trained:
            self._trained[key], _ = self._train(kind, config, False)
        return self._trained[key]

    def base(self, kind: Kind, config: Spec) -> Method[Any] | None:
        """Returns the trained model that this method starts from, if it has one."""
        name = kind.base(config)
        return self.trained(METHODS[name], METHODS[name].Config()) if name else None

    @property
    def standard(self) -> Method[Any]:
        return self.trained(METHODS["standard"], METHODS["standard"].Config())

    def unprotected(self, inputs: Tensor) -> Release:
        """Returns what a client with no defence would send."""
        return encode_all(self.standard.censor, inputs) if self.task.predicts else Release(inputs)

    @cached_property
    def undefended(self) -> Trial:
        self.options.progress("attacking the undefended release")
        return self.trial(self.standard, self.unprotected(self.data.inputs), 0)

    @property
    def metrics(self) -> tuple[BudgetMetric, ...]:
        """Returns the metrics of a leak. The first is minimised, and a budget must hold in each."""
        return self.options.metrics[:1] if self.options.budget is None else self.options.metrics

    @staticmethod
    def accuracies(metrics: Sequence[BudgetMetric]) -> tuple[Metric, ...]:
        """Returns metrics that a method can aim at. Balanced accuracy stands in for exposure."""
        return tuple(dict.fromkeys("balanced" if m == "exposure" else m for m in metrics))

    def truth(self, rows: Tensor) -> Tensor:
        return self.task.truth(self.data.inputs[rows], self.data.target.codes[rows])

    def score(self, method: Method[Any], releases: Release) -> float:
        rows = self.data.rows("validation")
        return self.task.mean_score(method.head, releases, rows, self.truth(rows))

    def trial(
        self, method: Method[Any], releases: Release, strength: float, *, by_attack: bool = False
    ) -> Trial:
        """Scores one candidate on the validation rows, and measures its leak.

        Where there is a certificate, that estimates the leak, unless `by_attack` is set.
        """
        rows, task = self.data.rows("validation"), self.task
        status = task.status(
            releases, task.predict(method.head, releases, rows, 0), self.truth(rows)
        )
        if status == "diverged":
            return Trial(strength=strength, status=status)
        attributes = list(self.data.sensitive.values())
        if (joint := auditable_joint(attributes)) is not None:
            attributes.append(joint)
        # A budget must hold at the cuts between ordered classes too. They are in no average.
        averaged = len(attributes)
        if self.options.budget is not None:
            for labels in self.data.sensitive.values():
                attributes += [cut.labels(labels) for cut in cuts_of(labels)]
        by_attribute = [
            self._leaks(releases, method, self._evaluator(place, labels), by_attack=by_attack)
            for place, labels in enumerate(attributes)
        ]
        leaks, bounds, baselines, are_estimates = np.array(by_attribute).T
        return Trial(
            strength=strength,
            status=status,
            score=self.score(method, releases),
            leak=leaks[0, :averaged].mean(),
            is_estimate=bool(are_estimates[0, :averaged].all()),
            leak_bound=bounds[0, :averaged].mean(),
            blind=baselines[0, :averaged].mean(),
            excess=(bounds - baselines).max(),
            excess_in=METRIC_NAMES[self.metrics[(bounds - baselines).max(1).argmax()]],
        )

    def _evaluator(self, attribute: int, labels: Labels) -> Evaluator:
        """Returns an evaluator that learns from the training rows and tests on validation rows."""
        if attribute not in self._evaluators:
            data, seed = self.data, self.options.seed
            rng = np.random.default_rng(seed)
            self._evaluators[attribute] = Evaluator(
                labels,
                search_rows(data, labels, data.rows("train").numpy(), rng),
                data.people(),
                seed,
                self.options.threat_model,
                inputs=data.inputs,
                contents=data.row_contents(),
            )
        return self._evaluators[attribute]

    def screening_suite(self, method: Method[Any] | None = None) -> SuiteName:
        """Returns the suite that this candidate faces, or with None, that a baseline faces."""
        if self.task.predicts:
            return "screening"
        if method and method.has_steps(self.task) and method.uses_sensitive:
            return "non-linear screening" if method.trains_further else "embedding screening"
        return "embedding screening"

    def _leaks(
        self, releases: Release, method: Method[Any], evaluator: Evaluator, *, by_attack: bool
    ) -> list[tuple[float, float, float, bool]]:
        """Returns for each metric the leak, a bound on it, chance, and whether it is estimated."""
        aggregator, labels, rows = evaluator.aggregator, evaluator.labels, evaluator.rows.test
        resends = evaluator.threat_model.releases
        can_certify = (
            not (by_attack or aggregator.no_certificate(releases))
            and len(labels.codes[aggregator.sample(rows)].unique()) > 1
        )
        # A bound on several records is mostly vacuous, so there it only helps an attack's verdict.
        certificate_decides = can_certify and (method.promises_certificate or not aggregator.pools)

        @cache
        def attack_groups() -> list[Predictions]:
            """Returns groups of attackers. The strongest of the groups' headlines counts."""
            held = releases.averaged(resends, evaluator.seed).seen_with(evaluator.known_rows())
            if can_certify and not aggregator.pools:
                predictions = evaluator.attack("bayes", held)
            else:
                predictions = evaluator.attack(self.screening_suite(method), held)
            if not self.task.memorises:
                return [evaluator.by_person(predictions, held)]
            # The encoder has memorised the attackers' validation rows, so those cannot choose.
            groups = [aggregator.pooled({name: logits}) for name, logits in predictions.items()]
            return [group for group in (*groups, aggregator.summaries(held)) if group]

        def leak(metric: BudgetMetric) -> tuple[float, float]:
            ceiling = 1.0
            if can_certify and metric != "exposure":
                certificate = aggregator.certify(
                    releases, rows, metric=metric, releases=resends, max_rows=10_000
                )
                if certificate_decides:
                    return certificate.estimate, certificate.upper_bound
                ceiling = certificate.upper_bound
            attacks = (evaluator.headline(group, metric) for group in attack_groups())
            attack = max(attacks, key=lambda attack: attack.accuracy)
            return attack.accuracy, max(attack.accuracy, min(attack.high, ceiling))

        # A certificate counts each person once.
        majority = (aggregator.holding(1) if certificate_decides else aggregator).majority
        return [
            (
                *leak(m),
                chance_level(m, majority, len(labels.classes)),
                certificate_decides and m != "exposure",
            )
            for m in self.metrics
        ]

    def goal(
        self, min_score: float | None, max_loss: float | None, *, keeps_self_retrieval: bool
    ) -> Goal:
        """Returns the search's goal from the user's constraints, which are in percent."""
        budget = self.options.budget and self.options.budget / 100
        if (loss := self.task.usual_loss if max_loss is None else max_loss) is None:
            return Goal(
                min_score and min_score / 100,
                budget,
                self.task.min_found if keeps_self_retrieval else None,
            )
        return Goal(
            self.score(self.standard, self.unprotected(self.data.inputs)) - loss / 100, budget
        )


class HyperparameterSearch(Search):
    """Trains and measures one method's candidates. A `fixed` key applies if the method has it."""

    def __init__(
        self,
        context: SearchContext,
        name: str,
        kind: Kind,
        goal: Goal = Goal(None, None),  # noqa: B008 (a tuple)
        fixed: Mapping[str, Any] = {},
    ) -> None:
        self.context, self.name, self.kind, self.goal = context, name, kind, goal
        self.strategy = kind.strategy()
        self.fixed = {
            k: v for k, v in fixed.items() if v is not None and k in kind.Config.model_fields
        }
        self.most_trials, rows = context.task.most_trials, len(context.data.rows("validation"))
        self.aim = (goal.min_score or 0) + ROOM / math.sqrt(rows or 1)
        self.aimed_at = context.accuracies(context.metrics)
        self._tried: dict[str, tuple[Spec, Trial]] = {}
        self._ready: dict[str, tuple[Spec, Trial]] = {}

    @property
    def trials(self) -> list[Trial]:
        return [trial for _, trial in self._tried.values()]

    def undefended(self) -> Trial:
        return self.context.undefended

    def config(self, strength: float, **keys: Any) -> Spec:
        with explained(f"{self.name} at strength {strength:g}"):
            config = self.strategy.at_strength(strength)
        usual = self.strategy.usual_keys(len(self.context.data.rows("train")), self.aimed_at)
        return config.model_copy(update={**usual, **self.fixed, **keys})

    def method(self, config: Spec) -> Method[Any]:
        """Returns a candidate's model. Those that differ only in `late_keys` share one training."""
        usual = {key: type(config).model_fields[key].default for key in self.strategy.late_keys}
        method = self.context.trained(self.kind, config.model_copy(update=usual))
        if usual:
            method.adjust(config)
        return method

    def method_of(self, trial: Trial) -> Method[Any]:
        return self.method(next(config for config, tried in self._tried.values() if tried is trial))

    def shortcut(self, config: Spec) -> tuple[Method[Any], Callable[[float], Release]] | None:
        context = self.context
        if (base := context.base(self.kind, config)) is None:
            return None
        make = partial(
            self.strategy.shortcut, base, context.data, context.options.seed, self.aimed_at
        )
        release = context.data.remembered(("shortcut", self.kind), make)
        return (base, release) if release else None

    def attempt(self, strength: float) -> Trial:
        return self.strategy.attempt(self, strength)

    def anticipate(self, *strengths: float) -> None:
        def ahead(strength: float) -> tuple[Any, Any]:
            apart = HyperparameterSearch(self.context, self.name, self.kind, self.goal, self.fixed)
            apart.attempt(strength)
            return apart._tried, self.context._trained

        if (cores := usable_cores()) > 1:
            for tried, trained in parallel_map([partial(ahead, s) for s in strengths[:cores]]):
                self._ready |= tried
                self.context._trained.update(trained | self.context._trained)

    def measure(self, strength: float, **keys: Any) -> Trial:
        config = self.config(strength, **keys)
        if (key := config.model_dump_json()) in self._ready:
            self._tried.setdefault(key, self._ready[key])
        if key not in self._tried:
            if found := self.shortcut(config):
                method, releases = found[0], found[1](strength)
            else:
                shown = "".join(f", {name} {value:g}" for name, value in keys.items())
                self.context.options.progress(f"trying {self.name} at strength {strength:g}{shown}")
                method = self.method(config)
                releases = encode_all(method.censor, self.context.data.inputs)
            described: dict[str, Any] = {"method": self.name, "width": method.censor.dim}
            described |= {"noise": getattr(config, "noise", None)}
            described |= {"centroids": len(getattr(method.censor, "centroids", ())) or None}
            trial = self.context.trial(method, releases, strength)
            if trial.status == "ok" and not self.keeps_self_retrieval(strength, **keys):
                described["status"] = "unfindable"
            self._tried[key] = config, trial.model_copy(update=described)
        return self._tried[key][1]

    def score(self, strength: float, **keys: Any) -> float:
        context, method = self.context, self.method(self.config(strength, **keys))
        rows = context.data.rows("validation")
        releases = encode_all(method.censor, context.data.inputs[rows])
        every = torch.arange(len(rows))
        return context.task.mean_score(method.head, releases, every, context.truth(rows))

    def keeps_self_retrieval(self, strength: float, **keys: Any) -> bool:
        if self.goal.min_found is None:
            return True
        inputs = self.context.data.inputs[self.context.data.rows("validation")]
        releases = encode_all(self.method(self.config(strength, **keys)).censor, inputs)
        with seeded("findable"):
            lost = 1 - self_retrieval_recall(inputs, releases.once(), releases.once())
        return lost <= LOST_SHARE * (1 - self.goal.min_found)

    def keeping(self, score: float) -> float:
        return self.strategy.strength_keeping(self, score)
