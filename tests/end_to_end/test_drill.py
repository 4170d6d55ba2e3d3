"""One sweep of 1,000 small jobs: in peace on one machine, and across hosts under 100 faults."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from unittest import mock

import httpx
import psutil
import pytest
from full_cluster import FullCluster
from harness import BIN, mlflow_runs, run, small_project, wait_for
from s3fs import S3FileSystem

from infocensor.jobs.ledger import read_ledger
from infocensor.pipelines import SWEEP_FLOW
from infocensor.project.folder import Project
from tests.end_to_end.test_cluster import DEPLOY, ONE_MODEL

pytestmark = pytest.mark.drill

SEEDS, JOBS, WORKERS = 200, 1000, ("first", "second")
KILLS = {"job": 40, "worker": 15, "driver": 8, "cut": 6, "slow": 20}
OUTAGES = {"postgres": 4, "prefect": 2, "mlflow": 2, "store": 2, "proxy": 1}
# The first jobs meet no fault, and show what a job costs.
CALM, PROXY_SECONDS, SLOW_SECONDS = 60, 100, 8


def project(root, changes=()):
    small_project(root, ONE_MODEL | dict(changes))
    (root / "drill.yaml").write_text(f"seeds: {list(range(SEEDS))}")
    return root


def outcome(root):
    results = read_ledger(Project(root).sweep_ledgers / "drill.json").results
    return results, (root / "reports/sweeps/drill/summary.csv").read_text()


def start_driver(cluster):
    command = cluster.on("driver", BIN / "infocensor", "sweep", "drill.yaml", cwd="project")
    cluster.driver = cluster.start("driver", *command)


@pytest.fixture
def cluster(tmp_path):
    with FullCluster(tmp_path) as cluster:
        cluster.start_servers()
        shared = {
            "store": "s3://drill/jobs",
            "pool": "infocensor",
            "tracking_uri": cluster.mlflow_uri,
        }
        cluster.root = project(tmp_path / "hosts/driver/project", {"compute": shared})
        cluster.run(*DEPLOY, cwd=cluster.root)
        for host in WORKERS:
            cluster.start_worker(host)
        start_driver(cluster)
        names = "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
        access = zip(
            ("endpoint_url", "key", "secret"), map(cluster.settings.get, names), strict=True
        )
        cluster.bucket = S3FileSystem(**dict(access))
        yield cluster


def stored_results(cluster):
    assert cluster.driver.poll() in (None, 0), f"see {cluster.folder / 'driver.log'}"
    with suppress(FileNotFoundError):
        return cluster.bucket.ls("drill/jobs/results", refresh=True)
    return []


def delivered(cluster):
    stored_results(cluster)
    return (cluster.folder / "driver.log").read_text().count("Finished in state Completed")


def busy(cluster):
    """A host that is in the middle of a job, with that job's process and run."""

    def find():
        running = {run["infrastructure_pid"]: run for run in cluster.flow_runs(state="RUNNING")}
        for host, worker in cluster.workers.items():
            for child in psutil.Process(worker.pid).children(recursive=True):
                if str(child.pid) in running:
                    return host, child, running[str(child.pid)]

    return wait_for(find, "a job")


def cut_off(cluster):
    """The host comes back once another has done its job."""
    while True:
        host, _, taken = busy(cluster)
        cluster.connect(host, False)
        if taken["id"] in [run["id"] for run in cluster.flow_runs(state="RUNNING")]:
            break
        cluster.connect(host, True)
    key = taken["parameters"]["key"]

    def settled():
        (now,) = cluster.post("flow_runs/filter", flow_runs={"id": {"any_": [taken["id"]]}})
        return now["state_type"] != "RUNNING" and any(key in n for n in stored_results(cluster))

    wait_for(settled, "another host to do the job", seconds=1200, pause=3)
    cluster.connect(host, True)


