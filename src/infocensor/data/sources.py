"""Reading the files of a download, be it a folder, a zip or tar archive, or a folder of those.

Nothing is ever extracted to disk.
"""

import hashlib
import io
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import fsspec
import pandas as pd

from infocensor.data.images import IMAGE_SUFFIXES
from infocensor.support.errors import InputError
from infocensor.support.files import sha256, write_bytes
from infocensor.support.text import counted, say
from infocensor.tables.frames import Use, check_size
from infocensor.tables.lakes import log_files, refuse_lake
from infocensor.tables.listing import files_below
from infocensor.tables.reader import MAX_TEXT_BYTES, read_shards, read_table
from infocensor.tables.shards import Shard, folder_and_above, locate, tables_among

MAX_FILE_BYTES = 512 << 20
MAX_TOTAL_BYTES = 20 << 30
TABLE_SUFFIXES = (".csv", ".tsv")

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
_SYSTEM_FILE = re.compile(r"(^|/)(\.[^/]*|__MACOSX|Thumbs\.db|desktop\.ini)(/|$)", re.IGNORECASE)


class SourceFile(NamedTuple):
    """A file in a folder or an archive. `read` works only until the next file is requested."""

    path: PurePosixPath
    size: int
    read: Callable[[], bytes]

    def has_suffix(self, *suffixes: str) -> bool:
        """Returns whether it has one of these suffixes, and is not a hidden or system file."""
        return self.path.suffix.lower() in suffixes and not _SYSTEM_FILE.search(str(self.path))


def _inside(archive: Path, name: str) -> PurePosixPath:
    """Returns a member's path, or raises an InputError if it points outside the archive."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or re.match(r"[A-Za-z]:[/\\]", name):
        raise InputError(f"{archive} holds '{name}', which points outside it. Do not trust it.")
    return path


def _damaged(archive: Path, error: Exception) -> InputError:
    return InputError(f"{archive} is damaged or cut short ({error}). Download it again.")


_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, BadGzipFile, zlib.error, EOFError, RuntimeError)


def _guarded(archive: Path, read: Callable[[], bytes]) -> bytes:
    """Returns `read()`, and turns the errors of a damaged archive into an InputError."""
    try:
        return read()
    except _DAMAGE as error:
        raise _damaged(archive, error) from None


def _archive_files(path: Path) -> Iterator[SourceFile]:
    """Yields the regular files of a zip or tar archive. Links are checked, and then skipped."""
    kind = "zip" if path.suffix.lower() == ".zip" else "tar"
    # fsspec gets an open file, since it would treat a path as a glob and trust its suffix.
    with path.open("rb") as raw:
        file: Any = raw if kind == "zip" else tarfile.open(fileobj=raw).fileobj  # noqa: SIM115
        file.original = kind
        file.seek(0)
        archive = fsspec.filesystem(kind, fo=file)
        if kind == "tar":
            # A file that is cut between two members would pass for a whole one.
            file.seek(archive.tar.offset)
            if len(file.read(1 << 20)) < tarfile.BLOCKSIZE:
                raise EOFError("no end-of-archive mark")
        archive.ls("")
        # Follow the archive's own order, since seeking backwards in a compressed one is slow.
        for name, member in archive.dir_cache.items():
            inside = _inside(path, name)
            _inside(path, member.get("linkname", ""))
            if member["type"] == "file" and not member.get("linkname"):
                yield SourceFile(inside, member["size"], partial(archive.cat_file, name))


def files_in(folder: Path) -> list[Path]:
    """Returns every file below the folder, in order, or raises if a part cannot be listed."""
    system, root = locate(folder)
    try:
        paths = files_below(system, root, hidden=_SYSTEM_FILE)
    except OSError as error:
        raise InputError(
            f"{folder} cannot be listed whole, so none of it is read: {error}"
        ) from None
    refuse_lake([*paths, *log_files(system, folder_and_above(root))], str(folder))
    return sorted(folder / Path(path).relative_to(root) for path in paths)


def _files(path: Path, root: Path) -> Iterator[SourceFile]:
    """Yields the files at `path`, looking inside folders and archives."""
    name = path.relative_to(root).as_posix()
    if path.is_dir():
        for child in files_in(path):
            yield from _files(child, path)
    elif _ARCHIVE.search(name) and not _SYSTEM_FILE.search(name):
        try:
            for file in _archive_files(path):
                yield file._replace(read=partial(_guarded, path, file.read))
        except _DAMAGE as error:
            raise _damaged(path, error) from None
    else:
        yield SourceFile(PurePosixPath(name), path.stat().st_size, path.read_bytes)


def source_files(source: Path) -> Iterator[SourceFile]:
    """Yields every file of a source, and raises an InputError past the size limits."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    total = 0
    for file in counted(_files(source, source.parent), f"Reading {source.name}", "file"):
        total += file.size
        if file.size > MAX_FILE_BYTES or total > MAX_TOTAL_BYTES:
            raise InputError(
                f"{source} is too large at '{file.path}': the limits are {MAX_FILE_BYTES >> 20} "
                f"MiB a file and {MAX_TOTAL_BYTES >> 30} GiB in all."
            )
        yield file


def read_source_table(
    source: Path, text: Sequence[str], optional: Use = lambda name: False
) -> pd.DataFrame:
    """Returns the table that `source` is, or whose shards are inside it.

    `text` and `optional` are as in `tables.request.Request`.
    """
    if source.is_file() and not _ARCHIVE.search(source.name):
        return read_table(source, text=text, optional=optional)
    shards, size = [], 0
    for file in source_files(source):
        if not file.has_suffix(*IMAGE_SUFFIXES):
            size += file.size
            check_size(str(source), size, MAX_TEXT_BYTES, "bytes or more")
            opened = partial(io.BytesIO, file.read())
            shards.append(Shard(f"{source}/{file.path}", str(file.path), file.size, opened))
    return read_shards(tables_among(shards, str(source)), str(source), text=text, optional=optional)


class WheelMember(NamedTuple):
    """A data file inside a wheel on PyPI, with its checksum."""

    requirement: str
    path: str
    sha256: str


def fetch_member(member: WheelMember, cache: Path, *, hint: str | None = None) -> Path:
    """Returns a verified copy of a wheel's member in `cache`, and downloads it if needed.

    It downloads through pip, so that the user's index, proxy and certificates apply. `hint` is the
    command that adds the file by hand.
    """
    cached = cache / PurePosixPath(member.path).name
    if cached.is_file() and sha256(cached) == member.sha256:
        return cached
    say(f"Downloading {cached.name} from the {member.requirement} wheel")
    otherwise = f"Try again, or get the file yourself and run `{hint}`." if hint else "Try again."
    with tempfile.TemporaryDirectory() as folder:
        options = ["--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--retries=2"]
        command = [sys.executable, "-m", "pip", "download", *options, "--dest", folder]
        pip = subprocess.run([*command, member.requirement], capture_output=True, text=True)
        if pip.returncode:
            reason = (pip.stderr.strip().splitlines() or ["no reason given"])[-1]
            raise InputError(
                f"pip could not download {member.requirement} ({reason}). "
                f"Check the network and the free disk space. {otherwise}"
            )
        try:
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                content = wheel.read(member.path)
        except (zipfile.BadZipFile, zlib.error, KeyError):
            content = b""
    if hashlib.sha256(content).hexdigest() != member.sha256:
        raise InputError(f"The download of {cached.name} is truncated or altered. {otherwise}")
    write_bytes(cached, content)
    return cached
