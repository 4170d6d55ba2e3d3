"""Independent pieces of one command's work, spread over the cores.

Our networks are too small for threads to help much, and threads would share torch's random state.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil
import torch
from threadpoolctl import threadpool_limits

T = TypeVar("T")


def usable_cores() -> int:
    """As many as torch may use, where forking is safe, and as far as memory would go round."""
    daemon = multiprocessing.current_process().daemon
    if sys.platform != "linux" or daemon or torch.cuda.device_count():
        return 1
    copies = psutil.virtual_memory().available // (2 * psutil.Process().memory_info().rss)
    return max(1, min(torch.get_num_threads(), int(copies)))


def die_with_parent() -> None:
    """For a child process. Ctrl-C is left to the parent, which ends its children."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _one_thread() -> Iterator[None]:
    """OpenMP's threads do not survive a fork. Nor may a figure depend on who computed it."""
    threads = torch.get_num_threads()
    with threadpool_limits(1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def side_by_side(pieces: Sequence[Callable[[], T]]) -> list[T]:
    """Each piece's result. They are begun in order, so put the long ones first.

    The first runs in this process. The others may run in a fork of it: their results must pickle,
    and whatever else they change is lost.
    """
    if (cores := min(usable_cores(), len(pieces))) < 2:
        return [piece() for piece in pieces]
    context = multiprocessing.get_context("fork")
    begun = context.Value("i", 1)

    def take_turns() -> Iterator[tuple[int, T]]:
        while True:
            with begun.get_lock():
                index, begun.value = begun.value, begun.value + 1
            if index >= len(pieces):
                return
            yield index, pieces[index]()

    def helper(answer: Connection) -> None:
        die_with_parent()
        found: Any
        with warnings.catch_warnings(record=True) as warned:
            try:
                found = dict(take_turns())
            except Exception as error:
                error.add_note(traceback.format_exc())
                found, begun.value = error, len(pieces)
        # Not the pipe's own pickler, with which torch would pass tensors through /dev/shm.
        answer.send_bytes(pickle.dumps((found, [own.message for own in warned])))

    with _one_thread(), ExitStack() as cleanup:
        answers = []
        for _ in range(cores - 1):
            ours, theirs = context.Pipe(duplex=False)
            child = context.Process(target=helper, args=(theirs,), daemon=True)
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child.start()
            cleanup.callback(child.join)
            cleanup.callback(child.kill)
            answers.append(cleanup.enter_context(ours))
        results = {0: pieces[0]()} | dict(take_turns())
        for answer in answers:
            try:
                found, messages = pickle.loads(answer.recv_bytes())
            except EOFError:
                # It died, perhaps for lack of memory. Its pieces are done again below.
                continue
            for message in messages:
                warnings.warn(message, stacklevel=2)
            if isinstance(found, Exception):
                raise found
            results |= found
        return [results[at] if at in results else piece() for at, piece in enumerate(pieces)]
