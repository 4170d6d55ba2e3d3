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

RARE = 0.01


def row_hashes(inputs: torch.Tensor) -> torch.Tensor:
    digests = (
        hashlib.blake2b(c, digest_size=8).digest() for c in content_bytes(inputs.numpy(force=True))
    )
    return torch.from_numpy(np.frombuffer(b"".join(digests), "<i8").copy())


def id_hashes(ids: pd.Series) -> torch.Tensor:
    texts = np.char.encode(ids.fillna("").to_numpy(str), errors="replace")
    return row_hashes(torch.from_numpy(texts[:, None].view(np.uint8)))


def number_runs(values: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    """Cuts `values` into runs of these sizes, and gives equal runs one number."""
    runs = np.split(values.numpy(), sizes.cumsum(0)[:-1].numpy())
    return torch.from_numpy(pd.factorize(np.array([run.tobytes() for run in runs], object))[0])


class Recognised(NamedTuple):
    seen: NDArray[np.bool_]
    # The share of all rows that may be new, though they match a seen one.
    doubt: float


def _coincidence(counts: pd.Series) -> float:
    return float(counts[counts > 1].sum() / counts.sum())


def surely_seen(inputs: torch.Tensor, seen: torch.Tensor) -> float:
    """The share of rows that match a seen one, beyond what chance would explain."""
    matched = float(torch.isin(row_hashes(inputs), seen).double().mean())
    return max(0.0, matched - _coincidence(pd.Series(seen.numpy()).value_counts()))


def shared_inputs(inputs: torch.Tensor, seen: torch.Tensor) -> NDArray[np.bool_]:
    """The rows whose inputs several seen rows have, where a new row most likely passes for seen."""
    hashes, counts = seen.unique(return_counts=True)
    return torch.isin(row_hashes(inputs), hashes[counts > 1]).numpy()


def recognise(inputs: torch.Tensor, seen: torch.Tensor, rng: np.random.Generator) -> Recognised:
    """Which rows match a seen one. Different people can have equal inputs, so a match may be new.

    How often that happens is estimated by how often the seen rows match each other.
    """
    order = rng.permutation(len(inputs))
    hashes = pd.Series(row_hashes(inputs).numpy()[order], index=order)
    counts = pd.Series(seen.numpy()).value_counts()
    allowance = hashes.map(counts).fillna(0)
    coincidence = _coincidence(counts)
    within = hashes.groupby(hashes).cumcount() < allowance
    if coincidence > RARE and within.sum() >= (1 - RARE) * len(seen):
        # The table holds all the seen rows, so whatever exceeds their numbers is new.
        return Recognised(within.sort_index().to_numpy(bool), 0.0)
    matched = (allowance > 0).sort_index().to_numpy(bool)
    return Recognised(matched, min(coincidence, float(matched.mean())))


def stack_hashes(hashes: Iterable[bytes]) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(hashes), dtype=torch.uint8).view(-1, 32)
