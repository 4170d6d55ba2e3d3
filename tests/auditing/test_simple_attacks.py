"""The gate does not pass what a simple attacker infers. These tests use the shipped attackers."""

import numpy as np
import pandas as pd
import pytest
import torch
from generated import labels
from harness import cli
from sklearn.linear_model import LogisticRegression

import infocensor
from infocensor.attacks.attacker import Case
from infocensor.attacks.classical import run_attackers
from infocensor.auditing.render import audit_html, audit_text
from infocensor.data.dataset import AttackRows, Labels
from infocensor.evaluation.cuts import cuts_of
from infocensor.models.release import Release
from infocensor.tables.labels import sort_classes


def wide(rng, rows, dimension, signal):
    secret = rng.integers(2, size=rows)
    direction = rng.normal(size=dimension) / dimension**0.5
    vectors = rng.normal(size=(rows, dimension)) + signal * np.outer(2 * secret - 1, direction)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f4"), secret


@pytest.mark.parametrize("scales", ["equal", "unequal", "many faint columns"])
def test_the_linear_attacker_matches_logistic_regression_where_whitening_fails(scales):
    rng, gaps = np.random.default_rng(0), []
    rows = AttackRows(*torch.arange(3500).split([400, 100, 3000]))
    for _ in range(3):
        vectors, secret = wide(rng, 3500, 384, 0.9)
        plain = (
            LogisticRegression().fit(vectors[:500], secret[:500]).score(vectors[500:], secret[500:])
        )
        if scales == "unequal":
            vectors *= rng.lognormal(0, 3, 384).astype("f4")
        elif scales == "many faint columns":
            vectors = np.hstack([vectors, 1e-3 * rng.normal(size=(3500, 800)).astype("f4")])
        case = Case(Release(torch.from_numpy(vectors)), labels(secret), rows, 0)
        (logits,) = run_attackers(case, ["linear"]).values()
        gaps.append((logits.test.argmax(1).numpy() == secret[500:]).mean() - plain)
        assert plain > 0.66
    assert np.mean(gaps) > -0.025


def test_a_high_dimensional_table_that_leaks_to_logistic_regression_does_not_pass():
    vectors, secret = wide(np.random.default_rng(1), 1000, 560, 0.9)
    audit = infocensor.audit(vectors, secret, budget=12)
    assert audit.exit_code != 0
    assert audit.attributes["sensitive"].best_attack.accuracy > 0.65


