"""Worker processes on this machine. A job gets one that was started for it, and a piece of `fit`
or `audit` gets a fork, which has the rows already.

Our networks are too small for threads to help much, and threads would share torch's random state.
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
from loky import BrokenProcessPool, ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from infocensor.support.errors import CrashError
from infocensor.support.lazy import torch

T = TypeVar("T")

# Once MLflow has imported polars, Ctrl-C cannot break a wait that has no timeout.
FOR_EVER = threading.TIMEOUT_MAX


def _begin(setup: Callable[..., None], *arguments: Any) -> None:
    """A worker dies with its parent. Ctrl-C is left to the parent, which ends its workers."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
    setup(*arguments)


class Processes:
    """Each runs `setup` as it starts. If one of them dies, they all end."""

    def __init__(
        self, count: int, context: BaseContext, setup: Callable[..., None], *arguments: Any
    ) -> None:
        self._pool = ProcessPoolExecutor(
            count, context=context, initializer=_begin, initargs=(setup, *arguments)
        )

    def begin(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Returns what waits for the result."""
        # Newer Pythons warn of a fork beside threads. Ours are idle ones.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), _crashes():
            future = self._pool.submit(function, *arguments)
        return _crashes()(lambda: future.result(FOR_EVER))

    def close(self) -> None:
        # Results and checkpoints are written atomically, so a kill loses an epoch at most.
        self._pool.shutdown(kill_workers=True)


@contextmanager
def _crashes() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise CrashError("its process died, perhaps for lack of memory") from None


def job_context() -> BaseContext:
    """Returns a context that forks workers from a process that has imported, and not used CUDA."""
    # loky would take a loaded dataset for a leak, and restart the worker with a warning.
    os.environ.setdefault("LOKY_MAX_MEMORY_LEAK_SIZE", "4e9")
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["infocensor.jobs.wire"])
    return multiprocessing.get_context("forkserver")


@contextmanager
def preloading() -> Iterator[None]:
    """Begins those imports now, on a core that would sit idle while we do our own."""
    if job_context().get_start_method() == "forkserver":
        multiprocessing.forkserver.ensure_running()
    try:
        yield
    finally:
        # It would otherwise finish its imports after we have gone.
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if any("multiprocessing.forkserver" in part for part in child.cmdline()):
                    child.kill()


def usable_cores() -> int:
    """As many as torch may use, where forking is safe, and as far as memory would go round."""
    # Autograd starts a thread for each GPU, also an unused one, and then refuses to run in a fork.
    if sys.platform != "linux" or multiprocessing.parent_process() or torch.cuda.is_available():
        return 1
    copies = psutil.virtual_memory().available // (2 * psutil.Process().memory_info().rss)
    return max(1, min(torch.get_num_threads(), int(copies)))


# In a fork: what takes its turns at the pieces.
_inherited: list[Callable[[], dict[int, Any]]] = []


def _take_turns_in_a_fork() -> tuple[dict[int, Any], list[Warning | str]]:
    with warnings.catch_warnings(record=True) as warned:
        return _inherited[-1](), [warning.message for warning in warned]


def parallel_map(pieces: Sequence[Callable[[], T]]) -> list[T]:
    """Each piece's result. They are begun in order, so put the long ones first.

    The first runs in this process. The others may run in a fork of it: their results must pickle,
    and whatever else they change is lost.
    """
    if (cores := min(usable_cores(), len(pieces))) < 2:
        return [piece() for piece in pieces]
    context = multiprocessing.get_context("fork")
    begun = context.Value("i", 1)

    def next_turn() -> int:
        with begun.get_lock():
            begun.value += 1
            return min(int(begun.value) - 1, len(pieces))

    def take_turns() -> dict[int, T]:
        try:
            return {at: pieces[at]() for at in iter(next_turn, len(pieces))}
        finally:
            begun.value = len(pieces)

    with ExitStack() as cleanup:
        # OpenMP's threads do not survive a fork. Nor may a figure depend on who computed it.
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.enter_context(threadpool_limits(1))
        torch.set_num_threads(1)
        forks = Processes(cores - 1, context, _inherited.append, take_turns)
        cleanup.callback(forks.close)
        answers = [forks.begin(_take_turns_in_a_fork) for _ in range(cores - 1)]
        results = {0: pieces[0]()} | take_turns()
        # The pieces of one that died are done again below.
        for answer in answers:
            with suppress(CrashError):
                found, messages = answer()
                results |= found
                for message in messages:
                    warnings.warn(message, stacklevel=2)
        return [results[at] if at in results else piece() for at, piece in enumerate(pieces)]
