"""The tilted prediction: its rule, its classifier, its certificate and its life as a model."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from generated import labels, loans, planted
from harness import cli, run, small_project
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import infocensor
from infocensor.fitting.conclusion import outlook
from infocensor.leakage.certificate import certify_classes
from infocensor.models.methods import METHODS
from infocensor.models.networks import Bag, Cnn, Lstm, Mlp
from infocensor.models.networks.ensemble import Trees
from infocensor.models.release import encode_all
from infocensor.models.search import Goal, Trial
from infocensor.models.tilt import Tilts, solve_tilt, tilted_releases
from infocensor.training.trainer import Schedule, build_method, finish, train_epochs

pytestmark = pytest.mark.usefixtures("narrow_attackers")


def population(seed, points, choices, sizes):
    """Equally likely inputs, with their true posteriors of the target and of each attribute."""
    rng = np.random.default_rng(seed)
    return [rng.dirichlet(np.full(size, 0.7), points) for size in (choices, *sizes)]


def optimum(gains, secrets, lambda_):
    """The best accuracy − λ · leaks of any rule, random ones too, as a linear program."""
    (points, choices), bounds = gains.shape, gains.shape[1] * len(secrets)
    # The unknowns: P(c|x) for each x and c, then a bound on P(c, s) for each attribute and c.
    joints = [
        np.r_[np.kron(column, np.eye(choices)[c]) / points, -np.eye(bounds)[a * choices + c]]
        for a, secret in enumerate(secrets)
        for column in secret.T
        for c in range(choices)
    ]
    totals = np.c_[np.kron(np.eye(points), np.ones(choices)), np.zeros((points, bounds))]
    costs = np.r_[-gains.ravel() / points, np.full(bounds, lambda_)]
    return -linprog(costs, joints, np.zeros(len(joints)), totals, np.ones(points)).fun


def weighted(secrets, metric):
    return [s / (s.shape[1] * s.mean(0)) if metric == "balanced" else s for s in secrets]


@given(
    seed=st.integers(0, 10_000),
    choices=st.integers(2, 4),
    sizes=st.lists(st.integers(2, 4), min_size=1, max_size=2),
    lambda_=st.sampled_from([0, 0.3, 1, 3]),
    metric=st.sampled_from(["accuracy", "balanced"]),
)
def test_the_rule_reaches_the_linear_programs_optimum(seed, choices, sizes, lambda_, metric):
    gains, *secrets = population(seed, 400, choices, sizes)
    posteriors = torch.tensor(np.hstack([gains, *secrets, 0 * gains])).float()
    rule = Tilts(posteriors, [choices, *sizes]).rule(lambda_, [metric])
    sent, secrets = np.eye(choices)[(posteriors @ rule.T).argmax(1)], weighted(secrets, metric)
    leaks = sum((sent.T @ secret).max(1).sum() for secret in secrets)
    reached, best = ((sent * gains).sum() - lambda_ * leaks) / 400, optimum(gains, secrets, lambda_)
    # The program may split an input between two choices, and the rule cannot.
    assert best - 0.002 - 0.005 * lambda_ * len(sizes) <= reached <= best + 1e-6


@given(seed=st.integers(0, 10_000), points=st.integers(2, 8), lambda_=st.floats(0.1, 3))
def test_on_a_few_inputs_its_weights_give_that_optimum_as_their_dual(seed, points, lambda_):
    gains, secret = population(seed, points, 3, [3])
    (weights,) = solve_tilt(torch.tensor(gains), [torch.tensor(secret)], lambda_)
    dual = (gains - lambda_ * secret @ weights.numpy().T).max(1).mean()
    assert dual == pytest.approx(optimum(gains, [secret], lambda_), abs=0.003)


@pytest.mark.parametrize("metric", ["accuracy", "balanced"])
@pytest.mark.parametrize("lambda_", [0.5, 10])
def test_its_certificate_covers_the_true_leak_in_1000_simulations(lambda_, metric):
    """At λ = 10 the best predictions nearly tie, which flatters a table fitted on the same rows."""
    gains, secret = population(0, 300, 3, [4])
    posteriors = torch.tensor(np.c_[gains, secret, 0 * gains]).float()
    sent = (posteriors @ Tilts(posteriors, [3, 4]).rule(lambda_, [metric]).T).argmax(1)
    truth = (np.eye(3)[sent].T @ weighted([secret], metric)[0]).max(1).sum() / 300
    rng, bounds = np.random.default_rng(1), []
    for _ in range(1000):
        rows = rng.integers(300, size=600)
        codes = torch.tensor((rng.random((600, 1)) > secret[rows].cumsum(1)[:, :-1]).sum(1))
        bounds.append(certify_classes(sent[rows], codes, 4, metric=metric).upper_bound)
    assert np.mean(np.array(bounds) < truth) <= 0.05
    assert np.mean(bounds) < truth + 0.09


def committee(data, network, epochs=12, **config):
    schedule, kind = Schedule(epochs=epochs, batch_size=48, lr=5e-3), METHODS["prediction"]
    method = build_method(kind, kind.Config(**config), network, schedule, data, 0)
    rows = {"rows": data.rows("train"), "validation": data.rows("validation")}
    list(train_epochs(method, data, schedule, **rows, seed=0))
    return finish(method, data, 0)


@pytest.mark.parametrize(
    ("kind", "network"),
    [
        ("vector", Mlp(hidden=(16,))),
        ("image", Cnn(hidden=(16,), channels=(4, 8, 8))),
        ("tokens", Lstm(hidden=(64,), embedding=16, recurrent=32, pooling="mean")),
        ("tokens", Bag(hidden=(8,))),
    ],
)
def test_with_each_network_the_tilt_lowers_the_leak_of_an_accurate_classifier(kind, network):
    data = planted(1500, kind)
    # The attribute now follows the target in a third of the rows.
    follows = torch.arange(1500) % 3 == 0
    secret = labels(torch.where(follows, data.target.codes, data.sensitive["s"].codes))
    data, test = replace(data, sensitive={"s": secret}), data.rows("test")
    base = committee(data, network, mirror=kind == "image")
    curve, found = tilted_releases(base.censor.backbone, data, 0, ["accuracy"]), {}
    for strength in (0, 5):
        config, start = METHODS["tilted"].strategy().at_strength(strength), (base.censor, base.head)
        method = finish(
            build_method("tilted", config, network, Schedule(), data, 0, start), data, 0
        )
        sent = encode_all(method.censor, data.inputs)
        assert torch.equal(sent.mean, curve(strength).mean)
        assert torch.equal(method.head(sent.mean).argmax(1), sent.mean.argmax(1))
        hits = sent.mean[test].argmax(1) == data.target.codes[test]
        found[strength] = hits.float().mean(), sent.certify(secret, test).estimate
    assert torch.equal(curve(0).mean, encode_all(base.censor, data.inputs).mean)
    assert found[0][0] > 0.8
    assert found[5][1] < found[0][1] - 0.04


def test_rows_that_the_classifier_is_equally_sure_of_are_partitioned():
    """Both labels are certain here, so the rule must flip some of a cell's rows, but not all."""
    data = planted(4000)
    follows, test = torch.arange(4000) % 2 == 0, data.rows("test")
    secret = labels(torch.where(follows, data.target.codes, data.sensitive["s"].codes))
    data.inputs[:, 0], data.inputs[:, 1] = data.target.codes, secret.codes
    data = replace(data, sensitive={"s": secret})
    classifier = committee(data, Mlp(hidden=(16,)), epochs=4).classifier
    sent = tilted_releases(classifier, data, 0, ["accuracy"])(3)
    assert sent.certify(secret, test).estimate < 0.58
    assert (sent.mean.argmax(1) == data.target.codes)[test].float().mean() > 0.68


