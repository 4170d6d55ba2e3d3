"""Encodes many shards, each into its own file, so that a run can be parallelised and resumed."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from infocensor.serving.client import Client
from infocensor.serving.encoding import Encoding
from infocensor.serving.folder_lock import lock_output_folder
from infocensor.serving.ids import id_columns
from infocensor.serving.noise import local_key
from infocensor.serving.output_folder import find_leftovers, list_unfinished, remove_output
from infocensor.serving.preflight import scan_shards
from infocensor.serving.shard_task import RunSettings, ShardTask, key_check, model_hash
from infocensor.support.errors import InputError
from infocensor.support.files import check_writable
from infocensor.tables.listing import MANIFESTS, is_local
from infocensor.tables.shards import (
    Source,
    explaining_store_errors,
    holds,
    locate,
    shards_of,
    url_of,
)


def _key_in_use(client: Client, source: Source, options: dict[str, Any]) -> str | None:
    """Returns the run's noise key, or None if it uses none.

    It first refuses any model, id column or key that `encode` would refuse.
    """
    other_options = {
        name: value for name, value in options.items() if name not in ("id_column", "group")
    }
    names = {"id_name": options["id_column"], "group_names": id_columns(None, options["group"])}
    secrets = Encoding(client, source, keeps_order=False, **names, **other_options).secrets
    keyed = client.record.personal or (client.stochastic and not secrets.unkeyed)
    return os.fsdecode(secrets.key or local_key()) if keyed else None


def _plan_shards(
    client: Client, source: str, out: str, options: dict[str, Any], key: str | None
) -> tuple[list[ShardTask], list[ShardTask]]:
    """Scans the input, and returns the tasks of the shards with rows and of the empty ones."""
    if options["seed"] is not None:
        raise InputError("With --seed, every shard would get the same noise. Use a key.")
    folder = locate(out)[1]
    shards, model = shards_of(source), model_hash(client)
    # Each shard gives its own warnings when it is encoded.
    with warnings.catch_warnings(action="ignore"):
        rows, types = scan_shards(client, source, shards, options)
        without_key = options | {"noise_key": None}
        terms = RunSettings(
            model=model, key_check=key_check(key, model), id_types=types, options=without_key
        )
        url = url_of(out, folder)
        tasks = [ShardTask.of(terms, source, shard, url, client) for shard in shards]
    names = {task.name for task in tasks}
    if len(names) < len(tasks) or any(holds(source, f"{out}/{name}") for name in names):
        raise InputError(
            f"In {out}, the outputs would replace each other or be read as input. Choose a folder "
            "outside the input, and give the shards names that differ in more than their "
            "extensions."
        )
    with_rows = [task for task, count in zip(tasks, rows, strict=True) if count]
    empty = [task for task, count in zip(tasks, rows, strict=True) if not count]
    return with_rows, empty


def encode_shards(
    client: Client,
    source: str,
    out: str,
    options: dict[str, Any],
    force: bool,
    run: Callable[[list[ShardTask], str | None], Iterable[tuple[int, list[str]]]],
    notify: Callable[[str], None],
) -> int:
    """Makes the folder `out` mirror the source, and returns the number of rows written.

    `run` takes the tasks that are not yet done and the key, and yields each task's number of rows
    and its warnings. `notify` shows a message to the user.
    """
    system, folder = locate(out)
    if is_local(system):
        check_writable(Path(folder, MANIFESTS))
    key = _key_in_use(client, source, options)
    tasks, empty = _plan_shards(client, source, out, options, key)
    with lock_output_folder(out, notify) as check_lock:

        def encode(shards: Sequence[ShardTask]) -> int:
            written = 0
            for rows, messages in run(list(shards), key) if shards else ():
                check_lock()
                written += rows
                for message in messages:
                    warnings.warn(message, stacklevel=1)
            return written

        with explaining_store_errors(out):
            outdated, orphaned = find_leftovers([*tasks, *empty], out, force)
        missing = []
        for task in tasks:
            if task.is_done():
                task.claim()
            else:
                missing.append(task)
        if len(missing) < len(tasks):
            notify(f"{len(tasks) - len(missing):,} of {len(tasks):,} shards were done already.")
        list_unfinished(out, [*(task.name for task in missing), *orphaned])
        # Old outputs are removed only after one new output has succeeded, and before the others are
        # written, so that old and new are not mixed.
        first = missing[:1] if outdated or orphaned else []
        total = encode(first)
        stale = {*outdated, *orphaned, *(task.name for task in empty)}
        for name in stale - {task.name for task in first}:
            remove_output(out, name)
        if orphaned:
            notify(f"Removed the outputs of {len(orphaned):,} shards that are gone.")
        total += encode(missing[len(first) :])
        check_lock()
        list_unfinished(out, [])
    return total
