"""Sweeps on a real Prefect server with two workers. The tests share one cluster, in order."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

import pandas as pd
import psutil
import pytest
from cluster import Cluster
from harness import (
    BIN,
    ROOT,
    compared_runs,
    edit_params,
    mlflow_runs,
    run,
    shared_settings,
    small_project,
    wait_for,
)
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolUpdate
from prefect.settings import PREFECT_API_URL, temporary_settings
from watching import STAGE, add_watched_method, assert_finished_and_usable, wait_until_it_waits

from infocensor.jobs.ledger import read_ledger
from infocensor.jobs.store import Store
from infocensor.pipelines import remote
from infocensor.pipelines.plan import project_plan
from infocensor.pipelines.server import check_server, prefect_server
from infocensor.pipelines.watchdog import watch_for_dead_workers
from infocensor.pipelines.workers import run_workers
from infocensor.project.folder import Project
from infocensor.stages import preprocess
from infocensor.support.errors import CrashError, InputError, JobsFailedError
from infocensor.support.resources import Worker
from infocensor.support.settings import read_yaml
from tests.serving.test_batch import KEY, OTHER, outputs, sharded

pytestmark = pytest.mark.cluster

ONE_MODEL = {
    "run.methods": ["infocensor"],
    "run.baselines": [],
    "run.splits": ["whole"],
    "attack.classical": [],
    "certificate.enabled": False,
}
DEPLOY = ("infocensor", "deploy", "--dead-after", 45)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Every seed, run with no cluster in a project of its own."""
    root = small_project(tmp_path_factory.mktemp("local"), ONE_MODEL)
    (root / "all.yaml").write_text("seeds: [0, 1, 2, 3, 4, 5]")
    run("infocensor", "sweep", "all.yaml", cwd=root, env=shared_settings())
    return Project(root)


@pytest.fixture(scope="module")
def local_table(local):
    return pd.read_csv(local.reports / "sweeps/all/summary.csv").set_index("seed")


def skip_to_the_attacks(local, cluster, seeds):
    """Hands the cluster these seeds' models, so that only their attacks are left."""
    ledger, store = read_ledger(local.sweep_ledgers / "all.json"), Project(cluster.root).store
    for entry in (entry for entry in ledger.entries if entry.seed in seeds):
        for key in (entry.model, entry.encoding, entry.splits["whole"].auxiliary):
            local.store.export(ledger.results[key], cluster.folder / key)
            store.adopt(cluster.folder / key)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, local):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.settings["INFOCENSOR_NOISE_KEY"] = KEY
        cluster.start_prefect()
        cluster.start_mlflow()
        shared = {
            "store": str(cluster.folder / "store"),
            "pool": "infocensor",
            "tracking_uri": cluster.mlflow_uri,
        }
        cluster.root = small_project(cluster.folder / "project", ONE_MODEL | {"compute": shared})
        skip_to_the_attacks(local, cluster, seeds=(1, 2, 3, 5))
        cluster.run(*DEPLOY, cwd=cluster.root)
        cluster.start_worker()
        cluster.start_worker()
        wait_for(
            lambda: len(cluster.post("work_pools/infocensor/workers/filter")) == 2, "both workers"
        )
        yield cluster


def start_sweep(cluster, seed):
    (cluster.root / f"seed{seed}.yaml").write_text(f"seeds: [{seed}]")
    return cluster.start(
        f"sweep{seed}", "infocensor", "sweep", f"seed{seed}.yaml", cwd=cluster.root
    )


@contextmanager
def held_attack(cluster, local, seed):
    """One of the seed's attacks cannot end: its checkpoint is a pipe that nobody writes to."""
    entries = read_ledger(local.sweep_ledgers / "all.json").entries
    key = next(entry for entry in entries if entry.seed == seed).splits["whole"].attacks[0]
    pipe = cluster.folder / "store/checkpoints" / key
    pipe.parent.mkdir(exist_ok=True)
    os.mkfifo(pipe)
    yield key
    pipe.unlink()


