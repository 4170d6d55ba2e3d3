"""Compares a folder of outputs with the input that it is to mirror."""

import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

from infocensor.serving.shard_task import ShardTask, manifest_path, read_manifest, write_file
from infocensor.support.errors import InputError
from infocensor.tables.listing import HIDDEN, files_below, remove_file
from infocensor.tables.shards import UNFINISHED, is_table_name, locate, source_name

# How a message describes each setting that differs from an earlier run's.
_DIFFERENCES = {
    "model": "another model",
    "key_check": "another key",
    "id_types": "ids of another type",
}


class Leftovers(NamedTuple):
    """The names of existing outputs that must not stay beside those of this run."""

    # Outputs of shards that will be encoded again.
    outdated: list[str]
    # Outputs of shards that the input no longer has.
    orphaned: list[str]


def _conflict(task: ShardTask, manifest: dict[str, Any] | None) -> str | None:
    """Returns why the task may not replace the output with this manifest, or None if it may."""
    if manifest is None or manifest["source"] != task.manifest(None)["source"]:
        return "is not the output of this shard"
    if key := task.terms.difference(manifest["terms"]):
        return f"was made with {_DIFFERENCES.get(key, 'other options')}"
    return None


def find_leftovers(tasks: Sequence[ShardTask], out: str, force: bool) -> Leftovers:
    """Returns the existing outputs to replace or remove. Finished ones need `force`.

    A table that did not come from this input is never listed, unless an output of this run has the
    same name. It raises an InputError instead.
    """
    system, folder = locate(out)
    by_name = {task.name: task for task in tasks}
    leftovers = Leftovers([], [])
    for path in sorted(files_below(system, folder)):
        name = path[len(folder) + 1 :]
        if HIDDEN.search(name) or not is_table_name(name):
            continue
        manifest, shown = read_manifest(out, name), posixpath.join(source_name(out), name)
        if name in by_name:
            # A run that was killed may have left the manifest empty.
            conflict = None if manifest == {} else _conflict(by_name[name], manifest)
            if conflict and not force:
                raise InputError(
                    f"{shown} {conflict}. Choose another folder, or pass --force to replace it."
                )
            if conflict or manifest == {}:
                leftovers.outdated.append(name)
        elif not manifest or manifest.get("origin") != tasks[0].origin:
            raise InputError(
                f"{shown} is the output of no shard of this input, and a folder of outputs mirrors "
                "one input. Choose another folder. If that file is no longer wanted, delete it."
            )
        elif force:
            leftovers.orphaned.append(name)
        else:
            raise InputError(
                f"{shown} is the output of a shard that is gone, and may hold records that were "
                "deleted. Pass --force to remove all such outputs, or restore the shard."
            )
    return leftovers


def remove_output(out: str, name: str) -> None:
    """Removes an output and then its manifest, so that a crash leaves no output without one."""
    system, folder = locate(out)
    for path in (f"{folder}/{name}", manifest_path(folder, name)):
        remove_file(system, path)


def list_unfinished(out: str, names: Sequence[str]) -> None:
    """Records which outputs are still to be written or removed, so that readers refuse them."""
    system, path = locate(posixpath.join(out, UNFINISHED))
    if names:
        write_file(system, path, "\n".join(sorted(names)).encode())
    else:
        remove_file(system, path)
