"""The driver's side of a work pool: submit a job, wait for it, and read its result."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar
from uuid import UUID, uuid4

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State, WorkerStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Scheduled

import infocensor
from infocensor.jobs.base import Job, cached_results
from infocensor.jobs.store import Result, Store
from infocensor.pipelines import JOB_FLOW, WORK_QUEUES
from infocensor.pipelines.server import check_server, no_long_waits
from infocensor.pipelines.watchdog import Watchdog
from infocensor.support.errors import CrashError, InputError, JobsFailedError
from infocensor.support.text import say

POLL_SECONDS, HEALTH_CHECK_SECONDS = 2, 20
# A server that restarts, or a proxy that cannot reach it, is waited for, this many polls in a row.
MAX_MISSED_POLLS = 300
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
RUNS_PER_REQUEST = 128

T = TypeVar("T")


def _deployment(client: SyncPrefectClient, pool: str) -> UUID:
    try:
        return client.read_deployment_by_name(f"{JOB_FLOW}/{pool}").id
    except ObjectNotFound:
        raise InputError(
            f"The pool '{pool}' is not set up. Run `infocensor deploy --pool {pool}`."
        ) from None


def _live_workers(client: SyncPrefectClient, pool: str) -> int:
    return sum(
        worker.status == WorkerStatus.ONLINE for worker in client.read_workers_for_work_pool(pool)
    )


def _no_worker(pool: str) -> str:
    return f"The pool '{pool}' has no live worker. Start one: `infocensor worker --pool {pool}`."


def describe_pool(pool: str) -> str:
    """Raises an InputError if a job could not run there now."""
    check_server()
    with get_client(sync_client=True) as client:
        _deployment(client, pool)
        if not (count := _live_workers(client, pool)):
            raise InputError(_no_worker(pool))
    return f"{pool}, with {count} live worker{'s' * (count > 1)}"


def _cancel(client: SyncPrefectClient, run: UUID, state: State | None) -> None:
    if not (state and state.is_final()):
        begun = state is not None and (state.is_running() or state.is_pending())
        client.set_flow_run_state(run, Cancelling() if begun else Cancelled())


class Pool:
    def __init__(self, name: str, store: Store, threads: int, start_minutes: float = 60) -> None:
        self._name, self._store = name, store
        self._terms = {"store": store.url, "version": infocensor.__version__, "threads": threads}
        self._start_minutes, self._stopped = start_minutes, threading.Event()
        self._polling, self._next_poll, self._next_health_check = threading.Lock(), 0.0, 0.0
        self._warned = self._server_gone = False
        # The runs that are waited for, as the last poll found them.
        self._states: dict[UUID, State | None] = {}
        self._ahead: dict[str, UUID] = {}
        self._tried: set[str] = set()
        with get_client(sync_client=True) as client:
            self._deployment = self._patiently(lambda: _deployment(client, name))
            self._watchdog = self._patiently(lambda: Watchdog(client, name))
            self._under_way = self._patiently(lambda: self._unfinished_runs(client))

    def _unfinished_runs(self, client: SyncPrefectClient) -> dict[str, UUID]:
        """Those of an earlier stage, a killed driver or a colleague, by their jobs' keys."""
        ours = DeploymentFilter.model_validate({"id": {"any_": [self._deployment]}})
        unfinished = FlowRunFilter.model_validate(
            {"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}}
        )
        runs: list[FlowRun] = []
        while page := client.read_flow_runs(
            deployment_filter=ours, flow_run_filter=unfinished, offset=len(runs)
        ):
            runs += page
        return {
            run.parameters["key"]: run.id
            for run in runs
            if self._terms.items() <= run.parameters.items()
        }

    def _patiently(self, ask: Callable[[], T]) -> T:
        for _ in range(0 if self._server_gone else MAX_MISSED_POLLS):
            try:
                with no_long_waits():
                    return ask()
            except httpx.HTTPStatusError as error:
                if error.response.status_code not in PASSING_STATUSES:
                    raise
            except httpx.TransportError:
                pass
            if self._stopped.wait(POLL_SECONDS):
                raise InterruptedError("the run was stopped")
        self._server_gone = True
        raise JobsFailedError("the Prefect server stopped answering")

    def _poll(self, client: SyncPrefectClient) -> None:
        """One waiting job asks for all: a request from each would swamp the server."""
        if time.monotonic() < self._next_poll or not self._polling.acquire(blocking=False):
            return
        try:
            runs = list(self._states)
            for start in range(0, len(runs), RUNS_PER_REQUEST):
                self._patiently(partial(self._read, client, runs[start : start + RUNS_PER_REQUEST]))
            with suppress(httpx.HTTPError), no_long_waits():
                self._health_check(client)
                self._watchdog.look(client, dict(self._states))
            self._next_poll = time.monotonic() + POLL_SECONDS
        finally:
            self._polling.release()

    def _read(self, client: SyncPrefectClient, runs: list[UUID]) -> None:
        wanted = FlowRunFilter.model_validate({"id": {"any_": runs}})
        found = client.read_flow_runs(flow_run_filter=wanted, limit=len(runs))
        states = {run.id: run.state for run in found}
        for run in runs:
            if run in self._states:
                self._states[run] = states.get(run, Cancelled(message="its run was deleted"))

    def _health_check(self, client: SyncPrefectClient) -> None:
        """Each absence gets one warning."""
        if time.monotonic() < self._next_health_check:
            return
        self._next_health_check = time.monotonic() + HEALTH_CHECK_SECONDS
        nobody = not _live_workers(client, self._name)
        if nobody and not self._warned:
            say(f"Warning: {_no_worker(self._name)} The jobs wait for it.")
        self._warned = nobody

    def work_ahead(self, jobs: Iterable[Job]) -> None:
        """Submits these in order. `run` waits for them, in this stage or in a later one."""
        for job in jobs:
            if job.key not in self._under_way:
                self._under_way[job.key] = self._ahead[job.key] = self._submit(job)

    def close(self) -> None:
        """After an interruption, nobody will wait for the jobs that were sent ahead."""
        self._stopped.set()
        with get_client(sync_client=True) as client, suppress(httpx.HTTPError), no_long_waits():
            for key in self._ahead.keys() & self._under_way.keys():
                _cancel(client, run := self._ahead[key], client.read_flow_run(run).state)

    def _submit(self, job: Job) -> UUID:
        parameters = {"job": job.model_dump(mode="json"), "key": job.key} | self._terms
        # A request that is sent again must not make a second run, but a resubmission must.
        options: dict[str, Any] = {
            "parameters": parameters,
            "name": job.label(),
            "work_queue_name": WORK_QUEUES[job.resource()],
            "idempotency_key": uuid4().hex,
        }
        if job.key in self._tried:
            # It has had its turn, and others may wait for it. Workers take the earliest first.
            options["state"] = Scheduled(scheduled_time=datetime.now(UTC) - timedelta(days=1))
        self._tried.add(job.key)
        with get_client(sync_client=True) as client:
            create = client.create_flow_run_from_deployment
            return self._patiently(lambda: create(self._deployment, **options)).id

    def run(self, job: Job) -> Result:
        if self._stopped.is_set():
            raise InterruptedError("the run was stopped")
        earlier = self._under_way.pop(job.key, None)
        if earlier and job.key not in self._ahead:
            # Whatever ended another driver's run, we have a try of our own.
            self._tried.add(job.key)
            self._wait(earlier)
            if result := cached_results([job], self._store).get(job.key):
                return result
            earlier = None
        state = self._wait(earlier or self._submit(job))
        # The store decides: a worker may die after it has delivered.
        if result := cached_results([job], self._store).get(job.key):
            return result
        if state.is_crashed():
            raise CrashError(state.message or "its worker died")
        if state.is_completed():
            raise JobsFailedError(
                f"its result is not in {self._store.url}. Do all machines share that store?"
            )
        raise JobsFailedError(state.message or state.name or "it failed")

    def _wait(self, run: UUID) -> State:
        state, taken = None, None
        self._states[run] = None
        with get_client(sync_client=True) as client:
            try:
                while not self._stopped.wait(POLL_SECONDS):
                    self._poll(client)
                    if (state := self._states[run]) and (state.is_final() or state.is_cancelling()):
                        return state
                    if state and state.is_pending():
                        taken = taken or time.monotonic()
                        if time.monotonic() - taken > 60 * self._start_minutes:
                            raise JobsFailedError(
                                f"it did not start within {self._start_minutes:g} minutes. See "
                                "why its pod is pending, or raise compute.start_minutes."
                            )
                raise InterruptedError("the run was stopped")
            except (JobsFailedError, InterruptedError):
                # Nobody waits for this job any more, so it should not take up a worker.
                if not self._server_gone:
                    with suppress(httpx.HTTPError), no_long_waits():
                        _cancel(client, run, state)
                raise
            finally:
                del self._states[run]
