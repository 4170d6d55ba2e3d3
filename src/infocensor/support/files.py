"""Writing files and folders so that a reader sees all of one or none of it."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from infocensor.support.errors import InputError


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` if the block succeeds, and vanishes if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    previous = scratch.with_name(f"{scratch.name}.old")
    try:
        if folder:
            scratch.mkdir()
        yield scratch
        if folder and path.exists():
            path.rename(previous)
        scratch.replace(path)
    except OSError as error:
        if previous.exists():
            previous.rename(path)
        if error.filename is None or str(error.filename).startswith(str(scratch)):
            error.filename = str(path)
        raise
    finally:
        _remove(scratch)
        _remove(previous)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_bytes(folder / name, content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format(stored: object, newest: int, source: object) -> None:
    """Refuses a stored document whose `format_version` this release does not know."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{source} has no format_version: it is damaged or is not ours.")
    if version > newest:
        raise InputError(
            f"{source} has format version {version}, and this release reads up to {newest}. "
            "Upgrade infocensor."
        )


def parse_versioned(content: bytes, newest: int, source: object) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(content)
    except ValueError as error:
        raise InputError(f"{source} is damaged ({error}). Restore it or make it again.") from None
    check_format(stored, newest, source)
    return stored


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    with atomic(folder, folder=True) as scratch:
        for name, content in contents.items():
            (scratch / name).write_bytes(content)


def check_replaceable(folder: Path, ours: Collection[str], force: bool) -> None:
    """A folder with content is replaced only by `force`, and only if all of it is `ours`."""
    if Path.cwd().is_relative_to(folder.resolve()):
        raise InputError(f"{folder} holds the working directory. Name a new folder for the output.")
    present = {path.name for path in folder.iterdir()} - {".DS_Store"} if folder.exists() else set()
    if not present:
        return
    if others := sorted(present - set(ours)):
        raise InputError(
            f"{folder} holds '{others[0]}', which we did not write, so it is never replaced. "
            "Choose another folder."
        )
    if not force:
        raise InputError(
            f"{folder} already exists. Choose another folder, or replace it with --force."
        )
