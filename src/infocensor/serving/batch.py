"""Encoding many shards, each into a file of its own, so that a run can be divided and resumed.

Beside each output, `_shards/` holds a note of what made it. Readers pass that folder over.
"""

import hashlib
import json
import multiprocessing
import os
import posixpath
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import chain, compress
from operator import not_
from pathlib import Path
from typing import Any, Self

from threadpoolctl import threadpool_limits

from infocensor.data.raw import image_paths
from infocensor.data.storage import is_processed
from infocensor.serving.client import Client, DenseClient, Encoding
from infocensor.serving.noise import local_key
from infocensor.serving.streaming import encode_file, open_client
from infocensor.serving.survey import TEXT, survey
from infocensor.support.errors import CrashError, InputError, JobsFailedError
from infocensor.support.files import json_bytes, write_bytes
from infocensor.support.fingerprints import content_hash
from infocensor.support.keys import KEY_VARIABLE
from infocensor.support.processes import Processes
from infocensor.support.runtime import DeviceChoice, cpu_cores, visible_gpus
from infocensor.support.spec import Spec
from infocensor.support.text import progress_bar
from infocensor.tables.frames import find_column
from infocensor.tables.reader import read_chunks
from infocensor.tables.shards import (
    HIDDEN,
    NOTES,
    UNFINISHED,
    Shard,
    Source,
    holds,
    locate,
    shards_of,
    source_name,
)

FORMAT_VERSION = 1
# These only vouch for the rows, and change no output.
_VOUCHERS = ("constant", "unusual", "accept_leak")
_OTHER = {"model": "another model", "key_check": "another key", "id_types": "ids of another type"}


class Terms(Spec):
    """What all shards of a run share."""

    model: str
    # A slow hash of the key, from which it cannot be told. None if no key is used.
    key_check: str | None
    id_types: dict[str, str]
    # Those of `encode_file`.
    options: dict[str, Any]

    def decisive(self) -> dict[str, Any]:
        """All that decides an output, beside its input."""
        found = self.model_dump(mode="json")
        options = {n: value for n, value in found.pop("options").items() if n not in _VOUCHERS}
        return found | options


@lru_cache(maxsize=1)
def key_check(key: str | None, model: str) -> str | None:
    if not key:
        return None
    return hashlib.scrypt(os.fsencode(key), salt=model.encode(), n=2**14, r=8, p=1, dklen=16).hex()


def _model_hash(client: Client) -> str:
    """Equal weights may read their inputs in different ways."""
    return content_hash([client.encoder_hash, client.record.inputs.model_dump(mode="json")])


class ShardTask(Spec):
    """One shard's way from its file to its output. It holds no secret."""

    terms: Terms
    source: str
    relative: str
    # Changes whenever the input does.
    version: str
    out: str
    name: str

    @classmethod
    def of(cls, terms: Terms, shard: Shard, out: str, client: Client) -> Self:
        # A partition's value is a column, and only the ids may leave.
        plain = re.sub(r"(\.\w+)?\.(gz|bz2|xz|zip)$|\.\w+$", "", shard.relative)
        stem = (
            hashlib.sha256(shard.relative.encode()).hexdigest()[:16] if shard.partition() else plain
        )
        version = _version(*locate(shard.url)) + _images_version(client, shard)
        found = {"source": shard.url, "relative": shard.relative, "version": version}
        return cls(terms=terms, out=out, name=f"{stem}.parquet", **found)

    def note(self, written: str | None) -> dict[str, Any]:
        made = {"terms": self.terms.decisive(), "input": self.version, "output": written}
        # As a hash, since a folder's name may be a column's value.
        source = content_hash(posixpath.normpath(source_name(locate(self.source)[1])))
        return {"format_version": FORMAT_VERSION, "source": source, **made}

    def is_done(self) -> bool:
        """Whether the output is there, and of this input, model, key and options."""
        system, folder = locate(self.out)
        written = _version(system, f"{folder}/{self.name}")
        return bool(written) and _read_note(self.out, self.name) == self.note(written)

    def run(self, client: Client, key: str | None) -> int:
        """Returns the number of rows."""
        options = dict(self.terms.options)
        options["text_ids"] = [name for name, kind in self.terms.id_types.items() if kind == TEXT]
        options["noise_key"] = key if self.terms.key_check else None
        if self.terms.key_check and key_check(key, self.terms.model) != self.terms.key_check:
            raise InputError(
                f"This machine's {KEY_VARIABLE} is not the key of this run, so {self.name} is not "
                "encoded here. Give the same to `encode` and to every worker."
            )
        if _model_hash(client) != self.terms.model:
            raise InputError("The model was replaced during the run. Run again.")
        (system, folder), (store, path) = locate(self.out), locate(self.source)
        name, opened = source_name(self.source), partial(store.open, path)
        shard = Shard(name, self.relative, store.size(path), opened, self.source)
        note, target = f"{folder}/{NOTES}/{self.name}.json", f"{folder}/{self.name}"
        local = "file" in system.protocol
        # First, so that an earlier output does not pass for this one, nor this for a stranger's.
        _put(system, note, json_bytes(self.note(None)))
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(target if local else f"{scratch}/shard.parquet")
            rows = encode_file(client, shard, file, force=True, **options)
            if not local:
                system.put_file(str(file), target)
        _put(system, note, json_bytes(self.note(_version(system, target))))
        return rows


