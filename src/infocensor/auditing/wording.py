"""What an audit says, in plain words. The terminal, the page and the model card share them."""

from collections.abc import Sequence
from typing import NamedTuple

from infocensor.attacks.scoring import Attack
from infocensor.auditing.findings import AttributeAudit, Audit, Utility, weakest
from infocensor.leakage.certificate import METRIC_NAMES, VACUOUS
from infocensor.leakage.neighbours import Neighbours
from infocensor.models.networks.centroids import Veiled
from infocensor.serving.record import ModelRecord
from infocensor.support.text import percent
from infocensor.tables.frames import gather

MEANINGS = {
    "leaks": "the attack's interval lies above the limit",
    "certified": "no attacker can exceed the limit",
    "no_leak_found": "our attacks stay under the limit, which does not rule out better ones",
    "inconclusive": "the attack's interval includes the limit; more rows would narrow it",
}
_HEADLINES = {
    "leaks": "Leaks: an attack exceeds the limit",
    "certified": "Certified: no attacker can exceed the limit",
    "no_leak_found": "Not certified: our attacks found no leak, but better ones may exist",
    "inconclusive": "Inconclusive: this audit cannot tell",
    "too_inaccurate": "Too inaccurate: the task falls short of what was asked",
    "refuted": "Error: an attack beat the certificate",
    "measured": "No verdict on the leak: no budget was set",
}
# By the release of a model with no target.
_MODES = {
    "measured": "MEASURED, NOT CERTIFIED: this release keeps neighbours, so no bound applies. Its "
    "figures rest on our attacks, and a better attack may exist.",
    "centroid": "This release is one of a few centroids, so an audit on new rows bounds every "
    "attack. It keeps topics, and hardly any nearest neighbours.",
}
_VEILED = (
    "A record that would give an attribute away is sent as a noisy centroid, so a search finds it "
    "only by its topic. The others are sent almost as they are."
)
TERMS = {
    "Release": "The numbers that leave the client for one record. With fresh noise, each further "
    "release of the same record leaks more.",
    "Attribute": "What must stay hidden. Each of its values is a class.",
    "Accuracy": "The share of people whose class an attacker guesses right.",
    "Balanced accuracy": "The same, with every class counted alike. It shows a small group that "
    "can be singled out, which plain accuracy hides.",
    "Blind guess": "What an attacker gets with no release at all: the share of the majority class "
    "or, balanced, one over the number of classes.",
    "Budget and limit": "The budget is how many percentage points an attacker may gain. The limit "
    "is the blind guess plus the budget.",
    "Best attack": "The strongest of our attackers, chosen on some rows and scored once on others. "
    "The true leak is at least this. In brackets is its interval: the range that chance allows.",
    "Certificate": "A mathematical ceiling on every attacker, known or not, under the stated "
    "conditions. It is vacuous when it is so near 100% that it rules out nothing.",
    "Confidence": "How often a figure worked out this way holds, given the luck of the sample.",
    "New record": "One from the same population as the audited rows, and not used in training.",
    "Task label alone": "What the right answer to the task gives away. No accurate model hides it.",
    "Raw input": "An attack on the unprotected record, for comparison.",
    "Noiseless mean": "An attack on the release without its noise, which many releases approach.",
    "Neighbours kept": "The share of a record's ten nearest records, by cosine, that are still its "
    "ten nearest once all are released. It falls as the pool of records grows.",
    "Recall": "The share of one class that the attacker recognises.",
    "AUC": "How well the attacker ranks people by class: 0.5 is blind, and 1 is perfect.",
}


class Banner(NamedTuple):
    kind: str
    headline: str
    conditions: str


def rate(value: float | None) -> str:
    return "–" if value is None else f"{percent(value)}%"


def bound(value: float | None) -> str:
    return "none (vacuous)" if value is not None and value >= VACUOUS else rate(value)


def interval(attack: Attack) -> str:
    return f"{rate(attack.accuracy)} ({percent(attack.low)} to {percent(attack.high)})"


def column_list(names: Sequence[str]) -> str:
    return ", ".join(f"{r[0]} to {r[-1]}" if len(r) > 1 else name for name, r in gather(names))


def banner(audit: Audit) -> Banner:
    kind: str = "measured"
    if audit.budget is not None:
        kind = weakest([found.verdict for _, found in audit.sections()])
    if audit.utility and audit.utility.verdict != "useful" and kind != "leaks":
        kind = audit.utility.verdict
    kind = "refuted" if audit.errors else kind
    count = "one release" if audit.releases == 1 else f"{audit.releases:,} releases"
    conditions = f"For {count} of a new record, at {100 * audit.confidence:g}% confidence"
    if audit.budget is not None:
        metrics = " and in ".join(METRIC_NAMES[metric] for metric in audit.metrics)
        conditions += f", with a budget of {audit.budget:g} points in {metrics}"
    uncovered = "Training rows, further releases and side information are not covered."
    return Banner(kind, _HEADLINES[kind], f"{conditions}. {uncovered}")


