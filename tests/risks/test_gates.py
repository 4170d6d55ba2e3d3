"""Each risk's gate fails on a planted leak, and passes on noise at its stated rate."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from harness import cli

import infocensor
from infocensor.data.splits import audit_rows
from infocensor.models.release import ClassRelease, GaussianRelease, Release
from infocensor.risks.linking import linking
from infocensor.risks.matching import record_matching
from infocensor.risks.membership import membership
from infocensor.risks.text_recovery import text_recovery

WORDS = np.array([f"word{number}" for number in range(150)])
SHARES = 1 / np.arange(5, 155) / np.sum(1 / np.arange(5, 155))


def notes(rows, rng, *, leaky=True, words=WORDS, separator=" "):
    """Returns texts with embeddings that are sums of word vectors, or else noise."""
    drawn = rng.choice(len(words), (rows, 5), p=SHARES)
    sums = rng.normal(size=(len(words), 64))[drawn].sum(1)
    vectors = sums if leaky else rng.normal(size=sums.shape)
    return pd.DataFrame({"z": list(vectors), "text": [separator.join(t) for t in words[drawn]]})


def accounts(people, rng, *, leaky=True):
    person = np.repeat(np.arange(people), 4)
    own = rng.normal(size=(people, 8))[person] * (2 if leaky else 0)
    return pd.DataFrame({"z": list(own + rng.normal(size=own.shape)), "person": person})


def split(people, seed):
    unseen = np.zeros(len(people), bool)
    return audit_rows(np.zeros_like(people), people, unseen, np.random.default_rng(seed))


def tensor(column):
    return torch.tensor(np.stack(column)).float()


@pytest.mark.parametrize(("leaky", "status", "outcome"), [(True, 1, "FAIL"), (False, 0, "PASS")])
def test_text_recovery_gates_the_command_with_no_attribute(tmp_path, leaky, status, outcome):
    notes(2000, np.random.default_rng(0), leaky=leaky).to_parquet(path := tmp_path / "t.parquet")
    words = ["audit", path, "--source-text", "text", "--max-text-recovery", 5]
    done = cli(*words)
    assert (done.exit_code, done.stdout[:4]) == (status, outcome)
    risks = json.loads(cli(*words, "--json").stdout)["risks"]
    assert (risks["text"]["value"] > 0.9) == leaky
    assert risks["text"]["low"] <= risks["text"]["value"] <= risks["text"]["high"]
    assert "--group" in risks["linking"]["not_tested"]


def test_words_appear_only_on_request(tmp_path):
    table = notes(600, np.random.default_rng(0))
    for show_words in (False, True):
        audit = infocensor.audit(table, source_text="text", show_words=show_words)
        audit.to_html(page := tmp_path / "audit.html")
        for report in (json.dumps(audit.to_dict()), page.read_text()):
            assert any(f"{word}" in report for word in WORDS) == show_words


def test_texts_without_spaces_are_recovered_by_character():
    characters = np.array([chr(0x4E00 + number) for number in range(len(WORDS))])
    table = notes(2000, np.random.default_rng(0), words=characters, separator="")
    assert infocensor.audit(tensor(table["z"]), source_text=table["text"]).risks["text"].value > 0.9


def test_too_few_texts_cannot_pass():
    table = notes(400, np.random.default_rng(0), leaky=False)
    audit = infocensor.audit(table, source_text="text", max_text_recovery=30)
    assert (audit.verdict, audit.exit_code) == ("inconclusive", 3)
    assert "learnt from only" in repr(audit)


@pytest.mark.parametrize(("leaky", "verdict"), [(True, "leaks"), (False, "no_leak_found")])
def test_linking_gate(leaky, verdict):
    table = accounts(600, np.random.default_rng(0), leaky=leaky)
    risk = infocensor.audit(table, group="person", max_linking=5).risks["linking"]
    assert (risk.verdict, risk.candidates, risk.people, risk.records) == (verdict, 100, 240, 3)


def test_linking_tests_the_claim_that_records_cannot_be_linked():
    table = accounts(200, np.random.default_rng(0))
    audit = infocensor.audit(table, group="person", unlinked=True)
    assert [issue.code for issue in audit.issues] == ["linkable"]


@pytest.mark.parametrize(("log_variance", "verdict"), [(-8, "leaks"), (12, "no_leak_found")])
def test_matching_gate(log_variance, verdict):
    torch.manual_seed(0)
    censor = infocensor.Censor(torch.nn.Identity(), features=8, dim=8)
    torch.nn.init.zeros_(censor.log_variance.weight)
    torch.nn.init.constant_(censor.log_variance.bias, log_variance)
    audit = infocensor.audit(torch.randn(1200, 8), model=censor, max_matching=2)
    risk = audit.risks["matching"]
    assert (risk.verdict, risk.baseline, risk.unprotected) == (verdict, 0.001, 1)


def test_a_released_class_matches_no_more_records_than_it_has_values():
    classes = ClassRelease(torch.eye(4)[torch.arange(200) % 4])
    rows = torch.arange(200)
    risk = record_matching(
        classes, rows[:, None].float(), rows, rows.numpy(), confidence=0.95, seed=0
    )
    assert risk.value == pytest.approx(4 / 200) == risk.certified


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("columns", "epochs", "verdict"), [(100, 40, "leaks"), (2, 3, "no_leak_found")]
)
def test_membership_gate(tmp_path, columns, epochs, verdict):
    """With many columns and epochs, a model memorises labels that are half noise."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1500, columns))).add_prefix("x")
    table["y"], table["s"] = table["x0"] + rng.normal(size=1500) > 0, rng.integers(0, 2, 1500)
    fitted = infocensor.fit(table, target="y", sensitive="s", method="standard", epochs=epochs)
    fitted.save(tmp_path / "model")
    audit = infocensor.audit(table.drop(columns="s"), model=tmp_path / "model", max_membership=8)
    risk = audit.risks["membership"]
    # The validation rows are on neither side.
    assert (risk.verdict, risk.people) == (verdict, 1200)
    assert risk.value == pytest.approx(fitted.report["audit"]["risks"]["membership"]["value"])


