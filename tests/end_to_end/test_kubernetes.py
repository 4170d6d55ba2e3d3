"""The files in deploy/ on a real control plane. Run by `make test-kubernetes`, outside CI.

The tests share one cluster, in order.
"""

import base64
import json
import os
import time

import pandas as pd
import pytest
from cluster import Cluster
from control_plane import JOBS, NAMESPACE, PODS, ControlPlane, Kubelet
from harness import LIGHT, ROOT, edit_params, run, small_project, wait_for
from watching import add_watched_method

from infocensor.support.settings import read_yaml, write_yaml

pytestmark = pytest.mark.kubernetes
DEPLOY = ["infocensor", "deploy", "--pool", "gpus"]
TEMPLATE = ["--kubernetes-template", ROOT / "deploy/kubernetes-job-template.json"]
START_SECONDS, LIMIT = 45, 3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.login = "admin", os.urandom(16).hex()
        for name in ("PREFECT_API_AUTH_STRING", "PREFECT_SERVER_API_AUTH_STRING"):
            cluster.settings[name] = ":".join(cluster.login)
        cluster.settings["INFOCENSOR_NOISE_KEY"] = os.urandom(16).hex()
        cluster.start_store()
        cluster.start_prefect()
        cluster.plane = plane = ControlPlane(cluster)
        cluster.kubelet = cluster.enter_context(Kubelet(plane))

        compute = {"pool": "gpus", "store": "s3://cache", "start_minutes": START_SECONDS / 60}
        cluster.root = small_project(cluster.folder / "project", LIGHT | {"compute": compute})
        cluster.go_on = add_watched_method(cluster.root)

        example = (ROOT / "deploy/secret.env.example").read_text().splitlines()
        keys = [line.partition("=")[0] for line in example if line and line[0] != "#"]
        values, secret = cluster.environment("pod"), cluster.folder / "secret.env"
        secret.write_text("".join(f"{key}={values[key]}\n" for key in keys))
        plane.kubectl("create", "namespace", NAMESPACE)
        options = ["--namespace", NAMESPACE, "--from-env-file", secret]
        plane.kubectl("create", "secret", "generic", "infocensor", *options)
        cluster.run(*DEPLOY, *TEMPLATE, "--concurrency-limit", LIMIT, cwd=cluster.root)
        plane.kubectl("apply", "--filename", ROOT / "deploy/job-launcher.yaml")
        yield cluster


def write_sweep(cluster, name, seeds):
    (cluster.root / f"{name}.yaml").write_text(f"seeds: {seeds}")
    return f"{name}.yaml"


def blocked_training(cluster):
    """Returns the run and pod of a training that holds the GPU while other pods are Pending."""

    def find():
        runs = [
            r
            for r in cluster.flow_runs(state="RUNNING")
            if r["parameters"]["job"]["kind"] == "train"
        ]
        for pod in cluster.plane.job_pods("Running") if cluster.plane.job_pods("Pending") else ():
            if runs and pod["metadata"]["labels"]["prefect.io/flow-run-id"] == runs[0]["id"]:
                return runs[0], pod

    return wait_for(find, "a training that holds the GPU", seconds=400, pause=1)


