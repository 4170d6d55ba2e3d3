"""Encoding many shards, each into a file of its own, so that a run can be divided and resumed."""

import os
import posixpath
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, compress
from operator import not_
from typing import Any

from infocensor.serving.client import Client, Encoding
from infocensor.serving.noise import local_key
from infocensor.serving.shard_task import ShardTask, Terms, key_check, model_hash, put, read_note
from infocensor.serving.survey import survey
from infocensor.support.errors import InputError
from infocensor.tables.shards import (
    HIDDEN,
    UNFINISHED,
    Source,
    holds,
    locate,
    shards_of,
)

_OTHER = {"model": "another model", "key_check": "another key", "id_types": "ids of another type"}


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
    (system, folder), shards, model = locate(out), shards_of(source), model_hash(client)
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
        note = read_note(out, name)
        if note == {} and name in names:
            outdated.append(name)
            continue
        if name in names and (note or {}).get("source") != names[name].note(None)["source"]:
            fault = "is not ours, or is of another input"
        elif note and (unlike := [n for n in ours if note["terms"].get(n) != ours[n]]):
            fault = f"was made with {_OTHER.get(unlike[0], 'other options')}"
        elif note is not None and name not in names and not note.get("output"):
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
        put(system, path, "\n".join(sorted(names)).encode())
    elif system.exists(path):
        system.rm_file(path)