def finish_sweep(cluster, seed, driver):
    status, log = driver.wait(timeout=900), (cluster.folder / f"sweep{seed}.log").read_text()
    assert status == 0, log
    return log


def assert_complete(cluster, local_table, seed, folder=None):
    """The table equals the local one, and MLflow has exactly one run for each of its jobs."""
    table = pd.read_csv(cluster.root / (folder or f"reports/sweeps/seed{seed}") / "summary.csv")
    pd.testing.assert_frame_equal(
        table.set_index("seed"), local_table.loc[[seed]], check_exact=True
    )
    runs = [
        r
        for r in mlflow_runs(cluster.mlflow_uri)
        if r.data.tags.get("seed") == str(seed) and r.data.tags["method"] == "infocensor"
    ]
    assert sorted(r.data.tags["kind"] for r in runs) == ["attack", "attack", "model"]
    assert len({r.data.tags["job"] for r in runs}) == 3
    assert {r.info.status for r in runs} == {"FINISHED"}
    return runs


def test_two_warm_workers_take_the_jobs_and_a_second_sweep_computes_nothing(cluster, local_table):
    finish_sweep(cluster, 0, start_sweep(cluster, 0))
    runs = assert_complete(cluster, local_table, 0)
    for worker in ("worker0", "worker1"):
        assert "submitting flow run" in (cluster.folder / f"{worker}.log").read_text()
    assert len({job["infrastructure_pid"] for job in cluster.flow_runs()}) == 2
    (artifact,) = (a for a in cluster.post("artifacts/filter") if a["key"])
    model = next(r for r in runs if r.data.tags["kind"] == "model")
    assert (
        f"{cluster.mlflow_uri}/#/experiments/{model.info.experiment_id}/runs/{model.info.run_id}"
        in artifact["data"]
    )

    (sweep,) = cluster.flow_runs("infocensor-sweep")
    for job in cluster.flow_runs():
        (parent,) = cluster.post(
            "task_runs/filter", task_runs={"id": {"any_": [job["parent_task_run_id"]]}}
        )
        assert parent["flow_run_id"] == sweep["id"] and "task:health_gender" in job["tags"]
    basic = {"task:health_gender", "method:infocensor", "attack:basic", "split:whole"}
    assert sum(basic <= set(job["tags"]) for job in cluster.flow_runs()) == 1
    tables = [json.loads(a["data"]) for a in cluster.post("artifacts/filter") if not a["key"]]
    assert [len(table) for table in tables] == [8, 8]
    logs = "\n".join(entry["message"] for entry in cluster.post("logs/filter"))
    assert "Epoch 6 of 6" in logs and "highest attack accuracy" in logs
    assert all(f"/runs/{r.info.run_id}" in logs for r in runs)
    assert [r.info.run_id for r in compared_runs(cluster.mlflow_uri)] == [model.info.run_id]
    assert f"{cluster.mlflow_uri}/#/experiments/" in cluster.run(
        "infocensor", "ui", cwd=cluster.root
    )

    assert "5 cached, 0 to compute" in finish_sweep(cluster, 0, start_sweep(cluster, 0))
    assert len(cluster.flow_runs()) == 5
    assert_complete(cluster, local_table, 0)


@pytest.mark.slow
def test_ctrl_c_cancels_the_jobs(cluster, local):
    # A shell ignores it for background commands, and the driver would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with held_attack(cluster, local, 1) as key:
        driver = start_sweep(cluster, 1)
        process = cluster.running_job(key)[1]
        driver.send_signal(signal.SIGINT)
        assert driver.wait(timeout=120) == 130
        process.wait(timeout=120)
    assert [r["state_type"] for r in cluster.runs_of(key)] == ["CANCELLED"]


def test_a_killed_job_is_resubmitted(cluster, local, local_table):
    with held_attack(cluster, local, 1) as key:
        driver = start_sweep(cluster, 1)
        cluster.running_job(key)[1].kill()
    assert "crashed" in finish_sweep(cluster, 1, driver)
    assert_complete(cluster, local_table, 1)


