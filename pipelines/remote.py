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
from prefect import Task
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State, WorkerStatus
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Scheduled

import infocensor
from infocensor.jobs.base import Job, cached_results
from infocensor.jobs.store import Result, Store
from infocensor.pipelines import JOB_FLOW, WORK_QUEUES
from infocensor.pipelines.job_descriptions import job_tags
from infocensor.pipelines.server import check_server, no_long_waits
from infocensor.pipelines.watchdog import Watchdog
from infocensor.support.errors import CrashError, InputError, JobsFailedError
from infocensor.support.text import say

POLL_SECONDS, HEALTH_CHECK_SECONDS = 2, 20
# We wait this many polls in a row for a server that restarts, or that a proxy cannot reach.
MAX_MISSED_POLLS = 300
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
RUNS_PER_REQUEST = 128

T = TypeVar("T")


def _deployment(client: SyncPrefectClient, pool: str) -> UUID:
    """Returns the id of the deployment that runs jobs on this pool."""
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
    """Returns the pool's name and its number of live workers, as a line of text.

    It raises an InputError if a job could not run there now.
    """
    check_server()
    with get_client(sync_client=True) as client:
        _deployment(client, pool)
        if not (count := _live_workers(client, pool)):
            raise InputError(_no_worker(pool))
    return f"{pool}, with {count} live {'workers' if count > 1 else 'worker'}"


def _cancel(client: SyncPrefectClient, run: UUID, state: State | None) -> None:
    """Cancels a run unless it has ended. One that has started is left for its worker to stop."""
    if not (state and state.is_final()):
        started = state is not None and (state.is_running() or state.is_pending())
        client.set_flow_run_state(run, Cancelling() if started else Cancelled())


