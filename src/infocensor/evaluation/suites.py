"""The one lineup of attackers: `attack` in params.yaml, whose shipped values audits use too."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from infocensor.attacks.attacker import AttackSchedule, Case, Decensoring, Grid, Logits, Setting
from infocensor.attacks.classical import ATTACKERS, Classical, Likelihood, run_attackers
from infocensor.attacks.counts import counts_suffice
from infocensor.attacks.grid import Mlps
from infocensor.attacks.stopping import Curve
from infocensor.data.dataset import AttackRows, Dataset, Labels
from infocensor.leakage.certificate import observe
from infocensor.models.methods.standard import StandardConfig
from infocensor.models.networks import Bag
from infocensor.models.networks.base import Architecture
from infocensor.models.release import GaussianRelease, Release
from infocensor.models.task import Task
from infocensor.support.plugins import Plugin
from infocensor.support.processes import parallel_map
from infocensor.support.runtime import default_device, on_device
from infocensor.support.settings import shipped
from infocensor.support.spec import Spec
from infocensor.training.trainer import Schedule, build_method, train_epochs


@on_device()
def train_auxiliary(
    data: Dataset,
    attribute: str,
    rows: AttackRows,
    network: Architecture,
    schedule: Schedule,
    *,
    patience: int | None,
    seed: int,
) -> tuple[Tensor, Logits]:
    """Its features, and its own guesses, which are an attack on the raw input.

    The features are zero on the scored rows, whose inputs a de-censoring attacker never sees.
    """
    data = data.to(default_device())
    revealing = replace(data, target=data.sensitive[attribute], sensitive={}, keeps="classes")
    method = build_method("standard", StandardConfig(), network.single(), schedule, revealing, seed)
    best, curve = None, Curve()
    for metrics in train_epochs(
        method, revealing, schedule, rows=rows.train, validation=rows.validation, seed=seed
    ):
        if patience is None or not len(rows.validation):
            continue
        if metrics["validation_loss"] < curve.lowest:
            best = copy.deepcopy(method.state_dict())
        curve.add(len(curve.steps) + 1, metrics["validation_loss"])
        if not curve.is_improving(patience, 0.0):
            break
    if best is not None:
        method.load_state_dict(best)
    method.eval()
    with torch.no_grad():
        batches = data.batches(torch.arange(len(data)).split(256))
        features = torch.cat([method.censor(inputs) for inputs, _ in batches])
        scores = method.head(features).cpu()
    features[rows.test] = 0
    return features, Logits(
        scores[rows.validation],
        scores[rows.test],
        len(curve.steps) or schedule.epochs,
        curve.losses,
    )


class AttackTask(NamedTuple):
    """Attackers that make one piece of work: MLPs under some settings, or else these others."""

    settings: tuple[Setting, ...] = ()
    named: tuple[Classical, ...] = ()
    plugin: Plugin | None = None
    # In a race: the settings of the earlier pieces, whose best result these must beat.
    races: tuple[tuple[Setting, ...], ...] = ()


class AttackSuite(Spec):
    grid: Grid = Grid()
    schedule: AttackSchedule = AttackSchedule()
    auxiliary_patience: PositiveInt | None = 3
    settings_per_job: PositiveInt = 8
    classical: tuple[Classical, ...] = ()
    extra: tuple[Plugin, ...] = ()

    def attack_tasks(self, *, inverting: bool) -> list[AttackTask]:
        """Divides the attackers into pieces of work, for the pipeline and for audits.

        `inverting` adds the attackers that learn to recover a row's input vector from its release.
        """
        grid, size = self.grid.settings(), self.settings_per_job

        def divided(settings: tuple[Setting, ...]) -> tuple[tuple[Setting, ...], ...]:
            return tuple(settings[at : at + size] for at in range(0, len(settings), size))

        stacks = [AttackTask(settings) for settings in divided(grid)]
        if self.schedule.race and len(stacks) > 1:
            fast = divided(tuple(s for s in grid if s.lr == max(self.grid.lr)))
            slow = divided(tuple(s for s in grid if s.lr < max(self.grid.lr)))
            stacks = [
                *map(AttackTask, fast),
                *(AttackTask(settings, races=fast) for settings in slow),
            ]
        on_gpu = tuple(name for name in self.classical if ATTACKERS[name].uses_gpu)
        on_cpu = tuple(name for name in self.classical if name not in on_gpu)
        others = [AttackTask(named=on_cpu)] if self.classical else []
        if on_gpu and inverting:
            others.append(AttackTask(named=on_gpu))
        return [*stacks, *others, *(AttackTask(plugin=plugin) for plugin in self.extra)]


FULL_SUITE = AttackSuite.model_validate(shipped()["attack"])
SCHEDULE = FULL_SUITE.schedule
# De-censoring's auxiliary model and transformer, where no dataset gives its own.
AUXILIARY_SCHEDULE, TRANSFORMER = Schedule(weight_decay=0), (256,)
TEXT_NETWORK = Bag.model_validate(shipped()["train"]["twitter"]["auxiliary_network"])
ONE_SETTING = (Setting(dropout=0.1),)
QUICK = ("logistic", "linear", "trees", "lookup", "quadratic", "statistics")

Predictions = dict[str, Logits]
Piece = Callable[[], Predictions]


def joined(parts: Iterable[Predictions]) -> Predictions:
    """By name, so that a tie does not depend on how the work was divided."""
    return dict(sorted((pair for part in parts for pair in part.items()), key=itemgetter(0)))


def _is_blank(releases: Release) -> bool:
    """As a turned record is, to a server that knows no other."""
    return not releases.noisy and not releases.mean.any()


@dataclass(frozen=True)
class Attackers:
    """The shipped lineup, and any `extra` attackers, against one attribute."""

    labels: Labels
    rows: AttackRows
    seed: int
    extra: tuple[Plugin, ...] = ()
    # As in `Case`.
    raw: Tensor | None = None
    learnt: dict[str, Any] = field(default_factory=dict, init=False)

    def mlps(
        self,
        releases: Release,
        settings: tuple[Setting, ...],
        name: str = "mlp",
        features: Tensor | None = None,
    ) -> Predictions:
        helper = None if features is None else Decensoring(features, TRANSFORMER)
        case = Case(releases, self.labels, self.rows, self.seed, settings, SCHEDULE, helper)
        if counts_suffice(case):
            return run_attackers(case, ["lookup"])
        return {f"{name} {s}": g for s, g in zip(settings, Mlps().attack(case), strict=True)}

    def classical(self, releases: Release, *names: str | Plugin) -> Predictions:
        case = Case(
            releases,
            self.labels,
            self.rows,
            self.seed,
            schedule=SCHEDULE,
            raw=self.raw,
            learnt=self.learnt,
        )
        return run_attackers(case, names)

    def pieces(self, releases: Release) -> list[Piece]:
        """All of them, as work that can run side by side."""
        if _is_blank(releases):
            return [partial(self.classical, releases, "lookup")]
        whole_grid = len(FULL_SUITE.grid.settings())
        lineup = FULL_SUITE.model_copy(update={"extra": self.extra, "settings_per_job": whole_grid})
        return [
            partial(self.mlps, releases, attack_task.settings)
            if attack_task.settings
            else partial(
                self.classical, releases, *attack_task.named, *filter(None, [attack_task.plugin])
            )
            for attack_task in lineup.attack_tasks(inverting=self.raw is not None)
        ]

    def everything(self, releases: Release) -> Predictions:
        return joined(parallel_map(self.pieces(releases)))

    def quick(self, releases: Release) -> Predictions:
        return self.mlps(releases, ONE_SETTING) | self.classical(releases, *QUICK)

    def searching(self, releases: Release, *, non_linear: bool = False) -> Predictions:
        """Runs the attackers that screen embeddings. Non-linear encoders also face distillation."""
        return self.classical(
            releases, "quadratic", "statistics", "inversion", *["reading"] * non_linear
        )

    def screening(self, releases: Release, task: Task, *, non_linear: bool = False) -> Predictions:
        """The few that a candidate or a baseline of this task faces."""
        if _is_blank(releases):
            return self.classical(releases, "lookup")
        return (
            self.quick(releases)
            if task.predicts
            else self.searching(releases, non_linear=non_linear)
        )

    def with_inputs(
        self, releases: Release, inputs: Tensor, record: Any
    ) -> tuple[Predictions, Predictions]:
        """De-censoring attacks on the releases, and attacks on the model's raw input."""
        kind, size = record.inputs.kind, record.inputs.size
        data = Dataset(kind, inputs, size, self.labels, {"s": self.labels}, np.array([], str), {})
        features, logits = train_auxiliary(
            data,
            "s",
            self.rows,
            TEXT_NETWORK if kind == "tokens" else record.network.single(),
            AUXILIARY_SCHEDULE,
            patience=FULL_SUITE.auxiliary_patience,
            seed=self.seed,
        )
        raw = {"encoder": logits}
        raw |= self.classical(Release(inputs), *QUICK) if kind == "vector" else {}
        if kind == "vector" and self.raw is not None and not record.task.predicts:
            # Here the raw input is the undefended release, which must face what the baselines do.
            raw |= self.classical(Release(inputs), "inversion")
        if _is_blank(releases):
            return {}, raw
        return self.mlps(releases, FULL_SUITE.grid.settings(), "decensor", features), raw

    def repeated(self, mean: Tensor, scale: Tensor, count: int) -> Predictions:
        """From `count` releases of each record: their likelihood, average, and spread."""
        rng = np.random.default_rng(self.seed)
        pieces = zip(mean.split(8192), scale.split(8192), strict=True)
        parts = (observe(*piece, count, rng) for piece in pieces)
        both = [
            torch.cat([p.origin + p.offset, p.spread.clamp_min(1e-60).log()], 1).float()
            for p in parts
        ]
        single = GaussianRelease(mean, scale)
        case = Case(single, self.labels, self.rows, self.seed)
        return (
            {"likelihood": Likelihood(repeats=count).attack(case)[0]}
            | self.mlps(single.averaged(count), ONE_SETTING, "mlp on the average")
            | self.mlps(Release(torch.cat(both)), ONE_SETTING, "mlp on average and spread")
        )