@pytest.mark.slow
def test_a_worker_killed_with_its_job_is_noticed(cluster, local, local_table):
    with held_attack(cluster, local, 2) as key:
        driver = start_sweep(cluster, 2)
        cluster.kill(cluster.running_job(key)[0])
    cluster.start_worker()
    assert "stopped sending heartbeats" in finish_sweep(cluster, 2, driver)
    assert_complete(cluster, local_table, 2)


@pytest.mark.slow
def test_a_new_driver_waits_for_a_job_under_way_and_cancelling_ends_it(cluster, local, local_table):
    with held_attack(cluster, local, 5) as key:
        driver = start_sweep(cluster, 5)
        process = cluster.running_job(key)[1]
        cluster.kill(driver)
        driver = start_sweep(cluster, 5)
        wait_for(lambda: len(cluster.flow_runs("infocensor-sweep", "RUNNING")) == 2, "its flow")
        time.sleep(15)
        (only,) = cluster.runs_of(key)
        cluster.post(f"flow_runs/{only['id']}/set_state", state={"type": "CANCELLING"})
    finish_sweep(cluster, 5, driver)
    assert_complete(cluster, local_table, 5)
    process.wait(timeout=60)
    assert sorted(r["state_type"] for r in cluster.runs_of(key)) == ["CANCELLED", "COMPLETED"]


def test_a_worker_that_ends_is_started_again(cluster):
    log = cluster.folder / f"worker{len(cluster.workers) - 1}.log"
    wait_for(lambda: "started!" in log.read_text(), "the first start", seconds=120)
    (worker,) = psutil.Process(cluster.workers[-1].pid).children()
    worker.kill()
    wait_for(lambda: log.read_text().count("started!") == 2, "the second start", seconds=120)


@pytest.mark.slow
def test_work_goes_on_without_mlflow_and_sync_catches_up(cluster, local, local_table):
    with held_attack(cluster, local, 3) as key:
        driver = start_sweep(cluster, 3)
        process = cluster.running_job(key)[1]
        cluster.kill(cluster.mlflow)
        process.kill()
    assert "run `infocensor sync`" in finish_sweep(cluster, 3, driver)
    cluster.start_mlflow()
    cluster.run("infocensor", "sync", cwd=cluster.root)
    assert_complete(cluster, local_table, 3)


def test_dvc_repro_sends_its_training_and_its_attacks_to_the_pool(cluster, local_table):
    edit_params(cluster.root, {"run.seeds": [4], "run.methods": ["infocensor", "standard"]})
    cluster.run("dvc", "repro", "train@health_gender-infocensor", cwd=cluster.root)
    # The later stage's model was sent ahead.
    sent = {job["name"] for job in cluster.flow_runs() if "seed 4" in job["name"]}
    assert sent == {"health_gender-infocensor lambda=0.5 seed 4", "health-standard seed 4"}
    edit_params(cluster.root, {"run.methods": ["infocensor"]})
    cluster.run("dvc", "repro", cwd=cluster.root)

    table = pd.read_csv(cluster.root / "reports/summary.csv").set_index("seed")
    pd.testing.assert_frame_equal(table, local_table.loc[[4]], check_exact=True)
    for key in read_ledger(cluster.root / "artifacts/results.json").results:
        (flow_run,) = cluster.runs_of(key)
        assert flow_run["state_type"] == "COMPLETED" and flow_run["infrastructure_pid"]


