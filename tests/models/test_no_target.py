"""Censoring embeddings that have no task label, on generated ones."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from generated import embeddings, labels, loans
from harness import cli, run

import infocensor
from infocensor.attacks.attacker import Case
from infocensor.attacks.classical import run_attackers
from infocensor.attacks.grid import accuracy
from infocensor.data.dataset import AttackRows
from infocensor.data.splits import validating_on_unseen
from infocensor.evaluation.suites import SHIPPED
from infocensor.leakage.neighbours import neighbours_kept, top_rows
from infocensor.models.release import Release
from infocensor.models.search import Trial, knee

pytestmark = pytest.mark.usefixtures("narrow_attackers")


def matrix(table):
    return torch.from_numpy(np.stack(table["e"]))


def fitted(tmp_path, *options, status=0, rows=3000):
    embeddings(rows).to_parquet(tmp_path / "e.parquet")
    named = ["--sensitive", "s", "--probe", "topic", "--out", tmp_path / "model", "--force"]
    result = cli("fit", tmp_path / "e.parquet", *named, *options, "--verbose")
    assert result.exit_code == status, result.output
    return infocensor.load(tmp_path / "model"), result


def test_a_measured_release_hides_what_leace_leaves_and_goes_into_a_cosine_index(tmp_path):
    model, result = fitted(tmp_path, "--min-neighbours", 45)
    assert "Only the embedding is an input, and not id." in result.stderr
    raw, leace, noise, ours = model.report["compared"].values()
    assert model.record.method == "geometry"
    assert "neighbours" in model.report["chosen"] and "accuracy" not in model.report["chosen"]
    assert min(raw["attacks"]["s"], noise["attacks"]["s"]) > 0.85 and leace["attacks"]["s"] > 0.75
    assert ours["attacks"]["s"] < 0.65 and ours["neighbours"] >= 0.45
    assert raw["neighbours"] == pytest.approx(1, abs=1e-3) and ours["probes"]["topic"] > 0.9
    assert ours["found"] >= 0.99 and "for their own content" in " ".join(result.stdout.split())
    assert model.report["audit"]["attributes"]["s"]["certified"] is None
    assert "MEASURED, NOT CERTIFIED" in result.stdout and "vacuous" not in result.stdout

    new = embeddings(600, seed=1)
    unit = torch.nn.functional.normalize(torch.from_numpy(model.encode(new)), dim=1)
    nearest = (unit @ unit.T).fill_diagonal_(-2).topk(10).indices
    before = torch.nn.functional.normalize(matrix(new) - matrix(new).mean(0), dim=1)
    truth = (before @ before.T).fill_diagonal_(-2).topk(10).indices
    assert (nearest[:, :, None] == truth[:, None]).any(2).double().mean() > 0.42

    new.to_parquet(file := tmp_path / "new.parquet")
    gate = ["audit", file, "--model", tmp_path / "model", "--sensitive", "s", "--budget", 25]
    assert cli(*gate).exit_code == 0
    strict = cli(*gate, "--certified")
    assert (strict.exit_code, "it is not certified" in strict.stdout) == (3, True)

    out = tmp_path / "z.csv"
    assert cli("encode", tmp_path / "model", file, "--id", "topic", "--out", out).exit_code == 2
    assert cli("encode", tmp_path / "model", file, "--id", "id", "--out", out).exit_code == 0
    assert "predicts nothing" in cli("predict", tmp_path / "model", out).stderr
    assert cli("export", tmp_path / "model", "--out", tmp_path / "out").exit_code == 0
    assert "**MEASURED, NOT CERTIFIED" in (tmp_path / "out/MODEL_CARD.md").read_text()
    assert not (tmp_path / "out/head").exists()


def test_the_default_keeps_self_retrieval_under_a_low_goal_and_reports_real_queries(tmp_path):
    (queries := embeddings(200, seed=3)).to_parquet(tmp_path / "q.parquet")
    goal = ["--min-neighbours", 5, "--strength", 1, "--epochs", 8]
    model, _ = fitted(tmp_path, *goal, "--queries", tmp_path / "q.parquet", rows=1500)
    raw, *_, ours = model.report["compared"].values()
    assert (ours["found"] >= 0.99, raw["queries"]) == (True, 1)
    assert ours["queries"] == model.report["audit"]["neighbours"]["queries"]

    new = embeddings(1000, seed=1)
    released, asked, again = (torch.from_numpy(model.encode(rows)) for rows in (new, queries, new))
    assert (top_rows(again, released) == torch.arange(1000)[:, None]).any(1).double().mean() > 0.98
    before, after = top_rows(matrix(queries), matrix(new)), top_rows(asked, released)
    found = infocensor.audit(new, "s", model=model, queries=queries).neighbours
    assert found.queries == pytest.approx(
        int((before[:, :, None] == after[:, None]).sum()) / 2000, abs=0.03
    )


def few_tell(rows, seed=0):
    """A fifth of the rows give `s` away, and the others hold no trace of it."""
    table = embeddings(rows, seed)
    vectors, rng = np.stack(table["e"]), np.random.default_rng(seed + 9)
    telling = rng.random(rows) < 0.2
    vectors[:, :2] = 0.1 * rng.normal(size=(rows, 2))
    vectors[:, 0] += 6 * telling * (2 * table["s"].to_numpy() - 1)
    return table.assign(e=list(vectors)), telling


def test_selective_quantises_the_rows_that_leak_and_few_of_the_others(tmp_path):
    options = {"sensitive": "s", "features": "e", "method": "selective", "min_neighbours": 55}
    model = infocensor.fit(few_tell(2000)[0], **options)
    ours, raw = (model.report["compared"][name] for name in ("selective", "raw"))
    assert ours["neighbours"] >= 0.55 and ours["attacks"]["s"] < raw["attacks"]["s"]
    assert "only by its topic" in model.report["conclusion"]
    assert ours["found"] < 0.95 < raw["found"]
    names = {found["name"] for found in model.report["audit"]["attributes"]["s"]["attackers"]}
    assert "logistic, without training rows" in names

    model.save(tmp_path / "model")
    (new, telling), opened = few_tell(500, seed=1), infocensor.load(tmp_path / "model")
    first, second = (torch.from_numpy(opened.encode(new)) for _ in range(2))
    quantised = torch.cosine_similarity(first, second).numpy() < 0.9
    assert quantised[telling].mean() > 0.98 and quantised[~telling].mean() < 0.3
    infocensor.export_model(opened, tmp_path / "out")
    assert "only by its topic" in (tmp_path / "out/MODEL_CARD.md").read_text()
    assert "expected releases" in run("python", tmp_path / "out/client.py")


def test_a_gate_on_resent_records_sends_every_attacker_against_their_average():
    model = infocensor.CensorTransformer(strength=0.01, noise=10, epochs=2, random_state=0)
    known, new = embeddings(600), embeddings(1500, seed=1)
    model.fit(matrix(known).numpy(), sensitive_features=known["s"])
    asked = {"sensitive": {"s": new["s"].to_numpy()}, "model": model.model_, "budget": 20}
    once, resent = (
        infocensor.audit(matrix(new).numpy(), releases=count, **asked).attributes["s"]
        for count in (1, 1000)
    )
    assert (once.verdict, resent.verdict) == ("no_leak_found", "leaks")
    names = {found.name for found in resent.attackers}
    assert {f"{name} on the average" for name in ("quadratic", "inversion", "reading")} <= names
    assert resent.best_attack.accuracy > once.best_attack.accuracy + 0.1


def test_attackers_are_chosen_on_rows_that_the_encoder_did_not_train_on():
    rows, people = AttackRows(*torch.arange(1000).split([640, 160, 200])), np.arange(1000) // 2
    trained = people % 4 > 0
    moved = validating_on_unseen(rows, people % 2, people, trained, 0)
    assert len(moved.validation) == 160 and not trained[moved.validation].any()
    assert sorted([*moved.train.tolist(), *moved.validation.tolist()]) == list(range(800))
    assert not set(people[moved.train]) & set(people[moved.validation])
    assert validating_on_unseen(rows, people % 2, people, np.ones(1000, bool), 0) is rows


def test_inversion_infers_the_attribute_when_half_of_the_rows_are_pure_noise():
    table = embeddings(4000)
    raw, secret = matrix(table), torch.tensor(table["s"].to_numpy())
    drowned = (torch.arange(4000) % 2 == 0)[:, None]
    released = torch.where(drowned, torch.randn_like(raw), raw * torch.logspace(-2, 0, 24))
    # The raw vector gives about 95%, and half of the rows are noise.
    assert attacks(released, secret, raw, "inversion")[0] > 0.68


def test_a_certified_release_is_one_of_a_few_centroids_under_an_exact_bound(tmp_path):
    model, result = fitted(tmp_path, "--certified", "--budget", 14)
    found = model.report["audit"]["attributes"]["s"]
    assert (model.report["mode"], found["verdict"]) == ("certified", "certified")
    assert found["best_attack"]["low"] < found["certified"] < 0.65
    assert model.report["compared"]["centroid"]["probes"]["topic"] > 0.9
    assert "MEASURED" not in result.stdout

    new = embeddings(20_000, seed=1)
    released = model.encode(new)
    distinct, cell = np.unique(released, axis=0, return_inverse=True)
    assert len(distinct) <= 8
    assert pd.crosstab(cell, new["s"]).max(axis=1).sum() / len(new) < found["certified"]
    infocensor.export_model(model, tmp_path / "out")
    feeds = {"e": matrix(new).double().numpy(), "random": np.zeros((len(new), 0), np.uint8)}
    (exported,) = onnxruntime.InferenceSession(tmp_path / "out/client.onnx").run(None, feeds)
    assert (exported == released).all(1).mean() > 0.999


def test_a_certificate_that_misses_its_budget_tries_fewer_centroids_not_more_tilt():
    options = {"sensitive": "s", "features": "e", "certified": True, "budget": 0.1}
    with pytest.warns(UserWarning, match="NO MODEL met"):
        trials = infocensor.fit(embeddings(600), **options).report["trials"]
        pinned = infocensor.fit(embeddings(600), centroids=6, **options).report["trials"]
    assert [(t["strength"], t["centroids"]) for t in trials] == [(2, 8), (2, 5), (2, 4)]
    assert [t["centroids"] for t in pinned] == [6]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--epochs", 2, "--min-neighbours", 99.9], "MISSES the goal"),
        (["--certified", "--budget", 0.1], "NO MODEL met"),
        (["--epochs", 2, "--budget", 1, "--min-neighbours", 90, "--strength", 0], "EXCEEDS the"),
    ],
)
def test_a_missed_goal_exits_with_1(options, said, tmp_path):
    _, result = fitted(tmp_path, *options, status=1, rows=600)
    assert said in result.stdout


def test_the_knee_weighs_neighbours_and_leak_alike():
    def trial(kept, leak):
        return Trial(strength=kept, status="ok", score=kept, leak=leak, blind=0.5)

    trials = [trial(0.9, 0.85), trial(0.6, 0.55), trial(0.2, 0.5)]
    assert knee(trials, trial(1.0, 0.9)) is trials[1]
    assert knee([trial(0.9, 0.502), trial(0.3, 0.5)], trial(1.0, 0.503)).score == 0.9


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"min_neighbours": 0.5}, "in percent"),
        ({"target": "repaid", "certified": True}, "no --target"),
        ({"method": "tilted"}, "Choose from: centroid, geometry, leace, noise, selective"),
        ({"target": "repaid", "method": "geometry"}, "not for a target of classes"),
        ({"certified": True, "method": "noise"}, "releases a centroid"),
        ({"method": "selective", "strength": 2}, "share.*less than or equal to 1"),
        ({"probe": "sex"}, "to be hidden"),
        ({"features": "sex"}, "cannot be an input"),
        ({"drop": ()}, "'id' looks like an id"),
        ({"text": "town"}, "with --backbone"),
        ({"features": "height"}, "two inputs"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(options, said):
    with pytest.raises(infocensor.InputError, match=said):
        infocensor.fit(loans(300), sensitive="sex", **{"drop": "id"} | options)


def test_neighbours_ignore_rotation_scale_and_shift_and_a_sorted_file():
    raw = torch.randn(500, 8)
    turned = 3 * raw @ torch.linalg.qr(torch.randn(8, 8)).Q + 5
    assert neighbours_kept(raw, turned).kept > 0.999
    assert neighbours_kept(raw, torch.randn(500, 8)).kept == pytest.approx(10 / 499, abs=0.01)
    angles = torch.linspace(0, 6, 500)
    circle = torch.stack([angles.sin(), angles.cos()], 1)
    assert neighbours_kept(circle, torch.ones(500, 2)).kept < 0.04


def attacks(released, secret, raw, *names):
    rows = AttackRows(*torch.arange(len(secret)).split([len(secret) - 1500, 500, 1000]))
    case = Case(Release(released), labels(secret), rows, 0, schedule=SHIPPED.schedule, raw=raw)
    truth = case.labels.codes[rows.test]
    return [
        max(accuracy(found.test, truth) for found in run_attackers(case, [name]).values())
        for name in names
    ]


def test_non_linear_attackers_find_what_a_linear_eraser_leaves_and_nothing_in_noise():
    table = embeddings(4000)
    raw, secret = matrix(table), torch.tensor(table["s"].to_numpy())
    # Only the first entry's mean depends on `s`.
    erased = raw[:, 1:]
    names = ("quadratic", "inversion", "reading")
    linear, *others = attacks(erased, secret, raw, "logistic", *names)
    assert linear < 0.58 and min(others) > 0.7
    # The scored rows' raw vectors give `s` away, so any use of them would show.
    assert max(attacks(torch.randn_like(raw), secret, raw, *names)) < 0.56


def test_a_reference_adds_the_geometry_and_the_inversion_and_must_line_up(tmp_path):
    table = embeddings(800).assign(s=lambda t: t["s"].where(t.index % 100 > 0))
    table.to_parquet(tmp_path / "raw.parquet")
    turned = matrix(table) @ torch.linalg.qr(torch.randn(24, 24)).Q
    table[["id", "s"]].assign(z=turned.tolist()).to_csv(tmp_path / "z.csv", index=False)
    command = [
        "audit",
        tmp_path / "z.csv",
        "--sensitive",
        "s",
        "--drop",
        "id",
        "--json",
        "--reference",
    ]
    result = cli(*command, tmp_path / "raw.parquet")
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert found["neighbours"]["kept"] > 0.99 and found["attributes"]["s"]["raw_input"] > 0.85
    assert {"inversion", "reading"} <= {a["name"] for a in found["attributes"]["s"]["attackers"]}
    table[::-1].to_parquet(tmp_path / "by_id.parquet", index=False)
    assert json.loads(cli(*command, tmp_path / "by_id.parquet").stdout) == found
    for name, wrong, said in (
        ("short", table[1:], "799 rows"),
        ("mixed", table[::-1].drop(columns="id"), "differ in"),
        ("capitals", table[::-1].drop(columns="id").rename(columns=str.upper), "differ in"),
    ):
        wrong.to_parquet(tmp_path / f"{name}.parquet")
        assert said in cli(*command, tmp_path / f"{name}.parquet").stderr
