"""The arguments of `fit`, grouped by what they are for, and the checks of how they combine.

Each field holds the argument of the same name, which `fit` documents. The groups that `audit` has
too are in `auditing.arguments`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from infocensor.auditing.arguments import TableOptions
from infocensor.auditing.inputs import Options
from infocensor.fitting.search import Kind
from infocensor.models.methods import METHODS, method_class
from infocensor.models.task import Task
from infocensor.support.errors import InputError, reject_unused_options
from infocensor.support.plugins import Plugin
from infocensor.support.spec import suggest
from infocensor.tables.selection import TaskKind

AUTO = "auto"


@dataclass(frozen=True, kw_only=True, eq=False)
class ColumnOptions:
    """Which columns are the inputs, and the types of columns that are not to be guessed."""

    features: str | Sequence[str]
    categorical: str | Sequence[str]
    numeric: str | Sequence[str]
    task: TaskKind | None


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """What to search for: the method, its fixed settings, and the utility that it must keep."""

    method: str | None
    recipe: str | None
    strength: float | None
    certified: bool
    centroids: int | None
    epochs: int | None
    dim: int | None
    # These two are in percent, as the user gave them.
    max_accuracy_loss: float | None
    min_neighbours: float | None


@dataclass(frozen=True, kw_only=True, eq=False)
class UtilityOptions:
    """What else to score a release with no target on. Training never sees either."""

    probe: str | Sequence[str]
    queries: Any


class NamedMethod(NamedTuple):
    """A method's class, with the name under which models of it are stored."""

    name: str
    kind: Kind


def check_arguments(
    table: TableOptions,
    columns: ColumnOptions,
    search: SearchOptions,
    utility: UtilityOptions,
    *,
    personal: bool,
) -> None:
    """Refuses values out of range, and options that need a target or must not have one."""
    loss, strength = search.max_accuracy_loss or 0, search.strength or 0
    if not (0 <= loss <= 100 and 0 <= strength < math.inf):
        raise InputError("fit needs a strength of 0 or more, and a loss of 0 to 100 points.")
    if any(value is not None and value < 1 for value in (search.dim, search.epochs)):
        raise InputError("dim and epochs must be 1 or more.")
    if columns.task not in (None, *get_args(TaskKind)) or (columns.task and table.target is None):
        raise InputError("--task is 'classification' or 'regression', and needs a --target.")
    if table.target is not None and (
        search.certified
        or utility.probe
        or personal
        or search.min_neighbours is not None
        or utility.queries is not None
    ):
        raise InputError(
            "--min-neighbours, --probe, --certified, --personal and --queries are for a fit with "
            "no --target. With one, the model is certified anyway, and --max-accuracy-loss says "
            "what to keep."
        )
    if search.centroids is not None and not 2 <= search.centroids <= 256:
        raise InputError("--centroids goes with --certified, and is from 2 to 256.")
    if search.min_neighbours is not None and not 1 < search.min_neighbours <= 100:
        raise InputError(
            f"--min-neighbours is in percent, above 1 and up to 100, not {search.min_neighbours}."
        )


def _find_method(name: str, task: type[Task]) -> NamedMethod:
    """Returns the built-in method or plug-in of this name, if it suits the task."""
    plugin = Plugin.find(name, Path()) if ":" in name else None
    if plugin is None and name not in METHODS:
        raise InputError(f"Unknown method '{name}'. {suggest(name, [AUTO, *METHODS])}")
    kind = method_class(name, plugin)
    if plugin is not None:
        name = plugin.name
    if task.keeps not in kind.serves:
        suited = ", ".join(sorted(n for n, other in METHODS.items() if task.keeps in other.serves))
        raise InputError(f"{name} is not for {task.purpose}. Choose from: {suited}.")
    return NamedMethod(name, kind)


def check_methods(
    search: SearchOptions, task: type[Task], *, has_target: bool
) -> list[NamedMethod]:
    """Returns the methods to search: the one that was named, or else the task's defaults."""
    is_specific = search.strength is not None or search.recipe or search.dim
    if search.method != AUTO and (search.method or is_specific or not task.automatic):
        default = "centroid" if search.certified else task.method
        return [_check_method(search.method or default, search, task, has_target=has_target)]
    if not task.automatic or is_specific:
        raise InputError(
            "--method auto needs a --target of classes, and no --strength, --recipe or --dim, "
            "which each belong to one method."
        )
    return [_check_method(name, search, task, has_target=has_target) for name in task.automatic]


def _check_method(
    named: str, search: SearchOptions, task: type[Task], *, has_target: bool
) -> NamedMethod:
    """Returns the method of this name, and refuses the options that it has no use for."""
    name, kind = _find_method(named, task)
    if search.certified and not kind.promises_certificate:
        raise InputError(
            f"--certified releases a centroid, which {name} does not. Leave out --certified or "
            "--method."
        )
    if search.recipe and kind.strategy().recipes and search.recipe not in kind.strategy().recipes:
        raise InputError(
            f"Unknown recipe '{search.recipe}'. {suggest(search.recipe, kind.strategy().recipes)}"
        )
    has_dim = kind.release != "label" if task.predicts else "width" in kind.Config.model_fields
    reject_unused_options(
        (
            "--strength",
            search.strength is not None and not kind.strategy().has_strength,
            f"a method that has one, not {name}",
        ),
        ("--recipe", search.recipe and not kind.strategy().recipes, "--method infocensor"),
        ("--centroids", search.centroids and not kind.promises_certificate, "--certified"),
        (
            "--max-accuracy-loss",
            search.max_accuracy_loss is not None and not has_target,
            "--target",
        ),
        (
            "--epochs",
            search.epochs and not kind.has_steps(task),
            f"a method that has epochs, not {name}",
        ),
        ("--dim", search.dim and not has_dim, f"a method that sets a dimension, not {name}"),
    )
    return NamedMethod(name, kind)


def reject_measuring_options(
    search: SearchOptions, utility: UtilityOptions, options: Options
) -> None:
    """Refuses the goals and audit options in a fit with no attribute, which measures nothing."""
    values = {
        "--budget": options.budget,
        "--metric": options.metric,
        "--min-neighbours": search.min_neighbours,
        "--strength": search.strength,
        "--queries": utility.queries,
        "--records": options.records,
        "--known": options.known or None,
    }
    reject_unused_options(
        *((flag, value is not None, "--sensitive") for flag, value in values.items())
    )
