"""What each release stored still opens. All of it is from generated data."""

import inspect
import io
import json
import shutil
from functools import reduce
from importlib import import_module
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
import torch
from generated import loans
from harness import ROOT, cli, run

import infocensor
from infocensor.auditing.findings import read_audit
from infocensor.auditing.render import audit_html
from infocensor.cli import main
from infocensor.data.storage import read_dataset
from infocensor.jobs.ledger import read_ledger
from infocensor.pipelines.sweep_spec import read_spec
from infocensor.project.folder import Project
from infocensor.project.scaffold import create_project
from infocensor.report.bundle import report_files
from infocensor.report.page import Part, page_files

RELEASED, SECOND = ROOT / "tests/released/0.1.0", ROOT / "tests/released/0.2.0"
OUTPUTS = json.loads((SECOND / "outputs.json").read_text())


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


@pytest.mark.filterwarnings("ignore:With a noise key")
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_model_of_0_2_gives_the_same_answers_also_when_saved_again(name, tmp_path):
    infocensor.load(SECOND / name).save(tmp_path / "again")
    rows, before = loans(6, seed=1), OUTPUTS[name]
    for model in map(infocensor.load, (SECOND / name, tmp_path / "again")):
        released = model.encode(rows, seed=3)
        np.testing.assert_allclose(released, before["seeded"], atol=1e-5)
        keyed = model.encode(rows, noise_key="a key that is long enough")
        np.testing.assert_allclose(keyed, before["keyed"], atol=1e-5)
        assert model.predict(released).tolist() == before["predictions"]
    if "certificate" in before:
        table = loans(400, seed=2)
        with torch.no_grad():
            gaussian = model.censor.distribution(model.prepare(table))
        found = infocensor.certify(gaussian.mean, gaussian.scale, table["sex"], draws=2000)
        assert found.estimate == pytest.approx(before["certificate"]["estimate"], abs=1e-6)
        assert found.estimate < found.upper_bound < before["certificate"]["upper_bound"]


@pytest.mark.parametrize("edit", [{"release": "mean"}, {"classes": ["yes", "no"]}])
def test_an_edit_of_its_unsealed_record_is_still_noticed(edit, tmp_path):
    folder = shutil.copytree(SECOND / "pipeline", tmp_path / "model")
    record = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(record | edit))
    with pytest.raises(infocensor.InputError, match="was changed"):
        infocensor.load(folder)


def test_its_fitted_model_exports_with_its_audit_and_the_same_inputs(tmp_path):
    assert cli("export", SECOND / "fitted", "--out", tmp_path / "out").exit_code == 0
    assert "An earlier release made this audit" in (tmp_path / "out/MODEL_CARD.md").read_text()
    before, now = (json.loads((f / "inputs.json").read_text()) for f in (SECOND, tmp_path / "out"))
    assert {key: now[key] for key in before} == before | {"format_version": 2}


@pytest.mark.usefixtures("narrow_attackers")
def test_its_pipeline_model_is_audited_and_warns_of_what_it_cannot_know(tmp_path):
    model, dataset = SECOND / "pipeline", SECOND / "dataset.parquet"
    result = cli("encode", model, dataset, "--id", "row_id", "--out", tmp_path / "z.csv")
    assert (result.exit_code, "does not list its source's" in result.stderr) == (0, True)
    assert infocensor.audit(dataset, "sex", model=model).attributes["sex"].certified_rows == 80
    blank = infocensor.audit(loans(200, seed=1).assign(height=None), "sex", model=model)
    assert "'height' is blank" in blank.warnings[0]


def test_its_other_documents_open_whole(tmp_path):
    stored, audit = (
        json.loads((SECOND / "audit.json").read_text()),
        read_audit(SECOND / "audit.json"),
    )
    assert audit.model_dump(mode="json", exclude_unset=True) == stored
    assert "0.2.0 or earlier" in audit_html(audit)
    assert len(read_dataset(SECOND / "dataset.parquet")) == 400
    assert read_spec(SECOND / "sweep.yaml").grid
    assert Project(SECOND).params.run.tasks == ("loans_sex",)
    now = pd.read_csv(io.BytesIO(report_files(read_ledger(SECOND / "results.json"))["summary.csv"]))
    before = pd.read_csv(SECOND / "summary.csv")
    pd.testing.assert_frame_equal(now[before.columns], before)


# Internal names whose job is gone.
GONE = {
    *(f"baselines.{name}.edit" for name in ("Baseline", "Noise", "Leace", "Prediction")),
    *(
        f"jobs.encoders.BaselineJob{n}"
        for n in ("", ".data", ".seed", ".stochastic", ".label", ".run")
    ),
    *("baselines.AnyBaseline", "params.Baselines"),
    # Hand-kept lists of files. `code_hash` now takes modules.
    *("jobs.base.COMMON_CODE", "fingerprints.code_hash"),
}


def accepts(value, before):
    """Whether every call that fitted the signature `before` still fits."""
    getattr(value, "model_rebuild", lambda: None)()
    now = inspect.signature(value).parameters
    names = [word.strip(":*=") for word in before.split()]
    ordered = [word.rstrip("=") for word in before.split() if word[0] not in ":*"]
    required = {n for n, p in now.items() if p.default is p.empty and "VAR" not in p.kind.name}
    was_required = {word.strip(":") for word in before.split() if word[-1] != "="}
    positional = [n for n, p in now.items() if p.kind.name.startswith("POSITIONAL")]
    return (
        set(names) <= set(now)
        and positional[: len(ordered)] == ordered
        and required <= was_required
    )


def test_every_name_of_0_2_is_where_it_was_and_takes_the_same_calls():
    broken = set()
    for module, names in json.loads((SECOND / "names.json").read_text()).items():
        for name, before in names.items():
            try:
                value = attrgetter(name)(import_module(module))
            except AttributeError:
                value, before = None, "gone"
            if before == "gone" or (before not in (None, "**data") and not accepts(value, before)):
                broken.add(f"{module.removeprefix('infocensor.')}.{name}")
    assert broken == GONE


def test_every_command_of_0_2_keeps_its_options():
    for path, options in json.loads((SECOND / "commands.json").read_text()).items():
        command = reduce(lambda group, name: group.commands[name], path.split()[1:], main)
        assert set(options) <= {name for parameter in command.params for name in parameter.opts}


def test_an_old_path_is_the_same_module_in_a_new_process():
    script = (
        "import infocensor.serving as old, infocensor.model.serving as new; assert old is new; "
        "from infocensor.data.recipes.base import Recipe; from infocensor import runtime; "
        "from infocensor.models.methods import Standard; from infocensor.training import Schedule"
    )
    run("python", "-c", script)
