"""Columns that should probably not be features."""

import re

import numpy as np
import pandas as pd

from infocensor.tables.labels import label_keys
from infocensor.tables.numbers import is_number

COPY_AGREEMENT = 0.99


def looks_like_id(column: pd.Series) -> bool:
    """Nearly every row differs, and the values are text, a counter, or whole and named as ids."""
    if len(column) < 20 or column.iloc[:1000].nunique() < 0.95 * min(len(column), 1000):
        return False
    if not pd.api.types.is_numeric_dtype(column):
        # Amounts with a typing error among them are text too.
        return not any("." in str(cell) and is_number(cell) for cell in column.iloc[:20])
    values = column.dropna()
    if (values % 1 != 0).any():
        return False
    counter = values.is_monotonic_increasing or values.max() - values.min() < 2 * len(values)
    return bool(counter or re.search(r"(^|[\W_])(?i:id|key|no)$|[a-z]I[dD]$", str(column.name)))


def copies(column: pd.Series, labels: pd.Series) -> bool:
    """Whether the label can be looked up from this column alone, by value or by thresholds."""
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
