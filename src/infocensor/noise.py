"""Where a release's noise comes from: the operating system, a seed, or a keyed hash."""

import hashlib
import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from infocensor.errors import InputError
from infocensor.membership import row_digests

# A batch of inputs and the representation's width, to standard normal noise for each row.
NoiseSource = Callable[[Tensor, int], Tensor]

MIN_KEY_LENGTH = 16


def _normal(random: bytes, dim: int) -> Tensor:
    """Each 8 random bytes become one standard normal value."""
    uniform = ((np.frombuffer(random, "<u8") >> 12) + 0.5) / 2.0**52
    return torch.special.ndtri(torch.from_numpy(uniform)).float().view(-1, dim)  # type: ignore[no-any-return]


def noise_source(seed: int | None, key: str | bytes | None, encoder_hash: str) -> NoiseSource:
    """Whoever knows the seed can subtract the noise. The default and a secret key are safe."""
    if seed is not None and key is not None:
        raise InputError("Give a seed or a noise key, not both.")
    if seed is not None:
        if seed < 0:
            raise InputError("The seed must not be negative.")
        generator = np.random.default_rng(seed)
        return lambda inputs, dim: _normal(generator.bytes(8 * dim * len(inputs)), dim)
    if key is None:
        return lambda inputs, dim: _normal(os.urandom(8 * dim * len(inputs)), dim)
    if not key:
        raise InputError("The noise key is empty.")
    # Tied to the encoder, so that one key used with two models does not reuse its noise.
    secret = hashlib.sha256(
        encoder_hash.encode() + (key.encode() if isinstance(key, str) else key)
    ).digest()

    def keyed(inputs: Tensor, dim: int) -> Tensor:
        digests = row_digests(inputs, key=secret, size=32)
        return _normal(b"".join(hashlib.shake_256(d).digest(8 * dim) for d in digests), dim)

    return keyed
