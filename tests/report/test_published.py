"""The numbers in the README and the docs are those of docs/results/."""

import shutil

import pandas as pd
import pytest
from harness import ROOT, edit_params

from benchmarks import pages, results
from infocensor.project.folder import Project
from infocensor.project.profiles import switch_on_studies
from infocensor.project.scaffold import create_project
from infocensor.report.figures import DRAWINGS
from infocensor.report.page import least_leak
from infocensor.support.errors import InputError


def outdated(root):
    return [name for name, text in pages.texts(root).items() if (root / name).read_bytes() != text]


def test_the_pages_agree_with_the_results():
    assert not outdated(ROOT), "Run `make results`."


def test_every_published_row_has_three_seeds():
    summary = pages.read_results(ROOT)["summary"]
    seeds = summary.groupby(["task", "method", "split"])["seed"].agg(tuple)
    assert len(seeds) == 6 * 9 * 2
    assert set(seeds) == {(0, 1, 2)}


def test_a_changed_result_would_be_noticed(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    summary = pd.read_csv(path := tmp_path / pages.FOLDER / "summary.csv")
    summary.assign(accuracy=summary["accuracy"] - 0.01).to_csv(path, index=False)
    assert set(pages.PAGES) <= set(outdated(tmp_path))


def test_figure_7_has_no_empty_panel_where_the_attribute_fixes_the_target():
    rows = pages.read_results(ROOT)["figure7"]
    for task, panels in (("twitter_gender", 6), ("twitter_identity", 4)):
        assert len(DRAWINGS["figure7"].draw(rows[rows["task"] == task]).axes) == panels


def test_a_run_replaces_its_own_tasks_and_leaves_only_its_own_columns():
    earlier = pd.DataFrame({"task": ["health_age", "twitter_gender"], "attack": 1, "gone": 0})
    fresh = pd.DataFrame({"task": ["utkface_race", "health_age"], "attack": 2})
    assert results.merged(earlier, fresh).to_numpy().tolist() == [
        *(["health_age", 2], ["utkface_race", 2], ["twitter_gender", 1])
    ]


@pytest.mark.parametrize(
    "change",
    [{"run.seeds": [0]}, {"attack.schedule.epochs": 2}, {"studies.figures.figure8.dims": [4]}],
)
def test_only_a_run_of_the_defaults_is_published(tmp_path, change):
    create_project(tmp_path, "cpu")
    switch_on_studies(tmp_path / "params.yaml", ())
    results.check_defaults(Project(tmp_path))
    edit_params(tmp_path, change)
    with pytest.raises(InputError, match="not as shipped"):
        results.check_defaults(Project(tmp_path))


def test_the_pages_opening_names_the_method_that_leaks_least_and_those_within_its_interval():
    table = pages.main_tables(pages.read_results(ROOT)["summary"])["table1"]
    rows = table[table["task"] == "health_age"].copy()
    assert least_leak(rows).startswith("On health_age, tilted leaks least")
    rows.loc[rows["method"] == "noise", "attack_low"] = 0
    assert "noise" in least_leak(rows).partition("overlaps")[2]
