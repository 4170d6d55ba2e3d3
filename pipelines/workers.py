"""A machine's Prefect workers, one for each core. Each keeps a process warm for its jobs."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from abc import ABC
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import httpx
from anyio.abc import TaskStatus
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker, ProcessWorkerResult

from infocensor.pipelines import JOB_FLOW, WORK_QUEUES, warm_process
from infocensor.pipelines.server import check_server, ensure_queues, no_long_waits
from infocensor.pipelines.watchdog import DRIVERS, Watchdog, running_drivers
from infocensor.support.errors import InputError
from infocensor.support.resources import ALL_RESOURCES, Worker
from infocensor.support.text import say

RESTART_SECONDS = 5

# After this long with no job, the process ends and its GPU's memory is free again.
IDLE_SECONDS = 60
CANCEL_POLL_SECONDS = 5


def worker_environment(gpu: str) -> dict[str, str]:
    """Returns the environment of a worker that uses this GPU, or no GPU if `gpu` is empty."""
    # Prefect's default poll of 10 s would leave a GPU idle for 5 s between jobs.
    defaults = {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    # Workers call `prefect` by name, so it must be found even if our environment is not active.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return defaults | dict(os.environ) | {"CUDA_VISIBLE_DEVICES": gpu, "PATH": path}


def work_queues(worker: Worker) -> list[str]:
    """Returns the queues that this worker polls. An empty list stands for all of the pool's."""
    if worker.resources == ALL_RESOURCES:
        return []
    return [WORK_QUEUES[resource] for resource in worker.resources]


def run_workers(pool: str, planned: list[Worker]) -> int:
    """Runs these workers until a signal stops them, and returns an exit status."""
    check_server(wait=True)
    try:
        with get_client(sync_client=True) as client:
            client.read_work_pool(pool)
    except ObjectNotFound:
        raise InputError(f"There is no pool '{pool}'. Run `infocensor deploy` first.") from None
    if any(map(work_queues, planned)):
        # A worker that polls a missing queue gets no job from any, and Prefect does not say so.
        ensure_queues(pool)

    def start(index: int) -> subprocess.Popen[bytes]:
        gpu, queues = planned[index].gpu, work_queues(planned[index])
        device = f"gpu{gpu}" if gpu else "cpu"
        name = f"{socket.gethostname()}-{os.getpid()}-{index}-{device}"
        say(f"Started the worker {name} on the pool {pool}")
        command = [sys.executable, "-P", "-m", "infocensor.pipelines.workers", pool, name]
        return subprocess.Popen([*command, *queues], env=worker_environment(gpu))

    stopped = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.set())
    workers = [start(index) for index in range(len(planned))]
    watchdog = None
    while not stopped.wait(RESTART_SECONDS):
        # Drivers are watched from here, because only a worker is sure to outlive them. After an
        # outage the watchdog is rebuilt, so that the outage does not count as their silence.
        try:
            if watchdog is None or watchdog.is_due():
                with no_long_waits(), get_client(sync_client=True) as client:
                    watchdog = watchdog or Watchdog(client, DRIVERS)
                    watchdog.check(client, running_drivers(client))
        except (httpx.HTTPError, ObjectNotFound):
            watchdog = None
        # Prefect's workers exit if the server is unavailable for a few minutes, so we restart them.
        workers = [
            worker if worker.poll() is None else start(index)
            for index, worker in enumerate(workers)
        ]
    for worker in workers:
        worker.terminate()
    statuses = [worker.wait() for worker in workers]
    return int(any(statuses))


