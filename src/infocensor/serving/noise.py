"""Where a release's noise comes from: the system, a secret key, or for tests a seed."""

import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_data_path

from infocensor.support.errors import InputError
from infocensor.support.keys import (
    KEY_VARIABLE,
    MAKE_A_KEY,
    MIN_KEY_LENGTH,
    key_bytes,
    noise_bytes,
    row_keys,
)
from infocensor.support.randomness import BYTES_PER_VALUE, derive_seed, normal_rows, system_normal
from infocensor.support.text import say

# Each row's id, as `id_texts` spells it.
Ids = Sequence[str | None]
# The rows' contents, the release's width and any ids, to a standard normal row for each.
NoiseSource = Callable[[Any, int, Ids | None], NDArray[np.float64]]


def seeded_noise(seed: int) -> NoiseSource:
    """Whoever knows the seed can subtract it."""
    if seed < 0:
        raise InputError("The seed must not be negative.")
    draw = np.random.default_rng(seed).bytes
    return lambda contents, dim, ids: normal_rows(draw(BYTES_PER_VALUE * dim * len(contents)), dim)


def trial_noise(seed: int) -> NoiseSource:
    """For attacks on the real bytes. A stream of its own, since the seed may have made the rows."""
    return seeded_noise(derive_seed("trial", seed))


def keyed_noise(keys: Sequence[bytes], encoder_hash: str) -> NoiseSource:
    """With a key for each row."""

    def noise(contents: Any, dim: int, ids: Ids | None) -> NDArray[np.float64]:
        given, size = ids or [None], BYTES_PER_VALUE * dim
        return normal_rows(noise_bytes(keys, encoder_hash, np.asarray(contents), given, size), dim)

    return noise


def local_key_file() -> Path:
    return user_data_path("infocensor") / "noise.key"


def local_key() -> bytes:
    """Made once. Another key would make every record that is sent again a second release."""
    path = local_key_file()
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Only its owner can read a temporary file. Of two that race, the first link stays.
            with tempfile.NamedTemporaryFile(dir=path.parent) as made, suppress(FileExistsError):
                made.write(f"{secrets.token_hex(32)}\n".encode())
                made.flush()
                os.fsync(made.fileno())
                path.hardlink_to(made.name)
                say(f"Made a secret key for this machine's noise, in {path}. Keep it.")
        key, shared = path.read_bytes().strip(), path.stat().st_mode & 0o077
    except OSError as error:
        raise InputError(
            f"The noise key cannot be kept in {path} ({error.strerror}). {MAKE_A_KEY}"
        ) from None
    if shared and os.name == "posix":
        raise InputError(f"Others can read the noise key in {path}. Run `chmod 600` on it.")
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(f"The noise key in {path} is damaged. Restore it, or delete it.")
    return key


class Secrets:
    """The noise and the rotations of one pass over a table.

    With ids the noise is keyed, so that a resend is the same vector. Without them it is fresh.
    """

    def __init__(
        self,
        seed: int | None,
        key: str | bytes | None,
        model: str,
        *,
        has_ids: bool,
        personal: bool,
    ) -> None:
        if seed is not None and key is not None:
            raise InputError(f"Give a seed or a noise key (or {KEY_VARIABLE}), not both.")
        if key is None and seed is None and (has_ids or personal):
            key = os.environ.get(KEY_VARIABLE)
        if personal and key is None:
            raise InputError(
                "This model needs your key, and makes none: each of a person's devices must turn "
                f"their records alike. {MAKE_A_KEY}"
            )
        self.key = None if key is None else key_bytes(key)
        self.model, self.personal = model, personal
        if key is not None and not (has_ids or personal):
            raise InputError(
                "A noise key needs ids, or people with equal inputs would get equal releases. "
                "Make a column that names each record or person, and give it as --id COL, or as "
                f"ids= in Python. For fresh noise, give no key and unset {KEY_VARIABLE}."
            )
        self.unkeyed: NoiseSource | None = None if has_ids else _fresh_noise
        self.unkeyed = self.unkeyed if seed is None else seeded_noise(seed)

    def keys(self, people: Ids | None, rows: int) -> list[bytes]:
        # On first use, so that a model with no noise makes no key.
        return row_keys(self.key or local_key(), self.model, people, rows, personal=self.personal)

    def noise(self, people: Ids | None) -> NoiseSource:
        def keyed(contents: Any, dim: int, ids: Ids | None) -> NDArray[np.float64]:
            return keyed_noise(self.keys(people, len(contents)), self.model)(contents, dim, ids)

        return self.unkeyed or keyed


def _fresh_noise(contents: Any, dim: int, ids: Ids | None) -> NDArray[np.float64]:
    return system_normal(len(contents), dim)
