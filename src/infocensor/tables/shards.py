"""Finds the files of a source, which is one file, a folder, a glob or an fsspec URL."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import fsspec
from fsspec.utils import glob_translate

from infocensor.support.errors import InputError
from infocensor.support.text import natural_order
from infocensor.tables.lakes import log_files, refuse_lake, unless_denied
from infocensor.tables.listing import HIDDEN, MANIFESTS, files_below, is_local

_TABLE = re.compile(r"\.(parquet|pq|[ct]sv|jsonl|ndjson|np[yz]|xls[xm])(\.(gz|bz2|xz|zip))?$", re.I)
# Images, documents and metadata, which often lie beside a table's shards.
_NO_TABLE = re.compile(
    r"\.(md|pdf|html|py|log|ya?ml|toml|dvc|crc|jpe?g|png|bmp|webp)$"
    r"|(^|/)(readme|licen[sc]e|notice|[^/]*(info|infos|meta|metadata|schema|state)\.json$)[^/]*$",
    re.I,
)
_URL = re.compile(r"[\w+.:-]+://")
# The list of the outputs that `encode` has yet to write.
UNFINISHED = f"{MANIFESTS}/unfinished"


class Shard(NamedTuple):
    """One file of a table."""

    name: str
    # Its path under the folder, or from the glob's first wildcard on.
    relative: str
    size: int
    open: Callable[[], IO[bytes]]
    # The URL by which another process can open it. A file inside an archive has none.
    url: str = ""

    def partition(self) -> dict[str, Any]:
        """Returns the columns that Hive, Spark and Arrow keep in folder names, as in sex=f/."""
        texts = {unquote(n): unquote(v) for n, v in re.findall(r"([^/=]+)=([^/]*)/", self.relative)}
        missing = dict.fromkeys(
            n for n, value in texts.items() if "HIVE_DEFAULT_PARTITION" in value
        )
        integers = {n: int(v) for n, v in texts.items() if re.fullmatch(r"0|-?[1-9]\d{0,17}", v)}
        return texts | integers | missing


Source = str | os.PathLike[str] | Shard


def is_source(data: Any) -> bool:
    """Returns whether `data` names files, as opposed to holding a table in memory."""
    return isinstance(data, str | os.PathLike | Shard)


def source_name(data: Any) -> str:
    """Returns a source's name for messages and reports, without a URL's password or signature."""
    if isinstance(data, Shard):
        return data.name
    name = os.fspath(data) if is_source(data) else "the data"
    return re.sub(r"(?<=://)[^/@]*@|\?[^/]*=.*", "", name) if "://" in name else name


def is_table_name(name: str) -> bool:
    """Returns whether a file name has the extension of a supported table format."""
    return bool(_TABLE.search(name))


def _looks_like_path(source: Source) -> bool:
    """Returns whether a source that was not found looks like a path, and so may be shown.

    Anything else could be a private text that was passed by mistake.
    """
    name = source_name(source)
    folder, slash, _ = re.split(r"[*?\[]", name)[0].rpartition("/")
    if re.search(r"\s", name):
        return "\n" not in name and bool(folder) and os.path.isdir(folder)  # noqa: PTH112
    return bool(slash) or is_table_name(name)


def _not_found(source: Source) -> InputError:
    """Returns the error for a source with no table. It names the source only if that is safe."""
    formats = "Give Parquet, CSV, TSV, JSON lines, .npy, .npz or .xlsx."
    if _looks_like_path(source) or os.path.lexists(source_name(source)):
        return InputError(
            f"{source_name(source)} is not a file, and holds or matches no table. {formats}"
        )
    return InputError(
        "The input was taken for a path, and there is no such file or folder. It is not repeated "
        f"here, since it may be a private text. {formats} In Python, give texts as a table, such "
        "as {'text': [...]}."
    )


def locate(source: Source) -> tuple[Any, str]:
    """Returns a source's fsspec file system, with no listing cached, and its path there."""
    source = source.url if isinstance(source, Shard) else source
    if not _URL.match(os.fspath(source)):
        return fsspec.filesystem("file"), Path(source).absolute().as_posix()
    try:
        system, path = fsspec.url_to_fs(os.fspath(source))
    except (ImportError, ValueError) as error:
        if not _looks_like_path(source):
            raise _not_found(source) from None
        raise InputError(f"{source_name(source)} cannot be opened: {error}.") from None
    # fsspec shares one object for each store, whose listings would never expire.
    system.invalidate_cache()
    return system, path


def url_of(source: Source, path: str) -> str:
    """Returns the URL of a path on the source's file system."""
    system, url = locate(source)[0], source.url if isinstance(source, Shard) else os.fspath(source)
    # fsspec leaves the host of FTP and SFTP out of a path, and cannot put it back.
    origin = re.match(r"[\w+.-]+://[^/]+", url)
    if origin and path.startswith("/") and system._strip_protocol(origin[0] + path) == path:
        return origin[0] + path
    return str(system.unstrip_protocol(path))


