"""Making a project folder outside the checkout, and keeping its generated files current."""

import shutil
import subprocess
import sys
from pathlib import Path

from infocensor.project.folder import Project
from infocensor.project.model_files import keep_out_of_dvc
from infocensor.project.profiles import apply_profile
from infocensor.support import VERSION
from infocensor.support.errors import InputError
from infocensor.support.files import write_bytes, write_text
from infocensor.support.settings import TEMPLATES, read_yaml, write_yaml

VERSION_FILE = "infocensor.version"
_SOURCE_FOLDERS = ("src/infocensor", "models", "stages", "pipelines")
_PROJECT_FILES = ("params.yaml", "dvc.yaml", "run_stage.sh", ".dvc", VERSION_FILE)


def _write_pipeline(root: Path) -> None:
    """Writes dvc.yaml and the other generated files that the stages need.

    Such a project has no source code for the stages to depend on, so they depend on a file with the
    installed version instead.
    """
    pipeline = read_yaml(TEMPLATES / "dvc.yaml", editable=True)
    for stage in pipeline["stages"].values():
        dependencies = stage.get("do", stage)["deps"]
        dependencies[:] = [d for d in dependencies if d not in _SOURCE_FOLDERS] + [VERSION_FILE]
    write_yaml(root / "dvc.yaml", pipeline)
    write_text(root / VERSION_FILE, f"{VERSION}\n")
    keep_out_of_dvc(root)
    write_bytes(root / "run_stage.sh", (TEMPLATES / "run_stage.sh").read_bytes())
    write_text(root / ".infocensor" / "python", f"{sys.executable}\n")


def _ensure_git(root: Path) -> bool:
    """Runs `git init` unless git already covers `root`. Returns whether DVC can use git."""
    if shutil.which("git") is None:
        return False

    def git(*arguments: str) -> int:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True).returncode

    # Status 1 means inside a repository and not ignored by it, which is where DVC can work.
    return git("check-ignore", "dvc.yaml") == 1 or git("init") == 0


def create_project(root: Path, profile: str) -> None:
    """Creates a project in `root` with this profile, unless the folder already holds one."""
    for name in _PROJECT_FILES:
        if (root / name).exists():
            raise InputError(
                f"{root} already holds {name}. Choose another folder; "
                "to bring a project up to this version, run `infocensor upgrade` in it."
            )
    _write_pipeline(root)
    no_scm = "" if _ensure_git(root) else "    no_scm = true\n"
    write_text(root / ".dvc" / "config", (TEMPLATES / "dvc-config").read_text() + no_scm)
    write_text(root / ".dvc" / ".gitignore", "/config.local\n/tmp\n/cache\n")
    with (root / ".gitignore").open("a") as ignored:
        ignored.write("\n" + (TEMPLATES / "gitignore").read_text())
    write_bytes(root / "params.yaml", (TEMPLATES / "params.yaml").read_bytes())
    apply_profile(root / "params.yaml", profile)


def upgrade_project(project: Project) -> Path | None:
    """Rewrites the generated files, and returns the backup's path if dvc.yaml changed."""
    if not (project.root / VERSION_FILE).is_file():
        raise InputError(f"{project.root} was not made by `infocensor init`. Update it with git.")
    pipeline = project.root / "dvc.yaml"
    before = pipeline.read_bytes() if pipeline.is_file() else None
    _write_pipeline(project.root)
    if before in (None, pipeline.read_bytes()):
        return None
    number = len(list(project.root.glob("dvc.yaml.*.old"))) + 1
    backup = pipeline.with_name(f"dvc.yaml.{number}.old")
    write_bytes(backup, before or b"")
    return backup
