"""Refuses input columns that would be treated as an embedding, but are not one."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.errors import InputError
from infocensor.tables.embeddings import vector_runs
from infocensor.tables.frames import SHAPES, VECTORS, gather
from infocensor.tables.vectors import SAVE_DENSE

SAMPLE_ROWS, MIN_ROWS = 1000, 20
_INDEX_NAME = re.compile(r"(^|[._])(indices|indexes|idx|ids|tokens|terms|dimensions)$", re.I)
_VECTOR_NAME = re.compile(r"vec|emb|(^|\.)(values|z|e)$", re.I)


def _are_distinct_indices(rows: NDArray[np.float64]) -> bool:
    """Returns whether the rows vary and none repeats a number, apart from padding with 0 or -1."""
    ordered = np.sort(rows, axis=1)
    repeats = (np.diff(ordered, axis=1) == 0) & (ordered[:, 1:] > 0)
    return bool(not repeats.any() and len(np.unique(rows)) > 2 * rows.shape[1])


def _index_lists(inputs: pd.DataFrame) -> Iterator[str]:
    """Yields the name of each list column that holds positions, such as term numbers."""
    vectors = {
        name: inputs[columns].iloc[:SAMPLE_ROWS].dropna().to_numpy(np.float64)
        for name, columns in gather(list(inputs.columns))
        if name in inputs.attrs.get(VECTORS, ()) and len(columns) > 2
    }
    dimensions = [rows.shape[1] for rows in vectors.values()]
    for name, rows in vectors.items():
        has_values = dimensions.count(rows.shape[1]) > 1
        shape = inputs.attrs.get(SHAPES, {}).get(name, ())
        if len(shape) == 2 and 2 in shape:
            # A row holds pairs of an index and a value, or a list of indices and a list of values.
            rows = rows[:, ::2] if shape[1] == 2 else rows[:, : shape[1]]
            has_values = True
        if len(rows) < MIN_ROWS or (rows % 1).any() or rows.min() < -1:
            continue
        ascending = ((np.diff(rows, axis=1) > 0) | (rows[:, 1:] <= 0)).all()
        if _INDEX_NAME.search(name) or ((ascending or has_values) and _are_distinct_indices(rows)):
            yield name


def refuse_false_vectors(inputs: pd.DataFrame, source: str) -> None:
    """Refuses the indices of sparse vectors, and an embedding that was left out of an export."""
    for name in _index_lists(inputs):
        raise InputError(
            f"{source}: '{name}' seems to hold the indices of sparse vectors, or token ids, which "
            f"mean nothing as numbers. {SAVE_DENSE} If they are measurements, give each its own "
            "column."
        )
    if vector_runs(inputs):
        return
    empty = inputs.columns[inputs.isna().all()]
    for name in (name for name in empty if _VECTOR_NAME.search(name)):
        raise InputError(
            f"{source}: '{name}' is empty in every row, so the table has no vectors. Export it "
            "again with its vectors, which many databases leave out unless you ask for them."
        )
