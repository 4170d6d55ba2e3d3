"""A model's attack results in a ledger: what one job stores, and how several jobs' are combined."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from infocensor.evaluation.results import AttackResult, Exposure, exposure_attack, most_exposed
from infocensor.evaluation.selection import rank_by_validation, select_headline
from infocensor.support.statistics import wilson_interval

# The paper's two attacks, as the ledger names them.
PAPER_ATTACKS = ("basic", "decensor")

# The summary of one attack job. It lists an `AttackResult` for each attacker under "cells", its
# finalists under "balanced" and "pooled", and an `Exposure` for each class under "exposure".
JobSummary = Mapping[str, Any]


def _gathered(summaries: Iterable[JobSummary], key: str) -> list[dict[str, Any]]:
    return [part for summary in summaries for part in summary.get(key, ())]


def _headline(results: Sequence[AttackResult], test_rows: int) -> AttackResult:
    """Returns the headline attack, or nothing if there were no validation rows to choose on."""
    if not rank_by_validation(results):
        return {}
    best = select_headline(results)
    # A ledger of 0.2.0 holds no intervals.
    low, high = wilson_interval(best["accuracy"], test_rows)
    return {"low": low, "high": high} | best


def paper_columns(results: Sequence[AttackResult]) -> dict[str, Any]:
    """Returns the best test accuracy over each attack's settings, as the paper reports it.

    Beside each stands the accuracy of the setting that the validation rows choose, and then the
    best test accuracy of all attackers.
    """
    columns: dict[str, Any] = {}
    for attack in PAPER_ATTACKS:
        settings = [result for result in results if result["attack"] == attack]
        columns[attack] = max((result["accuracy"] for result in settings), default=None)
        if ranked := rank_by_validation(settings):
            columns[f"{attack}_chosen"] = ranked[0]["accuracy"]
    if results:
        strongest = max(results, key=lambda result: result["accuracy"])
        columns |= {"strongest": strongest["accuracy"], "strongest_attack": strongest["attack"]}
    return columns


def headline_columns(results: Sequence[AttackResult], test_rows: int) -> dict[str, Any]:
    """Returns the headline attack on single records."""
    if not results:
        return {}
    if not (best := _headline(results, test_rows)):
        # Without validation rows, as in the paper, only the test rows can choose.
        best = max(results, key=lambda result: result["accuracy"])
        return {"attack": best["accuracy"], "attack_tally": best.get("tally")}
    return {
        "attack": best["accuracy"],
        "attack_tally": best.get("tally"),
        "chosen": best["accuracy"],
        "chosen_attack": best["attack"],
        "chosen_low": best["low"],
        "chosen_high": best["high"],
    }


def person_columns(summaries: Sequence[JobSummary]) -> dict[str, Any]:
    """Returns the headline attack on a person's records together, and the exposure."""
    columns: dict[str, Any] = {}
    if finalists := _gathered(summaries, "pooled"):
        best = select_headline(finalists)
        columns["pooled"] = best["accuracy"]
        columns |= {f"pooled_{key}": best[key] for key in ("low", "high", "attack")}
    # For each class, the job that does best on the validation rows comes last, and so is kept.
    parts = sorted(_gathered(summaries, "exposure"), key=lambda part: part["validation"])
    if by_class := list({part["label"]: Exposure(**part) for part in parts}.values()):
        attack = exposure_attack(by_class)
        columns |= {"exposure": attack.accuracy, "exposure_class": most_exposed(by_class).label}
        columns |= {"exposure_low": attack.low, "exposure_high": attack.high}
    return columns


def refuted_bound(
    summaries: Sequence[JobSummary], bounds: Mapping[str, float | None], test_rows: int
) -> float | None:
    """Returns a certified bound that its attack's whole interval lies above, if there is one.

    `bounds` are by the key of the results that they must hold against.
    """
    for key, bound in bounds.items():
        attack = _headline(_gathered(summaries, key), test_rows)
        if bound is not None and attack.get("low", 0) > bound:
            return bound
    return None
