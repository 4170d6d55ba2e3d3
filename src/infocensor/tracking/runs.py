"""The contents of a ledger's MLflow runs, as plain data."""

import hashlib
import math
import time
from dataclasses import dataclass, field
from typing import Any

from infocensor.attacks.attacker import Setting
from infocensor.evaluation.selection import rank_by_validation, select_headline
from infocensor.evaluation.stored import PAPER_ATTACKS
from infocensor.jobs.ledger import Entry, Ledger
from infocensor.jobs.store import Result
from infocensor.models.task import TASKS
from infocensor.report.summary import summary_row
from infocensor.support.fingerprints import content_hash

_MODEL_METRICS = (
    *("accuracy", "mi_prediction", "avg_spd", "certified", "certified_pooled"),
    *("validation_accuracy", "validation_attack"),
)
_SPLIT_METRICS = (
    *("attack", *PAPER_ATTACKS, "strongest", "chosen", "chosen_low", "chosen_high"),
    *("majority", "label_only", "raw_input", "exposure", "pooled"),
)


@dataclass(frozen=True)
class RunContent:
    """Everything that is logged to one MLflow run, except its files."""

    # The same content always gets the same identity, which is what prevents duplicates.
    identity: str
    name: str
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    # A metric's values, by step.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    # The steps of a metric whose values are not one step apart.
    steps: dict[str, list[int]] = field(default_factory=dict)
    started: float = 0.0
    seconds: float = 0.0
    # Tags that are set once the run's files are uploaded, and that identify those files.
    uploaded: dict[str, str] = field(default_factory=dict)

    def points(self, metric: str) -> list[tuple[int, float]]:
        """Returns the metric's steps and values. A curve starts at 1, and a single value at 0."""
        values = self.metrics[metric]
        if metric in self.steps:
            return list(zip(self.steps[metric], values, strict=True))
        return list(enumerate(values, 1 if len(values) > 1 else 0))


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Returns nested settings as MLflow parameters, with dotted names and text values."""
    flat: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            listed = value if isinstance(value, list) else [value]
            flat[f"{prefix}{name}"] = ", ".join(map(str, listed)) or "none"
    return flat


def _tags(entry: Entry, result: Result, kind: str) -> dict[str, str]:
    tags = {"kind": kind, "task": entry.task, "method": entry.method, "seed": str(entry.seed)}
    if entry.study:
        tags["study"] = entry.study
    if entry.fold is not None:
        tags["fold"] = str(entry.fold)
    return tags | {"job": result.key, "device": result.device}


def _model_name(entry: Entry) -> str:
    seed = f"seed {entry.seed}" if entry.seed else ""
    fold = "" if entry.fold is None else f"fold {entry.fold}"
    return " ".join(filter(None, [entry.method, entry.variant_label, seed, fold]))


def experiment_name(entry: Entry) -> str:
    """Returns the name of the model's experiment, without the prefix `infocensor/`."""
    return f"{entry.task}/studies" if entry.study else entry.task


def model_run(ledger: Ledger, entry: Entry) -> RunContent:
    """Returns a model's run, with its hyperparameters and training curves."""
    result = ledger.results[entry.model]
    job = dict(result.job)
    del job["kind"]
    # All methods share one prefix, so that MLflow's compare view aligns their hyperparameters.
    hyperparameters = _flatten(job.pop("config", None) or job.pop("baseline", {}), "method.")
    metrics: dict[str, list[float]] = {}
    for epoch in result.summary["history"]:
        for name, value in epoch.items():
            metrics.setdefault(f"epoch/{name}", []).append(value)
    # A study may use weaker attacks, so it gets its own run and leaves the main metrics alone.
    in_study = [entry.study, entry.variant] if entry.study else []
    return RunContent(
        identity=content_hash([entry.task, entry.method, result.digest, *in_study]),
        name=_model_name(entry),
        tags=_tags(entry, result, "model") | {"profile": ledger.profile},
        params=_flatten(job | {"task": entry.task, "method": entry.method, "seed": entry.seed})
        | hyperparameters,
        metrics=metrics,
        started=result.started,
        seconds=result.seconds,
    )


