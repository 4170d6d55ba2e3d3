"""The contents of a ledger's MLflow runs, as plain data."""

import hashlib
import math
import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from infocensor.evaluation.selection import rank_by_validation, select_headline
from infocensor.evaluation.stored import PAPER_ATTACKS
from infocensor.jobs.ledger import Entry, Ledger
from infocensor.jobs.store import Result
from infocensor.jobs.training import strength_label
from infocensor.models.task import TASKS
from infocensor.report.summary import attacker_name, summary_row
from infocensor.support.fingerprints import content_hash

_MODEL_METRICS = (
    *("accuracy", "mi_prediction", "avg_spd", "certified", "certified_pooled"),
    *("validation_accuracy", "validation_attack"),
)
_SPLIT_METRICS = (
    *("attack", *PAPER_ATTACKS, "strongest", "chosen", "chosen_low", "chosen_high"),
    *("majority", "label_only", "raw_input", "exposure", "pooled"),
)


# The tags for what `project.provenance` finds. MLflow's UI shows those with its own prefix.
_ORIGIN_TAGS = {
    "commit": "mlflow.source.git.commit",
    "dirty": "mlflow.source.git.dirty",
    "version": "infocensor.version",
    "experiment": "dvc.experiment",
    "sweep": "sweep",
}
_ATTACK_NOTE = (
    "`attack_accuracy` is the highest test accuracy among this job's attackers, as the paper "
    "reports it. The tag `best` names that attacker, and `tied_with_best` any that equal it. "
    "`chosen` is the attacker that the validation rows pick, without a look at the test rows."
)
MAX_NAME_LENGTH = 240


class Point(NamedTuple):
    """One value of a metric. Its timestamp is in milliseconds."""

    key: str
    value: float
    timestamp: int
    step: int


class TrainingData(NamedTuple):
    """The processed dataset that a model was trained on."""

    name: str
    sha256: str
    rows: int


@dataclass(frozen=True)
class RunContent:
    """Everything that is logged to one MLflow run, except its files."""

    # The same content always gets the same identity, which is what prevents duplicates.
    identity: str
    name: str
    tags: dict[str, str]
    started: float
    ended: float
    params: dict[str, str] = field(default_factory=dict)
    # A metric's values by step. A single result has the step 0.
    metrics: dict[str, dict[int, float]] = field(default_factory=dict)
    # When each epoch ended, if that is known.
    epoch_times: tuple[float, ...] = ()
    dataset: TrainingData | None = None
    # A training's identity while it has no result.
    live_identity: str | None = None
    # Tags that are set once the run's files are uploaded, and that identify those files.
    uploaded: dict[str, str] = field(default_factory=dict)

    def with_tags(self, tags: dict[str, str]) -> "RunContent":
        return replace(self, tags=self.tags | tags)

    def points(self) -> list[Point]:
        """Returns every value of every metric, under a name that MLflow accepts."""
        times = dict(enumerate(self.epoch_times, 1))
        return [
            Point(valid_key(name), value, int(1000 * times.get(step, self.started)), step)
            for name, values in self.metrics.items()
            for step, value in values.items()
        ]


