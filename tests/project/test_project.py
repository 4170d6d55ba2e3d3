import inspect
import re
import subprocess
import sys
import zipfile

import pytest
from generated import health_table
from harness import ROOT, cli, edit_params, run, small_project

import infocensor
from infocensor import InputError
from infocensor.pipelines.sweep import read_spec, sweep_plan
from infocensor.project.folder import Project
from infocensor.support.settings import TEMPLATES, read_yaml, write_yaml


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(small_project(tmp_path / "project"))
    return tmp_path / "project"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "methods.infocensor.lamda",
            1,
            "methods.infocensor: unknown key 'lamda'. Did you mean 'lambda'",
        ),
        (
            "methods.vae.per_task.health_age.betta",
            1,
            "per_task.health_age: unknown key 'betta'. Did you mean 'beta'",
        ),
        ("methods.vae.per_task.helth_age.beta", 1, "Did you mean 'health_age'"),
        (
            "train.health.schedule.epoch",
            1,
            "train.health.schedule: unknown key 'epoch'. Did you mean 'epochs'",
        ),
        ("methods.vae.schedule.epoch", 3, "Did you mean 'epochs'"),
        ("methods.vae.network.kind", "cnn", "methods.vae, health_gender: this dataset needs"),
        ("methods.vae.dim", 0, "methods.vae: dim: Input should be greater than 0"),
        ("studies.figures.figure33", {}, "Did you mean 'figure3'"),
        ("studies.tables.table2", {"tasks": ["health_age"]}, "table2.tasks: unknown name"),
        (
            "studies.figures.frontier.curves.mine",
            {"method": "vae", "vary": "bet", "factors": [1]},
            "curves.mine.vary: unknown name 'bet'. Did you mean 'beta'",
        ),
        (
            "studies.figures.frontier.curves.default",
            {"method": "vae", "vary": "beta", "factors": [1]},
            "Rename this curve",
        ),
        ("atack", {}, "Did you mean 'attack'"),
        ("attack.schedule.epochs", 0, "attack.schedule.epochs: Input should be greater than 0"),
        ("run.methods", ["tiprd"], "Did you mean 'tiprdc'"),
        ("run.tasks", ["twitter_gender"], "Run `infocensor data add twitter PATH`"),
        ("run.seeds", [1, 1], "listed twice"),
        ("train.health.network", {"kind": "cnn"}, "needs `network: {kind: mlp}`"),
        ("format_version", 99, "Upgrade infocensor"),
        ("compute.tracking_uri", "http://me:hunter2@127.0.0.1", "holds credentials"),
    ],
)
def test_a_wrong_parameter_is_named_with_its_fix(root, key, value, message):
    edit_params(root, {key: value})
    result = cli("stage", "fetch")
    assert result.exit_code == 2
    assert message in result.stderr
    assert "hunter2" not in result.output


def test_broken_yaml_and_a_missing_source_are_explained(root):
    (root / "health.csv").unlink()
    assert "Run `infocensor data add health PATH`" in cli("stage", "fetch").stderr
    (root / "params.yaml").write_text("run: [")
    assert "not valid YAML" in cli("stage", "fetch").stderr


def test_profiles_switch_back_and_forth_and_keep_comments(tmp_path, monkeypatch):
    assert cli("init", tmp_path, "--profile", "quick").exit_code == 0
    monkeypatch.chdir(tmp_path)
    assert Project(tmp_path).params.preprocess["health"].sample == 6000
    cli("profile", "paper")
    paper = Project(tmp_path).params
    assert (paper.train["health"].schedule.epochs, paper.train["utkface"].schedule.epochs) == (
        50,
        100,
    )
    assert (paper.attack.schedule.whiten, paper.attack.schedule.patience) == (False, None)
    assert paper.recipe("infocensor", "health_gender").config.lambda_ == 0.5
    authors = paper.recipe("infocensor", "utkface_gender")
    assert (authors.config.estimator, authors.config.warm_up, authors.dim) == ("released", 0, None)
    assert not authors.config.from_standard
    assert paper.training("infocensor", "utkface_race")[1] == paper.train["utkface"].schedule
    assert len(paper.studies.listed()) == 10
    cli("profile", "cpu")
    assert read_yaml(tmp_path / "params.yaml") == read_yaml(TEMPLATES / "params.yaml")

    def comments(folder):
        return [
            line.split("#", 1)[1]
            for line in (folder / "params.yaml").read_text().splitlines()
            if "#" in line
        ]

    assert comments(tmp_path) == comments(TEMPLATES)


