"""Named random streams: each depends on its labels alone, not on what was drawn before."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from infocensor.support.lazy import torch


def derive_seed(*labels: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:7], "big")


@contextmanager
def seeded(*labels: object) -> Iterator[None]:
    """Seeds torch inside the block, and gives the caller's random state back after it."""
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        seed = derive_seed(*labels)
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        yield
