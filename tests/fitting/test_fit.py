import json

import numpy as np
import pandas as pd
import pytest
from generated import loans
from harness import cli

import infocensor
from infocensor.evaluation.suites import SHIPPED, SUITES, AttackSuite
from infocensor.models.methods.adversarial import Adversarial, AdversarialConfig
from infocensor.models.search import Goal, Trial
from infocensor.tables.input_columns import copies, looks_like_id

pytestmark = pytest.mark.usefixtures("narrow_attackers")
QUICK = {"target": "repaid", "drop": "id", "epochs": 20, "dim": 4}


def cliff(strength):
    """Accuracy and leak both fall with strength, and past 2 the model collapses."""
    leak = 0.9 - 0.15 * min(strength, 2)
    status, accuracy = ("collapsed", 0.5) if strength > 2 else ("ok", 0.9 - 0.01 * strength)
    return Trial(
        strength=strength,
        status=status,
        score=accuracy,
        leak=leak,
        leak_bound=leak,
        excess=leak - 0.5,
    )


@pytest.mark.parametrize(
    ("goal", "low", "high", "met"),
    [
        (Goal(0.89, None), 0.9, 1.0, True),
        (Goal(0.899, None), 0.08, 0.1, True),
        (Goal(0.4, None), 1.8, 2.0, True),
        (Goal(0, 0.25), 1.0, 1.5, True),
        (Goal(0, 0.05), 1.8, 2.0, False),
    ],
)
def test_the_search_finds_the_edge_and_never_picks_a_collapsed_model(goal, low, high, met):
    chosen = goal.choose(goal.seek(cliff, 0.5, 7))
    assert low <= chosen.strength <= high
    assert goal.met_by(chosen) == met


@pytest.mark.parametrize(
    ("goal", "slope", "blind", "count"),
    [
        (Goal(0.89, None), 0.001, 0.897, 1),
        (Goal(0.89, None), 0.001, 0.5, 2),
        (Goal(0.89, None), 0.15, 0.5, 7),
        (Goal(0, 0.25), 0.15, 0.5, 4),
    ],
)
def test_the_search_stops_once_little_is_left_to_gain(goal, slope, blind, count):
    def attempt(strength):
        return cliff(strength).model_copy(update={"leak": 0.9 - slope * strength, "blind": blind})

    assert len(goal.seek(attempt, 0.5, 7)) == count


def test_by_default_fit_hides_the_attribute_at_a_small_cost():
    report = infocensor.fit(loans(1200), sensitive="sex", **QUICK).report
    found = report["audit"]["attributes"]["sex"]
    assert report["goal_met"]
    assert 1 < len(report["trials"]) <= 7
    assert report["accuracy"] > report["undefended_accuracy"] - 0.03
    assert found["best_attack"]["accuracy"] < 0.62 < 0.9 < found["raw_input"]
    assert found["certified_rows"] == report["rows"]["test"] == 240


@pytest.mark.parametrize(
    ("budget", "status", "phrase"), [(20, 0, "PASS, certified"), (1, 1, "CANNOT TELL")]
)
def test_a_budget_is_certified_or_reported_as_missed(tmp_path, budget, status, phrase):
    loans(1200).to_parquet(tmp_path / "loans.parquet")
    options = [
        "--target",
        "repaid",
        "--sensitive",
        "sex",
        "--epochs",
        15,
        "--dim",
        4,
        "--strength",
        1,
    ]
    result = cli(
        "fit", tmp_path / "loans.parquet", *options, "--budget", budget, "--out", tmp_path / "model"
    )
    assert result.exit_code == status
    assert phrase in result.stdout
    assert "Warning: 'id' looks like an id" in result.stderr
    assert json.loads((tmp_path / "model/report.json").read_text())["goal_met"] == (status == 0)
    assert (tmp_path / "model/tradeoff.png").read_bytes().startswith(b"\x89PNG")


