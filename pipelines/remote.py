"""The driver's side of a work pool: submit a job, wait for it, and read its result."""

import threading
from contextlib import suppress
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

import infocensor
from infocensor.jobs.base import Job, cached_results
from infocensor.jobs.result import Result
from infocensor.jobs.store import Store
from infocensor.pipelines.names import JOB_FLOW
from infocensor.pipelines.slots import CrashError
from infocensor.support.errors import InputError, JobsFailedError

POLL_SECONDS = 2
# A server that restarts is waited for, this many polls in a row.
MAX_MISSED_POLLS = 150


class Pool:
    def __init__(self, name: str, store: Store, threads: int) -> None:
        self._store, self._threads = store, threads
        self._stopped = threading.Event()
        try:
            with get_client(sync_client=True) as client:
                self._deployment = client.read_deployment_by_name(f"{JOB_FLOW}/{name}").id
        except ObjectNotFound:
            raise InputError(
                f"The pool '{name}' is not set up. Run `infocensor deploy --pool {name}`."
            ) from None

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
        # No idempotency key: with one, a resubmission would get the crashed run back.
        with get_client(sync_client=True) as client:
            run = client.create_flow_run_from_deployment(
                self._deployment, parameters=parameters, name=job.label()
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
        missed, state = 0, None
        with get_client(sync_client=True) as client:
            while not self._stopped.wait(POLL_SECONDS):
                try:
                    state, missed = client.read_flow_run(run).state, 0
                except httpx.TransportError:
                    missed += 1
                    if missed > MAX_MISSED_POLLS:
                        raise JobsFailedError("the Prefect server stopped answering") from None
                if state is not None and state.is_final():
                    return state
            # Nobody waits for this job any more, so it should not take up a worker.
            with suppress(httpx.HTTPError):
                client.set_flow_run_state(
                    run, Cancelling() if state and state.is_running() else Cancelled()
                )
        raise InterruptedError("the run was stopped")
