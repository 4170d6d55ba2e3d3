"""The jobs that attack an encoder, and the one that bounds what attacks can reach."""

from dataclasses import asdict
from typing import Any, Literal, get_args

import torch
from pydantic import Field, PositiveInt

from infocensor.attacks.auxiliary import train_auxiliary
from infocensor.attacks.classical import Classical, classical_attacks, label_only
from infocensor.attacks.config import AttackSchedule, Setting
from infocensor.attacks.grid import Decensoring, Guesses, accuracy, attack_grid
from infocensor.certificate import Metric, certify_codes
from infocensor.checkpoint import dump_tensors
from infocensor.data.dataset import AttackRows, AuxiliarySplit, Labels
from infocensor.evaluation import majority_rate
from infocensor.jobs.base import Context, DataRef, Job, Output
from infocensor.jobs.encoders import EncodeJob
from infocensor.models.networks import Network
from infocensor.seeding import seeded
from infocensor.training import Schedule

FEATURES_FILE = "features.safetensors"
_GRID_CODE = tuple(f"attacks/{name}.py" for name in ("fitting", "grid", "releases", "stack"))


def _cell(attack: str, guesses: Guesses, labels: Labels, rows: AttackRows) -> dict[str, Any]:
    return {
        "attack": attack,
        "accuracy": accuracy(guesses.score, labels.codes[rows.score]),
        "stop_accuracy": accuracy(guesses.stop, labels.codes[rows.stop]),
        "epochs": guesses.epochs,
        "curve": [loss for loss in guesses.curve if abs(loss) < float("inf")],
    }


def _within_budget(rows: AttackRows, share: float, seed: int) -> AttackRows:
    """A smaller budget's rows are among a larger one's. The scored rows stay the same."""
    with seeded("budget", seed):
        fit, stop = (
            part[torch.randperm(len(part))[: max(2, round(share * len(part)))]]
            for part in (rows.fit, rows.stop)
        )
    return AttackRows(fit, stop, rows.score)


class AuxiliaryJob(Job):
    """What no encoder affects: de-censoring's auxiliary model, the floors and the ceiling."""

    code = ("jobs/attacks.py", "attacks/auxiliary.py", "attacks/fitting.py")

    kind: Literal["auxiliary"] = "auxiliary"
    data: DataRef
    attribute: str
    split: AuxiliarySplit
    network: Network
    schedule: Schedule
    patience: PositiveInt | None
    seed: int

    def label(self) -> str:
        return f"{self.data.name}_{self.attribute} seed {self.seed} auxiliary model ({self.split})"

    def run(self, context: Context) -> Output:
        data, _ = context.dataset(self.data)
        rows, labels = data.attack_rows(self.split), data.sensitive[self.attribute]
        features, guesses = train_auxiliary(
            data.to(context.device),
            self.attribute,
            rows,
            self.network,
            self.schedule,
            patience=self.patience,
            seed=self.seed,
        )
        scored = labels.codes[rows.score]
        summary = {
            "scored_rows": len(scored),
            "scored_groups": len(data.independent(rows.score)),
            "majority": majority_rate(scored),
            "label_only": accuracy(label_only(data.target, labels, rows).score, scored),
            "raw_input": accuracy(guesses.score, scored),
        }
        return Output(summary, {FEATURES_FILE: dump_tensors({"features": features})})


class GridJob(Job):
    """The basic attack under some settings; with an auxiliary model, the de-censoring attack."""

    code = ("jobs/attacks.py", *_GRID_CODE)

    kind: Literal["grid"] = "grid"
    encoding: EncodeJob
    attribute: str
    split: AuxiliarySplit
    settings: tuple[Setting, ...]
    schedule: AttackSchedule
    auxiliary: AuxiliaryJob | None = None
    transformer: tuple[PositiveInt, ...] = ()
    # The share of its rows that the attacker gets.
    budget: float = Field(default=1.0, gt=0, le=1)

    @property
    def attack(self) -> str:
        return "basic" if self.auxiliary is None else "decensor"

    def label(self) -> str:
        extent = f"{self.split}, {len(self.settings)} settings from {self.settings[0]}"
        return f"{self.encoding.model.label()} {self.attack} on {self.attribute} ({extent})"

    def run(self, context: Context) -> Output:
        if (releases := self.encoding.releases(context)) is None:
            return Output({"attack": self.attack, "cells": []})
        data, _ = context.dataset(self.encoding.model.data)
        rows, labels = data.attack_rows(self.split), data.sensitive[self.attribute]
        if self.budget < 1:
            rows = _within_budget(rows, self.budget, self.encoding.model.seed)
        decensoring = None
        if self.auxiliary is not None:
            features = context.tensors(self.auxiliary, FEATURES_FILE)["features"]
            decensoring = Decensoring(features.to(context.device), self.transformer)
        found = attack_grid(
            releases.to(context.device),
            labels.to(context.device),
            rows,
            self.settings,
            self.schedule,
            seed=self.encoding.model.seed,
            decensoring=decensoring,
        )
        cells = [
            _cell(self.attack, guesses, labels, rows) | setting.model_dump()
            for setting, guesses in zip(self.settings, found, strict=True)
        ]
        return Output({"attack": self.attack, "cells": cells})


class ClassicalJob(Job):
    code = ("jobs/attacks.py", "attacks/classical.py", "attacks/releases.py", "mixture.py")

    kind: Literal["classical"] = "classical"
    encoding: EncodeJob
    attribute: str
    split: AuxiliarySplit
    attackers: tuple[Classical, ...]

    def label(self) -> str:
        return f"{self.encoding.model.label()} other attackers on {self.attribute} ({self.split})"

    def run(self, context: Context) -> Output:
        if (releases := self.encoding.releases(context)) is None:
            return Output({"attack": "classical", "cells": []})
        data, _ = context.dataset(self.encoding.model.data)
        rows, labels = data.attack_rows(self.split), data.sensitive[self.attribute]
        found = classical_attacks(
            releases, labels, rows, self.attackers, seed=self.encoding.model.seed
        )
        cells = [_cell(name, guesses, labels, rows) for name, guesses in found.items()]
        return Output({"attack": "classical", "cells": cells})


class CertifyJob(Job):
    """On the test rows, which play no part in training or tuning."""

    code = ("jobs/attacks.py", "certificate.py", "intervals.py", "mixture.py")

    kind: Literal["certify"] = "certify"
    encoding: EncodeJob
    attribute: str
    confidence: float
    draws: int

    def label(self) -> str:
        return f"{self.encoding.model.label()} certificate for {self.attribute}"

    def run(self, context: Context) -> Output:
        releases = self.encoding.releases(context)
        if releases is None or releases.scale is None:
            return Output({})
        data, _ = context.dataset(self.encoding.model.data)
        test = data.independent(data.rows("test"))
        labels = data.sensitive[self.attribute]
        plain, balanced = (
            certify_codes(
                releases.mean[test],
                releases.scale[test],
                labels.codes[test],
                len(labels.classes),
                metric=metric,
                confidence=self.confidence,
                draws=self.draws,
                seed=self.encoding.model.seed,
            )
            for metric in get_args(Metric)
        )
        return Output(asdict(plain) | {"balanced": asdict(balanced)})
