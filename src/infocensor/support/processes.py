"""Worker processes on this machine.

A pipeline job runs in a process that was started for jobs. A task of `fit` or `audit` runs in a
fork, which has the data in memory already. Threads are not used: our networks are too small to gain
much from them, and they would share torch's random state.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count
from threadpoolctl import threadpool_limits

from infocensor.support.errors import CrashError
from infocensor.support.lazy import torch

T = TypeVar("T")

# Once MLflow has imported polars, Ctrl-C cannot break a wait that has no timeout.
NO_TIMEOUT = threading.TIMEOUT_MAX


def _start_worker(setup: Callable[..., None], *arguments: Any) -> None:
    """Makes this worker exit when its parent does, and then runs `setup`.

    The worker ignores Ctrl-C, because the parent handles that and ends its workers.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    setup(*arguments)


class Processes:
    """A pool of processes that each run `setup` as they start. If one dies, they all end."""

    def __init__(
        self, count: int, context: BaseContext, setup: Callable[..., None], *arguments: Any
    ) -> None:
        self._pool = ProcessPoolExecutor(
            count, context=context, initializer=_start_worker, initargs=(setup, *arguments)
        )

    def begin(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Submits a call, and returns a function that waits for its result."""
        # Newer Pythons warn when a process with threads forks. Our threads are idle, so it is safe.
        with (
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
            _raising_crash_error(),
        ):
            future = self._pool.submit(function, *arguments)
        return _raising_crash_error()(lambda: future.result(NO_TIMEOUT))

    def close(self) -> None:
        """Kills the workers, without waiting for running calls."""
        # Results and checkpoints are written atomically, so a kill loses an epoch at most.
        self._pool.shutdown(kill_workers=True)


@contextmanager
def _raising_crash_error() -> Iterator[None]:
    """Turns a broken process pool into a CrashError."""
    try:
        yield
    except BrokenProcessPool:
        raise CrashError("its process died, perhaps for lack of memory") from None


def job_context() -> BaseContext:
    """Returns the multiprocessing context for job workers.

    On Linux they are forked from a server that has imported our code and has not used CUDA.
    """
    # loky would take a loaded dataset for a leak, and restart the worker with a warning.
    os.environ.setdefault("LOKY_MAX_MEMORY_LEAK_SIZE", "4e9")
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["infocensor.jobs.wire"])
    return multiprocessing.get_context("forkserver")


@contextmanager
def preloading() -> Iterator[None]:
    """Starts the fork server early, so that it imports on another core while this process does."""
    if job_context().get_start_method() == "forkserver":
        multiprocessing.forkserver.ensure_running()
    try:
        yield
    finally:
        # The fork server would otherwise go on importing after this process has exited.
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if any("multiprocessing.forkserver" in part for part in child.cmdline()):
                    child.kill()


def usable_cores() -> int:
    """Returns how many processes `parallel_map` may use, which is 1 where forking is unsafe.

    It is at most torch's number of threads, and what the CPU quota and the free memory allow.
    """
    # Autograd starts a thread for each GPU, also an unused one, and then refuses to run in a fork.
    if sys.platform != "linux" or multiprocessing.parent_process() or torch.cuda.is_available():
        return 1
    copies = psutil.virtual_memory().available // (2 * psutil.Process().memory_info().rss)
    return max(1, min(torch.get_num_threads(), cpu_count(), int(copies)))


# In a forked worker, this holds the function that claims and runs the tasks of `parallel_map`.
_inherited: list[Callable[[], dict[int, Any]]] = []


def _run_tasks_in_fork() -> tuple[dict[int, Any], list[Warning | str]]:
    """Runs this fork's share of the tasks, and returns their results and warnings."""
    with warnings.catch_warnings(record=True) as warned:
        return _inherited[-1](), [warning.message for warning in warned]


def parallel_map(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Calls the tasks in parallel, and returns their results in order.

    They are started in order, so put the long ones first. The first runs in this process. The
    others may run in a fork of it: their results must pickle, and their side effects are lost.
    """
    if (cores := min(usable_cores(), len(tasks))) < 2:
        return [task() for task in tasks]
    context = multiprocessing.get_context("fork")
    claimed = context.Value("i", 1)

    def claim_next() -> int:
        with claimed.get_lock():
            claimed.value += 1
            return min(int(claimed.value) - 1, len(tasks))

    def run_tasks() -> dict[int, T]:
        try:
            return {index: tasks[index]() for index in iter(claim_next, len(tasks))}
        finally:
            # After an error here, no other process should start another task.
            claimed.value = len(tasks)

    with ExitStack() as cleanup:
        # Every process uses one thread. OpenMP's threads do not survive a fork, and a result must
        # not depend on which process computed it.
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.enter_context(threadpool_limits(1))
        torch.set_num_threads(1)
        forks = Processes(cores - 1, context, _inherited.append, run_tasks)
        cleanup.callback(forks.close)
        waiters = [forks.begin(_run_tasks_in_fork) for _ in range(cores - 1)]
        results = {0: tasks[0]()} | run_tasks()
        # If a fork died, the last line runs its tasks again in this process.
        for wait in waiters:
            with suppress(CrashError):
                fork_results, messages = wait()
                results |= fork_results
                for message in messages:
                    warnings.warn(message, stacklevel=2)
        return [results[index] if index in results else task() for index, task in enumerate(tasks)]
