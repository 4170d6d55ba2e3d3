"""Starting Prefect's process workers, each pinned to one device and running one job at a time."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from infocensor.pipelines.server import check_server
from infocensor.support.errors import InputError
from infocensor.support.progress import say


def worker_environment(gpu: str) -> dict[str, str]:
    # Prefect's default poll of 10 s would leave a GPU idle for 5 s between jobs.
    defaults = {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    # Workers call `prefect` by name, so it must be found even if our environment is not active.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return defaults | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": gpu, "PATH": path}


def run_workers(pool: str, gpus: list[str]) -> int:
    """Runs a worker for each entry of `gpus` ("" is the CPU) until all have ended."""
    check_server()
    try:
        with get_client(sync_client=True) as client:
            client.read_work_pool(pool)
    except ObjectNotFound:
        raise InputError(f"There is no pool '{pool}'. Run `infocensor deploy` first.") from None
    workers = []
    for index, gpu in enumerate(gpus):
        name = f"{socket.gethostname()}-{os.getpid()}-{index}-{f'gpu{gpu}' if gpu else 'cpu'}"
        options = ["--pool", pool, "--name", name, "--limit", "1", "--install-policy", "never"]
        command = [sys.executable, "-m", "prefect", "worker", "start", *options]
        workers.append(subprocess.Popen(command, env=worker_environment(gpu)))
        say(f"Started the worker {name} on the pool {pool}")

    def stop(*_: object) -> None:
        for worker in workers:
            worker.terminate()

    signal.signal(signal.SIGTERM, stop)
    # A terminal sends Ctrl-C to the workers too; they are waited for below.
    signal.signal(signal.SIGINT, stop)
    return int(any([worker.wait() for worker in workers]))  # noqa: C419 (every one is waited for)