# Inheriting from ABC keeps this class out of Prefect's registry, where it would displace the
# process worker.
class WarmWorker(ProcessWorker, ABC):
    """A Prefect process worker that runs one job at a time, and reuses one process for them."""

    def __init__(self, pool: str, name: str, *queues: str) -> None:
        super().__init__(pool, list(queues), name=name, limit=1, create_pool_if_not_found=False)
        self._process: Process | None = None
        self._environment: dict[str, str] = {}
        self._last_job = time.monotonic()

    async def get_and_submit_flow_runs(self) -> list[FlowRun]:
        """Asks for the next job as soon as one ends, and not while it runs."""
        while await super().get_and_submit_flow_runs():
            while self.limiter.borrowed_tokens:
                await asyncio.sleep(0.05)
            self._last_job = time.monotonic()
        if self._process and time.monotonic() - self._last_job > IDLE_SECONDS:
            await self._end_process()
        return []

    async def run(
        self,
        flow_run: FlowRun,
        configuration: ProcessJobConfiguration,
        task_status: TaskStatus[int] | None = None,
    ) -> ProcessWorkerResult:
        """Runs a job in the warm process, which is replaced if its code is out of date.

        Any other flow, or a job with a custom command or working directory, gets a new process in
        Prefect's usual way.
        """
        environment = {
            name: value for name, value in configuration.env.items() if value is not None
        }
        default_command = str(configuration.command).endswith(" -m prefect.engine")
        if (
            environment.get("PREFECT__FLOW_NAME") != JOB_FLOW
            or configuration.working_dir
            or not default_command
        ):
            await self._end_process()
            return await super().run(flow_run, configuration, task_status)
        del environment["PREFECT__FLOW_RUN_ID"]
        answer, status = warm_process.OUTDATED, 0
        while answer == warm_process.OUTDATED:
            process = await self._process_with(environment)
            if task_status is not None:
                task_status.started(process.pid)
                task_status = None
            answer = await self._run_in_process(process, flow_run.id)
            # A job that failed may have left CUDA or a cache in any state.
            if answer != warm_process.COMPLETED:
                status = await self._end_process()
        return ProcessWorkerResult(identifier=str(process.pid), status_code=0 if answer else status)

    async def _process_with(self, environment: dict[str, str]) -> Process:
        """Returns a live warm process with this environment, and starts one if there is none."""
        process = self._process
        if process is None or process.returncode is not None or environment != self._environment:
            await self._end_process()
            command = [sys.executable, "-P", "-m", warm_process.__name__]
            process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, env=environment
            )
            self._process, self._environment = process, environment
        return process

    async def _run_in_process(self, process: Process, run: UUID) -> str:
        """Passes a flow run to the process and returns its answer, which is empty if it died.

        The process is killed if the run is cancelled or marked as crashed in the meantime.
        """
        assert process.stdin and process.stdout
        process.stdin.write(f"{run}\n".encode())
        try:
            while True:
                with suppress(TimeoutError):
                    line = await asyncio.wait_for(process.stdout.readline(), CANCEL_POLL_SECONDS)
                    return line.decode().strip()
                if await self._is_abandoned(run):
                    with suppress(ProcessLookupError):
                        process.kill()
                    return warm_process.FAILED
        except asyncio.CancelledError:
            # Its flow then reports a crash, and the job goes to another worker.
            with suppress(ProcessLookupError):
                process.terminate()
            raise

    async def _is_abandoned(self, run: UUID) -> bool:
        """Returns whether the run is cancelled or crashed, and completes a cancellation."""
        with suppress(httpx.HTTPError, ObjectNotFound):
            if state := (await self.client.read_flow_run(run)).state:
                if state.is_cancelling():
                    await self.client.set_flow_run_state(run, Cancelled())
                return state.is_cancelling() or state.is_cancelled() or state.is_crashed()
        return False

    async def _end_process(self) -> int:
        """Ends the warm process, with time to send its last logs, and returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        assert process.stdin
        process.stdin.close()
        with suppress(TimeoutError):
            return await asyncio.wait_for(process.wait(), 30)
        process.kill()
        return await process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with suppress(KeyboardInterrupt):
        asyncio.run(WarmWorker(*sys.argv[1:]).start())
