"""Where a release's noise comes from: the system, a secret key, or for tests a seed."""

import hashlib
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from platformdirs import user_data_path

from infocensor.data.membership import row_digests
from infocensor.support.errors import InputError
from infocensor.support.randomness import BYTES_PER_VALUE, derive_seed, normal_rows, system_normal
from infocensor.support.text import say

KEY_VARIABLE, MIN_KEY_LENGTH = "INFOCENSOR_NOISE_KEY", 16
_MAKE_A_KEY = f"Make one with `openssl rand -hex 32`, and keep it secret in {KEY_VARIABLE}."

# Each row's id, as `id_texts` spells it.
Ids = Sequence[str | None]
# The rows' contents, the release's width and any ids, to a standard normal row for each.
NoiseSource = Callable[[Any, int, Ids | None], NDArray[np.float64]]


def id_texts(ids: pd.Series) -> list[str | None]:
    """One spelling for an id, whether a file gave it as 17, 17.0 or ' 17'. None for a gap."""

    def text(value: object) -> str:
        whole = isinstance(value, float) and value.is_integer()
        return format(value, ".0f") if whole else re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())

    return [None if pd.isna(value) else text(value) or None for value in ids.tolist()]


def seeded_noise(seed: int) -> NoiseSource:
    """Whoever knows the seed can subtract it."""
    if seed < 0:
        raise InputError("The seed must not be negative.")
    draw = np.random.default_rng(seed).bytes
    return lambda contents, dim, ids: normal_rows(draw(BYTES_PER_VALUE * dim * len(contents)), dim)


def trial_noise(seed: int) -> NoiseSource:
    """For attacks on the real bytes. A stream of its own, since the seed may have made the rows."""
    return seeded_noise(derive_seed("trial", seed))


def keyed_noise(key: str | bytes, encoder_hash: str) -> NoiseSource:
    # Tied to the encoder, so that one key used with two models does not reuse its noise.
    spelt = key.encode(errors="surrogateescape") if isinstance(key, str) else key
    secret = hashlib.sha256(encoder_hash.encode() + spelt).digest()

    def noise(contents: Any, dim: int, ids: Ids | None) -> NDArray[np.float64]:
        if ids is None or not all(ids):
            raise InputError("A row has no id, and its noise is keyed by that. Fill it in.")
        pairs = zip(row_digests(contents, key=secret, size=32), ids, strict=True)
        # The digests have one length, so no two pairs run together into the same bytes.
        streams = (hashlib.shake_256(digest + str(person).encode()) for digest, person in pairs)
        return normal_rows(b"".join(s.digest(BYTES_PER_VALUE * dim) for s in streams), dim)

    return noise


def local_key_file() -> Path:
    return user_data_path("infocensor") / "noise.key"


def _local_key() -> bytes:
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
            f"The noise key cannot be kept in {path} ({error.strerror}). {_MAKE_A_KEY}"
        ) from None
    if shared and os.name == "posix":
        raise InputError(f"Others can read the noise key in {path}. Run `chmod 600` on it.")
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(f"The noise key in {path} is damaged. Restore it, or delete it.")
    return key


def release_noise(
    seed: int | None, key: str | bytes | None, encoder_hash: str, *, has_ids: bool
) -> NoiseSource:
    """With ids it is keyed, so that a resend is the same vector. Without them it is fresh."""
    if seed is not None:
        if key is not None:
            raise InputError(f"Give a seed or a noise key (or {KEY_VARIABLE}), not both.")
        return seeded_noise(seed)
    key = os.environ.get(KEY_VARIABLE) if key is None and has_ids else key
    if key is None and has_ids:
        # On first use, so that a model with no noise makes no key.
        return lambda *rows: keyed_noise(_local_key(), encoder_hash)(*rows)
    if key is None:
        return lambda contents, dim, ids: system_normal(len(contents), dim)
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(
            f"The noise key has {len(key)} characters, and under {MIN_KEY_LENGTH} it can be "
            f"guessed. {_MAKE_A_KEY}"
        )
    if isinstance(key, str) and key != key.strip():
        raise InputError(
            "The noise key starts or ends with a space or a line break. A machine that loses it "
            "would send other vectors for the same records, so remove it everywhere."
        )
    if not has_ids:
        raise InputError(
            "A noise key needs ids, or people with equal inputs would get equal releases. Make a "
            "column that names each record or person, and give it as --id COL, or as ids= in "
            f"Python. For fresh noise, give no key and unset {KEY_VARIABLE}."
        )
    return keyed_noise(key, encoder_hash)
