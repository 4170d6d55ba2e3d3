"""Finds the embeddings in a table, the rows whose embedding failed, and packed bits."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError
from infocensor.tables.frames import SHAPES, VECTORS, gather

# This many columns of numbers count as an embedding, even if they did not come as a list.
MIN_EMBEDDING_DIMENSION = 16
# With fewer distinct rows than this, a common row is just a category, and not a placeholder.
MIN_DISTINCT_ROWS = 32
# A placeholder is at least this share of the rows, and this many times as common as the others.
PLACEHOLDER_SHARE, PLACEHOLDER_RATIO = 0.02, 10
# Rows count as equal within this distance, in standard deviations. Placeholders are looked for in a
# sample of this many rows.
NEAR, SAMPLE = 0.01, 2000
MAX_PACKED_BITS = 4096
# A hash need not fill its type: one for a signed BIGINT often has 63 bits.
WORD_BITS, HASH_BITS = (8, 16, 32, 64), (8, 16, 24, *range(30, 65))


def _float_columns(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name, kind in frame.dtypes.items() if kind.kind == "f"]


def vector_runs(frame: pd.DataFrame) -> list[list[str]]:
    """Returns the columns of each vector: a list column, or a long run x_0, x_1, … of numbers."""
    return [
        run
        for name, run in gather(list(frame.columns))
        if len(run) > 1
        and (len(run) >= MIN_EMBEDDING_DIMENSION or name in frame.attrs.get(VECTORS, ()))
        if all(kind.kind in "biuf" for kind in set(frame.dtypes[run]))
    ]


def vector_entries(frame: pd.DataFrame) -> set[str]:
    """Returns the names of all columns that are entries of a vector."""
    return set(chain(*vector_runs(frame)))


def is_embedding(frame: pd.DataFrame) -> bool:
    """Returns whether the whole table is one embedding: a list column, or many float columns.

    Other tables hold measurements, each in its own unit.
    """
    names = [name for name, _ in gather(list(frame.columns))]
    is_list = len(names) == 1 and names[0] in frame.attrs.get(VECTORS, ())
    dimension = frame.shape[1]
    return is_list or (
        dimension >= MIN_EMBEDDING_DIMENSION and len(_float_columns(frame)) == dimension
    )


def embedding_among(frame: pd.DataFrame) -> list[str] | None:
    """Returns the columns of the table's one embedding, or None if it has none or several."""
    runs = vector_runs(frame) or [_float_columns(frame)]
    return runs[0] if len(runs) == 1 and is_embedding(frame[runs[0]]) else None


