"""The jobs that attack an encoder."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from infocensor.attacks.attacker import (
    Attacker,
    AttackSchedule,
    Case,
    Decensoring,
    Logits,
    Setting,
)
from infocensor.attacks.classical import ATTACKERS, Classical, run_attackers
from infocensor.attacks.counts import label_only, may_count
from infocensor.attacks.grid import Mlps, accuracy
from infocensor.attacks.stopping import Incumbent
from infocensor.data.dataset import AttackRows, AuxiliarySplit, Dataset
from infocensor.data.membership import row_hashes
from infocensor.data.splits import missing_class, validating_on_unseen
from infocensor.evaluation.aggregation import PersonAggregator
from infocensor.evaluation.scoring import Scorer, ranked
from infocensor.evaluation.suites import train_auxiliary
from infocensor.jobs.base import Context, DataRef, Job, Output, network_resource
from infocensor.jobs.encoding import EncodeJob
from infocensor.models.networks import Network
from infocensor.models.release import Release
from infocensor.models.task import TASKS, majority_rate
from infocensor.support.estimates import Tally, tally
from infocensor.support.plugins import Plugin
from infocensor.support.randomness import seeded
from infocensor.support.resources import Resource
from infocensor.support.runtime import Arithmetic
from infocensor.support.spec import Share
from infocensor.training.trainer import Schedule, dump_tensors

FEATURES_FILE = "features.safetensors"

# An attacker's name, its predictions and its setting.
Attempt = tuple[str, Logits, dict[str, Any]]


def linking_server(data: Dataset, attribute: str, rows: AttackRows, seed: int) -> PersonAggregator:
    """It holds all of a person's records. With no group, that is one."""
    scorer = Scorer(data.sensitive[attribute], rows, data.people(), 0.95)
    hashes = None if data.groups is None else row_hashes(data.row_contents())
    return PersonAggregator.of_all(scorer, seed, rows.test, hashes)


def _tally(logits: Logits, data: Dataset, attribute: str, rows: AttackRows) -> Tally:
    hits = logits.test.argmax(1) == data.sensitive[attribute].codes[rows.test]
    return tally(hits.numpy(), data.people()[rows.test.numpy()])


def _training_record(logits: Logits) -> dict[str, Any]:
    finite = [at for at, loss in enumerate(logits.curve) if math.isfinite(loss)]
    record = {"epochs": logits.epochs, "curve": [logits.curve[at] for at in finite]}
    if logits.steps:
        record |= {"steps": [logits.steps[at] for at in finite], "eliminated": logits.eliminated}
    return record


class AuxiliaryJob(Job):
    """What no encoder affects: de-censoring's auxiliary model, the baselines and the ceiling."""

    scratch = True
    kind: Literal["auxiliary"] = "auxiliary"
    data: DataRef
    attribute: str
    split: AuxiliarySplit
    network: Network
    schedule: Schedule
    patience: PositiveInt | None
    seed: int
    arithmetic: Arithmetic

    def label(self) -> str:
        return f"{self.data.name}_{self.attribute} seed {self.seed} auxiliary model ({self.split})"

    def resource(self) -> Resource:
        return network_resource(self.network)

    def run(self, context: Context) -> Output:
        data, _ = context.dataset(self.data)
        rows, labels = data.attack_rows(self.split), data.sensitive[self.attribute]
        features, logits = train_auxiliary(
            data,
            self.attribute,
            rows,
            self.network,
            self.schedule,
            patience=self.patience,
            seed=self.seed,
        )
        scored = labels.codes[rows.test]
        summary: dict[str, Any] = {
            "scored_rows": len(scored),
            "scored_groups": len(data.independent(rows.test)),
            "majority": majority_rate(scored),
            "label_only": accuracy(label_only(data.target, labels, rows).test, scored),
            "raw_input": accuracy(logits.test, scored),
            "raw_tally": _tally(logits, data, self.attribute, rows),
            "too_few_people": missing_class(labels, rows, data.people()),
        }
        if (server := linking_server(data, self.attribute, rows, self.seed)).pools:
            summary |= {"pooled_majority": server.majority, "pooled_records": server.records}
        return Output(summary, {FEATURES_FILE: dump_tensors({"features": features})})


