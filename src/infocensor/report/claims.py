"""Checking the paper's claims task by task, and the claims that it makes about its tables."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import pandas as pd

from infocensor.support.text import percent

LEARNED = ("adversarial", "tiprdc", "vae")
BASELINES = ("standard", *LEARNED)
# Smaller differences in accuracy than this are treated as noise.
MARGIN = 0.02

Outcome = Literal["reproduced", "not reproduced", "not run"]

# The paper's own largest loss of accuracy is 2.4 points.
MODEST_LOSS = 0.025


class Finding(NamedTuple):
    """Whether a claim holds on one task, and the numbers that show it."""

    holds: bool
    evidence: str


class NotRunError(Exception):
    """The claim cannot be checked on this task, because a model or metric is missing."""


Check = Callable[[pd.DataFrame], Finding]


class ModelFailedError(Exception):
    """The InfoCensor models that the claim is about collapsed or diverged, so it fails."""


class Claim(NamedTuple):
    """A claim of the paper, the rule that decides it in words, and that rule as a function."""

    # The table or figure whose data decides it.
    source: str
    statement: str
    rule: str
    check: Check


class Verdict(NamedTuple):
    """A claim, and its finding on each task where it could be checked."""

    claim: Claim
    findings: dict[str, Finding]

    @property
    def outcome(self) -> Outcome:
        """The overall result: reproduced only if the claim holds on every task that was checked."""
        if not self.findings:
            return "not run"
        return "reproduced" if all(f.holds for f in self.findings.values()) else "not reproduced"


def working_models(rows: pd.DataFrame, *methods: str) -> pd.DataFrame:
    """Returns the first row of each of these methods, indexed by method.

    Raises NotRunError if one is missing, or if only baselines collapsed or diverged. Raises
    ModelFailedError if another method did.
    """
    by_method = rows.drop_duplicates("method").set_index("method")
    if not set(methods) <= set(by_method.index):
        raise NotRunError
    failed = {name for name in methods if by_method["status"][name] != "ok"}
    if failed:
        # A baseline that failed to train is no evidence for or against a claim.
        raise NotRunError if failed <= set(BASELINES) else ModelFailedError
    return by_method.loc[list(methods)]


def check_claim(claim: Claim, data: Mapping[str, pd.DataFrame]) -> Verdict:
    """Checks a claim on each task in `data`, which holds the tables and figures' data by name."""
    if claim.source not in data:
        return Verdict(claim, {})
    findings = {}
    for task, rows in data[claim.source].groupby("task", sort=False):
        try:
            findings[str(task)] = claim.check(rows)
        except NotRunError:
            continue
        except ModelFailedError:
            findings[str(task)] = Finding(False, "the model is of no use")
    return Verdict(claim, findings)


def _with_best_attack(rows: pd.DataFrame, *needed: str) -> pd.DataFrame:
    """Returns these methods' rows, with the better of the paper's two attacks as `attack`."""
    models = working_models(rows, *needed)
    return models.assign(
        attack=models[["basic", "decensor"]].max(axis=1),
        paper_attack=models[["paper_basic", "paper_decensor"]].max(axis=1),
    )


def _leaks_least(rows: pd.DataFrame) -> Finding:
    attack = _with_best_attack(rows, "infocensor", *BASELINES)["attack"]
    ours, others = attack["infocensor"], attack.drop("infocensor").min()
    return Finding(ours <= others - MARGIN, f"{percent(ours)}% against {percent(others)}%")


def _costs_little(rows: pd.DataFrame) -> Finding:
    ours, standard = _with_best_attack(rows, "infocensor", "standard")["accuracy"]
    return Finding(ours >= standard - MODEST_LOSS, f"{percent(ours)}% against {percent(standard)}%")


def _matches_paper(rows: pd.DataFrame) -> Finding:
    ours, published = _with_best_attack(rows, "infocensor")[["attack", "paper_attack"]].iloc[0]
    if pd.isna(published):
        raise NotRunError
    return Finding(ours <= published + MARGIN, f"{percent(ours)}% against {percent(published)}%")


