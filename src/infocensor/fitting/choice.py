"""Runs the search of each method that `fit` may use, and chooses one model."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from infocensor.fitting.search import HyperparameterSearch, SearchContext
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.release import encode_all
from infocensor.models.search import Goal, Trial, knee
from infocensor.models.tilt import LIMIT_STRENGTHS
from infocensor.support.errors import InputError
from infocensor.support.processes import parallel_map


class Choice(NamedTuple):
    """The model that a search chose, and the trials that it was chosen from."""

    method: Method[Any]
    chosen: Trial
    trials: list[Trial]
    undefended: Trial
    # The estimated privacy-utility frontier, from the task's `limit_method` at each strength.
    limit: list[Trial]
    # The best trial of the other method, if two were compared.
    runner_up: Trial | None = None
    # Whether the trials that meet the goal differ in their leak by no more than sampling error.
    is_tie: bool = False


class _Finalist(NamedTuple):
    """One method's trials, with the best of them and its model, unless all failed."""

    trials: list[Trial]
    best: Trial | None = None
    method: Method[Any] | None = None
    is_tie: bool = False


def leak_margin(context: SearchContext) -> float:
    """Returns two standard errors of an accuracy on the validation people, at most."""
    people = context.data.people()[context.data.rows("validation").numpy()]
    return 1 / math.sqrt(len(np.unique(people)))


def _tied(trials: Sequence[Trial], goal: Goal, margin: float) -> list[Trial]:
    """Returns the trials that meet a goal for the score, if their leaks cannot be told apart."""
    eligible = [trial for trial in trials if goal.budget is None and goal.met_by(trial)]
    leaks = [trial.leak or 0 for trial in eligible]
    return eligible if len(leaks) > 1 and max(leaks) - min(leaks) < margin else []


def _search(
    candidates: HyperparameterSearch, strength: float | None, *, attacked: bool
) -> _Finalist:
    """Runs one method's search. If its best is to be compared with another's, it is `attacked`."""
    context, goal = candidates.context, candidates.goal
    if strength is None and candidates.strategy.has_strength:
        candidates.kind.propose(candidates)
    else:
        candidates.attempt(strength or 0)
    trials = candidates.trials
    best = knee(trials, context.undefended) if goal.is_knee else goal.choose(trials)
    if best is None:
        return _Finalist(trials)
    tied = [] if goal.is_knee else _tied(trials, goal, leak_margin(context))
    if tied:
        # The least of such leaks is only the luckiest, and a stronger defence should leak no more.
        best = max(tied, key=lambda trial: trial.strength)
    method = candidates.method_of(best)
    if attacked and best.is_estimate:
        releases = encode_all(method.censor, context.data.inputs)
        attack = context.trial(method, releases, best.strength, by_attack=True).leak
        trials[trials.index(best)] = best = best.model_copy(update={"attack": attack})
    return _Finalist(trials, best, method, bool(tied))


def _better(first: Trial, second: Trial, goal: Goal, margin: float) -> Trial:
    """Returns the better of two methods' best trials. The second sends less, and so wins a tie."""
    both_meet = goal.met_by(first) and goal.met_by(second)
    if goal.budget is not None or not both_meet:
        return goal.choose([second, first]) or second
    gain = (second.leak_by_kind()[0] or 0) - (first.leak_by_kind()[0] or 0)
    return first if gain > margin else second


def choose(searches: Sequence[HyperparameterSearch], strength: float | None) -> Choice:
    """Returns the best candidate of one or two searches, or the one at `strength` if given."""
    context, goal = searches[0].context, searches[0].goal
    name = context.task.limit_method
    limit = HyperparameterSearch(context, name, METHODS[name]) if name else None
    run = partial(_search, strength=strength, attacked=len(searches) > 1)

    def estimate_limit() -> list[Trial]:
        return [limit.measure(value) for value in LIMIT_STRENGTHS] if limit else []

    def others_and_limit() -> tuple[list[_Finalist], list[Trial]]:
        # These start from one model, which two processes would train twice.
        return list(map(run, searches[1:])), estimate_limit()

    if limit and limit.kind.release == searches[0].kind.release:
        context.options.progress("training the classifier")
        limit.shortcut(limit.config(0))
    if context.task.predicts:
        # The first search runs in this process, so that its models stay here.
        tasks: list[Callable[[], Any]] = [
            partial(run, searches[0]),
            others_and_limit,
            lambda: context.undefended,
        ]
        first, (others, curve), undefended = parallel_map(tasks)
    else:
        # What the attackers learn of the raw inputs serves every trial, and a fork would lose it.
        undefended, first, (others, curve) = (
            context.undefended,
            run(searches[0]),
            others_and_limit(),
        )
    finalists: list[_Finalist] = [first, *others]
    trials = [trial for finalist in finalists for trial in finalist.trials]
    bests = [finalist.best for finalist in finalists if finalist.best is not None]
    if not bests:
        hopeless = "Even an undefended model cannot predict the target."
        hint = "Lower the strength." if undefended.status == "ok" else hopeless
        status = trials[-1].status.replace("unfindable", "lost its own records")
        raise InputError(f"Every model {status}, so none is kept. {hint}")
    best = bests[0] if len(bests) == 1 else _better(bests[0], bests[1], goal, leak_margin(context))
    winner = next(finalist for finalist in finalists if finalist.best is best)
    assert winner.method is not None
    runner_up = next((trial for trial in bests if trial is not best), None)
    return Choice(winner.method, best, trials, undefended, curve, runner_up, winner.is_tie)
