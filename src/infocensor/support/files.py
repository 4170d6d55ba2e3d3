"""Atomic writes of files and folders, and checks of output paths and format versions."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from infocensor.support.errors import InputError


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _still_writing(pid: int, leftover: Path) -> bool:
    """Returns whether the process that made a scratch file is still running.

    A process that is younger than the file has only reused the pid, as happens in containers.
    """
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).create_time() < leftover.lstat().st_ctime + 1)
    return False


def recover(path: Path) -> None:
    """Cleans up after a process that was killed while it wrote `path`.

    It restores the version that was being replaced, and deletes what was half written.
    """
    pattern = re.compile(rf"\.partial-[0-9a-f]{{8}}(?:\.(\d+))?-{re.escape(path.name)}(\.old)?")
    with suppress(OSError):
        for leftover in sorted(path.parent.glob(".partial-*")):
            match = pattern.fullmatch(leftover.name)
            if match is None:
                continue
            pid, is_previous_version = match.groups()
            if pid and _still_writing(int(pid), leftover):
                continue
            if is_previous_version and not path.exists():
                leftover.rename(path)
            _remove(leftover)


def _scratch_name(name: str) -> str:
    return f".partial-{uuid.uuid4().hex[:8]}.{os.getpid()}-{name}"


def check_writable(path: Path) -> None:
    """Raises the OSError that writing `path` would raise, so that no work is wasted first."""
    folder = Path(os.path.normpath(path.absolute().parent))
    nearest = next(parent for parent in (folder, *folder.parents) if os.path.lexists(parent))
    probe = nearest / _scratch_name(path.name)
    with _errors_naming(path, probe):
        probe.mkdir()
        try:
            # The folders on the way to it may have names that are too long.
            (probe / folder.relative_to(nearest)).mkdir(parents=True, exist_ok=True)
        finally:
            _remove(probe)


@contextmanager
def atomic(path: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yields a scratch path that replaces `path` if the block succeeds, and is deleted if not."""
    scratch = path.with_name(_scratch_name(path.name))
    previous = scratch.with_name(f"{scratch.name}.old")
    with _errors_naming(path, scratch):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if folder:
                scratch.mkdir()
            yield scratch
            if path.exists():
                # Whoever could not read the old version must not be able to read the new one.
                shutil.copymode(path, scratch)
                if folder:
                    path.rename(previous)
            scratch.replace(path)
        finally:
            if previous.exists() and not path.exists():
                previous.rename(path)
            _remove(scratch)
            _remove(previous)


@contextmanager
def _errors_naming(path: Path, scratch: Path) -> Iterator[None]:
    """Makes an OSError in the block name `path`, which is the only path that the user knows.

    It would otherwise name the scratch path, or a folder that was being made on the way to it.
    """
    try:
        yield
    except OSError as error:
        failed_path = Path(error.filename or scratch)
        if failed_path.is_relative_to(scratch) or path.is_relative_to(failed_path):
            blocked = isinstance(error, FileExistsError) and failed_path != scratch
            code = errno.ENOTDIR if blocked else error.errno
            error.filename = str(path)
            error.strerror = os.strerror(code) if code else error.strerror
        raise


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically."""
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes these files into a folder. Each file is atomic, but the set of them is not."""
    for name, content in files.items():
        write_bytes(folder / name, content)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 text file atomically."""
    write_bytes(path, text.encode())


def json_bytes(value: Any) -> bytes:
    """Returns the value as indented UTF-8 JSON. NaN and infinity are errors."""
    return (json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    """Writes a JSON file atomically."""
    write_bytes(path, json_bytes(value))


def sha256(path: Path) -> str:
    """Returns the SHA-256 checksum of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format(stored: object, newest: int, source: object) -> None:
    """Raises an InputError if a document's `format_version` is missing or above `newest`."""
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(
            f"{source} has no format_version: it is damaged, or infocensor did not write it."
        )
    if version > newest:
        raise InputError(
            f"{source} has format version {version}, and this version of infocensor reads up "
            f"to {newest}. Upgrade infocensor."
        )


def parse_versioned(content: bytes, newest: int, source: object) -> dict[str, Any]:
    """Parses a stored JSON document, and checks its `format_version`."""
    try:
        stored: dict[str, Any] = json.loads(content)
    except ValueError as error:
        raise InputError(f"{source} is damaged ({error}). Restore it or make it again.") from None
    check_format(stored, newest, source)
    return stored


def write_folder(
    folder: Path, contents: Mapping[str, bytes], private: Collection[str] = ()
) -> None:
    """Writes a whole folder atomically. Only their owner can read the `private` files."""
    with atomic(folder, folder=True) as scratch:
        for name, content in contents.items():
            (scratch / name).touch(0o600 if name in private else 0o666)
            (scratch / name).write_bytes(content)


def check_replaceable(folder: Path, ours: Sequence[str], force: bool) -> None:
    """Raises an InputError unless `folder` may be written as an output folder.

    A folder that is not empty is replaced only with `force`, and only if all its names are among
    `ours`. Our output always has the first of those, so a folder without it is someone else's.
    """
    if Path.cwd().is_relative_to(folder.resolve()):
        raise InputError(f"{folder} holds the working directory. Name a new folder for the output.")
    recover(folder)
    try:
        check_writable(folder)
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written: {error.strerror}. Choose another folder."
        ) from None
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder for the output.")
    present = {path.name for path in folder.iterdir()} - {".DS_Store"} if folder.exists() else set()
    if not present:
        return
    is_our_output = ours[0] in present
    others = sorted(present - set(ours) if is_our_output else present)
    if others:
        raise InputError(
            f"{folder} holds '{others[0]}', which we did not write, so it is never replaced. "
            "Choose another folder."
        )
    if not force:
        raise InputError(
            f"{folder} already exists. Choose another folder, or replace it with --force."
        )