def strike(cluster, fault, chance):
    if fault == "job":
        with suppress(psutil.NoSuchProcess):
            busy(cluster)[1].kill()
    elif fault == "worker":
        cluster.kill(cluster.workers[host := chance.choice(WORKERS)])
        cluster.start_worker(host)
    elif fault == "driver":
        cluster.kill(cluster.driver)
        start_driver(cluster)
    elif fault == "cut":
        cut_off(cluster)
    elif fault == "slow":
        cluster.throttle_store(chance.choice(["32kbit", "256kbit"]))
        time.sleep(SLOW_SECONDS)
        cluster.throttle_store(None)
    elif fault == "postgres":
        cluster.postgres.send_signal(signal.SIGQUIT)
        cluster.postgres.wait()
        time.sleep(SLOW_SECONDS)
        cluster.start_postgres().close()
    elif fault == "proxy":
        cluster.gateway.refusing, before = True, cluster.gateway.refused
        time.sleep(PROXY_SECONDS)
        cluster.gateway.refusing = False
        assert cluster.gateway.refused > before
    else:
        cluster.kill(getattr(cluster, fault))
        getattr(cluster, f"start_{fault}")()


def test_a_sweep_across_hosts_under_faults_gives_the_same_results(cluster, tmp_path):
    for url in (
        f"{cluster.api}/admin/version",
        cluster.mlflow_uri,
        cluster.settings["AWS_ENDPOINT_URL"],
    ):
        assert httpx.get(url, trust_env=False).status_code in (401, 403)
    assert run(*cluster.on("first", "ls", cluster.folder / "hosts")).split() == ["first"]

    chance, faults = random.Random(0), list(Counter(KILLS | OUTAGES).elements())
    moments, began = sorted(chance.sample(range(CALM, JOBS - 150), len(faults))), time.monotonic()
    for fault, moment in zip(chance.sample(faults, len(faults)), moments, strict=True):
        wait_for(lambda at=moment: len(stored_results(cluster)) >= at, f"{moment} results", pause=2)
        time.sleep(chance.uniform(0, 2))
        done = len(stored_results(cluster))
        print(f"{time.monotonic() - began:.0f} s, {done} results: {fault}", flush=True)
        assert done < JOBS
        strike(cluster, fault, chance)
        if fault in OUTAGES:
            # Or the driver's next kill would hide that it did not get over the outage.
            seen = delivered(cluster)
            wait_for(lambda seen=seen: delivered(cluster) > seen, "the driver", pause=2)
    assert cluster.driver.wait(timeout=1800) == 0, f"see {cluster.folder / 'driver.log'}"

    results, table = outcome(cluster.root)
    assert len(results) == len(stored_results(cluster)) == JOBS
    run("infocensor", "sweep", "drill.yaml", cwd=project(tmp_path / "peace"))
    undisturbed = outcome(tmp_path / "peace")
    assert [r.digest for r in results.values()] == [r.digest for r in undisturbed[0].values()]
    assert table == undisturbed[1]
    with mock.patch.dict(os.environ, cluster.settings):
        runs = mlflow_runs(cluster.mlflow_uri)
    kinds = Counter(run.data.tags["kind"] for run in runs)
    assert kinds == {"model": SEEDS, "attack": 2 * SEEDS, "report": 1}
    assert len({run.data.tags.get("job") for run in runs}) == len(runs)
    assert {run.info.status for run in runs} == {"FINISHED"}
    wait_for(lambda: not cluster.flow_runs(SWEEP_FLOW, "RUNNING"), "the killed drivers' runs")
    assert len(cluster.flow_runs(SWEEP_FLOW, "COMPLETED")) == 1

    calm = sorted(results.values(), key=lambda result: result.started)[10:CALM]
    span, work = calm[-1].started - calm[0].started, sum(result.seconds for result in calm[:-1])
    cost = (len(WORKERS) * span - work) / (len(calm) - 1)
    print(f"In peace, a job cost {cost:.1f} worker-seconds beyond its work.")
