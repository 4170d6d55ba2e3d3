"""Says whether a fitted model meets its goals, and how near the frontier it is."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from infocensor.auditing.findings import AttributeAudit, Audit
from infocensor.auditing.risk_rows import has_result
from infocensor.auditing.verdicts import weakest
from infocensor.auditing.wording import coverage, mode_of
from infocensor.evaluation.results import METRIC_NAMES
from infocensor.fitting.arguments import SearchOptions
from infocensor.fitting.choice import Choice, leak_margin
from infocensor.fitting.fit_report import Compared
from infocensor.fitting.search import SearchContext
from infocensor.models.search import Goal, Trial
from infocensor.serving.folder import WORSE_THAN_NONE
from infocensor.serving.record import ModelRecord
from infocensor.support.statistics import least_leak

# A leak this near the estimated frontier cannot be distinguished from one on it.
FRONTIER_TOLERANCE = 0.003


class Remark(NamedTuple):
    """The result of one check on a fitted model."""

    # Whether the goal can still count as met.
    met: bool
    text: str
    # Whether it is a failure of privacy, for which `encode` refuses the model.
    is_leak: bool = False
    # Whether it fails only since the audit could not tell.
    is_undecided: bool = False


def _leak(text: str) -> Remark:
    """Returns a failed check that makes `encode` refuse the model."""
    return Remark(False, text, is_leak=True)


def all_remarks(
    record: ModelRecord,
    choice: Choice,
    context: SearchContext,
    goal: Goal,
    search: SearchOptions,
    audit: Audit,
    compared: Mapping[str, Compared],
    worse: Collection[tuple[str, str]],
) -> list[Remark]:
    """Returns the result of every check, in the order in which the conclusion states them.

    `compared` holds the results on the test rows by method, and `worse` the attributes and metrics
    in which the model leaks significantly more than no defence.
    """
    method = choice.method
    ours, undefended = compared[record.method], compared[context.task.undefended_name]
    remarks = [_leak(error) for error in audit.errors]
    remarks.append(Remark(True, choice_text(choice, context, goal, search)))
    if goal.budget is not None:
        promised = method.promises_certificate
        remark = _budget_remark(goal, choice.chosen, audit, needs_certificate=promised)
        remarks.append(remark._replace(is_undecided=audit.verdict == "inconclusive"))
    remarks += _score_remarks(search, goal, choice, context, ours.score, undefended.score)
    if goal.min_found is not None and (ours.found or 0) < goal.min_found:
        missed = f"It MISSES the goal of finding {goal.min_found:.0%} of records by their content."
        remarks.append(Remark(False, missed))
    if method is not context.standard or not context.task.predicts:
        remarks += _leak_remarks(audit, undefended, worse, context)
    if method.promises_certificate:
        remarks += _certificate_remarks(audit)
    else:
        remarks.append(Remark(True, mode_of(record)))
    return remarks


def _comparison(chosen: Trial, other: Trial, goal: Goal, margin: float) -> str:
    """Says why `auto` preferred one method's best trial to the other's."""
    scores = f"{chosen.score:.1%} accurate, against {other.score:.1%}"
    if goal.met_by(chosen) and not goal.met_by(other):
        return f"It was preferred to {other.method}, which missed the goal."
    if not goal.met_by(chosen):
        return f"It came nearer to the goal than {other.method}."
    if goal.budget is not None:
        if not goal.safely_met_by(other):
            return f"It was preferred to {other.method}, which met the budget only narrowly."
        return f"It was preferred to {other.method}: on the validation rows it is {scores}."
    ours, theirs = (trial.leak_by_kind()[0] or 0 for trial in (chosen, other))
    if theirs - ours > margin:
        return (
            f"It was preferred to {other.method}: on the validation rows an attack gets "
            f"{ours:.1%}, against {theirs:.1%}."
        )
    return (
        f"Its leak cannot be told from that of {other.method} on the validation rows, and it was "
        "preferred since it sends less."
    )


def choice_text(choice: Choice, context: SearchContext, goal: Goal, search: SearchOptions) -> str:
    """Says which model was chosen, what it sends, and why it was chosen."""
    chosen, margin = choice.chosen, leak_margin(context)
    sends = "only the predicted class" if choice.method.release == "label" else "a vector"
    if not choice.method.strategy().has_strength:
        return f"{chosen.method} sends {sends}. It has no strength to set."
    model = f"{chosen.method} at strength {chosen.strength:g}, which sends {sends}"
    if search.strength is not None:
        return f"Trained {model}."
    sentences = [f"Chose {model}."]
    if choice.is_tie:
        sentences.append(
            f"The leaks of the strengths that keep the {context.task.score_name} are within "
            f"{100 * margin:.1f} points, and cannot be told apart, so this is the strongest of "
            "them."
        )
    elif goal.budget is None and not goal.is_knee and goal.met_by(chosen):
        sentences.append(
            f"It leaks least of the strengths that keep the {context.task.score_name}."
        )
    if choice.runner_up is not None:
        sentences.append(_comparison(chosen, choice.runner_up, goal, margin))
        if choice.method.release == "label":
            sentences.append("If the server needs a vector, pass --method infocensor.")
    return " ".join(sentences)


def _allows_any_accuracy(section: AttributeAudit) -> bool:
    """Returns whether the pass threshold is 100% in every accuracy that the budget applies to."""
    return all(gate.verdict is None for gate in section.gates if gate.metric != "exposure")


def _budget_remark(goal: Goal, chosen: Trial, audit: Audit, *, needs_certificate: bool) -> Remark:
    """Returns whether the model stays within the budget, on the validation and the test rows."""
    strength, budget = f"strength {chosen.strength:g}", f"the budget of {audit.budget:g} points"
    sections = [section for _, section in audit.sections()]
    verdict = weakest([section.verdict for section in sections])
    exceeded = f" An attack EXCEEDS {budget} on the held-out rows." if verdict == "leaks" else ""
    if not goal.met_by(chosen):
        return _leak(
            f"NO MODEL met {budget} on the validation rows. This is the nearest, at {strength}, "
            f"which may leak {100 * (chosen.excess or 0):.1f} points in {chosen.excess_in}. That "
            f"includes a margin for sampling error, which more people would narrow.{exceeded}"
        )
    if verdict == "certified":
        return Remark(
            True,
            f"CERTIFIED within {budget} on held-out rows, for {coverage(audit)}, at {strength}.",
        )
    # No certificate is expected for several records at once, nor for exposure alone.
    only_exposure = audit.metrics == ("exposure",)
    by_attack = all(s.certified is None or (s.pools and not needs_certificate) for s in sections)
    if verdict == "no_leak_found" and (by_attack or only_exposure):
        return Remark(
            True,
            f"On held-out rows no attack exceeded {budget}, for {coverage(audit)}, at {strength}. "
            "That is not a certificate.",
        )
    if caveats := [caveat for section in sections for caveat in section.doubts]:
        return _leak(f"NOT CERTIFIED at {strength}. {caveats[0]}")
    if any(map(_allows_any_accuracy, sections)) and not only_exposure:
        return _leak(f"NOT CERTIFIED: {budget} would allow any leak. Lower it.")
    return _leak(
        f"NOT CERTIFIED: {strength} met {budget} on the validation rows, but failed on the "
        f"held-out rows.{exceeded}"
    )


def _score_remarks(
    search: SearchOptions,
    goal: Goal,
    choice: Choice,
    context: SearchContext,
    score: float,
    undefended: float,
) -> Iterator[Remark]:
    """Yields whether the model's score meets the user's goals."""
    strength, name = f"strength {choice.chosen.strength:g}", context.task.score_name
    if goal.budget is None and not (goal.is_knee or goal.met_by(choice.chosen)):
        was_searched = choice.method.strategy().has_strength and search.strength is None
        if was_searched and search.min_neighbours is None:
            yield Remark(
                False,
                f"NO MODEL stayed within the allowed loss of {name}. This is the nearest, at "
                f"{strength}.",
            )
    if search.max_accuracy_loss is not None:
        loss = 100 * (undefended - score)
        met = loss <= search.max_accuracy_loss + 1e-9
        verb = "meets" if met else "MISSES"
        yield Remark(
            met,
            f"On held-out rows it loses {loss:.1f} points, which {verb} the goal of "
            f"{search.max_accuracy_loss:g}.",
        )
    if search.min_neighbours is not None:
        met = score >= search.min_neighbours / 100
        verb = "meets" if met else "MISSES"
        yield Remark(
            met,
            f"It keeps {score:.1%} of the {name}, which {verb} the goal of "
            f"{search.min_neighbours:.1f}%.",
        )
    truth = context.truth(context.data.rows("test"))
    if score <= context.task.useless_below(undefended, truth):
        baseline = context.task.baseline_score(truth)
        majority = f" and the majority class {baseline:.1%}" if baseline else ""
        hint = " Allow more leak, or give a lower --strength." if undefended > baseline else ""
        yield Remark(
            False,
            f"This model is OF NO USE: it scores {score:.1%} in {name}, where an undefended model "
            f"gets {undefended:.1%}{majority}.{hint}",
        )


def _certificate_remarks(audit: Audit) -> Iterator[Remark]:
    """Yields each attribute's certified bound, or the reason why it has none."""
    for name, section in audit.attributes.items():
        if section.certified is None or section.vacuous:
            reason = section.certificate_note or "the bound is vacuous"
            yield Remark(False, f"NOT CERTIFIED for {name}: {reason}.")
        else:
            yield Remark(
                True,
                f"No attacker can infer {name} from {coverage(audit)} with more than "
                f"{section.certified:.1%} accuracy.",
            )


