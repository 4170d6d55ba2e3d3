"""Which stages the real DVC runs after each kind of change, in a copy of the checkout.

The tests share one project, in order.
"""

import json
import subprocess
import sys

import pytest
from generated import health_table, loans
from harness import (
    LIGHT,
    SMALL,
    compared_runs,
    copy_checkout,
    edit_params,
    run,
    shared_settings,
    stages_run,
)
from mlflow import MlflowClient

from infocensor.project.profiles import apply_profile
from infocensor.tracking.connection import local_uri
from infocensor.tracking.views import view_links

FOLLOWING = ["attack@whole", "aggregate", "report"]
LAMBDA = "methods.infocensor.per_task.health_gender.lambda"


def dvc(root, *arguments):
    environment = shared_settings() | {"INFOCENSOR_PYTHON": sys.executable}
    return stages_run(run("dvc", *arguments, cwd=root, env=environment))


def git(root, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def compared(root):
    return {run.data.tags["method"]: run for run in compared_runs(local_uri(root))}


def reports_link(root):
    return view_links(MlflowClient(local_uri(root)), "")["infocensor/reports"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = copy_checkout(tmp_path_factory.mktemp("checkout"))
    health_table().to_csv(root / "health.csv", index=False)
    apply_profile(root / "params.yaml", "quick")
    two_by_two = {
        "run.tasks": ["health_age", "health_gender"],
        "run.methods": ["vae", "infocensor"],
    }
    edit_params(root, SMALL | LIGHT | two_by_two)
    git(root, "init", "-q")
    git(root, "config", "user.name", "test")
    git(root, "config", "user.email", "test@example.org")
    git(root, "add", "-A")
    git(root, "commit", "-qm", "Start")
    dvc(root, "repro")
    return root


def test_with_one_split_the_comparison_is_sorted_by_attack_and_names_the_commit(root):
    runs = compared_runs(local_uri(root))
    assert len(runs) == 2
    assert runs[0].data.metrics["attack"] <= runs[1].data.metrics["attack"]
    for model in runs:
        assert model.data.tags["mlflow.source.git.commit"] == git(root, "rev-parse", "HEAD")
        assert [given.dataset.name for given in model.inputs.dataset_inputs] == ["health"]


def test_a_help_text_reruns_nothing(root):
    replace_in(root / "src/infocensor/cli/pipeline.py", "The work pool.", "The pool to use.")
    assert dvc(root, "repro") == []


def test_a_docstring_reruns_only_the_hashing_of_the_code(root):
    for name in ("models/methods/vae.py", "src/infocensor/data/preprocess.py", "stages/report.py"):
        replace_in(root / name, '"""', '"""Reworded. ')
    assert dvc(root, "repro") == ["fingerprint"]


def test_one_lambda_reruns_one_model_and_its_revert_restores_the_comparison(root):
    before, link = compared(root), reports_link(root)
    edit_params(root, {LAMBDA: 0.1})
    assert dvc(root, "repro") == ["plan", "train@health_gender-infocensor", *FOLLOWING]
    assert len(compared_runs(local_uri(root))) == 2
    assert compared(root)["infocensor"].info.run_name == "infocensor lambda=0.1"
    assert reports_link(root) != link

    edit_params(root, {LAMBDA: None})
    assert dvc(root, "repro") == ["plan", "report"]
    assert {r.info.run_id for r in compared_runs(local_uri(root))} == {
        r.info.run_id for r in before.values()
    }
    assert reports_link(root) == link


def test_an_edit_of_one_method_reruns_that_methods_training(root):
    with (root / "models/methods/vae.py").open("a") as file:
        file.write("EDITED = True\n")
    trainings = ["train@health_age-vae", "train@health_gender-vae"]
    assert dvc(root, "repro") == ["fingerprint", "plan", *trainings, *FOLLOWING]


def test_a_new_dataset_reruns_no_stage_of_health(root):
    loans(600).to_csv(root / "loans.csv", index=False)
    declared = {"kind": "table", "target": "repaid", "sensitive": {"sex": "sex"}, "drop": ["id"]}
    training = {"network": {"kind": "mlp", "dim": 8}, "schedule": {"epochs": 2}}
    edit_params(root, {"preprocess.loans": declared, "train.loans": training})
    run("infocensor", "data", "add", "loans", "loans.csv", cwd=root)
    trainings = ["train@loans_sex-vae", "train@loans_sex-infocensor"]
    assert dvc(root, "repro") == ["fetch", "preprocess@loans", "plan", *trainings, *FOLLOWING]


def test_an_override_of_the_methods_own_key_changes_the_model_of_every_task(root):
    def trained(task):
        path = root / f"artifacts/models/{task}-infocensor/seed-0/result.json"
        result = json.loads(path.read_text())
        return result["job"]["config"]["lambda"], result["files"]["encoder.safetensors"]

    before = {task: trained(task) for task in ("health_age", "health_gender")}
    dvc(root, "exp", "run", "--name", "strong", "-S", "methods.infocensor.lambda=5")
    for task, (_, weights) in before.items():
        assert trained(task)[0] == 5 and trained(task)[1] != weights
    assert compared(root)["infocensor"].data.tags["dvc.experiment"] == "strong"
