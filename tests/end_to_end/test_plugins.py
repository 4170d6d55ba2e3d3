"""Users' own methods, attackers and networks, and the job keys that follow their code."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pandas as pd
import pytest
import torch
from generated import health_table, loans
from harness import LIGHT, ROOT, SMALL, cli, edit_params, run, small_project

import infocensor
from infocensor.jobs.base import run_job
from infocensor.jobs.wire import parse_job
from infocensor.pipelines.plan import project_plan
from infocensor.pipelines.sweep import read_spec, sweep_plan
from infocensor.project.folder import Project
from infocensor.report.summary import attacks_frame, summary_frame
from infocensor.stages import preprocess
from infocensor.support import fingerprints

OWN = """
from pathlib import Path

from sklearn.naive_bayes import GaussianNB
from torch import nn

from infocensor.attacks.attacker import Attacker
from infocensor.models.networks.base import Architecture

Path(MARK).touch()


class Bayes(Attacker):
    smoothing: float = 1e-9

    def fit(self, released, codes, seed):
        return GaussianNB(var_smoothing=self.smoothing).fit(released, codes)


class Shallow(Architecture):
    slope: float = 0.01

    def backbone(self, size):
        return nn.Sequential(nn.Linear(size, self.hidden[-1]), nn.LeakyReLU(self.slope))