def attack_run(entry: Entry, split: str, result: Result, parent: str) -> RunContent:
    """Returns an attack job's run, with each setting's accuracy and validation loss curve.

    `parent` is the identity of the attacked model's run.
    """
    attack, cells = result.summary["attack"], result.summary["cells"]
    metrics = {"attack_accuracy": [max(cell["accuracy"] for cell in cells)]} if cells else {}
    names = [
        str(Setting(**{name: cell[name] for name in Setting.model_fields}))
        if "lr" in cell
        else cell["attack"]
        for cell in cells
    ]
    steps, eliminated = {}, []
    for name, cell in zip(names, cells, strict=True):
        metrics[f"attack_accuracy/{name}"] = [cell["accuracy"]]
        metrics[f"stop_loss/{name}"] = cell["curve"]
        if "steps" in cell:
            steps[f"stop_loss/{name}"] = cell["steps"]
        if cell.get("eliminated"):
            eliminated.append(name)
    tags = _tags(entry, result, "attack") | {"attack": attack, "split": split}
    if eliminated:
        tags["eliminated"] = ", ".join(eliminated)
    # `best` is the attacker with the highest test accuracy, and `chosen` is the headline attack.
    named = [cell | {"name": name} for cell, name in zip(cells, names, strict=True)]
    if named:
        tags["best"] = max(named, key=lambda cell: cell["accuracy"])["name"]
    if rank_by_validation(named):
        tags["chosen"] = select_headline(named)["name"]
    job = {
        name: value
        for name, value in result.job.items()
        if name not in ("kind", "settings", "auxiliary", "races")
    }
    return RunContent(
        identity=content_hash([parent, result.digest]),
        name=f"{_model_name(entry)} {attack} {split}",
        tags=tags,
        params=_flatten(job | {"settings": ", ".join(names)}, "attack."),
        steps=steps,
        metrics=metrics,
        started=result.started,
        seconds=result.seconds,
    )


def report_run(ledger: Ledger, report: dict[str, bytes]) -> RunContent:
    """Returns the run that holds a report's files."""
    # Only the CSV files are hashed, because a picture's bytes vary with matplotlib's version.
    data = b"".join(report[name] for name in sorted(report) if name.endswith(".csv"))
    results = sorted(result.digest for result in ledger.results.values())
    study = next((entry.study for entry in ledger.entries), None)
    tasks = ", ".join(dict.fromkeys(entry.task for entry in ledger.entries))
    name = f"{tasks} ({ledger.profile})"
    tags = {"kind": "report", "profile": ledger.profile}
    if study:
        name = f"{study}: {name}"
        tags["study"] = study
    return RunContent(
        identity=content_hash([results, study]),
        name=name,
        tags=tags,
        started=time.time(),
        uploaded={"page" if "index.html" in report else "tables": hashlib.sha256(data).hexdigest()},
    )


def headline(ledger: Ledger, entry: Entry) -> tuple[str, dict[str, float]]:
    """Returns the model's status, and the metrics that are compared across methods.

    A trial of a hyperparameter search has only validation metrics.
    """
    if not entry.splits:
        summary = ledger.results[entry.encoding].summary
        validation = {"validation_accuracy": summary.get("validation_accuracy")}
        validation["validation_attack"] = summary.get("validation_attacks", {}).get(entry.attribute)
        return summary["status"], {
            name: value for name, value in validation.items() if value is not None
        }
    rows = {split: summary_row(ledger, entry, split) for split in entry.splits}
    first = next(iter(rows.values()))
    metrics = {"accuracy": first["accuracy"]}
    # A collapsed or diverged model leaks little, and must not top a list sorted by leak.
    if first["status"] == "ok":
        metrics = {name: first[name] for name in _MODEL_METRICS}
        for split, row in rows.items():
            metrics |= {f"{name}_{split}": row[name] for name in _SPLIT_METRICS}
    if not TASKS[first["keeps"]].predicts:
        metrics["neighbours_kept"] = first["accuracy"]
    return first["status"], {
        name: round(value, 6) for name, value in metrics.items() if not math.isnan(value)
    }
