"""Real DVC, Prefect and MLflow, on generated data, in a path with a space."""

import json
import shutil
import subprocess

import pandas as pd
import psutil
import pytest
from harness import (
    ROOT,
    background,
    edit_params,
    free_port,
    mlflow_runs,
    run,
    small_project,
    stages_run,
    wait_for,
    wait_for_server,
)
from mlflow import MlflowClient

import infocensor
from infocensor.tracking.connection import local_uri

METHODS = ["standard", "adversarial", "tiprdc", "vae", "infocensor", "tilted"]
# A run for each model and for each of its six attack jobs, and one for the reports.
# Under each split a model has four attack jobs. The two that release a class have no inversion.
ATTACKS = 2 * (7 * 4 + 2 * 3)
RUNS = 9 + ATTACKS + 1


def stored_results(root):
    return {
        path.name: json.loads(path.read_text())
        for path in (root / ".infocensor/store/results").glob("[!.]*")
    }


def grid_results(root):
    return {
        name: result
        for name, result in stored_results(root).items()
        if result["job"]["kind"] == "grid"
    }


def summary(root):
    return pd.read_csv(root / "reports/summary.csv")


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A project whose attack stage was killed part of the way, and which was then run again."""
    root = small_project(tmp_path_factory.mktemp("pipeline") / "my project")
    with background("dvc", "repro", cwd=root, log=root.parent / "log") as dvc:
        wait_for(
            lambda: len(grid_results(root)) >= 4 or dvc.poll() is not None,
            "some attacks",
            pause=0.05,
        )
        assert dvc.poll() is None, (root.parent / "log").read_text()
        descendants = psutil.Process(dvc.pid).children(recursive=True)
        next(p for p in descendants if p.cmdline()[-3:-1] == ["stage", "attack"]).kill()
        assert dvc.wait() != 0
    orphans = [p for p in psutil.wait_procs(descendants, timeout=60)[1] if p.status() != "zombie"]
    for orphan in orphans:
        orphan.kill()
    before = grid_results(root)
    assert not (root / "reports").exists()
    return root, before, orphans, run("dvc", "repro", cwd=root)


@pytest.fixture
def root(interrupted):
    return interrupted[0]


def test_a_killed_run_keeps_its_attack_results_and_leaves_no_process(interrupted):
    root, before, orphans, _ = interrupted
    after = grid_results(root)
    assert 4 <= len(before) < len(after) == 9 * 2 * 2
    assert all(after[name] == result for name, result in before.items())
    assert not orphans


def test_a_run_writes_every_column_of_the_published_summary(root):
    assert set(pd.read_csv(ROOT / "docs/results/summary.csv")) <= set(summary(root))


def test_no_process_outlives_its_stage_and_a_later_stage_has_its_model_begun(tmp_path):
    changes = {"run.methods": ["vae", "standard"], "methods.vae.schedule": {"epochs": 20}}
    root = small_project(tmp_path / "project", changes)
    run("dvc", "repro", "train@health_gender-vae", cwd=root, env={"MARK": str(tmp_path)})

    def ours():
        found = [p.info for p in psutil.process_iter(["environ", "status", "cmdline"])]
        return [p for p in found if (p["environ"] or {}).get("MARK") == str(tmp_path)]

    assert [p["cmdline"] for p in ours() if "resource_tracker" not in str(p["cmdline"])] == []
    trained = {result["job"]["method"] for result in stored_results(root).values()}
    assert trained >= {"vae", "standard"}
    assert [path.name for path in (root / "artifacts/models").glob("health*")] == [
        "health_gender-vae"
    ]


def test_idle_workers_begin_the_other_splits_attacks_while_prefect_starts(tmp_path):
    root = small_project(tmp_path / "project", {"run.methods": ["standard"], "run.baselines": []})
    run("dvc", "repro", "attack@whole", cwd=root)
    whole = json.loads((root / "artifacts/attacks/whole.json").read_text())["results"]
    ahead = {r["key"]: r for r in stored_results(root).values() if r["key"] not in whole}
    assert ahead and not (root / "artifacts/attacks/train.json").exists()
    run("dvc", "repro", "attack@train", cwd=root)
    train = json.loads((root / "artifacts/attacks/train.json").read_text())["results"]
    assert all(train[key]["started"] == result["started"] for key, result in ahead.items())


def test_the_reports_hold_every_attack_result(interrupted):
    root, _, _, output = interrupted
    table, attacks = summary(root), pd.read_parquet(root / "reports/attacks.parquet")
    assert list(table["method"].unique()) == [*METHODS, "noise", "leace", "prediction"]
    assert (table["status"] == "ok").all()
    assert set(table.dropna(subset="certified")["method"]) == {*METHODS[-2:], "noise", "prediction"}
    cells = attacks[attacks["attack"].isin(["basic", "decensor"])]
    assert (
        len(cells.drop_duplicates(["method", "split", "attack", "lr", "dropout", "weight_decay"]))
        == 9 * 32
    )
    best = cells.pivot_table("accuracy", ["method", "split"], "attack", aggfunc="max")
    ours = table.set_index(["method", "split"]).sort_index()[["basic", "decensor"]]
    assert ours.to_numpy() == pytest.approx(best.to_numpy(), abs=1e-5)
    assert "# Table 1" in output and "Table 4" in output and "lower is better" in output
    assert "NOT the published dataset" in output
    assert "(83.1)" not in output


def test_the_frontier_passes_through_the_class_releases_and_the_table_names_their_classifier(root):
    limit = pd.read_csv(root / "reports/limit.csv").set_index("lambda")
    table = summary(root).query("split == 'train'").set_index("method")
    for strength, method in ((0, "prediction"), (1, "tilted")):
        for column in ("accuracy", "certified"):
            assert limit.loc[strength, column] == pytest.approx(table.loc[method, column], abs=1e-5)
    assert "tilted and prediction: the class comes from" in (root / "reports/table1.md").read_text()


def test_a_second_run_does_nothing_and_dvc_shows_the_results(root):
    assert "Running stage" not in run("dvc", "repro", cwd=root)
    shown = json.loads(run("dvc", "metrics", "show", "--json", cwd=root))[""]["data"]
    metrics = shown["metrics/health_gender-infocensor"]["data"]
    rows = summary(root).query("method == 'infocensor'").set_index("split")
    for split in ("whole", "train"):
        assert metrics[f"attack_{split}"] == pytest.approx(rows["attack"][split], abs=1e-4)
    assert metrics["avg_spd"] == pytest.approx(rows["avg_spd"]["whole"], abs=1e-4)
    run("dvc", "plots", "show", cwd=root)
    plots = (root / "dvc_plots/index.html").read_text()
    assert "task_loss" in plots and "validation_accuracy" in plots


def test_mlflow_holds_one_run_per_job_with_attacks_under_their_model(root):
    runs = mlflow_runs(local_uri(root))
    models = {r.info.run_id: r for r in runs if r.data.tags["kind"] == "model"}
    attacks = [r for r in runs if r.data.tags["kind"] == "attack"]
    assert (len(models), len(attacks), len(runs)) == (9, ATTACKS, RUNS)
    assert all(
        models[r.data.tags["mlflow.parentRunId"]].data.tags["method"] == r.data.tags["method"]
        for r in attacks
    )
    (ours,) = (r for r in models.values() if r.data.tags["method"] == "infocensor")
    row = summary(root).set_index(["method", "split"]).loc["infocensor", "whole"]
    assert ours.data.metrics["basic_whole"] == pytest.approx(row["basic"], abs=1e-5)
    assert ours.data.params["method.kappa"] == "0.5"
    shared = {frozenset(n for n in r.data.params if "method." not in n) for r in models.values()}
    assert len(shared) == 1
    assert sum("method.lambda" in r.data.params for r in models.values()) == 5
    assert (
        len(MlflowClient(local_uri(root)).get_metric_history(ours.info.run_id, "epoch/task_loss"))
        == 6
    )
    for attack in attacks:
        figures = attack.data.metrics
        assert figures[f"attack_accuracy/{attack.data.tags['best']}"] == figures["attack_accuracy"]
    client = MlflowClient(local_uri(root))
    (report,) = [r for r in runs if r.data.tags["kind"] == "report"]
    files = {file.path for file in client.list_artifacts(report.info.run_id)}
    assert {"table1.md", "index.html"} <= files

    # As 0.2.0 left them: a view that the UI does not list, and attacks that name no setting.
    experiment, view = ours.info.experiment_id, "mlflow.sharedViewState.methods"
    client.set_experiment_tag(experiment, view, '{"orderByAsc": true}')
    client.set_experiment_tag(experiment, "mlflow.note.content", "Mine")
    client.delete_tag(attacks[0].info.run_id, "chosen")
    run("infocensor", "sync", cwd=root)
    assert len(mlflow_runs(local_uri(root))) == len(runs)
    tags = client.get_experiment(experiment).tags
    assert (
        "attack_whole" in json.loads(tags[view])["state"] and tags["mlflow.note.content"] == "Mine"
    )
    assert client.get_run(attacks[0].info.run_id).data.tags == attacks[0].data.tags


@pytest.mark.slow
def test_sync_repairs_a_moved_folder_and_rebuilds_a_lost_mirror(root, tmp_path):
    def check(folder):
        run("infocensor", "sync", cwd=folder)
        runs = mlflow_runs(local_uri(folder))
        model = next(r for r in runs if r.data.tags["kind"] == "model")
        assert len(runs) == RUNS
        assert model.info.artifact_uri.startswith(folder.as_uri())
        logged = MlflowClient(local_uri(folder)).get_logged_model(model.data.tags["model_id"])
        assert logged.artifact_location.startswith(folder.as_uri())

    check(shutil.copytree(root, tmp_path / "moved"))
    check(
        shutil.copytree(
            root, tmp_path / "pulled", ignore=shutil.ignore_patterns("ml*", ".infocensor")
        )
    )


@pytest.mark.usefixtures("shared_prefect")
@pytest.mark.slow
def test_an_uninterrupted_sweep_from_nothing_gives_the_same_table(root, tmp_path):
    other = small_project(tmp_path / "other", {"compute.workers": 1})
    (other / "all.yaml").write_text("")
    assert " 0 cached" in run("infocensor", "sweep", "all.yaml", "--dry-run", cwd=other)
    run("infocensor", "sweep", "all.yaml", cwd=other)
    for name in ("summary.csv", "table1.md", "table4.md"):
        assert (other / "reports/sweeps/all" / name).read_text() == (
            root / "reports" / name
        ).read_text()
    assert " 0 to run" in run("infocensor", "sweep", "all.yaml", "--dry-run", cwd=other)


def test_a_pipeline_model_encodes_raw_and_processed_rows_alike(root):
    model = infocensor.load(root / "artifacts/models/health_gender-infocensor")
    raw, processed = (
        model.encode(root / name, seed=1)
        for name in ("health.csv", "data/processed/health.parquet")
    )
    assert raw[:600] == pytest.approx(processed, abs=1e-4)


@pytest.mark.usefixtures("shared_prefect")
@pytest.mark.slow
def test_studies_are_stages_that_reuse_the_runs_models(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    assert "Not run" in (copy / "reports/index.html").read_text()
    run("infocensor", "studies", "table3", "figure4", cwd=copy)
    before, output = stored_results(copy), run("dvc", "repro", cwd=copy)
    ran = stages_run(output)
    assert ran == ["plan", "table@table3", "figure@figure4", "report"]
    fresh = [r["job"] for name, r in stored_results(copy).items() if name not in before]
    assert [len(job["sensitive"]) for job in fresh if job["kind"] == "train"] == [2]
    claims = pd.read_csv(copy / "reports/claims.csv")
    assert set(claims.query("verdict != 'not run'")["source"]) == {
        *("table1", "table3", "table4", "figure4")
    }
    (copy / "reports/figure4.png").unlink()
    run("dvc", "checkout", cwd=copy)
    assert (copy / "reports/figure4.png").is_file()


def commit(root):
    identity = ["user.name", "test"], ["user.email", "test@example.org"]
    for command in (
        *(["config", *pair] for pair in identity),
        ["add", "-A"],
        ["commit", "-qm", "Start"],
    ):
        subprocess.run(["git", *command], cwd=root, check=True)


@pytest.mark.usefixtures("shared_prefect")
def test_a_colleague_who_pulls_has_the_tables_the_ui_and_a_warm_cache(root, tmp_path):
    ours, theirs = shutil.copytree(root, tmp_path / "ours"), tmp_path / "theirs"
    run("dvc", "remote", "add", "--default", "team", tmp_path / "remote", cwd=ours)
    commit(ours)
    run("dvc", "push", cwd=ours)
    subprocess.run(["git", "clone", "-q", ours, theirs], check=True)
    run("infocensor", "upgrade", cwd=theirs)
    run("dvc", "pull", cwd=theirs)
    assert summary(theirs).equals(summary(root))

    port = free_port()
    with background("infocensor", "ui", "--port", port, cwd=theirs, log=tmp_path / "log") as ui:
        wait_for_server(f"http://127.0.0.1:{port}/health", ui)
        assert len(mlflow_runs(f"http://127.0.0.1:{port}")) == RUNS

    edit_params(theirs, {"methods.vae.beta": 0.05})
    run("dvc", "repro", cwd=theirs)
    before = stored_results(root)
    made = [result for name, result in stored_results(theirs).items() if result != before.get(name)]
    # The auxiliary models' features are too large to share, and quick to make again.
    kinds = ["auxiliary"] * 2 + ["classical"] * 4 + ["encode"] + ["grid"] * 4 + ["train"]
    assert sorted(result["job"]["kind"] for result in made) == kinds
    others = [summary(folder).query("method != 'vae'") for folder in (root, theirs)]
    assert others[0].equals(others[1])

    assert "with 10 results" in run("infocensor", "store", "prune", cwd=theirs)
    (theirs / "all.yaml").write_text("")
    assert " 0 to run" in run("infocensor", "sweep", "all.yaml", "--dry-run", cwd=theirs)


@pytest.mark.usefixtures("shared_prefect")
def test_editing_one_weight_recomputes_that_method_alone(root, tmp_path):
    commit(copy := shutil.copytree(root, tmp_path / "copy"))
    before = stored_results(copy)
    output = run("dvc", "exp", "run", "--temp", "-S", "methods.vae.beta=0.05", cwd=copy)
    ran = stages_run(output)
    assert [stage for stage in ran if stage.startswith("train")] == ["train@health_gender-vae"]
    kinds = sorted(
        result["job"]["kind"] for name, result in stored_results(copy).items() if name not in before
    )
    assert kinds == ["classical"] * 4 + ["encode"] + ["grid"] * 4 + ["train"]
    assert len(mlflow_runs(local_uri(copy))) == RUNS + 1 + 8 + 1


def test_only_their_owner_reads_the_training_rows_of_a_pipelines_models(root):
    files = list(root.glob("artifacts/*/*/seed-0/training_rows.safetensors"))
    assert {file.stat().st_mode & 0o077 for file in files} == {0}
    assert not list(root.glob("mlartifacts/**/training_rows.safetensors"))
    cached = {file.read_bytes() for file in root.glob(".dvc/cache/**/*") if file.is_file()}
    assert files[0].with_name("encoder.safetensors").read_bytes() in cached
    assert cached.isdisjoint(file.read_bytes() for file in files)
