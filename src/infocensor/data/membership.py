"""Recognising the rows that a model has seen, from hashes of their inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.keys import content_bytes
from infocensor.support.lazy import torch

# A share of the rows that is small enough to ignore.
RARE = 0.01


def row_hashes(inputs: torch.Tensor) -> torch.Tensor:
    """Returns a 64-bit hash of each row, ignoring trailing padding and the sign of zero."""
    digests = (
        hashlib.blake2b(c, digest_size=8).digest() for c in content_bytes(inputs.numpy(force=True))
    )
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").copy())


def id_hashes(ids: pd.Series) -> torch.Tensor:
    """Returns a 64-bit hash of each id."""
    texts = np.char.encode(ids.fillna("").to_numpy(str), errors="replace")
    return row_hashes(torch.from_numpy(texts[:, None].view(np.uint8)))


def number_runs(values: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """Cuts `values` into runs of these sizes, and returns a number that equal runs share."""
    runs = np.split(values.numpy(), sizes.cumsum(0)[:-1].numpy())
    return torch.from_numpy(pd.factorize(np.array([run.tobytes() for run in runs], object))[0])


class Recognised(NamedTuple):
    """Which rows match a row that the model has seen."""

    seen: NDArray[np.bool_]
    # The share of all rows that may be new, though they match a seen one.
    ambiguous_share: float


def _duplicate_share(counts: pd.Series) -> float:
    """Returns the share of rows that have a duplicate, from the count of each distinct row."""
    return float(counts[counts > 1].sum() / counts.sum())


def surely_seen(inputs: torch.Tensor, seen: torch.Tensor) -> float:
    """Returns the share of rows that match a `seen` hash, less what chance would explain."""
    matched = float(torch.isin(row_hashes(inputs), seen).double().mean())
    return max(0.0, matched - _duplicate_share(pd.Series(seen.numpy()).value_counts()))


def shared_inputs(inputs: torch.Tensor, seen: torch.Tensor) -> NDArray[np.bool_]:
    """Returns which rows match several seen rows. A new row is likeliest to match those too."""
    hashes, counts = seen.unique(return_counts=True)
    return torch.isin(row_hashes(inputs), hashes[counts > 1]).numpy()


def recognise(inputs: torch.Tensor, seen: torch.Tensor, rng: np.random.Generator) -> Recognised:
    """Returns which rows match one of the `seen` hashes, and how many matches may be false.

    Different people can have equal inputs, so a match may be a new row. How often that happens is
    estimated by how often the seen rows match each other.
    """
    order = rng.permutation(len(inputs))
    hashes = pd.Series(row_hashes(inputs).numpy()[order], index=order)
    counts = pd.Series(seen.numpy()).value_counts()
    seen_count = hashes.map(counts).fillna(0)
    duplicate_share = _duplicate_share(counts)
    within_count = hashes.groupby(hashes).cumcount() < seen_count
    if duplicate_share > RARE and within_count.sum() >= (1 - RARE) * len(seen):
        # The table holds all the seen rows, so any copies beyond the seen count must be new.
        return Recognised(within_count.sort_index().to_numpy(bool), 0.0)
    matched = (seen_count > 0).sort_index().to_numpy(bool)
    return Recognised(matched, min(duplicate_share, float(matched.mean())))


def stack_hashes(hashes: Iterable[bytes]) -> torch.Tensor:
    """Returns SHA-256 digests as a tensor of shape (rows, 32)."""
    return torch.frombuffer(bytearray().join(hashes), dtype=torch.uint8).view(-1, 32)