def _leak_remarks(
    audit: Audit, undefended: Compared, worse: Collection[tuple[str, str]], context: SearchContext
) -> Iterator[Remark]:
    """Yields how each attribute's leak compares with that of no defence.

    The model fails in the attributes and metrics in which it is significantly `worse`. To leak as
    much fails too, unless there is a prediction, which may itself give that much away.
    """
    source = "an undefended model" if context.task.predicts else "the raw input"
    for name, section in audit.attributes.items():
        if not has_result(section):
            yield Remark(True, f"There is no result for {name}: {section.too_few_people}.")
            continue
        theirs = {
            "accuracy": undefended.attacks[name],
            "balanced": undefended.balanced_attacks[name],
        }
        yield Remark(
            True,
            f"The best attack on {name} gets {section.best_attack.accuracy:.1%}, against "
            f"{theirs['accuracy']:.1%} from {source} and a majority-class baseline of "
            f"{section.majority:.1%}.",
        )
        unimproved = [
            metric
            for metric in context.accuracies(context.options.metrics)
            if section.attack(metric).accuracy >= theirs[metric]
            and section.attack(metric).low > section.baseline(metric)
        ]
        if not unimproved:
            continue
        metric = max(
            unimproved, key=lambda m: ((name, m) in worse, section.attack(m).low - theirs[m])
        )
        hint = "--metric balanced, or " if metric == "balanced" else ""
        comparison = (
            f"{name} is inferred with {section.attack(metric).accuracy:.1%} "
            f"{METRIC_NAMES[metric]}, against {theirs[metric]:.1%}. Try {hint}another strength "
            "or method."
        )
        if (name, metric) in worse:
            yield _leak(f"{WORSE_THAN_NONE}: {comparison}")
        else:
            text = f"It LEAKS AS MUCH AS {source}: {comparison}"
            yield Remark(context.task.predicts, text)


