"""Recognising the rows that a model has seen, from hashes of their inputs."""

import hashlib

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor


def row_digests(inputs: Tensor, *, key: bytes = b"", size: int = 8) -> list[bytes]:
    """A hash of each row's content. Padding and the sign of zero are not content."""
    rows = inputs.cpu().numpy().reshape(len(inputs), -1)
    if inputs.is_floating_point():
        rows = rows + np.float32(0)
    contents = (row.tobytes().rstrip(b"\0") for row in rows)
    return [hashlib.blake2b(content, key=key, digest_size=size).digest() for content in contents]


def row_hashes(inputs: Tensor) -> Tensor:
    return torch.from_numpy(np.frombuffer(b"".join(row_digests(inputs)), "<i8").copy())


def seen_rows(inputs: Tensor, seen: Tensor, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Which rows match a seen one.

    Different people can have equal inputs. If some rows of a pattern cannot be the ones that
    were seen, because the pattern occurs more often here, a random choice of that many stays.
    """
    order = rng.permutation(len(inputs))
    hashes = pd.Series(row_hashes(inputs).numpy()[order], index=order)
    allowance = hashes.map(pd.Series(seen.numpy()).value_counts()).fillna(0)
    return (hashes.groupby(hashes).cumcount() < allowance).sort_index().to_numpy(bool)
