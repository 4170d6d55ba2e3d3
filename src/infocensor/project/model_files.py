"""The files in a pipeline model's folder that DVC does not track.

DVC makes every file in its cache and remotes readable by all, which the training rows must not be.
And a refutation is written by a later stage than the one that owns the folder.
"""

from pathlib import Path

from infocensor.support.errors import InputError


def _not_yet_ignored(root: Path) -> list[str]:
    """Returns the names of the untracked files that .dvcignore does not list yet."""
    from infocensor.serving.folder import REFUTATION, TRAINING_ROWS  # Imports pandas.

    file = root / ".dvcignore"
    listed = file.read_text("utf-8").split() if file.is_file() else []
    return [name for name in (TRAINING_ROWS, REFUTATION) if name not in listed]


def keep_out_of_dvc(root: Path) -> None:
    """Adds the untracked files to the project's .dvcignore."""
    if names := _not_yet_ignored(root):
        with (root / ".dvcignore").open("a", encoding="utf-8") as file:
            file.write("\n# These stay in a model's folder, and out of DVC's cache and remotes.\n")
            file.writelines(f"{name}\n" for name in names)


def check_kept_out_of_dvc(root: Path) -> None:
    """Refuses to write a model where DVC would copy its training rows."""
    if names := _not_yet_ignored(root):
        raise InputError(
            f"{root / '.dvcignore'} does not list {' and '.join(names)}, so DVC would copy them to "
            "its cache and remotes. Run `infocensor upgrade`, or add a line for each."
        )
