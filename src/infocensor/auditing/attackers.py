"""The attackers that an audit sends against one attribute."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from infocensor.attacks.auxiliary import train_auxiliary
from infocensor.attacks.classical import (
    Classical,
    classical_attacks,
    likelihood_attack,
    lookup_attack,
)
from infocensor.attacks.config import AttackSchedule, Grid, Setting
from infocensor.attacks.grid import Decensoring, Guesses, attack_grid
from infocensor.attacks.releases import Intercepted, Releases
from infocensor.data.dataset import AttackRows, Dataset, Labels
from infocensor.mixture import observe
from infocensor.model_files import ModelRecord
from infocensor.runtime import default_device
from infocensor.training import Schedule

SCHEDULE = AttackSchedule(epochs=100, patience=3, patience_steps=300)
AUXILIARY_SCHEDULE = Schedule(epochs=30, weight_decay=0)
ONE_SETTING = (Setting(dropout=0.1),)

Attempts = dict[str, Guesses]


@dataclass(frozen=True)
class Attackers:
    labels: Labels
    rows: AttackRows
    seed: int

    def mlps(
        self,
        releases: Releases,
        settings: tuple[Setting, ...],
        name: str = "mlp",
        features: Tensor | None = None,
    ) -> Attempts:
        device = default_device()
        found = attack_grid(
            releases.to(device),
            self.labels.to(device),
            self.rows,
            settings,
            SCHEDULE,
            seed=self.seed,
            decensoring=None if features is None else Decensoring(features.to(device), (256,)),
        )
        return {f"{name} {setting}": g for setting, g in zip(settings, found, strict=True)}

    def classical(self, releases: Releases, *names: Classical) -> Attempts:
        found = classical_attacks(releases, self.labels, self.rows, names, seed=self.seed)
        if isinstance(releases, Intercepted):
            found["lookup"] = lookup_attack(releases.sent, self.labels, self.rows)
        elif releases.scale is None:
            found["lookup"] = lookup_attack(releases.mean, self.labels, self.rows)
        return found

    def everything(self, releases: Releases) -> Attempts:
        return self.mlps(releases, Grid().settings()) | self.classical(
            releases, *get_args(Classical)
        )

    def quick(self, releases: Releases) -> Attempts:
        return self.mlps(releases, ONE_SETTING) | self.classical(releases, "logistic", "trees")

    def with_inputs(
        self, releases: Releases, inputs: Tensor, record: ModelRecord
    ) -> tuple[Attempts, Attempts]:
        """De-censoring attacks on the releases, and attacks on the raw input itself."""
        data = Dataset(
            record.inputs.kind,
            inputs,
            record.inputs.size,
            self.labels,
            {"s": self.labels},
            np.array([], str),
            {},
        )
        features, guesses = train_auxiliary(
            data.to(default_device()),
            "s",
            self.rows,
            record.network,
            AUXILIARY_SCHEDULE,
            patience=3,
            seed=self.seed,
        )
        raw = {"encoder": guesses}
        if record.inputs.kind == "vector":
            raw |= self.classical(Releases(inputs), "logistic", "trees")
        return self.mlps(releases, Grid().settings(), "decensor", features), raw

    def repeated(self, mean: Tensor, scale: Tensor, count: int) -> Attempts:
        """From `count` releases of each record: their likelihood, average, and spread."""
        rng = np.random.default_rng(self.seed)
        parts = (
            observe(m, s, count, rng)
            for m, s in zip(mean.split(8192), scale.split(8192), strict=True)
        )
        both = torch.cat(
            [
                torch.cat([p.origin + p.offset, p.spread.clamp_min(1e-60).log()], 1).float()
                for p in parts
            ]
        )
        likelihood = likelihood_attack(
            Releases(mean, scale), self.labels, self.rows, repeats=count, seed=self.seed
        )
        return (
            {"likelihood": likelihood}
            | self.mlps(Releases(mean, scale / count**0.5), ONE_SETTING, "mlp on the average")
            | self.mlps(Releases(both), ONE_SETTING, "mlp on average and spread")
        )