def _put(system: Any, path: str, content: bytes) -> None:
    if "file" in system.protocol:
        write_bytes(Path(path), content)
    else:
        system.pipe_file(path, content)


def _version(system: Any, path: str) -> str:
    """Empty for a file that is missing."""
    system.invalidate_cache(path)
    try:
        found = system.info(path)
    except FileNotFoundError:
        return ""
    # An archive may give every file one `mtime`. `created` is when it was unpacked.
    return " ".join(
        str(found[k]) for k in ("size", "ETag", "etag", "mtime", "created") if k in found
    )


def _images_version(client: Client, shard: Shard) -> str:
    """A table holds only the names of its images."""
    layout, digest = client.record.inputs, hashlib.sha256()
    if (layout.backbone or layout).kind != "image" or is_processed(shard):
        return ""
    name = str(layout.column)
    for chunk in read_chunks(shard, text=[name], use=client.record.reads()):
        system, paths = image_paths(chunk[find_column(chunk, name, shard.name)], shard)
        digest.update(json_bytes([_version(system, path) for path in paths]))
    return f" {digest.hexdigest()}"


def _read_note(out: str, name: str) -> dict[str, Any]:
    system, folder = locate(out)
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(system.cat_file(f"{folder}/{NOTES}/{name}.json")))
    return {}


def _key_in_use(client: Client, source: Source, options: dict[str, Any]) -> str | None:
    """It first refuses whatever `encode` would, before any work is handed out."""
    asked = {n: value for n, value in options.items() if n not in ("id_column", "group", "decimal")}
    names = {"id_name": options["id_column"], "group_name": options["group"]}
    secrets = Encoding(client, source, **names, **asked).secrets
    keyed = client.record.personal or (client.stochastic and not secrets.unkeyed)
    return os.fsdecode(secrets.key or local_key()) if keyed else None


def _plan_shards(
    client: Client, source: str, out: str, options: dict[str, Any], key: str | None
) -> tuple[list[ShardTask], list[ShardTask]]:
    """The shards that have rows, and those that have none."""
    if options["seed"] is not None:
        raise InputError("With --seed, every shard would get the same noise. Use a key.")
    (system, folder), shards, model = locate(out), shards_of(source), _model_hash(client)
    # Each shard gives its own warnings when it is encoded.
    with warnings.catch_warnings(action="ignore"):
        rows, types = survey(client, source, shards, options)
        public = options | {"noise_key": None}
        terms = Terms(model=model, key_check=key_check(key, model), id_types=types, options=public)
        tasks = [ShardTask.of(terms, s, system.unstrip_protocol(folder), client) for s in shards]
    names = {task.name for task in tasks}
    if len(names) < len(tasks) or any(holds(source, f"{out}/{name}") for name in names):
        raise InputError(f"In {out}, the outputs would replace each other or be read as input.")
    return list(compress(tasks, rows)), list(compress(tasks, map(not_, rows)))


