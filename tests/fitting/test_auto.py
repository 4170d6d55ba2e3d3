"""`fit` compares a vector with a class, and says what it chose."""

import numpy as np
import pandas as pd
import pytest

import infocensor
from infocensor.fitting.choice import _better, _tied
from infocensor.fitting.fit_report import FitReport
from infocensor.models.search import Goal, Trial


@pytest.fixture(scope="module")
def rows():
    rng, person = np.random.default_rng(0), np.arange(1600) // 2
    table = (
        pd.DataFrame(rng.normal(size=(1600, 6))).add_prefix("x").assign(person=person, s=person % 2)
    )
    return table.assign(x1=table["x1"] + 2 * table["s"], y=np.where(table["x0"] > 0, 10, 2))


@pytest.fixture(scope="module")
def model(rows):
    return infocensor.fit(rows, target="y", sensitive="s", group="person", epochs=8)


def test_by_default_both_methods_are_tried_and_the_choice_is_explained(model):
    report = FitReport.read(model.report)
    assert {trial.method for trial in report.trials} == {"infocensor", "tilted"}
    assert report.choice.startswith(f"Chose {model.record.method} at strength")
    assert "preferred" in report.choice
    assert model.report["accuracy"] > 0.9
    assert report.audit.attributes["s"].best_attack.accuracy < 0.6
    assert len(report.text().splitlines()) < 35 < len(report.text(verbose=True).splitlines())


def test_classes_name_the_columns_of_the_probabilities(model, rows):
    released = model.encode(rows[:50], accept_leak=True)
    assert model.classes_.tolist() == [2, 10]
    assert (
        model.classes_[model.predict_proba(released).argmax(1)] == model.predict(released)
    ).all()


def test_encode_says_when_a_person_has_far_more_records_than_were_audited(model, rows, tmp_path):
    model.save(tmp_path / "model")
    options = {"ids": range(30), "group": [7] * 30, "noise_key": "k" * 16, "accept_leak": True}
    with pytest.warns(UserWarning, match="One person has 30 records, .* covers only 2"):
        infocensor.load(tmp_path / "model").encode(rows[:30], **options)


@pytest.mark.parametrize(
    "options", [{"strength": 1}, {"recipe": "authors"}, {"dim": 4}, {"target": None}]
)
def test_auto_is_refused_beside_options_of_one_method(rows, options):
    with pytest.raises(infocensor.InputError, match="--method auto needs"):
        infocensor.fit(rows, **{"target": "y", "sensitive": "s", "method": "auto", **options})


def trial(score, leak, **keys):
    return Trial(
        **{"strength": 1, "status": "ok", "score": score, "leak": leak, "excess": 0, **keys}
    )


@pytest.mark.parametrize(
    ("vector", "sent_class", "winner"),
    [
        (trial(0.8, 0.9, is_estimate=True, attack=0.52), trial(0.8, 0.6), 0),
        (trial(0.8, 0.59), trial(0.8, 0.6), 1),
        (trial(0.7, 0.5), trial(0.8, 0.6), 1),
        (trial(0.8, 0.7), trial(0.7, 0.5), 0),
    ],
)
def test_methods_are_compared_by_attack_among_those_that_keep_the_accuracy(
    vector, sent_class, winner
):
    assert (
        _better(vector, sent_class, Goal(0.79, None), margin=0.02) is (vector, sent_class)[winner]
    )


def test_leaks_within_sampling_error_are_a_tie():
    trials = [trial(0.8, 0.58), trial(0.8, 0.59), trial(0.5, 0.5)]
    assert _tied(trials, Goal(0.79, None), margin=0.02) == trials[:2]
    assert not _tied(trials, Goal(0.79, None), margin=0.005)