def test_posteriors_that_set_the_tilt_come_from_members_that_never_saw_the_row():
    data = planted(600)
    noise = labels(torch.randint(2, (600,)))
    data = replace(data, inputs=torch.randn(600, 60), input_size=60, target=noise)
    method, rows = committee(data, Mlp(hidden=(64,), dropout=0), epochs=30), data.rows("train")
    classifier, folds = method.classifier, method.folds[rows]
    unseen = classifier.unseen(data.inputs[rows], folds)[:, :2]
    assert (unseen - 0.5).abs().mean() < 0.08
    learnt = classifier.members[0].network(data.inputs[rows])[:, :2].argmax(1) == noise.codes[rows]
    assert learnt[folds == 0].float().mean() < 0.62 < 0.9 < learnt[folds != 0].float().mean()


def test_a_persons_rows_share_a_fold():
    data = replace(planted(300), groups=np.arange(300) // 5)
    folds = committee(data, Mlp(), epochs=1, trees=0).folds[data.rows("train")].numpy()
    people = data.groups[data.rows("train")]
    assert len(set(zip(people, folds, strict=True))) == len(set(people))
    assert set(folds) == {0, 1, 2}


def test_the_trees_learn_a_rule_with_corners():
    inputs = torch.rand(3000, 5)
    codes, held = (inputs[:, 0] > 0.3).long() + (inputs[:, 3] > 0.6), torch.arange(3000) < 1000
    trees = Trees(40, 3)
    trees.boost(inputs, codes, held)
    assert (trees(inputs).argmax(1) == codes)[held].float().mean() > 0.98


def unfair_loans(rows, seed=0):
    """Men repay more often here, so the plain prediction gives sex away."""
    table = loans(rows, seed)
    men = (table["sex"] == "male") & (np.random.default_rng(seed).random(rows) < 0.6)
    return table.assign(repaid=table["repaid"].mask(men, "yes"))


def test_it_meets_a_budget_then_encodes_predicts_and_exports(tmp_path):
    unfair_loans(4000).to_csv(table := tmp_path / "loans.csv", index=False)
    options = ["--target", "repaid", "--sensitive", "sex", "--drop", "id", "--epochs", 5]
    folder = tmp_path / "model"
    options += ["--method", "tilted", "--budget", 12, "--verbose"]
    result = cli("fit", table, *options, "--out", folder)
    assert result.exit_code == 0, result.stdout
    assert "CERTIFIED within" in result.stdout
    assert "The budget can be met" in result.stdout
    model, new = infocensor.load(folder), unfair_loans(2000, 1)
    assert model.record.config["metric"] == "both"
    assert model.report["limit"][0]["excess"] > 0.12
    assert model.report["audit"]["attributes"]["sex"]["certified_rows"] == 800
    sent = model.encode(new)
    assert np.unique(sent, axis=0).tolist() == [[0, 1], [1, 0]]
    assert (model.predict(sent) == new["repaid"]).mean() > 0.7

    assert cli("export", folder, "--out", tmp_path / "export").exit_code == 0
    assert "client holds a predictor" in (tmp_path / "export/MODEL_CARD.md").read_text()
    ports = json.loads((tmp_path / "export/inputs.json").read_text())["client"][:-1]
    feeds = {
        p["name"]: new[p["name"]].to_numpy(object if p["name"] == "town" else float) for p in ports
    }
    session = onnxruntime.InferenceSession(tmp_path / "export/client.onnx")
    (ported,) = session.run(None, feeds | {"random": np.zeros((2000, 0), np.uint8)})
    assert (ported == sent).all()


def test_with_two_attributes_the_tilt_lowers_the_leak():
    options = {"target": "repaid", "drop": "id", "epochs": 8, "bins": {"savings": 2}}
    table = unfair_loans(1500).assign(savings=lambda rows: rows["income"].rank())
    with pytest.warns(UserWarning):
        report = infocensor.fit(
            table, sensitive=["sex", "savings"], method="tilted", strength=3, **options
        ).report
    assert report["trials"][0]["leak"] < report["limit"][0]["leak"] - 0.03
    assert report["trials"][0] in report["limit"]


def trial(accuracy, leak):
    bound = {"leak_bound": leak + 0.01, "excess": leak - 0.49}
    return Trial(strength=leak, status="ok", score=accuracy, leak=leak, method="tilted", **bound)


@pytest.mark.parametrize(
    ("chosen", "budget", "phrases"),
    [
        (trial(0.85, 0.75), None, ["10.0 points more", "65.0% at its", "80.0% accuracy at a leak"]),
        (
            trial(0.85, 0.65),
            0.15,
            ["on the estimated privacy-utility frontier", "up to about 80.0%"],
        ),
        (trial(0.95, 0.8), 0.01, ["more accurate than", "No method is likely", "6.0 points"]),
    ],
)
def test_fit_says_where_a_model_stands(chosen, budget, phrases):
    limit, goal = [trial(0.9, 0.7), trial(0.8, 0.6), trial(0.6, 0.55)], Goal(0.79, budget)
    text = " ".join(outlook(goal, chosen, limit, has_tried_class=False))
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert "--method" not in " ".join(outlook(goal, chosen, limit, has_tried_class=True))


def test_a_budget_keeps_a_margin_for_the_rows_that_will_certify_it():
    trials, goal = [trial(0.9, 0.589), trial(0.88, 0.575), trial(0.8, 0.55)], Goal(0, 0.1)
    assert all(map(goal.met_by, trials))
    assert goal.choose(trials).score == 0.88


def test_its_stage_trains_the_classifier_too_when_no_other_stage_has(tmp_path):
    root = small_project(tmp_path, {"compute.workers": 1})
    run("infocensor", "stage", "preprocess", "health", cwd=root)
    run("infocensor", "stage", "train", "health_gender", "tilted", cwd=root)
    results = (root / ".infocensor/store/results").glob("*.json")
    in_order = sorted((json.loads(p.read_text()) for p in results), key=lambda r: r["started"])
    assert [result["job"]["method"] for result in in_order[:2]] == ["prediction", "tilted"]
    curve = pd.read_csv(root / "artifacts/curves/health_gender-tilted.csv")
    assert list(curve["epoch"]) == [1, 2, 3, 4, 5, 6]
    assert curve["task_loss"].iloc[-1] < curve["task_loss"].iloc[0]
