"""The attack suites: which attackers run, and under which schedule."""

from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from infocensor.attacks.attacker import AttackSchedule, Grid, Setting
from infocensor.attacks.classical import Classical
from infocensor.support.plugins import Plugin
from infocensor.support.settings import shipped
from infocensor.support.spec import Spec


@dataclass(frozen=True)
class AttackSuite:
    """A set of attackers: the paper's MLP under some settings, ours by name, and the user's."""

    schedule: AttackSchedule
    settings: tuple[Setting, ...] = ()
    classical: tuple[Classical, ...] = ()
    plugins: tuple[Plugin, ...] = ()


class AttackParams(Spec):
    """The `attack` section of params.yaml. Audits use its shipped values."""

    # The settings of the paper's two attacks. Every combination runs.
    grid: Grid = Grid()
    # How those attackers are trained.
    schedule: AttackSchedule = AttackSchedule()
    # The auxiliary model stops after this many epochs with no gain.
    auxiliary_patience: PositiveInt | None = 3
    # How many settings share a job. With 1, each is a Prefect task of its own.
    settings_per_job: PositiveInt = 8
    # The other attackers to run.
    classical: tuple[Classical, ...] = ()
    # Your own attackers, each as path/to/file.py:Class.
    extra: tuple[Plugin, ...] = ()

    def suite(self) -> AttackSuite:
        return AttackSuite(self.schedule, self.grid.settings(), self.classical, self.extra)


SuiteName = Literal[
    "full",
    "grid",
    "screening",
    "classical screening",
    "one mlp",
    "embedding screening",
    "non-linear screening",
    "inversion",
    "bayes",
    "cut",
    "tuning",
]

SHIPPED = AttackParams.model_validate(shipped()["attack"])
_SCHEDULE = SHIPPED.schedule
_ONE_SETTING = (Setting(dropout=0.1),)
_FAST = ("logistic", "linear", "trees", "lookup", "quadratic", "statistics", "combined")
_ON_EMBEDDINGS = ("quadratic", "statistics", "inversion")

SUITES: dict[SuiteName, AttackSuite] = {
    # Every verdict and every published attack rests on this one.
    "full": SHIPPED.suite(),
    # The paper's eight settings alone, for de-censoring.
    "grid": AttackSuite(_SCHEDULE, SHIPPED.grid.settings()),
    # For the candidates of `fit`, for its baselines, and for an audit's comparisons.
    "screening": AttackSuite(_SCHEDULE, _ONE_SETTING, _FAST),
    "classical screening": AttackSuite(_SCHEDULE, classical=_FAST),
    "one mlp": AttackSuite(_SCHEDULE, _ONE_SETTING),
    # With no target, these are the strongest. Only a non-linear encoder needs distillation too.
    "embedding screening": AttackSuite(_SCHEDULE, classical=_ON_EMBEDDINGS),
    "non-linear screening": AttackSuite(_SCHEDULE, classical=(*_ON_EMBEDDINGS, "reading")),
    "inversion": AttackSuite(_SCHEDULE, classical=("inversion",)),
    # Near the best possible against a release that has a certificate.
    "bayes": AttackSuite(_SCHEDULE, classical=("likelihood", "lookup")),
    # For the two sides of a cut between ordered classes.
    "cut": AttackSuite(_SCHEDULE, classical=("linear", "trees")),
    # Every model of a sweep's search faces this one, so it is light.
    "tuning": AttackSuite(
        AttackSchedule(hidden=(64, 64), epochs=10, patience=1, patience_steps=50),
        _ONE_SETTING,
        ("logistic", "quadratic", "lookup"),
    ),
}