def provenance(audit: Audit) -> list[tuple[str, str]]:
    """What was audited, by what and when."""
    unknown = "not recorded"
    lines = [("Table", audit.source), ("Input columns", column_list(audit.columns) or unknown)]
    if audit.seen_rows is None:
        lines.append(("Model", "none given: the table's own numbers were attacked"))
    else:
        lines.append(("Model's hash (SHA-256)", audit.model_sha256 or unknown))
    if any(found.repeated for _, found in audit.sections()):
        lines.append(("Noise", "keyed by record and person" if audit.keyed else "fresh"))
    version = audit.version or "0.2.0 or earlier"
    made = f"infocensor {version}, with seed {audit.seed}"
    return [*lines, ("Audited by", made), ("Date", audit.date or unknown)]


def overview(audit: Audit) -> str:
    dropped = (
        f" ({audit.dropped_rows:,} more lacked a label and were dropped)"
        if audit.dropped_rows
        else ""
    )
    certified = any(found.certified is not None for _, found in audit.sections())
    aside = ", which the certificate leaves out" if certified else ""
    seen = f" The model has seen {audit.seen_rows:,}{aside}." if audit.seen_rows else ""
    width = f"of {audit.features:,} features"
    width = width if audit.seen_rows is None else f"with releases {audit.features:,} wide"
    return (
        f"{audit.rows:,} rows{dropped} {width}. Attacks are scored on "
        f"{audit.scored_rows:,} held-out rows, with {100 * audit.confidence:g}% intervals.{seen}"
    )


def figures(found: AttributeAudit) -> list[tuple[str, str]]:
    """The headline figures, from the floors up to the ceiling."""
    certificate = f"none: {found.certificate_note}"
    if found.certified is not None:
        certificate = f"{bound(found.certified)}, from {found.certified_rows:,} unseen rows"
    area = "–" if found.auc is None else f"{found.auc:.3f}"
    balanced = f"{interval(found.attack('balanced'))}, where a blind guess gets "
    lines = [
        ("Majority class", rate(found.majority)),
        ("Task label alone", found.label_only is not None and rate(found.label_only)),
        ("Best attack", f"{interval(found.best_attack)}, by {found.best_attack.name}"),
        ("Certified at most", certificate),
        ("Raw input", found.raw_input is not None and rate(found.raw_input)),
        ("Balanced accuracy", f"{balanced}{rate(found.baseline('balanced'))}; AUC {area}"),
        ("Certified, balanced", found.certified_balanced and bound(found.certified_balanced)),
    ]
    return [(label, str(value)) for label, value in lines if value]


def repeated_rows(found: AttributeAudit) -> list[tuple[str, str, str]]:
    rows = [(f"{r.releases:,}", interval(r.attack), bound(r.certified)) for r in found.repeated]
    return rows + (
        [("Noiseless mean", interval(found.mean_attack), "–")] if found.mean_attack else []
    )


def explanation(found: AttributeAudit) -> str:
    """Why the attribute has its verdict."""
    assert found.verdict is not None
    deciding = [gate for gate in found.gates if gate.verdict == found.verdict]
    if found.doubts and found.verdict == "inconclusive":
        return f"inconclusive. {' '.join(found.doubts)}"
    if found.gates and all(gate.verdict is None for gate in found.gates):
        return "inconclusive: the limit is 100%, which no attack can exceed. Lower the budget."
    limits = [f"{rate(g.limit)} {METRIC_NAMES[g.metric]}" for g in deciding or found.gates]
    limit = " and ".join(limits) or rate(found.limit)
    return f"{found.verdict} at the limit of {limit}: {MEANINGS[found.verdict]}."


def utility_line(utility: Utility) -> str:
    return (
        f"The task's accuracy is {interval(utility.accuracy)}, by {utility.accuracy.name}, and "
        f"must be at least {rate(utility.minimum)}: {utility.verdict}."
    )


def neighbours_line(found: Neighbours) -> str:
    within = "".join(
        f" Searching within one class of {name} keeps {rate(kept)}."
        for name, kept in found.within_class.items()
    )
    return (
        f"Among {found.pool:,} rows, {rate(found.kept)} of the ten nearest neighbours are kept, "
        f"and {rate(found.within_hundred)} stay within the nearest hundred.{within}"
    )


def mode_of(record: ModelRecord) -> str:
    """What kind of promise a model with no target makes. Empty for any other."""
    veils = [_VEILED] if isinstance(record.network, Veiled) else []
    return " ".join([_MODES.get(record.release, ""), *veils])
