"""What keeps pruning and running apart, with nothing but the store between their machines.

A run writes its claim, and then waits for any pruning to end. Pruning writes its mark, and then
reads the claims. Whichever comes second sees the other.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

from pydantic import ValidationError

from infocensor.jobs.store import Store
from infocensor.support.fingerprints import content_hash
from infocensor.support.spec import Spec

CLAIMS, MARKS = "claims", "pruning"
# A run that was killed keeps its claim this long, so that it can be resumed.
CLAIM_DAYS = 14
# Pruning renews its mark as it goes. One that was killed holds the runs up this long.
MARK_SECONDS = 120


class Claim(Spec):
    time: float
    keys: tuple[str, ...] = ()
    blobs: tuple[str, ...] = ()


def live_claims(store: Store, folder: str, seconds: float) -> dict[str, Claim]:
    found = {}
    for name in store.listing(folder):
        with suppress(ValidationError):
            found[name] = Claim.model_validate_json(store.read(name) or b"")
    return {name: own for name, own in found.items() if time.time() - own.time < seconds}


def wait_for_pruning(store: Store) -> None:
    while live_claims(store, MARKS, MARK_SECONDS):
        time.sleep(0.5)


def write_claim(
    store: Store, name: str, keys: Iterable[str] = (), blobs: Iterable[str] = ()
) -> None:
    own = Claim(time=time.time(), keys=tuple(keys), blobs=tuple(blobs))
    store.write(name, own.model_dump_json().encode())


def claim(store: Store, keys: Iterable[str], blobs: Iterable[str]) -> str:
    """Returns the name to remove from the store once the run's ledger is written."""
    keys = sorted(keys)
    write_claim(store, name := f"{CLAIMS}/{content_hash(keys)[:32]}.json", keys, blobs)
    wait_for_pruning(store)
    return name
