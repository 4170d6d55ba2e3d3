"""Has a release write one small example of each stored format, from generated data.

    PYTHONPATH=RELEASE/src:RELEASE/tests python tests/released/freeze.py tests/released/VERSION

RELEASE is a checkout of that release. tests/test_released.py opens what this wrote.
"""

import ast
import importlib
import inspect
import json
import os
import pkgutil
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from generated import loans
from harness import ROOT, run, small_project

import infocensor

KEY = "a key that is long enough"
PROJECT = {
    "run.datasets": {"loans": "loans.csv"},
    "run.tasks": ["loans_sex"],
    "run.methods": ["standard", "infocensor"],
    "run.splits": ["whole"],
    "attack.grid": {"lr": [0.001], "dropout": [0.0], "weight_decay": [0.0]},
    "methods.infocensor.dim": 4,
    "preprocess.loans": {
        "kind": "table",
        "target": "repaid",
        "sensitive": {"sex": "sex"},
        "drop": ["id"],
    },
    "train.loans": {
        "network": {"kind": "mlp", "dim": 4, "hidden": [16]},
        "schedule": {"epochs": 20, "batch_size": 32, "lr": 0.01},
    },
}


def parameters(value):
    try:
        listed = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ":"}
    return " ".join(
        stars.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else "=") for p in listed
    )


def public_names():
    """Each module's own names, with their parameters: `:` is keyword-only and `=` optional."""
    found = {}
    for info in pkgutil.walk_packages(infocensor.__path__, "infocensor."):
        module, names = importlib.import_module(info.name), {}
        for node in ast.parse(Path(module.__file__).read_text()).body:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                own = [n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)]
                names |= dict.fromkeys(own)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                value = getattr(module, node.name)
                names[node.name] = parameters(value)
                for inner in node.body if isinstance(node, ast.ClassDef) else ():
                    if isinstance(inner, ast.FunctionDef):
                        names[f"{node.name}.{inner.name}"] = parameters(getattr(value, inner.name))
        found[info.name] = {n: p for n, p in names.items() if "._" not in f".{n}"}
    return found


def options(command, path="infocensor"):
    own = {path: sorted(name for parameter in command.params for name in parameter.opts)}
    for name, inner in getattr(command, "commands", {}).items():
        own |= options(inner, f"{path} {name}")
    return own


def outputs(folder):
    model, rows = infocensor.load(folder), loans(6, seed=1)
    found = {"seeded": model.encode(rows, seed=3), "keyed": model.encode(rows, noise_key=KEY)}
    found["predictions"] = model.predict(found["seeded"])
    found = {name: values.tolist() for name, values in found.items()}
    if model.censor.stochastic:
        table = loans(400, seed=2)
        with torch.no_grad():
            gaussian = model.censor.distribution(model.prepare(table))
        certificate = infocensor.certify(gaussian.mean, gaussian.scale, table["sex"], draws=2000)
        found["certificate"] = asdict(certificate)
    return found


def freeze(out, scratch):
    root = small_project(scratch / "project", PROJECT)
    loans(400).to_csv(table := root / "loans.csv", index=False)
    run("dvc", "repro", cwd=root)
    for name in ("params.yaml", "artifacts/results.json", "reports/summary.csv"):
        shutil.copy(root / name, out)
    shutil.copy(root / "data/processed/loans.parquet", out / "dataset.parquet")
    shutil.copy(ROOT / "examples/sweep.yaml", out)
    shutil.copytree(root / "artifacts/models/loans_sex-infocensor/seed-0", out / "pipeline")
    for name in ("noise", "leace", "prediction"):
        shutil.copytree(root / f"artifacts/baselines/loans_sex-{name}/seed-0", out / name)

    labels = {"target": "repaid", "sensitive": "sex", "drop": "id"}
    infocensor.fit(table, **labels, strength=0.5, epochs=60, dim=4).save(out / "fitted")
    run("infocensor", "export", out / "fitted", "--out", scratch / "export")
    shutil.copy(scratch / "export/inputs.json", out)
    audit = infocensor.audit(loans(400, seed=2), "sex", model=out / "fitted", budget=20)
    models = sorted(path.parent for path in out.glob("*/model.json"))
    documents = {
        "audit": audit.to_dict(),
        "outputs": {folder.name: outputs(folder) for folder in models},
        "names": public_names(),
        "commands": options(importlib.import_module("infocensor.cli").main),
    }
    for name, document in documents.items():
        (out / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    destination.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        # `fit` records its table's name, which must not be a path of this machine.
        os.chdir(folder)
        freeze(destination, Path())
