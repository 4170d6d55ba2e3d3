"""One sweep of 300 small jobs, run in peace and then under faults."""

import random
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
import pytest
from full_cluster import FullCluster
from harness import mlflow_runs, small_project, wait_for
from s3fs import S3FileSystem
from test_cluster import DEPLOY, ONE_MODEL

from infocensor.jobs.ledger import read_ledger
from infocensor.project.folder import Project

pytestmark = pytest.mark.drill

SEEDS, JOBS, WORKERS = 60, 300, 2
KILLS = ["job", "worker", "driver"] * 10
OUTAGES = ["prefect", "mlflow", "store", "proxy"]
PROXY_SECONDS = 100


@contextmanager
def sweeping(folder):
    with FullCluster(folder) as cluster:
        cluster.start_servers()
        shared = {
            "store": "s3://drill/jobs",
            "pool": "infocensor",
            "tracking_uri": cluster.mlflow_uri,
        }
        cluster.root = small_project(folder / "project", ONE_MODEL | {"compute": shared})
        (cluster.root / "drill.yaml").write_text(f"seeds: {list(range(SEEDS))}")
        cluster.run(*DEPLOY, cwd=cluster.root)
        for _ in range(WORKERS):
            cluster.start_worker()
        path = "work_pools/infocensor/workers/filter"
        wait_for(lambda: len(cluster.post(path)) == WORKERS, "the workers")
        start_driver(cluster)
        yield cluster


def start_driver(cluster):
    cluster.driver = cluster.start("driver", "infocensor", "sweep", "drill.yaml", cwd=cluster.root)


def stored_results(cluster):
    names = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    access = dict(
        zip(("endpoint_url", "key", "secret"), map(cluster.settings.get, names), strict=True)
    )
    with suppress(FileNotFoundError):
        return S3FileSystem(**access).ls("drill/jobs/results", refresh=True)
    return []


def finish(cluster):
    """Returns the results and the table, once the store and MLflow hold each thing once."""
    assert cluster.driver.wait(timeout=1800) == 0, f"see {cluster.folder / 'driver.log'}"
    results = read_ledger(Project(cluster.root).sweep_ledgers / "drill.json").results
    assert len(results) == len(stored_results(cluster)) == JOBS
    runs = mlflow_runs(cluster.mlflow_uri)
    kinds = Counter(run.data.tags["kind"] for run in runs)
    assert kinds == {"model": SEEDS, "attack": 2 * SEEDS, "report": 1}
    assert len({run.data.tags.get("job") for run in runs}) == len(runs)
    assert {run.info.status for run in runs} == {"FINISHED"}
    return results, (cluster.root / "reports/sweeps/drill/summary.csv").read_text()


def strike(cluster, fault, chance):
    if fault == "job":
        busy = wait_for(lambda: warm_processes(cluster), "a job")
        chance.choice(busy).kill()
    elif fault == "worker":
        cluster.kill(chance.choice([worker for worker in cluster.workers if worker.poll() is None]))
        cluster.start_worker()
    elif fault == "driver":
        cluster.kill(cluster.driver)
        start_driver(cluster)
    elif fault == "proxy":
        cluster.gateway.refusing, before = True, cluster.gateway.refused
        time.sleep(PROXY_SECONDS)
        cluster.gateway.refusing = False
        assert cluster.gateway.refused > before
    else:
        cluster.kill(getattr(cluster, fault))
        getattr(cluster, f"start_{fault}")()


def delivered(cluster):
    return (cluster.folder / "driver.log").read_text().count("Finished in state Completed")


def warm_processes(cluster):
    """Those that are in the middle of a job."""
    running = {run["infrastructure_pid"] for run in cluster.flow_runs(state="RUNNING")}
    return [
        child for child in psutil.Process().children(recursive=True) if str(child.pid) in running
    ]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with sweeping(tmp_path_factory.mktemp("peace")) as cluster:
        return finish(cluster)


def test_an_undisturbed_sweep_completes(undisturbed):
    results = undisturbed[0].values()
    span = max(result.started + result.seconds for result in results) - min(
        result.started for result in results
    )
    work = sum(result.seconds for result in results)
    print(
        f"\n{JOBS} jobs in {span:.0f} s on {WORKERS} workers. Each took {work / JOBS:.2f} s of "
        f"work, and {(WORKERS * span - work) / JOBS:.2f} worker-seconds beyond it."
    )
    assert len(undisturbed[1].splitlines()) == 1 + SEEDS


def test_a_sweep_under_faults_gives_the_same_results(undisturbed, tmp_path):
    chance = random.Random(0)
    faults = chance.sample(KILLS + OUTAGES, len(KILLS + OUTAGES))
    moments = sorted(chance.sample(range(2, JOBS - 40), len(faults)))
    with sweeping(tmp_path) as cluster:
        for fault, moment in zip(faults, moments, strict=True):

            def due(moment=moment):
                assert cluster.driver.poll() is None, f"see {tmp_path / 'driver.log'}"
                return len(stored_results(cluster)) >= moment

            wait_for(due, f"{moment} results", pause=2)
            time.sleep(chance.uniform(0, 2))
            print(f"{len(stored_results(cluster))} results: {fault}", flush=True)
            strike(cluster, fault, chance)
            if fault in OUTAGES:
                # Or the driver's next kill would hide that it did not get over the outage.
                seen = delivered(cluster)
                wait_for(lambda seen=seen: due(0) and delivered(cluster) > seen, "the driver")
        results, table = finish(cluster)
    assert {key: result.digest for key, result in results.items()} == {
        key: result.digest for key, result in undisturbed[0].items()
    }
    assert table == undisturbed[1]
