"""What release 0.1.0 stored still opens. Its results here are from generated data."""

import io
import shutil

import pandas as pd
from harness import ROOT, cli, run

from infocensor.ledger import read_ledger
from infocensor.project import Project
from infocensor.report.bundle import report_files
from infocensor.report.page import Part, page_files
from infocensor.scaffold import create_project

RELEASED = ROOT / "tests/released/0.1.0"


def old_project(root):
    create_project(root, "cpu")
    shutil.copy(RELEASED / "params.yaml", root)
    return Project(root)


def test_its_params_keep_their_meaning_and_need_no_studies(tmp_path, monkeypatch):
    params = old_project(tmp_path).params
    config, dim = params.recipe("infocensor", "health_age")
    assert (config.estimator, config.warm_up, dim) == ("released", 0, None)
    assert params.attack.schedule.average_steps == 0
    assert run("dvc", "stage", "list", "--name-only", cwd=tmp_path).split()[-2:] == [
        *("aggregate", "report")
    ]
    monkeypatch.chdir(tmp_path)
    assert cli("studies").exit_code == 0
    assert "figure@frontier" in run("dvc", "stage", "list", "--name-only", cwd=tmp_path)
    assert len(Project(tmp_path).params.studies.listed()) == 10


def test_its_ledger_gives_the_same_summary_and_a_page():
    ledger = read_ledger(RELEASED / "results.json")
    files, before = report_files(ledger), pd.read_csv(RELEASED / "summary.csv")
    now = pd.read_csv(io.BytesIO(files["summary.csv"]))
    pd.testing.assert_frame_equal(now[before.columns], before)
    assert now["recipe"].tolist() == [
        "lambda=1 kappa=0.5 estimator=released compression=0 dim=8",
        "scale=2 dim=8",
    ]
    assert b"not mirrored" in page_files(Part(ledger, files, None), {}, "")["index.html"]
