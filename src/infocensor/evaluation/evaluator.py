"""The evaluation of releases against one attribute: plan the attacks, run them, score them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from infocensor.attacks.attacker import Case, Decensoring, Logits
from infocensor.attacks.counts import counts_suffice
from infocensor.data.dataset import AttackRows, Dataset, Labels
from infocensor.data.membership import row_hashes
from infocensor.data.splits import ATTACKER_VALIDATION_SHARE, stratified_parts
from infocensor.evaluation.aggregation import PersonAggregator
from infocensor.evaluation.exposure import exposures
from infocensor.evaluation.results import Attack, BudgetMetric, exposure_attack
from infocensor.evaluation.scoring import Predictions, Scorer
from infocensor.evaluation.suites import SUITES, SuiteName
from infocensor.evaluation.tasks import AttackTask, plan, run
from infocensor.evaluation.threat_model import ThreatModel
from infocensor.models.release import Release
from infocensor.support.plugins import Plugin
from infocensor.support.processes import parallel_map


def merged(parts: Iterable[Predictions]) -> Predictions:
    """Returns all predictions in the order of their names.

    A tie between attackers then does not depend on how the work was divided.
    """
    together = {name: logits for part in parts for name, logits in part.items()}
    return {name: together[name] for name in sorted(together)}


def is_blank(releases: Release) -> bool:
    """Returns whether all releases are zero, as a rotated record is to a server that has one."""
    return not releases.noisy and not releases.mean.any()


def score(scorer: Scorer, predictions: Mapping[str, Logits], metric: BudgetMetric) -> Attack:
    """Returns the headline attack in any metric that a budget can be in."""
    if metric == "exposure":
        return exposure_attack(exposures(scorer, predictions))
    return scorer.headline(predictions, metric)


@dataclass(frozen=True)
class Evaluator:
    """Attacks any releases of one table's rows, for one attribute and under one threat model.

    Attributes:
        people: Each row's person, as a number.
        inputs: Each row's vector before censoring, for the attackers that invert the encoder.
        contents: Each row's content, if keyed noise shows which of a person's records are equal.
        baseline_rows: The rows whose majority class is the baseline. By default, the test rows.
        plugins: The user's attackers, which join the full suite.
    """

    labels: Labels
    rows: AttackRows
    people: NDArray[np.intp]
    seed: int
    threat_model: ThreatModel = field(default_factory=ThreatModel)
    confidence: float = 0.95
    inputs: Tensor | None = None
    contents: Tensor | None = None
    baseline_rows: Tensor | None = None
    plugins: tuple[Plugin, ...] = ()
    # What attackers have learnt from `inputs`. It serves for any releases of these rows.
    _learnt: dict[str, Any] = field(default_factory=dict, init=False)

    @cached_property
    def aggregator(self) -> PersonAggregator:
        """Returns what combines a person's records, as far as the threat model links them."""
        records, hashes = self.threat_model.records, None
        if records is not None:
            records = min(records, int(np.bincount(self.people).max()))
            hashes = None if self.contents is None else row_hashes(self.contents)
        by_row = Scorer(self.labels, self.rows, self.people, self.confidence)
        baseline_rows = self.rows.test if self.baseline_rows is None else self.baseline_rows
        return PersonAggregator(by_row, records, self.seed, baseline_rows, hashes)

    @property
    def adversary(self) -> ThreatModel:
        """Returns the threat model, with no more records than any person has."""
        return replace(self.threat_model, records=self.aggregator.records)

    def case(self, releases: Release) -> Case:
        """Returns what an attacker is given. All attackers see one sample of a noisy release."""
        return Case(
            releases.averaged(1, self.seed),
            self.labels,
            self.rows,
            self.seed,
            raw=self.inputs,
            learnt=self._learnt,
        )

    def planned(
        self, name: SuiteName, releases: Release, decensoring: Decensoring | None = None
    ) -> list[Callable[[], Predictions]]:
        """Returns a function for each task of the suite, which runs it and gives its logits."""
        suite = SUITES[name]
        if name == "full":
            suite = replace(suite, plugins=self.plugins)
        case = replace(self.case(releases), schedule=suite.schedule, decensoring=decensoring)
        tasks = plan(suite, type(releases), has_input_vectors=self.inputs is not None)
        lookup = AttackTask(suite.schedule, classical=("lookup",))
        if is_blank(releases):
            tasks = [lookup]
        elif counts_suffice(case):
            tasks = [lookup, *(task for task in tasks if task.plugin)]
        return [partial(_named_logits, task, case) for task in tasks]

    def attack(
        self, name: SuiteName, releases: Release, decensoring: Decensoring | None = None
    ) -> Predictions:
        """Runs a suite against single records, and returns each attacker's logits."""
        tasks = self.planned(name, releases, decensoring)
        # A fork would lose what the attackers learn of the inputs, which a search reuses.
        return merged(parallel_map(tasks) if name == "full" else (task() for task in tasks))

    def by_person(self, predictions: Predictions, releases: Release) -> Predictions:
        """Returns attacks on single records as attacks on people, and adds those on summaries."""
        aggregator = self.aggregator
        return aggregator.with_summaries(
            aggregator.pooled(predictions), aggregator.summaries(releases)
        )

    def headline(self, predictions: Predictions, metric: BudgetMetric = "accuracy") -> Attack:
        """Returns the headline attack among predictions that `by_person` gave."""
        return score(self.aggregator.scorer, predictions, metric)

    def evaluate(
        self, name: SuiteName, releases: Release, metrics: Iterable[BudgetMetric]
    ) -> list[Attack]:
        """Runs a suite, and returns its headline attack in each metric."""
        predictions = self.by_person(self.attack(name, releases), releases)
        return [self.headline(predictions, metric) for metric in metrics]

    def known_rows(self) -> Tensor:
        """Returns the rows whose texts the adversary knows to be in every account."""
        return self.threat_model.known_rows(self.rows, self.seed)


def _named_logits(task: AttackTask, case: Case) -> Predictions:
    output = run(task, case)
    prefix = "mlp" if case.decensoring is None else "decensor"
    by_setting = {f"{prefix} {setting}": logits for setting, logits in output.by_setting.items()}
    return by_setting | output.by_name


def search_rows(
    data: Dataset, labels: Labels, known: NDArray[np.int64], rng: np.random.Generator
) -> AttackRows:
    """Returns the attacker's rows in a hyperparameter search, which must not touch the test rows.

    It trains and validates on the `known` rows, and is tested on the dataset's validation rows.
    """
    shares = [ATTACKER_VALIDATION_SHARE]
    validation, train = stratified_parts(known, labels.codes.numpy(), data.people(), shares, rng)
    return AttackRows(train, validation, data.rows("validation"))
