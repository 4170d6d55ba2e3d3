"""compose.yaml's services, without a container engine. Run by `make test-servers`, outside CI.

Each runs with the command and the environment that `docker-compose config` resolves. They share a
network namespace that leads nowhere else, in which their names stand for loopback.
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from control_plane import image_environment
from full_cluster import inside, ip
from harness import (
    LIGHT,
    ROOT,
    compared_runs,
    kill_tree,
    program,
    run,
    small_project,
    wait_for,
    wait_for_server,
)

from tests.serving.test_batch import KEY, sharded

pytestmark = pytest.mark.servers
SECRETS = ["POSTGRES_PASSWORD", "PREFECT_PASSWORD", "MLFLOW_TRACKING_PASSWORD"]
SECRETS += ["MLFLOW_FLASK_SERVER_SECRET_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
# The store's volume is a small disk.
MOUNTS = 'mount --bind "$1" /etc/hosts && mount -t tmpfs -o size=2g none data && shift && exec "$@"'
UPLOAD = "import s3fs; s3fs.S3FileSystem().put('in', 'notes/', recursive=True)"
COMPARE = """
import s3fs
store = s3fs.S3FileSystem()
made = {b: [store.cat(f) for f in store.glob(f"{b}/**/*.parquet")] for b in ("index", "local")}
assert len(made["index"]) == 4 and made["index"] == made["local"]
"""


def resolved(variables):
    command = [program("docker-compose"), "--env-file", os.devnull, "--profile", "cpu", "config"]
    output = subprocess.check_output([*command, "--format", "json"], cwd=ROOT, env=variables)
    return json.loads(output)


class Stack(ExitStack):
    def __init__(self, folder, config):
        super().__init__()
        self.folder, self.config, self.hosts = folder, config, folder / "hosts"
        self.hosts.write_text(f"127.0.0.1 localhost {' '.join(config['services'])}\n")

    def start(self, name, *entrypoint):
        service, home = self.config["services"][name], self.folder / name
        (home / "data").mkdir(parents=True)

        def moved(text):
            return text.replace("/home/infocensor", str(home)).replace("=/data", f"={home}/data")

        given = {k: moved(v) for k, v in service.get("environment", {}).items() if v is not None}
        command = [*entrypoint, *map(moved, service["command"])]
        log = self.enter_context((self.folder / f"{name}.log").open("w"))
        process = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", MOUNTS, "-", self.hosts, *command],
            env=image_environment(home) | given,
            cwd=home,
            stdout=log,
            stderr=log,
        )
        self.callback(process.wait)
        self.callback(lambda: process.poll() is None and kill_tree(process.pid))
        return process

    def start_postgres(self):
        """Does what the image's entry point does with the service's variables and its script."""
        given = self.config["services"]["postgres"]["environment"]
        user, password = given["POSTGRES_USER"], given["POSTGRES_PASSWORD"]
        shutil.chown(data := self.enter_context(tempfile.TemporaryDirectory()), "nobody")
        Path(data, "password").write_text(password)
        as_owner = {"cwd": data, "user": "nobody", "stdout": subprocess.DEVNULL}
        create = [program("initdb"), "-D", "pg", "-U", user, "-E", "UTF8", "--pwfile=password"]
        subprocess.run([*create, "-A", "scram-sha-256"], check=True, **as_owner)
        serve = [program("postgres"), "-D", "pg", "-h", "127.0.0.1", "-k", ""]
        self.callback(
            self.enter_context(subprocess.Popen(serve, **as_owner)).send_signal, signal.SIGQUIT
        )
        check = self.config["services"]["postgres"]["healthcheck"]["test"][1:]
        wait_for(lambda: not subprocess.run(check).returncode, "PostgreSQL", seconds=60)
        subprocess.run(
            [program("psql"), "-h", "127.0.0.1", "-U", user, "postgres"],
            input=self.config["configs"]["databases"]["content"].encode(),
            env={"PGPASSWORD": password},
            check=True,
        )


@pytest.fixture(scope="module")
def driver_environment(tmp_path_factory):
    """Starts the stack, and yields the variables that docs/cluster.md gives the driver."""
    variables = {name: os.urandom(16).hex() for name in SECRETS} | {"INFOCENSOR_NOISE_KEY": KEY}
    folder, namespace = tmp_path_factory.mktemp("compose"), f"compose-{os.getpid()}"
    with Stack(folder, resolved(variables)) as stack:
        ip("netns", "add", namespace)
        stack.callback(ip, "netns", "delete", namespace)
        ip("-n", namespace, "link", "set", "lo", "up")
        stack.enter_context(inside(namespace))
        stack.start_postgres()
        stack.start("store", program("weed"))
        wait_for_server("http://127.0.0.1:8333/status", stack.start("store-gate"))
        wait_for_server("http://127.0.0.1:4200/api/health", stack.start("prefect"))
        wait_for_server("http://127.0.0.1:5000/health", stack.start("mlflow"))
        assert stack.start("pools").wait() == 0
        stack.start("cpu-workers")
        yield variables | {
            "PREFECT_API_URL": "http://127.0.0.1:4200/api",
            "PREFECT_API_AUTH_STRING": f"admin:{variables['PREFECT_PASSWORD']}",
            "PREFECT_HOME": str(folder / "driver"),
            "MLFLOW_TRACKING_USERNAME": "admin",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
        }


def test_a_worker_gets_no_noise_key_unless_one_is_set():
    services = resolved(dict.fromkeys(SECRETS, "secret"))["services"]
    assert services["cpu-workers"]["environment"].get("INFOCENSOR_NOISE_KEY") is None


def test_a_sweep_and_a_keyed_encode_run_with_four_buckets_on_a_small_disk(
    driver_environment, tmp_path, monkeypatch
):
    compute = {"pool": "infocensor", "store": "s3://infocensor/cache"}
    compute["tracking_uri"] = "http://127.0.0.1:5000"
    root = small_project(tmp_path / "project", LIGHT | {"compute": compute, "run.methods": ["vae"]})
    where = {"cwd": root, "env": driver_environment}
    told = run("infocensor", "sweep", "sweep.yaml", **where)
    assert "| infocensor lambda=0.1" in told and "Warning: MLflow" not in told
    for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
        monkeypatch.setenv(name, driver_environment[name])
    models = compared_runs(compute["tracking_uri"])
    assert len(models) == 3 and all("model_id" in model.data.tags for model in models)

    sharded(root)
    run("python", "-c", UPLOAD, **where)
    encode = ["infocensor", "encode", "model", "s3://notes/", "--id", "id", "--out"]
    assert "Wrote 120 rows" in run(*encode, "s3://index/", "--pool", "infocensor", **where)
    run(*encode, "s3://local/", **where)
    run("python", "-c", COMPARE, **where)
