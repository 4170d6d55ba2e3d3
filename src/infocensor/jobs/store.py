"""The job cache, in a folder or an S3 bucket. Data, models and results all travel through it.

blobs/<sha256>       file contents, checked against their name on every read
results/<key>.json   written last; one that `dvc pull` brought may lack its files
checkpoints/<key>    the state of an unfinished training, with its progress in <key>.json
claims/, pruning/    the claims of runs and the locks of prunings; see pruning.py
"""

import hashlib
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from pydantic import ValidationError

from infocensor.serving.folder import TRAINING_ROWS
from infocensor.support.errors import InputError
from infocensor.support.files import json_bytes, parse_versioned, write_bytes, write_folder
from infocensor.support.fingerprints import content_hash
from infocensor.support.spec import Spec, added_later, explained

FORMAT_VERSION = 2

RESULT_FILE = "result.json"
# The names that we give to files in the store: a key or a SHA-256 hash.
_STORED_NAME = re.compile(r"([0-9a-f]{32}){1,2}(\.json)?")
# With these, S3's client waits about a minute for a store that restarts or is overloaded.
_S3_RETRIES = {"AWS_RETRY_MODE": "standard", "AWS_MAX_ATTEMPTS": "11"}


class Result(Spec):
    """The stored record of a finished job. Its files are stored apart from it, as blobs."""

    format_version: int = FORMAT_VERSION
    key: str
    job: dict[str, Any]
    summary: dict[str, Any]
    # The hash of each file's content, by the file's name.
    files: dict[str, str]
    # The digests of the results that this one was computed from.
    inputs: tuple[str, ...]
    started: float
    seconds: float
    device: str
    # The digest of a result whose files were lost, and which this one was made to replace.
    stands_for: str | None = None
    # When each epoch of a training ended.
    epoch_times: tuple[float, ...] = added_later(())

    @property
    def digest(self) -> str:
        """The hash by which other results refer to this one as their input."""
        return self.stands_for or content_hash([self.key, self.summary, self.files])


