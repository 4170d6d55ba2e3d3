"""What a secret key decides: a person's own key, their rotation, and a record's noise.

An export's client.py holds this very text, so it needs only NumPy. docs/formats.md has the recipes.
"""

import hashlib
import hmac
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infocensor.support.errors import InputError

KEY_VARIABLE, MIN_KEY_LENGTH = "INFOCENSOR_NOISE_KEY", 16
MAKE_A_KEY = f"Make one with `openssl rand -hex 32`, and keep it secret in {KEY_VARIABLE}."
# Before the id of a query that has a prompt of its own.
QUERY = "query\0"
# It names its model and its owner, so that a mix-up is an error, and no search that fails.
_PERSON_KEY = re.compile(rb"person-([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]{64}")
# A long number as a spreadsheet saves it.
_ROUNDED = re.compile(r"\s*-?\d([.,]\d+)?[eE]\+\d\d\s*")
# As JavaScript's JSON.stringify writes a list.
_TIGHT = (",", ":")
# So many reflections are applied as one matrix product, to at most so many rows.
_REFLECTIONS_AT_ONCE, _ROWS_AT_ONCE = 32, 256
_PAIRS_AT_ONCE = 16_384


def id_text(value: object) -> str | None:
    """One spelling for an id, whether it came as 17, 17.0 or ' 17'. None for a gap."""
    rounded = isinstance(value, float | np.floating) and abs(np.spacing(value)) > 1
    if rounded or _ROUNDED.fullmatch(str(value)):
        raise InputError(
            f"The id {value} has lost digits as a float, so it may be another's too. Save ids as "
            "text or as whole numbers, from their source."
        )
    # NumPy and torch spell their scalars in ways of their own.
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT"):
        return None
    if isinstance(value, dict | list | tuple | set) or re.search(
        " at 0x", "" if isinstance(value, str) else str(value)
    ):
        raise InputError(f"An id must be a text or a number, and this is a {type(value).__name__}.")
    whole = isinstance(value, float) and value.is_integer()
    text = format(value, ".0f") if whole else re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())
    return text or None


def joint_id(parts: Sequence[str | None]) -> str | None:
    """Returns one id for several, such as a tenant's and a user's. None if a part is missing."""
    if None in parts:
        return None
    return parts[0] if len(parts) == 1 else json.dumps(parts, ensure_ascii=False, separators=_TIGHT)


def person_text(person: object, columns: Sequence[str] = ()) -> str | None:
    """Returns a person's id. If a model names several `columns`, it needs a part for each."""
    parts = person if isinstance(person, tuple | list) else [person]
    if columns and len(parts) != len(columns):
        raise InputError(
            f"For this model a person is identified by {' and '.join(columns)} together. Give all "
            "of them, in that order, or different people would share a key. In Python, a person is "
            "then a tuple."
        )
    return joint_id([id_text(part) for part in parts]) if parts else None


def key_bytes(key: str | bytes) -> bytes:
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(
            f"The noise key has {len(key)} characters, and under {MIN_KEY_LENGTH} it can be "
            f"guessed. {MAKE_A_KEY}"
        )
    if isinstance(key, str) and key != key.strip():
        raise InputError(
            "The noise key starts or ends with a space or a line break. A machine that loses it "
            "would send other vectors for the same records, so remove it everywhere."
        )
    return key.encode(errors="surrogateescape") if isinstance(key, str) else key


def _key_of(key: bytes, model: str, person: str | None) -> bytes:
    """A person's own key, from a backend's. From their own, it is that one."""
    if person is None:
        raise InputError("A row does not say whose it is, and its key depends on that. Fill it in.")
    owner = hashlib.sha256(person.encode()).hexdigest()[:8]
    if given := _PERSON_KEY.fullmatch(key):
        if given[2].decode() != owner:
            raise InputError("This key is one person's own, and a row is another's.")
        return key
    secret = hmac.new(key, f"person {model} {person}".encode(), "sha256").hexdigest()
    return f"person-{model[:8]}-{owner}-{secret}".encode()


def row_keys(
    key: bytes, model: str, people: Sequence[str | None] | None, rows: int, *, personal: bool
) -> list[bytes]:
    """`model` is the encoder's hash, and `people` says whose each row is, if that is given."""
    given = _PERSON_KEY.fullmatch(key)
    if not given and re.search(rb"(?i)person-[0-9a-f]{8}-", key):
        raise InputError("This looks like a person's key that was damaged. Derive it again.")
    if given and given[1].decode() != model[:8]:
        raise InputError("This person's key is for another model. Derive it again for this one.")
    if people is not None:
        keys = {person: _key_of(key, model, person) for person in set(people)}
        return [keys[person] for person in people]
    if personal and not given:
        raise InputError(
            "This model turns each person's records by a rotation of their own, and one rotation "
            "for all would protect nobody. Say whose each row is, with --group COL or group= in "
            "Python, or give that person's own key."
        )
    return [key] * rows


