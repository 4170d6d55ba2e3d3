"""What we tell people about a job in the terminal and in Prefect: its tags, progress and result."""

from collections.abc import Mapping
from typing import Any

from infocensor.attacks.attacker import Setting
from infocensor.jobs.attacks import AttackJob, AuxiliaryJob
from infocensor.jobs.base import Job, with_needs
from infocensor.jobs.progress import History
from infocensor.jobs.store import Result
from infocensor.jobs.training import TrainJob
from infocensor.support.text import percent

# The shares in a job's summary that its log mentions.
_REPORTED = {
    "accuracy": "task accuracy",
    "raw_input": "attack on the raw input",
    "majority": "majority-class baseline",
    "upper_bound": "certified bound",
}


def job_tags(job: Job) -> list[str]:
    """Returns those of the job's dataset, task, method, attack and split that it has."""
    models = [need for need in with_needs([job]) if isinstance(need, TrainJob)]
    tags = []
    if isinstance(job, AuxiliaryJob):
        tags += [f"dataset:{job.data.name}", f"task:{job.data.name}_{job.attribute}"]
    elif models:
        model = models[-1]
        attributes = [job.attribute] if hasattr(job, "attribute") else model.sensitive
        tags += [f"dataset:{model.data.name}", f"method:{model.method}"]
        tags += [f"task:{model.data.name}_{attribute}" for attribute in attributes]
    if isinstance(job, AttackJob):
        tags.append(f"attack:{job.attack}")
    if isinstance(job, AttackJob | AuxiliaryJob):
        tags.append(f"split:{job.split}")
    return tags


def latest_metrics(history: History) -> str:
    """Returns the last epoch's loss and validation accuracy, as far as they are known."""
    metrics, parts = history[-1] if history else {}, []
    if "task_loss" in metrics:
        parts.append(f"loss {metrics['task_loss']:.4f}")
    if "validation_accuracy" in metrics:
        parts.append(f"validation accuracy {percent(metrics['validation_accuracy'])}%")
    return ", ".join(parts)


def describe_progress(job: Job, history: History) -> str:
    """Returns a line on how far a training has got."""
    if not (history and isinstance(job, TrainJob)):
        return "Training has begun."
    return f"Epoch {len(history)} of {job.schedule.epochs}: {latest_metrics(history)}"


def describe_result(result: Result) -> str:
    """Returns a line with a finished job's time and its main metrics."""
    summary = result.summary
    parts = [latest_metrics(summary.get("history", []))]
    if cells := summary.get("cells"):
        highest = max(cell["accuracy"] for cell in cells)
        parts.append(f"highest attack accuracy {percent(highest)}%")
    parts += [
        f"{text} {percent(summary[name])}%"
        for name, text in _REPORTED.items()
        if summary.get(name) is not None
    ]
    metrics = ", ".join(filter(None, parts))
    done = f"Finished in {result.seconds:.1f} s on {result.device}"
    return f"{done}: {metrics}." if metrics else f"{done}."


def attack_table(result: Result) -> list[dict[str, Any]]:
    """Returns a row for each setting or attacker of an attack job, and none for any other job."""
    return [_attack_row(cell) for cell in result.summary.get("cells", ())]


def _attack_row(cell: Mapping[str, Any]) -> dict[str, Any]:
    setting = {name: cell[name] for name in Setting.model_fields if name in cell}
    row = {"attack": cell["attack"], **setting}
    row["test accuracy"] = percent(cell["accuracy"])
    row["validation accuracy"] = percent(cell.get("stop_accuracy"))
    if setting:
        row["epochs"] = cell["epochs"]
    return row