class Pool:
    """Runs jobs on a Prefect work pool, one flow run each. Many threads may call `run` at once."""

    def __init__(self, name: str, store: Store, threads: int, start_minutes: float = 60) -> None:
        self._name, self._store = name, store
        self._run_parameters = {
            "store": store.url,
            "version": infocensor.__version__,
            "threads": threads,
        }
        self._start_minutes, self._stopped = start_minutes, threading.Event()
        self._polling = threading.Lock()
        self._next_poll = self._next_health_check = 0.0
        self._warned = self._server_gone = False
        # The state of each run that is waited for, as of the last poll.
        self._states: dict[UUID, State | None] = {}
        # The runs that `work_ahead` submitted, by their jobs' keys.
        self._sent_ahead: dict[str, UUID] = {}
        # The keys of the jobs that have had a run, so that another one is a resubmission.
        self._tried: set[str] = set()
        # What `start` came to, by the jobs' keys: a run that has begun, or an error.
        self._begun: dict[str, UUID | Exception] = {}
        # The state in which `start` left each run.
        self._last_states: dict[UUID, State] = {}
        # The runs that other drivers submitted, and that we wait for.
        self._adopted: set[UUID] = set()
        # When a job was last seen to run on the pool.
        self._last_busy = 0.0
        with get_client(sync_client=True) as client:
            self._deployment = self._with_retries(lambda: _deployment(client, name))
            template = self._with_retries(lambda: client.read_work_pool(name)).base_job_template
            self._has_gpu_variable = "gpus" in template.get("variables", {}).get("properties", {})
            self._watchdog = self._with_retries(lambda: Watchdog(client, name))
            self._in_progress = self._with_retries(lambda: self._unfinished_runs(client))

    def _runs_in(self, client: SyncPrefectClient, states: list[str], **page: Any) -> list[FlowRun]:
        """Returns a page of the pool's job runs that are in these states."""
        return client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [self._deployment]}}),
            flow_run_filter=FlowRunFilter.model_validate({"state": {"type": {"any_": states}}}),
            **page,
        )

    def _unfinished_runs(self, client: SyncPrefectClient) -> dict[str, UUID]:
        """Returns the ids of the pool's unfinished runs, by their jobs' keys.

        An earlier stage, a killed driver or a colleague may have submitted them. Only runs with our
        store, version and number of threads count.
        """
        runs: list[FlowRun] = []
        while page := self._runs_in(client, ["SCHEDULED", "PENDING", "RUNNING"], offset=len(runs)):
            runs += page
        return {
            run.parameters["key"]: run.id
            for run in runs
            if self._run_parameters.items() <= run.parameters.items()
        }

    def _with_retries(self, request: Callable[[], T]) -> T:
        """Returns the response to `request`, which is repeated while the server is unavailable.

        Once one call has given up on the server, later calls fail at once.
        """
        attempts = 0 if self._server_gone else MAX_MISSED_POLLS
        for _ in range(attempts):
            try:
                with no_long_waits():
                    return request()
            except httpx.HTTPStatusError as error:
                if error.response.status_code not in TRANSIENT_STATUSES:
                    raise
            except httpx.TransportError:
                pass
            if self._stopped.wait(POLL_SECONDS):
                raise InterruptedError("the run was stopped")
        self._server_gone = True
        raise JobsFailedError("the Prefect server stopped answering")

    def _poll(self, client: SyncPrefectClient) -> None:
        """Refreshes the states of all awaited runs, if a poll is due.

        One waiting thread polls for all, because a request from each would overload the server.
        """
        if time.monotonic() < self._next_poll or not self._polling.acquire(blocking=False):
            return
        try:
            runs = list(self._states)
            for start in range(0, len(runs), RUNS_PER_REQUEST):
                self._with_retries(
                    partial(self._read_states, client, runs[start : start + RUNS_PER_REQUEST])
                )
            with suppress(httpx.HTTPError), no_long_waits():
                self._health_check(client)
                self._watchdog.check(client, dict(self._states))
            self._next_poll = time.monotonic() + POLL_SECONDS
        finally:
            self._polling.release()

    def _read_states(self, client: SyncPrefectClient, runs: list[UUID]) -> None:
        """Fetches the states of these runs. A run that was deleted counts as cancelled."""
        by_id = FlowRunFilter.model_validate({"id": {"any_": runs}})
        flow_runs = client.read_flow_runs(flow_run_filter=by_id, limit=len(runs))
        states = {run.id: run.state for run in flow_runs}
        for run in runs:
            if run in self._states:
                self._states[run] = states.get(run, Cancelled(message="its run was deleted"))
        if any(state and state.is_running() for state in states.values()):
            self._last_busy = time.monotonic()

    def _health_check(self, client: SyncPrefectClient) -> None:
        """Notes whether any driver's job runs. Warns, once each time, if no worker is alive."""
        if time.monotonic() < self._next_health_check:
            return
        self._next_health_check = time.monotonic() + HEALTH_CHECK_SECONDS
        if self._runs_in(client, ["RUNNING"], limit=1):
            self._last_busy = time.monotonic()
        no_workers = not _live_workers(client, self._name)
        if no_workers and not self._warned:
            say(f"Warning: {_no_worker(self._name)} The jobs wait for it.")
        self._warned = no_workers

    def work_ahead(self, jobs: Iterable[Job]) -> None:
        """Submits these jobs in order. `run` waits for them, in this stage or in a later one."""
        for job in jobs:
            if job.key not in self._in_progress:
                self._in_progress[job.key] = self._sent_ahead[job.key] = self._submit(job)

    def close(self) -> None:
        """Stops all waiting after an interruption, and cancels the jobs that were sent ahead."""
        self._stopped.set()
        with get_client(sync_client=True) as client, suppress(httpx.HTTPError), no_long_waits():
            for key in self._sent_ahead.keys() & self._in_progress.keys():
                run = self._sent_ahead[key]
                _cancel(client, run, client.read_flow_run(run).state)

    def _submit(self, job: Job) -> UUID:
        """Creates a flow run for the job on its resource's work queue, and returns its id."""
        parameters = {"job": job.model_dump(mode="json"), "key": job.key} | self._run_parameters
        # A request that is sent again must not make a second run, but a resubmission must.
        options: dict[str, Any] = {
            "parameters": parameters,
            "name": job.label(),
            "tags": job_tags(job),
            "work_queue_name": WORK_QUEUES[job.resource()],
            "idempotency_key": uuid4().hex,
        }
        if self._has_gpu_variable and job.resource() == "cpu":
            options["job_variables"] = {"gpus": "0"}
        if job.key in self._tried:
            # A resubmitted job has queued once already, and others may wait for it. Workers take
            # the earliest run first, so backdating moves it to the front.
            options["state"] = Scheduled(scheduled_time=datetime.now(UTC) - timedelta(days=1))
        self._tried.add(job.key)
        with get_client(sync_client=True) as client:
            if (context := FlowRunContext.get()) and context.flow_run:
                # Prefect links a subflow to its parent through a task run that stands in for it.
                stand_in = partial(
                    client.create_task_run,
                    Task(name=job.label(), fn=lambda: None),
                    context.flow_run.id,
                    dynamic_key=options["idempotency_key"],
                    name=job.label(),
                )
                options["parent_task_run_id"] = self._with_retries(stand_in).id
            create = client.create_flow_run_from_deployment
            return self._with_retries(lambda: create(self._deployment, **options)).id

    def _run_of(self, job: Job) -> UUID:
        """Returns the job's unfinished run, and submits one if there is none."""
        if self._stopped.is_set():
            raise InterruptedError("the run was stopped")
        run = self._in_progress.pop(job.key, None)
        if run and job.key not in self._sent_ahead:
            self._adopted.add(run)
            self._tried.add(job.key)
        return run or self._submit(job)

    def start(self, job: Job) -> None:
        """Returns when the job runs or has ended. Any error is left for `run` to raise."""
        try:
            run = self._begun[job.key] = self._run_of(job)
            self._wait(run, until_running=True)
        except Exception as error:
            self._begun[job.key] = error

    def run(self, job: Job) -> Result:
        """Returns the job's result, after waiting for it on the pool.

        It waits for an unfinished run of the same job, if there is one, and otherwise submits one.
        It raises a CrashError if the worker died, and a JobsFailedError for any other failure.
        """
        run = self._begun.pop(job.key, None) or self._run_of(job)
        if isinstance(run, Exception):
            raise run
        state = self._wait(run)
        if run in self._adopted and job.key not in cached_results([job], self._store):
            # Another driver's run gave no result, so we submit our own.
            state = self._wait(self._submit(job))
        # The store is checked before the state, since a worker may die after storing its result.
        if result := cached_results([job], self._store).get(job.key):
            return result
        if state.is_crashed():
            raise CrashError(state.message or "its worker died")
        if state.is_completed():
            raise JobsFailedError(
                f"its result is not in {self._store.url}. Check that all machines share that store."
            )
        raise JobsFailedError(state.message or state.name or "it failed")

    def _wait(self, run: UUID, *, until_running: bool = False) -> State:
        """Waits until the run ends or is being cancelled, and returns its state.

        The run is cancelled if we are stopped. So it is if a worker has taken it, and for
        `start_minutes` neither it nor any other job runs: a queue that moves is simply waited for.
        """
        state, pending_since = self._last_states.pop(run, None), None
        if state and state.is_final():
            return state
        self._states[run] = None
        with get_client(sync_client=True) as client:
            try:
                while not self._stopped.wait(POLL_SECONDS):
                    self._poll(client)
                    state = self._states[run] or state
                    if state is None:
                        continue
                    has_ended = state.is_final() or state.is_cancelling()
                    if until_running and (has_ended or state.is_running()):
                        self._last_states[run] = state
                        return state
                    if has_ended:
                        return state
                    pending_since = (
                        (pending_since or time.monotonic()) if state.is_pending() else None
                    )
                    if pending_since:
                        idle_seconds = time.monotonic() - max(pending_since, self._last_busy)
                        if idle_seconds > 60 * self._start_minutes:
                            raise JobsFailedError(
                                f"it did not start within {self._start_minutes:g} minutes, in "
                                "which the pool ran no other job. See why its pod is pending, or "
                                "raise compute.start_minutes."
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