class AttackJob(Job):
    encoding: EncodeJob
    attribute: str
    split: AuxiliarySplit

    @property
    @abstractmethod
    def attack(self) -> str: ...

    @abstractmethod
    def attempts(self, case: Case, context: Context) -> tuple[list[Attempt], dict[str, Any]]:
        """Runs its attackers. Returns them, and any further keys for the job's summary."""

    def rows(self, data: Dataset) -> AttackRows:
        rows = data.attack_rows(self.split)
        if not TASKS[data.keeps].memorises:
            return rows
        codes, trained = data.sensitive[self.attribute].codes, data.roles["split"] == "train"
        return validating_on_unseen(rows, codes.numpy(), data.people(), trained, 0)

    def run(self, context: Context) -> Output:
        if (releases := self.encoding.releases(context)) is None:
            return Output({"attack": self.attack, "cells": []})
        data, _ = context.dataset(self.encoding.model.data)
        rows, seed = self.rows(data), self.encoding.model.seed
        server = linking_server(data, self.attribute, rows, seed)
        raw = data.inputs if data.kind == "vector" else None
        tried, summary = self.attempts(
            Case(releases, data.sensitive[self.attribute], rows, seed, raw=raw), context
        )
        cells: list[dict[str, Any]] = [
            server.plain.cell(name, logits) | _training_record(logits) | setting
            for name, logits, setting in tried
        ]
        # Whichever attack is the headline, it leads its job's.
        for cell in ranked(cells)[:1] or sorted(cells, key=lambda c: -c["accuracy"])[:1]:
            cell["tally"] = _tally(tried[cells.index(cell)][1], data, self.attribute, rows)
        named = {f"{name} {Setting(**keys)}" if keys else name: g for name, g, keys in tried}
        pooled = server.pooled(named) | self.summaries(server, releases)
        summary |= {"attack": self.attack, "cells": cells}
        if pooled and server.pools:
            summary["pooled"] = server.scorer.contenders(pooled)
        if pooled and len(rows.validation):
            summary["exposure"] = [found.model_dump() for found in server.scorer.exposures(pooled)]
        return Output(summary)

    def summaries(self, server: PersonAggregator, releases: Release) -> dict[str, Logits]:
        return {}


class GridJob(AttackJob):
    """The basic attack under some settings; with an auxiliary model, the de-censoring attack."""

    kind: Literal["grid"] = "grid"
    settings: tuple[Setting, ...]
    schedule: AttackSchedule
    auxiliary: AuxiliaryJob | None = None
    transformer: tuple[PositiveInt, ...] = ()
    # The share of its rows that the attacker gets.
    budget: Share = 1.0
    # The settings of the jobs that have the grid's highest learning rate, if this one races them.
    races: tuple[tuple[Setting, ...], ...] = ()

    def faster_jobs(self) -> list["GridJob"]:
        return [self.model_copy(update={"settings": fast, "races": ()}) for fast in self.races]

    def needs(self) -> list[Job]:
        return [*super().needs(), *self.faster_jobs()]

    @property
    def attack(self) -> str:
        return "basic" if self.auxiliary is None else "decensor"

    def label(self) -> str:
        extent = f"{self.split}, {len(self.settings)} settings from {self.settings[0]}"
        return f"{self.encoding.model.label()} {self.attack} on {self.attribute} ({extent})"

    def resource(self) -> Resource:
        return "cpu" if may_count(self.schedule, self.encoding.model.release) else "small-gpu"

    def rows(self, data: Dataset) -> AttackRows:
        """A smaller budget's rows are among a larger one's. The scored rows stay the same."""
        rows = super().rows(data)
        with seeded("budget", self.encoding.model.seed):
            known = [
                p[torch.randperm(len(p))[: max(2, round(self.budget * len(p)))]] for p in rows[:2]
            ]
        return AttackRows(known[0], known[1], rows.test) if self.budget < 1 else rows

    def attempts(self, case: Case, context: Context) -> tuple[list[Attempt], dict[str, Any]]:
        case = replace(case, settings=self.settings, schedule=self.schedule)
        if self.auxiliary is not None:
            features = context.tensors(self.auxiliary, FEATURES_FILE)["features"]
            case = replace(case, decensoring=Decensoring(features, self.transformer))
        faster = [Incumbent(**context.summary(job)["incumbent"]) for job in self.faster_jobs()]
        attacks, incumbent = Mlps().race(case, Incumbent.best_of(faster) if faster else None)
        pairs = zip(attacks, self.settings, strict=True)
        tried = [(self.attack, logits, setting.model_dump()) for logits, setting in pairs]
        return tried, {"incumbent": incumbent.to_json()}


@lru_cache(maxsize=32)
def _learnt_from_raw(*same_case: object) -> dict[str, Any]:
    """It depends on no model, so a worker keeps it for the next job on these rows and labels."""
    return {}


class ClassicalJob(AttackJob):
    """Some of our other attackers, or one of the user's."""

    kind: Literal["classical"] = "classical"
    attackers: tuple[Classical, ...] = ()
    schedule: AttackSchedule = AttackSchedule()
    plugin: Plugin | None = None

    @property
    def attack(self) -> str:
        if self.plugin:
            return self.plugin.name
        return "classical" if self.resource() == "cpu" else "inversion"

    def resource(self) -> Resource:
        if self.plugin:
            return "gpu" if self.plugin.load(Attacker).uses_gpu else "cpu"
        return "small-gpu" if any(ATTACKERS[name].uses_gpu for name in self.attackers) else "cpu"

    def label(self) -> str:
        return f"{self.encoding.model.label()} {self.attack} on {self.attribute} ({self.split})"

    def summaries(self, server: PersonAggregator, releases: Release) -> dict[str, Logits]:
        return server.summaries(releases) if self.attack == "classical" else {}

    def attempts(self, case: Case, context: Context) -> tuple[list[Attempt], dict[str, Any]]:
        case = replace(case, schedule=self.schedule)
        if not self.plugin:
            same = self.encoding.model.data.sha256, self.attribute, self.split, case.seed
            case = replace(case, learnt=_learnt_from_raw(*same))
        found = run_attackers(case, [self.plugin] if self.plugin else self.attackers)
        return [(name, logits, {}) for name, logits in found.items()], {}
