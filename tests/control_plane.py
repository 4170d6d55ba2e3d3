"""A real Kubernetes control plane on loopback, with a stand-in for the kubelet.

The stand-in runs each pod's command as a process of this machine, with only the pod's environment.
"""

import base64
import json
import os
import ssl
import subprocess
import threading
from contextlib import suppress

import httpx
from harness import BIN, free_port, kill_tree, program, wait_for

NAMESPACE, NODE = "infocensor", "node"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
JOBS = f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs"
CONTROLLERS = "job,deployment,replicaset,serviceaccount,garbagecollector,ttl-after-finished"


def image_environment(home):
    """What a process in our image starts with."""
    from infocensor.quiet import QUIET

    kept = {name: os.environ[name] for name in ("PYTHONPATH", "AWS_EC2_METADATA_DISABLED")}
    return QUIET | kept | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "HOME": str(home)}


class ControlPlane:
    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.folder / "kubernetes"
        self.folder.mkdir()
        self.port, token = free_port(), os.urandom(16).hex()
        self.url = f"https://127.0.0.1:{self.port}"
        self.authority = self.folder / "certificates/apiserver.crt"
        self._start_api_server(token)
        self.client = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.authority),
            trust_env=False,
            timeout=60,
        )
        wait_for(self._is_ready, "the API server", seconds=180, pause=0.5)
        self.admin = self.write_kubeconfig(self.folder / "admin", token)
        common = [f"--kubeconfig={self.admin}", "--leader-elect=false", "--secure-port=0"]
        manager = program("kube-controller-manager"), f"--controllers={CONTROLLERS}"
        cluster.start("controllers", *manager, *common)
        cluster.start("scheduler", program("kube-scheduler"), *common)
        self._add_node()

    def _start_api_server(self, token):
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.cluster.start(
            "etcd",
            program("etcd"),
            *(f"--{kind}-client-urls={etcd}" for kind in ("listen", "advertise")),
            *(f"--{kind}-peer-urls={peer}" for kind in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peer}",
        )
        key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        tokens.write_text(f"{token},admin,admin,system:masters\n")
        self.cluster.start(
            "apiserver",
            program("kube-apiserver"),
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            f"--cert-dir={self.authority.parent}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_for(self.authority.with_suffix(".key").is_file, "a certificate", seconds=120)

    def _is_ready(self):
        with suppress(httpx.TransportError):
            return self.client.get("/readyz").is_success

    def _add_node(self):
        capacity = {"cpu": "16", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": "1"}
        ready = [{"type": "Ready", "status": "True"}]
        status = {"capacity": capacity, "allocatable": capacity, "conditions": ready}
        self.post("/api/v1/nodes", {"metadata": {"name": NODE}, "status": status})

    def write_kubeconfig(self, path, token):
        server = {"server": self.url, "certificate-authority": str(self.authority)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        return path

    def kubectl(self, *arguments):
        command = [program("kubectl"), f"--kubeconfig={self.admin}", *arguments]
        subprocess.run([*command, f"--cache-dir={self.folder / 'cache'}"], check=True)

    def get(self, path):
        return self.client.get(path).raise_for_status().json()

    def post(self, path, body):
        return self.client.post(path, json=body).raise_for_status().json()

    def job_pods(self, phase):
        pods = self.get(f"{PODS}?labelSelector=job-name")["items"]
        return [pod for pod in pods if pod["status"]["phase"] == phase]

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.post(f"{PODS}/{name}/eviction", eviction)


class Kubelet:
    """Runs the pods that the scheduler binds to the node, and reports their status."""

    # The node's GPU is only declared. A job that was told of it would rightly refuse to run.
    hides_gpu = True

    def __init__(self, plane):
        self.plane, self.processes, self.terminated = plane, {}, set()
        self.stopped, self.thread = threading.Event(), threading.Thread(target=self._loop)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self.thread.join()
        for process in self.processes.values():
            if process.poll() is None:
                kill_tree(process.pid)
            process.wait()

    def _loop(self):
        while not self.stopped.wait(0.3):
            for pod in self.plane.get(f"{PODS}?fieldSelector=spec.nodeName={NODE}")["items"]:
                self._sync(pod)

    def _secret(self, name):
        data = self.plane.get(f"/api/v1/namespaces/{NAMESPACE}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _environment(self, pod, home):
        (container,), environment = pod["spec"]["containers"], image_environment(home)
        for source in container.get("envFrom", ()):
            environment |= self._secret(source["secretRef"]["name"])
        for variable in container.get("env", ()):
            value = variable.get("value", "")
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                value = self._secret(reference["name"])[reference["key"]]
            environment[variable["name"]] = value
        if cores := container["resources"].get("limits", {}).get("cpu"):
            environment["LOKY_MAX_CPU_COUNT"] = cores
        if self.hides_gpu:
            environment.pop("INFOCENSOR_GPUS", None)
        if pod["spec"].get("automountServiceAccountToken", True):
            account = f"serviceaccounts/{pod['spec']['serviceAccountName']}"
            request = self.plane.post(
                f"/api/v1/namespaces/{NAMESPACE}/{account}/token", {"spec": {}}
            )
            config = self.plane.write_kubeconfig(home / "kubeconfig", request["status"]["token"])
            environment["KUBECONFIG"] = str(config)
        return environment

    def _report(self, name, phase):
        patch = {"content": json.dumps({"status": {"phase": phase}})}
        patch["headers"] = {"Content-Type": "application/merge-patch+json"}
        self.plane.client.patch(f"{PODS}/{name}/status", **patch)

    def _sync(self, pod):
        name, is_deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        if name not in self.processes:
            (home := self.plane.folder / name).mkdir()
            with (home / "log").open("w") as log:
                self.processes[name] = subprocess.Popen(
                    pod["spec"]["containers"][0]["args"],
                    env=self._environment(pod, home),
                    cwd=home,
                    stdout=log,
                    stderr=log,
                )
            self._report(name, "Running")
        process = self.processes[name]
        if process.poll() is None:
            if is_deleted and name not in self.terminated:
                self.terminated.add(name)
                process.terminate()
        elif pod["status"]["phase"] == "Running":
            self._report(name, "Failed" if process.returncode or is_deleted else "Succeeded")
        elif is_deleted:
            self.plane.client.delete(f"{PODS}/{name}?gracePeriodSeconds=0")
