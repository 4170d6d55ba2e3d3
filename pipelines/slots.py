"""Worker processes on this machine: one pinned to each GPU, or one for each CPU core."""

import os
import queue
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any, Self

from loky import BrokenProcessPool, ProcessPoolExecutor

from infocensor.jobs.base import Job, cached_results, run_job, with_needs
from infocensor.jobs.result import Result
from infocensor.jobs.store import Store
from infocensor.jobs.wire import parse_job
from infocensor.pipelines.forking import worker_context
from infocensor.pipelines.held import held
from infocensor.project.params import Compute
from infocensor.support.cores import die_with_parent
from infocensor.support.runtime import become_worker, worker_devices

# Once MLflow has imported polars, Ctrl-C cannot break a wait that has no timeout.
FOR_EVER = threading.TIMEOUT_MAX


class CrashError(RuntimeError):
    """A job's process died. Unlike an error raised by the job, this is worth another try."""


def _start(gpu: str, threads: int) -> None:
    # CUDA reads this on first use, which comes later.
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    die_with_parent()
    become_worker(threads)


def _run(description: dict[str, Any], store_url: str, progress: bool) -> str:
    return run_job(parse_job(description), Store(store_url), progress=progress).model_dump_json()


class _Slot:
    """A pool of one process, so that a crash takes down no other job."""

    def __init__(self, gpu: str, threads: int) -> None:
        self.gpu, self.threads = gpu, threads
        self.pool: ProcessPoolExecutor | None = None

    def open(self) -> ProcessPoolExecutor:
        if self.pool is None:
            context = worker_context(gpu=bool(self.gpu))
            self.pool = ProcessPoolExecutor(
                1, context=context, initializer=_start, initargs=(self.gpu, self.threads)
            )
        return self.pool

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            # Results and checkpoints are written atomically, so a kill loses an epoch at most.
            pool.shutdown(kill_workers=True)


class Slots:
    def __init__(self, compute: Compute, store: Store) -> None:
        self._store = store
        self._slots = [
            _Slot(gpu, compute.threads)
            for gpu in worker_devices(compute.device, compute.workers, compute.threads)
        ]
        # The slot that was used last is warm, so it goes first.
        self._free: queue.LifoQueue[_Slot] = queue.LifoQueue()
        for slot in self._slots:
            self._free.put(slot)
        self._lock, self._closed = threading.Lock(), False
        # By job: held while it runs, so that it never runs twice at once.
        self._turns: dict[str, threading.Lock] = {}
        self._later: deque[Job] = deque()
        self._helpers = ThreadPoolExecutor(len(self._slots))

    def __len__(self) -> int:
        return len(self._slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed, self._later = True, deque()
            for slot in self._slots:
                slot.close()
        self._helpers.shutdown()

    def work_ahead(self, jobs: Iterable[Job], progress: bool = False) -> None:
        """Begins these in order, in place of any that still wait. `run` will find their results.

        A failure is left for `run` to meet again, and report.
        """

        def work() -> None:
            while True:
                try:
                    job = self._later.popleft()
                except IndexError:
                    return
                # Waiting for one that is under way would leave a slot idle.
                if self._turn(job).locked():
                    continue
                with suppress(Exception):
                    for step in with_needs([job]):
                        self.run(step, progress)

        self._later = deque(jobs)
        for _ in self._slots:
            self._helpers.submit(work)

    def run(self, job: Job, progress: bool = False) -> Result:
        """Waits for a free slot and runs the job there. Safe to call from many threads."""
        with self._turn(job):
            return cached_results([job], self._store).get(job.key) or self._compute(job, progress)

    def _turn(self, job: Job) -> threading.Lock:
        return self._turns.setdefault(job.key, threading.Lock())

    def _compute(self, job: Job, progress: bool) -> Result:
        slot = self._free.get()
        try:
            with self._lock:
                if self._closed:
                    raise InterruptedError("the run was stopped")
                future = slot.open().submit(
                    _run, job.model_dump(mode="json"), self._store.url, progress
                )
            return Result.model_validate_json(future.result(FOR_EVER))
        except BrokenProcessPool:
            with self._lock:
                slot.close()
            raise CrashError("its process died, perhaps for lack of memory") from None
        finally:
            self._free.put(slot)


def held_slots(compute: Compute, store: Store) -> AbstractContextManager[Slots]:
    return held((compute, store.url), lambda: Slots(compute, store))
