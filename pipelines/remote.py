"""The driver's side of a work pool: submit a job, wait for it, and read its result."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from uuid import UUID, uuid4

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import State, WorkerStatus
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

import infocensor
from infocensor.jobs.base import Job, cached_results
from infocensor.jobs.result import Result
from infocensor.jobs.store import Store
from infocensor.pipelines.names import JOB_FLOW
from infocensor.pipelines.server import check_server
from infocensor.pipelines.slots import CrashError
from infocensor.support.errors import InputError, JobsFailedError
from infocensor.support.progress import say

POLL_SECONDS, ROLL_CALL_SECONDS = 2, 20
# A server that restarts, or a proxy that cannot reach it, is waited for, this many polls in a row.
MAX_MISSED_POLLS = 300
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")


def _deployment(client: SyncPrefectClient, pool: str) -> UUID:
    try:
        return client.read_deployment_by_name(f"{JOB_FLOW}/{pool}").id
    except ObjectNotFound:
        raise InputError(
            f"The pool '{pool}' is not set up. Run `infocensor deploy --pool {pool}`."
        ) from None


def _live_workers(client: SyncPrefectClient, pool: str) -> int:
    return sum(own.status == WorkerStatus.ONLINE for own in client.read_workers_for_work_pool(pool))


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


class Pool:
    def __init__(self, name: str, store: Store, threads: int, start_minutes: float = 60) -> None:
        self._name, self._store, self._threads = name, store, threads
        self._start_minutes, self._stopped = start_minutes, threading.Event()
        self._lock, self._next_roll_call, self._warned = threading.Lock(), 0.0, False
        with get_client(sync_client=True) as client:
            self._deployment = self._patiently(lambda: _deployment(client, name))

    def _patiently(self, ask: Callable[[], T]) -> T:
        for _ in range(MAX_MISSED_POLLS):
            try:
                return ask()
            except httpx.HTTPStatusError as error:
                if error.response.status_code not in PASSING_STATUSES:
                    raise
            except httpx.TransportError:
                pass
            if self._stopped.wait(POLL_SECONDS):
                raise InterruptedError("the run was stopped")
        raise JobsFailedError("the Prefect server stopped answering")

    def _roll_call(self, client: SyncPrefectClient) -> None:
        """One of the waiting jobs asks now and then. Each absence gets one warning."""
        with self._lock:
            if time.monotonic() < self._next_roll_call:
                return
            self._next_roll_call = time.monotonic() + ROLL_CALL_SECONDS
        with suppress(httpx.HTTPError):
            nobody = not _live_workers(client, self._name)
            if nobody and not self._warned:
                say(f"Warning: {_no_worker(self._name)} The jobs wait for it.")
            self._warned = nobody

    def close(self) -> None:
        self._stopped.set()

    def run(self, job: Job) -> Result:
        if self._stopped.is_set():
            raise InterruptedError("the run was stopped")
        parameters = {
            "job": job.model_dump(mode="json"),
            "key": job.key,
            "store": self._store.url,
            "version": infocensor.__version__,
            "threads": self._threads,
        }
        # A request that is sent again must not make a second run, but a resubmission must.
        attempt = uuid4().hex
        with get_client(sync_client=True) as client:
            run = self._patiently(
                lambda: client.create_flow_run_from_deployment(
                    self._deployment,
                    parameters=parameters,
                    name=job.label(),
                    idempotency_key=attempt,
                )
            )
        state = self._wait(run.id)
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
        with get_client(sync_client=True) as client:
            try:
                while not self._stopped.wait(POLL_SECONDS):
                    state = self._patiently(lambda: client.read_flow_run(run)).state
                    if state is None or state.is_scheduled():
                        self._roll_call(client)
                    elif state.is_final():
                        return state
                    elif state.is_pending():
                        taken = taken or time.monotonic()
                        if time.monotonic() - taken > 60 * self._start_minutes:
                            raise JobsFailedError(
                                f"it did not start within {self._start_minutes:g} minutes. See "
                                "why its pod is pending, or raise compute.start_minutes."
                            )
                raise InterruptedError("the run was stopped")
            except (JobsFailedError, InterruptedError):
                # Nobody waits for this job any more, so it should not take up a worker.
                begun = state is not None and (state.is_running() or state.is_pending())
                with suppress(httpx.HTTPError):
                    client.set_flow_run_state(run, Cancelling() if begun else Cancelled())
                raise
