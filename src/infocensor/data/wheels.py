"""Fetching one data file out of a wheel. The wheel is never installed or imported."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from infocensor.support.errors import InputError
from infocensor.support.files import sha256, write_bytes
from infocensor.support.progress import say


class WheelMember(NamedTuple):
    requirement: str
    path: str
    sha256: str


def fetch_member(member: WheelMember, cache: Path, *, cure: str) -> Path:
    """Downloads through pip, so that the user's index, proxy and certificates apply."""
    cached = cache / PurePosixPath(member.path).name
    if cached.is_file() and sha256(cached) == member.sha256:
        return cached
    say(f"Downloading {cached.name} from the {member.requirement} wheel")
    otherwise = f"Try again, or get the file yourself and run `{cure}`."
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
