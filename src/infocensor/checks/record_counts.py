"""Detects people with far more records than a model's audit covered."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from infocensor.checks.issue import Issue, warning

# A person has far more records if they have over this many times the audited number.
FAR_MORE = 2
# Counting stops at this many people, so that memory stays bounded.
MAX_PEOPLE = 200_000


class RecordCountCheck:
    """Counts each person's records, chunk by chunk."""

    def __init__(self, audited_records: int | None) -> None:
        self._audited, self._counts = audited_records, Counter[str]()

    def add(self, people: pd.Series | None) -> None:
        if people is None or self._audited is None:
            return
        ids = people.dropna().tolist()
        is_full = len(self._counts) >= MAX_PEOPLE
        self._counts.update(filter(self._counts.__contains__, ids) if is_full else ids)

    def issues(self) -> Iterator[Issue]:
        """Yields a warning if anyone has far more records than were audited."""
        if self._audited is None:
            return
        if many := [count for count in self._counts.values() if count > FAR_MORE * self._audited]:
            who = "One person has" if len(many) == 1 else f"{len(many):,} people have up to"
            yield warning(
                "more_records_than_audited",
                f"{who} {max(many):,} records, but the model's audit covers only "
                f"{self._audited:,} of a person. More records leak more.",
                "Audit the model with --group, on people who have that many.",
            )
