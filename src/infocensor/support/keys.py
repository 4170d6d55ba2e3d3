"""What is derived from a secret key: a person's own key, their rotation, and a record's noise.

This source is copied into an export's client.py, so it may need only NumPy. docs/formats.md
specifies the derivations.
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
# The prefix of a query's id, if queries have a prompt of their own. It gives them their own noise.
QUERY = "query\0"
# A person's key names its model and its owner. A mix-up then raises an error, where it would
# otherwise only give wrong search results.
_PERSON_KEY = re.compile(rb"person-([0-9a-f]{8})-([0-9a-f]{8})-[0-9a-f]{64}")
# A long number that a spreadsheet has rounded, such as 1.23457E+15.
_ROUNDED = re.compile(r"\s*-?\d([.,]\d+)?[eE]\+\d\d\s*")
# The separators with which JavaScript's JSON.stringify writes a list.
_JSON_SEPARATORS = (",", ":")
# So many reflections are applied as one matrix product, to at most so many rows.
_REFLECTIONS_AT_ONCE, _ROWS_AT_ONCE = 32, 256
_PAIRS_AT_ONCE = 16_384


def id_text(value: object) -> str | None:
    """Returns an id in canonical form, the same for 17, 17.0 and ' 17'. None if it is missing."""
    rounded = isinstance(value, float | np.floating) and abs(np.spacing(value)) > 1
    if rounded or _ROUNDED.fullmatch(str(value)):
        raise InputError(
            f"The id {value} has lost digits as a float, so it may equal another id. Export the "
            "ids from their source again, as text or as whole numbers."
        )
    # NumPy and torch scalars print differently from Python's numbers.
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT"):
        return None
    prints_an_address = not isinstance(value, str) and " at 0x" in str(value)
    if isinstance(value, dict | list | tuple | set) or prints_an_address:
        raise InputError(f"An id must be a text or a number, and this is a {type(value).__name__}.")
    whole = isinstance(value, float) and value.is_integer()
    text = format(value, ".0f") if whole else re.sub(r"^(-?\d+)\.0$", r"\1", str(value).strip())
    return text or None


def joint_id(parts: Sequence[str | None]) -> str | None:
    """Returns one id for several, such as a tenant's and a user's. None if a part is missing."""
    if None in parts:
        return None
    return (
        parts[0]
        if len(parts) == 1
        else json.dumps(parts, ensure_ascii=False, separators=_JSON_SEPARATORS)
    )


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
    """Returns the key as bytes, after checking its length and that no whitespace surrounds it."""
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
    """Derives a person's key from a backend's key. If `key` is already theirs, it is returned."""
    if person is None:
        raise InputError(
            "A row does not say whose it is. Its key is derived from the person's id, so fill in "
            "that id."
        )
    owner = hashlib.sha256(person.encode()).hexdigest()[:8]
    if person_key := _PERSON_KEY.fullmatch(key):
        if person_key[2].decode() != owner:
            raise InputError(
                "This key is one person's own, and a row is another's. Encode only that person's "
                "rows with it, or use the backend's key."
            )
        return key
    secret = hmac.new(key, f"person {model} {person}".encode(), "sha256").hexdigest()
    return f"person-{model[:8]}-{owner}-{secret}".encode()


def row_keys(
    key: bytes, model: str, people: Sequence[str | None] | None, rows: int, *, personal: bool
) -> list[bytes]:
    """Returns the key for each row: its person's if `people` is given, and otherwise `key`.

    `model` is the encoder's hash. A `personal` model rotates each person's records, so it needs
    either `people` or one person's own key.
    """
    person_key = _PERSON_KEY.fullmatch(key)
    if not person_key and re.search(rb"(?i)person-[0-9a-f]{8}-", key):
        raise InputError("This looks like a person's key that was damaged. Derive it again.")
    if person_key and person_key[1].decode() != model[:8]:
        raise InputError("This person's key is for another model. Derive it again for this one.")
    if people is not None:
        keys = {person: _key_of(key, model, person) for person in set(people)}
        return [keys[person] for person in people]
    if personal and not person_key:
        raise InputError(
            "This model rotates each person's records with their own secret rotation, and one "
            "rotation for all would protect nobody. Say whose each row is, with --group COL or "
            "group= in Python, or give that person's own key."
        )
    return [key] * rows


def key_for(key: str | bytes, model: str, person: object, columns: Sequence[str] = ()) -> str:
    """Returns the key that a backend gives that person's devices."""
    people = [person_text(person, columns)]
    return row_keys(key_bytes(key), model, people, 1, personal=True)[0].decode()


