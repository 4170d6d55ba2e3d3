"""Where a fitted model stands against the estimated limit, in plain sentences."""

from collections.abc import Iterator, Sequence

from infocensor.fitting.search import Goal, Trial
from infocensor.leakage.frontier import least_leak

# A model this near the limit is on it, as far as an estimate can tell.
NEAR = 0.003


def _distance(chosen: Trial, limit: Sequence[Trial]) -> str:
    accuracy, leak = chosen.accuracy or 0, chosen.leak or 0
    points = [(trial.accuracy or 0, trial.leak or 0) for trial in limit]
    if (least := least_leak(points, accuracy)) is None:
        return "This model is more accurate than the limit's classifier, so the limit says little."
    if leak <= least + NEAR:
        return f"This model is at the estimated limit, leaking {leak:.1%} at {accuracy:.1%}."
    return (
        f"This model leaks {100 * (leak - least):.1f} points more than the estimated limit, "
        f"which is {least:.1%} at its accuracy of {accuracy:.1%}."
    )


def _budget(goal: Goal, chosen: Trial, limit: Sequence[Trial]) -> str:
    working = [trial for trial in (*limit, chosen) if trial.status == "ok"]
    if met := [trial.accuracy or 0 for trial in working if goal.met_by(trial)]:
        return f"The budget can be met, at an accuracy of up to about {max(met):.1%}."
    least = min(trial.excess or 0 for trial in working)
    return (
        "No method is likely to meet the budget with this many rows: the least that could be "
        f"certified is about {100 * least:.1f} points."
    )


def limit_sentences(
    goal: Goal, chosen: Trial, limit: Sequence[Trial], *, sends_class: bool
) -> Iterator[str]:
    """All figures are of the validation rows."""
    yield _distance(chosen, limit)
    if goal.budget is not None:
        yield _budget(goal, chosen, limit)
    if not sends_class and (tilted := goal.choose(limit)):
        yield (
            f"If the server needs only the class, --method tilted would give about "
            f"{tilted.accuracy:.1%} accuracy at a leak of {tilted.leak:.1%}, bounded by "
            f"{tilted.leak_bound:.1%}."
        )