def test_switching_studies_on_keeps_what_the_user_set(root):
    edit_params(root, {"studies.figures.figure8": {"dims": [3]}, "run.seeds": [7]})
    assert "Unknown study 'table9'" in cli("studies", "table9").stderr
    assert "Switched on: table2, figure8." in cli("studies", "table2").output
    assert Project(root).params.run.seeds == (7,)
    cli("studies")
    params = Project(root).params
    assert (len(params.studies.listed()), params.run.seeds) == (10, (7, 0, 1))
    cli("profile", "paper")
    cli("profile", "cpu")
    assert [study.dims for study in Project(root).params.studies.listed().values()] == [(3,)]


def test_a_profile_respects_deletions_and_names_what_it_replaces(root):
    document = read_yaml(root / "params.yaml")
    del document["preprocess"]["twitter"], document["train"]["twitter"], document["methods"]["vae"]
    for task in ("twitter_identity", "twitter_gender"):
        del document["methods"]["infocensor"]["defaults"]["per_task"][task]
    document["run"]["methods"].remove("vae")
    document["methods"]["infocensor"]["lambda"] = 0.77
    write_yaml(root / "params.yaml", document)
    messages = cli("profile", "paper").stderr
    assert "Replaced your methods.infocensor.lambda: 0.77" in messages
    assert "estimator" not in messages
    assert "vae" not in Project(root).params.studies.figures.frontier.curves


def test_the_quick_profile_runs_less_but_keeps_what_the_user_chose_to_run(tmp_path, monkeypatch):
    cli("init", tmp_path, "--profile", "quick")
    monkeypatch.chdir(tmp_path)
    assert Project(tmp_path).params.run.tasks == ("health_age",)
    document = read_yaml(tmp_path / "params.yaml")
    document["run"]["tasks"] = ["health_gender"]
    del document["methods"]["vae"]
    write_yaml(tmp_path / "params.yaml", document)
    cli("profile", "cpu")
    listed = Project(tmp_path).params.run
    assert listed.tasks == ("health_gender",)
    assert listed.methods == ("standard", "adversarial", "tiprdc", "infocensor", "tilted")


def test_a_list_that_the_user_has_filled_up_is_kept_by_the_quick_profile(tmp_path, monkeypatch):
    cli("init", tmp_path, "--profile", "quick")
    monkeypatch.chdir(tmp_path)
    document = read_yaml(tmp_path / "params.yaml")
    document["run"]["tasks"] = ["health_age", "health_gender"]
    write_yaml(tmp_path / "params.yaml", document)
    cli("profile", "quick")
    assert Project(tmp_path).params.run.tasks == ("health_age", "health_gender")


def test_init_and_upgrade_lose_nothing(root):
    params = (root / "params.yaml").read_text()
    assert cli("init", root).exit_code == 2
    (root / "dvc.yaml").write_text("stages: {mine: {cmd: 'true'}}")
    assert cli("upgrade").exit_code == 0
    assert "mine" in (root / "dvc.yaml.1.old").read_text()
    assert "infocensor.version" in read_yaml(root / "dvc.yaml")["stages"]["fingerprint"]["deps"]
    assert (root / "params.yaml").read_text() == params


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_added_data_is_pushed_and_stays_out_of_git(root, tmp_path, is_upgraded):
    if is_upgraded:
        (root / ".gitignore").write_text((root / ".gitignore").read_text().replace("?*", "*"))
        cli("upgrade")
    assert cli("data", "add", "health", "health.csv").exit_code == 0
    run("dvc", "remote", "add", "--default", "team", tmp_path / "remote", cwd=root)
    run("dvc", "push", cwd=root)
    pushed = [path.read_bytes() for path in (tmp_path / "remote").rglob("*") if path.is_file()]
    assert pushed == [(root / "health.csv").read_bytes()]
    listed = ["git", "ls-files", "--others", "--exclude-standard", "data"]
    assert subprocess.check_output(listed, cwd=root, text=True) == "data/raw/health.csv.dvc\n"


def test_data_that_fails_its_check_changes_nothing(root, tmp_path):
    params = (root / "params.yaml").read_text()
    health_table().drop(columns="age_45").to_csv(tmp_path / "mine.csv")
    result = cli("data", "add", "health", tmp_path / "mine.csv")
    assert result.exit_code == 2
    assert "mine.csv has no column 'age_45'" in result.stderr
    assert "Did you mean 'utkface'" in cli("data", "add", "utkfaces", tmp_path / "mine.csv").stderr
    assert (root / "params.yaml").read_text() == params
    assert not list((root / "data/raw").iterdir())


def test_a_full_disk_gets_one_message_and_leaves_no_partial_file(root, monkeypatch):
    def fill_up(table, path, **_):
        path.write_bytes(b"PAR1")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pyarrow.parquet.write_table", fill_up)
    result = cli("stage", "preprocess", "health")
    assert result.exit_code == 2
    assert "No space left on device. Free some space" in result.stderr
    assert not [*root.rglob("*.parquet"), *root.rglob(".partial*")]


