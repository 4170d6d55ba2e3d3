"""Judging a claim, task by task."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import pandas as pd

LEARNED = ("adversarial", "tiprdc", "vae")
BASELINES = ("standard", *LEARNED)
# Differences within this are taken for noise.
MARGIN = 0.02

Outcome = Literal["reproduced", "not reproduced", "not run"]


class Finding(NamedTuple):
    holds: bool
    evidence: str


class NotRunError(Exception):
    """This task's rows lack something that the claim is about."""


Check = Callable[[pd.DataFrame], Finding]


class BrokenError(Exception):
    """The InfoCensor models that the claim is about collapsed or diverged, so it fails."""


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


def working(rows: pd.DataFrame, *methods: str) -> pd.DataFrame:
    """The first row of each of these methods, by name. None of them may be absent or broken."""
    own = rows.drop_duplicates("method").set_index("method")
    if not set(methods) <= set(own.index):
        raise NotRunError
    broken = {name for name in methods if own["status"][name] != "ok"}
    if broken:
        # Beating a rival that broke shows nothing either way.
        raise NotRunError if broken <= set(BASELINES) else BrokenError
    return own.loc[list(methods)]


def judge(claim: Claim, data: Mapping[str, pd.DataFrame]) -> Verdict:
    findings = {}
    for task, rows in (
        data[claim.source].groupby("task", sort=False) if claim.source in data else ()
    ):
        try:
            findings[str(task)] = claim.check(rows)
        except NotRunError:
            continue
        except BrokenError:
            findings[str(task)] = Finding(False, "the model collapsed or diverged")
    return Verdict(claim, findings)
