"""A release's noise: random bytes from the system, a seed or a key, made into normal values."""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.data.membership import row_digests
from infocensor.support.errors import InputError
from infocensor.support.lazy import is_tensor, torch
from infocensor.support.seeding import derive_seed

BYTES_PER_VALUE = 8
MIN_KEY_LENGTH = 16
NO_IDS = (
    "With a noise key and no ids, people with equal inputs get equal releases, and the certificate "
    "does not hold for them. Give each person's id: --id COL, or ids= in Python."
)
# The largest sqrt(-log(4u(1 - u))) that a 52-bit uniform u can give is just under this.
_DEPTH = 6.0


# Each row's id, as `id_texts` spells it.
Ids = Sequence[str | None]
Array = TypeVar("Array")


class NoiseSource(Protocol):
    def __call__(self, inputs: torch.Tensor, dim: int, ids: Ids | None = None) -> torch.Tensor:
        """Standard normal float64 noise of width `dim` for each row of `inputs`."""


def _quantile_ratio(depth: NDArray[np.float64]) -> NDArray[np.float64]:
    """Φ⁻¹(u) / (2u − 1), which is smooth in that depth."""
    centred = np.sqrt(-np.expm1(-(depth**2)))
    tail = np.exp(-(depth**2)) / (2 + 2 * centred)
    return np.asarray(-np.vectorize(NormalDist().inv_cdf)(tail) / centred)


# ONNX has no normal quantile, so Python and the export share this series. It is good to 1e-10.
_SERIES = np.polynomial.Chebyshev.interpolate(_quantile_ratio, 40, (0, _DEPTH)).coef
_PLACE_VALUES = 2.0 ** (8 * np.arange(BYTES_PER_VALUE) - 12)


def standard_normal(random: Array) -> Array:
    """(rows, 8 · dim) bytes to (rows, dim) values: Φ⁻¹ of each little-endian word's top 52 bits.

    It takes a NumPy array, or a tensor, which is how the export traces it.
    """
    own: Any = torch if is_tensor(random) else np
    series, places = own.asarray(_SERIES), own.asarray(_PLACE_VALUES)
    rows = cast(Any, random)
    words = rows.reshape(-1, rows.shape[1] // BYTES_PER_VALUE, BYTES_PER_VALUE)
    uniform = (own.floor(words * places).sum(2) + 0.5) / 2.0**52
    depth = own.sqrt(abs(own.log(4 * uniform * (1 - uniform))))
    twice = 4 * depth / _DEPTH - 2
    # Clenshaw's recurrence.
    current = later = own.zeros_like(twice)
    for order in range(len(series) - 1, 0, -1):
        current, later = twice * current - later + series[order], current
    return cast(Array, (2 * uniform - 1) * (twice / 2 * current - later + series[0]))


@dataclass(frozen=True)
class Noise:
    """A `NoiseSource` that serves NumPy too."""

    # The inputs, the bytes for each row and the ids, to that many random bytes.
    random: Callable[[Any, int, Ids | None], bytes]

    def normal(self, inputs: Any, dim: int, ids: Ids | None) -> NDArray[Any]:
        size = BYTES_PER_VALUE * dim
        rows = np.frombuffer(self.random(inputs, size, ids), np.uint8).reshape(-1, size)
        parts = np.array_split(rows, 1 + (len(rows) * dim >> 14))
        return np.concatenate([standard_normal(part) for part in parts])

    def __call__(self, inputs: torch.Tensor, dim: int, ids: Ids | None = None) -> torch.Tensor:
        return torch.from_numpy(self.normal(inputs, dim, ids))


def id_texts(ids: pd.Series) -> list[str | None]:
    """One spelling for an id, whether a file gave it as 17, 17.0 or ' 17'. None for a gap."""

    def text(value: object) -> str:
        whole = isinstance(value, float) and value.is_integer()
        return format(value, ".0f") if whole else re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())

    return [None if pd.isna(value) else text(value) or None for value in ids.tolist()]


def _unkeyed(draw: Callable[[int], bytes]) -> Noise:
    return Noise(lambda inputs, size, ids: draw(size * len(inputs)))


def noise_source(seed: int | None, key: str | bytes | None, encoder_hash: str) -> Noise:
    """Whoever knows the seed can subtract the noise. The default and a secret key are safe."""
    if seed is not None and key is not None:
        raise InputError("Give a seed or a noise key, not both.")
    if seed is not None:
        if seed < 0:
            raise InputError("The seed must not be negative.")
        return _unkeyed(np.random.default_rng(seed).bytes)
    if key is None:
        return _unkeyed(os.urandom)
    if not key:
        raise InputError("The noise key is empty.")
    if len(key) < MIN_KEY_LENGTH:
        warnings.warn(
            f"A noise key of under {MIN_KEY_LENGTH} characters can be guessed.", stacklevel=3
        )
    # Tied to the encoder, so that one key used with two models does not reuse its noise.
    secret = hashlib.sha256(
        encoder_hash.encode() + (key.encode() if isinstance(key, str) else key)
    ).digest()

    def keyed(inputs: Any, size: int, ids: Ids | None) -> bytes:
        if ids is None:
            warnings.warn(NO_IDS, stacklevel=6)
        elif not all(ids):
            raise InputError("A row has no id, and keyed noise needs each person's. Fill it in.")
        pairs = zip(
            row_digests(inputs, key=secret, size=32), ids or [""] * len(inputs), strict=True
        )
        # The digests have one length, so no two pairs run together into the same bytes.
        streams = (hashlib.shake_256(digest + str(person).encode()) for digest, person in pairs)
        return b"".join(stream.digest(size) for stream in streams)

    return Noise(keyed)


def trial_noise(seed: int) -> NoiseSource:
    """For attacks on the real bytes. A stream of its own, since the seed may have made the rows."""
    return noise_source(derive_seed("trial", seed), None, "")
