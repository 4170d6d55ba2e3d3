"""Where a run came from: the git commit, our version and any DVC experiment."""

import os
import shutil
import subprocess
from pathlib import Path

from infocensor.support import VERSION


def git(root: Path, *arguments: str) -> str | None:
    """Returns the output of a git command in this folder, or None if it fails or git is missing."""
    if shutil.which("git") is None:
        return None
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def origin(root: Path) -> dict[str, str]:
    """Returns those of `version`, `commit`, `dirty` and `experiment` that are known."""
    facts = {"version": VERSION}
    if commit := git(root, "rev-parse", "--verify", "HEAD"):
        # DVC rewrites its lock file after every stage.
        changes = git(root, "status", "--porcelain", "--untracked-files=no", ".", ":!dvc.lock")
        facts |= {"commit": commit, "dirty": str(bool(changes)).lower()}
    if experiment := os.environ.get("DVC_EXP_NAME"):
        facts["experiment"] = experiment
    return facts
