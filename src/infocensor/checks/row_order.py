"""Detects when a row's position in a table, or the shard that it is in, leaks an attribute."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from infocensor.checks.issue import Issue, error
from infocensor.tables.frames import fold
from infocensor.tables.labels import MANY_CLASSES, label_keys
from infocensor.tables.proxies import FALSE_ALARM

SAMPLE_ROWS = 100_000
# A part of the rows leaks an attribute if the total variation distance between its class
# distribution and that of the other rows exceeds this.
MAX_DISTANCE = 0.25
# The rows are cut into each of these numbers of consecutive blocks, which are then compared.
BLOCK_COUNTS = (2, 8, 32)
# With fewer rows, even a sorted order could be chance.
MIN_ROWS = 20


def attribute_columns(frame: pd.DataFrame, attributes: Sequence[str]) -> pd.DataFrame:
    """Returns the attributes that the frame has, under the model's names for them."""
    known = {fold(name): name for name in attributes}
    present = {known[fold(name)]: name for name in frame.columns if fold(name) in known}
    return frame[list(present.values())].set_axis(list(present), axis=1)


def class_codes(values: pd.Series) -> pd.Series:
    """Returns a small integer code for each row that has a class.

    Continuous values are binned into quartiles.
    """
    labels = label_keys(values).dropna()
    if labels.nunique() > MANY_CLASSES:
        numbers = pd.to_numeric(labels, errors="coerce")
        if numbers.notna().mean() > 0.95:
            labels = pd.qcut(numbers.dropna(), 4, labels=False, duplicates="drop").dropna()
    # If there are many classes, some share a code, so that the table of counts stays small.
    return pd.Series(pd.factorize(labels)[0] % MANY_CLASSES, labels.index)


def parts_differ(codes: np.ndarray, parts: np.ndarray, false_alarm: float = FALSE_ALARM) -> bool:
    """Returns whether some part's class distribution differs from that of the other rows.

    The difference must exceed MAX_DISTANCE, and be significant at the level `false_alarm`.
    """
    part_numbers = np.unique(parts, return_inverse=True)[1]
    counts = np.zeros((part_numbers.max(initial=0) + 1, MANY_CLASSES))
    np.add.at(counts, (part_numbers, codes), 1)
    counts = counts[:, counts.any(0)]
    if min(counts.shape) < 2:
        return False
    own, rest = (c / c.sum(1, keepdims=True) for c in (counts, counts.sum(0) - counts))
    is_distant = np.abs(own - rest).sum(1) / 2 > MAX_DISTANCE
    if not is_distant.any():
        return False
    from scipy.stats import chi2, chi2_contingency  # Slow to import.

    # A Bonferroni-adjusted G-test finds one part that stands out. A chi-squared test of the whole
    # table finds many small parts that differ together.
    ratios = np.where(counts > 0, own / (counts.sum(0) / counts.sum()), 1)
    g_test_p = chi2.sf(2 * (counts * np.log(ratios)).sum(1), counts.shape[1] - 1) * len(counts)
    p_values = np.minimum(g_test_p, chi2_contingency(counts).pvalue)
    return bool((is_distant & (p_values < false_alarm)).any())


def _is_ordered(codes: np.ndarray) -> bool:
    """Returns whether the classes are sorted, or differ between consecutive blocks of rows."""
    if len(codes) < MIN_ROWS:
        return False
    false_alarm, counts = FALSE_ALARM / (len(BLOCK_COUNTS) + 1), np.bincount(codes)
    # A class may be too rare to show in a block, yet be sorted to one end. So if each class is one
    # unbroken run, compute the probability that a random order would be like that.
    if np.count_nonzero(np.diff(codes)) < len(counts):
        log_sorted_orders = math.lgamma(len(counts) + 1)
        log_all_orders = math.lgamma(len(codes) + 1) - sum(map(math.lgamma, counts + 1))
        if log_sorted_orders - log_all_orders < math.log(false_alarm):
            return True
    positions = np.arange(len(codes))
    return any(
        parts_differ(codes, positions * blocks // len(codes), false_alarm)
        for blocks in BLOCK_COUNTS
        if len(codes) >= 5 * blocks
    )


class OrderCheck:
    """Samples a table's attributes evenly, chunk by chunk, and then tests their order."""

    def __init__(self, attributes: Sequence[str], source: str) -> None:
        self._attributes, self._source = attributes, source
        self._sample: list[pd.DataFrame] = []
        self._people: list[pd.Series] = []
        self._rows, self._step = 0, 1

    def add(self, frame: pd.DataFrame, people: pd.Series | None) -> None:
        """Adds the next chunk to the sample, and thins the sample to stay within SAMPLE_ROWS."""
        labels = attribute_columns(frame, self._attributes)
        if labels.empty:
            return
        positions = pd.RangeIndex(self._rows, self._rows + len(frame))
        self._rows += len(frame)
        self._sample.append(labels.set_axis(positions)[positions % self._step == 0])
        if people is not None:
            self._people.append(people.set_axis(positions)[positions % self._step == 0])
        while self._rows > SAMPLE_ROWS * self._step:
            self._step *= 2
            self._sample = [part[part.index % self._step == 0] for part in self._sample]
            self._people = [part[part.index % self._step == 0] for part in self._people]

    def issues(self) -> Iterator[Issue]:
        """Yields an error for each attribute that a row's position predicts."""
        if not self._sample:
            return
        sample = pd.concat(self._sample)
        if self._people:
            # The server knows which person each row belongs to, so each person counts only once.
            sample = sample[~pd.concat(self._people).duplicated()]
        for name, values in sample.items():
            if _is_ordered(class_codes(values).to_numpy()):
                yield error(
                    "row_order",
                    f"The rows of {self._source} are ordered by '{name}', and the output keeps "
                    "their order, so a row's position would leak that attribute.",
                    "Shuffle the rows, or write a file with --id, which orders them by their ids. "
                    "To keep this order, pass --accept-leak, or accept_leak=True in Python.",
                )
