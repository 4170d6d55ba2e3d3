"""Worker processes on this machine: one pinned to each GPU, or one for each CPU core."""

import os
import queue
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from infocensor.jobs.base import Job, cached_results, run_job, with_needs
from infocensor.jobs.store import Result, Store
from infocensor.jobs.wire import parse_job
from infocensor.project.params import Compute
from infocensor.support.errors import CrashError
from infocensor.support.processes import Processes, job_context
from infocensor.support.runtime import become_worker, worker_devices


def _start(gpu: str, threads: int) -> None:
    # CUDA reads this on first use, which comes later.
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    become_worker(threads)


def _run(description: dict[str, Any], store_url: str, progress: bool) -> str:
    return run_job(parse_job(description), Store(store_url), progress=progress).model_dump_json()


class _Slot:
    """One process by itself, so that a crash takes down no other job."""

    def __init__(self, gpu: str, threads: int) -> None:
        self.gpu, self.threads = gpu, threads
        self.process: Processes | None = None

    def open(self) -> Processes:
        context = job_context(gpu=bool(self.gpu))
        self.process = self.process or Processes(1, context, _start, self.gpu, self.threads)
        return self.process

    def close(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.close()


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
        # Held by the one who waits for a slot, so that its last user cannot take it straight back.
        self._queueing = threading.Lock()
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
        with self._queueing:
            slot = self._free.get()
        try:
            with self._lock:
                if self._closed:
                    raise InterruptedError("the run was stopped")
                described = job.model_dump(mode="json")
                answer = slot.open().begin(_run, described, self._store.url, progress)
            return Result.model_validate_json(answer())
        except CrashError:
            with self._lock:
                slot.close()
            raise
        finally:
            self._free.put(slot)
