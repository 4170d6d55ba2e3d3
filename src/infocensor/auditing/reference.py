"""The same rows before censoring, and the neighbours among them that a release keeps."""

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
        wanted, given = (pd.Index(c.astype(str).str.strip()) for c in (table[ours], frame[theirs]))
        if wanted.is_unique and given.is_unique and wanted.isin(given).all():
            return frame.iloc[given.get_indexer(wanted)].set_axis(table.index)
    return frame


def read_reference(reference: Any, chosen: Selection, decimal: DecimalMark | None) -> pd.DataFrame:
    """Returns the reference's feature columns, with a row for each of the table's.

    Rows are paired by an id that both have, or else by position. Any label must bear that out.
    """
    source = source_name(reference).replace("the data", "the reference")
    others = [name for name in chosen.whole.columns if name not in chosen.rest]
    request: dict[str, Any] = {
        "text": others,
        "decimal": decimal,
        "optional": lambda name: is_within(name, set(map(fold, others))),
    }
    frame, rows = as_table(reference, **request), len(chosen.all_rows)
    if len(frame) != rows:
        raise InputError(
            f"{source} has {len(frame):,} rows and {chosen.source} {rows:,}. A reference holds "
            "the same rows."
        )
    frame = frame.set_axis(chosen.all_rows)
    columns = {fold(name): name for name in frame.columns}
    shared = {name: columns[fold(name)] for name in others if fold(name) in columns}
    frame = _paired_by_id(frame, (chosen.with_gaps or chosen).whole, shared)
    for name, their_name in shared.items():
        theirs = label_keys(frame.loc[chosen.whole.index, their_name])
        ours = label_keys(chosen.whole[name])
        if (differ := theirs.fillna("") != ours.fillna("")).any():
            raise InputError(
                f"{source} and {chosen.source} differ in '{name}' at row {differ.idxmax()}. A "
                "reference holds the same rows, with their ids or in the same order."
            )
    features = frame[[name for name in frame.columns if fold(name) not in map(fold, others)]]
    refuse_false_vectors(features, source)
    features = features[embedding_among(features) or features.columns]
    if not 0 < features.shape[1] <= MAX_FEATURES:
        raise InputError(f"{source} must have 1 to {MAX_FEATURES:,} feature columns.")
    return features


def vectors(frame: pd.DataFrame, source: str) -> Tensor:
    """Centred in float64, and with one scale for all columns."""
    bits = packed_bits(frame := lost_as_zeros(frame))
    matrix = numeric_matrix(frame, source, missing=False) if bits is None else bits.astype(float)
    matrix -= matrix.mean(0)
    return torch.from_numpy(matrix / (np.abs(matrix).max() or 1)).float()


def neighbours_among(raw: Tensor, released: Tensor, chosen: Selection) -> Neighbours:
    classes = {n: torch.tensor(pd.factorize(column)[0]) for n, column in chosen.sensitive.items()}
    return neighbours_kept(raw, released, classes)