def outlook(
    goal: Goal, chosen: Trial, frontier: list[Trial], *, has_tried_class: bool
) -> Iterator[str]:
    """Yields the model's gap to the estimated privacy-utility frontier, on the validation rows.

    Further sentences say whether the budget is within reach, and what sending only the predicted
    class would give, unless the search `has_tried_class`.
    """
    if not frontier:
        return
    accuracy, leak = chosen.score or 0, chosen.leak or 0
    basis = "its certificate's estimate" if chosen.is_estimate else "attack"
    least = least_leak([(trial.score or 0, trial.leak or 0) for trial in frontier], accuracy)
    if least is None:
        yield (
            "This model is more accurate than the classifier that estimates the privacy-utility "
            "frontier, so that estimate says little."
        )
    elif leak <= least + FRONTIER_TOLERANCE:
        yield (
            f"This model is on the estimated privacy-utility frontier, leaking {leak:.1%} at an "
            f"accuracy of {accuracy:.1%}."
        )
    else:
        yield (
            f"By {basis}, this model leaks {100 * (leak - least):.1f} points more than the "
            f"estimated privacy-utility frontier, which is {least:.1%} at its accuracy of "
            f"{accuracy:.1%}."
        )
    if goal.budget is not None:
        working = [trial for trial in (*frontier, chosen) if trial.status == "ok"]
        if scores := [trial.score or 0 for trial in working if goal.met_by(trial)]:
            yield f"The budget can be met, at an accuracy of up to about {max(scores):.1%}."
        else:
            yield (
                "No method is likely to meet the budget with this many rows: the least that could "
                f"be certified is about {100 * min(t.excess or 0 for t in working):.1f} points."
            )
    if not has_tried_class and (best := goal.choose(frontier)):
        yield (
            f"If the server needs only the class, --method {best.method} would give about "
            f"{best.score:.1%} accuracy at a leak of {best.leak:.1%}, bounded by "
            f"{best.leak_bound:.1%}."
        )
