"""The files that a source names: one file, a folder, a glob or an fsspec URL."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import fsspec
from fsspec.utils import glob_translate

from infocensor.support.errors import InputError
from infocensor.support.text import natural_order

_TABLE = re.compile(r"\.(parquet|pq|[ct]sv|jsonl|ndjson|np[yz]|xls[xm])(\.(gz|bz2|xz|zip))?$", re.I)
# What Spark, Excel and the systems leave beside the data.
HIDDEN = re.compile(r"(^|/)(\.|~\$|_[^/=]*(/|$)|Thumbs\.db$|desktop\.ini$)", re.I)
_NO_TABLE = re.compile(r"\.(md|jpe?g|png|bmp|webp)$|(^|/)(readme|licen[sc]e)[^/]*$", re.I)
# Where `encode` keeps its notes in a folder of outputs, and the list of those still to come.
NOTES = "_shards"
UNFINISHED = f"{NOTES}/unfinished"


class Shard(NamedTuple):
    name: str
    # Its path under the folder, or from the glob's first wildcard on.
    relative: str
    size: int
    open: Callable[[], IO[bytes]]
    # For another process to open it by. One inside an archive has none.
    url: str = ""

    def partition(self) -> dict[str, Any]:
        """The columns that Hive, Spark and Arrow keep in the names of folders, as in sex=f/."""
        found = {unquote(n): unquote(v) for n, v in re.findall(r"([^/=]+)=([^/]*)/", self.relative)}
        gaps = dict.fromkeys(n for n, value in found.items() if "HIVE_DEFAULT_PARTITION" in value)
        whole = {n: int(v) for n, v in found.items() if re.fullmatch(r"0|-?[1-9]\d{0,17}", v)}
        return found | whole | gaps


Source = str | os.PathLike[str] | Shard


def is_source(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Shard)


def source_name(data: Any) -> str:
    """For messages and reports, and so without a URL's password or signature."""
    if isinstance(data, Shard):
        return data.name
    name = os.fspath(data) if is_source(data) else "the data"
    return re.sub(r"(?<=://)[^/@]*@|\?[^/]*=.*", "", name) if "://" in name else name


def locate(source: Source) -> tuple[Any, str]:
    """Its file system, and its path there."""
    source = source.url if isinstance(source, Shard) else source
    if "://" not in os.fspath(source):
        return fsspec.filesystem("file"), Path(source).absolute().as_posix()
    try:
        system, path = fsspec.url_to_fs(os.fspath(source))
    except (ImportError, ValueError) as error:
        raise InputError(f"{source_name(source)} cannot be opened: {error}.") from None
    return system, path


def folder_of(source: Source) -> tuple[Any, str]:
    """Where the paths inside a table start from."""
    system, path = locate(source)
    # A folder's own name may hold a bracket.
    while "/" in path and (re.search("[*?]", path) or not system.isdir(path)):
        path = path.rpartition("/")[0]
    return system, path.rstrip("/")


def holds(source: Source, file: Source) -> bool:
    """Whether that file is the source, or would be read as a part of it."""
    (system, given), (other, path) = locate(source), locate(file)
    if system.protocol != other.protocol:
        return False
    if "file" in system.protocol:
        if Path(given).exists() and Path(path).exists() and Path(path).samefile(given):
            return True
        given, path = (Path(name).resolve().as_posix() for name in (given, path))
    return f"{path}/".startswith(f"{given.rstrip('/')}/") or bool(
        re.fullmatch(glob_translate(given), path)
    )


def tables_among(files: Sequence[Shard], source: str) -> list[Shard]:
    """Those of a folder's files that are its table, in order."""
    if any("_delta_log/" in file.relative for file in files):
        raise InputError(f"{source} is a Delta table, which keeps deleted rows too. Export it.")
    shown = [f for f in files if not (HIDDEN.search(f.relative) or _NO_TABLE.search(f.relative))]
    kinds = {found[1].lower(): f for f in shown if (found := _TABLE.search(f.relative))}
    if len(kinds) > 1:
        names = " and ".join(file.relative for file in kinds.values())
        raise InputError(f"{source} mixes formats, as in {names}. Give a glob of one of them.")
    tables = [file for file in shown if file.size and (not kinds or _TABLE.search(file.relative))]
    if others := sorted({file.relative for file in shown} - {file.relative for file in tables}):
        warnings.warn(f"{source}: empty, or no table: {', '.join(others[:5])}.", stacklevel=2)
    if not tables:
        raise InputError(
            f"{source} is not a file, and holds or matches no table. Give Parquet, CSV, TSV, JSON "
            "lines, .npy, .npz or .xlsx."
        )
    return sorted(tables, key=lambda file: natural_order(file.relative))


def _below(system: Any, folder: str, depth: int | None) -> dict[str, int]:
    """The files' sizes, also through links to folders."""
    found: dict[str, int] = {}
    for at, entry in system.find(folder, depth, withdirs=True, detail=True).items():
        if entry.get("islink") and system.isdir(at):
            # One that leads back up would never end.
            if at != folder and not Path(at).parent.resolve().is_relative_to(Path(at).resolve()):
                found |= _below(system, at, depth)
        elif entry["type"] != "directory":
            found[at] = entry["size"]
    return found


def _refuse_unfinished(system: Any, folder: str, below: Iterable[str], wanted: str) -> None:
    """`encode` may still owe some of the `wanted` paths, by a list above the folder or below it."""
    above = [f"{folder[: s.start()]}/{UNFINISHED}" for s in re.finditer("(?<![:/])/|$", folder)]
    lists = {path for path in below if path.endswith(f"/{UNFINISHED}")}
    for path in above:
        # A store may keep us out of the folders above.
        with suppress(PermissionError):
            if system.exists(path):
                lists.add(path)
    for path in sorted(lists):
        owed, out = system.cat_file(path).decode().splitlines(), path.removesuffix(UNFINISHED)
        # A kill may have left the list empty.
        if not owed or any(re.fullmatch(wanted, out + name) for name in owed):
            raise InputError(
                f"{source_name(out)} lacks the shards that {UNFINISHED} lists, since `encode` did "
                "not finish. Run it again, or if they are not wanted, delete that list."
            )


def shards_of(source: Source) -> list[Shard]:
    if isinstance(source, Shard):
        return [source]
    (system, path), name = locate(source), source_name(source)
    try:
        if system.isfile(path):
            size, url = system.size(path) or 0, os.fspath(source) if "://" in name else path
            return [Shard(name, name.rpartition("/")[2], size, partial(system.open, path), url)]
        folder = folder_of(source)[1]
        pattern = path[len(folder) + 1 :].strip("/")
        # The folders that it matches keep their lists of unfinished shards one level further down.
        levels = pattern.count("/") + 1 + ("/" in pattern)
        depth = levels if pattern and "**" not in pattern else None
        found = _below(system, folder, depth) if re.search(r"^$|[*?\[]", pattern) else {}
    except Exception as error:  # Each store's library has errors of its own.
        raise InputError(f"{name} cannot be listed: {error}") from None
    shown = name.rstrip("/").removesuffix(pattern).rstrip("/") or "."
    wanted = glob_translate(pattern or "**")
    _refuse_unfinished(system, folder, found, re.escape(f"{folder}/") + wanted)
    files = [
        Shard(f"{shown}/{tail}", tail, size, partial(system.open, at), system.unstrip_protocol(at))
        for at, size in found.items()
        if re.fullmatch(wanted, tail := at[len(folder) + 1 :])
    ]
    return tables_among(files, name)
