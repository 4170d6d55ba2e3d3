"""Making a project folder outside the checkout, and keeping its generated files current."""

import re
import sys
from itertools import count
from pathlib import Path

from infocensor.project.folder import Project
from infocensor.project.migration import migrate
from infocensor.project.model_files import keep_out_of_dvc
from infocensor.project.profiles import apply_profile
from infocensor.project.provenance import git
from infocensor.support import VERSION
from infocensor.support.errors import InputError
from infocensor.support.files import write_bytes, write_text
from infocensor.support.settings import TEMPLATES, editable_mapping, read_yaml, write_yaml

VERSION_FILE = "infocensor.version"
EXAMPLE_SWEEP = "sweep.yaml"
_PROJECT_FILES = ("params.yaml", "dvc.yaml", "run_stage.sh", ".dvc", VERSION_FILE)


def _write_pipeline(root: Path) -> None:
    """Writes dvc.yaml and the other generated files that the stages need.

    Such a project has no source code to depend on, so it depends on a file with the installed
    version instead.
    """
    pipeline = read_yaml(TEMPLATES / "dvc.yaml", editable=True)
    pipeline["stages"]["fingerprint"]["deps"][:] = [VERSION_FILE]
    write_yaml(root / "dvc.yaml", pipeline)
    write_text(root / VERSION_FILE, f"{VERSION}\n")
    keep_out_of_dvc(root)
    write_bytes(root / "run_stage.sh", (TEMPLATES / "run_stage.sh").read_bytes())
    write_text(root / ".infocensor" / "python", f"{sys.executable}\n")


def _is_in_repository(root: Path) -> bool:
    """Returns whether the folder is inside a git repository that does not ignore it."""
    is_inside = git(root, "rev-parse", "--show-toplevel") is not None
    return is_inside and git(root, "check-ignore", "dvc.yaml") is None


def _commit(root: Path) -> None:
    """Commits the generated files to a new repository, since `dvc exp run` needs a commit."""
    git(root, "add", *_PROJECT_FILES, ".gitignore", ".dvcignore", EXAMPLE_SWEEP)
    # DVC needs an author too, and a fresh machine has none.
    for key, fallback in (("user.name", "infocensor"), ("user.email", "infocensor@localhost")):
        if not git(root, "config", key):
            git(root, "config", key, fallback)
    git(root, "commit", "--message", "Start an InfoCensor project")


def create_project(root: Path, profile: str) -> None:
    """Creates a project in `root` with this profile, unless the folder already holds one."""
    for name in _PROJECT_FILES:
        if (root / name).exists():
            raise InputError(
                f"{root} already holds {name}. Choose another folder; "
                "to bring a project up to this version, run `infocensor upgrade` in it."
            )
    _write_pipeline(root)
    had_repository = _is_in_repository(root)
    made_repository = not had_repository and git(root, "init") is not None
    no_scm = "" if had_repository or made_repository else "    no_scm = true\n"
    write_text(root / ".dvc" / "config", (TEMPLATES / "dvc-config").read_text() + no_scm)
    write_text(root / ".dvc" / ".gitignore", "/config.local\n/tmp\n/cache\n")
    with (root / ".gitignore").open("a") as ignored:
        ignored.write("\n" + (TEMPLATES / "gitignore").read_text())
    write_bytes(root / "params.yaml", (TEMPLATES / "params.yaml").read_bytes())
    apply_profile(root / "params.yaml", profile)
    if not (root / EXAMPLE_SWEEP).exists():
        write_bytes(root / EXAMPLE_SWEEP, (TEMPLATES / EXAMPLE_SWEEP).read_bytes())
    if made_repository:
        _commit(root)


def _keep_copy(path: Path, content: bytes) -> Path:
    """Saves a file's earlier content beside it, and returns the copy's path."""
    copies = (path.with_name(f"{path.name}.{number}.old") for number in count(1))
    copy = next(copy for copy in copies if not copy.exists())
    write_bytes(copy, content)
    return copy


def _repair_gitignore(path: Path) -> None:
    """Replaces the patterns of earlier versions, which hid the pointers in data/raw from DVC."""
    before = path.read_bytes() if path.is_file() else b""
    if (after := re.sub(rb"(?m)^(/data/(?:raw/)?)\*(?=\r?$)", rb"\1?*", before)) != before:
        write_bytes(path, after)


def upgrade_project(project: Project) -> list[Path]:
    """Rewrites the generated files and migrates params.yaml. Returns the backups that it made."""
    root, backups = project.root, []
    params = editable_mapping(project.params_file)
    if migrate(params):
        backups.append(_keep_copy(project.params_file, project.params_file.read_bytes()))
        write_yaml(project.params_file, params)
    if not (root / VERSION_FILE).is_file():
        if backups:
            return backups
        raise InputError(f"{root} was not made by `infocensor init`. Update it with git.")
    pipeline = root / "dvc.yaml"
    before = pipeline.read_bytes() if pipeline.is_file() else None
    _write_pipeline(root)
    _repair_gitignore(root / ".gitignore")
    if before and before != pipeline.read_bytes():
        backups.append(_keep_copy(pipeline, before))
    return backups