def valid_key(name: str) -> str:
    """Returns the name as an MLflow key. Another character becomes its code: acc@1 is acc_x40_1."""
    # MLflow also refuses a key that, read as a path, is not in its shortest form.
    invalid = r"[^\w ./:-]|(?<![^/])[./]|/$"
    return re.sub(invalid, lambda match: f"_x{ord(match[0]):x}_", name)[:MAX_NAME_LENGTH]


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Returns nested settings as MLflow parameters, with dotted names and text values."""
    flat: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            listed = value if isinstance(value, list) else [value]
            flat[valid_key(f"{prefix}{name}")] = ", ".join(map(str, listed)) or "none"
    return flat


def _origin_tags(ledger: Ledger) -> dict[str, str]:
    # MLflow's UI shows a commit only beside a source.
    source = {"mlflow.source.name": "infocensor", "mlflow.source.type": "LOCAL"}
    return source | {_ORIGIN_TAGS[name]: value for name, value in ledger.origin.items()}


def _tags(ledger: Ledger, entry: Entry, result: Result, kind: str) -> dict[str, str]:
    tags = {"kind": kind, "task": entry.task, "method": entry.method, "seed": str(entry.seed)}
    if entry.study:
        tags["study"] = entry.study
    if entry.fold is not None:
        tags["fold"] = str(entry.fold)
    return tags | _origin_tags(ledger) | {"job": result.key, "device": result.device}


def _model_name(entry: Entry, result: Result) -> str:
    """Returns a name with the method, its strength, and what a sweep has varied."""
    strength = strength_label(result.job.get("method", ""), result.job.get("config") or {})
    if strength.partition("=")[0] in (key.rpartition(".")[2] for key in entry.variant):
        strength = ""
    seed = f"seed {entry.seed}" if entry.seed else ""
    fold = "" if entry.fold is None else f"fold {entry.fold}"
    parts = [entry.method, strength, entry.variant_label, seed, fold]
    return " ".join(filter(None, parts))[: MAX_NAME_LENGTH - 40]


def experiment_name(entry: Entry) -> str:
    """Returns the name of the model's experiment, without the prefix `infocensor/`."""
    return f"{entry.task}/studies" if entry.study else entry.task


