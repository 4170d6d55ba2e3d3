"""Whether a fitted model does what was asked, and how near the limit it is, in plain sentences."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from infocensor.auditing.findings import Audit, weakest
from infocensor.auditing.wording import coverage, has_figure
from infocensor.evaluation.scoring import METRIC_NAMES
from infocensor.fitting.fit_report import Compared
from infocensor.fitting.search import Choice, SearchContext
from infocensor.models.search import Goal, Trial
from infocensor.serving.folder import WORSE_THAN_NONE
from infocensor.support.statistics import least_leak

# A model this near the limit is on it, as far as an estimate can tell.
NEAR = 0.003

# Whether the goal can still count as met, and a sentence.
Remark = tuple[bool, str]


def budget_remark(goal: Goal, chosen: Trial, audit: Audit, *, promised: bool) -> Remark:
    """`promised` says that only a certificate will do."""
    strength, budget = f"strength {chosen.strength:g}", f"the budget of {audit.budget:g} points"
    sections = [found for _, found in audit.sections()]
    verdict = weakest([found.verdict for found in sections])
    exceeded = f" An attack EXCEEDS {budget} on the held-out rows." * (verdict == "leaks")
    if not goal.met_by(chosen):
        return False, (
            f"NO MODEL met {budget} on the validation rows. This is the nearest, at {strength}, "
            f"which may leak {100 * (chosen.excess or 0):.1f} points in {chosen.excess_in}. That "
            f"includes a margin for chance, which more people narrow.{exceeded}"
        )
    if verdict == "certified":
        return True, (
            f"CERTIFIED within {budget} on held-out rows, for {coverage(audit)}, at {strength}."
        )
    # No bound is expected of several records at once, nor of exposure alone.
    by_attack = all(found.certified is None or (found.pools and not promised) for found in sections)
    if verdict == "no_leak_found" and (by_attack or audit.metrics == ("exposure",)):
        return True, (
            f"On held-out rows no attack exceeded {budget}, for {coverage(audit)}, at {strength}. "
            "That is no certificate."
        )
    if doubts := [doubt for found in sections for doubt in found.doubts]:
        return False, f"NOT CERTIFIED at {strength}. {doubts[0]}"
    idle = (all(g.verdict is None for g in f.gates if g.metric != "exposure") for f in sections)
    if any(idle) and audit.metrics != ("exposure",):
        return False, f"NOT CERTIFIED: {budget} would allow any leak. Lower it."
    return False, (
        f"NOT CERTIFIED: {strength} met {budget} on the validation rows, but failed on the "
        f"held-out rows.{exceeded}"
    )


class Constraints(NamedTuple):
    """What the user said of the score and the strength, in the user's own units."""

    min_score: float | None
    max_loss: float | None
    strength: float | None


def score_remarks(
    constraints: Constraints,
    goal: Goal,
    choice: Choice,
    context: SearchContext,
    score: float,
    undefended: float,
) -> Iterator[Remark]:
    strength, name = f"strength {choice.chosen.strength:g}", context.task.score_name
    searched = constraints.strength is None and choice.method.has_strength()
    if goal.budget is None and not searched:
        has_one = choice.method.has_strength()
        yield True, f"Trained at the given {strength}." if has_one else "It has no strength to set."
    elif goal.budget is None and constraints.min_score is None and not goal.is_knee:
        within = f"within the allowed loss of {name}"
        if goal.met_by(choice.chosen):
            yield True, f"Chose {strength}: the least leak {within}."
        else:
            yield False, f"NO MODEL stayed {within}. This is the nearest, at {strength}."
    if (most := constraints.max_loss) is not None:
        met = (loss := 100 * (undefended - score)) <= most + 1e-9
        verb = "meets" if met else "MISSES"
        yield (
            met,
            f"On held-out rows it loses {loss:.1f} points, which {verb} the goal of {most:g}.",
        )
    if (least := constraints.min_score) is not None:
        verb = "meets" if (met := score >= least / 100) else "MISSES"
        yield met, f"It keeps {score:.1%} of the {name}, which {verb} the goal of {least:.1f}%."
    truth = context.truth(context.data.rows("test"))
    if score <= context.task.useless_below(undefended, truth):
        blind = context.task.baseline_score(truth)
        hint = " Lower the strength, or allow more leak." * (undefended > blind)
        useless = (
            f"This model is OF NO USE: it scores {score:.1%} in {name}, where an undefended model "
            f"gets {undefended:.1%}{f' and a blind guess {blind:.1%}' if blind else ''}.{hint}"
        )
        yield False, useless


