"""Whether a fitted model does what was asked, in plain sentences."""

from collections.abc import Iterator, Mapping

from infocensor.attacks.scoring import Attack
from infocensor.auditing.findings import Audit, weakest
from infocensor.fitting.search import Goal, Trial
from infocensor.leakage.certificate import METRIC_NAMES, Metric

# A model that keeps less than this share of what there is to gain over a blind guess is useless.
USEFUL_SHARE = 1 / 3

# Whether the goal can still count as met, and a sentence.
Finding = tuple[bool, str]


def goal_finding(goal: Goal, chosen: Trial, searched: bool, audit: Audit) -> Finding:
    strength = f"strength {chosen.strength:g}"
    if goal.budget is None:
        if not searched:
            return True, f"Trained at the given {strength}."
        if goal.met_by(chosen):
            return True, f"Chose {strength}: the least leak within the allowed loss of accuracy."
        return False, (
            "NO MODEL stayed within the allowed loss of accuracy. "
            f"This is the nearest, at {strength}."
        )
    budget = f"the budget of {100 * goal.budget:g} points"
    if not goal.met_by(chosen):
        return False, (
            f"NO MODEL met {budget} on the validation rows. This is the nearest, at {strength}, "
            f"whose bound was {100 * (chosen.excess or 0):.1f} points over a blind guess. "
            "More rows tighten the bound."
        )
    sections = [found for _, found in audit.sections()]
    verdict = weakest([found.verdict for found in sections])
    if verdict == "certified":
        count = "one release" if audit.releases == 1 else f"{audit.releases:,} releases"
        return True, (
            f"CERTIFIED within {budget} on held-out rows, for {count} of a new record, "
            f"at {strength}."
        )
    if verdict == "no_leak_found" and all(found.certified is None for found in sections):
        return True, (
            f"No attack exceeded {budget} at {strength}, but a deterministic encoder cannot be "
            "certified."
        )
    if doubts := [doubt for found in sections for doubt in found.doubts]:
        return False, f"NOT CERTIFIED at {strength}. {doubts[0]}"
    if any(all(gate.verdict is None for gate in found.gates) for found in sections):
        return False, f"NOT CERTIFIED: {budget} would allow any leak. Lower it."
    return False, (
        f"NOT CERTIFIED: {strength} met {budget} on the validation rows, but failed on the "
        "held-out rows."
    )


def known_leak(audit: Audit, budget: Finding) -> str | None:
    """`budget` is the finding on the budget, if there is one. No other goal is about a leak."""
    missed = audit.budget is not None and not budget[0]
    return audit.errors[0] if audit.errors else budget[1] if missed else None


def loss_findings(points: float | None, score: float, undefended: float) -> Iterator[Finding]:
    if points is not None:
        met = (loss := 100 * (undefended - score)) <= points + 1e-9
        verb = "meets" if met else "MISSES"
        yield (
            met,
            f"On held-out rows it loses {loss:.1f} points, which {verb} the goal of {points:g}.",
        )


def use_findings(
    accuracy: float, undefended: float, majority: float, *, score: str = "accuracy"
) -> Iterator[Finding]:
    if accuracy - majority <= max(0.0, USEFUL_SHARE * (undefended - majority)):
        cure = "Lower the strength, or allow more leak." if undefended > majority else ""
        yield (
            False,
            f"This model is OF NO USE: its {score} is {accuracy:.1%}, where a blind guess gets "
            f"{majority:.1%} and an undefended model {undefended:.1%}. {cure}".strip(),
        )


def leak_findings(
    audit: Audit, undefended: Mapping[str, Mapping[Metric, Attack]]
) -> Iterator[Finding]:
    """A defence that leaks as much as none is named. One that clearly leaks more has failed."""
    yield from ((False, error) for error in audit.errors)
    for name, attacks in undefended.items():
        found = audit.attributes[name]
        for metric in sorted(attacks, key=lambda m: attacks[m].accuracy - found.attack(m).low):
            own, theirs = found.attack(metric), attacks[metric].accuracy
            if own.accuracy >= theirs and own.low > found.baseline(metric):
                worse = own.low > theirs
                cure = "--metric balanced, or " if metric == "balanced" else ""
                yield (
                    not worse,
                    f"It LEAKS {'MORE THAN' if worse else 'AS MUCH AS'} the undefended model: "
                    f"{name} is read with {own.accuracy:.1%} {METRIC_NAMES[metric]}, against "
                    f"{theirs:.1%}. Try {cure}another strength or method.",
                )
                break