def key_for(key: str | bytes, model: str, person: object, columns: Sequence[str] = ()) -> str:
    """Returns the key that a backend gives that person's devices."""
    people = [person_text(person, columns)]
    return row_keys(key_bytes(key), model, people, 1, personal=True)[0].decode()


def content_bytes(contents: NDArray[Any]) -> list[bytes]:
    """Of each row. Padding and the sign of zero are not content."""
    rows = contents.reshape(len(contents), -1)
    return [
        row.tobytes().rstrip(b"\0")
        for row in (rows + np.float32(0) if rows.dtype.kind == "f" else rows)
    ]


def noise_bytes(
    keys: Sequence[bytes], model: str, contents: NDArray[Any], ids: Sequence[str | None], size: int
) -> bytes:
    """`size` random bytes for each row, which are the same for the same key, record and id."""
    if not all(ids):
        raise InputError("A row has no id, and its noise is keyed by that. Fill it in.")
    # Tied to the encoder, so that one key used with two models does not reuse its noise.
    secrets = {key: hashlib.sha256(model.encode() + key).digest() for key in set(keys)}
    # The digests have one length, so no two pairs run together into the same bytes.
    return b"".join(
        hashlib.shake_256(
            hashlib.blake2b(content, key=secrets[key], digest_size=32).digest() + str(name).encode()
        ).digest(size)
        for key, content, name in zip(keys, content_bytes(contents), ids, strict=True)
    )


def _rotation_draws(key: bytes, dim: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns the dim(dim + 1)/2 normal values of a key's rotation, and a sign for each axis."""
    pairs = (dim * (dim + 1) + 3) // 4
    stream = hashlib.shake_128(b"rotation " + key).digest(8 * pairs + dim)
    first, second = np.frombuffer(stream, "<u4", 2 * pairs).reshape(2, pairs)
    normal = np.empty((2, pairs))
    # Box and Muller's transform, in pieces that stay in the processor's cache.
    for start in range(0, pairs, _PAIRS_AT_ONCE):
        piece = slice(start, start + _PAIRS_AT_ONCE)
        radius = np.sqrt(-2 * np.log((first[piece] + 0.5) / 2**32))
        # In float32 the sines take a tenth of the time, and are good to 1e-6.
        angle = second[piece].astype(np.float32) * np.float32(2 * np.pi / 2**32)
        normal[0, piece], normal[1, piece] = radius * np.cos(angle), radius * np.sin(angle)
    signs = 1 - 2.0 * (np.frombuffer(stream, np.uint8, offset=8 * pairs) & 1)
    return normal.ravel(), signs


def _reflections(normal: NDArray[np.float64], dim: int, axes: range) -> NDArray[np.float64]:
    """Returns a row v for each of these axes, such that I − vvᵀ is its Householder reflection.

    The rows begin at the first of the axes. Each takes its own axis to a uniform direction.
    """
    vectors = np.zeros((len(axes), dim - axes.start))
    for row, axis in enumerate(axes):
        start = axis * dim - axis * (axis - 1) // 2
        vectors[row, row:] = normal[start : start + dim - axis]
    lengths = np.sqrt(np.vecdot(vectors, vectors))
    # The sign is drawn apart, so that no rounding near zero can change a reflection.
    heads = np.abs(vectors.diagonal()) + lengths
    np.fill_diagonal(vectors, heads)
    vectors *= ((lengths * heads) ** -0.5)[:, None]
    return vectors


def _rotate(units: NDArray[np.float64], key: bytes) -> NDArray[np.float64]:
    dim = units.shape[1]
    normal, signs = _rotation_draws(key, dim)
    rotated = units * signs
    for start in reversed(range(0, dim - 1, _REFLECTIONS_AT_ONCE)):
        axes = range(start, min(start + _REFLECTIONS_AT_ONCE, dim - 1))
        vectors = _reflections(normal, dim, axes)
        # The product of these reflections is I − VᵀT⁻¹V (Joffrain et al., 2006).
        triangle = np.triu(vectors @ vectors.T, 1) + np.eye(len(axes))
        for row in range(0, len(rotated), _ROWS_AT_ONCE):
            part = rotated[row : row + _ROWS_AT_ONCE, start:]
            part -= np.linalg.solve(triangle, vectors @ part.T).T @ vectors
    return rotated


def turned(vectors: NDArray[Any], keys: Sequence[bytes]) -> NDArray[np.float32]:
    """Returns each row's direction under its key's rotation, which is uniform (Stewart, 1980)."""
    units = np.array(vectors, np.float64)
    # A zero would stand out, so it gets a direction like any other.
    units[~units.any(1), 0] = 1
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    rows_of_key = defaultdict(list)
    for row, key in enumerate(keys):
        rows_of_key[key].append(row)
    for key, rows in rows_of_key.items():
        units[rows] = _rotate(units[rows], key)
    return units.astype(np.float32)
