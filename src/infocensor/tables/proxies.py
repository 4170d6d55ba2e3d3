"""Finds the columns that would leak an attribute if they were sent as ids."""

import warnings

import numpy as np
import pandas as pd

from infocensor.tables.selection import Selection
from infocensor.tables.spare_columns import (
    END_CHARACTERS,
    cell_ends,
    sample_rows,
    scalar_columns,
)

# The test for a proxy uses at most this many people.
SAMPLE_PEOPLE = 3000
# Without a group, a column counts as people's ids if it has this many values, each of one class.
MIN_IDS = 20
# An id column is shared if over the first fraction of its repeated values belong to several people.
# That matters once over the second fraction of the rows would get another person's exact release.
SHARED_IDS, EQUAL_RELEASES = 0.1, 0.01
# The test for a proxy covers this many classes, with this family-wise false positive rate.
COMMONEST_CLASSES, FALSE_ALARM = 20, 1e-6


def _spelling_features(cells: pd.Series) -> np.ndarray:
    """Returns the features through which an id can leak: its rank, length and characters."""
    ranks = [pd.to_numeric(cells, errors="coerce").rank().fillna(0), cells.rank(), cells.str.len()]
    heads = cells.str[:END_CHARACTERS].str.ljust(END_CHARACTERS)
    tails = cells.str[-END_CHARACTERS:].str.rjust(END_CHARACTERS)
    characters = (heads + tails).to_numpy(f"U{2 * END_CHARACTERS}")[:, None].view(np.uint32)
    features = np.column_stack([np.array(ranks).T, characters])
    return features[:, np.ptp(features, axis=0) > 0]


def predicts_label(cells: pd.Series, labels: pd.Series, people: pd.Series | None) -> bool:
    """Returns whether a random forest predicts the label from the cell alone, for unseen people.

    For each common class, a Mann-Whitney test on the out-of-bag probabilities decides, with a
    Bonferroni correction over the classes.
    """
    from scipy.stats import mannwhitneyu
    from sklearn.ensemble import RandomForestClassifier  # Slow to import.

    if people is None:
        by_value = labels.groupby(cells)
        are_ids = by_value.ngroups >= MIN_IDS and (by_value.transform("nunique") == 1).mean() > 0.9
        people = cells if are_ids else labels.index.to_series()
    # With one row for each person, an out-of-bag row belongs to a person whom the tree never saw.
    rows = labels.index[~people.duplicated()][:SAMPLE_PEOPLE]
    common = labels[rows].value_counts().index[:COMMONEST_CLASSES]
    features, codes = _spelling_features(cells[rows]), common.get_indexer(pd.Index(labels[rows]))
    if len(common) < 2 or not features.size:
        return False
    forest = RandomForestClassifier(
        24, min_samples_leaf=3, max_features=0.5, oob_score=True, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        probabilities = forest.fit(features, codes).oob_decision_function_.T
    return any(
        mannwhitneyu(scores[codes == code], scores[codes != code], alternative="greater").pvalue
        < FALSE_ALARM / len(common)
        for code, scores in zip(forest.classes_, probabilities, strict=True)
    )


def is_shared_id(
    cells: pd.Series, inputs: pd.Series, labels: pd.Series, people: pd.Series | None
) -> bool:
    """Returns whether different people often have both the same id and the same inputs.

    If the noise is keyed by that id, those people send identical releases.
    """
    by_id = (labels if people is None else people).groupby(cells)
    repeated = by_id.size() > 1
    if not repeated.any() or (by_id.nunique()[repeated] > 1).mean() <= SHARED_IDS:
        return False
    rows = pd.DataFrame({"id": cells, "inputs": inputs})
    if people is not None:
        rows = rows[~rows.assign(person=people).duplicated()]
    return bool(rows.duplicated().sum() > EQUAL_RELEASES * len(cells))


def proxy_columns(columns: pd.DataFrame, selection: Selection) -> dict[str, str]:
    """Returns the columns that would leak an attribute if they were sent as ids.

    Each is mapped to the first attribute that it leaks. Entries of vectors are skipped, since they
    cannot be ids.
    """
    names = scalar_columns(columns)
    if not names:
        return {}
    proxies, sample = dict[str, str](), sample_rows(selection)
    numbers = pd.Series(selection.group_numbers(), selection.rest.index)
    hashes = pd.util.hash_pandas_object(selection.rest.loc[sample], index=False)
    for attribute, column in selection.sensitive.items():
        labels = column[sample].dropna()
        people = None if selection.groups is None else numbers[labels.index]
        inputs = hashes[labels.index]
        for name in (name for name in names if name not in proxies):
            cells = cell_ends(columns[name].reindex(labels.index))
            if is_shared_id(cells, inputs, labels, people) or predicts_label(cells, labels, people):
                proxies[name] = attribute
    return proxies
