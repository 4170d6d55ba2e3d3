"""Pruning: deleting from the job cache all that no ledger names and no run has claimed.

A run and a pruning may be on different machines, which share only the store. A run writes its
claim, and then waits for any pruning to end. Pruning writes its lock, and then reads the claims. So
whichever comes second sees the other.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple
from uuid import uuid4

from pydantic import ValidationError

from infocensor.jobs.store import Store
from infocensor.support.errors import InputError
from infocensor.support.fingerprints import content_hash
from infocensor.support.spec import Spec

# The folders in the store.
CLAIMS, LOCKS = "claims", "pruning"
# A run that was killed keeps its claim this long, so that it can be resumed.
CLAIM_DAYS = 14
# Pruning renews its lock as it goes. If it is killed, runs wait this long for the lock to expire.
LOCK_SECONDS = 120

DAY = 86_400


class Reservation(Spec):
    """A run's claim on job keys and blobs, or a pruning's lock, with the time of writing."""

    time: float
    keys: tuple[str, ...] = ()
    blobs: tuple[str, ...] = ()


def live_reservations(store: Store, folder: str, max_age_seconds: float) -> dict[str, Reservation]:
    """Returns the folder's reservations that have not expired. Damaged ones are skipped."""
    reservations = {}
    for name in store.listing(folder):
        with suppress(ValidationError):
            reservations[name] = Reservation.model_validate_json(store.read(name) or b"")
    return {
        name: reservation
        for name, reservation in reservations.items()
        if time.time() - reservation.time < max_age_seconds
    }


def wait_for_pruning(store: Store) -> None:
    """Returns when no pruning of this store is in progress."""
    while live_reservations(store, LOCKS, LOCK_SECONDS):
        time.sleep(0.5)


def write_reservation(
    store: Store, name: str, keys: Iterable[str] = (), blobs: Iterable[str] = ()
) -> None:
    """Writes a reservation with the current time, under this name in the store."""
    reservation = Reservation(time=time.time(), keys=tuple(keys), blobs=tuple(blobs))
    store.write(name, reservation.model_dump_json().encode())


def claim(store: Store, keys: Iterable[str], blobs: Iterable[str]) -> str:
    """Protects these job keys and blobs from pruning, and returns the claim's name.

    Remove that name from the store once the run's ledger is written.
    """
    keys = sorted(keys)
    name = f"{CLAIMS}/{content_hash(keys)[:32]}.json"
    write_reservation(store, name, keys, blobs)
    wait_for_pruning(store)
    return name


class Pruned(NamedTuple):
    """What a pruning did: the results deleted, the bytes freed and kept, and the live claims."""

    results: int
    freed_bytes: int
    kept_bytes: int
    unfinished_runs: int


class _PruningLock:
    """A file in the store that makes runs wait while pruning goes on. It expires unless renewed."""

    def __init__(self, store: Store) -> None:
        self.store, self.name, self.written = store, f"{LOCKS}/{uuid4().hex}.json", time.time()
        write_reservation(store, self.name)

    def renew(self) -> None:
        """Rewrites the lock when that is due, or raises an InputError if it may have expired."""
        if (age := time.time() - self.written) > 0.75 * LOCK_SECONDS:
            raise InputError(
                "Pruning was held up for so long that its lock may have expired, and a run may "
                "have started. It has stopped, to keep that run's files safe. Run it again."
            )
        if age > 0.1 * LOCK_SECONDS:
            self.written = time.time()
            write_reservation(self.store, self.name)


def prune(
    store: Store, named: Callable[[], set[str]], *, keep_days: float, dry_run: bool
) -> Pruned:
    """Deletes the results, checkpoints and blobs that are no longer needed.

    It keeps the keys and hashes that `named` returns, all that an unfinished run has claimed, and
    the results of the last `keep_days` days. A result that is kept keeps its files. With `dry_run`
    it only counts.
    """
    lock = _PruningLock(store)
    try:
        claims = live_reservations(store, CLAIMS, CLAIM_DAYS * DAY)
        kept = named().union(
            *(reservation.keys + reservation.blobs for reservation in claims.values())
        )
        results = store.listing("results")
        for key in (PurePosixPath(name).stem for name in results):
            lock.renew()
            result = store.record(key) if keep_days or key in kept else None
            if result and (key in kept or time.time() - result.started < keep_days * DAY):
                kept |= {key, *result.files.values()}
        # Results are deleted first, so that none is left without its files.
        sizes = results | store.listing("checkpoints") | store.listing("blobs")
        stale = [name for name in sizes if PurePosixPath(name).stem not in kept]
        if not dry_run:
            for name in stale:
                lock.renew()
                store.remove(name)
    finally:
        store.remove(lock.name)
    freed = sum(sizes[name] for name in stale)
    return Pruned(len(results.keys() & stale), freed, sum(sizes.values()) - freed, len(claims))
