"""Lets one run at a time write a folder of outputs."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from infocensor.support.errors import InputError
from infocensor.tables.listing import MANIFESTS, is_local, make_folder, remove_file
from infocensor.tables.shards import explaining_store_errors, locate, source_name

# On a remote store, a run renews its lease every RENEW_SECONDS. A lease that is unchanged for
# EXPIRY_SECONDS belongs to a run that was killed.
RENEW_SECONDS, EXPIRY_SECONDS = 1.0, 20.0
_WAITING, _HOLDING = b"waiting", b"holding"


def _busy_error(out: str) -> InputError:
    return InputError(
        f"Another run of encode is writing {source_name(out)}. Wait for it to end, or choose "
        "another folder."
    )


class _Lease:
    """A lock for a store that has none: a file that its run keeps rewriting while it is alive.

    Each run writes its own lease and then looks for others, so whichever comes second sees the
    first. If two start together, the one with the lower name proceeds. No clocks are compared, and
    the store needs no conditional writes.
    """

    def __init__(self, folder: str, out: str) -> None:
        self._folder, self._out = folder, out
        self._name, self._state = uuid.uuid4().hex, _WAITING
        self._ended, self._lost = threading.Event(), threading.Event()
        self._renewing = threading.Thread(target=self._renew, daemon=True)

    @property
    def _system(self) -> Any:
        """The calling thread's own connection, since two threads cannot share one to FTP."""
        return locate(self._out)[0]

    def _read(self, name: str) -> bytes | None:
        self._system.invalidate_cache()
        with suppress(FileNotFoundError):
            return bytes(self._system.cat_file(f"{self._folder}/{name}"))
        return None

    def _write(self) -> None:
        self._system.pipe_file(f"{self._folder}/{self._name}", self._state + uuid.uuid4().bytes)

    def _remove(self, name: str) -> None:
        remove_file(self._system, f"{self._folder}/{name}")

    def _renew(self) -> None:
        """Rewrites the lease until it is released, or until another run has removed it."""
        while not self._ended.wait(RENEW_SECONDS):
            # While the store is unreachable the lease is not renewed, so another run may take it.
            with suppress(Exception):
                if self._read(self._name) is None:
                    self._lost.set()
                    return
                self._write()

    def acquire(self, notify: Callable[[str], None]) -> None:
        """Takes the lease once all others have ended or expired, or raises if another run wins."""
        make_folder(self._system, self._folder)
        self._write()
        self._renewing.start()
        self._system.invalidate_cache()
        names = {path.rpartition("/")[2] for path in self._system.ls(self._folder, detail=False)}
        others = {name: self._read(name) for name in names - {self._name, ""}}
        if others:
            notify(f"Waiting up to {EXPIRY_SECONDS:g} seconds to see if an earlier run has ended.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while others and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            now = {name: content for name in others if (content := self._read(name)) is not None}
            for name in (name for name, content in now.items() if content != others[name]):
                if now[name].startswith(_HOLDING) or name < self._name:
                    raise _busy_error(self._out)
                deadline = time.monotonic() + EXPIRY_SECONDS
            others = dict(now)
        for name in others:
            self._remove(name)
        self._state = _HOLDING

    def check(self) -> None:
        """Raises an InputError if another run has taken the folder over."""
        if self._lost.is_set() or self._read(self._name) is None:
            raise _busy_error(self._out)

    def release(self) -> None:
        """Stops renewing the lease, and removes it."""
        self._ended.set()
        if self._renewing.is_alive():
            self._renewing.join()
        # If the store is unreachable, the lease expires by itself.
        with suppress(Exception):
            self._remove(self._name)


@contextmanager
def lock_output_folder(out: str, notify: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Locks the folder for this run, or raises an InputError if another run has it.

    Yields a function that raises if the lock was lost, as after a long pause of this machine.
    """
    system, folder = locate(out)
    if is_local(system):
        # The operating system frees this lock when the process ends, even if it is killed.
        lock = FileLock(Path(folder, MANIFESTS, "lock"), blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise _busy_error(out) from None
        try:
            yield lambda: None
        finally:
            lock.release()
        return
    lease = _Lease(f"{folder}/{MANIFESTS}/runs", out)
    try:
        with explaining_store_errors(out):
            lease.acquire(notify)
        yield lease.check
    finally:
        lease.release()
