"""Freeing the job cache of all that no ledger names and no run has claimed."""

import time
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple
from uuid import uuid4

from infocensor.jobs.claims import CLAIM_DAYS, CLAIMS, MARK_SECONDS, MARKS, live_claims, write_claim
from infocensor.jobs.store import Store
from infocensor.support.errors import InputError

DAY = 86_400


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
        kept = named().union(*(own.keys + own.blobs for own in claims.values()))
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
