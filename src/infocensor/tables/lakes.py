"""Recognises data lake tables, whose folders also hold deleted rows and superseded files."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from infocensor.support.errors import InputError


class Lake(NamedTuple):
    """A data lake format, and the files by which it is recognised."""

    name: str
    # The folder of its transaction log, at the table's root, and a pattern for a file in that log.
    folder: str
    file: str = r"[^/]*"


LAKES = (
    Lake("a Delta table", "_delta_log"),
    Lake("a Hudi table", ".hoodie"),
    Lake("an Iceberg table", "metadata", r"[^/]*\.metadata\.json(\.gz)?"),
    Lake("a Paimon table", "snapshot", r"snapshot-\d+"),
    Lake("a Lance table", "_versions", r"[^/]*\.manifest"),
    Lake("the output of a Spark stream", "_spark_metadata"),
)
LOG_FOLDERS = {lake.folder for lake in LAKES}
_PATTERNS = {
    **{lake.name: rf"{re.escape(lake.folder)}/{lake.file}(/|$)" for lake in LAKES},
    # These keep their log in a database, and are known by the names of their files.
    "a DuckLake table": r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet$",
    "a transactional Hive table": r"(delete_)?delta_\d{7}_\d{7}[^/]*/",
}


def refuse_lake(paths: Iterable[str], source: str) -> None:
    """Refuses a source if any of these paths, in it or around it, belongs to a lake table."""
    listing = "\n".join(paths)
    for name, pattern in _PATTERNS.items():
        if re.search(f"(^|/){pattern}", listing, re.MULTILINE):
            raise InputError(
                f"{source} is in {name}. Its files also hold rows that were deleted or replaced, "
                "and only its log says which. Export the table to plain Parquet with its own "
                "engine, or read it in Python and pass the data frame."
            )


@contextmanager
def unless_denied() -> Iterator[None]:
    """Skips the rest of the block if a store denies access, as it may to parent folders."""
    try:
        yield
    except OSError as error:
        # gcsfs raises a plain OSError for the status 403.
        if not (isinstance(error, PermissionError) or str(error).startswith("Forbidden")):
            raise


def log_files(system: Any, folders: Iterable[str]) -> list[str]:
    """Returns the files of any transaction log that lies directly in one of these folders."""
    files: list[str] = []
    for folder in folders:
        for name in LOG_FOLDERS:
            with suppress(FileNotFoundError, NotADirectoryError), unless_denied():
                files += system.ls(f"{folder}/{name}", detail=False)
    return files