def test_a_training_on_the_pool_is_live_in_mlflow_and_a_queued_one_is_not_running(cluster):
    compute = read_yaml(cluster.root / "params.yaml")["compute"]
    root = small_project(cluster.folder / "watched", ONE_MODEL | {"compute": compute})
    go_on = add_watched_method(root)
    driver = cluster.start("watching", "dvc", "repro", STAGE, cwd=root)
    run_id, waited_at = wait_until_it_waits(cluster.mlflow_uri).info.run_id, time.time()
    go_on.write_text("go")
    assert driver.wait(timeout=300) == 0, (cluster.folder / "watching.log").read_text()
    assert_finished_and_usable(cluster.mlflow_uri, root, run_id, waited_at)

    # Three trainings, of which the two workers can begin only two.
    go_on.unlink()
    edit_params(root, {"run.seeds": [11, 12, 13]})
    driver = cluster.start("watching", "dvc", "repro", STAGE, cwd=root)

    def states():
        tagged = {"tags": {"all_": ["method:watched"]}}
        tasks = cluster.post("task_runs/filter", task_runs=tagged)
        return sorted(task["state_type"] for task in tasks if " seed 1" in task["name"])

    wait_for(lambda: states() == ["PENDING", "RUNNING", "RUNNING"], "two of three", seconds=300)
    go_on.write_text("go")
    assert driver.wait(timeout=300) == 0


def test_a_pool_rides_out_a_proxy_says_it_has_no_worker_and_gives_a_stuck_job_up(
    cluster, local, monkeypatch, capsys
):
    cluster.run(*DEPLOY, "--pool", "empty", cwd=cluster.root)
    made, polls = [], []

    def fault(path, answer):
        """The first request for a run arrives, but its answer is lost."""
        if path.endswith("/create_flow_run"):
            made.append(answer.json()["id"])
            return 504 if len(made) == 1 else None
        if made and path.endswith("/flow_runs/filter"):
            polls.append(path)
            if len(polls) == 7:
                cluster.post(f"flow_runs/{made[0]}/set_state", state={"type": "PENDING"})
            return 503 if len(polls) < 5 else None

    monkeypatch.setattr(remote, "POLL_SECONDS", 0.05)
    preprocess.run(local, "health")
    job = next(iter(project_plan(local).jobs.values()))
    with (
        cluster.proxy(fault) as address,
        temporary_settings({PREFECT_API_URL: address}),
    ):
        assert "live workers" in remote.describe_pool("infocensor")
        with pytest.raises(InputError, match="no live worker"):
            remote.describe_pool("empty")
        with pytest.raises(JobsFailedError, match="did not start"):
            remote.Pool("empty", local.store, 1, start_minutes=0.01).run(job)
    assert capsys.readouterr().err.count("no live worker") == 1
    assert made[0] == made[1]
    (left,) = cluster.post("flow_runs/filter", flow_runs={"id": {"any_": made}})
    assert left["state_type"].startswith("CANCEL")


def test_a_sweep_and_a_worker_wait_for_a_server_that_is_away_at_their_start(cluster, capsys):
    refusals = iter([503] * 4 + [None] + [503] * 2)
    with (
        cluster.proxy(
            lambda path, _: next(refusals, None) if "work_pools" in path else None
        ) as address,
        temporary_settings({PREFECT_API_URL: address}),
    ):
        with pytest.raises(InputError, match="status 503"):
            check_server()
        with prefect_server(required=True):
            assert "Waiting" in capsys.readouterr().err
        with pytest.raises(InputError, match="no pool 'absent'"):
            run_workers("absent", [Worker()])


def test_the_driver_crashes_a_silent_run_that_the_automation_missed(cluster, local):
    (automation,) = (a for a in cluster.post("automations/filter") if "empty:" in a["name"])
    job, store = next(iter(project_plan(local).jobs.values())), Store(str(cluster.folder / "none"))
    with temporary_settings({PREFECT_API_URL: cluster.api}), ThreadPoolExecutor() as threads:
        with get_client(sync_client=True) as client:
            watch_for_dead_workers(client, "empty", "process", seconds=10)
            pool = remote.Pool("empty", store, 1)
            client.delete_automation(automation["id"])
        waiting = threads.submit(copy_context().run, pool.run, job)
        try:
            (taken,) = wait_for(
                lambda: [r for r in cluster.runs_of(job.key) if r["state_type"] == "SCHEDULED"],
                "a run",
            )
            cluster.post(f"flow_runs/{taken['id']}/set_state", state={"type": "PENDING"})
            with pytest.raises(CrashError, match="heartbeats"):
                waiting.result(timeout=300)
        finally:
            pool.close()