def certificate_remarks(audit: Audit) -> Iterator[Remark]:
    for name, found in audit.attributes.items():
        if found.certified is None or found.vacuous:
            why = found.certificate_note or "the bound is vacuous"
            yield False, f"NOT CERTIFIED for {name}: {why}."
        else:
            bound = f"{found.certified:.1%}"
            yield (
                True,
                f"No attacker can read {name} from {coverage(audit)} with more than {bound}.",
            )


def leak_remarks(
    audit: Audit, undefended: Compared, worse: Collection[tuple[str, str]], context: SearchContext
) -> Iterator[Remark]:
    """Yields how each attribute's leak compares with that of no defence.

    The model fails in the attributes and metrics in which it is clearly `worse`. To leak as much
    fails too, unless there is a prediction, which may itself give so much away.
    """
    for name, found in audit.attributes.items():
        if not has_figure(found):
            yield True, f"There is no figure for {name}: {found.too_few_people}."
            continue
        theirs = {
            "accuracy": undefended.attacks[name],
            "balanced": undefended.balanced_attacks[name],
        }
        yield (
            True,
            f"The best attack on {name} gets {found.best_attack.accuracy:.1%}, against "
            f"{theirs['accuracy']:.1%} with no defence and {found.majority:.1%} blind.",
        )
        as_much = [
            metric
            for metric in context.accuracies(context.options.metrics)
            if found.attack(metric).accuracy >= theirs[metric]
            and found.attack(metric).low > found.baseline(metric)
        ]
        if as_much:
            metric = max(
                as_much, key=lambda m: ((name, m) in worse, found.attack(m).low - theirs[m])
            )
            failed = (name, metric) in worse
            opening = WORSE_THAN_NONE if failed else "It LEAKS AS MUCH AS the undefended model"
            fix = "--metric balanced, or " if metric == "balanced" else ""
            yield (
                context.task.predicts and not failed,
                f"{opening}: {name} is read with {found.attack(metric).accuracy:.1%} "
                f"{METRIC_NAMES[metric]}, against {theirs[metric]:.1%}. Try {fix}another strength "
                "or method.",
            )


def outlook(goal: Goal, chosen: Trial, limit: list[Trial], *, sends_class: bool) -> Iterator[str]:
    """Where the model stands against the estimated limit, on the validation rows."""
    if not limit:
        return
    accuracy, leak = chosen.score or 0, chosen.leak or 0
    least = least_leak([(trial.score or 0, trial.leak or 0) for trial in limit], accuracy)
    if least is None:
        yield "This model is more accurate than the limit's classifier, so the limit says little."
    elif leak <= least + NEAR:
        yield f"This model is at the estimated limit, leaking {leak:.1%} at {accuracy:.1%}."
    else:
        yield (
            f"This model leaks {100 * (leak - least):.1f} points more than the estimated limit, "
            f"which is {least:.1%} at its accuracy of {accuracy:.1%}."
        )
    if goal.budget is not None:
        working = [trial for trial in (*limit, chosen) if trial.status == "ok"]
        if met := [trial.score or 0 for trial in working if goal.met_by(trial)]:
            yield f"The budget can be met, at an accuracy of up to about {max(met):.1%}."
        else:
            yield (
                "No method is likely to meet the budget with this many rows: the least that could "
                f"be certified is about {100 * min(t.excess or 0 for t in working):.1f} points."
            )
    if not sends_class and (best := goal.choose(limit)):
        yield (
            f"If the server needs only the class, --method {best.method} would give about "
            f"{best.score:.1%} accuracy at a leak of {best.leak:.1%}, bounded by "
            f"{best.leak_bound:.1%}."
        )
