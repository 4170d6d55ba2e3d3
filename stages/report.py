"""Builds the one-page report from the ledgers of the run and of its studies."""

from pathlib import Path

from infocensor.files import write_bytes
from infocensor.project import Project
from infocensor.tracking.sync import mirrored_page


def run(project: Project) -> Path:
    for name, content in mirrored_page(project, project.mirror.try_update).items():
        write_bytes(project.reports / name, content)
    return project.reports / "index.html"
