"""Starting a machine's workers, each pinned to one device and running one job at a time."""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from infocensor.pipelines.server import check_server
from infocensor.support.errors import InputError
from infocensor.support.progress import say

RESTART_SECONDS = 5


def worker_environment(gpu: str) -> dict[str, str]:
    # Prefect's default poll of 10 s would leave a GPU idle for 5 s between jobs.
    defaults = {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    # Workers call `prefect` by name, so it must be found even if our environment is not active.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return defaults | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": gpu, "PATH": path}


def run_workers(pool: str, gpus: list[str]) -> int:
    """Runs a worker for each entry of `gpus` ("" is the CPU) until a signal stops them."""
    check_server()
    try:
        with get_client(sync_client=True) as client:
            client.read_work_pool(pool)
    except ObjectNotFound:
        raise InputError(f"There is no pool '{pool}'. Run `infocensor deploy` first.") from None

    def start(index: int) -> subprocess.Popen[bytes]:
        gpu = gpus[index]
        name = f"{socket.gethostname()}-{os.getpid()}-{index}-{f'gpu{gpu}' if gpu else 'cpu'}"
        say(f"Started the worker {name} on the pool {pool}")
        command = [sys.executable, "-P", "-m", "infocensor.pipelines.warm_worker", pool, name]
        return subprocess.Popen(command, env=worker_environment(gpu))

    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    workers = [start(index) for index in range(len(gpus))]
    while not stopped.wait(RESTART_SECONDS):
        # Prefect's workers give up on a server that is away for a few minutes.
        workers = [own if own.poll() is None else start(index) for index, own in enumerate(workers)]
    for worker in workers:
        worker.terminate()
    return int(any([worker.wait() for worker in workers]))  # noqa: C419 (every one is waited for)
