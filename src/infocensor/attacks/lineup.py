"""The one lineup of attackers: `attack` in params.yaml, whose shipped values audits use too."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from infocensor.attacks.attacker import Case, Mlps
from infocensor.attacks.auxiliary import train_auxiliary
from infocensor.attacks.classical import Classical, Likelihood, run_attackers
from infocensor.attacks.config import AttackSchedule, Grid, Setting
from infocensor.attacks.grid import Decensoring, Guesses
from infocensor.data.dataset import AttackRows, Dataset, Labels
from infocensor.leakage.mixture import observe
from infocensor.models.networks import Bag
from infocensor.models.release import GaussianRelease, Release
from infocensor.models.task import Task
from infocensor.support.defaults import shipped
from infocensor.support.plugins import Plugin
from infocensor.support.processes import side_by_side, usable_cores
from infocensor.support.runtime import default_device
from infocensor.support.spec import Spec
from infocensor.training.trainer import Schedule


class Lineup(Spec):
    grid: Grid = Grid()
    schedule: AttackSchedule = AttackSchedule()
    auxiliary_patience: PositiveInt | None = 3
    settings_per_job: PositiveInt = 8
    classical: tuple[Classical, ...] = ()
    extra: tuple[Plugin, ...] = ()


LINEUP = Lineup.model_validate(shipped()["attack"])
SCHEDULE = LINEUP.schedule
# De-censoring's auxiliary model and transformer, where no dataset gives its own.
AUXILIARY_SCHEDULE, TRANSFORMER = Schedule(weight_decay=0), (256,)
TEXT_NETWORK = Bag.model_validate(shipped()["train"]["twitter"]["auxiliary_network"])
ONE_SETTING = (Setting(dropout=0.1),)

Attempts = dict[str, Guesses]
Piece = Callable[[], Attempts]


def joined(parts: Iterable[Attempts]) -> Attempts:
    """By name, so that a tie does not depend on how the work was divided."""
    return dict(sorted((pair for part in parts for pair in part.items()), key=itemgetter(0)))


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
    ) -> Attempts:
        helper = None if features is None else Decensoring(features, TRANSFORMER)
        case = Case(releases, self.labels, self.rows, self.seed, settings, SCHEDULE, helper)
        return {f"{name} {s}": g for s, g in zip(settings, Mlps().attack(case), strict=True)}

    def classical(self, releases: Release, *names: str | Plugin) -> Attempts:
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
        grid = LINEUP.grid.settings()
        half = len(grid) // 2
        stacks = [grid[half:], grid[:half]] if half and usable_cores() > 1 else [grid]
        return [
            partial(self.classical, releases, *LINEUP.classical, *self.extra),
            *(partial(self.mlps, releases, settings) for settings in stacks),
        ]

    def everything(self, releases: Release) -> Attempts:
        return joined(side_by_side(self.pieces(releases)))

    def quick(self, releases: Release) -> Attempts:
        return self.mlps(releases, ONE_SETTING) | self.classical(
            releases, "logistic", "trees", "lookup", "quadratic"
        )

    def searching(self, releases: Release, *, bent: bool = False) -> Attempts:
        """The strongest few against embeddings. Only one that a network has `bent` needs all."""
        return self.classical(releases, "quadratic", "inversion", *["reading"] * bent)

    def screening(self, releases: Release, task: Task, *, bent: bool = False) -> Attempts:
        """The few that a candidate or a baseline of this task faces."""
        return self.quick(releases) if task.predicts else self.searching(releases, bent=bent)

    def with_inputs(
        self, releases: Release, inputs: Tensor, record: Any
    ) -> tuple[Attempts, Attempts]:
        """De-censoring attacks on the releases, and attacks on the model's raw input."""
        kind, size = record.inputs.kind, record.inputs.size
        data = Dataset(kind, inputs, size, self.labels, {"s": self.labels}, np.array([], str), {})
        features, guesses = train_auxiliary(
            data.to(default_device()),
            "s",
            self.rows,
            TEXT_NETWORK if kind == "tokens" else record.network.single(),
            AUXILIARY_SCHEDULE,
            patience=LINEUP.auxiliary_patience,
            seed=self.seed,
        )
        raw = {"encoder": guesses}
        raw |= (
            self.classical(Release(inputs), "logistic", "trees", "lookup")
            if kind == "vector"
            else {}
        )
        return self.mlps(releases, LINEUP.grid.settings(), "decensor", features), raw

    def repeated(self, mean: Tensor, scale: Tensor, count: int) -> Attempts:
        """From `count` releases of each record: their likelihood, average, and spread."""
        rng, pieces = (
            np.random.default_rng(self.seed),
            zip(mean.split(8192), scale.split(8192), strict=True),
        )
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