def _placeholders(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Returns which rows are placeholders: one of a few vectors that many rows share.

    Rows need only be close, since their last bits vary with the embedder's batch.
    """
    sample = values[np.random.default_rng(0).permutation(len(values))[:SAMPLE]]
    spread = sample.std(0)
    scale = np.where(spread > 0, spread, 1) * NEAR * values.shape[1] ** 0.5
    points = (sample - sample.mean(0)) / scale
    squares = np.square(points).sum(1)
    near = squares + squares[:, None] - 2 * points @ points.T < 1
    counts, is_placeholder = near.sum(1), np.zeros(len(values), bool)
    common = counts >= max(PLACEHOLDER_SHARE * len(sample), PLACEHOLDER_RATIO)
    if (1 / counts[~common]).sum() >= MIN_DISTINCT_ROWS:
        common &= counts >= PLACEHOLDER_RATIO * np.median(counts[~common])
        for at in np.unique(near[common].argmax(1)):
            # Faint signals lie near each other too, but differ by as much as their own size.
            differences = values - sample[at]
            same = np.linalg.norm(differences, axis=1) <= NEAR * np.linalg.norm(sample[at])
            same &= np.square(differences / scale).sum(1) < 1
            is_placeholder |= same & (same.mean() >= PLACEHOLDER_SHARE / 2)
    return is_placeholder


def _failed(vectors: pd.DataFrame) -> NDArray[np.bool_]:
    """Returns which rows of one vector are missing, all zero or a placeholder."""
    values = vectors.to_numpy(np.float64, na_value=np.nan)
    failed = np.asarray(np.isnan(values).all(1))
    finite = np.isfinite(values).all(1)
    if finite.any():
        zero = ~values.any(1) & (values.shape[1] >= MIN_EMBEDDING_DIMENSION / 2)
        rest = finite & ~zero
        if rest.any():
            failed[rest] = _placeholders(values[rest])
        failed |= zero & (len(np.unique(values[rest][:SAMPLE], axis=0)) >= MIN_DISTINCT_ROWS)
    return failed


def failed_rows(features: pd.DataFrame) -> pd.Index:
    """Returns the rows for which an embedder left zeros, NaNs or a placeholder in any vector."""
    numbers = features.select_dtypes(["number", "bool"])
    runs = vector_runs(numbers) or [embedding_among(numbers) or list(numbers.columns)]
    failed = [_failed(numbers[run]) for run in runs if len(run) > 1]
    return features.index[np.flatnonzero(np.any([np.zeros(len(features), bool), *failed], 0))]


def failed_inputs(inputs: pd.DataFrame) -> pd.Index:
    """Returns the rows of a model's inputs whose embedding failed.

    Unlike `failed_rows`, it looks only at embeddings. Among measurements or counts, a row of zeros
    is an ordinary record.
    """
    runs = vector_runs(inputs) or [embedding_among(inputs) or []]
    series = inputs.attrs.get(SHAPES, {})
    # Time series are left out, since a sensor at rest gives a constant row.
    vectors = inputs[[name for name in chain(*runs) if name.rpartition("_")[0] not in series]]
    failed = failed_rows(vectors)
    working = vectors.drop(failed).iloc[:SAMPLE]
    sparse = working.eq(0).to_numpy().sum() > 0.1 * working.size
    return failed[:0] if sparse and not inputs.attrs.get(VECTORS) else failed


def _packed(
    group: pd.DataFrame, max_middle_share: float, bit_widths: Sequence[int]
) -> NDArray[np.uint8]:
    """Returns the bytes of the columns whose integers span one of these bit widths.

    Scalar quantisation spans a byte too, but its values crowd in the middle half of the range. So
    no bytes are returned if over `max_middle_share` of the values lie there.
    """
    words, middle_shares, no_bytes = [], [], np.zeros((len(group), 0), np.uint8)
    for _, column in group.items():
        values = column.to_numpy()
        if values.dtype.kind not in "iuf" or (values % 1 != 0).any() or len(values) < 2:
            continue
        low, high = int(values.min()), int(values.max())
        for bits in bit_widths:
            start = -(1 << (bits - 1)) if low < 0 else 0
            if start <= low and high < start + (1 << bits) and high - low >= 1 << (bits - 1):
                word_bits = min(size for size in WORD_BITS if size >= bits)
                kind = f"<{'i' if low < 0 else 'u'}{word_bits // 8}"
                words.append(np.ascontiguousarray(values, kind)[:, None].view(np.uint8))
                middle_shares.append(
                    np.mean(np.abs((values - float(start)) / 2**bits - 0.5) < 0.25)
                )
    if len(words) <= min(3, group.shape[1] / 2) or np.mean(middle_shares) > max_middle_share:
        return no_bytes
    packed = np.hstack(words)
    return packed if 8 * packed.shape[1] <= MAX_PACKED_BITS else no_bytes


def packed_bits(features: pd.DataFrame) -> NDArray[np.uint8] | None:
    """Returns the unpacked bits of all columns that may hold packed bits, or None.

    The test is lenient, since attacking needless bits costs only time.
    """
    runs = vector_runs(features)
    groups = [*(features[run] for run in runs), features.drop(columns=list(chain(*runs)))]
    packed = np.hstack([_packed(group, 0.8, HASH_BITS) for group in groups])
    return np.unpackbits(packed, 1) if packed.size else None


def refuse_packed(vectors: pd.DataFrame, name: str, source: str) -> None:
    """Refuses a vector whose entries seem to be packed bits."""
    if _packed(vectors, 0.6, WORD_BITS).size:
        raise InputError(
            f"{source}: '{name}' may hold packed bits, which are meaningless as numbers. Unpack "
            "them with np.unpackbits(x.astype('uint8'), axis=1). If they are ordinary numbers, "
            "save them divided by 255."
        )
