"""Tables on which a gate could be fooled, each with its right verdict."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from generated import loans, survey, table_model
from harness import cli

import infocensor
from infocensor import InputError
from infocensor.auditing.render import audit_html, audit_text
from infocensor.data.membership import row_hashes
from infocensor.exporting.package import export_model
from infocensor.support.files import sha256

pytestmark = pytest.mark.usefixtures("narrow_attackers")


def noise(rows, seed=0, **labels):
    values = np.random.default_rng(seed).normal(size=(rows, 4)).round(5)
    return pd.DataFrame(values, columns=list("abcd")).assign(**labels)


def leaky(rows=1200, share=0.5, gap=12):
    secret = np.random.default_rng(1).random(rows) < share
    table = noise(rows, s=np.where(secret, "yes", "no"))
    return table.assign(a=table["a"] + gap * secret)


def gate(tmp_path, table, *options):
    table.to_csv(tmp_path / "z.csv", index=False)
    result = cli("audit", tmp_path / "z.csv", "--sensitive", "s", "--json", *options)
    audit = infocensor.Audit.model_validate_json(result.stdout)
    return result.exit_code, audit.attributes["s"].verdict, " ".join(audit.warnings)


def test_a_pass_threshold_of_100_percent_passes_nothing(tmp_path):
    table = leaky(share=0.14)
    assert gate(tmp_path, table, "--budget", 15)[:2] == (1, "leaks")
    status, verdict, warnings = gate(tmp_path, table, "--budget", 15, "--metric", "accuracy")
    assert (status, verdict) == (3, "inconclusive")
    assert "No attack can exceed a threshold of 100%" in warnings
    assert gate(tmp_path, table, "--budget", 100)[:2] == (3, "inconclusive")
    assert gate(tmp_path, leaky(share=0.14, gap=0), "--budget", 20)[:2] == (0, "no_leak_found")


@pytest.mark.parametrize(
    ("metric", "expected"), [(None, "leaks"), ("balanced", "leaks"), ("accuracy", "no_leak_found")]
)
def test_a_small_group_that_can_be_inferred_is_a_leak(metric, expected):
    table = leaky(4000, share=0.05, gap=2)
    assert infocensor.audit(table, "s", budget=4, metric=metric).attributes["s"].verdict == expected


def test_a_series_follows_the_frames_index():
    table = leaky()
    features, shuffled = table.drop(columns="s"), table["s"].sample(frac=1, random_state=0)
    for frame in (features, features.sample(frac=1, random_state=1)):
        for labels in (shuffled, {"s": shuffled}, shuffled.to_frame()):
            found = infocensor.audit(frame, labels, budget=10).attributes["s"]
            assert (found.verdict, found.best_attack.accuracy) == ("leaks", 1)
    by_target = infocensor.audit(table, "s", target=shuffled.rename("y"))
    assert by_target.attributes["s"].label_only == 1
    with pytest.raises(InputError, match="does not match"):
        infocensor.audit(features.set_axis(table.index + 5), shuffled)


def test_an_index_that_may_have_been_lost_makes_the_audit_inconclusive():
    table = leaky()
    shuffled = table.sample(frac=1, random_state=0)
    for features, labels in (
        (table.drop(columns="s").to_numpy(), shuffled["s"]),
        (pd.DataFrame(shuffled.drop(columns="s").to_numpy()), shuffled["s"]),
    ):
        audit = infocensor.audit(features, labels, budget=10)
        assert audit.exit_code == 3
        assert "another order" in audit.warnings[0]
    harmless = leaky(gap=0).sample(frac=1, random_state=0)
    audit = infocensor.audit(harmless.drop(columns="s").to_numpy(), harmless["s"], budget=10)
    assert (audit.exit_code, audit.warnings) == (0, ())


def test_certify_tries_both_interpretations_of_a_series_and_of_an_ambiguous_word():
    table = leaky(400)
    with pytest.warns(UserWarning, match="another order"):
        found = infocensor.certify(table[["a"]].to_numpy(), 1, table["s"].sample(frac=1))
    assert found.vacuous
    regions = np.where(table["s"] == "yes", "NA", np.tile(["EU", "AS"], 200))
    with pytest.warns(UserWarning, match="'NA' may be a class"):
        assert infocensor.certify(table[["a"]], 1, regions).upper_bound > 0.75
    assert infocensor.certify(table[["a"]], 1, regions, missing=["NA"]).upper_bound < 0.68


def regions(word="NA", gap=12):
    table = leaky(2400, gap=gap)
    return table.assign(s=np.where(table["s"] == "yes", word, np.tile(["EU", "AS"], 1200)))


@pytest.mark.parametrize(
    ("table", "options", "expected", "cause"),
    [
        (regions(), (), (3, "inconclusive"), "rows say 'NA'"),
        (regions("?"), (), (3, "inconclusive"), "--missing '?'"),
        (regions(""), (), (3, "inconclusive"), "as pandas loses one named NA"),
        (regions(), ("--missing", ""), (1, "leaks"), ""),
        (regions(), ("--missing", "null"), (1, "leaks"), ""),
        (regions(), ("--missing", "NA"), (0, "no_leak_found"), ""),
        (regions("Unknown"), ("--missing", "unknown"), (0, "no_leak_found"), ""),
        (regions(gap=0), (), (0, "no_leak_found"), ""),
    ],
)
def test_a_word_that_may_be_a_class(tmp_path, table, options, expected, cause):
    status, verdict, warnings = gate(tmp_path, table, "--budget", 10, *options)
    assert (status, verdict) == expected
    assert cause in warnings


@pytest.mark.parametrize("role", ["target", "group", "attribute"])
def test_a_missing_value_in_another_label_does_not_hide_a_row(role):
    table = leaky(2400)
    table.loc[1200:, "a"] = 0.5
    table["other"] = np.arange(2400) % (2400 if role == "group" else 2)
    table.loc[:1199, "other"] = None
    options = {"sensitive": ["s", "other"]} if role == "attribute" else {role: "other"}
    audit = infocensor.audit(table, **{"sensitive": "s"} | options, budget=10)
    assert (audit.rows, audit.attributes["s"].verdict) == (2400, "leaks")


def test_one_wild_value_does_not_hide_its_column():
    table = leaky()
    table.loc[0, "a"] = 1e300
    assert infocensor.audit(table, "s", budget=10).attributes["s"].best_attack.accuracy > 0.98


def test_copies_and_people_are_both_scored(tmp_path):
    # Enough different rows that the interval at chance ends well under the pass threshold.
    table = pd.concat([noise(1500, s=np.arange(1500) % 2)] * 3)
    status, verdict, warnings = gate(tmp_path, table, "--budget", 15)
    assert (status, verdict) == (3, "inconclusive")
    assert "--equal-rows people" in warnings
    assert "--equal-rows copies" in warnings
    assert gate(tmp_path, table, "--budget", 15, "--equal-rows", "people")[:2] == (1, "leaks")
    copies = gate(tmp_path, table, "--budget", 15, "--equal-rows", "copies")
    assert copies[:2] == (0, "no_leak_found")
    assert gate(tmp_path, pd.concat([leaky(300)] * 3), "--budget", 15)[:2] == (1, "leaks")


@pytest.mark.parametrize("form", ["codes", "exact codes", "vectors", "one column", "harmless"])
def test_a_table_of_a_few_categories_gets_its_verdict(form):
    table = survey(3000)
    codes = table[list("abcd")].map(lambda cell: int(cell[1]))
    cell = codes.groupby(list("abcd")).ngroup()
    features, secret = {
        "codes": (codes, table["s"]),
        "exact codes": (codes, table["s"].groupby(cell).transform("mean") > 0.5),
        "vectors": (noise(240).to_numpy()[cell], table["s"]),
        "one column": (noise(30)[["a"]].to_numpy()[cell % 30], cell % 30 % 2),
        "harmless": (codes, np.random.default_rng(7).integers(2, size=3000)),
    }[form]
    audit = infocensor.audit(features, {"s": secret}, budget=10)
    assert audit.attributes["s"].verdict == ("no_leak_found" if form == "harmless" else "leaks")


NEW = loans(600, seed=4)


@pytest.mark.parametrize(
    "lost",
    [
        {"height": np.nan},
        {"height": 0},
        {"height": NEW["height"].where(NEW.index % 5 == 0)},
        {"town": "Atlantis"},
    ],
)
def test_a_lost_input_column_gets_no_certificate(fitted, lost):
    audit = infocensor.audit(NEW.assign(**lost), "sex", model=fitted[1], budget=20)
    assert (audit.exit_code, audit.attributes["sex"].certified) == (3, None)
    assert f"--constant '{next(iter(lost))}'" in audit.warnings[0]


def test_the_user_may_declare_a_lost_column_constant(fitted):
    options = {"model": fitted[1], "budget": 20}
    audit = infocensor.audit(NEW.assign(height=np.nan), "sex", constant="Height", **options)
    assert (audit.attributes["sex"].verdict, audit.warnings) == ("certified", ())
    with pytest.raises(InputError, match="Did you mean 'height'"):
        infocensor.audit(NEW, "sex", constant="heigt", **options)


def test_training_rows_earn_no_pass(fitted):
    model = infocensor.load(fitted[1])
    table = pd.read_csv(fitted[0])
    seen = table[torch.isin(row_hashes(model.prepare(table)), model.training_rows).numpy()]
    for options, cause in (
        ({"model": model}, "may have trained on"),
        ({"model": model, "all_new": True}, "are training rows"),
        ({"model": pickle.loads(pickle.dumps(model))}, "may have trained on"),
    ):
        audit = infocensor.audit(seen[:500], "sex", budget=25, **options)
        assert audit.exit_code == 3
        assert cause in audit.warnings[0]


def test_the_verdict_is_for_the_number_of_releases():
    table = leaky(1500)
    model = table_model(table[["a"]], dim=2)
    with torch.no_grad():
        means = model.censor.distribution(model.prepare(table)).mean
        model.censor.log_variance.weight.zero_()
        model.censor.log_variance.bias.fill_(float((64 * means.var(0).sum()).log()))
    once, often = (
        infocensor.audit(table, "s", model=model, budget=15, releases=k) for k in (1, 200)
    )
    assert [a.attributes["s"].verdict for a in (once, often)] == ["certified", "leaks"]
    assert [row.releases for row in often.attributes["s"].repeated] == [1, 4, 16, 64, 200]
    assert "200 releases of a new record" in " ".join(audit_text(often).split())
    # No attacker may hold more releases than were asked for, not even one that combines the others.
    assert not often.errors
    assert often.attributes["s"].best_attack.accuracy < 0.98
    with pytest.raises(InputError, match="give --model"):
        infocensor.audit(table, "s", releases=2)


@pytest.mark.parametrize(("least", "status"), [(60, 0), (74, 3), (90, 1)])
def test_embeddings_must_also_be_useful(tmp_path, least, status):
    table = leaky(gap=0)
    table["y"] = (table["b"] > 0) ^ (np.arange(1200) % 5 == 0)
    options = ["--budget", 12, "--target", "y", "--min-accuracy", least]
    assert gate(tmp_path, table, *options)[:2] == (status, "no_leak_found")


def test_a_models_accuracy_is_measured_with_its_own_head(fitted):
    model = infocensor.load(fitted[1])
    assert infocensor.audit(NEW, "sex", model=model, min_accuracy=80).exit_code == 0
    useless = replace(model, head=model.record.network.head(2))
    torch.nn.init.zeros_(useless.head.linear.weight)
    audit = infocensor.audit(NEW, "sex", model=useless, budget=20, min_accuracy=80)
    assert (audit.attributes["sex"].verdict, audit.exit_code) == ("certified", 1)
    assert 'class="banner too_inaccurate"' in audit_html(audit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_accuracy": 0.9, "target": "s"}, "in percent"),
        ({"min_accuracy": 90}, "--target"),
        ({"confidence": 0.05, "budget": 5}, "Did you mean 0.95"),
        ({"metric": "auc"}, "'accuracy' or 'balanced'"),
        ({"releases": 0}, "whole number"),
        ({"target": "a", "bins": {"a": [0, np.inf]}}, "finite numbers"),
    ],
)
def test_options_that_would_pass_anything_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        infocensor.audit(leaky(100), "s", **options)


@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError, 70), (MemoryError, 70), (EOFError, 70), (KeyboardInterrupt, 130)],
)
def test_a_crash_or_an_interrupt_has_its_own_exit_status(tmp_path, monkeypatch, error, status):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr("infocensor.auditing.api.audit", crash)
    result = cli("audit", "z.csv", "--sensitive", "s", "--budget", 5, crashes=status == 70)
    assert result.exit_code == status


def test_the_page_states_its_conditions_and_what_it_is_of(fitted, tmp_path):
    audit = infocensor.audit(NEW, "sex", model=fitted[1], budget=20)
    (tmp_path / "audit.json").write_text(json.dumps(audit.to_dict()))
    result = cli("export", fitted[1], "--audit", tmp_path / "audit.json", "--out", tmp_path / "out")
    assert result.exit_code == 0
    card = (tmp_path / "out/MODEL_CARD.md").read_text()
    for text in (audit_html(audit), card):
        for fact in (
            "PASS, certified",
            "one release of a new record",
            "95% confidence",
            sha256(fitted[1] / "encoder.safetensors"),
            f"infocensor {infocensor.__version__}",
            audit.date,
            "income, height, savings, town",
            f"{audit.attributes['sex'].certified:.1%}",
            "Resends: not measured",
            "A mathematical ceiling",
        ):
            assert fact in text
    by_attack = audit_html(infocensor.audit(leaky(gap=0), "s", budget=20))
    assert "PASS, by attack" in by_attack and "Not certified" not in by_attack.split("<table")[0]
    other = audit.model_copy(update={"model_sha256": "0" * 64})
    with pytest.raises(InputError, match="not of this model"):
        export_model(infocensor.load(fitted[1]), tmp_path / "other", audit=other)


def test_people_whom_one_common_row_leaves_out_loosen_the_certificate():
    table = noise(1500, person=np.arange(1500) // 5, s=np.arange(1500) // 5 % 2)
    table.loc[(table["person"] < 150) & (table.index % 5 == 0), list("abcd")] = 0
    model = table_model(table[list("abcd")])
    common = row_hashes(model.prepare(table[:1])).repeat(10)
    model = replace(model, training_rows=torch.cat([common, torch.arange(90)]))
    found = infocensor.audit(table, "s", group="person", model=model).attributes["s"]
    assert (found.certified_rows, found.certified > 0.75) == (150, True)


def test_attributes_that_cannot_be_audited_jointly_get_no_pass():
    table = noise(1200, s=np.arange(1200) % 2, t=np.arange(1200) // 2 % 2)
    table = table.assign(
        s=table["s"].where(table.index < 608), t=table["t"].where(table.index > 592)
    )
    audit = infocensor.audit(table, ["s", "t"], budget=20)
    assert (audit.exit_code, "No joint audit" in audit.warnings[0]) == (3, True)