def _outdated(tasks: Sequence[ShardTask], out: str, force: bool) -> list[str]:
    """The outputs that cannot stand beside those of this run. Only `force` gives them up."""
    (system, folder), names = locate(out), {task.name: task for task in tasks}
    ours, outdated, others = tasks[0].terms.decisive(), [], []
    for name in (path[len(folder) + 1 :] for path in system.find(folder)):
        if HIDDEN.search(name):
            continue
        note = _read_note(out, name)
        if name in names and note.get("source") != names[name].note(None)["source"]:
            fault = "is not ours, or is of another input"
        elif note and (unlike := [n for n in ours if note["terms"].get(n) != ours[n]]):
            fault = f"was made with {_OTHER.get(unlike[0], 'other options')}"
        elif note and name not in names and not note["output"]:
            fault = "was about to be replaced"
        else:
            others += [name] * (name not in names)
            continue
        if not (force and name in names):
            cure = "pass --force" if name in names else "move it away"
            raise InputError(
                f"{posixpath.join(out, name)} {fault}. Choose another folder, or {cure}."
            )
        outdated.append(name)
    if others:
        warnings.warn(
            f"{out} also holds {len(others):,} files of no shard of this input, which stay: "
            f"{', '.join(others[:5])}.",
            stacklevel=2,
        )
    return outdated


def encode_shards(
    client: Client,
    source: str,
    out: str,
    options: dict[str, Any],
    force: bool,
    run: Callable[[list[ShardTask], str | None], Iterable[tuple[int, list[str]]]],
    tell: Callable[[str], None],
) -> int:
    """Returns the number of rows written. `run` gets the shards that are missing, and the key."""
    (system, folder), key = locate(out), _key_in_use(client, source, options)
    tasks, empty = _plan_shards(client, source, out, options, key)
    outdated = _outdated([*tasks, *empty], out, force)
    missing, written = [task for task in tasks if not task.is_done()], 0
    if len(missing) < len(tasks):
        tell(f"{len(tasks) - len(missing):,} of {len(tasks):,} shards were done already.")
    _list_unfinished(out, more=missing)
    # Old outputs go only once a new one has been made, and before the rest, so none are mixed.
    first = missing[: bool(outdated)]
    results = list(run(first, key)) if first else []
    for name in {*outdated, *(task.name for task in empty)} - {task.name for task in first}:
        with suppress(FileNotFoundError):
            system.rm_file(f"{folder}/{name}")
    rest = missing[len(first) :]
    for rows, told in chain(results, run(rest, key) if rest else ()):
        written += rows
        for warning in told:
            warnings.warn(warning, stacklevel=1)
    _list_unfinished(out, fewer=[*tasks, *empty])
    return written


def _list_unfinished(
    out: str, more: Sequence[ShardTask] = (), fewer: Sequence[ShardTask] = ()
) -> None:
    """Runs of several inputs may share a folder, and so its list."""
    system, path = locate(posixpath.join(out, UNFINISHED))
    listed = system.cat_file(path).decode().splitlines() if system.exists(path) else []
    names = {*listed, *(task.name for task in more)} - {task.name for task in fewer}
    if names:
        _put(system, path, "\n".join(sorted(names)).encode())
    elif listed:
        system.rm_file(path)


def _start(places: Any) -> None:
    # One thread, so that no sum depends on how the work was divided.
    os.environ |= {"CUDA_VISIBLE_DEVICES": places.get(), "OMP_NUM_THREADS": "1"}
    threadpool_limits(1)


@lru_cache(maxsize=1)
def _client(folder: Path, trust_code: bool) -> Client:
    return open_client(folder, trust_code=trust_code)


def run_shard(
    task: ShardTask, folder: Path, trust_code: bool, key: str | None
) -> tuple[int, list[str]]:
    """Its number of rows, and its warnings."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as told:
        rows = task.run(_client(folder, trust_code), key)
    return rows, [f"{task.relative}: {warning.message}" for warning in told]


def run_here(
    tasks: Sequence[ShardTask],
    client: Client,
    arguments: tuple[Path, bool, str | None],
    device: DeviceChoice | None,
    jobs: int | None,
) -> Iterable[tuple[int, list[str]]]:
    """In a process for each GPU or core. `arguments` are the last of `run_shard`."""
    cores = int(os.environ.get("OMP_NUM_THREADS") or cpu_cores())
    gpus = [] if isinstance(client, DenseClient) else visible_gpus(device or "auto")
    count = min(jobs or len(gpus) or cores, len(tasks))
    context = multiprocessing.get_context("spawn")
    places = context.SimpleQueue()
    for index in range(count):
        places.put(gpus[index % len(gpus)] if gpus else "")
    with (
        closing(Processes(count, context, _start, places)) as processes,
        progress_bar("encoding", len(tasks), "shard") as bar,
    ):
        for answer in [processes.begin(run_shard, task, *arguments) for task in tasks]:
            try:
                yield answer()
            except CrashError as error:
                raise JobsFailedError(f"A shard failed: {error}. Run again to go on.") from None
            bar.update()
