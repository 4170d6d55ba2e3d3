"""Every study, planned, computed and reported in this process, on generated data."""

import io
import re

import pandas as pd
import pytest
from harness import cli, edit_params, mlflow_runs, small_project
from PIL import Image

from infocensor.jobs.base import run_job
from infocensor.jobs.ledger import read_ledger
from infocensor.jobs.wire import parse_job
from infocensor.pipelines.plan import project_plan, project_sources
from infocensor.pipelines.study_plan import study_plan
from infocensor.project.folder import Project
from infocensor.report.outputs import study_files
from infocensor.report.paper_tables import csv_bytes
from infocensor.stages import aggregate, preprocess, report, study
from infocensor.stages.attack import measure
from infocensor.support.files import write_bytes
from infocensor.tracking.connection import local_uri

FIGURES = [*(f"figure{number}" for number in range(3, 10)), "frontier"]
SMALLER = {
    "run.methods": ["standard", "vae", "infocensor"],
    "run.baselines": [],
    "run.splits": ["whole"],
    "run.seeds": [0, 1],
    "attack.grid": {"lr": [0.003], "dropout": [0.0], "weight_decay": [0.0]},
    "attack.classical": [],
    "studies.figures.figure3.points": 60,
    "studies.figures.figure5.draws": 200,
    "studies.figures.figure8.dims": [1, 4],
    "studies.figures.figure9.shares": [0.05, 1],
    "studies.figures.frontier.curves": {
        "vae": {"method": "vae", "vary": "beta", "factors": [1, 300]},
        "noise": {"method": "noise", "vary": "scale", "factors": [1]},
        "exact": {
            "method": "infocensor",
            "set": {"estimator": "exact", "lambda": 0.1},
            "vary": "lambda",
            "factors": [2],
        },
    },
}