class Store:
    """The job cache at a folder's path or an S3 URL. File names are relative to its root."""

    def __init__(self, url: str) -> None:
        self.url = url
        if url.startswith("s3"):
            for name, value in _S3_RETRIES.items():
                os.environ.setdefault(name, value)
        try:
            # Other machines write here too, so a cached listing would go stale.
            self._fs, self._root = url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"The store '{url}' cannot be opened ({error}). Give a folder, or an s3:// URL "
                "with infocensor's `cluster` extra installed."
            ) from None

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turns any error of a remote file system into an InputError. Local errors are kept."""
        try:
            yield
        except Exception as error:
            if isinstance(self._fs, LocalFileSystem):
                raise
            raise InputError(
                f"The store {self.url} cannot be used ({error}). Check that its bucket exists, "
                "and this machine's AWS_ENDPOINT_URL and AWS_* credentials."
            ) from None

    def read(self, name: str) -> bytes | None:
        """Returns the content of a file, or None if it does not exist."""
        with self._explaining_errors(), suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(f"{self._root}/{name}"))
        return None

    def write(self, name: str, content: bytes) -> None:
        """Writes a file, in place of any with that name."""
        if isinstance(self._fs, LocalFileSystem):
            write_bytes(Path(self._root, name), content)
            return
        with self._explaining_errors():
            self._fs.pipe_file(f"{self._root}/{name}", content)

    def remove(self, name: str) -> None:
        """Deletes a file, if it exists."""
        with self._explaining_errors(), suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._root}/{name}")

    def listing(self, folder: str) -> dict[str, int]:
        """Returns the sizes of our files in this folder, by name.

        Partly written files, and files that we did not write, are left out.
        """
        with self._explaining_errors(), suppress(FileNotFoundError):
            entries = self._fs.ls(f"{self._root}/{folder}", detail=True)
            sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}
            return {f"{folder}/{n}": size for n, size in sizes.items() if _STORED_NAME.fullmatch(n)}
        return {}

    def has_blob(self, digest: str) -> bool:
        """Returns whether a blob with this hash exists. Its content is not checked."""
        with self._explaining_errors(), suppress(FileNotFoundError):
            return bool(self._fs.info(f"{self._root}/blobs/{digest}")["type"] == "file")
        return False

    def put_blob(self, content: bytes) -> str:
        """Stores this content unless it is there already, and returns its SHA-256 hash."""
        digest = hashlib.sha256(content).hexdigest()
        if not self.has_blob(digest):
            self.write(f"blobs/{digest}", content)
        return digest

    def blob(self, digest: str) -> bytes:
        """Returns the content with this hash, or raises an InputError if it is missing or damaged.

        A damaged blob is deleted, so that the next run makes it again.
        """
        content = self.read(f"blobs/{digest}")
        if content is None or hashlib.sha256(content).hexdigest() != digest:
            self.remove(f"blobs/{digest}")
            raise InputError(
                f"The file {digest[:12]} in the store {self.url} is missing or fails its hash. "
                "Check that every machine sees this store, and run again to remake the file."
            )
        return content

    def record(self, key: str) -> Result | None:
        """Returns a job's result, whether or not its files are in the store, or None.

        A damaged result counts as absent, so the job is computed again.
        """
        try:
            return Result.model_validate_json(self.read(f"results/{key}.json") or b"")
        except ValidationError:
            return None

    def has_files(self, result: Result) -> bool:
        """Returns whether the store has all of the result's files that other jobs need.

        The file of training rows is not required, because `dvc pull` does not bring it.
        """
        return all(self.has_blob(d) for name, d in result.files.items() if name != TRAINING_ROWS)

    def result(self, key: str) -> Result | None:
        """Returns a job's result if it is stored together with its files, and otherwise None."""
        result = self.record(key)
        return result if result and self.has_files(result) else None

    def forget_if_files_missing(self, key: str) -> None:
        """Deletes a job's result if any of its files is missing, so that the job runs again."""
        if self.result(key) is None:
            self.remove(f"results/{key}.json")

    def put_result(self, result: Result) -> None:
        """Stores a result under its job's key."""
        self.write(f"results/{result.key}.json", json_bytes(result.model_dump(mode="json")))

    def checkpoint(self, key: str) -> tuple[bytes | None, float]:
        """Returns a job's saved state, and the seconds of work that went into it.

        If there is none, or it fails its checksum, they are None and zero.
        """
        stored = self.read(f"checkpoints/{key}") or b""
        if hashlib.sha256(stored[32:]).digest() != stored[:32]:
            return None, 0.0
        return stored[40:], struct.unpack("<d", stored[32:40])[0]

    def put_checkpoint(self, key: str, content: bytes, seconds: float) -> None:
        """Saves the state of an unfinished job, and the seconds of work that went into it."""
        # The layout is a SHA-256 checksum (32 bytes), the seconds (8 bytes), and then the state.
        body = struct.pack("<d", seconds) + content
        self.write(f"checkpoints/{key}", hashlib.sha256(body).digest() + body)

    def export(self, result: Result, folder: Path) -> None:
        """Copies a result and its files out, as a folder that `adopt` can take back."""
        files = {
            name: self.blob(digest)
            for name, digest in result.files.items()
            if name != TRAINING_ROWS or self.has_blob(digest)
        }
        files[RESULT_FILE] = json_bytes(result.model_dump(mode="json"))
        write_folder(folder, files, private=[TRAINING_ROWS])

    def adopt(self, folder: Path) -> Result:
        """Imports an exported result, such as one that `dvc pull` brought, and returns it."""
        path = folder / RESULT_FILE
        if not path.is_file():
            raise InputError(f"{path} is missing. Run `dvc repro` to train that model.")
        with explained(f"{path} is damaged"):
            result = Result.model_validate(parse_versioned(path.read_bytes(), FORMAT_VERSION, path))
        rows, rows_hash = folder / TRAINING_ROWS, result.files.get(TRAINING_ROWS)
        if rows_hash and not rows.exists() and self.has_blob(rows_hash):
            # DVC has restored the folder from its cache, which lacks this file.
            rows.touch(0o600)
            rows.write_bytes(self.blob(rows_hash))
        if self.result(result.key) == result:
            return result
        for name, digest in result.files.items():
            if name == TRAINING_ROWS and not rows.exists():
                continue
            if self.put_blob((folder / name).read_bytes()) != digest:
                raise InputError(f"{folder / name} is damaged. Run `dvc checkout --force`.")
        self.put_result(result)
        return result
