"""Embeddings in a table: which columns are one, which rows failed, and whether bits are packed."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError
from infocensor.tables.frames import VECTORS, gather

EMBEDDING_WIDTH = 16
# Among fewer different rows than this, a common one is a category like the others.
LEAST_DISTINCT = 32
# A placeholder is at least this share of the rows, and this many times as common as any other.
PLACEHOLDER_SHARE, PLACEHOLDER_LEAD = 0.02, 10
MAX_PACKED_BITS = 4096


def _fractions(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name, kind in frame.dtypes.items() if kind.kind == "f"]


def vector_runs(frame: pd.DataFrame) -> list[list[str]]:
    """The columns of each list, and of each long run x_0, x_1, … of numbers."""
    return [
        run
        for name, run in gather(list(frame.columns))
        if len(run) > 1 and (len(run) >= EMBEDDING_WIDTH or name in frame.attrs.get(VECTORS, ()))
        if all(kind.kind in "biuf" for kind in set(frame.dtypes[run]))
    ]


def is_embedding(frame: pd.DataFrame) -> bool:
    """A list column, or many columns of fractions. Others are measures, each in its own unit."""
    names = [name for name, _ in gather(list(frame.columns))]
    is_list = len(names) == 1 and names[0] in frame.attrs.get(VECTORS, ())
    return is_list or EMBEDDING_WIDTH <= frame.shape[1] == len(_fractions(frame))


def embedding_among(frame: pd.DataFrame) -> list[str] | None:
    """The columns of the one embedding that the table holds beside others, if it does."""
    runs = vector_runs(frame) or [_fractions(frame)]
    return runs[0] if len(runs) == 1 and is_embedding(frame[runs[0]]) else None


def failed_rows(features: pd.DataFrame) -> pd.Index:
    """Those that an embedder left as zeros, as gaps, or as one placeholder."""
    if features.shape[1] < 2:
        return features.index[:0]
    lost, hashes = features.isna().all(axis=1), pd.util.hash_pandas_object(features, index=False)
    counts = hashes[~lost].value_counts()
    if len(counts) >= LEAST_DISTINCT:
        if counts.iloc[0] >= max(PLACEHOLDER_SHARE * len(lost), PLACEHOLDER_LEAD * counts.iloc[1]):
            lost |= hashes == counts.index[0]
        if features.shape[1] >= EMBEDDING_WIDTH / 2:
            lost |= features.eq(0).all(axis=1)
    return features.index[lost]


def failed_inputs(inputs: pd.DataFrame) -> pd.Index:
    """Of a model's inputs. Among measures or counts, a row of zeros is a person like any other."""
    if not is_embedding(inputs):
        return inputs.index[:0]
    failed = failed_rows(inputs)
    sparse = (
        inputs.drop(failed).iloc[:1000].eq(0).to_numpy().mean() > 0.1
        if len(failed) < len(inputs)
        else False
    )
    return failed[:0] if sparse and not inputs.attrs.get(VECTORS) else failed


def packed_bits(features: pd.DataFrame) -> NDArray[np.uint8] | None:
    """The bits of the columns that may be packed ones: whole numbers that fill their type.

    Scalar quantisation fills a byte too, but its values crowd in the middle.
    """
    words, middle = [], []
    for _, column in features.items():
        values = column.to_numpy()
        if values.dtype.kind not in "iuf" or (values % 1 != 0).any() or len(values) < 2:
            continue
        low, high = int(values.min()), int(values.max())
        for bits in (8, 16, 32, 64):
            start = -(1 << bits - 1) if low < 0 else 0
            if start <= low and high < start + (1 << bits) and high - low >= 1 << bits - 1:
                kind = f"<{'i' if low < 0 else 'u'}{bits // 8}"
                words.append(np.ascontiguousarray(values, kind)[:, None].view(np.uint8))
                middle.append(np.mean(np.abs((values - float(start)) / 2**bits - 0.5) < 0.25))
    if 2 * len(words) <= features.shape[1] or np.mean(middle) > 0.75:
        return None
    packed = np.hstack(words)
    return np.unpackbits(packed, 1) if 8 * packed.shape[1] <= MAX_PACKED_BITS else None


def refuse_packed(vectors: pd.DataFrame, name: str, source: str) -> None:
    if packed_bits(vectors) is not None:
        raise InputError(
            f"{source}: '{name}' may hold packed bits, and as numbers those are no vector. Unpack "
            "them with np.unpackbits(x.astype('uint8'), axis=1). If they are amounts, save them "
            "divided by 255."
        )
