"""Rows with equal inputs: copies of one person, or different people who are alike?"""

from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from infocensor.data.membership import RARE, row_hashes
from infocensor.data.splits import MIN_GROUPS
from infocensor.tables.selection import Selection

# Copies agree on their labels. If this share of the sets of equal rows do not, they are people.
MIXED_SETS = 0.25
# Equal rows are chance if they are at most this many times as common as the columns foretell.
CHANCE_FACTOR = 2.0


def as_copies(chosen: Selection, inputs: Tensor | None = None) -> Selection:
    """Makes each set of equal rows one person, unless the table has ids."""
    if chosen.groups is not None:
        return chosen
    if inputs is not None:
        return replace(chosen, groups=pd.Series(row_hashes(inputs).numpy(), chosen.rest.index))
    return replace(chosen, groups=pd.util.hash_pandas_object(chosen.rest, index=False))


def _equal_pairs(values: np.ndarray) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (len(values) * (len(values) - 1)))


def _by_chance(inputs: Tensor, hashes: np.ndarray) -> bool:
    """Whether unequal rows agree so often, column by column, that some must agree throughout."""
    equal, expected = _equal_pairs(hashes), 1.0
    for column in inputs.numpy().T:
        expected *= (_equal_pairs(column) - equal) / (1 - equal)
        if expected * CHANCE_FACTOR < equal:
            return False
    return True


def may_be_copies(inputs: Tensor, labels: pd.DataFrame) -> bool:
    """True if many rows are equal, and nothing shows that they are different people."""
    hashes = row_hashes(inputs).numpy()
    distinct = len(np.unique(hashes))
    few_categories = distinct < MIN_GROUPS or distinct**2 <= len(hashes)
    if few_categories or distinct >= (1 - RARE) * len(hashes):
        return False
    sets = pd.util.hash_pandas_object(labels, index=False).groupby(hashes).agg(["size", "nunique"])
    if (sets.loc[sets["size"] > 1, "nunique"] > 1).mean() >= MIXED_SETS:
        return False
    return not (inputs.is_floating_point() and _by_chance(inputs, hashes))