def studied_project(root, changes=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(small_project(root))
        assert cli("studies").exit_code == 0
    edit_params(root, SMALLER | dict(changes))
    project = Project(root)
    preprocess.run(project, "health")
    return project


def in_process(project):
    def execute(_plan, jobs, arrived):
        # Through JSON, as a job reaches a worker.
        sent = [parse_job(job.model_dump(mode="json")) for job in jobs]
        arrived({job.key: run_job(job, project.store) for job in sent})

    return execute


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = studied_project(tmp_path_factory.mktemp("studies"))
    for split in project.params.run.splits:
        ledger = measure(project, project_plan(project).under_split(split), in_process(project))
        write_bytes(project.split_ledger(split), ledger.dump())
    aggregate.run(project)
    for name in project.params.studies.listed():
        plan = study_plan(project.params, project_sources(project), name)
        study.run(project, name, plan, in_process(project))
    report.run(project)
    return project


def data(project, name):
    return pd.read_csv(project.reports / f"{name}.csv")


def trainings(project, name):
    ledger = read_ledger(project.study_ledger(name))
    return {(e.method, *e.variant.values()): ledger.results[e.model] for e in ledger.entries}


def test_the_ablation_drops_one_term_and_the_joint_model_is_trained_on_both_attributes(project):
    losses = {
        name: set(result.summary["history"][0]) & {"representation_penalty", "prediction_penalty"}
        for (name,), result in trainings(project, "table2").items()
    }
    assert losses["only_izs"] == {"representation_penalty"}
    assert losses["only_iys"] == {"prediction_penalty"}
    assert sorted(trainings(project, "table3")["multi",].job["sensitive"]) == ["age", "gender"]


def test_studies_share_their_models_with_each_other_and_with_the_run(project):
    keys = {
        name: {entry.model for entry in read_ledger(project.study_ledger(name)).entries}
        for name in FIGURES
    }
    assert keys["figure5"] == keys["figure6"] == keys["figure7"]
    assert keys["figure3"] | keys["figure9"] < {
        entry.model for entry in read_ledger(project.ledger_file).entries
    }


def test_a_table_gives_the_mean_of_its_seeds_in_three_forms(project):
    seeds = data(project, "summary").query("method == 'standard'")["basic"]
    row = data(project, "table2").set_index("method").loc["standard"]
    half = 12.7062 * seeds.std() / 2**0.5
    assert (row["seeds"], row["basic"]) == (2, pytest.approx(seeds.mean(), abs=1e-5))
    assert row["basic_high"] - row["basic"] == pytest.approx(half, abs=1e-4)
    markdown, latex = ((project.reports / f"table2.{end}").read_text() for end in ("md", "tex"))
    assert f"{100 * row['basic']:.1f} ± {100 * half:.1f}" in markdown
    assert f"{100 * row['basic']:.1f} $\\pm$ {100 * half:.1f}" in latex
    assert latex.isascii()
    assert r"health\_gender" in latex


def test_each_swept_value_reaches_its_model(project):
    dims = {key[1]: r.job["network"]["dim"] for key, r in trainings(project, "figure8").items()}
    assert dims == {1: 1, 4: 4}
    exact = trainings(project, "frontier")["exact", 0.2].job["config"]
    assert (exact["estimator"], exact["lambda"]) == ("exact", 0.2)
    assert data(project, "figure8")["value"].tolist() == [1, 4]


def test_a_small_budget_weakens_the_attack(project):
    few, all_rows = data(project, "figure9").query("method == 'standard'")["strongest"]
    assert few < all_rows - 0.05


@pytest.mark.parametrize("name", FIGURES)
def test_a_figure_is_drawn_from_data_that_names_its_models(project, name):
    image = Image.open(project.reports / f"{name}.png").convert("L")
    assert image.getextrema() == (0, 255)
    jobs = set(data(project, name).filter(like="model_job").iloc[:, 0])
    assert jobs == {entry.model for entry in read_ledger(project.study_ledger(name)).entries}


def test_the_page_stands_alone_and_traces_each_part_to_its_run(project):
    page = (project.reports / "index.html").read_text()
    assert re.findall(r'src="(.{15})', page) == ["data:image/png;"] * len(FIGURES)
    opening = [
        "Zheng and Li",
        "<strong>health_gender",
        'href="#figure9"',
        'id="table1"',
        'id="terms"',
    ]
    places = [page.index(text) for text in (*opening, "<img", 'id="claims"', 'id="figure9"')]
    assert places == sorted(places) and page.index("also scored on rows") > places[4]
    assert set(re.findall(r'href="#(\w+)"', page)) <= set(re.findall(r'id="(\w+)"', page))
    assert read_ledger(project.ledger_file).entries[0].data_sha256 in page
    assert "not from the paper's datasets" in page
    runs = {run.info.run_id: run for run in mlflow_runs(local_uri(project.root))}
    posts = (project.reports / name for name in re.findall(r'href="(mlflow/\w+.html)', page))
    page = "".join(post.read_text().partition("<a")[0] for post in posts)
    linked = [runs[run].data.tags.get("study") for run in re.findall(r"/runs/(\w+)", page)]
    assert linked == [None, "frontier", "table2", "table3", *FIGURES[:-1]]
    verdicts = data(project, "claims").groupby("source")["verdict"].agg(set)
    assert verdicts["table4"] == {"not run"}
    assert all("not run" not in verdicts[name] for name in FIGURES[:-1])


def test_a_study_leaves_the_models_own_run_alone_and_sync_adds_nothing(project, monkeypatch):
    runs = mlflow_runs(local_uri(project.root))
    main_runs = [r for r in runs if r.data.tags["kind"] == "model" and "study" not in r.data.tags]
    assert sorted(r.data.metrics["basic_whole"] for r in main_runs) == pytest.approx(
        sorted(data(project, "summary")["basic"]), abs=1e-5
    )
    monkeypatch.chdir(project.root)
    assert cli("sync").exit_code == 0
    assert len(mlflow_runs(local_uri(project.root))) == len(runs)


def test_diverged_models_leave_every_study_drawable(tmp_path):
    project = studied_project(tmp_path, {"train.health.schedule.lr": 1e30, "run.seeds": [0]})
    for name in project.params.studies.listed():
        plan, results = study_plan(project.params, project_sources(project), name), {}
        in_process(project)(plan, plan.jobs.values(), results.update)
        rows = pd.read_csv(io.BytesIO(study_files(name, plan.ledger(results))[f"{name}.csv"]))
        assert len(rows)
        assert rows.filter(["strongest", "x", "density"]).isna().all(axis=None)


def test_class_names_stay_text_in_figures_and_spreadsheets(project):
    ledger = read_ledger(project.study_ledger("figure3"))
    for entry in ledger.entries:
        summary = ledger.results[entry.measure].summary
        summary["attribute"] = [("=1+1", r"$\broken$")[c] for c in summary["attribute_code"]]
    rows = pd.read_csv(io.BytesIO(study_files("figure3", ledger)["figure3.csv"]))
    assert set(rows["attribute"]) == {"'=1+1", r"$\broken$"}
    assert csv_bytes(pd.DataFrame({"gap": [None, "a"], "n": -1})).splitlines()[1] == b",-1,1"
