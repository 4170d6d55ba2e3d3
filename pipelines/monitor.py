"""Following a plan's trainings while they run, here or on a pool, and logging them to MLflow."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from infocensor.jobs.base import Job, cached_results
from infocensor.jobs.ledger import Plan
from infocensor.jobs.progress import Progress, keys_in_progress, read_progress
from infocensor.jobs.store import Result
from infocensor.jobs.training import TrainJob
from infocensor.project.folder import Project
from infocensor.support.errors import CrashError, InputError, explain_error

Listener = Callable[[Progress], None]

LOCAL_POLL_SECONDS, POOL_POLL_SECONDS = 0.5, 2.0
_INTERRUPTED = "The run was interrupted. Running it again resumes from the last epoch."
_PAUSED = "An earlier stage began this model. Its own stage resumes it from the last epoch."


class TrainingMonitor:
    """Polls the store, in a thread, for the progress that workers write there.

    Only the driver talks to MLflow, so a worker needs neither its address nor its password.
    """

    def __init__(self, project: Project, plan: Plan, *, on_pool: bool) -> None:
        self._project, self._plan, self._on_pool = project, plan, on_pool
        self._jobs = {key: job for key, job in plan.jobs.items() if isinstance(job, TrainJob)}
        self._listeners: dict[str, Listener] = {}
        # What an earlier run left behind is no sign of life, so only a change counts.
        self._seen = self._read()
        self._running: set[str] = set()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        # This also imports MLflow, which is not safe to do from two threads at once.
        self._project.mirror.try_end_abandoned(resumed=self._jobs)
        self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._poll()
        # A pool goes on with its jobs after this stage has ended.
        if error_type or not self._on_pool:
            for key in self._running:
                self._log(key, "KILLED", _INTERRUPTED if error_type else _PAUSED)

    @contextmanager
    def watching(self, job: Job, listener: Listener) -> Iterator[None]:
        """Passes a training's progress to `listener`, and logs an error of the block to MLflow."""
        if (key := job.key) not in self._jobs:
            yield
            return
        with self._lock:
            self._listeners[key] = listener
            if key in self._running:
                listener(self._seen[key])
        try:
            yield
        except InterruptedError:
            raise
        except Exception as error:
            self._poll()
            with self._lock:
                self._running.discard(key)
                status = "KILLED" if isinstance(error, CrashError) else "FAILED"
                self._log(key, status, explain_error(error))
            raise
        finally:
            with self._lock:
                del self._listeners[key]

    def _read(self) -> dict[str, Progress]:
        store = self._project.store
        keys = keys_in_progress(store) & self._jobs.keys()
        return {key: progress for key in keys if (progress := read_progress(store, key))}

    def _follow(self) -> None:
        while not self._stopped.wait(POOL_POLL_SECONDS if self._on_pool else LOCAL_POLL_SECONDS):
            self._poll()

    def _poll(self) -> None:
        """Logs the epochs and the trainings that have ended since the last poll."""
        # If the store is unavailable, the jobs themselves will say so.
        with self._lock, suppress(InputError, OSError):
            latest = self._read()
            for key, progress in latest.items():
                if progress != self._seen.get(key):
                    self._seen[key] = progress
                    self._running.add(key)
                    if listener := self._listeners.get(key):
                        listener(progress)
                    self._log(key, "RUNNING")
            if ended := self._running - latest.keys():
                results = cached_results((self._jobs[key] for key in ended), self._project.store)
                self._running -= results.keys()
                self._project.mirror.try_update(self._plan.ledger(results), last=False)

    def _log(self, key: str, status: str, error: str = "") -> None:
        """Logs a training that has no result, as far as it has got."""
        now = time.time()
        progress = self._seen.get(key) or Progress(started=now, updated=now, device="unknown")
        so_far = Result(
            key=key,
            job=self._jobs[key].own_fields(),
            summary={"history": progress.history},
            files={},
            inputs=(),
            started=progress.started,
            seconds=progress.updated - progress.started,
            device=progress.device,
            epoch_times=progress.epoch_times,
        )
        self._project.mirror.try_log_unfinished(self._plan.ledger({}), so_far, status, error)