@pytest.mark.usefixtures("narrow_attackers")
def test_new_people_with_a_training_rows_inputs_are_not_taken_for_members():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(0, 6, (4000, 5))).add_prefix("x")
    table["y"], table["s"] = table["x0"] + rng.normal(size=4000) > 2, rng.integers(0, 2, 4000)
    model = infocensor.fit(table[:3000], target="y", sensitive="s", method="standard", epochs=2)
    audit = infocensor.audit(table[3000:].drop(columns="s"), model=model)
    assert "equal inputs" in audit.risks["membership"].not_tested
    assert "value" in model.report["audit"]["risks"]["membership"]


def test_rows_without_a_persons_id_hold_back_a_pass_on_linking():
    rng = np.random.default_rng(0)
    nameless = accounts(200, rng).assign(person=None)
    table = pd.concat([accounts(200, rng, leaky=False), nameless], ignore_index=True)
    audit = infocensor.audit(table, group="person", max_linking=10)
    assert (audit.exit_code, [issue.code for issue in audit.issues]) == (3, ["missing_ids"])


@pytest.mark.usefixtures("narrow_attackers")
def test_a_budget_does_not_pass_on_an_assertion_of_unlinked_that_is_disproved():
    table = accounts(400, rng := np.random.default_rng(0))
    table["sex"] = rng.integers(0, 2, 400)[table["person"]]
    options = {"group": "person", "budget": 30, "metric": "accuracy"}
    assert infocensor.audit(table, "sex", **options).passed
    assert infocensor.audit(table, "sex", unlinked=True, **options).exit_code == 3


@pytest.mark.parametrize("gate", ["max_text_recovery", "max_matching", "max_membership"])
def test_a_gate_on_a_risk_that_cannot_be_tested_does_not_pass(gate):
    table = accounts(100, np.random.default_rng(0), leaky=False)
    audit = infocensor.audit(table, group="person", **{gate: 50})
    assert (audit.exit_code, audit.passed) == (3, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to attack"),
        ({"group": "person", "budget": 5}, "--budget would have no effect"),
        ({"group": "person", "max_linking": -1}, "from 0 to 100"),
        ({"source_text": "notes"}, "no column 'notes'"),
        ({"source_text": ["one text"]}, "has 400 rows"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(infocensor.InputError, match=message):
        infocensor.audit(accounts(100, np.random.default_rng(0)), **options)


def text_on_noise(rng, seed):
    table, people = notes(500, rng, leaky=False), np.arange(500)
    rows, texts = split(people, seed), table["text"].tolist()
    return text_recovery(
        Release(tensor(table["z"])), texts, rows, people, confidence=0.95, seed=seed
    )


def linking_on_noise(rng, seed):
    table = accounts(150, rng, leaky=False)
    people = table["person"].to_numpy(copy=True)
    return linking(
        Release(tensor(table["z"])), split(people, seed), people, None, confidence=0.95, seed=seed
    )


def matching_on_noise(rng, seed):
    mean, rows = torch.tensor(rng.normal(size=(100, 4))).float(), torch.arange(100)
    releases = GaussianRelease(mean, torch.full_like(mean, 1e4))
    return record_matching(releases, mean, rows, rows.numpy(), confidence=0.95, seed=seed)


def membership_on_noise(rng, seed):
    loss, reference = torch.tensor(rng.normal(size=(2, 600)))
    people = np.arange(600) // 2
    return membership([loss], reference, people % 2 == 0, people, confidence=0.95)


@pytest.mark.parametrize(
    "attack", [text_on_noise, linking_on_noise, matching_on_noise, membership_on_noise]
)
def test_noise_is_called_a_leak_no_more_often_than_stated(attack):
    """At 2.5% on one side, 5 or more alarms in 40 have a chance of 0.3%."""
    risks = [attack(np.random.default_rng(seed), seed) for seed in range(40)]
    assert sum(risk.low > risk.baseline for risk in risks) < 5
    assert sum(risk.high < risk.baseline for risk in risks) < 5