"""


def write_own(folder):
    (folder / "own.py").write_text(f"MARK = {str(folder / 'imported')!r}{OWN}")
    shutil.copy(ROOT / "examples/own_method.py", folder)


@pytest.mark.usefixtures("shared_prefect")
def test_a_method_reaches_the_table_from_a_wheel_and_an_edit_recomputes_it_alone(wheel, tmp_path):
    site = tmp_path / "site"
    run("python", "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    env, root = {"PYTHONPATH": str(site)}, tmp_path / "my project"
    assert str(site) in run(
        "python", "-c", "import infocensor; print(infocensor.__file__)", env=env
    )
    run("infocensor", "init", root, "--profile", "quick", env=env)
    health_table().to_csv(root / "health.csv", index=False)
    write_own(root)
    mine = {"run.methods": ["standard", "mine"], "methods.mine.class": "own_method.py:OwnMethod"}
    edit_params(root, SMALL | LIGHT | mine)
    run("dvc", "repro", cwd=root, env=env)
    table = pd.read_csv(root / "reports/summary.csv").set_index("method")
    assert table.loc["mine", "attack"] < table.loc["standard", "attack"] - 0.05

    results = root / ".infocensor/store/results"
    before = set(results.iterdir())
    source = (root / "own_method.py").read_text()
    (root / "own_method.py").write_text(source.replace("means.square()", "means.abs()"))
    output = run("dvc", "repro", cwd=root, env=env)
    assert "Running stage 'train@health_gender-standard'" not in output
    fresh = [json.loads(path.read_text())["job"] for path in set(results.iterdir()) - before]
    assert sorted(job.get("method", job["kind"]) for job in fresh) == [
        "encode",
        "grid",
        "grid",
        "mine",
    ]
    assert "Running stage" not in run("dvc", "repro", cwd=root, env=env)


@pytest.fixture
def root(tmp_path):
    write_own(small_project(tmp_path, LIGHT | {"run.methods": ["standard"]}))
    preprocess.run(Project(tmp_path), "health")
    return tmp_path


def test_a_network_and_an_attacker_need_no_file_where_they_run_or_load(root):
    network = {"class": "own.py:Shallow", "slope": 0.3, "dim": 4}
    extra = [{"class": "own.py:Bayes", "smoothing": 0.1}]
    edit_params(root, {"train.health.network": network, "attack.extra": extra})
    project = Project(root)
    plan = project_plan(project)
    (root / "own.py").unlink()
    sent = {key: parse_job(job.model_dump(mode="json")) for key, job in plan.jobs.items()}
    assert all(job.key == key for key, job in sent.items())
    ledger = plan.ledger({key: run_job(job, project.store) for key, job in sent.items()})
    assert attacks_frame(ledger).set_index("attack").loc["Bayes", "accuracy"] > 0.55
    assert b"GaussianNB" not in ledger.dump()

    project.store.export(ledger.results[plan.entries[0].model], root / "model")
    (root / "imported").unlink()
    encode = ["infocensor", "encode", "model", "health.csv", "--out", "z.csv"]
    assert "--trust-code" in run(*encode, cwd=root, status=2)
    pd.DataFrame([[0] * 4], columns=[f"z_{n}" for n in range(4)]).to_csv(root / "z.csv")
    run("infocensor", "predict", "model", "z.csv", cwd=root)
    assert not (root / "imported").exists()
    run(*encode, "--trust-code", "--force", cwd=root)
    assert (root / "imported").exists()
    assert infocensor.load(root / "model", trust_code=True).censor.backbone[1].negative_slope == 0.3


def test_a_sweep_may_bring_its_own_method(root):
    (root / "spec.yaml").write_text(
        "methods: [mine, noise]\nset: {methods.mine.class: 'own_method.py:OwnMethod'}\n"
        "grid: {methods.mine.lambda: [1, 2], baselines.noise.scale: [3]}"
    )
    plan = sweep_plan(Project(root), read_spec(root / "spec.yaml"))[0]
    configs = [plan.jobs[entry.model].config for entry in plan.entries]
    assert configs == [{"lambda": 1}, {"scale": 3}, {"lambda": 2}]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("methods.mine.class", "own_method.py", "neither path/to/file.py:Class nor"),
        ("methods.mine.class", "nowhere.py:Own", "nowhere.py is missing"),
        ("methods.mine.class", "no_such_package.x:Own", "No module named 'no_such_package'"),
        ("methods.mine.class", "own_method.py:Other", "has no attribute 'Other'"),
        ("methods.mine.class", "own.py:Bayes", "must extend"),
        ("methods.mine", {"class": "own_method.py:OwnMethod", "lamda": 1}, "Did you mean 'lambda'"),
        ("methods.mine", {"lambda": 1}, "unknown name 'mine'"),
        ("attack.extra", [{"class": "own.py:Bayes", "smothing": 1}], "Did you mean 'smoothing'"),
    ],
)
def test_a_wrong_class_is_explained(root, monkeypatch, key, value, message):
    monkeypatch.chdir(root)
    edit_params(root, {key: value})
    result = cli("stage", "fetch")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.usefixtures("narrow_attackers")
def test_fit_and_audit_take_classes_too(root, monkeypatch):
    monkeypatch.chdir(root)
    options = {"target": "repaid", "sensitive": "sex", "drop": "id", "epochs": 10, "strength": 2}
    infocensor.fit(loans(600), method="own_method.py:OwnMethod", **options).save("model")
    (root / "own_method.py").unlink()
    assert infocensor.load("model").record.config == {"lambda": 2}
    audit = infocensor.audit(loans(200, seed=1), "sex", model="model", attackers=["own.py:Bayes"])
    assert "Bayes" in [attacker.name for attacker in audit.attributes["sex"].attackers]


def test_an_edit_changes_the_keys_of_the_jobs_that_run_that_code_and_no_others(root, tmp_path):
    methods = ["standard", "adversarial", "tiprdc", "vae", "tilted"]
    edit_params(root, {"run.methods": methods, "run.baselines": ["noise", "prediction"]})
    package = shutil.copytree(ROOT / "src/infocensor", tmp_path / "copy/infocensor")
    script = (
        "import json, pathlib; from infocensor.pipelines.plan import Project, project_plan; "
        "plan = project_plan(Project(pathlib.Path.cwd())); "
        "print(json.dumps({e.method: [e.model, e.job_keys()] for e in plan.entries}))"
    )

    def keys(*edited):
        for name in edited:
            with (package / name).open("a") as file:
                file.write("EDITED = True\n")
        env = os.environ | {"PYTHONPATH": str(package.parent)}
        return json.loads(
            subprocess.check_output([sys.executable, "-c", script], cwd=root, env=env)
        )

    before = keys()
    for edited, expected in (
        (
            (*(f"tables/{path.name}" for path in (package / "tables").glob("*.py")), "data/raw.py"),
            set(),
        ),
        (("report/page.py", "auditing/api.py", "fitting/search.py", "models/search.py"), set()),
        (("models/methods/adversarial.py", "models/methods/vae.py"), {"adversarial", "vae"}),
        (("models/methods/prediction.py",), {"prediction", "tilted"}),
        (("models/layers.py",), set(before)),
    ):
        after = keys(*edited)
        for part in (0, 1):
            assert {name for name in before if after[name][part] != before[name][part]} == expected
        before = after


def test_a_key_ignores_comments_docstrings_and_layout_but_no_change_of_code():
    plain = "def f(x):\n    return x + 1\n"
    described = '"""Adds."""\ndef f( x ):\n    """Adds one."""\n    return (x + 1)  # Why.\n'
    edits = [plain.replace("1", new) for new in ("2", "1.0", "True", "None", "'1'")]
    assert fingerprints.syntax_hash(plain) == fingerprints.syntax_hash(described)
    assert len({fingerprints.syntax_hash(source) for source in [plain, *edits]}) == 6


def test_a_key_covers_what_is_imported_inside_functions_and_the_libraries_versions():
    found = fingerprints.code_closure(("infocensor.models.methods.leace",))
    assert found["torch"] == torch.__version__.partition("+")[0]
    assert found["concept_erasure"] == version("concept-erasure")
    assert "infocensor.data.schema" in fingerprints.code_closure(
        (), ("from infocensor import fit",)
    )
    with pytest.raises(infocensor.InputError, match="cannot be found"):
        fingerprints.code_hash(("infocensor.no_such_module",))


@pytest.mark.usefixtures("narrow_attackers")
def test_the_example_that_varies_infocensors_loss_hides_less_with_a_larger_allowance(root):
    shutil.copy(ROOT / "examples/own_loss.py", root)
    block = {"class": "own_loss.py:WithAllowance", "estimator": "sampled", "lambda": 3, "kappa": 0}
    methods = {f"methods.{n}": block | {"allowance": a} for n, a in (("strict", 0), ("lenient", 9))}
    edit_params(root, methods | {"run.methods": ["strict", "lenient"]})
    project = Project(root)
    plan = project_plan(project)
    ledger = plan.ledger({key: run_job(job, project.store) for key, job in plan.jobs.items()})
    strict, lenient = summary_frame(ledger)["certified"]
    assert strict < lenient - 0.01