def content_bytes(contents: NDArray[Any]) -> list[bytes]:
    """Returns the bytes that identify each row, ignoring trailing padding and the sign of zero."""
    rows = contents.reshape(len(contents), -1)
    if rows.dtype.kind == "f":
        # Adding zero turns -0.0 into 0.0.
        rows = rows + np.float32(0)
    return [row.tobytes().rstrip(b"\0") for row in rows]


def noise_bytes(
    keys: Sequence[bytes], model: str, contents: NDArray[Any], ids: Sequence[str | None], size: int
) -> bytes:
    """Returns `size` pseudorandom bytes for each row, fixed by its key, model, content and id."""
    if not all(ids):
        raise InputError("A row has no id, and its noise is keyed by that. Fill it in.")
    # The secret depends on the encoder, so that one key gives different noise for two models.
    secrets = {key: hashlib.sha256(model.encode() + key).digest() for key in set(keys)}
    # The digests have a fixed length, so two different (record, id) pairs never give equal bytes.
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
    # The Box–Muller transform runs in chunks that stay in the processor's cache.
    for start in range(0, pairs, _PAIRS_AT_ONCE):
        chunk = slice(start, start + _PAIRS_AT_ONCE)
        radius = np.sqrt(-2 * np.log((first[chunk] + 0.5) / 2**32))
        # In float32 the sines take a tenth of the time, and are good to 1e-6.
        angle = second[chunk].astype(np.float32) * np.float32(2 * np.pi / 2**32)
        normal[0, chunk], normal[1, chunk] = radius * np.cos(angle), radius * np.sin(angle)
    signs = 1 - 2.0 * (np.frombuffer(stream, np.uint8, offset=8 * pairs) & 1)
    return normal.ravel(), signs


def _reflections(normal: NDArray[np.float64], dim: int, axes: range) -> NDArray[np.float64]:
    """Returns a row v for each of these axes, such that I − vvᵀ is its Householder reflection.

    The rows leave out the coordinates before the first of the axes, which are zero. Each reflection
    maps its own axis to a uniformly random direction.
    """
    vectors = np.zeros((len(axes), dim - axes.start))
    for row, axis in enumerate(axes):
        start = axis * dim - axis * (axis - 1) // 2
        vectors[row, row:] = normal[start : start + dim - axis]
    lengths = np.sqrt(np.vecdot(vectors, vectors))
    # The sign is drawn separately, so that rounding near zero cannot change a reflection.
    heads = np.abs(vectors.diagonal()) + lengths
    np.fill_diagonal(vectors, heads)
    vectors *= ((lengths * heads) ** -0.5)[:, None]
    return vectors


def _rotate(units: NDArray[np.float64], key: bytes) -> NDArray[np.float64]:
    """Applies a key's random rotation to the rows, as a product of Householder reflections."""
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
    """Returns each row scaled to unit length, and rotated by the secret rotation of its key.

    The rotation is a uniformly random orthogonal matrix (Stewart, 1980).
    """
    units = np.array(vectors, np.float64)
    # A zero vector would be recognisable after any rotation, so it becomes a unit vector.
    units[~units.any(1), 0] = 1
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    rows_of_key = defaultdict(list)
    for row, key in enumerate(keys):
        rows_of_key[key].append(row)
    for key, rows in rows_of_key.items():
        units[rows] = _rotate(units[rows], key)
    return units.astype(np.float32)
