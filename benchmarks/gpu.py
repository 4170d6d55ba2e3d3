"""`make bench-gpu`: CUDA graphs against eager execution, and a GPU against eight cores.

The sides take turns. It writes reports/bench_gpu.json.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.commands import Code
from infocensor.attacks.attacker import attacker_view
from infocensor.attacks.grid import Objective, stack_epoch
from infocensor.attacks.stack import Stack
from infocensor.data.dataset import Dataset
from infocensor.data.datasets.health import Health
from infocensor.data.storage import read_dataset
from infocensor.evaluation.suites import SHIPPED
from infocensor.jobs.ledger import read_ledger
from infocensor.models.methods import METHODS
from infocensor.models.release import Release
from infocensor.project.folder import Project
from infocensor.project.scaffold import create_project
from infocensor.support.cuda_graphs import GRAPHS_VARIABLE
from infocensor.support.files import json_bytes, write_json
from infocensor.support.runtime import cpu_cores, on_device
from infocensor.support.settings import read_yaml, set_key, write_yaml
from infocensor.training.trainer import build_method, shuffled_batches, train_epoch

SWEEP = {
    "tasks": ["health_age"],
    "methods": ["standard", "infocensor", "noise"],
    "splits": ["whole"],
}
EIGHT_CORES = {"compute.device": "cpu", "compute.workers": 8}
STEP_ROUNDS = 5

# Runs one epoch, and returns its number of steps.
Epoch = Callable[[], int]


def new_project(root: Path, health: Path, changes: dict[str, Any]) -> Code:
    create_project(root, "cpu")
    params = read_yaml(root / "params.yaml", editable=True)
    for key, value in (changes | {"run.datasets.health": str(health)}).items():
        set_key(params, key, value)
    write_yaml(root / "params.yaml", params)
    write_yaml(root / "sweep.yaml", SWEEP)
    return Code(Path("src").resolve(), root)


def training_epoch(project: Project, data: Dataset) -> Epoch:
    params, kind = project.params, METHODS["infocensor"]
    network, schedule = params.training("infocensor", "health_age")
    config = params.recipe("infocensor", "health_age").config
    method = build_method(kind, config, network, schedule, data, seed=0)
    batches = shuffled_batches(data.rows("train"), schedule.batch_size)

    def epoch() -> int:
        train_epoch(method, data, batches)
        return len(batches)

    return epoch


def attack_epoch(data: Dataset) -> Epoch:
    """Returns an epoch of all eight settings, on random releases of the usual dimension."""
    schedule, labels, device = SHIPPED.schedule, data.sensitive["age"], data.inputs.device
    rows, objective = data.attack_rows("whole").train, Objective(labels.codes, len(labels.classes))
    draw = attacker_view(Release(torch.randn(len(data), 128, device=device)), rows, whiten=True)
    widths = [128, *schedule.hidden, objective.outputs]
    batches = shuffled_batches(rows, schedule.batch_size)

    def epoch() -> int:
        stack = Stack(widths, SHIPPED.grid.settings(), device, schedule.average_steps)
        stack_epoch(stack, lambda chosen, _: draw(chosen)[None], objective, batches)
        return len(batches)

    return epoch


def step_times(epoch: Epoch) -> dict[str, float]:
    """Returns the milliseconds of a step over whole epochs, each with its own capture."""
    samples: dict[str, list[float]] = {"off": [], "on": []}
    for graphs in [*samples] * (1 + STEP_ROUNDS):
        with patch.dict(os.environ, {GRAPHS_VARIABLE: graphs}):
            start = time.perf_counter()
            steps = epoch()
            torch.cuda.synchronize()
            samples[graphs].append(1000 * (time.perf_counter() - start) / steps)
    # The first turn loads the kernels.
    eager, graphed = (median(times[1:]) for times in samples.values())
    return {"eager_ms": eager, "graph_ms": graphed, "speedup": eager / graphed}


def steps(scratch: Path, health: Path) -> dict[str, Any]:
    code = new_project(scratch / "steps", health, {})
    code.run("-m", "infocensor", "stage", "preprocess", "health")
    project = Project(code.folder)
    with on_device() as device:
        data = read_dataset(project.processed("health")).hiding(["age"]).to(device)
        return {
            "attack_step": step_times(attack_epoch(data)),
            "infocensor_step": step_times(training_epoch(project, data)),
        }


def timed_sweep(root: Path, health: Path, changes: dict[str, Any]) -> dict[str, float]:
    """Returns the seconds of the whole command in a new project, and of its jobs alone."""
    seconds = new_project(root, health, changes).run("-m", "infocensor", "sweep", "sweep.yaml")
    results = read_ledger(Project(root).sweep_ledgers / "sweep.json").results.values()
    first, last = min(r.started for r in results), max(r.started + r.seconds for r in results)
    return {"command": seconds, "jobs": last - first}


def sweeps(scratch: Path, health: Path, rounds: int) -> dict[str, Any]:
    sides: dict[str, dict[str, Any]] = {"gpu": {}, "eight_cores": EIGHT_CORES}
    turns: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    for number, side in enumerate([*sides] * rounds):
        turns[side].append(timed_sweep(scratch / f"sweep-{number}", health, sides[side]))
    report: dict[str, Any] = {"sweep_seconds": turns}
    for part in ("command", "jobs"):
        gpu, cores = (median(turn[part] for turn in turns[side]) for side in sides)
        report[f"sweep_{part}_speedup"] = cores / gpu
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--health", type=Path, help="health.csv.zip, if it cannot be downloaded")
    parser.add_argument("--rounds", type=int, default=2, help="of the sweep")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch sees none.")
    machine = {"gpu": torch.cuda.get_device_name(), "cores": cpu_cores()}
    report = {"format_version": 1, "machine": machine | {"torch": torch.__version__}}
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        health = (given.health or Health().download(scratch)).resolve()
        report |= sweeps(scratch, health, given.rounds)
        report |= steps(scratch, health)
    write_json(Path("reports/bench_gpu.json"), report)
    print(json_bytes(report).decode())


if __name__ == "__main__":
    main()
