import json

import numpy as np
import pandas as pd
import pytest
import torch
from generated import loans
from harness import cli

import infocensor
from infocensor import InputError
from infocensor.auditing.engine import run_audit
from infocensor.auditing.inputs import AuditInput, Encoder, Options
from infocensor.auditing.render import audit_html, audit_text
from infocensor.auditing.verdicts import verdict
from infocensor.data.membership import recognise, row_hashes
from infocensor.evaluation.results import Attack
from infocensor.models.release import GaussianRelease
from infocensor.tables.selection import load_selection

pytestmark = pytest.mark.usefixtures("narrow_attackers")


def embeddings(rows=1500, leak=0.0):
    rng = np.random.default_rng(1)
    secret = rng.integers(2, size=rows)
    table = pd.DataFrame(rng.normal(size=(rows, 4)).round(4), columns=list("abcd"))
    return table.assign(a=table["a"] + leak * secret, s=secret + 1)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-30, 0), (1e200, 0), (1e-3, 1e9)])
@pytest.mark.parametrize("shape", ["xor", "ring"])
def test_leaks_that_a_linear_probe_misses_are_found_at_any_scale(shape, scale, offset):
    table = embeddings()
    table["s"] = (
        table["a"] * table["b"] > 0 if shape == "xor" else table["a"] ** 2 + table["b"] ** 2 > 1.39
    )
    table[["a", "b"]] = table[["a", "b"]] * scale + offset
    found = infocensor.audit(table, "s", budget=10).attributes["s"]
    assert found.best_attack.accuracy > 0.9
    assert found.verdict == "leaks"
    assert next(a.validation_accuracy for a in found.attackers if a.name == "logistic") < 0.66


def test_shuffled_labels_are_not_called_a_leak():
    table = embeddings(leak=4)
    for seed in range(4):
        shuffled = np.random.default_rng(seed).permutation(table["s"])
        found = infocensor.audit(table.drop(columns="s"), shuffled, budget=1).attributes[
            "sensitive"
        ]
        assert found.verdict != "leaks"
        assert found.auc == pytest.approx(0.5, abs=0.08)


def test_every_form_of_the_same_table_gives_the_same_metrics(tmp_path):
    table = embeddings(400, leak=1).round(4)
    matrix, words = table[list("abcd")].to_numpy(), table["s"].map({1: "Female ", 2: "male"})
    pd.DataFrame({"z": list(matrix), "s": table["s"]}).to_parquet(tmp_path / "z.parquet")
    messy = table.assign(s=words.where(table.index % 2 == 0, words.str.upper()))
    messy = pd.concat([messy, messy[:7].assign(s=None)]).to_csv(
        sep=";", decimal=",", lineterminator="\r\n"
    )
    (tmp_path / "z.csv").write_text("Exported embeddings\n\n" + messy, encoding="utf-8-sig")
    audits = [
        infocensor.audit(table, "s"),
        infocensor.audit(torch.tensor(matrix), {"s": torch.tensor(table["s"].to_numpy())}),
        infocensor.audit(tmp_path / "z.parquet", ["s"]),
        infocensor.audit(str(tmp_path / "z.csv"), "s"),
    ]
    assert (
        len({(a.rows, a.attributes["s"].best_attack, a.attributes["s"].auc) for a in audits}) == 1
    )
    assert audits[-1].dropped_rows == 7


def test_a_group_keeps_a_persons_rows_on_one_side():
    people = embeddings(60).assign(person=range(60))
    table = people.loc[people.index.repeat(20)]
    naive = infocensor.audit(table, "s", drop="person").attributes["s"].best_attack
    honest = infocensor.audit(table, "s", group="person").attributes["s"].best_attack
    assert naive.accuracy > 0.95
    assert honest.low < 0.55
    assert honest.high - honest.low > 0.3


