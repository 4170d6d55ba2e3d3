"""Links to the files of the user's own classes, so that DVC notices when one is edited."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from infocensor.models.networks.own import OwnNetwork
from infocensor.project.folder import Project
from infocensor.support.files import write_text
from infocensor.support.fingerprints import code_closure
from infocensor.support.plugins import Plugin


def _link(project: Project, folder: Path, plugins: Iterable[Plugin | None]) -> None:
    files = set[Path]()
    for own in filter(None, plugins):
        found = code_closure((), (own.source,)) if own.source else code_closure((own.place,))
        files |= {project.root / own.place} if own.source else set()
        files |= {
            path
            for name, path in found.items()
            if isinstance(path, Path) and not name.startswith("infocensor.")
        }
    write_text(folder / "README.txt", f"{__doc__}\n")
    for number, file in enumerate(sorted(files)):
        (folder / f"{number}-{file.name}").symlink_to(os.path.relpath(file, folder))


def run(project: Project) -> None:
    params, folder = project.params, project.root / "artifacts" / "plugins"
    shutil.rmtree(folder, ignore_errors=True)
    networks = [
        t.network.plugin for t in params.train.values() if isinstance(t.network, OwnNetwork)
    ]
    _link(project, folder, params.attack.extra)
    for method in params.blocks:
        _link(project, folder / method, [params.plugin(method), *networks])