def with_bases(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the entries, and one for each model that only serves as another's start.

    Every model comes after those that it starts from. A base model gets an entry in each experiment
    that needs it, so that runs link only within an experiment.
    """
    listed, bases = {(experiment_name(entry), entry.model) for entry in entries}, {}
    for entry in entries:
        experiment, chain = experiment_name(entry), list(entry.bases.items())
        for depth, (key, method) in enumerate(chain, 1):
            if (experiment, key) not in listed:
                own = {"model": key, "method": method, "bases": dict(chain[depth:])}
                unmeasured = {"encoding": "", "splits": {}, "variant": {}}
                bases[experiment, key] = entry.model_copy(update=own | unmeasured)
    return sorted([*entries, *bases.values()], key=lambda entry: len(entry.bases))


def is_base(entry: Entry) -> bool:
    """Returns whether `with_bases` added this entry, whose model is trained but not measured."""
    return not entry.encoding


def model_run(ledger: Ledger, entry: Entry) -> RunContent:
    """Returns a model's run, with its hyperparameters and training curves."""
    result = ledger.results[entry.model]
    job = dict(result.job)
    del job["kind"]
    # All methods share one prefix, so that MLflow's compare view aligns their hyperparameters.
    hyperparameters = _flatten(job.pop("config", None) or job.pop("baseline", {}), "method.")
    metrics: dict[str, dict[int, float]] = {}
    for epoch, values in enumerate(result.summary["history"], 1):
        for name, value in values.items():
            metrics.setdefault(f"epoch/{name}", {})[epoch] = value
    # A study may use weaker attacks, so it gets its own run and leaves the main metrics alone.
    in_study = [entry.study, entry.variant] if entry.study else []
    kind, dataset = (
        "base" if is_base(entry) else "model",
        entry.task.removesuffix(f"_{entry.attribute}"),
    )
    return RunContent(
        identity=content_hash([entry.task, entry.method, result.digest, *in_study]),
        live_identity=content_hash([entry.task, entry.method, result.key, *in_study]),
        name=_model_name(entry, result),
        tags=_tags(ledger, entry, result, kind) | {"profile": ledger.profile},
        params=_flatten(job | {"task": entry.task, "method": entry.method, "seed": entry.seed})
        | hyperparameters,
        metrics=metrics,
        epoch_times=result.epoch_times,
        dataset=TrainingData(dataset, entry.data_sha256, entry.data_rows),
        started=result.started,
        ended=max([result.started + result.seconds, *result.epoch_times]),
    )


def attack_runs(
    ledger: Ledger, entry: Entry, model: RunContent, skipped: Collection[str] = ()
) -> Iterator[RunContent]:
    """Yields the runs of a model's finished attack jobs, but for the `skipped` identities."""
    for split, keys in entry.splits.items():
        for result in filter(None, map(ledger.results.get, keys.attacks)):
            if (identity := content_hash([model.identity, result.digest])) not in skipped:
                tags = _tags(ledger, entry, result, "attack") | {"split": split}
                yield _attack_run(identity, model.name, tags, result)


def _attack_run(identity: str, model: str, tags: dict[str, str], result: Result) -> RunContent:
    """Returns an attack job's run, with each setting's accuracy and validation loss curve."""
    attack = result.summary["attack"]
    cells = [cell | {"name": attacker_name(cell)} for cell in result.summary["cells"]]
    tags |= {"attack": attack, "mlflow.note.content": _ATTACK_NOTE}
    metrics = {}
    for cell in cells:
        steps = cell.get("steps") or range(1, len(cell["curve"]) + 1)
        metrics[f"attack_accuracy/{cell['name']}"] = {0: cell["accuracy"]}
        metrics[f"stop_loss/{cell['name']}"] = dict(zip(steps, cell["curve"], strict=True))
    if eliminated := [cell["name"] for cell in cells if cell.get("eliminated")]:
        tags["eliminated"] = ", ".join(eliminated)
    if cells:
        highest = max(cell["accuracy"] for cell in cells)
        metrics["attack_accuracy"] = {0: highest}
        tags["best"], *tied = (cell["name"] for cell in cells if cell["accuracy"] == highest)
        if tied:
            tags["tied_with_best"] = ", ".join(tied)
    if rank_by_validation(cells):
        tags["chosen"] = select_headline(cells)["name"]
    job = {
        name: value
        for name, value in result.job.items()
        if name not in ("kind", "settings", "auxiliary", "races")
    }
    name = f"{model} {attack} {tags['split']}"
    if len(result.job.get("settings", ())) == 1 and cells:
        name += f" {cells[0]['name']}"
    return RunContent(
        identity=identity,
        name=name[:MAX_NAME_LENGTH],
        tags=tags,
        params=_flatten(job | {"settings": [cell["name"] for cell in cells]}, "attack."),
        metrics=metrics,
        started=result.started,
        ended=result.started + result.seconds,
    )


def _study_of(ledger: Ledger) -> str | None:
    return next((entry.study for entry in ledger.entries), None)


def report_identity(ledger: Ledger) -> str:
    """Returns the identity of the run that holds the ledger's report."""
    results = sorted(result.digest for result in ledger.results.values())
    return content_hash([results, _study_of(ledger)])


def report_run(ledger: Ledger, report: dict[str, bytes]) -> RunContent:
    """Returns the run that holds a report's files."""
    # Only the CSV files are hashed, because a picture's bytes vary with matplotlib's version.
    data = b"".join(report[name] for name in sorted(report) if name.endswith(".csv"))
    tasks = ", ".join(dict.fromkeys(entry.task for entry in ledger.entries))
    name = f"{tasks} ({ledger.profile})"
    tags = {"kind": "report", "profile": ledger.profile} | _origin_tags(ledger)
    if study := _study_of(ledger):
        tags["study"] = study
    if source := study or ledger.origin.get("sweep"):
        name = f"{source}: {name}"
    return RunContent(
        identity=report_identity(ledger),
        name=name[:MAX_NAME_LENGTH],
        tags=tags,
        started=time.time(),
        ended=time.time(),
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
        # These two exist whichever splits were run, so the saved view sorts by them.
        worst = max(rows.values(), key=lambda row: row["attack"])
        metrics |= {"attack": worst["attack"], "majority": worst["majority"]}
    if not TASKS[first["keeps"]].predicts:
        metrics["neighbours_kept"] = first["accuracy"]
    return first["status"], {
        name: round(value, 6) for name, value in metrics.items() if not math.isnan(value)
    }