ROUNDINGS = {
    "hundreds": lambda rng, marked: np.where(
        marked, (v := rng.lognormal(10, 0.6, len(marked))).round(-2), v.round()
    ),
    "fives": lambda rng, marked: np.where(
        marked, 5 * ((v := rng.uniform(100, 900, len(marked))) // 5), v // 1
    ),
    "halves, in single precision": lambda rng, marked: np.where(
        marked, (2 * (v := rng.normal(70, 12, len(marked)))).round() / 2, v.round(2)
    ).astype("f4"),
    "prices": lambda rng, marked: (
        rng.integers(900, size=len(marked))
        + np.where(marked, 99, rng.integers(100, size=len(marked))) / 100
    ),
    "midnight": lambda rng, marked: (
        (v := rng.integers(1.6e9, 1.7e9, len(marked))) - marked * (v % 86_400)
    ),
    "default values": lambda rng, marked: np.where(
        marked, rng.choice(rng.normal(size=100), len(marked)), rng.normal(size=len(marked))
    ),
}


@pytest.mark.usefixtures("narrow_attackers")
@pytest.mark.parametrize("kind", ROUNDINGS)
def test_rounding_and_heaping_leak_and_pass_if_all_groups_do_it_alike(kind):
    rng = np.random.default_rng(0)
    secret = rng.integers(2, size=1200)
    table = pd.DataFrame({"noise": rng.normal(size=1200), "s": secret})
    marked = rng.random(1200) < np.where(secret, 0.9, 0.1)
    options = {"budget": 15, "equal_rows": "people"}
    audit = infocensor.audit(table.assign(x=ROUNDINGS[kind](rng, marked)), "s", **options)
    assert audit.exit_code == 1
    assert audit.attributes["s"].best_attack.name in ("rounding", "combined")
    harmless = table.assign(x=ROUNDINGS[kind](rng, rng.permutation(marked)))
    assert infocensor.audit(harmless, "s", **options).exit_code == 0


@pytest.mark.usefixtures("narrow_attackers")
def test_the_output_names_the_audited_columns_and_one_that_explains_the_leak(tmp_path):
    rng = np.random.default_rng(0)
    vectors, secret = wide(rng, 600, 16, 0)
    table = pd.DataFrame({"e": list(vectors), "page": rng.integers(9, size=600), "s": secret})
    table.assign(weight=np.where(secret, 0.8, 1.3)).to_parquet(tmp_path / "t.parquet")
    printed = cli("audit", tmp_path / "t.parquet", "--sensitive", "s").stdout
    assert "Columns audited: e_0 to e_15, page, weight." in printed
    assert "The column 'weight' alone predicts it with 100.0%" in printed
    assert "'page'" not in printed
    vectors[:, 0] += secret
    assert not infocensor.audit(table.assign(e=list(vectors)), "s").warnings


@pytest.mark.parametrize(
    ("ordered", "cuts"),
    [
        (["under 30", "30 to under 50", "50 or more"], ["30 or more", "50 or more"]),
        (["under -5", "-5 to under 0.5", "0.5 or more"], ["-5 or more", "0.5 or more"]),
        (["<18", "18-24", "25-34", "65+"], ["18 or more", "25 or more", "65+"]),
        (["(-inf, 9.5]", "(9.5, 30.0]", "(30.0, inf]"], ["9.5 or more", "(30.0, inf]"]),
        (["<$5,000", "$5,000-$9,999", "$10,000+"], ["5,000 or more", "$10,000+"]),
        (["8", "9", "10", "11", "12"], ["9 or more", "10 or more", "11 or more", "12"]),
        (["Age 18-22", "Age 23-27", "Age 28+"], ["Age 23-27 and above", "Age 28+"]),
        (["AGE_9_17", "AGE_18_24", "AGE_25_UP"], ["AGE_18_24 and above", "AGE_25_UP"]),
        (
            ["Y_LT15", "Y15-24", "Y25-64", "Y_GE65"],
            ["Y15-24 and above", "Y25-64 and above", "Y_GE65"],
        ),
        (["1. 18-22", "2. 23-27", "3. 28-32"], ["2. 23-27 and above", "3. 28-32"]),
        (["1950-01-01", "1950-07-01", "1951-01-01"], ["1950-07-01 and above", "1951-01-01"]),
        (
            ["D7", "D8", "D9", "D10", "D11"],
            ["D8 and above", "D9 and above", "D10 and above", "D11"],
        ),
        (["B12", "H5", "K2", "C19", "M3"], []),
        (["0", "1", "2", "3"], []),
        (["type 1", "type 2", "type 3"], []),
        (["under 40", "40 or more"], []),
    ],
)
def test_cuts_lie_between_classes_whose_names_are_ordered(ordered, cuts):
    classes = sort_classes(ordered)
    found = {cut.name: cut.upper for cut in cuts_of(Labels(torch.arange(len(classes)), classes))}
    assert set(found) == set(cuts)
    for below, name in enumerate(cuts, 1):
        assert {classes[code] for code in found[name].nonzero()[:, 0]} == set(ordered[below:])


def ages(rows, step):
    """The embedding reveals only whether someone is 40 or over."""
    rng = np.random.default_rng(0)
    age, vectors = rng.uniform(20, 60, rows).round(1), rng.normal(size=(rows, 6))
    vectors[:, 0] += step * (age >= 40)
    return pd.DataFrame({"e": list(vectors), "age": age})


@pytest.mark.usefixtures("narrow_attackers")
@pytest.mark.parametrize("bins", [2, 4, 10, 30])
def test_more_bins_never_make_the_gate_easier(bins):
    options = {"bins": {"age": bins}, "budget": 30, "metric": "accuracy"}
    audit = infocensor.audit(ages(1500, 6), "age", **options)
    assert audit.exit_code == 1
    if bins > 2:
        assert audit.attributes["age"].gates[0].verdict == "no_leak_found"
        assert audit.attributes["age"].easiest_cut().balanced.accuracy > 0.95
        assert "must also hold at each cut" in audit_text(audit)
        assert "Easiest cut" in audit_html(audit)
    assert infocensor.audit(ages(1500, 0), "age", **options).exit_code == 0


@pytest.mark.usefixtures("narrow_attackers")
def test_cuts_are_also_attacked_for_a_persons_records_and_for_the_users_own_bands():
    table = ages(3000, 0).assign(who=np.arange(3000) // 6)
    band = (table.groupby("who")["age"].transform("first") // 5 * 5).astype(int)
    table["e"] = list(np.stack(table["e"]) + 1.5 * np.outer(band >= 40, np.eye(6)[0]))
    table["age"] = band.astype(str) + "-" + (band + 4).astype(str)
    audit = infocensor.audit(table, "age", group="who", budget=30, metric="accuracy")
    assert (audit.exit_code, audit.attributes["age"].easiest_cut().name) == (1, "40 or more")


@pytest.mark.usefixtures("narrow_attackers")
def test_a_model_is_searched_for_and_certified_at_each_cut():
    table = ages(4000, 6)
    table["y"] = np.stack(table["e"])[:, 1] > 0
    options = {"target": "y", "sensitive": "age", "bins": {"age": 4}, "epochs": 15}
    model = infocensor.fit(table, budget=12, metric="accuracy", **options)
    audit = model.report["audit"]["attributes"]["age"]
    assert (model.report["goal_met"], audit["verdict"]) == (True, "certified")
    assert len(audit["cuts"]) == 3
    assert all(cut["certified"] <= cut["majority"] + 0.12 for cut in audit["cuts"])


@pytest.mark.parametrize("bits", [31, 48, 63])
def test_a_hash_that_does_not_fill_its_type_is_attacked_as_bits(bits):
    hashes = np.random.default_rng(0).integers(2**bits, size=1500, dtype=np.uint64)
    table = {"hash": hashes.astype(np.int64), "s": (hashes >> np.uint64(9)) % 2}
    assert infocensor.audit(table, "s", budget=20).exit_code == 1


@pytest.mark.parametrize("leak", ["time of day", "weekday"])
def test_the_calendar_fields_of_a_date_are_attacked(leak):
    at = pd.to_datetime(np.random.default_rng(0).uniform(19000, 20000, 600), unit="D")
    table = {"at": at, "s": at.hour < 12}
    if leak == "weekday":
        table = {"at": at.date, "s": at.day_of_week < 3}
    assert infocensor.audit(pd.DataFrame(table), "s", budget=20).exit_code == 1


def test_a_column_of_dates_is_audited_as_seconds():
    rng = np.random.default_rng(0)
    days = rng.uniform(19000, 20000, 600)
    rows = pd.DataFrame({"at": pd.to_datetime(days, unit="D").floor("s"), "s": days > 19500})
    for table in (rows, rows.astype({"at": str}), rows.to_dict("records")):
        assert infocensor.audit(table, "s", budget=20).exit_code == 1
