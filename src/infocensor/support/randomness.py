"""Randomness: reproducible named streams for training, and secret noise for releases."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import NormalDist
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from infocensor.support.lazy import is_tensor, torch

BYTES_PER_VALUE = 8
# The normal quantile of a uniform u is computed from depth = sqrt(-log(4u(1 - u))). The largest
# depth that a 52-bit u can give is just under this.
_MAX_DEPTH = 6.0

Array = TypeVar("Array")


def derive_seed(*labels: object) -> int:
    """Returns a seed that depends on the labels alone, and not on earlier random draws."""
    return int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:7], "big")


@contextmanager
def seeded(*labels: object) -> Iterator[None]:
    """Seeds torch from the labels inside the block, and restores its random state afterwards."""
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        seed = derive_seed(*labels)
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        yield


def _quantile_ratio(depth: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns Φ⁻¹(u) / (2u − 1), a smooth function of depth = sqrt(-log(4u(1 - u)))."""
    centred = np.sqrt(-np.expm1(-(depth**2)))
    tail = np.exp(-(depth**2)) / (2 + 2 * centred)
    return np.asarray(-np.vectorize(NormalDist().inv_cdf)(tail) / centred)


# ONNX has no normal quantile function, so Python and the export share this Chebyshev series.
# Its error is under 1e-10.
_SERIES = np.polynomial.Chebyshev.interpolate(_quantile_ratio, 40, (0, _MAX_DEPTH)).coef
_PLACE_VALUES = 2.0 ** (8 * np.arange(BYTES_PER_VALUE) - 12)


def standard_normal(random: Array) -> Array:
    """Converts (rows, 8 · dim) random bytes to (rows, dim) standard normal values.

    Each value is Φ⁻¹ of the top 52 bits of a little-endian 64-bit word. The bytes may be a NumPy
    array or a tensor, which lets the ONNX export trace this function.
    """
    library: Any = torch if is_tensor(random) else np
    series, place_values = library.asarray(_SERIES), library.asarray(_PLACE_VALUES)
    rows = cast(Any, random)
    words = rows.reshape(-1, rows.shape[1] // BYTES_PER_VALUE, BYTES_PER_VALUE)
    uniform = (library.floor(words * place_values).sum(2) + 0.5) / 2.0**52
    depth = library.sqrt(abs(library.log(4 * uniform * (1 - uniform))))
    twice = 4 * depth / _MAX_DEPTH - 2
    # Clenshaw's recurrence sums the series. `twice` is twice the depth, rescaled to [-1, 1].
    current = later = library.zeros_like(twice)
    for order in range(len(series) - 1, 0, -1):
        current, later = twice * current - later + series[order], current
    return cast(Array, (2 * uniform - 1) * (twice / 2 * current - later + series[0]))


def normal_rows(random: bytes, dim: int) -> NDArray[np.float64]:
    """Converts random bytes to rows of `dim` standard normal values.

    It works in chunks that stay in the processor's cache.
    """
    rows = np.frombuffer(random, np.uint8).reshape(-1, BYTES_PER_VALUE * dim)
    parts = np.array_split(rows, 1 + (len(rows) * dim >> 14))
    return np.concatenate([standard_normal(part) for part in parts], dtype=np.float64)


def system_normal(rows: int, dim: int) -> NDArray[np.float64]:
    """Returns standard normal values from the system's secure generator, which no seed affects."""
    return normal_rows(os.urandom(BYTES_PER_VALUE * rows * dim), dim)
