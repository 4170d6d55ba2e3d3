"""MLflow's runs during a training on this machine, and its comparison afterwards."""

import io
import subprocess
import tarfile
import time

import psutil
import pytest
from generated import health_table
from harness import (
    LIGHT,
    ROOT,
    SMALL,
    background,
    compared_runs,
    edit_params,
    kill_tree,
    mlflow_runs,
    run,
    small_project,
)
from mlflow import MlflowClient
from watching import (
    STAGE,
    add_watched_method,
    assert_finished_and_usable,
    wait_until_it_waits,
    watched_run,
)

from infocensor.tracking.connection import local_uri, open_client


def test_a_run_is_live_through_a_stop_a_kill_and_a_failure_and_ends_as_a_model(tmp_path):
    root, log = small_project(tmp_path / "project", LIGHT), tmp_path / "log"
    signal, uri = add_watched_method(root), local_uri(root)
    open_client(None, root)

    with background("dvc", "repro", STAGE, cwd=root, log=log) as dvc:
        run_id = wait_until_it_waits(uri).info.run_id
        below = psutil.Process(dvc.pid).children(recursive=True)
        next(p for p in below if "infocensor" in p.cmdline() and "train" in p.cmdline()).terminate()
        assert dvc.wait() != 0
    assert watched_run(uri).info.status == "KILLED"

    with background("dvc", "repro", STAGE, cwd=root, log=log) as dvc:
        wait_until_it_waits(uri)
        kill_tree(dvc.pid)
    run("infocensor", "sync", cwd=root, status=2)
    assert watched_run(uri).info.status == "KILLED"

    waited_at = time.time()
    signal.write_text("fail")
    with background("dvc", "repro", STAGE, cwd=root, log=log) as dvc:
        assert dvc.wait() != 0
    failed = watched_run(uri)
    assert failed.info.status == "FAILED" and "as asked" in failed.data.tags["error"]
    assert not compared_runs(uri)
    source = (root / "watched_method.py").read_text().splitlines()
    line = next(number for number, text in enumerate(source, 1) if "as asked" in text)
    assert f"watched_method.py, line {line}, in begin_epoch)\n" in log.read_text()

    signal.write_text("go")
    assert "validation accuracy" in run("dvc", "repro", STAGE, cwd=root)
    assert_finished_and_usable(uri, root, run_id, waited_at)


@pytest.mark.usefixtures("shared_prefect")
def test_after_another_profile_only_its_runs_are_compared_and_a_deleted_run_returns(tmp_path):
    changes = LIGHT | {"run.methods": ["tilted"]}
    root = small_project(tmp_path / "project", changes)
    run("dvc", "exp", "run", cwd=root)
    run("infocensor", "profile", "cpu", cwd=root)
    edit_params(root, SMALL | changes | {"baselines.prediction.trees": 5})
    run("dvc", "repro", cwd=root)
    (current,) = compared_runs(uri := local_uri(root))
    assert current.data.tags["profile"] == "cpu"
    client = MlflowClient(uri)
    assert client.get_run(current.data.tags["base_run"]).data.tags["method"] == "prediction"

    def family():
        runs = mlflow_runs(uri)
        children = (r for r in runs if r.data.tags.get("mlflow.parentRunId") == current.info.run_id)
        return {r.info.run_id for r in (*compared_runs(uri), *children)}

    before = family()
    for run_id in before:
        client.delete_run(run_id)
    run("infocensor", "sync", cwd=root)
    assert len(before) == 3 and family() == before


@pytest.mark.slow
@pytest.mark.usefixtures("shared_prefect")
def test_a_project_of_0_4_runs_after_upgrade_and_keeps_its_mlflow_runs(tmp_path):
    source = subprocess.check_output(["git", "archive", "ac7ea8d"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(source)) as archive:
        archive.extractall(tmp_path / "old")
    old, root = {"PYTHONPATH": str(tmp_path / "old/src")}, tmp_path / "project"
    assert run("infocensor", "--version", env=old).strip() == "0.4.0"
    run("infocensor", "init", root, "--profile", "quick", env=old)
    health_table().to_csv(root / "health.csv", index=False)
    small = {key.replace(".defaults", ""): value for key, value in SMALL.items()}
    edit_params(root, small | LIGHT | {"run.methods": ["infocensor"], "run.baselines": ["noise"]})
    run("dvc", "repro", cwd=root, env=old)
    before = {r.info.run_id: r.data.metrics for r in mlflow_runs(local_uri(root))}

    assert "params.yaml.1.old" in run("infocensor", "upgrade", cwd=root)
    run("infocensor", "sync", cwd=root)
    assert {r.info.run_id for r in compared_runs(local_uri(root))} < before.keys()
    run("dvc", "repro", cwd=root)
    after = {r.info.run_id: r.data.metrics for r in mlflow_runs(local_uri(root))}
    assert all(metrics.items() <= after[run_id].items() for run_id, metrics in before.items())
    names = {r.info.run_name for r in compared_runs(local_uri(root))}
    assert names == {"infocensor lambda=0.5", "noise scale=2"}
