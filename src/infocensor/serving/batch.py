"""Encoding many shards, each into a file of its own, so that a run can be divided and resumed."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import not_
from pathlib import Path
from typing import Any

from infocensor.serving.client import Client
from infocensor.serving.encoding import Encoding
from infocensor.serving.folder_lock import writing_alone
from infocensor.serving.ids import id_columns
from infocensor.serving.noise import local_key
from infocensor.serving.output_folder import find_leftovers, list_unfinished, remove_output
from infocensor.serving.preflight import scan_shards
from infocensor.serving.shard_task import ShardTask, Terms, key_check, model_hash
from infocensor.support.errors import InputError
from infocensor.support.files import check_writable
from infocensor.tables.listing import NOTES, is_local
from infocensor.tables.shards import Source, holds, locate, shards_of


def _key_in_use(client: Client, source: Source, options: dict[str, Any]) -> str | None:
    """Returns the run's key, if it has one. It first refuses whatever `encode` would."""
    asked = {name: value for name, value in options.items() if name not in ("id_column", "group")}
    names = {"id_name": options["id_column"], "group_names": id_columns(None, options["group"])}
    secrets = Encoding(client, source, keeps_order=False, **names, **asked).secrets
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
        rows, types = scan_shards(client, source, shards, options)
        public = options | {"noise_key": None}
        terms = Terms(model=model, key_check=key_check(key, model), id_types=types, options=public)
        url = system.unstrip_protocol(folder)
        tasks = [ShardTask.of(terms, source, shard, url, client) for shard in shards]
    names = {task.name for task in tasks}
    if len(names) < len(tasks) or any(holds(source, f"{out}/{name}") for name in names):
        raise InputError(
            f"In {out}, the outputs would replace each other or be read as input. Choose a folder "
            "outside the input, and give the shards names that differ before their endings."
        )
    return list(compress(tasks, rows)), list(compress(tasks, map(not_, rows)))


def encode_shards(
    client: Client,
    source: str,
    out: str,
    options: dict[str, Any],
    force: bool,
    run: Callable[[list[ShardTask], str | None], Iterable[tuple[int, list[str]]]],
    tell: Callable[[str], None],
) -> int:
    """Makes the folder `out` mirror the source, and returns the number of rows written.

    `run` gets the shards that are missing and the key, and gives each one's rows and warnings.
    """
    system, folder = locate(out)
    if is_local(system):
        check_writable(Path(folder, NOTES))
    key = _key_in_use(client, source, options)
    tasks, empty = _plan_shards(client, source, out, options, key)
    with writing_alone(out, tell) as check_still_alone:

        def encode(shards: Sequence[ShardTask]) -> int:
            written = 0
            for rows, messages in run(list(shards), key) if shards else ():
                check_still_alone()
                written += rows
                for message in messages:
                    warnings.warn(message, stacklevel=1)
            return written

        outdated, orphaned = find_leftovers([*tasks, *empty], out, force)
        missing = []
        for task in tasks:
            if task.is_done():
                task.claim()
            else:
                missing.append(task)
        if len(missing) < len(tasks):
            tell(f"{len(tasks) - len(missing):,} of {len(tasks):,} shards were done already.")
        list_unfinished(out, [*(task.name for task in missing), *orphaned])
        # Old outputs go only once a new one has been made, and before the rest, so none are mixed.
        first = missing[:1] if outdated or orphaned else []
        total = encode(first)
        stale = {*outdated, *orphaned, *(task.name for task in empty)}
        for name in stale - {task.name for task in first}:
            remove_output(out, name)
        if orphaned:
            tell(f"Removed the outputs of {len(orphaned):,} shards that are gone.")
        total += encode(missing[len(first) :])
        check_still_alone()
        list_unfinished(out, [])
    return total
