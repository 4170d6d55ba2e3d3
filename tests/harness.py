"""Running the real programs, and ending the ones that a test started."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pandas as pd
import psutil
from click.testing import CliRunner
from generated import health_table

from infocensor.cli import CRASH, main
from infocensor.project.scaffold import create_project
from infocensor.support.settings import read_yaml, set_key, write_yaml

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
# Another name for loopback, in the browser.
HOST = "team.test"

# One setting of the paper's two attacks, under one split.
LIGHT = {
    "run.baselines": [],
    "run.splits": ["whole"],
    "attack.classical": [],
    "attack.grid": {"lr": [0.001], "dropout": [0.0], "weight_decay": [0.0]},
}
SMALL = {
    "run.datasets.health": "health.csv",
    "run.tasks": ["health_gender"],
    "run.methods": ["standard", "adversarial", "tiprdc", "vae", "infocensor", "tilted"],
    "train.health.network.dim": 8,
    "methods.infocensor.defaults.per_task.health_gender.dim": 8,
    "train.health.schedule.epochs": 6,
    "train.health.schedule.batch_size": 32,
    "baselines.prediction.trees": 10,
    "baselines.prediction.defaults.per_task.health.schedule": {},
    "attack.schedule.hidden": [32, 32],
    "attack.schedule.batch_size": 32,
    "certificate.draws": 500,
    "compute.workers": 2,
}


def edit_params(root, changes):
    document = read_yaml(root / "params.yaml", editable=True)
    for key, value in changes.items():
        set_key(document, key, value)
    write_yaml(root / "params.yaml", document)


def small_project(root, changes=()):
    create_project(root, "quick")
    health_table().to_csv(root / "health.csv", index=False)
    edit_params(root, SMALL | dict(changes))
    return root


def cli(*arguments, crashes=False):
    """Runs `infocensor` in this process. A crash fails the test, unless it is expected."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == CRASH) == crashes, result.stderr
    return result


def read_by_id(path, ids, column="id"):
    """An output of `encode`, with its rows in the order of these ids."""
    table = pd.read_parquet(path).set_index(column)
    assert len(table) == len(ids)
    return table.loc[list(ids)].rename_axis(column).reset_index()


def run(program, *arguments, cwd=None, env=None, status=0):
    """Runs a program of our environment, without activating that environment."""
    done = subprocess.run(
        [BIN / program, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=1200,
    )
    output = done.stdout + done.stderr
    assert done.returncode == status, output
    assert "Traceback" not in output, output
    # A fault in our logging to MLflow is only a warning, and would otherwise pass unseen.
    assert status or "could not be updated" not in output, output
    return output


def program(name):
    path = shutil.which(name)
    assert path, f"{name} is not on the PATH: see docs/development.md"
    return path


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def background(program, *arguments, log, cwd=None, env=None):
    with log.open("a") as output:
        process = subprocess.Popen(
            [BIN / program, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (env or {}),
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()


def wait_for(condition, what, seconds=600, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return found


_GIVEN_PORTS = set()


def free_port():
    """Never the same one twice, since a server may not have bound the last one yet."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    if port in _GIVEN_PORTS:
        return free_port()
    _GIVEN_PORTS.add(port)
    return port


def wait_for_server(url, process=None):
    def answers():
        assert process is None or process.poll() is None, f"the server for {url} exited"
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).status_code == 200

    wait_for(answers, url, pause=0.5)


def shared_settings():
    """Without a shared Prefect server, as when a single file is run, each flow starts its own."""
    if not (api := os.environ.get("SHARED_PREFECT")):
        return {}
    wait_for_server(f"{api}/health")
    return {"PREFECT_API_URL": api}


def mlflow_runs(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    return client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )


def stages_run(output):
    """Returns the stages that DVC ran, as opposed to those that it skipped or restored."""
    return [line.split("'")[1] for line in output.splitlines() if line.startswith("Running stage")]


def copy_checkout(folder):
    """Copies the working tree without what git ignores."""
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def compared_runs(uri, task="health_gender"):
    """Returns the runs that the view "Methods side by side" lists, in its order."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(f"infocensor/{task}")
    view = json.loads(json.loads(experiment.tags["mlflow.sharedViewState.methods"])["state"])
    order = [f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"]
    return client.search_runs([experiment.experiment_id], view["searchFilter"], order_by=order)
