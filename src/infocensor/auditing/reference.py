"""Reads the reference, which holds the rows before censoring, and measures k-NN recall on it."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from infocensor.auditing.inputs import MAX_FEATURES, lost_as_zeros
from infocensor.leakage.neighbours import Neighbours, neighbours_kept
from infocensor.support.errors import InputError
from infocensor.tables.embeddings import embedding_among, packed_bits
from infocensor.tables.frames import fold, is_within
from infocensor.tables.labels import label_keys
from infocensor.tables.reader import as_table
from infocensor.tables.selection import Selection
from infocensor.tables.shards import source_name
from infocensor.tables.values import DecimalMark, numeric_matrix
from infocensor.tables.vector_checks import refuse_false_vectors


def _paired_by_id(frame: pd.DataFrame, table: pd.DataFrame, shared: dict[str, str]) -> pd.DataFrame:
    """Returns the reference's rows in the table's order, if a `shared` column is an id in both."""
    for ours, theirs in shared.items():
        our_ids = pd.Index(table[ours].astype(str).str.strip())
        their_ids = pd.Index(frame[theirs].astype(str).str.strip())
        if our_ids.is_unique and their_ids.is_unique and our_ids.isin(their_ids).all():
            return frame.iloc[their_ids.get_indexer(our_ids)].set_axis(table.index)
    return frame


def read_reference(reference: Any, table: Selection, decimal: DecimalMark | None) -> pd.DataFrame:
    """Returns the reference's feature columns, with a row for each of the table's.

    Rows are paired by an id that both have, or else by position. Any label or dropped column that
    both have must then agree.
    """
    source = source_name(reference).replace("the data", "the reference")
    others = [name for name in table.whole.columns if name not in table.rest]
    request: dict[str, Any] = {
        "text": others,
        "decimal": decimal,
        "optional": lambda name: is_within(name, set(map(fold, others))),
    }
    frame, rows = as_table(reference, **request), len(table.all_rows)
    if len(frame) != rows:
        raise InputError(
            f"{source} has {len(frame):,} rows and {table.source} {rows:,}. A reference holds "
            "the same rows."
        )
    frame = frame.set_axis(table.all_rows)
    columns = {fold(name): name for name in frame.columns}
    shared = {name: columns[fold(name)] for name in others if fold(name) in columns}
    frame = _paired_by_id(frame, (table.with_gaps or table).whole, shared)
    for name, their_name in shared.items():
        theirs = label_keys(frame.loc[table.whole.index, their_name])
        ours = label_keys(table.whole[name])
        if (differ := theirs.fillna("") != ours.fillna("")).any():
            raise InputError(
                f"{source} and {table.source} differ in '{name}' at row {differ.idxmax()}. A "
                "reference holds the same rows, with their ids or in the same order."
            )
    features = frame[[name for name in frame.columns if fold(name) not in map(fold, others)]]
    refuse_false_vectors(features, source)
    features = features[embedding_among(features) or features.columns]
    if not 0 < features.shape[1] <= MAX_FEATURES:
        raise InputError(f"{source} must have 1 to {MAX_FEATURES:,} feature columns.")
    return features


def centred_vectors(frame: pd.DataFrame, source: str) -> Tensor:
    """Returns the rows as vectors, centred in float64 and with one scale for all columns."""
    frame = lost_as_zeros(frame)
    bits = packed_bits(frame)
    matrix = numeric_matrix(frame, source, missing=False) if bits is None else bits.astype(float)
    matrix -= matrix.mean(0)
    return torch.from_numpy(matrix / (np.abs(matrix).max() or 1)).float()


def neighbours_among(raw: Tensor, released: Tensor, table: Selection) -> Neighbours:
    """Returns the release's k-NN recall, over all rows and within each attribute's classes."""
    classes = {n: torch.tensor(pd.factorize(column)[0]) for n, column in table.sensitive.items()}
    return neighbours_kept(raw, released, classes)