def test_balanced_metrics_show_a_leak_that_accuracy_hides():
    table = embeddings(4000).assign(s=np.where(np.arange(4000) % 20 == 0, "rare", "common"))
    table["a"] += 1.5 * (table["s"] == "rare")
    audit = infocensor.audit(table, "s")
    found = audit.attributes["s"]
    assert found.best_attack.accuracy < found.majority + 0.015
    assert (found.balanced_accuracy, found.auc) == pytest.approx((0.773, 0.856), abs=0.07)
    assert "understates" in audit.warnings[0]


def test_attributes_are_also_audited_jointly_with_their_baselines():
    table = embeddings(1200)
    table = table.assign(t=(table["s"] == 1) ^ (table["a"] > 0), y=table["s"])
    audit = infocensor.audit(table, ["s", "t"], target="y", budget=10)
    assert [found.verdict for _, found in audit.sections()] == [
        "no_leak_found",
        "no_leak_found",
        "leaks",
    ]
    assert (audit.joint.classes, audit.exit_code) == (4, 1)
    assert audit.attributes["s"].label_only == 1


def test_a_class_of_five_gets_a_wide_interval_and_its_name_stays_text():
    table = embeddings(300).astype({"s": str}).assign(id=range(300))
    table.loc[:4, "s"] = "<script>\x1b$_$</script>"
    audit = infocensor.audit(table, "s")
    (small,) = (group for group in audit.attributes["s"].groups if group.rows == 5)
    assert small.high - small.low > 0.6
    assert "'id' looks like an id" in audit.warnings[0]
    assert "too few rows" in audit.warnings[1]
    page = audit_html(audit)
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("src=") == page.count('src="data:') == 1
    assert "\x1b" not in audit_text(audit)


@pytest.mark.parametrize(
    ("low", "high", "certified", "expected"),
    [
        (0.61, 0.7, 0.55, "leaks"),
        (0.5, 0.65, 0.6, "certified"),
        (0.5, 0.59, 0.61, "no_leak_found"),
        (0.5, 0.59, None, "no_leak_found"),
        (0.6, 0.7, None, "inconclusive"),
    ],
)
def test_verdicts(low, high, certified, expected):
    assert verdict(Attack(name="", accuracy=low, low=low, high=high), certified, 0.6) == expected


@pytest.mark.parametrize(
    ("leak", "budget", "expected", "status"),
    [
        (4, (), None, 0),
        (4, ("--budget", 5), "leaks", 1),
        (0, ("--budget", 25), "no_leak_found", 0),
        (0, ("--budget", 5), "inconclusive", 3),
    ],
)
def test_the_command_is_a_gate(tmp_path, leak, budget, expected, status):
    embeddings(400, leak).to_csv(tmp_path / "z.csv", index=False)
    result = cli("audit", tmp_path / "z.csv", "--sensitive", "s", "--json", *budget)
    found = json.loads(result.stdout)["attributes"]["s"]
    assert (result.exit_code, found["verdict"]) == (status, expected)
    assert (found["classes"], found["certified"], found["label_only"]) == (2, None, None)
    assert (
        found["best_attack"]["low"]
        < found["best_attack"]["accuracy"]
        <= found["best_attack"]["high"]
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("nan", "row 3, column 'b': the value is missing or NaN"),
        ("-inf", "row 3, column 'b': the value is infinite"),
        ("oops", "row 3, column 'b': 'oops' is not a number"),
    ],
)
def test_a_bad_feature_is_named(tmp_path, value, message):
    table = embeddings(50).astype(str)
    table.loc[2, "b"] = value
    table.to_csv(tmp_path / "z.csv", index=False)
    result = cli("audit", tmp_path / "z.csv", "--sensitive", "s")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_too_few_rows_and_mismatched_labels_are_refused():
    with pytest.raises(InputError, match="at least 20"):
        infocensor.audit(embeddings(12), "s")
    with pytest.raises(InputError, match="has 50 rows"):
        infocensor.audit(np.zeros((50, 2)), [0, 1] * 10)