def test_infocensor_hides_two_attributes_that_an_undefended_model_leaks():
    """`height` is a proxy for `sex`, and `tenure` is one for `age`, which is binned.

    Both proxies shift `income`, which predicts the target, so an undefended encoder keeps them.
    """
    table, rng = loans(2000).drop(columns=["savings", "town"]), np.random.default_rng(1)
    table["age"] = rng.uniform(20, 65, len(table)).round(1)
    table["tenure"] = (table["age"] - 20 + rng.normal(0, 2, len(table))).round(1)
    table["income"] += 0.3 * (table["height"] - 170) + 0.2 * table["tenure"]
    options = QUICK | {"epochs": 30, "bins": {"age": 3}, "method": "infocensor", "strength": 1}
    report = infocensor.fit(table, sensitive=["sex", "age"], **options).report
    for name in ("sex", "age"):
        audit = report["audit"]["attributes"][name]
        undefended_advantage = report["compared"]["undefended"]["attacks"][name] - audit["majority"]
        assert undefended_advantage > 0.25, name
        assert audit["best_attack"]["accuracy"] - audit["majority"] < 0.1, name
    assert report["accuracy"] > 0.8


@pytest.mark.parametrize("method", ["standard", "adversarial", "tiprdc", "vae", "infocensor"])
def test_each_trained_method_is_fitted_and_audited_with_two_attributes_one_of_them_binned(method):
    """It asserts no hiding, since the full attack suite can defeat a deterministic defence."""
    options = QUICK | {"epochs": 12, "bins": {"height": 3}}
    options |= {} if method == "standard" else {"strength": 0.01}
    model = infocensor.fit(loans(500), sensitive=["sex", "height"], method=method, **options)
    attributes = model.report["audit"]["attributes"]
    assert [audit["classes"] for audit in attributes.values()] == [2, 3]
    assert model.report["accuracy"] > 0.7
    assert "height" not in model.record.inputs.table.features()
    if method != "infocensor":
        assert "cannot apply to a deterministic encoder" in attributes["sex"]["certificate_note"]


def test_column_checks_flag_ids_and_copies_of_the_target_but_no_ordinary_column():
    table = loans(500).sort_values("repaid")
    repaid = table["repaid"]
    assert copies(repaid.map({"yes": 1, "no": 0}), repaid)
    assert copies((repaid == "yes") * 10 + table["height"] / 100, repaid)
    assert not any(copies(table[name], repaid) for name in ("income", "savings", "town"))
    assert looks_like_id(table["id"])
    assert looks_like_id(table["id"].map("user-{}".format))
    assert not looks_like_id(table["income"])
    assert not looks_like_id(
        pd.Series(np.random.default_rng(0).integers(10**6, size=500), name="salary")
    )


def test_an_existing_folder_is_replaced_only_by_force_and_only_if_it_is_a_model(fitted, tmp_path):
    table, folder = fitted
    options = [table, "--target", "repaid", "--sensitive", "sex", "--out"]
    result = cli("fit", *options, folder)
    assert (result.exit_code, "--force" in result.stderr) == (2, True)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "model.json").write_text("{}")
    assert cli("fit", *options, tmp_path, "--force").exit_code == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"
    model = infocensor.load(folder)
    for force in (False, True):
        model.save(tmp_path / "copy", force=force)
    assert infocensor.load(tmp_path / "copy").report == model.report


def test_the_authors_recipe_stays_available(fitted):
    table, folder = fitted
    options = {"target": "repaid", "sensitive": "sex", "drop": "id", "strength": 0.1, "epochs": 8}
    configs = [
        model.record.config
        for model in (infocensor.load(folder), infocensor.fit(table, recipe="authors", **options))
    ]
    assert [(c["estimator"], c["warm_up"]) for c in configs] == [("sampled", 0.8), ("released", 0)]
    with pytest.raises(infocensor.InputError, match="Did you mean 'authors'"):
        infocensor.fit(table, recipe="author", **options)


def test_a_model_of_no_use_misses_its_goal():
    with pytest.warns(UserWarning, match="OF NO USE"):
        model = infocensor.fit(loans(1200), sensitive="sex", strength=1000, **QUICK)
    assert not model.report["goal_met"]


