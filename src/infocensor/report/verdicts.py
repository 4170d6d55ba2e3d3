"""Judging a claim, task by task."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import pandas as pd

Outcome = Literal["reproduced", "not reproduced", "not run"]


class Finding(NamedTuple):
    holds: bool
    evidence: str


class NotRunError(Exception):
    """This task's rows lack something that the claim is about."""


Check = Callable[[pd.DataFrame], Finding]


class Claim(NamedTuple):
    # The table or figure whose data decides it.
    source: str
    statement: str
    rule: str
    check: Check


class Verdict(NamedTuple):
    claim: Claim
    findings: dict[str, Finding]

    @property
    def outcome(self) -> Outcome:
        """A claim is reproduced only if it holds on every task where it could be checked."""
        if not self.findings:
            return "not run"
        return "reproduced" if all(f.holds for f in self.findings.values()) else "not reproduced"


def judge(claim: Claim, data: Mapping[str, pd.DataFrame]) -> Verdict:
    findings = {}
    for task, rows in (
        data[claim.source].groupby("task", sort=False) if claim.source in data else ()
    ):
        try:
            findings[str(task)] = claim.check(rows)
        except NotRunError:
            continue
    return Verdict(claim, findings)
