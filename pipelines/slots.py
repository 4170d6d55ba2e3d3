"""Running jobs on this machine, each on a worker process that has the resource that it needs."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from infocensor.jobs.base import Job, cached_results, run_job
from infocensor.jobs.store import Result, Store
from infocensor.jobs.wire import parse_job
from infocensor.project.params import Compute
from infocensor.support.errors import CrashError
from infocensor.support.processes import NO_TIMEOUT, Processes, job_context
from infocensor.support.resources import Resource, Worker, plan_workers
from infocensor.support.runtime import become_worker


def _start(gpu: str, threads: int) -> None:
    """Sets up a new worker process with its GPU and its number of threads."""
    # CUDA reads this on first use, which comes later.
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    become_worker(threads)


def _run(description: dict[str, Any], store_url: str) -> str:
    """Runs a job in a worker process, and returns its result as JSON."""
    return run_job(parse_job(description), Store(store_url)).model_dump_json()


@dataclass(eq=False)
class _Slot:
    """One worker. It has a process of its own, so that a crash takes down no other job."""

    worker: Worker
    process: Processes | None = None

    def close(self) -> None:
        """Ends the worker's process. Its next job starts a new one."""
        process, self.process = self.process, None
        if process is not None:
            process.close()


@dataclass(eq=False)
class _Request:
    """A queued job, and the future that will hold its result or its error."""

    job: Job
    needs: list[str]
    resource: Resource
    # Whether a caller waits for it, rather than it having been queued ahead.
    is_awaited: bool = False
    begun: threading.Event = field(default_factory=threading.Event)
    outcome: Future[Result] = field(default_factory=Future)


class Slots:
    """A queue of jobs and the workers that run them. It is safe to use from many threads.

    A job starts when the queued jobs that it needs have ended and a suitable worker is free.
    """

    def __init__(self, compute: Compute, store: Store) -> None:
        self._store, self._threads = store, compute.threads
        workers = plan_workers(compute.device, compute.workers, compute.threads)
        self._slots = [_Slot(worker) for worker in workers]
        # The most recently used slot comes last. Its process has started, so it is preferred.
        self._free = self._slots[::-1]
        # The requests by their jobs' keys. Each stays until `run` has returned its outcome.
        self._requests: dict[str, _Request] = {}
        self._queue: list[_Request] = []
        self._lock, self._closed = threading.Lock(), False

    def __len__(self) -> int:
        return len(self._slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the running jobs and drops the queued ones."""
        with self._lock:
            self._closed = True
            while self._queue:
                request = self._queue.pop()
                request.outcome.set_exception(InterruptedError("the run was stopped"))
                request.begun.set()
            for slot in self._slots:
                slot.close()

    def work_ahead(self, jobs: Iterable[Job]) -> None:
        """Queues these jobs, which must come after those that they need. `run` collects them."""
        with self._lock:
            for job in jobs:
                if job.key not in self._requests:
                    self._enqueue(job)
            self._start_ready_jobs()

    def wait(self, seconds: float) -> None:
        """Returns when all queued jobs have ended, or after this time at the latest."""
        with self._lock:
            outcomes = [request.outcome for request in self._requests.values()]
        wait(outcomes, seconds)

    def began_ahead(self, key: str) -> bool:
        """Returns whether `work_ahead` queued this job, and `run` has not collected it yet."""
        return key in self._requests

    def _await(self, job: Job) -> _Request:
        """Returns the job's request, and makes one if there is none."""
        with self._lock:
            request = self._requests.get(job.key)
            # A job that was queued ahead may have failed only because a dependency had crashed,
            # so it gets another try.
            if request is None or (self._failed(request) and not request.is_awaited):
                request = self._enqueue(job)
                # A caller is waiting for it now, so it goes before the jobs that were queued ahead.
                self._queue.insert(0, self._queue.pop())
                self._start_ready_jobs()
            request.is_awaited = True
            return request

    def start(self, job: Job) -> None:
        """Returns when a worker has begun the job, or the run was stopped."""
        with suppress(InterruptedError):
            self._await(job).begun.wait(NO_TIMEOUT)

    def run(self, job: Job) -> Result:
        """Returns the job's result, after waiting for it. The jobs that it needs must have run."""
        key, request = job.key, self._await(job)
        try:
            return request.outcome.result(NO_TIMEOUT)
        finally:
            with self._lock:
                if request.outcome.done() and self._requests.get(key) is request:
                    del self._requests[key]

    @staticmethod
    def _failed(request: _Request) -> bool:
        return request.outcome.done() and request.outcome.exception() is not None

    def _enqueue(self, job: Job) -> _Request:
        """Adds a request for this job to the end of the queue. The lock must be held."""
        if self._closed:
            raise InterruptedError("the run was stopped")
        request = _Request(job, [need.key for need in job.needs()], job.resource())
        self._requests[job.key] = request
        self._queue.append(request)
        return request

    def _start_ready_jobs(self) -> None:
        """Gives each free slot the first queued job that it can run now. The lock must be held."""
        for request in list(self._queue):
            if not self._free:
                return
            needs = (self._requests[key] for key in request.needs if key in self._requests)
            suitable = [slot for slot in self._free if request.resource in slot.worker.resources]
            if suitable and all(need.outcome.done() for need in needs):
                self._queue.remove(request)
                self._free.remove(suitable[-1])
                threading.Thread(target=self._serve, args=(suitable[-1], request)).start()

    def _serve(self, slot: _Slot, request: _Request) -> None:
        """Sets a request's outcome, from the store or by computing it, and frees the slot."""
        request.begun.set()
        try:
            stored = cached_results([request.job], self._store).get(request.job.key)
            request.outcome.set_result(stored or self._compute(slot, request))
        except BaseException as error:
            request.outcome.set_exception(error)
        with self._lock:
            self._free.append(slot)
            self._start_ready_jobs()

    def _compute(self, slot: _Slot, request: _Request) -> Result:
        """Runs a job in the slot's process, which is started if needed and closed on a crash."""
        arguments = request.job.model_dump(mode="json"), self._store.url
        try:
            with self._lock:
                if self._closed:
                    raise InterruptedError("the run was stopped")
                if slot.process is None:
                    slot.process = Processes(
                        1, job_context(), _start, slot.worker.gpu, self._threads
                    )
                wait_for_result = slot.process.begin(_run, *arguments)
            return Result.model_validate_json(wait_for_result())
        except CrashError:
            with self._lock:
                slot.close()
            raise
