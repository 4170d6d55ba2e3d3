"""Freeing the job cache of all that no ledger names and no run has claimed.

Only the store lies between their machines. A run writes its claim, and then waits for any pruning
to end. Pruning writes its mark, and then reads the claims. Whichever comes second sees the other.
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

CLAIMS, MARKS = "claims", "pruning"
# A run that was killed keeps its claim this long, so that it can be resumed.
CLAIM_DAYS = 14
# Pruning renews its mark as it goes. One that was killed holds the runs up this long.
MARK_SECONDS = 120

DAY = 86_400


class Reservation(Spec):
    time: float
    keys: tuple[str, ...] = ()
    blobs: tuple[str, ...] = ()


def live_claims(store: Store, folder: str, seconds: float) -> dict[str, Reservation]:
    found = {}
    for name in store.listing(folder):
        with suppress(ValidationError):
            found[name] = Reservation.model_validate_json(store.read(name) or b"")
    return {name: held for name, held in found.items() if time.time() - held.time < seconds}


def wait_for_pruning(store: Store) -> None:
    while live_claims(store, MARKS, MARK_SECONDS):
        time.sleep(0.5)


def write_claim(
    store: Store, name: str, keys: Iterable[str] = (), blobs: Iterable[str] = ()
) -> None:
    held = Reservation(time=time.time(), keys=tuple(keys), blobs=tuple(blobs))
    store.write(name, held.model_dump_json().encode())


def claim(store: Store, keys: Iterable[str], blobs: Iterable[str]) -> str:
    """Returns the name to remove from the store once the run's ledger is written."""
    keys = sorted(keys)
    write_claim(store, name := f"{CLAIMS}/{content_hash(keys)[:32]}.json", keys, blobs)
    wait_for_pruning(store)
    return name


class Pruned(NamedTuple):
    results: int
    freed_bytes: int
    kept_bytes: int
    unfinished_runs: int


class _Mark:
    def __init__(self, store: Store) -> None:
        self.store, self.name, self.written = store, f"{MARKS}/{uuid4().hex}.json", time.time()
        write_claim(store, self.name)

    def renew(self) -> None:
        if (age := time.time() - self.written) > 0.75 * MARK_SECONDS:
            raise InputError("Pruning was held up, and a run may have gone on. Run it again.")
        if age > 0.1 * MARK_SECONDS:
            self.written = time.time()
            write_claim(self.store, self.name)


def prune(
    store: Store, named: Callable[[], set[str]], *, keep_days: float, dry_run: bool
) -> Pruned:
    """Keeps the results and blobs that are `named`, and the results of the last `keep_days`."""
    mark = _Mark(store)
    try:
        claims = live_claims(store, CLAIMS, CLAIM_DAYS * DAY)
        kept = named().union(*(held.keys + held.blobs for held in claims.values()))
        results = store.listing("results")
        for key in (PurePosixPath(name).stem for name in results):
            mark.renew()
            result = store.record(key) if keep_days or key in kept else None
            if result and (key in kept or time.time() - result.started < keep_days * DAY):
                kept |= {key, *result.files.values()}
        # Results go first, so that none is left without its files.
        sizes = results | store.listing("checkpoints") | store.listing("blobs")
        stale = [name for name in sizes if PurePosixPath(name).stem not in kept]
        for name in () if dry_run else stale:
            mark.renew()
            store.remove(name)
    finally:
        store.remove(mark.name)
    freed = sum(sizes[name] for name in stale)
    return Pruned(len(results.keys() & stale), freed, sum(sizes.values()) - freed, len(claims))
