"""Detects rows whose place gives an attribute away: their position in a table, or their shard."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.column_checks import FALSE_ALARM
from infocensor.tables.frames import fold
from infocensor.tables.labels import MANY_CLASSES, label_keys

SAMPLE_ROWS = 100_000
# A part leaks an attribute if this share of it would have to change class to be like the rest.
UNLIKE = 0.25
# A table's rows are cut into so many stretches, which are compared with each other.
STRETCHES = (2, 8, 32)
# Fewer rows cannot be told from chance, even if they are sorted.
MIN_ROWS = 20


def attribute_columns(frame: pd.DataFrame, attributes: Sequence[str]) -> pd.DataFrame:
    """Returns the attributes that the frame has, under the model's names for them."""
    known = {fold(name): name for name in attributes}
    present = {known[fold(name)]: name for name in frame.columns if fold(name) in known}
    return frame[list(present.values())].set_axis(list(present), axis=1)


def class_codes(values: pd.Series) -> pd.Series:
    """Returns a small number for the class of each row that has one. Amounts get four classes."""
    labels = label_keys(values).dropna()
    if labels.nunique() > MANY_CLASSES:
        numbers = pd.to_numeric(labels, errors="coerce")
        if numbers.notna().mean() > 0.95:
            labels = pd.qcut(numbers.dropna(), 4, labels=False, duplicates="drop").dropna()
    # Many classes share numbers, so that the table of counts stays small.
    return pd.Series(pd.factorize(labels)[0] % MANY_CLASSES, labels.index)


def parts_differ(codes: np.ndarray, parts: np.ndarray, false_alarm: float = FALSE_ALARM) -> bool:
    """Whether some part's classes differ from those of the others, by much and beyond chance."""
    part_numbers = np.unique(parts, return_inverse=True)[1]
    counts = np.zeros((part_numbers.max(initial=0) + 1, MANY_CLASSES))
    np.add.at(counts, (part_numbers, codes), 1)
    counts = counts[:, counts.any(0)]
    if min(counts.shape) < 2:
        return False
    own, rest = (c / c.sum(1, keepdims=True) for c in (counts, counts.sum(0) - counts))
    if not (unlike := np.abs(own - rest).sum(1) / 2 > UNLIKE).any():
        return False
    from scipy.stats import chi2, chi2_contingency  # Slow to import.

    # One part may stand out, by a G-test, or many small ones together.
    ratios = np.where(counts > 0, own / (counts.sum(0) / counts.sum()), 1)
    alone = chi2.sf(2 * (counts * np.log(ratios)).sum(1), counts.shape[1] - 1) * len(counts)
    return bool((unlike & (np.minimum(alone, chi2_contingency(counts).pvalue) < false_alarm)).any())


def _is_ordered(codes: np.ndarray) -> bool:
    """Whether the classes are sorted, or differ from one stretch of the rows to another."""
    if len(codes) < MIN_ROWS:
        return False
    false_alarm, counts = FALSE_ALARM / (len(STRETCHES) + 1), np.bincount(codes)
    # A class may be too rare to show in a stretch, and still stand at one end.
    if np.count_nonzero(np.diff(codes)) < len(counts):
        sorted_orders = math.lgamma(len(counts) + 1)
        all_orders = math.lgamma(len(codes) + 1) - sum(map(math.lgamma, counts + 1))
        if sorted_orders - all_orders < math.log(false_alarm):
            return True
    positions = np.arange(len(codes))
    return any(
        parts_differ(codes, positions * stretches // len(codes), false_alarm)
        for stretches in STRETCHES
        if len(codes) >= 5 * stretches
    )


class OrderCheck:
    """Keeps an even sample of a table's attributes, piece by piece, and then judges their order."""

    def __init__(self, attributes: Sequence[str], source: str) -> None:
        self._attributes, self._source = attributes, source
        self._sample: list[pd.DataFrame] = []
        self._people: list[pd.Series] = []
        self._rows, self._step = 0, 1

    def add(self, frame: pd.DataFrame, people: pd.Series | None) -> None:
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

    def refuse_if_ordered(self) -> None:
        if not self._sample:
            return
        sample = pd.concat(self._sample)
        if self._people:
            # The server knows whose each row is, so one person's rows are one piece of evidence.
            sample = sample[~pd.concat(self._people).duplicated()]
        for name, values in sample.items():
            if _is_ordered(class_codes(values).to_numpy()):
                raise InputError(
                    f"The rows of {self._source} are ordered by '{name}', and the output keeps "
                    "their order, so a row's position would give it away. Shuffle the rows, or "
                    "write a file with --id, which orders them by their ids. To keep this order, "
                    "pass --accept-leak, or accept_leak=True in Python."
                )