def test_a_scheduled_sweep_outlasts_a_long_queue_and_an_eviction(cluster, tmp_path):
    plane, spec = cluster.plane, write_sweep(cluster, "nightly", [0, 1])
    cluster.run(*DEPLOY, spec, "--cron", "* * * * *", cwd=cluster.root)
    cluster.start("driver", "infocensor", "worker", "--driver", "--pool", "gpus")
    evicted, pod = blocked_training(cluster)
    cluster.run(*DEPLOY, spec, cwd=cluster.root)

    time.sleep(START_SECONDS + 10)
    assert len(plane.job_pods("Running") + plane.job_pods("Pending")) <= LIMIT
    plane.evict(pod)
    wait_for(
        lambda: cluster.kubelet.processes[pod["metadata"]["name"]].poll() is not None, "its end"
    )
    cluster.go_on.write_text("go")

    def ended():
        runs = cluster.flow_runs("infocensor-sweep")
        return [r for r in runs if r["state_type"] in ("COMPLETED", "FAILED", "CRASHED")]

    sweep = wait_for(ended, "the sweep", seconds=900, pause=2)[0]
    assert sweep["state_type"] == "COMPLETED" and sweep["auto_scheduled"], sweep["state"]
    assert sweep["name"].startswith("nightly 20")
    assert "FAILED" not in {job["state_type"] for job in cluster.flow_runs()}
    assert cluster.runs_of(evicted["parameters"]["key"])[0]["run_count"] == 2

    local = small_project(tmp_path / "local", LIGHT)
    add_watched_method(local)
    edit_params(local, {"methods.watched.signal": str(cluster.go_on)})
    run("infocensor", "sweep", cluster.root / spec, cwd=local)
    tables = (
        pd.read_csv(root / "reports/sweeps/nightly/summary.csv") for root in (local, cluster.root)
    )
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_no_manifest_holds_a_secret_or_an_address_and_only_gpu_jobs_ask_for_a_gpu(cluster):
    jobs = cluster.plane.get(JOBS)["items"]
    manifests = json.dumps([jobs, cluster.plane.get(PODS), cluster.post("work_pools/filter")])
    secrets = [cluster.settings[n] for n in ("AWS_SECRET_ACCESS_KEY", "INFOCENSOR_NOISE_KEY")]
    for secret in (cluster.login[1], *secrets, cluster.api):
        assert secret not in manifests
        assert base64.b64encode(secret.encode()).decode() not in manifests
    kinds = {r["id"]: r["parameters"]["job"]["kind"] for r in cluster.flow_runs()}
    gpus = {
        kinds[job["metadata"]["labels"]["prefect.io/flow-run-id"]]: container["resources"]["limits"]
        for job in jobs
        for container in job["spec"]["template"]["spec"]["containers"]
    }
    assert (gpus["encode"]["nvidia.com/gpu"], gpus["grid"]["nvidia.com/gpu"]) == ("0", "1")


def test_a_sweep_that_is_cancelled_in_prefect_leaves_no_pod(cluster):
    cluster.go_on.unlink()
    write_sweep(cluster, "nightly", [2, 3])
    (deployment,) = cluster.post(
        "deployments/filter", deployments={"name": {"any_": ["gpus-nightly"]}}
    )
    sweep = cluster.post(f"deployments/{deployment['id']}/create_flow_run")
    blocked_training(cluster)
    cluster.post(f"flow_runs/{sweep['id']}/set_state", state={"type": "CANCELLING"})
    plane = cluster.plane
    wait_for(lambda: not plane.job_pods("Pending") + plane.job_pods("Running"), "no pod", 120)
    assert not cluster.flow_runs(state="SCHEDULED")
    cluster.go_on.write_text("go")


def test_a_job_that_cannot_use_its_gpu_fails_and_says_why(cluster, monkeypatch):
    monkeypatch.setattr(cluster.kubelet, "hides_gpu", False)
    spec = write_sweep(cluster, "blind", [4])
    told = cluster.run("infocensor", "sweep", spec, cwd=cluster.root, status=1)
    assert "holds a GPU that it cannot use" in told


def test_warm_workers_in_a_deployment_run_a_sweep_too(cluster):
    """It also prints how long the same work takes either way."""
    cluster.go_on.write_text("go")
    manifest = read_yaml(ROOT / "deploy/warm-workers.yaml")
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    container["args"][-1] = "cpu"
    # One job at a time, as on the node's one GPU.
    container["resources"]["limits"] = {"cpu": "1", "memory": "16Gi"}
    write_yaml(cluster.folder / "warm.yaml", manifest)
    cluster.run("infocensor", "deploy", cwd=cluster.root)
    for pool, seeds in (("gpus", [5, 6]), ("infocensor", [7, 8])):
        if pool == "infocensor":
            cluster.plane.kubectl("apply", "--filename", cluster.folder / "warm.yaml")
        started, spec = time.monotonic(), write_sweep(cluster, pool, seeds)
        told = cluster.run("infocensor", "sweep", spec, "--pool", pool, cwd=cluster.root)
        assert "10 to compute" in told and "| watched" in told
        print(f"\nTen jobs on the pool {pool} took {time.monotonic() - started:.0f} s.")
    assert len(cluster.post("work_pools/infocensor/workers/filter")) == 1
