"""A target that is a number, and the head's probabilities and signature."""

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import torch
from generated import loans
from harness import cli

import infocensor
from infocensor.leakage.information import continuous_fairness
from infocensor.tables.selection import load_selection

pytestmark = pytest.mark.usefixtures("narrow_attackers")


def priced(rows, seed=0):
    table = loans(rows, seed)
    return table.assign(price=(2e6 + 1000.5 * table["income"]).round(2)).drop(columns="repaid")


def test_a_number_is_predicted_in_its_own_units_by_all_three_heads(tmp_path):
    priced(1500).to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    options = [
        "--target",
        "price",
        "--sensitive",
        "sex",
        "--drop",
        "id",
        "--strength",
        1,
        "--epochs",
        25,
    ]
    result = cli("fit", tmp_path / "t.csv", *options, "--out", tmp_path / "m", "--verbose")
    assert (result.exit_code, "R² on 300 held-out rows" in result.stdout) == (0, True), (
        result.output
    )
    model, new = infocensor.load(tmp_path / "m"), priced(300, seed=1)
    assert 0.4 < model.report["audit"]["risks"]["membership"]["value"] < 0.6
    found = model.report["audit"]["attributes"]["sex"]
    assert found["raw_input"] > 0.9 and found["certified"] < 0.7
    assert model.report["fairness"]["sex"]["mean_gap"] < 6000

    released = model.encode(new)
    predicted = model.predict(released)
    assert np.square(predicted - new["price"]).mean() < 0.2 * new["price"].var()
    pd.DataFrame(released).add_prefix("z_").to_parquet(tmp_path / "z.parquet")
    assert (
        cli(
            "predict", tmp_path / "m", tmp_path / "z.parquet", "--out", tmp_path / "y.csv"
        ).exit_code
        == 0
    )
    np.testing.assert_allclose(pd.read_csv(tmp_path / "y.csv")["prediction"], predicted, rtol=1e-7)
    infocensor.export_model(model, tmp_path / "out")
    served = mlflow.pyfunc.load_model(tmp_path / "out/head")
    np.testing.assert_allclose(served.predict(released)["prediction"], predicted, rtol=1e-7)
    with pytest.raises(infocensor.InputError, match="no classes"):
        model.predict_proba(released)
    with pytest.raises(infocensor.InputError, match="not for a regression"):
        infocensor.fit(new, target="price", sensitive="sex", method="tilted")


@pytest.mark.parametrize(
    ("values", "task", "amount"),
    [
        (np.arange(400) % 47, None, False),
        (np.arange(400) % 47, "regression", True),
        (np.arange(400) % 47 + 0.5, None, True),
        (np.arange(400) % 47 + 0.5, "classification", False),
        (np.arange(400) % 5 + 0.5, None, False),
        (np.arange(400) * 7, None, True),
        ([f"0{code % 47}.1" for code in range(400)], "classification", False),
    ],
)
def test_a_targets_kind_follows_its_values_unless_it_is_said(values, task, amount):
    unset = {"group": None, "drop": (), "bins": None, "decimal": None}
    chosen = load_selection(loans(400).assign(y=values), "sex", target="y", task=task, **unset)
    assert (chosen.amounts is not None) == amount


def test_fairness_of_a_continuous_prediction():
    group = torch.arange(2000) % 2
    apart = continuous_fairness(torch.rand(2000) + 3 * group, group)
    assert apart["mean_gap"] == pytest.approx(3, abs=0.05)
    assert apart["mi_prediction"] == pytest.approx(np.log(2), abs=0.01)
    assert continuous_fairness(torch.rand(2000), group)["mi_prediction"] < 0.01


def test_probabilities_and_signatures_and_the_inputs_that_the_head_always_took(fitted, tmp_path):
    model = infocensor.load(fitted[1])
    released = model.encode(loans(20, seed=1))
    chances = model.predict_proba(released)
    np.testing.assert_allclose(chances.sum(1), 1, atol=1e-6)
    assert (
        np.take(model.record.classes, chances.argmax(1)).tolist()
        == model.predict(released).tolist()
    )
    infocensor.export_model(model, tmp_path / "out")
    plain = mlflow.pyfunc.load_model(tmp_path / "out/head")
    assert plain.metadata.get_output_schema().input_names() == ["prediction", "p_no", "p_yes"]
    frame = pd.DataFrame(released.astype(float)).add_prefix("z_").assign(id=1)
    np.testing.assert_allclose(plain.predict(frame)[["p_no", "p_yes"]], chances, atol=1e-5)
