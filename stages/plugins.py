"""Links to the files of the user's own classes, so that DVC notices when one is edited."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from infocensor.models.methods import method_class
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.project.folder import Project
from infocensor.support.files import write_text
from infocensor.support.fingerprints import code_closure
from infocensor.support.plugins import Plugin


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
    write_text(folder / "README.txt", f"{__doc__}\n")
    for number, file in enumerate(sorted(files)):
        (folder / f"{number}-{file.name}").symlink_to(os.path.relpath(file, folder))


def run(project: Project) -> None:
    """Rebuilds artifacts/plugins: links for the attackers, and a folder for each method."""
    params, folder = project.params, project.root / "artifacts" / "plugins"
    # DVC deletes a stage's outputs before it runs, so what `dvc pull` brought is first
    # imported into the store.
    project.adopt_results()
    shutil.rmtree(folder, ignore_errors=True)
    networks = [
        t.network.plugin for t in params.train.values() if isinstance(t.network, PluginNetwork)
    ]
    _link(project, folder, params.attack.extra)
    for method in params.blocks:
        method_type = method_class(method, params.plugin(method))
        configs = (params.recipe(method, task).config for task in params.run.tasks)
        bases = sorted(set(filter(None, map(method_type.base, configs))))
        _link(project, folder / method, [*map(params.plugin, [method, *bases]), *networks])
        # A method's `train` stage depends only on its own keys of params.yaml. These files make it
        # run again when the arithmetic settings or a base method's keys change.
        write_text(folder / method / "arithmetic.txt", f"{params.compute.arithmetic()}\n")
        for base in bases:
            write_text(folder / method / f"{base}.txt", f"{params.blocks[base]}\n")
