"""What each release stored still opens. All of it is from generated data."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from generated import loans
from harness import ROOT, cli, run
from released.freeze import KEY, customers, outputs

import infocensor
from infocensor.auditing.findings import read_audit
from infocensor.auditing.render import audit_html
from infocensor.data.storage import read_dataset
from infocensor.fitting.fit_report import FitReport
from infocensor.jobs.ledger import read_ledger
from infocensor.pipelines.sweep import read_spec
from infocensor.project.folder import Project
from infocensor.project.scaffold import create_project
from infocensor.report.outputs import report_files
from infocensor.report.page import Part, page_files

RELEASED, SECOND = ROOT / "tests/released/0.1.0", ROOT / "tests/released/0.2.0"
THIRD, FOURTH = ROOT / "tests/released/0.3.0", ROOT / "tests/released/0.4.0"
OUTPUTS = json.loads((SECOND / "outputs.json").read_text())
NEWER_OUTPUTS = {
    f"{release.name}/{name}": stored
    for release in (THIRD, FOURTH)
    for name, stored in json.loads((release / "outputs.json").read_text()).items()
}
later_releases = pytest.mark.parametrize("release", [THIRD, FOURTH], ids=["0.3.0", "0.4.0"])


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
    assert b"in MLflow" in page_files(Part(ledger, files, ("run", "link")), {}, "")["index.html"]


def test_the_summary_does_not_depend_on_the_order_of_a_jobs_keys():
    ledger = read_ledger(RELEASED / "results.json")
    before = report_files(ledger)["summary.csv"]
    config = ledger.results[ledger.entries[0].model].job["config"]
    config.update({key: config.pop(key) for key in reversed(list(config))})
    assert report_files(ledger)["summary.csv"] == before


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_model_of_0_2_gives_the_same_answers_also_when_saved_again(name, tmp_path):
    infocensor.load(SECOND / name).save(tmp_path / "again")
    rows, before = loans(6, seed=1), OUTPUTS[name]
    for model in map(infocensor.load, (SECOND / name, tmp_path / "again")):
        released = model.encode(rows, seed=3)
        np.testing.assert_allclose(released, before["seeded"], atol=1e-5)
        assert model.predict(released).tolist() == before["predictions"]
    if "certificate" in before:
        table = loans(400, seed=2)
        with torch.no_grad():
            gaussian = model.censor.distribution(model.prepare(table))
        found = infocensor.certify(gaussian.mean, gaussian.scale, table["sex"], draws=2000)
        assert found.estimate == pytest.approx(before["certificate"]["estimate"], abs=1e-6)
        assert found.estimate < found.upper_bound < before["certificate"]["upper_bound"]


@pytest.mark.parametrize("edit", [{"release": "mean"}, {"classes": ["yes", "no"]}])
def test_an_edit_of_a_record_that_has_no_checksum_is_still_noticed(edit, tmp_path):
    folder = shutil.copytree(SECOND / "pipeline", tmp_path / "model")
    record = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(record | edit))
    with pytest.raises(infocensor.InputError, match="was changed"):
        infocensor.load(folder)


def test_its_fitted_model_exports_with_its_audit_and_the_same_inputs(tmp_path):
    assert cli("export", SECOND / "fitted", "--out", tmp_path / "out").exit_code == 0
    assert "An earlier release made this audit" in (tmp_path / "out/MODEL_CARD.md").read_text()
    before, now = (json.loads((f / "inputs.json").read_text()) for f in (SECOND, tmp_path / "out"))
    assert {key: now[key] for key in before} == before | {"format_version": 4}


@pytest.mark.usefixtures("narrow_attackers")
def test_its_pipeline_model_is_audited_and_warns_of_what_it_cannot_know(tmp_path):
    model, dataset = SECOND / "pipeline", SECOND / "dataset.parquet"
    result = cli("encode", model, dataset, "--id", "row_id", "--out", tmp_path / "z.csv")
    assert (result.exit_code, "does not list its source's" in result.stderr) == (0, True)
    assert infocensor.audit(dataset, "sex", model=model).attributes["sex"].certified_rows == 80
    blank = infocensor.audit(loans(200, seed=1).assign(height=None), "sex", model=model)
    assert "'height' is blank" in blank.warnings[0]


def test_its_other_documents_open_whole(tmp_path):
    stored = json.loads((SECOND / "audit.json").read_text())
    audit = read_audit(SECOND / "audit.json")
    assert audit.model_dump(mode="json", exclude_unset=True) == stored
    assert "0.2.0 or earlier" in audit_html(audit)
    assert len(read_dataset(SECOND / "dataset.parquet")) == 400
    assert read_spec(SECOND / "sweep.yaml").grid
    assert Project(SECOND).params.run.tasks == ("loans_sex",)
    now = pd.read_csv(io.BytesIO(report_files(read_ledger(SECOND / "results.json"))["summary.csv"]))
    before = pd.read_csv(SECOND / "summary.csv")
    pd.testing.assert_frame_equal(now[before.columns], before)


@pytest.mark.parametrize("name", NEWER_OUTPUTS)
def test_a_later_model_gives_the_same_answers_also_when_saved_again(name, tmp_path):
    (model := infocensor.load(THIRD.parent / name)).save(tmp_path / "again")
    for folder in (THIRD.parent / name, tmp_path / "again"):
        for key, found in outputs(folder).items():
            assert np.array(found) == pytest.approx(np.array(NEWER_OUTPUTS[name][key]), abs=1e-5)
    assert infocensor.load(tmp_path / "again").report == model.report
    assert (model.record.known_leak is None) == ("over_budget" not in name)


@later_releases
def test_the_other_documents_of_later_releases_open_whole(release):
    stored = json.loads((release / "audit.json").read_text())
    assert read_audit(release / "audit.json").model_dump(mode="json", exclude_unset=True) == stored
    assert len(read_dataset(release / "dataset.parquet")) == 400
    assert read_spec(release / "sweep.yaml").grid
    assert Project(release).params.recipe("infocensor", "loans_sex").config.estimator == "sampled"
    now = pd.read_csv(
        io.BytesIO(report_files(read_ledger(release / "results.json"))["summary.csv"])
    )
    before = pd.read_csv(release / "summary.csv")
    pd.testing.assert_frame_equal(now[before.columns], before)
    for name in ("fitted", "amount", "selective"):
        stored = infocensor.load(release / name).report
        assert stored["conclusion"] in FitReport.read(stored).text(verbose=True)


@later_releases
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_their_outputs_are_read_and_count_as_earlier_ones(tmp_path, release, suffix):
    z, y = (shutil.copy(release / f"{name}.{suffix}", tmp_path) for name in "zy")
    read = pd.read_csv if suffix == "csv" else pd.read_parquet
    assert cli("predict", release / "fitted", z, "--id", "id", "--out", y).exit_code == 0
    pd.testing.assert_frame_equal(read(y), read(release / f"y.{suffix}"), atol=1e-5)
    loans(3).to_csv(rows := tmp_path / "new.csv", index=False)
    assert cli("encode", release / "fitted", rows, "--id", "id", "--out", z).exit_code == 0
    assert len(read(z)) == 3


@pytest.mark.usefixtures("narrow_attackers")
def test_a_model_that_hashed_its_peoples_ids_in_lower_case_still_knows_them(tmp_path):
    infocensor.load(FOURTH / "grouped").save(tmp_path / "again")
    for model in (FOURTH / "grouped", tmp_path / "again"):
        audit = infocensor.audit(customers(seed=1), "sex", group="customer", model=model)
        assert audit.seen_rows == 0.8 * 900


def test_a_shard_that_0_4_wrote_in_the_inputs_order_is_redone_without_force(tmp_path):
    loans(6, seed=1).to_csv(tmp_path / "new.csv", index=False)
    command = ["encode", FOURTH / "fitted", tmp_path / "new.csv", "--id", "id", "--noise-key", KEY]
    cli(*command, "--out", tmp_path / "index")
    note = tmp_path / "index/_shards/new.parquet.json"
    now, stored = (json.loads(file.read_text()) for file in (note, FOURTH / "shard_note.json"))
    assert stored["terms"] | {"dates": None} == now["terms"]
    # These three describe files on the machine that wrote the note.
    note.write_text(json.dumps(stored | {key: now[key] for key in ("source", "input", "output")}))
    assert "Wrote 6 rows" in cli(*command, "--out", tmp_path / "index").stderr
    assert "1 of 1 shards were done" in cli(*command, "--out", tmp_path / "index").stderr