def test_a_defence_that_leaks_more_than_none_misses_its_goal(monkeypatch):
    """This one helps its discriminator."""
    steps = []
    helpful = AdversarialConfig.model_construct(lambda_=-5.0)
    monkeypatch.setattr(Adversarial.Strategy, "at_strength", lambda *_: helpful)
    options = QUICK | {"dim": 2, "method": "adversarial", "strength": 1}
    with pytest.warns(UserWarning, match="LEAKS MORE THAN the undefended"):
        model = infocensor.fit(loans(1200), sensitive="sex", progress=steps.append, **options)
    assert not model.report["goal_met"]
    assert "sex, undefended: attacking" in steps
    with pytest.raises(infocensor.InputError, match="LEAKS MORE THAN the undefended"):
        model.encode(loans(5))
    assert len(model.encode(loans(5), accept_leak=True)) == 5


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_defence_is_not_called_worse_because_it_faced_more_attackers(monkeypatch):
    """The few attackers that screen the baseline are disabled, so only the full suite succeeds."""
    monkeypatch.setitem(SUITES, "screening", AttackSuite(SHIPPED.schedule, classical=("lookup",)))
    model = infocensor.fit(
        loans(1200), sensitive="sex", **QUICK | {"method": "noise", "strength": 0.01, "dim": 16}
    )
    compared = model.report["compared"]
    assert min(compared[name]["attacks"]["sex"] for name in ("undefended", "noise")) > 0.7
    assert model.record.known_leak is None


def test_a_budget_is_not_certified_while_a_word_may_be_a_class():
    table = loans(2400)
    table["region"] = np.where(table["repaid"] == "yes", "NA", np.tile(["EU", "AS"], 1200))
    table.loc[::3, "region"] = "EU"
    options = QUICK | {"sensitive": "region", "strength": 0.3, "budget": 30, "epochs": 8}
    with pytest.warns(UserWarning, match="NOT CERTIFIED.*rows say 'NA'"):
        infocensor.fit(table, metric="balanced", **options)
    report = infocensor.fit(table, missing=["NA"], releases=4, metric="balanced", **options).report
    assert "for 4 releases of a new record" in report["conclusion"]
    assert (report["goal_met"], report["audit"]["metrics"]) == (True, ["balanced"])


def test_a_list_column_is_remembered_as_one(tmp_path):
    table = loans(300).assign(vector=list(np.eye(300, 3)), flag_0=1, flag_1=0)
    table.to_parquet(tmp_path / "loans.parquet")
    options = QUICK | {"method": "standard", "sensitive": table["sex"]}
    model = infocensor.fit(tmp_path / "loans.parquet", **options)
    assert model.record.inputs.table.vectors == ("vector",)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["noise", "leace", "prediction"])
def test_the_edits_of_a_standard_model_are_methods_too(method):
    options = QUICK | ({"dim": None} if method == "prediction" else {})
    model = infocensor.fit(loans(600), sensitive="sex", method=method, **options)
    found = model.report["audit"]["attributes"]["sex"]
    assert (model.predict(model.encode(loans(200, 1))) == loans(200, 1)["repaid"]).mean() > 0.8
    assert len(model.report["trials"]) == (7 if method == "noise" else 1)
    assert (found["certified"] is None) == (method == "leace")


def test_rows_without_a_target_are_audited_too():
    table = loans(2400)
    blank = table.index % 2 == 0
    table["repaid"] = table["repaid"].mask(blank)
    table["income"] = table["income"].mask(blank, 30 + 45 * (table["sex"] == "male"))
    with pytest.warns(UserWarning, match="NOT CERTIFIED"):
        report = infocensor.fit(table, sensitive="sex", budget=18, strength=1, **QUICK).report
    assert report["audit"]["attributes"]["sex"]["best_attack"]["accuracy"] > 0.65


@pytest.mark.filterwarnings("ignore")
def test_a_persons_copies_and_rare_categories_mislead_no_later_audit():
    def table(seed):
        codes = np.random.default_rng(seed + 9).integers(2000, size=700)
        return loans(700, seed).assign(postcode=[f"P{code}" for code in codes])

    twice = pd.concat([table(0)] * 2, ignore_index=True)
    model = infocensor.fit(twice, sensitive="sex", group="id", method="standard", **QUICK)
    asserted = infocensor.audit(
        twice, "sex", group="id", model=model, all_new=True, min_accuracy=60
    )
    assert asserted.exit_code == 3
    assert infocensor.audit(table(1), "sex", model=model).warnings == ()
