"""Checks params.yaml and that every source is there, and downloads those that can be fetched."""

import shutil
from pathlib import PurePosixPath

from infocensor.data.preprocess import DOWNLOADS, is_download, locate_source
from infocensor.project.folder import Project
from infocensor.support.files import atomic


def run(project: Project) -> None:
    """Locates each dataset's source, and copies the downloaded ones into the stage's output."""
    params = project.params
    with atomic(project.root / DOWNLOADS, folder=True) as downloads:
        # DVC needs the folder to hold something even when there is nothing to download.
        (downloads / "README.txt").write_text("Fetched by `dvc repro`. Do not redistribute.\n")
        for name, source in params.run.datasets.items():
            path = locate_source(name, params.preprocess[name], source, project.root, project.state)
            if is_download(source):
                shutil.copyfile(path, downloads / PurePosixPath(source).name)
