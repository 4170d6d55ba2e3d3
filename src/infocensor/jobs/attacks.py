"""The jobs that attack an encoder."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, Literal, NamedTuple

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
from infocensor.attacks.classical import ATTACKERS, Classical
from infocensor.attacks.counts import label_only, may_count
from infocensor.attacks.grid import accuracy
from infocensor.attacks.stopping import Incumbent
from infocensor.data.dataset import AttackRows, AuxiliarySplit, Dataset
from infocensor.data.splits import missing_class, validating_on_unseen
from infocensor.evaluation import tasks
from infocensor.evaluation.auxiliary import train_auxiliary
from infocensor.evaluation.evaluator import Evaluator
from infocensor.evaluation.exposure import exposures
from infocensor.evaluation.selection import rank_by_validation
from infocensor.evaluation.tasks import AttackTask
from infocensor.evaluation.threat_model import ALL_RECORDS, ThreatModel
from infocensor.jobs.base import Context, DataRef, Job, Output, network_resource
from infocensor.jobs.encoding import EncodeJob
from infocensor.models.networks import Network
from infocensor.models.task import TASKS, majority_rate
from infocensor.support.estimates import Tally, tally
from infocensor.support.plugins import Plugin
from infocensor.support.randomness import seeded
from infocensor.support.resources import Resource
from infocensor.support.runtime import Arithmetic
from infocensor.support.spec import Share
from infocensor.training.trainer import Schedule, dump_tensors

FEATURES_FILE = "features.safetensors"


class Trained(NamedTuple):
    """One trained attacker: its name in the ledger, its logits, and its setting if it has one."""

    attack: str
    logits: Logits
    setting: Setting | None = None

    @property
    def full_name(self) -> str:
        return f"{self.attack} {self.setting}" if self.setting else self.attack


def dataset_evaluator(data: Dataset, attribute: str, rows: AttackRows, seed: int) -> Evaluator:
    """Returns the pipeline's evaluator. Its adversary holds all of a person's records."""
    return Evaluator(
        data.sensitive[attribute],
        rows,
        data.people(),
        seed,
        ThreatModel(records=ALL_RECORDS),
        inputs=data.inputs if data.kind == "vector" else None,
        contents=None if data.groups is None else data.row_contents(),
    )


def _tally(logits: Logits, data: Dataset, attribute: str, rows: AttackRows) -> Tally:
    """Returns the attacker's hits on the test rows, by person."""
    hits = logits.test.argmax(1) == data.sensitive[attribute].codes[rows.test]
    return tally(hits.numpy(), data.people()[rows.test.numpy()])


def _training_record(logits: Logits) -> dict[str, Any]:
    """Returns the attacker's epochs and its finite validation losses."""
    finite = [at for at, loss in enumerate(logits.curve) if math.isfinite(loss)]
    record = {"epochs": logits.epochs, "curve": [logits.curve[at] for at in finite]}
    if logits.steps:
        record |= {"steps": [logits.steps[at] for at in finite], "eliminated": logits.eliminated}
    return record


class AuxiliaryJob(Job):
    """Trains de-censoring's auxiliary model and measures the baselines, which need no encoder."""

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
        aggregator = dataset_evaluator(data, self.attribute, rows, self.seed).aggregator
        if aggregator.pools:
            summary["pooled_majority"] = aggregator.majority
            summary["pooled_records"] = aggregator.records
        return Output(summary, {FEATURES_FILE: dump_tensors({"features": features})})


class AttackJob(Job):
    """Runs one attack task against a model's releases, and scores its attackers."""

    encoding: EncodeJob
    attribute: str
    split: AuxiliarySplit

    @property
    @abstractmethod
    def attack(self) -> str: ...

    @abstractmethod
    def train(self, case: Case, context: Context) -> tuple[list[Trained], dict[str, Any]]:
        """Runs its task. Returns the attackers, and any further keys for the job's summary."""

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
        rows = self.rows(data)
        evaluator = dataset_evaluator(data, self.attribute, rows, self.encoding.model.seed)
        aggregator = evaluator.aggregator
        attackers, summary = self.train(evaluator.case(releases), context)

        results = []
        for attack, logits, setting in attackers:
            result = aggregator.by_row.result(attack, logits) | _training_record(logits)
            results.append(result | (setting.model_dump() if setting else {}))
        # Whichever attack is the headline, it leads its own job on validation or on test rows.
        leaders = rank_by_validation(results)[:1]
        if results:
            leaders += [max(results, key=itemgetter(key)) for key in ("accuracy", "sure")]
        for leader in leaders:
            logits = attackers[results.index(leader)].logits
            leader["tally"] = _tally(logits, data, self.attribute, rows)
        summary |= {"attack": self.attack, "cells": results}

        on_records = {attacker.full_name: attacker.logits for attacker in attackers}
        on_people = aggregator.pooled(on_records)
        if self.attack == "classical":
            on_people = aggregator.with_summaries(on_people, aggregator.summaries(releases))
        if on_people and aggregator.pools:
            summary["pooled"] = aggregator.scorer.finalists(on_people)
        if on_records and len(rows.validation):
            # The balanced certificate is for one record of a person, so its attack must be too.
            one_record = aggregator.holding(1)
            summary["balanced"] = one_record.scorer.finalists(
                one_record.pooled(on_records), "balanced"
            )
        if on_people and len(rows.validation):
            by_class = exposures(aggregator.scorer, on_people)
            summary["exposure"] = [exposure.model_dump() for exposure in by_class]
        return Output(summary)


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
        extent = f"{self.split}, {self.settings[0]}"
        if len(self.settings) > 1:
            extent += f" and {len(self.settings) - 1} more"
        return f"{self.encoding.model.label()} {self.attack} on {self.attribute} ({extent})"

    def resource(self) -> Resource:
        return "cpu" if may_count(self.schedule, self.encoding.model.release) else "small-gpu"

    def rows(self, data: Dataset) -> AttackRows:
        """Returns the rows within the budget. A smaller budget's are among a larger one's."""
        rows = super().rows(data)
        with seeded("budget", self.encoding.model.seed):
            known = [
                p[torch.randperm(len(p))[: max(2, round(self.budget * len(p)))]] for p in rows[:2]
            ]
        return AttackRows(known[0], known[1], rows.test) if self.budget < 1 else rows

    def train(self, case: Case, context: Context) -> tuple[list[Trained], dict[str, Any]]:
        if self.auxiliary is not None:
            features = context.tensors(self.auxiliary, FEATURES_FILE)["features"]
            case = replace(case, decensoring=Decensoring(features, self.transformer))
        to_beat = [Incumbent(**context.summary(job)["incumbent"]) for job in self.faster_jobs()]
        output = tasks.run(AttackTask(self.schedule, self.settings), case, to_beat)
        assert output.incumbent is not None
        attackers = [
            Trained(self.attack, logits, setting) for setting, logits in output.by_setting.items()
        ]
        return attackers, {"incumbent": output.incumbent.to_json()}


@lru_cache(maxsize=32)
def _learnt_from_raw(*same_case: object) -> dict[str, Any]:
    """Returns a worker's cache of what attackers learn of the inputs, which no model affects."""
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

    def train(self, case: Case, context: Context) -> tuple[list[Trained], dict[str, Any]]:
        if not self.plugin:
            same = self.encoding.model.data.sha256, self.attribute, self.split, case.seed
            case = replace(case, learnt=_learnt_from_raw(*same))
        task = AttackTask(self.schedule, classical=self.attackers, plugin=self.plugin)
        by_name = tasks.run(task, case).by_name
        return [Trained(name, logits) for name, logits in by_name.items()], {}
