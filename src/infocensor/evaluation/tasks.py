"""`plan` divides an attack suite into tasks, and `run` runs one of them.

A pipeline job runs one task. `audit` and `fit` run the same tasks in a parallel map.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from infocensor.attacks.attacker import AttackSchedule, Case, Logits, Setting
from infocensor.attacks.classical import ATTACKERS, Classical, run_attackers
from infocensor.attacks.counts import may_count
from infocensor.attacks.grid import Mlps
from infocensor.attacks.stopping import Incumbent
from infocensor.evaluation.suites import AttackSuite
from infocensor.models.release import Release
from infocensor.support.plugins import Plugin

Settings = tuple[Setting, ...]


class AttackTask(NamedTuple):
    """One unit of work: the MLP under some settings, some classical attackers, or one plug-in."""

    schedule: AttackSchedule
    settings: Settings = ()
    classical: tuple[Classical, ...] = ()
    plugin: Plugin | None = None
    # In a race, the settings of the earlier tasks whose best result this one must beat.
    races: tuple[Settings, ...] = ()


class TaskOutput(NamedTuple):
    """The logits of a task's attackers."""

    by_setting: dict[Setting, Logits]
    by_name: dict[str, Logits]
    # The MLPs' best result, which the slower settings of a race must beat.
    incumbent: Incumbent | None = None


def _batched(settings: Settings, size: int) -> tuple[Settings, ...]:
    return tuple(settings[start : start + size] for start in range(0, len(settings), size))


def _grid_tasks(suite: AttackSuite, size: int) -> list[AttackTask]:
    """Returns tasks of at most `size` settings. In a race, the faster settings come first."""
    batches = _batched(suite.settings, size)
    if len(batches) < 2 or not suite.schedule.race:
        return [AttackTask(suite.schedule, settings) for settings in batches]
    top_rate = max(setting.lr for setting in suite.settings)
    fast = _batched(tuple(s for s in suite.settings if s.lr == top_rate), size)
    slow = _batched(tuple(s for s in suite.settings if s.lr < top_rate), size)
    return [
        *(AttackTask(suite.schedule, settings) for settings in fast),
        *(AttackTask(suite.schedule, settings, races=fast) for settings in slow),
    ]


def plan(
    suite: AttackSuite,
    release: type[Release],
    *,
    has_input_vectors: bool,
    settings_per_task: int | None = None,
) -> list[AttackTask]:
    """Returns the tasks that run this suite against this kind of release.

    Args:
        has_input_vectors: Whether the attacker knows the input vectors of its own rows. The
            attackers that learn to invert the encoder need those.
        settings_per_task: By default, one task trains the MLP under all settings together.
    """
    tasks = _grid_tasks(suite, settings_per_task or max(1, len(suite.settings)))
    inverting = tuple(name for name in suite.classical if ATTACKERS[name].uses_gpu)
    if suite.classical:
        # Even with no attackers of its own, this task's job attacks summaries of people's records.
        others = tuple(name for name in suite.classical if name not in inverting)
        tasks.append(AttackTask(suite.schedule, classical=others))
    # No network can recover an input from a released class.
    if inverting and has_input_vectors and not may_count(suite.schedule, release):
        tasks.append(AttackTask(suite.schedule, classical=inverting))
    return tasks + [AttackTask(suite.schedule, plugin=plugin) for plugin in suite.plugins]


def run(task: AttackTask, case: Case, to_beat: Sequence[Incumbent] = ()) -> TaskOutput:
    """Trains the task's attackers on the case, and returns their logits.

    `to_beat` holds the results of the tasks that this one races.
    """
    case = replace(case, settings=task.settings, schedule=task.schedule)
    if not task.settings:
        return TaskOutput({}, run_attackers(case, [task.plugin] if task.plugin else task.classical))
    logits, incumbent = Mlps().race(case, Incumbent.best_of(to_beat) if to_beat else None)
    return TaskOutput(dict(zip(task.settings, logits, strict=True)), {}, incumbent)