def test_with_a_model_the_leak_is_bracketed_on_unseen_rows(fitted):
    audit = infocensor.audit(fitted[0], "sex", target="repaid", model=fitted[1], budget=20)
    found = audit.attributes["sex"]
    assert (audit.seen_rows, found.certified_rows, found.verdict) == (1200, 300, "certified")
    assert found.best_attack.accuracy < found.certified < 0.75 < 0.9 < found.raw_input
    assert {"likelihood", "decensor", "trees"} <= {a.name.split()[0] for a in found.attackers}
    assert "independent draws" in audit_html(audit)


def test_resends_are_measured_when_asked_for_and_else_named_as_unmeasured(fitted):
    once, resent = (
        infocensor.audit(fitted[0], "sex", model=fitted[1], releases=count) for count in (1, 4)
    )
    assert once.attributes["sex"].mean_attack is None
    assert all("--releases" in text for text in (audit_text(once), audit_html(once)))
    (single,), found = once.attributes["sex"].repeated, resent.attributes["sex"]
    assert [row.releases for row in found.repeated] == [1, 4, 16, 64]
    assert found.repeated[0] == single
    assert found.repeated[-1].certified > single.certified
    assert all(row.attack.low < row.certified for row in found.repeated)
    assert found.mean_attack.accuracy > single.attack.accuracy


def test_with_a_group_the_certificate_takes_one_row_of_each_unseen_person(fitted):
    fresh = loans(200, seed=5).assign(id=lambda table: -table["id"])
    table = pd.concat([fresh, fresh.assign(income=fresh["income"] + 1)])
    found = infocensor.audit(table, "sex", group="id", model=fitted[1]).attributes["sex"]
    assert found.certified_rows == 200


@pytest.mark.parametrize(
    ("training", "table", "seen", "doubt"),
    [
        ([1, 2], [1, 1, 2, 3], 3, 0),  # Inputs are unique to people, so every copy is a seen row.
        ([1, 1, 2], [1, 1, 1, 1, 2, 3], 3, 0),  # All seen rows are here; the surplus is new.
        ([1, 1, 1, 2, 4], [1, 1, 3, 5], 2, 0.5),  # No telling whether the matches are new.
    ],
)
def test_recognising_rows_when_people_can_have_equal_inputs(training, table, seen, doubt):
    training, table = (torch.tensor(values).float()[:, None] for values in (training, table))
    found = recognise(table, row_hashes(training), np.random.default_rng(0))
    assert (found.seen.sum(), found.ambiguous_share) == (seen, doubt)


def audit_gaussians(fitted, mean, secret, seen, doubt=0.0, group=None, budget=8):
    chosen = load_selection(
        mean, secret, target=None, group=group, drop=(), bins=None, decimal=None
    )
    record = infocensor.load(fitted[1]).record
    inputs = torch.from_numpy(mean).float().expand(-1, record.inputs.size)
    releases = GaussianRelease(inputs[:, :1].clone(), torch.ones(len(mean), 1))
    audit = run_audit(
        AuditInput(chosen, releases, Encoder(record, inputs, seen, doubt, contents=inputs)),
        Options(budget),
        [],
    )
    return audit.attributes["sensitive"]


def test_rows_left_out_as_possible_training_rows_loosen_the_certificate(fitted):
    secret, seen = np.arange(1500) % 2, np.arange(1500) < 900
    found = audit_gaussians(fitted, (20.0 * secret * seen)[:, None], secret, seen, doubt=0.6)
    assert 0.8 < found.certified < 0.84
    assert found.verdict != "certified"


def test_a_certificate_is_held_against_the_majority_of_its_own_rows(fitted):
    person = np.concatenate([np.arange(300).repeat(8), np.arange(300, 600)])
    secret = (person >= 300).astype(int)
    by_person = audit_gaussians(
        fitted, 1.7 * secret[:, None], secret, np.zeros(2700, bool), group=person
    )
    assert by_person.certified < by_person.limit
    assert by_person.verdict != "certified"

    seen = np.arange(2600) < 2000
    secret = np.where(seen, np.arange(2600) % 33 == 0, np.arange(2600) % 2)
    shifted = audit_gaussians(fitted, 1.7 * secret[:, None], secret, seen)
    assert shifted.majority == 0.5
    assert shifted.verdict in ("leaks", "inconclusive")
