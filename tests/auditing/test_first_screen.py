"""The first screen decides, is the same everywhere, and states nothing misleading."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import torch

import infocensor
from infocensor.auditing.first_screen import first_screen
from infocensor.auditing.plots import risks_figure
from infocensor.auditing.render import audit_html, audit_text
from infocensor.fitting.fit_report import FitReport


def table(rows=2000, shift=0.0, seed=0):
    rng = np.random.default_rng(seed)
    sex = rng.integers(0, 2, rows)
    vectors = rng.normal(size=(rows, 8)) + shift * sex[:, None]
    return (
        pd.DataFrame(vectors)
        .add_prefix("z_")
        .assign(sex=sex, religion=rng.choice(list("ab"), rows))
    )


def certified():
    torch.manual_seed(0)
    censor = infocensor.Censor(torch.nn.Identity(), features=8, dim=2)
    torch.nn.init.constant_(censor.log_variance.bias, 8)
    rows = table()
    inputs = torch.tensor(rows.filter(like="z_").to_numpy()).float()
    return infocensor.audit(inputs, {"sex": rows["sex"]}, model=censor, all_new=True, budget=12)


def audited(budget, **options):
    return infocensor.audit(table(**options), "sex", drop="religion", budget=budget)


@pytest.mark.parametrize(
    ("make", "outcome", "status", "next_step"),
    [
        (certified, "PASS, certified", "certified (threshold", "infocensor export"),
        (lambda: audited(12), "PASS, by attack", "pass (threshold", "ship it"),
        (lambda: audited(5, shift=1), "FAIL", "FAIL (threshold", "give that --budget 5"),
        (lambda: audited(2), "CANNOT TELL", "cannot tell (threshold", "rows might settle it"),
        (lambda: audited(None), "NO VERDICT", "no threshold", "--budget"),
    ],
)
def test_each_kind_of_audit_opens_alike_in_the_terminal_and_on_the_page(
    make, outcome, status, next_step
):
    audit = make()
    screen = first_screen(audit)
    assert (screen.outcome, audit.passed) == (outcome, outcome.startswith("PASS"))
    assert screen.rows[0][-1].startswith(status)
    assert next_step in dict(screen.notes)["Next"]
    assert audit_text(audit).startswith(screen.text())
    page = html.unescape(audit_html(audit)).partition('<h2 class="details">')[0]
    cells = [cell for part in (*screen.rows, *screen.notes) for cell in part]
    assert all(cell in page for cell in [outcome, *cells])
    assert "Not certified" not in page


def test_other_columns_are_named_as_not_tested():
    assert "can infer religion" in dict(first_screen(audited(12)).notes)["Not tested"]


def test_what_an_inconclusive_audit_suggests_does_settle_it():
    advice = dict(first_screen(audited(3)).notes)["Next"]
    rows, budget = re.search(r"About ([\d,]+) rows.* --budget ([\d.]+)\.", advice).groups()
    assert audited(float(budget)).passed
    assert not audited(float(budget) - 1).passed
    # The number of rows is meant to be enough about nine times in ten.
    larger = [audited(3, rows=int(rows.replace(",", "")), seed=seed) for seed in range(4)]
    assert sum(audit.passed for audit in larger) >= 3


@pytest.fixture(scope="module")
def people_audit():
    """One class has six people, and one person has far more records than the others."""
    rng = np.random.default_rng(0)
    religion = np.where(np.arange(500) < 6, "rare", rng.choice(["a", "b"], 500))
    user = np.repeat(np.arange(500), np.where(np.arange(500) == 9, 200, 4))
    rows = pd.DataFrame({"z": list(rng.normal(size=(len(user), 8))), "user": user})
    return infocensor.audit(
        rows.assign(religion=religion[user]), "religion", group="user", budget=5
    )


def test_no_share_is_stated_for_a_class_with_few_scored_people(people_audit):
    for report in (
        audit_text(people_audit),
        html.unescape(audit_html(people_audit)),
        people_audit.summary,
    ):
        assert not re.search(
            r"\d% of the class 'rare'|rare \d|<td>rare</td>(<td>\d+</td>)*<td>[\d.]+%", report
        )
    assert re.search(
        r"the class 'rare' \([23]\)", dict(first_screen(people_audit).notes)["Who can be read"]
    )


def test_a_verdict_claims_only_the_scored_people_and_the_records_that_enough_have(people_audit):
    notes = dict(first_screen(people_audit).notes)
    assert "each of 4 records of a new person, scored on 200 people" in notes["Assumed"]
    assert "people with more than 4 records" in notes["Not tested"].lower()


def test_the_fewest_records_from_which_a_leak_shows_are_stated():
    rng, user = np.random.default_rng(0), np.repeat(np.arange(500), 16)
    rows = pd.DataFrame({"z": rng.normal(size=len(user)) + 0.5 * (user % 2), "user": user})
    audit = infocensor.audit(
        rows.assign(sex=user % 2), "sex", group="user", budget=22, metric="accuracy"
    )
    assert "shows from 16 records" in dict(first_screen(audit).notes)["Who can be read"]


def test_a_plot_shows_the_metric_that_decided_and_no_vacuous_bound():
    rows = table()
    rare = np.arange(len(rows)) % 10 == 0
    rows["z_0"] += 1.2 * rare
    audit = infocensor.audit(rows.filter(like="z_"), {"rare": rare}, budget=5)
    section = audit.attributes["rare"].model_copy(update={"certified_balanced": 0.999})
    (axes,) = risks_figure(audit.model_copy(update={"attributes": {"rare": section}})).axes
    assert axes.get_xlabel() == "balanced accuracy (%)"
    assert [label.get_text() for label in axes.get_yticklabels()] == ["Best attack", "Chance"]


def test_an_audit_in_a_notebook(tmp_path):
    audit = infocensor.audit(
        table(shift=1).rename(columns={"sex": "<b>"}), "<b>", drop="religion", budget=5
    )
    assert len(repr(audit)) < 2000
    assert "&lt;b&gt;" in audit._repr_html_()
    assert "<b>" not in audit._repr_html_()
    with pytest.raises(TypeError, match=r"\.passed"):
        bool(audit)
    row = audit.to_frame().loc["infer <b>"]
    assert (row["value"], row["verdict"]) == (audit.attributes["<b>"].balanced_accuracy, "leaks")
    assert audit.plot()._repr_png_().startswith(b"\x89PNG")
    (notes := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(infocensor.InputError, match="not an audit report"):
        audit.to_html(notes)
    assert notes.read_text() == "mine"


def test_a_terminal_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    audited(None, rows=200)
    assert "sex: attacking" in capsys.readouterr().err


def test_a_failed_fit_says_so_in_the_terminal_on_its_page_and_on_its_card(tmp_path):
    rows = table(1000).assign(y=lambda frame: frame["z_0"] > 0)
    with pytest.warns(UserWarning, match="MISSES"):
        model = infocensor.fit(
            rows,
            target="y",
            sensitive="sex",
            method="noise",
            strength=2,
            max_accuracy_loss=1,
            epochs=5,
        )
    screen = FitReport.read(model.report).first_screen()
    assert (screen.outcome, "MISSES the goal" in screen.reason) == ("FAIL", True)
    assert b"<strong>FAIL</strong> The fit missed its goal" in model.report_files["audit.html"]
    infocensor.export_model(model, tmp_path / "out")
    assert (
        (tmp_path / "out/MODEL_CARD.md")
        .read_text()
        .startswith(f"# Model card\n\n{screen.markdown()}")
    )
    assert "MISSED" in repr(model)
    assert len(repr(model)) < 200