@contextmanager
def explaining_store_errors(url: str) -> Iterator[None]:
    """Turns an error of a remote store's library into an InputError that names the store."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_local(locate(url)[0]):
            raise
        raise InputError(
            f"{source_name(url)} cannot be used ({error}). Check its address, and this machine's "
            "credentials for it. For S3, they are the AWS_* variables."
        ) from None


def folder_of(source: Source) -> tuple[Any, str]:
    """Returns a source's file system and its deepest existing folder without a wildcard.

    Relative paths inside the table start from that folder.
    """
    system, path = locate(source)
    # A folder's own name may hold a bracket.
    while "/" in path and (re.search("[*?]", path) or not system.isdir(path)):
        path = path.rpartition("/")[0]
    return system, path.rstrip("/")


def holds(source: Source, file: Source) -> bool:
    """Returns whether that file is the source, or would be read as a part of it."""
    (system, source_path), (file_system, path) = locate(source), locate(file)
    if system.protocol != file_system.protocol:
        return False
    if is_local(system):
        # Either may be missing, or be no possible path at all.
        with suppress(OSError, ValueError):
            source_path, path = (Path(name).resolve().as_posix() for name in (source_path, path))
            if Path(path).samefile(source_path):
                return True
    return f"{path}/".startswith(f"{source_path.rstrip('/')}/") or bool(
        re.fullmatch(glob_translate(source_path), path)
    )


def tables_among(files: Sequence[Shard], source: str) -> list[Shard]:
    """Returns the files that make up a folder's table, in order.

    A folder is refused if it mixes formats, or holds other files that may be records.
    """
    refuse_lake((file.relative for file in files), source)
    visible = [f for f in files if not (HIDDEN.search(f.relative) or _NO_TABLE.search(f.relative))]
    by_format = {match[1].lower(): f for f in visible if (match := _TABLE.search(f.relative))}
    if len(by_format) > 1:
        names = " and ".join(file.relative for file in by_format.values())
        raise InputError(f"{source} mixes formats, as in {names}. Give a glob of one of them.")
    tables = [file for file in visible if file.size]
    others = sorted(file.relative for file in tables if not is_table_name(file.relative))
    if by_format and others:
        raise InputError(
            f"{source} also holds {', '.join(others[:5])}, which may be records. If they are, give "
            f"them the ending of the other shards. If not, give a glob such as "
            f"'*.{min(by_format)}'."
        )
    if empty := sorted(file.relative for file in visible if not file.size):
        warnings.warn(f"{source}: these files are empty: {', '.join(empty[:5])}.", stacklevel=2)
    if not tables:
        raise _not_found(source)
    return sorted(tables, key=lambda file: natural_order(file.relative))


def folder_and_above(folder: str) -> list[str]:
    """Returns the paths of all the folder's parents, and its own, outermost first."""
    ends = (slash.start() for slash in re.finditer("(?<![:/])/|$", folder))
    return [folder[:end] for end in ends]


def _refuse_unfinished(system: Any, folder: str, below: Iterable[str], wanted: str) -> None:
    """Refuses a folder in which `encode` has yet to write a path that matches `wanted`.

    The list of unwritten outputs may lie above the folder, or be among the paths `below` it.
    """
    above = [f"{parent}/{UNFINISHED}" for parent in folder_and_above(folder)]
    lists = {path for path in below if path.endswith(f"/{UNFINISHED}")}
    for path in above:
        with unless_denied():
            if system.exists(path):
                lists.add(path)
    for path in sorted(lists):
        unwritten = system.cat_file(path).decode().splitlines()
        out = path.removesuffix(UNFINISHED)
        # The list may be empty if `encode` was killed while writing it.
        if not unwritten or any(re.fullmatch(wanted, out + name) for name in unwritten):
            raise InputError(
                f"{source_name(out)} lacks the shards that {UNFINISHED} lists, since `encode` did "
                "not finish. Run it again, or if they are not wanted, delete that list."
            )


def shards_of(source: Source) -> list[Shard]:
    """Returns the files of a table, in order. A folder that cannot be fully listed is an error."""
    if isinstance(source, Shard):
        return [source]
    system, path = locate(source)
    name = source_name(source)
    if not is_local(system) and re.search(r"\s", name) and name.startswith("http"):
        # This may be a private text that starts with a link, so it must not be sent to that host.
        raise _not_found(source)
    try:
        if system.isfile(path):
            size = system.size(path) or 0
            url = os.fspath(source) if "://" in name else path
            return [Shard(name, name.rpartition("/")[2], size, partial(system.open, path), url)]
        folder = folder_of(source)[1]
        pattern = path[len(folder) + 1 :].strip("/")
        wanted = glob_translate(pattern or "**")
        sizes: dict[str, int] = {}
        logs: list[str] = []
        if re.search(r"^$|[*?\[]", pattern):
            sizes = files_below(system, folder, (pattern or "**").split("/"))
            logs = log_files(system, folder_and_above(folder))
    except Exception as error:  # Each store's library has errors of its own.
        if not (_looks_like_path(source) or os.path.lexists(name)):
            raise _not_found(source) from None
        raise InputError(f"{name} cannot be listed whole, so none of it is read: {error}") from None
    shown = name.rstrip("/").removesuffix(pattern).rstrip("/") or "."
    _refuse_unfinished(system, folder, sizes, re.escape(f"{folder}/") + wanted)
    files = [
        Shard(f"{shown}/{tail}", tail, size, partial(system.open, at), url_of(source, at))
        for at, size in sizes.items()
        if re.fullmatch(wanted, tail := at[len(folder) + 1 :])
    ]
    if files:
        refuse_lake([*logs, *sizes], name)
    return tables_among(files, name)
