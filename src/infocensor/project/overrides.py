"""The one rule that decides which value of a method's key a task gets.

In rising order, these win: the block's `defaults`, the method's own key, and its `per_task` entries
for the task's dataset and for the task. `defaults` is laid out like a block, with a `per_task` of
its own. Above `defaults`, null means that a key is not set.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Block = Mapping[str, Any]
# The keys of a block that are no settings of its method.
STRUCTURE = ("class", "defaults", "per_task")


def merged(keys: Block, changes: Block) -> dict[str, Any]:
    """Returns the keys with these changes. A nested change without a `kind` keeps the others."""
    result = dict(keys)
    for name, value in changes.items():
        if isinstance(value, dict) and "kind" not in value and isinstance(result.get(name), dict):
            value = result[name] | value
        result[name] = value
    return result


def _layers(block: Block, dataset: str, task: str) -> list[Block]:
    """Returns the block's own keys, and its entries for the dataset and for the task."""
    per_task = block.get("per_task") or {}
    own = {name: value for name, value in block.items() if name not in STRUCTURE}
    return [own, per_task.get(dataset, {}), per_task.get(task, {})]


def _set_layers(block: Block, dataset: str, task: str) -> list[Block]:
    """Returns `_layers`, without the nulls that leave a key to `defaults`."""
    if not block.get("defaults"):
        return _layers(block, dataset, task)
    return [
        {name: value for name, value in layer.items() if value is not None}
        for layer in _layers(block, dataset, task)
    ]


def _flattened(layers: Iterable[Block]) -> dict[str, Any]:
    return {name: value for layer in layers for name, value in layer.items()}


def resolve(block: Block, dataset: str, task: str) -> dict[str, Any]:
    """Returns the settings that a method's block gives this task."""
    defaults = _flattened(_layers(block.get("defaults") or {}, dataset, task))
    return merged(defaults, _flattened(_set_layers(block, dataset, task)))


def overridden_keys(block: Block, dataset: str, task: str) -> set[str]:
    """Returns the method's own keys that this task does not read, since `per_task` has them too."""
    own, *more_specific = _set_layers(block, dataset, task)
    return own.keys() & _flattened(more_specific).keys()


def per_task_sections(block: Block) -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the content of each `per_task` in a block."""
    yield "per_task", block.get("per_task") or {}
    yield "defaults.per_task", (block.get("defaults") or {}).get("per_task") or {}
