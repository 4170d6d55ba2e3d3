"""Works out each stage's jobs from params.yaml, the data and the code.

A stage depends on its own file under artifacts/plan, so it runs again only if its jobs change.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from infocensor.jobs.ledger import Plan
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.project.folder import Project
from infocensor.project.params import Params
from infocensor.support.files import json_bytes, write_files, write_text
from infocensor.support.fingerprints import code_closure
from infocensor.support.plugins import Plugin
from infocensor.support.text import say


def _link(project: Project, folder: Path, plugins: Iterable[Plugin | None]) -> None:
    """Fills a folder with symbolic links to the plug-ins' files and the code that they import."""
    files = set[Path]()
    for plugin in filter(None, plugins):
        if plugin.source:
            imported = code_closure((), (plugin.source,))
            files.add(project.root / plugin.place)
        else:
            imported = code_closure((plugin.place,))
        files |= {
            path
            for name, path in imported.items()
            if isinstance(path, Path) and not name.startswith("infocensor.")
        }
    folder.mkdir()
    for number, file in enumerate(sorted(files)):
        (folder / f"{number}-{file.name}").symlink_to(os.path.relpath(file, folder))


def _plugins(params: Params) -> list[Plugin | None]:
    """Returns the user's methods, networks and attackers."""
    networks = [training.network for training in params.train.values()]
    own_networks = [network.plugin for network in networks if isinstance(network, PluginNetwork)]
    return [*map(params.plugin, params.blocks), *own_networks, *params.attack.extra]


def _attacks(plan: Plan) -> dict[str, Any]:
    return {"profile": plan.profile, "models": [e.model_dump(mode="json") for e in plan.entries]}


def run(project: Project, plan: Plan, studies: Mapping[str, Plan]) -> str:
    """Rebuilds artifacts/plan, and returns a line that says how much there is to do."""
    params, artifacts = project.params, project.root / "artifacts"
    for key in params.unread_keys():
        say(f"Warning: no task reads {key} in params.yaml, since `per_task` sets it for each.")
    # DVC deletes a stage's outputs before it runs, so what `dvc pull` brought is first
    # imported into the store.
    project.adopt_results()
    files: dict[str, Any] = {
        f"train/{task}-{method}": {}
        for task, method in product(params.run.tasks, params.run.methods + params.run.baselines)
    }
    for entry in plan.entries:
        job = {"key": entry.model, **plan.jobs[entry.model].own_fields()}
        files[f"train/{entry.task}-{entry.method}"][entry.folder] = job
    files |= {f"attack/{split}": _attacks(plan.under_split(split)) for split in params.run.splits}
    for name, study in studies.items():
        files[f"studies/{name}"] = _attacks(study)
    folder = artifacts / "plan"
    shutil.rmtree(folder, ignore_errors=True)
    write_files(folder, {f"{name}.json": json_bytes(value) for name, value in files.items()})
    # An edit of a linked file changes this stage's output, so DVC runs the stage again.
    _link(project, folder / "plugins", _plugins(params))
    # Later stages depend on these folders, and DVC warns of one that is empty.
    for name in ("models", "baselines", "studies"):
        write_text(artifacts / name / "README.txt", f"`dvc repro` writes any {name} here.\n")
    return f"Planned {len(plan.entries)} models and {len(plan.jobs)} jobs."
