"""What the attacks lose by stopping early: the shipped schedule beside the full grid.

    python -m benchmarks.strength --project ~/study --table notes.parquet gender

A project's own tasks and methods are attacked under both schedules. A table is audited under both.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from benchmarks.commands import Code
from infocensor.attacks.grid import accuracy
from infocensor.data.dataset import encode_labels
from infocensor.data.splits import audit_rows
from infocensor.evaluation.evaluator import Evaluator
from infocensor.evaluation.suites import SUITES
from infocensor.models.release import Release
from infocensor.support.files import json_bytes, write_json
from infocensor.support.runtime import flushed_denormals
from infocensor.support.settings import shipped, write_yaml

SMALL_TABLE_ROWS = 2000
# In the full grid every setting trains until its own validation loss stops falling.
FULL_GRID = {"check_steps": None, "race": False, "count_classes": False}
SCHEDULES = {
    "shipped": {key: shipped()["attack"]["schedule"][key] for key in FULL_GRID},
    "full": FULL_GRID,
}


def pipeline_attacks(project: Path, side: str) -> pd.DataFrame:
    """Returns the headline attack, and the best of eight under each of the paper's two attacks."""
    spec = project / f"strength-{side}.yaml"
    write_yaml(spec, {"set": {f"attack.schedule.{k}": v for k, v in SCHEDULES[side].items()}})
    Code(Path("src").resolve(), project).run("-m", "infocensor", "sweep", spec.name)
    summary = pd.read_csv(project / "reports/sweeps" / spec.stem / "summary.csv")
    spec.unlink()
    summary = summary.set_index(["task", "method", "seed", "split"])
    return summary[["attack", "basic", "decensor"]].rename(columns={"attack": "headline"})


@flushed_denormals()
def attacked(embeddings: pd.Series, attribute: pd.Series) -> dict[str, float]:
    """Returns the headline attack and the best of eight, with an audit's attackers and split."""
    labels, people = encode_labels(attribute), np.arange(len(attribute))
    unseen = np.zeros(len(people), bool)
    rows = audit_rows(labels.codes.numpy(), people, unseen, np.random.default_rng(0))
    releases = Release(torch.from_numpy(np.stack(embeddings.to_list())))
    evaluator = Evaluator(labels, rows, people, seed=0)
    found = evaluator.attack("full", releases)
    truth = labels.codes[rows.test]
    return {
        "headline": evaluator.headline(found).accuracy,
        "basic": max(accuracy(found[name].test, truth) or 0 for name in found if "mlp" in name),
    }


def audit_attacks(tables: list[list[str]], side: str) -> pd.DataFrame:
    """Returns the attacks on each attribute of each table, whole and on its first rows."""
    found = {}
    schedule = SUITES["full"].schedule.model_copy(update=SCHEDULES[side])
    with patch.dict(SUITES, full=replace(SUITES["full"], schedule=schedule)):
        for path, *attributes in tables:
            table = pd.read_parquet(path)
            for name, size in product(attributes, (len(table), SMALL_TABLE_ROWS)):
                part = table.dropna(subset=name)[:size]
                found[Path(path).stem, name, len(part)] = attacked(part["embedding"], part[name])
    return pd.DataFrame.from_dict(found, orient="index")


def compared(ours: pd.DataFrame, full: pd.DataFrame) -> dict[str, Any]:
    """Returns the differences in points. One below zero means that the shipped attack is weaker."""
    return {
        str(attack): {
            "cases": int(gap.count()),
            "mean": gap.mean(),
            "lowest": gap.min(),
            "lowest_case": " ".join(map(str, pd.Series(gap.idxmin()))),
        }
        for attack, gap in (100 * (ours - full)).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--project", type=Path, help="a folder that `infocensor init` made")
    parser.add_argument(
        "--table",
        action="append",
        nargs="+",
        metavar=("FILE", "ATTRIBUTE"),
        help="a Parquet file with a column `embedding`, and the attributes to attack",
    )
    given = parser.parse_args()
    if not (given.project or given.table):
        parser.error("give --project, --table or both")
    report: dict[str, Any] = {"format_version": 1}
    if given.project:
        project = given.project.resolve()
        report["pipeline"] = compared(*(pipeline_attacks(project, side) for side in SCHEDULES))
    if given.table:
        report["audit"] = compared(*(audit_attacks(given.table, side) for side in SCHEDULES))
    write_json(Path("reports/bench_strength.json"), report)
    print(json_bytes(report).decode())


if __name__ == "__main__":
    main()
