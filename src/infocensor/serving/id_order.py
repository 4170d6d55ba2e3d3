"""Sorts an output by a hash of its ids, so that its order reveals nothing of the input's order.

The hash needs no secret: the order follows from the output alone, which the server has anyway.
"""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# More data than this is split into temporary files, by the next BUCKET_BITS bits of the hash.
MEMORY_BYTES = 64 << 20
BUCKET_BITS = 4
_HASH_BITS = 64

# Rows, and two hashes for each: of its id, and of its other cells, to order rows with equal ids.
Piece = tuple[pd.DataFrame, NDArray[np.uint64]]


def _id_hashes(ids: pd.Series) -> NDArray[np.uint64]:
    texts = ids.astype(object).map(str, na_action="ignore").astype(object).fillna("")
    return pd.util.hash_array(texts.to_numpy(object), categorize=False)


def is_in_id_order(ids: pd.Series) -> bool:
    """Returns whether these ids look sorted by `in_id_order`, overall or within shards."""
    hashes = _id_hashes(ids.dropna().iloc[:1000])
    rising, falling = (hashes[1:] > hashes[:-1]).sum(), (hashes[1:] < hashes[:-1]).sum()
    return bool(rising >= 19 and falling <= rising / 20)


def _with_hashes(rows: pd.DataFrame) -> Piece:
    of_ids = _id_hashes(rows.iloc[:, 0])
    of_rows = pd.util.hash_pandas_object(rows.iloc[:, 1:], index=False).to_numpy()
    return rows, np.stack([of_ids, of_rows], axis=1)


def _read_back(file: IO[bytes]) -> Iterator[Piece]:
    """Yields the pieces that were written to a temporary file, and then closes it."""
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield pickle.load(file)
    file.close()


def _fill_memory(pieces: Iterator[Piece]) -> tuple[Piece | None, bool]:
    """Joins the next pieces until memory is full. Also returns whether any may be left."""
    taken, size = [], 0
    for rows, hashes in pieces:
        taken.append((rows, hashes))
        size += 4 * rows.size + rows.iloc[:, 0].memory_usage(deep=True) + hashes.nbytes
        if size > MEMORY_BYTES:
            break
    if not taken:
        return None, False
    frames, hashes_of_each = zip(*taken, strict=True)
    joined = pd.concat(frames, ignore_index=True), np.concatenate(hashes_of_each)
    return joined, size > MEMORY_BYTES


def _sorted(pieces: Iterator[Piece], folder: Path, sorted_bits: int) -> Iterator[pd.DataFrame]:
    """Sorts pieces whose hashes agree in their first `sorted_bits` bits, by external radix sort."""
    piece, is_full = _fill_memory(pieces)
    if piece is None:
        return
    if not is_full or sorted_bits == 2 * _HASH_BITS:
        # Any pieces that are left agree in both hashes, so they hold equal rows.
        for rows, hashes in chain([piece], pieces):
            yield rows.iloc[np.lexsort(hashes.T[::-1])]
        return
    column, used = divmod(sorted_bits, _HASH_BITS)
    with ExitStack() as stack:
        # These files have no name, so no one else can write to them, and they vanish if the process
        # is killed.
        files = [
            stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2**BUCKET_BITS)
        ]
        while piece is not None:
            rows, hashes = piece
            buckets = (hashes[:, column] << used) >> (_HASH_BITS - BUCKET_BITS)
            for bucket in np.unique(buckets):
                pickle.dump((rows[buckets == bucket], hashes[buckets == bucket]), files[bucket])
            piece, _ = _fill_memory(pieces)
        del rows, hashes
        for file in files:
            yield from _sorted(_read_back(file), folder, sorted_bits + BUCKET_BITS)


def in_id_order(chunks: Iterator[pd.DataFrame], folder: Path) -> Iterator[pd.DataFrame]:
    """Yields the same rows, sorted by a hash of their first column, in bounded memory.

    A large table needs its own size again in temporary files, in `folder`.
    """
    return _sorted(map(_with_hashes, chunks), folder, 0)
