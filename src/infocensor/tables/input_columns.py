"""Recognises columns that should not be inputs: ids, saved indexes and copies of the target."""

import re
import warnings

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.column_transforms import Hints
from infocensor.tables.embeddings import embedding_among
from infocensor.tables.frames import (
    NAMELESS,
)
from infocensor.tables.labels import label_keys, likely_codes, missing_words
from infocensor.tables.spare_columns import (
    scalar_columns,
)
from infocensor.tables.values import is_number, refuse_encoded_vectors

# The share of the majority-class baseline's errors that a copy of the target removes.
COPY_AGREEMENT = 0.99
ID_NAME = r"(^|[\W_])(?i:id|key|no)$|[a-z]I[dD]$"
# A hash of 64 characters is still an id, and anything longer may be an encoded vector.
MAX_ID_LENGTH = 64


def looks_like_id(column: pd.Series) -> bool:
    """Returns whether a column seems to hold row ids.

    Nearly all its values differ, and they are text, a counter, or integers under a name like an
    id's.
    """
    if len(column) < 20 or column.iloc[:1000].nunique() < 0.95 * min(len(column), 1000):
        return False
    if not pd.api.types.is_numeric_dtype(column):
        # Continuous values with a typing error among them are also read as text.
        return not any("." in str(cell) and is_number(cell) for cell in column.iloc[:20])
    values = column.dropna()
    if (values % 1 != 0).any():
        return False
    # The span is computed in floats, since 64-bit integers can overflow.
    span = float(values.max()) - float(values.min())
    counter = values.is_monotonic_increasing or span < 2 * len(values)
    return bool(counter or re.search(ID_NAME, str(column.name)))


def is_saved_index(column: pd.Series) -> bool:
    """Returns whether this is the index that pandas saves for filtered or shuffled rows."""
    nameless = NAMELESS.fullmatch(str(column.name))
    if not nameless or column.dtype.kind not in "iuf" or (column.dropna() % 1).any():
        return False
    # Parquet's index need not be unique, since each shard may number its own rows.
    return column.name == "__index_level_0__" or column.is_unique


def copies(column: pd.Series, labels: pd.Series) -> bool:
    """Returns whether this column alone determines the label, by its value or by thresholds."""
    codes = pd.factorize(labels)[0]
    errors_allowed = (1 - COPY_AGREEMENT) * (len(codes) - np.bincount(codes).max())
    numeric = pd.api.types.is_numeric_dtype(column)
    if column.nunique() <= len(column) / 10:
        counts = pd.crosstab(pd.factorize(column if numeric else label_keys(column))[0], codes)
        return bool(len(codes) - counts.max(axis=1).sum() <= errors_allowed)
    if not numeric:
        return False
    # Ties are shuffled, so that a file sorted by its label does not look like a copy.
    ties = np.random.default_rng(0).random(len(codes))
    ordered = codes[np.lexsort((ties, column.to_numpy(np.float64, na_value=np.nan)))]
    return bool((ordered[1:] != ordered[:-1]).sum() <= codes.max() + 2 * errors_allowed)


def undeclared_codes(frame: pd.DataFrame, hints: Hints) -> dict[str, list[float]]:
    """Returns by column the numbers that may be codes for a missing value, and are not declared."""
    declared = missing_words(hints.missing)
    if "" in declared:
        return {}
    by_column = {}
    for name in scalar_columns(frame):
        if frame[name].dtype.kind in "iuf":
            counts = frame[name].value_counts()
            codes = [c for c in likely_codes(frame[name]) if counts.get(c, 0) > 1]
            if undeclared := [code for code in codes if f"{code:.12g}" not in declared]:
                by_column[name] = undeclared
    return by_column


def named_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the table without its nameless columns, and warns if there were any.

    A column with no name is most often a saved index, which new rows would lack.
    """
    if nameless := [name for name in frame.columns if NAMELESS.fullmatch(name)]:
        warnings.warn(
            f"Columns with no name are not used as inputs: {', '.join(nameless[:10])}. To use one, "
            "give it a name.",
            stacklevel=2,
        )
    return frame.drop(columns=nameless)


def geometry_columns(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Returns the input columns for a fit without a target, which preserves their geometry.

    If the table holds one embedding beside other columns, that is the embedding alone. Otherwise a
    column of ids is refused: with no target, nothing would teach the encoder to ignore it.
    """
    names = embedding_among(frame)
    others = [name for name in frame.columns if name not in names] if names else []
    if names and others:
        warnings.warn(
            f"Only the embedding is an input, and not {', '.join(others[:10])}. To choose "
            "otherwise, pass --features.",
            stacklevel=2,
        )
        return frame[names]
    for name, column in frame.items():
        if looks_like_id(column):
            refuse_encoded_vectors(column, source, MAX_ID_LENGTH)
            raise InputError(
                f"{source}: '{name}' looks like an id or a text. Leave it out with --drop, "
                "embed it with --text or --image, or name the inputs with --features."
            )
    return frame
