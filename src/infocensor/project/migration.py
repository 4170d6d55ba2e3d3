"""Rewrites a params.yaml of an earlier format in the current one, with the same meaning."""

import copy
from typing import Any

from infocensor.support.settings import shipped

FORMAT_VERSION = 2


def _move_to_defaults(block: Any) -> None:
    """Moves a method's `per_task` values under `defaults`, so that its own keys win over them.

    Every key stays, as null, because `dvc exp run -S` refuses a key that the file lacks.
    """
    per_task = block["per_task"]
    names = dict.fromkeys(name for entry in per_task.values() for name in entry)
    defaults = {name: block[name] for name in names if name in block}
    for name in defaults:
        block[name] = None
    block["defaults"] = defaults | {"per_task": copy.deepcopy(per_task)}
    for entry in per_task.values():
        for name in entry:
            entry[name] = None


def migrate(document: Any) -> bool:
    """Brings a params document to the current format, in place. Returns whether it changed.

    What is malformed is left alone, for the validation to explain.
    """
    if not isinstance(document, dict) or document.get("format_version") != 1:
        return False
    for section in ("methods", "baselines"):
        blocks = document.get(section)
        for block in blocks.values() if isinstance(blocks, dict) else ():
            per_task = block.get("per_task") if isinstance(block, dict) else None
            if not isinstance(per_task, dict) or not per_task or "defaults" in block:
                continue
            if all(isinstance(entry, dict) for entry in per_task.values()):
                _move_to_defaults(block)
    if isinstance(run := document.get("run"), dict):
        # dvc.yaml has a stage for each entry of these.
        run.setdefault("baselines", [])
        run.setdefault("splits", list(shipped()["run"]["splits"]))
    document["format_version"] = FORMAT_VERSION
    return True
