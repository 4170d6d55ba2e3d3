"""Lists all files below a folder, or raises an error.

fsspec's own `find`, `walk` and `glob` leave out a folder whose listing fails, without an error.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from infocensor.tables.lakes import LOG_FOLDERS, unless_denied

# Files and folders that Spark, Excel and operating systems leave beside the data.
HIDDEN = re.compile(r"(^|/)(\.|~\$|_[^/=]*(/|$)|Thumbs\.db$|desktop\.ini$)", re.I)
# Where `encode` keeps a manifest of each shard in a folder of outputs.
MANIFESTS = "_shards"


def is_local(system: Any) -> bool:
    """Returns whether this fsspec file system is the local one."""
    return "file" in system.protocol


def make_folder(system: Any, folder: str) -> None:
    """Creates a folder on a remote store, and on S3 its bucket, unless it exists."""
    # Whoever may write under a prefix need not be allowed to see or create the bucket.
    with unless_denied():
        system.makedirs(folder, exist_ok=True)


def remove_file(system: Any, path: str) -> None:
    """Deletes a file, if it exists."""
    system.invalidate_cache()
    # FTP reports a missing file with an error of its own, so we look first.
    with suppress(FileNotFoundError):
        system.info(path)
        system.rm_file(path)


def _matches(name: str, pattern: Sequence[str]) -> bool:
    """Returns whether a glob, given as its parts, can match this name or something below it."""
    return "**" in pattern[0] or bool(re.fullmatch(glob_translate(pattern[0]), name))


def _entries(system: Any, folder: str) -> dict[str, dict[str, Any]]:
    """Returns what lies directly in the folder, by name."""
    return {
        entry["name"].rstrip("/").rpartition("/")[2]: entry
        for entry in system.ls(folder or "/", detail=True)
        # S3 lists the placeholder of a folder inside that folder.
        if entry["name"].strip("/") != folder.strip("/")
    }


def files_below(
    system: Any, folder: str, pattern: Sequence[str] = ("**",), hidden: re.Pattern[str] = HIDDEN
) -> dict[str, int]:
    """Returns the size of each file in the folder, and in the subfolders that a glob reaches.

    Links to folders are followed. `hidden` folders are skipped. Transaction logs and our own
    manifests are always listed, since they say whether the other files can be trusted.
    """
    sizes: dict[str, int] = {}
    for name, entry in _entries(system, folder).items():
        path = f"{folder}/{name}"
        is_link = bool(entry.get("islink"))
        if is_link and is_local(system) and not Path(path).exists():
            if _matches(name, pattern) and not hidden.search(name):
                raise FileNotFoundError(f"{path} is a link to a file that is missing")
        elif not (entry["type"] == "directory" or (is_link and system.isdir(path))):
            sizes[path] = entry["size"]
        elif is_link and Path(folder).resolve().is_relative_to(Path(path).resolve()):
            # Following a link to a parent folder would never end.
            continue
        elif not hidden.search(name) and pattern[0] == "**":
            sizes |= files_below(system, path, pattern, hidden)
        elif not hidden.search(name) and len(pattern) > 1 and _matches(name, pattern):
            sizes |= files_below(system, path, pattern[1:], hidden)
        elif name == MANIFESTS or name in LOG_FOLDERS:
            sizes |= files_below(system, path, ["*"])
    return sizes
