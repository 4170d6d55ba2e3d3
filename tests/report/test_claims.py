"""Each verdict must be able to go both ways."""

import math

import pandas as pd
import pytest

from infocensor.report.claims import TABLE_CLAIMS, check_claim
from infocensor.report.figure_claims import FIGURE_CLAIMS
from infocensor.report.figures.frontier import leak_at

CLAIMS = (*TABLE_CLAIMS, *FIGURE_CLAIMS)


def frame(columns, *rows):
    table = pd.DataFrame(rows, columns=columns.split())
    return table.assign(task="t", variant="", status="ok", majority=0.5)


def table(accuracy, attack, information, others, only_izs, only_iys):
    rows = frame(
        "method accuracy basic mi_prediction paper_basic",
        ("standard", 0.9, 0.8, 0.2, 0.8),
        *((name, 0.9, others, 0.2, 0.7) for name in ("adversarial", "tiprdc", "vae")),
        ("infocensor", accuracy, attack, information, 0.55),
        ("multi", accuracy, attack, information, 0.55),
        ("only_izs", 0.9, *only_izs, 0.55),
        ("only_iys", 0.9, *only_iys, 0.6),
    )
    gain = 0.01 if others < 0.75 else -0.01
    return rows.assign(decensor=rows["basic"] + gain, paper_decensor=rows["paper_basic"])


def world(kind):
    """Results in which every claim is true (1), or every claim false (-1)."""
    if kind == 1:
        tables = table(0.89, 0.55, 0.1, 0.7, (0.55, 0.15), (0.7, 0.1))
    else:
        tables = table(0.8, 0.79, 0.3, 0.8, (0.85, 0.1), (0.8, 0.15))
    sweep = "method value accuracy strongest mi_prediction"

    def curve(name, slope):
        return [(name, value, *[0.6 + 0.05 * slope * value] * 3) for value in (0, 1)]

    steps = [(x, 0.5 + 0.1 * kind * x, 0.5 + 0.45 * kind) for x in range(4)]
    return dict.fromkeys(("table1", "table2", "table3", "table4"), tables) | {
        "frontier": frame(
            "method accuracy strongest certified",
            ("default", 0.85, 0.6, 0.62),
            ("vae", 0.9, 0.8, math.nan),
            ("vae", 0.8, 0.5 + 0.15 * kind, math.nan),
        ).assign(swept_method=["infocensor", "vae", "vae"]),
        "figure3": frame(
            "method attribute_neighbours label_neighbours label_majority",
            ("standard", 0.8, 0.9, 0.5),
            ("infocensor", 0.5, 0.7 + 0.1 * kind, 0.5),
        ),
        "figure4": frame("method low high", ("standard", 0, 1), ("infocensor", 0, 2 + kind)),
        "figure5": frame("information strongest accuracy_bound", *steps),
        "figure6": frame("mi_prediction avg_spd disparity_bound", *steps).assign(
            largest_disparity=0.5
        ),
        "figure7": frame(sweep, *curve("vary_lambda", -kind), *curve("vary_kappa", -kind)),
        "figure8": frame(sweep, *curve("infocensor", kind)),
        "figure9": frame(sweep, *curve("standard", 1), *curve("infocensor", 1 - kind)),
    }


@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim.statement)
def test_a_verdict_follows_the_data(claim):
    outcomes = [check_claim(claim, data).outcome for data in (world(1), world(-1), {})]
    assert outcomes == ["reproduced", "not reproduced", "not run"]


@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim.statement)
def test_collapsed_models_reproduce_nothing(claim):
    rows = world(1)[claim.source].assign(status="collapsed")
    about_baselines = "baselines hide" in claim.statement or "De-censoring" in claim.statement
    outcome = check_claim(claim, {claim.source: rows}).outcome
    assert outcome == ("not run" if about_baselines else "not reproduced")


def test_a_baseline_that_broke_or_was_not_swept_far_enough_is_not_beaten():
    data = world(1)
    data["table1"].loc[data["table1"]["method"] == "vae", "status"] = "diverged"
    data["frontier"] = data["frontier"][:2]
    assert check_claim(TABLE_CLAIMS[0], data).outcome == "not run"
    assert check_claim(FIGURE_CLAIMS[0], data).outcome == "not run"


def test_a_joint_model_must_hide_something():
    rows = world(1)["table3"].assign(basic=0.8, decensor=0.8)
    (claim,) = (claim for claim in CLAIMS if claim.source == "table3")
    assert check_claim(claim, {"table3": rows}).outcome == "not reproduced"


def test_one_failing_task_fails_the_claim():
    good = world(1)["table1"]
    mixed = pd.concat([good, world(-1)["table1"].assign(task="other")])
    verdict = check_claim(TABLE_CLAIMS[0], {"table1": mixed})
    assert [found.holds for found in verdict.findings.values()] == [True, False]
    assert verdict.outcome == "not reproduced"


def test_a_claim_about_methods_that_did_not_run_is_reported_as_not_run():
    rows = world(1)["table1"]
    assert (
        check_claim(TABLE_CLAIMS[0], {"table1": rows[rows["method"] != "vae"]}).outcome == "not run"
    )


def test_a_curve_is_read_between_its_working_models_and_never_beyond_them():
    curve = frame("accuracy strongest", (0.9, 0.8), (0.85, 0.9), (0.8, 0.6), (0.79, 0.0))
    curve.loc[3, "status"] = "collapsed"
    assert leak_at(curve, 0.85) == pytest.approx(0.7)
    assert leak_at(curve, 0.5) == 0.6
    assert math.isnan(leak_at(curve, 0.91))