def test_workers_encode_shards_with_their_own_key_and_refuse_another(cluster):
    sharded(folder := cluster.folder / "encoding")
    (folder / "in/b.parquet").rename(folder / "in/{b}.parquet")
    command = ["infocensor", "encode", folder / "model", folder / "in", "--id", "id", "--out"]
    cluster.run(*command, folder / "here", cwd=cluster.root)
    told = cluster.run(*command, folder / "there", "--pool", "infocensor", cwd=cluster.root)
    assert "Wrote 120 rows" in told
    assert outputs(folder / "there") == outputs(folder / "here")
    command += [folder / "other", "--pool", "infocensor", "--noise-key", OTHER]
    command[3] = folder / "in/a.parquet"
    asked = {"cwd": cluster.root, "env": cluster.environment("driver"), "capture_output": True}
    refused = subprocess.run(
        [BIN / command[0], *command[1:]], **asked | {"env": os.environ | asked["env"]}
    )
    assert (refused.returncode, outputs(folder / "other")) == (1, {})
    assert b"is not the key of this run" in refused.stderr
    assert b"Traceback" not in refused.stderr
    kept = [p for p in cluster.folder.rglob("*") if p.is_file()]
    assert not any(key.encode() in path.read_bytes() for path in kept for key in (KEY, OTHER))


def test_deploy_keeps_a_pools_pause_and_limit(cluster):
    template = [
        "--pool",
        "pods",
        "--kubernetes-template",
        ROOT / "deploy/kubernetes-job-template.json",
    ]
    assert "pods (kubernetes, concurrency limit 8)" in cluster.run(
        *DEPLOY, *template, cwd=cluster.root
    )
    with temporary_settings({PREFECT_API_URL: cluster.api}), get_client(sync_client=True) as client:
        client.update_work_pool("pods", WorkPoolUpdate(is_paused=True, concurrency_limit=3))
    assert "concurrency limit 3, paused" in cluster.run(*DEPLOY, *template, cwd=cluster.root)


def test_a_worker_of_another_version_refuses_the_job(cluster):
    (deployment,) = cluster.post(
        "deployments/filter", deployments={"name": {"any_": ["infocensor"]}}
    )
    parameters = {"job": {}, "key": "", "store": "", "version": "0.0.0"}
    cluster.post(f"deployments/{deployment['id']}/create_flow_run", parameters=parameters)
    wait_for(lambda: cluster.runs_of("")[0]["state_type"] == "FAILED", "the refusal", pause=1)
    (refused,) = cluster.runs_of("")
    assert "Refused: the worker has infocensor" in refused["state"]["message"]


@pytest.mark.slow
def test_deploy_can_be_repeated_and_its_schedule_fires_by_itself(cluster, local_table):
    (cluster.root / "nightly.yaml").write_text("seeds: [0]")
    for _ in range(2):
        cluster.run(*DEPLOY, "nightly.yaml", "--cron", "* * * * *", cwd=cluster.root)
    deployments = cluster.post("deployments/filter")
    assert sorted(
        len(d["schedules"]) for d in deployments if d["name"] not in ("empty", "pods")
    ) == [0, 1]
    # An automation watches each pool, and one more the drivers that were started by hand.
    for kind, count in (("automations", 3), ("work_pools", 2)):
        names = [found["name"] for found in cluster.post(f"{kind}/filter")]
        assert sum("infocensor" in name for name in names) == count
    cluster.start("scheduled", "infocensor", "worker", "--driver")
    wait_for(
        lambda: any(
            r["auto_scheduled"] for r in cluster.flow_runs("infocensor-sweep", "COMPLETED")
        ),
        "the schedule",
        pause=2,
    )
    assert_complete(cluster, local_table, 0, "reports/sweeps/nightly")
