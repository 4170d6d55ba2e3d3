"""Judging the paper's claims, task by task, and those that its tables make."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import pandas as pd

from infocensor.support.text import percent

LEARNED = ("adversarial", "tiprdc", "vae")
BASELINES = ("standard", *LEARNED)
# Differences within this are taken for noise.
MARGIN = 0.02

Outcome = Literal["reproduced", "not reproduced", "not run"]

# The paper's own largest loss of accuracy is 2.4 points.
MODEST_LOSS = 0.025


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
    by_method = rows.drop_duplicates("method").set_index("method")
    if not set(methods) <= set(by_method.index):
        raise NotRunError
    broken = {name for name in methods if by_method["status"][name] != "ok"}
    if broken:
        # Beating a rival that broke shows nothing either way.
        raise NotRunError if broken <= set(BASELINES) else BrokenError
    return by_method.loc[list(methods)]


def scorer(claim: Claim, data: Mapping[str, pd.DataFrame]) -> Verdict:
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


def _methods(rows: pd.DataFrame, *needed: str) -> pd.DataFrame:
    """These methods' rows by name, with the better of the paper's two attacks as `attack`."""
    models = working(rows, *needed)
    return models.assign(
        attack=models[["basic", "decensor"]].max(axis=1),
        paper_attack=models[["paper_basic", "paper_decensor"]].max(axis=1),
    )


def _leaks_least(rows: pd.DataFrame) -> Finding:
    attack = _methods(rows, "infocensor", *BASELINES)["attack"]
    ours, others = attack["infocensor"], attack.drop("infocensor").min()
    return Finding(ours <= others - MARGIN, f"{percent(ours)}% against {percent(others)}%")


def _costs_little(rows: pd.DataFrame) -> Finding:
    ours, standard = _methods(rows, "infocensor", "standard")["accuracy"]
    return Finding(ours >= standard - MODEST_LOSS, f"{percent(ours)}% against {percent(standard)}%")


def _matches_paper(rows: pd.DataFrame) -> Finding:
    ours, theirs = _methods(rows, "infocensor")[["attack", "paper_attack"]].iloc[0]
    if pd.isna(theirs):
        raise NotRunError
    return Finding(ours <= theirs + MARGIN, f"{percent(ours)}% against {percent(theirs)}%")


def _baselines_match_paper(rows: pd.DataFrame) -> Finding:
    attacks = _methods(rows, *BASELINES)[["attack", "paper_attack"]]
    if attacks["paper_attack"].isna().any():
        raise NotRunError
    hidden = (attacks.iloc[0] - attacks).drop("standard")
    evidence = ", ".join(f"{n} {percent(a)} ({percent(b)})" for n, a, b in hidden.itertuples())
    return Finding(bool((hidden["attack"] >= hidden["paper_attack"] - MARGIN).all()), evidence)


def _is_fairest(rows: pd.DataFrame) -> Finding:
    information = _methods(rows, "infocensor", *BASELINES)["mi_prediction"]
    if information.isna().all():
        raise NotRunError
    ours, others = information["infocensor"], information.drop("infocensor").min()
    return Finding(ours < others, f"{ours:.2g} against {others:.2g}")


def _decensoring_wins(rows: pd.DataFrame) -> Finding:
    models = _methods(rows, *BASELINES)
    wins = int((models["decensor"] > models["basic"]).sum())
    return Finding(wins > len(models) / 2, f"on {wins} of {len(models)}")


def _alone(column: str, winner: str, loser: str, margin: float = 0.0) -> Check:
    def check(rows: pd.DataFrame) -> Finding:
        lower, higher = _methods(rows, winner, loser)[column]
        if column == "mi_prediction" and rows[column].isna().all():
            raise NotRunError
        pair = [percent(v) + "%" if column == "attack" else f"{v:.2g}" for v in (lower, higher)]
        return Finding(lower < higher - margin, " against ".join(pair))

    return check


def _hides_all_at_once(rows: pd.DataFrame) -> Finding:
    models = _methods(rows, "multi", "infocensor", "standard")
    (joint, single, undefended), (accuracy, _, standard) = models["attack"], models["accuracy"]
    return Finding(
        joint <= min(single + MARGIN, undefended - MARGIN) and accuracy >= standard - MODEST_LOSS,
        f"attack {percent(joint)}% against {percent(single)}%, "
        f"accuracy {percent(accuracy)}% against {percent(standard)}%",
    )


_LEAST = "Its better attack is 2 points or more under that on each of the four baselines."

TABLE_CLAIMS = (
    Claim("table1", "InfoCensor leaks much less than the baselines", _LEAST, _leaks_least),
    Claim(
        "table1",
        "It costs little accuracy",
        "It is within 2.5 points of standard training.",
        _costs_little,
    ),
    Claim(
        "table1",
        "It leaks as little as the paper reports",
        "Its better attack is at most 2 points over the paper's.",
        _matches_paper,
    ),
    Claim(
        "table1",
        "The learned baselines hide as much as the paper reports",
        "The points by which each lowers the attack are at most 2 under the paper's, in brackets.",
        _baselines_match_paper,
    ),
    Claim(
        "table1",
        "InfoCensor's predictions are the fairest",
        "Its I(ŷ;s) is under that of each of the four baselines.",
        _is_fairest,
    ),
    Claim(
        "table1",
        "De-censoring usually beats the basic attack on deterministic encoders",
        "It wins on most of the four baselines.",
        _decensoring_wins,
    ),
    Claim(
        "table2",
        "I(z;s) is the term that resists attacks",
        "Alone, it leaves a lower attack than I(ŷ;s) alone.",
        _alone("attack", "only_izs", "only_iys"),
    ),
    Claim(
        "table2",
        "I(ŷ;s) is the term that lowers disparity",
        "Alone, it leaves a lower I(ŷ;s) than I(z;s) alone.",
        _alone("mi_prediction", "only_iys", "only_izs"),
    ),
    Claim(
        "table2",
        "I(ŷ;s) alone also helps against attacks",
        "The attack is more than 2 points under that on standard training.",
        _alone("attack", "only_iys", "standard", MARGIN),
    ),
    Claim(
        "table3",
        "One model can hide two attributes",
        "The attack is within 2 points of that on a model for the one attribute, and 2 or more "
        "under that on standard training. The accuracy is within 2.5 of standard training's.",
        _hides_all_at_once,
    ),
    Claim("table4", "InfoCensor also leaks least on unseen rows", _LEAST, _leaks_least),
)
