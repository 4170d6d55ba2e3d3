"""Features for the attackers: how a table's numbers are rounded, and whether they repeat.

One group of people may report an income in round hundreds, or get a form's default value. An
attacker that sees only a number's magnitude does not notice that.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.tables.embeddings import vector_runs
from infocensor.tables.values import numeric_values

Floats = NDArray[np.float64]

# Each divides the next: 0.000001, 0.000005, 0.00001, …, 500,000,000.
STEPS = np.array([factor * 10.0**power for power in range(-6, 9) for factor in (1, 5)])
# Weeks, dozens, quarters, and the seconds of a minute, an hour and a day.
OTHER_STEPS = (7, 12, 25, 60, 3600, 86_400)
# Trees can separate this many distinct values by thresholds alone.
FEW_VALUES = 32
# An embedding's entries are all rounded alike, so a few of them will do.
VECTOR_ENTRIES = 4
MAX_COLUMNS, SAMPLE_ROWS = 100, 5000


def _are_multiples(values: Floats, step: float, errors: Floats) -> NDArray[np.bool_]:
    """Returns which values are multiples of the step, as far as their precision can show it."""
    remainders = np.abs(values - step * np.rint(values / step))
    return (remainders <= errors) & (20 * errors < step)


def _errors(values: Floats) -> Floats:
    """Returns a bound on each value's floating-point rounding error."""
    with np.errstate(over="ignore"):
        single_precision = (values % 1 != 0).any() and (values.astype(np.float32) == values).all()
    return np.asarray(np.abs(values) * (2.0**-23 if single_precision else 2.0**-51))


def roundness(values: Floats) -> NDArray[np.intp]:
    """Returns the index in `STEPS` of the largest step that divides each value, or else -1."""
    errors, levels = _errors(values), np.full(len(values), -1)
    for level, step in enumerate(STEPS):
        levels[_are_multiples(values, step, errors)] = level
    return levels


def rounding_features(values: Floats) -> Floats:
    """Returns each value's roundness, its last digits, how often it occurs, and its rank."""
    levels = roundness(values)
    _, ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
    features: list[np.ndarray] = [levels, counts[ranks], ranks]
    if (levels >= 0).any():
        # The place of the column's last digit. A few stray values with more digits do not count.
        unit = STEPS[int(np.quantile(levels[levels >= 0], 0.05)) // 2 * 2]
        digits = np.abs(np.rint(values / unit))
        features += [digits % 10, digits % 100]
        features += [_are_multiples(values, step, _errors(values)) for step in OTHER_STEPS]
    matrix = np.stack(features, axis=1, dtype=np.float64)
    return matrix[:, np.ptp(matrix, axis=0) > 0]


def may_be_rounded(values: Floats) -> bool:
    """Returns whether a column has many distinct values, of which some are round or repeat."""
    sample = values[:: 1 + len(values) // SAMPLE_ROWS]
    distinct = len(np.unique(sample))
    # Few values of a measured column are multiples of 0.001, or of a coarser step, by chance.
    is_round = roundness(sample) >= np.searchsorted(STEPS, 0.001)
    return distinct > FEW_VALUES and bool(distinct < 0.98 * len(sample) or is_round.mean() > 0.02)


def table_rounding(table: pd.DataFrame, source: str) -> NDArray[np.float32] | None:
    """Returns the rounding features of all columns that may be rounded, or None if none is."""
    skipped = {name for run in vector_runs(table) for name in run[VECTOR_ENTRIES:]}
    parts: list[NDArray[np.float32]] = []
    for name in (name for name in table.columns if name not in skipped):
        values = numeric_values(table[name], source, missing=False)
        if len(parts) < MAX_COLUMNS and may_be_rounded(values):
            parts.append(rounding_features(values).astype(np.float32))
    return np.hstack(parts) if parts else None