def _baselines_match_paper(rows: pd.DataFrame) -> Finding:
    attacks = _with_best_attack(rows, *BASELINES)[["attack", "paper_attack"]]
    if attacks["paper_attack"].isna().any():
        raise NotRunError
    # The first row is `standard`, so this is how far each baseline lowers the attack.
    reductions = (attacks.iloc[0] - attacks).drop("standard")
    evidence = ", ".join(f"{n} {percent(a)} ({percent(b)})" for n, a, b in reductions.itertuples())
    return Finding(
        bool((reductions["attack"] >= reductions["paper_attack"] - MARGIN).all()), evidence
    )


def _is_fairest(rows: pd.DataFrame) -> Finding:
    information = _with_best_attack(rows, "infocensor", *BASELINES)["mi_prediction"]
    if information.isna().all():
        raise NotRunError
    ours, others = information["infocensor"], information.drop("infocensor").min()
    return Finding(ours < others, f"{ours:.2g} against {others:.2g}")


def _decensoring_wins(rows: pd.DataFrame) -> Finding:
    models = _with_best_attack(rows, *BASELINES)
    wins = int((models["decensor"] > models["basic"]).sum())
    return Finding(wins > len(models) / 2, f"on {wins} of {len(models)}")


def _is_lower(column: str, winner: str, loser: str, margin: float = 0.0) -> Check:
    """Returns a check that `winner` has a lower `column` than `loser`, by more than `margin`."""

    def check(rows: pd.DataFrame) -> Finding:
        lower, higher = _with_best_attack(rows, winner, loser)[column]
        if column == "mi_prediction" and rows[column].isna().all():
            raise NotRunError
        pair = [percent(v) + "%" if column == "attack" else f"{v:.2g}" for v in (lower, higher)]
        return Finding(lower < higher - margin, " against ".join(pair))

    return check


def _hides_all_at_once(rows: pd.DataFrame) -> Finding:
    models = _with_best_attack(rows, "multi", "infocensor", "standard")
    joint, single, undefended = models["attack"]
    accuracy, _, standard = models["accuracy"]
    return Finding(
        joint <= min(single + MARGIN, undefended - MARGIN) and accuracy >= standard - MODEST_LOSS,
        f"attack {percent(joint)}% against {percent(single)}%, "
        f"accuracy {percent(accuracy)}% against {percent(standard)}%",
    )


_LEAKS_LEAST_RULE = (
    "The stronger of the paper's two attacks scores at least 2 points lower on InfoCensor than on "
    "each of standard, adversarial, tiprdc and vae."
)

TABLE_CLAIMS = (
    Claim(
        "table1", "InfoCensor leaks much less than the baselines", _LEAKS_LEAST_RULE, _leaks_least
    ),
    Claim(
        "table1",
        "It costs little accuracy",
        "It is within 2.5 points of standard training.",
        _costs_little,
    ),
    Claim(
        "table1",
        "It leaks as little as the paper reports",
        "The stronger of the two attacks scores at most 2 points more than in the paper.",
        _matches_paper,
    ),
    Claim(
        "table1",
        "The learned baselines hide as much as the paper reports",
        "Each lowers the attack by at least the paper's amount, which is in brackets, "
        "less 2 points.",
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
        _is_lower("attack", "only_izs", "only_iys"),
    ),
    Claim(
        "table2",
        "I(ŷ;s) is the term that lowers disparity",
        "Alone, it leaves a lower I(ŷ;s) than I(z;s) alone.",
        _is_lower("mi_prediction", "only_iys", "only_izs"),
    ),
    Claim(
        "table2",
        "I(ŷ;s) alone also helps against attacks",
        "The attack is more than 2 points under that on standard training.",
        _is_lower("attack", "only_iys", "standard", MARGIN),
    ),
    Claim(
        "table3",
        "One model can hide two attributes",
        "The attack is within 2 points of that on a model for the one attribute, and 2 or more "
        "under that on standard training. The accuracy is within 2.5 of standard training's.",
        _hides_all_at_once,
    ),
    Claim("table4", "InfoCensor also leaks least on unseen rows", _LEAKS_LEAST_RULE, _leaks_least),
)
