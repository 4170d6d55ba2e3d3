"""Sources of a release's noise: the operating system, a secret key, or (for tests) a seed."""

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

# Each row's id, as `id_texts` normalises it.
Ids = Sequence[str | None]
# Takes the rows' contents, the release's dimension and any ids. Returns a standard normal vector
# for each row.
NoiseSource = Callable[[Any, int, Ids | None], NDArray[np.float64]]


def seeded_noise(seed: int) -> NoiseSource:
    """Returns reproducible noise. Anyone who knows the seed can subtract it from a release."""
    if seed < 0:
        raise InputError("The seed must not be negative.")
    draw = np.random.default_rng(seed).bytes
    return lambda contents, dim, ids: normal_rows(draw(BYTES_PER_VALUE * dim * len(contents)), dim)


def trial_noise(seed: int) -> NoiseSource:
    """Returns seeded noise for simulated releases, which attacks are then run on.

    It uses a seed derived from `seed`, because `seed` itself may have generated the rows.
    """
    return seeded_noise(derive_seed("trial", seed))


def keyed_noise(keys: Sequence[bytes], encoder_hash: str) -> NoiseSource:
    """Returns noise derived from each row's key, content and id. `keys` has one for each row."""

    def noise(contents: Any, dim: int, ids: Ids | None) -> NDArray[np.float64]:
        row_ids, size = ids or [None], BYTES_PER_VALUE * dim
        return normal_rows(
            noise_bytes(keys, encoder_hash, np.asarray(contents), row_ids, size), dim
        )

    return noise


def local_key_file() -> Path:
    """Returns the path of this machine's default noise key."""
    return user_data_path("infocensor") / "noise.key"


def local_key() -> bytes:
    """Returns this machine's default noise key, and creates it on first use.

    The key must not change: with another key, a record that is sent again would be a second,
    independent release.
    """
    path = local_key_file()
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Only its owner can read a temporary file. If two processes race, the first link wins.
            with (
                tempfile.NamedTemporaryFile(dir=path.parent) as temporary,
                suppress(FileExistsError),
            ):
                temporary.write(f"{secrets.token_hex(32)}\n".encode())
                temporary.flush()
                os.fsync(temporary.fileno())
                path.hardlink_to(temporary.name)
                say(f"Made a secret key for this machine's noise, in {path}. Keep it.")
        key, open_to_others = path.read_bytes().strip(), path.stat().st_mode & 0o077
    except OSError as error:
        raise InputError(
            f"The noise key cannot be kept in {path} ({error.strerror}). {MAKE_A_KEY}"
        ) from None
    if open_to_others and os.name == "posix":
        raise InputError(f"Others can read the noise key in {path}. Run `chmod 600` on it.")
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(f"The noise key in {path} is damaged. Restore it, or delete it.")
    return key


class Secrets:
    """The source of noise and of rotation keys for one pass over a table.

    With ids the noise is derived from a key, so a record that is sent again gets the same vector.
    Without ids the noise is fresh.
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
        if seed is not None and personal:
            raise InputError("A personal model takes no seed: its rotations come from your key.")
        if seed is not None and key is not None:
            raise InputError(f"Give a seed or a noise key (or {KEY_VARIABLE}), not both.")
        if key is None and seed is None and (has_ids or personal):
            key = os.environ.get(KEY_VARIABLE)
        if personal and key is None:
            raise InputError(
                "This model needs your key, and does not create one: all of a person's devices "
                f"must apply the same rotation to their records. {MAKE_A_KEY}"
            )
        self.key = None if key is None else key_bytes(key)
        self.model, self.personal = model, personal
        if key is not None and not (has_ids or personal):
            raise InputError(
                "A noise key needs ids, or people with equal inputs would get equal releases. "
                "Make a column that names each record or person, and give it as --id COL, or as "
                f"ids= in Python. For fresh noise, give no key and unset {KEY_VARIABLE}."
            )
        # It stays None if the noise is derived from the key.
        self.unkeyed: NoiseSource | None = None
        if seed is not None:
            self.unkeyed = seeded_noise(seed)
        elif not has_ids:
            self.unkeyed = _fresh_noise

    def keys(self, people: Ids | None, rows: int) -> list[bytes]:
        """Returns each row's key, which is its person's own key if `people` are given."""
        # The machine's key is loaded only here, so that a model with no noise never creates one.
        return row_keys(self.key or local_key(), self.model, people, rows, personal=self.personal)

    def noise(self, people: Ids | None) -> NoiseSource:
        """Returns the noise source for rows that belong to these people."""

        def keyed(contents: Any, dim: int, ids: Ids | None) -> NDArray[np.float64]:
            return keyed_noise(self.keys(people, len(contents)), self.model)(contents, dim, ids)

        return self.unkeyed or keyed


def _fresh_noise(contents: Any, dim: int, ids: Ids | None) -> NDArray[np.float64]:
    return system_normal(len(contents), dim)