def plan_of(root, text):
    (root / "spec.yaml").write_text(text)
    return sweep_plan(Project(root), read_spec(root / "spec.yaml"))[0]


def test_a_sweep_varies_only_the_models_that_a_key_affects(root):
    plan = plan_of(
        root,
        "methods: [standard, infocensor]\nseeds: [0, 1]\ngrid:\n  methods.infocensor.lambda: "
        "[0.1, 0.2]",
    )
    weights = [
        (e.method, plan.jobs[e.model].config.get("lambda")) for e in plan.entries if e.seed == 1
    ]
    assert weights == [("standard", None), ("infocensor", 0.1), ("infocensor", 0.2)]
    plan = plan_of(root, "methods: [leace]\ngrid: {preprocess.health.sample: [200, 300]}")
    assert [entry.data_rows for entry in plan.entries] == [200, 300]


def test_a_sweep_of_a_classifier_reaches_the_method_that_starts_from_it(root):
    text = "methods: [tilted, standard]\ngrid: {baselines.prediction.schedule.epochs: [2, 3]}"
    plan = plan_of(root, text)
    models = [plan.jobs[entry.model] for entry in plan.entries]
    assert [job.base and job.base.schedule.epochs for job in models] == [2, None, 3]
    plan = plan_of(root, "methods: [tilted]\ngrid: {methods.tilted.lambda: [1, 2, 3]}")
    assert [job.method for job in plan.jobs.values() if job.kind == "train"].count(
        "prediction"
    ) == 1


def test_a_swept_dimension_wins_over_a_methods_own_on_that_dataset_alone(root):
    edit_params(root, {"studies.figures.figure7.tasks": ["health_gender"]})
    plan = plan_of(
        root, "tasks: [health_age]\nmethods: [infocensor]\nset: {train.twitter.network.dim: 3}"
    )
    assert [plan.jobs[entry.model].network.dim for entry in plan.entries] == [16]
    plan = plan_of(root, "methods: [infocensor]\ngrid: {train.health.network.dim: [3, 5]}")
    assert [plan.jobs[entry.model].network.dim for entry in plan.entries] == [3, 5]


def test_the_papers_health_rows_are_320_attacks_however_they_are_packed(root):
    text = "tasks: [health_age, health_gender]\n"
    text += "methods: [standard, adversarial, tiprdc, vae, infocensor]\n"
    # In a race, a job holds settings of one learning rate only.
    for size, jobs in ((8, 40), (3, 160), (1, 320)):
        plan = plan_of(root, text + f"set: {{attack.settings_per_job: {size}}}")
        kinds = [job.kind for job in plan.jobs.values()]
        assert (kinds.count("grid"), kinds.count("train"), kinds.count("auxiliary")) == (jobs, 9, 4)
        assert sum(len(job.settings) for job in plan.jobs.values() if job.kind == "grid") == 320


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]", "Did you mean 'seeds'"),
        ("grid: {methods.infocensor.lamda: [1]}", "Did you mean 'lambda'"),
        ("grid: {methods.infocensor.lambda: 1}", "valid list"),
        ("grid: {profile.x: [1]}", "is not a key"),
        ("name: ../elsewhere", "name"),
        (f"seeds: {list(range(2000))}", "the limit is 10,000"),
    ],
    ids=range(6),
)
def test_a_wrong_sweep_is_explained(root, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(root, text)


def test_each_public_name_is_listed_and_has_its_parameters_and_an_example():
    assert {"fit", "audit", "Method", "Attacker", "Architecture", "Spec"} <= set(dir(infocensor))
    for name in infocensor.__all__:
        public = getattr(infocensor, name)
        assert "Example:" in public.__doc__, name
        assert "Args:" in public.__doc__ or "Attributes:" in public.__doc__, name
        for parameter in inspect.signature(public).parameters if inspect.isfunction(public) else ():
            assert re.search(rf"^ +(\w+, )*{parameter}[:,]", public.__doc__, re.M), (
                name,
                parameter,
            )


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "infocensor", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "dvc", "mlflow", "prefect", "pandas"}


def test_the_wheel_holds_every_source_file(wheel):
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(
        listed, cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    expected = {
        name.removeprefix("src/") if name.startswith("src/") else f"infocensor/{name}"
        for name in names
        if name.startswith(("src/", "models/", "stages/", "pipelines/")) and (ROOT / name).is_file()
    }
    with zipfile.ZipFile(wheel) as built:
        assert {name for name in built.namelist() if ".dist-info/" not in name} == expected
        assert built.read("infocensor/templates/dvc.yaml") == (ROOT / "dvc.yaml").read_bytes()
