"""Detects an attribute that holds several tags in one text, such as "asthma;diabetes".

Each combination of tags would become a class. The exact combination is hard to guess even when one
tag is easy to read, so an audit of those classes could pass in spite of a leak.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.values import is_number

# A comma before three digits separates thousands. The last pattern is for NumPy's ['a' 'b'].
_SEPARATORS = (";", r"\|", r",(?!\d{3}\b)", "/", r"\+", "&", r"(?<=['\"])\s+(?=['\"])")
_BRACKETS_AND_QUOTES = " []{}()'\""
MAX_LABELS = 5000


def _combination_of_tags(labels: Sequence[str], separator: str) -> str | None:
    """Returns a label whose parts each occur in other labels too, and not in one fixed role.

    That leaves out "Portland, OR" beside "Salem, OR", and intervals such as "(18, 30]".
    """
    parts_of = {}
    for label in labels:
        pieces = [label] if is_number(label) else re.split(separator, label.casefold())
        stripped = (piece.strip(_BRACKETS_AND_QUOTES) for piece in pieces)
        parts_of[label] = [part for part in stripped if part]
    roles = defaultdict(list)
    for parts in parts_of.values():
        for position, part in enumerate(parts):
            # The end of one interval is the start of the next.
            roles[part].append((len(parts), 0 if is_number(part) else position))
    for label, parts in parts_of.items():
        recurring = len(set(parts)) > 1 and all(len(roles[part]) > 1 for part in parts)
        if recurring and any(len(set(roles[part])) > 1 for part in parts):
            return label
    return None


def refuse_joined_tags(labels: pd.Series, source: str) -> None:
    """Refuses an attribute whose cells join several tags."""
    distinct = list(labels.value_counts().index[:MAX_LABELS])
    for separator in _SEPARATORS:
        if example := _combination_of_tags(distinct, separator):
            raise InputError(
                f"{source}: '{labels.name}' holds several tags in a cell, as in '{example[:60]}'. "
                "One tag can leak although the combination does not. Give each tag a column that "
                "says yes or no, as pandas' str.get_dummies does, and name those as sensitive. If "
                "each text is one class, rename the classes without that separator."
            )
