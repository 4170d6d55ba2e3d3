"""Turns an attribute with ordered classes into one yes-or-no question for each cut between them.

An attacker who reads "40 or over" without fail still gets only a fifth of ten age bands right. So
the bands alone would pass a budget that the two halves do not.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infocensor.attacks.attacker import Logits
from infocensor.data.dataset import Labels

# Plain numbers with fewer classes are mostly codes, whose order means nothing.
MIN_NUMBERED_CLASSES = 5
# If there are more cuts, those nearest to 5%, 10%, …, 95% of the rows are judged.
MAX_CUTS = 19

_NUMBER = r"(?<![\d.])(?:(?<![A-Za-z])-)?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?"
_BELOW = re.compile(r"<|≤|under|below|less|younger|up.to|(?<![a-z])l[te](?![a-z])", re.I)
_ABOVE = re.compile(r">|≥|\+$|-xx|over|above|more|older|(?<![a-z])(g[te]|up$)(?![a-z])", re.I)
_RANGE = re.compile(rf"{_NUMBER}[^\d.,][^\d]*\d|\d, |{_BELOW.pattern}|{_ABOVE.pattern}", re.I)
# The words and signs in which the names of one scale's classes may differ.
_BIN_WORDS = re.compile(
    r"under|below|less|than|up|to|over|above|more|or|and|older|younger|years?|xx|inf|\b[sk]\b|[\W_]",
    re.I,
)


class Cut(NamedTuple):
    """The question whether a row's class is one of the upper ones."""

    name: str
    # For each class, whether it lies above the cut.
    upper: Tensor

    def labels(self, labels: Labels) -> Labels:
        return Labels(self.upper[labels.codes].long(), (f"below {self.name}", self.name))

    def logits(self, logits: Logits) -> Logits:
        """Returns an attacker's logits for the cut, by summing its probabilities on each side."""

        def summed(by_class: Tensor) -> Tensor:
            sides = (by_class[:, side].logsumexp(1) for side in (~self.upper, self.upper))
            return torch.stack(list(sides), 1)

        return Logits(summed(logits.validation), summed(logits.test))


def _other_words(name: str) -> str:
    """Returns what a name holds beside its numbers and the words of a range, such as "age"."""
    return _BIN_WORDS.sub("", re.sub(_NUMBER, " ", name)).casefold()


def _position(name: str) -> tuple[float, ...]:
    """Returns what orders a number, a date or a range such as "30-39" among the others."""
    start, *later = (float(number.replace(",", "")) for number in re.findall(_NUMBER, name))
    if not later and (_BELOW.search(name) or "-inf" in name):
        return start, -1
    if not later and _ABOVE.search(name):
        return start, 1
    return start, 0, *later


def _class_order(classes: Sequence[str]) -> list[int]:
    """Returns the ordered classes' codes, lowest first. One, such as "other", may be left out."""
    numbered = {code: name for code, name in enumerate(classes) if re.search(_NUMBER, name)}
    if not numbered or len(numbered) < len(classes) - 1:
        return []
    # The first and the last class often have words of their own, as in Y_LT15 and Y_GE65.
    with_same_words = max(Counter(map(_other_words, numbered.values())).values())
    if with_same_words < max(len(numbered) - 2, 2):
        return []
    are_ranges = any(_RANGE.search(name) for name in numbered.values())
    if len(numbered) < (3 if are_ranges else MIN_NUMBERED_CLASSES):
        return []
    return sorted(numbered, key=lambda code: _position(numbered[code]))


def _upper_name(lowest: str) -> str:
    """Returns a name for this class together with all above it."""
    numbers = re.findall(_NUMBER, lowest)
    is_plain = len(numbers) <= 2 and not _other_words(lowest)
    return f"{numbers[0]} or more" if is_plain else f"{lowest} and above"


def cuts_of(labels: Labels) -> list[Cut]:
    """Returns the cuts between ordered classes, the most even one first. Others have none."""
    if not (order := _class_order(labels.classes)):
        return []
    counts = labels.codes.bincount(minlength=len(labels.classes)).cpu().numpy()
    below = np.cumsum(counts[order])[:-1] / counts.sum()
    places = np.arange(len(below))
    if len(places) > MAX_CUTS:
        shares = np.arange(1, MAX_CUTS + 1) / (MAX_CUTS + 1)
        places = np.unique(np.abs(below - shares[:, None]).argmin(1))
    cuts = []
    for place in sorted(places, key=lambda place: abs(below[place] - 0.5)):
        upper = torch.zeros(len(labels.classes), dtype=torch.bool)
        upper[order[place + 1 :]] = True
        lowest = labels.classes[order[place + 1]]
        cuts.append(Cut(lowest if place + 2 == len(order) else _upper_name(lowest), upper))
    return cuts
