"""Which value of a method's key a task gets, also in a params.yaml of an earlier format."""

import copy
import shutil
from itertools import product

import pytest
from harness import ROOT, cli, edit_params, small_project

from infocensor.pipelines.sweep import read_spec, sweep_plan
from infocensor.project.folder import Project
from infocensor.project.migration import migrate
from infocensor.project.params import parse_params
from infocensor.support.errors import InputError
from infocensor.support.settings import read_yaml, set_key

TASKS = ["health_age", "health_gender"]


def lambdas(params):
    return [params.recipe("infocensor", task).config.lambda_ for task in TASKS]


def test_a_task_beats_the_method_which_beats_the_defaults_and_an_unread_key_is_named(tmp_path):
    root = small_project(tmp_path, {"run.tasks": TASKS})
    assert lambdas(Project(root).params) == [0.25, 0.5]
    edit_params(root, {"methods.infocensor.lambda": 5})
    assert lambdas(Project(root).params) == [5, 5]
    edit_params(root, {"methods.infocensor.per_task.health_age.lambda": 2})
    assert (lambdas(Project(root).params), Project(root).params.unread_keys()) == ([2, 5], [])
    edit_params(root, {"methods.infocensor.per_task.health.lambda": 3})
    assert lambdas(Project(root).params) == [2, 3]
    assert Project(root).params.unread_keys() == ["methods.infocensor.lambda"]
    with pytest.raises(InputError, match="which wins"):
        sweep_plan(Project(root), read_spec(root / "sweep.yaml"))


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "0.3.0", "0.4.0"])
def test_a_migrated_file_means_the_same_and_then_takes_an_override(version):
    stored = read_yaml(ROOT / f"tests/released/{version}/params.yaml")
    migrated = copy.deepcopy(stored)
    assert migrate(migrated) and not migrate(migrated)
    before, after = parse_params(stored, "stored"), parse_params(migrated, "migrated")
    for method, task in product(before.blocks, before.known_tasks()):
        assert before.recipe(method, task) == after.recipe(method, task)
    set_key(migrated, "methods.infocensor.lambda", 5)
    assert lambdas(parse_params(migrated, "overridden")) == [5, 5]


def test_upgrade_keeps_the_earlier_params_and_their_comments(tmp_path, monkeypatch):
    monkeypatch.chdir(small_project(tmp_path))
    stored = shutil.copy(ROOT / "tests/released/0.4.0/params.yaml", tmp_path / "params.yaml")
    stored.write_text(content := f"# Mine.\n{stored.read_text()}")
    assert cli("upgrade").exit_code == 0
    assert (tmp_path / "params.yaml.1.old").read_text() == content
    assert stored.read_text().startswith("# Mine.") and "defaults:" in stored.read_text()
