"""What an audit says, in plain words. The terminal, the page and the model card share them."""

from collections.abc import Sequence
from typing import NamedTuple

from infocensor.auditing.findings import AttributeAudit, Audit, CutAudit, People, Utility, weakest
from infocensor.evaluation.scoring import METRIC_NAMES, Attack, Exposure, most_exposed
from infocensor.leakage.certificate import VACUOUS
from infocensor.leakage.neighbours import Neighbours
from infocensor.models.networks.centroids import SelectivelyQuantised
from infocensor.serving.record import ModelRecord
from infocensor.support.text import percent
from infocensor.tables.frames import gather

MEANINGS = {
    "leaks": "the attack's interval lies above the limit",
    "certified": "no attacker can exceed the limit",
    "no_leak_found": "our attacks stay under the limit, which does not rule out better ones",
    "inconclusive": "the attack's interval includes the limit; more people would narrow it",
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
PROVED_AND_MEASURED = (
    "PROVED, while each person's key stays secret: one release is uniform on the sphere whatever "
    "the record, so it tells nothing of any attribute, and several tell only their number, order "
    "and the cosines among them. MEASURED, NOT CERTIFIED: what those give away. Queries count as "
    "records. Texts that the server knows undo part of the rotation, and so may many thousands of "
    "records of one person."
)
# By the release of a model with no target.
_MODES = {
    "measured": "MEASURED, NOT CERTIFIED: this release keeps neighbours, so no bound applies. Its "
    "figures rest on our attacks, and a better attack may exist.",
    "turned": PROVED_AND_MEASURED,
    "centroid": "This release is one of a few centroids, so an audit on new rows bounds every "
    "attack. It keeps topics, and hardly any nearest neighbours.",
}
_QUANTISED = (
    "A record that would give an attribute away is sent as a noisy centroid, so a search finds it "
    "only by its topic. The others are sent almost as they are."
)
TERMS = {
    "Release": "The numbers that leave the client for one record. With fresh noise, each further "
    "release of the same record leaks more.",
    "Records of a person": "Different records, which a server can link and pool. Together they "
    "tell more than one does, even with no noise. Each person then counts once.",
    "Attribute": "What must stay hidden. Each of its values is a class.",
    "Accuracy": "The share of people whose class an attacker guesses right.",
    "Balanced accuracy": "The same, with every class counted alike. It shows a small group that "
    "can be singled out, which plain accuracy hides.",
    "Exposure": "The share of one class that an attacker finds while wrongly picking about 1% of "
    "the others, less that share. It shows the few who can be named, whom an average hides.",
    "Cut": "For ordered classes such as age bands, a question such as '40 or more?'. It can be "
    "easy to answer although the exact band is not.",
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
    "Task label alone": "What a perfect prediction would give away. One that errs may leak less.",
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
    conditions = f"For {coverage(audit)}, at {100 * audit.confidence:g}% confidence"
    if audit.budget is not None:
        metrics = " and ".join(", ".join(METRIC_NAMES[m] for m in audit.metrics).rsplit(", ", 1))
        conditions += f", with a budget of {audit.budget:g} points in {metrics}"
    uncovered = "Training rows, further records or releases, and side information are not covered."
    return Banner(kind, _HEADLINES[kind], f"{conditions}. {uncovered}")


def _records(people: People | None) -> str:
    if people is None or people.records == 1:
        return "one record"
    if people.median_records < people.records:
        return f"up to {people.records:,} records (median {people.median_records:,})"
    return f"{people.records:,} records"


def coverage(audit: Audit) -> str:
    """What the verdict and any certificate are for."""
    count = "one release" if audit.releases == 1 else f"{audit.releases:,} releases"
    pooled = [found.people for found in audit.attributes.values() if found.people and found.pools]
    if not pooled:
        return f"{count} of a new record"
    return f"{count} of each of {_records(max(pooled, key=lambda p: p.records))} of a new person"


def has_figure(found: AttributeAudit) -> bool:
    """With too few people an attack may fail for that reason alone. If it succeeds, that stands."""
    succeeded = found.verdict == "leaks" or found.best_attack.low > found.majority
    return succeeded or not found.too_few_people


def _named(exposure: Exposure) -> str:
    return (
        f"{rate(exposure.found)} of the class '{exposure.label}' while wrongly picking "
        f"{rate(exposure.wrongly_picked)} of the others"
    )


def _finding(name: str, found: AttributeAudit, audit: Audit) -> str:
    if not has_figure(found):
        return f"there is no figure for {name}, since {found.too_few_people}"
    varies = found.people is not None and found.people.varying
    counted = "records" if varies or (audit.group and not found.people) else "people"
    resent = f", sent {audit.releases:,} times" * (audit.releases > 1)
    named = f", and names {_named(most_exposed(found.exposure))}" if found.exposure else ""
    deciding = ""
    # Plain accuracy and exposure stand here anyway. Another figure joins them if it decided.
    for gate in (gate for gate in found.gates if gate.verdict == found.verdict == "leaks"):
        if gate.by_record or gate.metric == "balanced":
            figure = rate((gate.by_record or found.attack(gate.metric)).accuracy)
            counting = " counting records" * bool(gate.by_record)
            deciding = f", but{counting} reaches {figure} {METRIC_NAMES[gate.metric]}"
            deciding += f" against a limit of {rate(gate.limit)}"
        break
    if found.is_decided_by_a_cut and found.verdict == "leaks" and (cut := found.easiest_cut()):
        deciding = f", but reads '{cut.name}' with {rate(cut.balanced.accuracy)} balanced accuracy"
    return (
        f"from {_records(found.people)} of a person{resent}, our best attack reads {name} for "
        f"{rate(found.best_attack.accuracy)} of {counted}, where a blind guess gets "
        f"{rate(found.majority)}{named}{deciding}"
    )


def opening(audit: Audit) -> str:
    """One sentence: who can be read, from how many records, and what was assumed."""
    assumed = "holds one record of each person"
    if any(found.people for found in audit.attributes.values()):
        assumed = f"links records by '{audit.group}'"
    elif audit.group:
        assumed = "cannot link a person's records"
    verdicts = {found.verdict for found in audit.attributes.values()}
    shown = audit.sections()[
        : len(audit.attributes) + bool(audit.joint and audit.joint.verdict not in verdicts)
    ]
    findings = "; ".join(_finding(name, found, audit) for name, found in shown)
    outcome = banner(audit).headline.partition(":")[0]
    knows = f"{audit.known:,} texts of every account" if audit.known else "nothing else"
    return f"{outcome}: {findings}, assuming that the server {assumed} and knows {knows}."


def provenance(audit: Audit) -> list[tuple[str, str]]:
    """What was audited, by what and when."""
    unknown = "not recorded"
    lines = [("Table", audit.source), ("Input columns", column_list(audit.columns) or unknown)]
    if audit.seen_rows is None:
        attacked = f" was {audit.backbone}" if audit.backbone else "'s own numbers were attacked"
        lines.append(("Model", f"none given: the table{attacked}"))
    else:
        lines.append(("Model's hash (SHA-256)", audit.model_sha256 or unknown))
    if any(found.repeated for _, found in audit.sections()):
        lines.append(("Noise", "keyed by record and person" if audit.keyed else "fresh"))
    version = audit.version or "0.2.0 or earlier"
    made = f"infocensor {version}, with seed {audit.seed}"
    return [*lines, ("Audited by", made), ("Date", audit.date or unknown)]


def overview(audit: Audit) -> str:
    count = audit.dropped_rows
    dropped = f" ({count:,} more lacked a label and were dropped)" if count else ""
    certified = any(found.certified is not None for _, found in audit.sections())
    aside = ", which the certificate leaves out" if certified else ""
    seen = f" The model has seen {audit.seen_rows:,}{aside}." if audit.seen_rows else ""
    width = f"of {audit.features:,} features"
    width = width if audit.seen_rows is None else f"with releases {audit.features:,} wide"
    return (
        f"{audit.rows:,} rows{dropped} {width}. Attacks are scored on "
        f"{audit.scored_rows:,} held-out rows, with {100 * audit.confidence:g}% intervals.{seen}"
    )


def _judged(people: People) -> str:
    varying = (
        f". The class varies within {people.varying:,} of them, so each record's own class is "
        "guessed, with the person's other records in view"
    )
    judged = f"{people.count:,} people, who each count once, from {_records(people)}"
    return judged + varying * bool(people.varying)


def _exposure(found: AttributeAudit) -> str:
    worst, attack = most_exposed(found.exposure), found.attack("exposure")
    return f"{interval(attack)}: {worst.name} names {_named(worst)}"


def _cut_line(cut: CutAudit) -> str:
    return (
        f"'{cut.name}' is read with {interval(cut.attack)}, where a blind guess gets "
        f"{rate(cut.majority)}, and balanced with {interval(cut.balanced)}"
    )


def _cut_explanation(cut: CutAudit) -> str:
    assert cut.verdict is not None
    attacks = {"accuracy": cut.attack, "balanced": cut.balanced, "exposure": cut.exposure}
    gate = next(gate for gate in cut.gates if gate.verdict == cut.verdict)
    return (
        f"{cut.verdict}. The classes are ordered, so the budget must also hold at each cut between "
        f"them. For '{cut.name}', the attack reaches {interval(attacks[gate.metric])} "
        f"{METRIC_NAMES[gate.metric]}, and the limit is {rate(gate.limit)}: "
        f"{MEANINGS[cut.verdict]}."
    )


def figures(found: AttributeAudit) -> list[tuple[str, str]]:
    """The headline figures, from the blind guess up to the ceiling."""
    if not has_figure(found):
        return [("Best attack", f"no figure: {found.too_few_people}")]
    certificate = f"none: {found.certificate_note}"
    if found.certified is not None:
        unseen = f"{found.certified_rows:,} unseen {'people' if found.people else 'rows'}"
        certificate = f"{bound(found.certified)}, from {unseen}"
    area = "–" if found.auc is None else f"{found.auc:.3f}"
    balanced = f"{interval(found.attack('balanced'))}, where a blind guess gets "
    allowed = (
        f"{rate(found.certified_exposure)} of one class to be named, beyond those wrongly picked"
    )
    lines = [
        ("Judged on", found.people and _judged(found.people)),
        ("Majority class", rate(found.majority)),
        ("Task label alone", found.label_only is not None and rate(found.label_only)),
        ("Best attack", f"{interval(found.best_attack)}, by {found.best_attack.name}"),
        ("Certified at most", certificate),
        ("Raw input", found.raw_input is not None and rate(found.raw_input)),
        ("Balanced accuracy", f"{balanced}{rate(found.baseline('balanced'))}; AUC {area}"),
        ("Certified, balanced", found.certified_balanced and bound(found.certified_balanced)),
        ("That still allows", found.certified_exposure is not None and allowed),
        ("Exposure", found.exposure and _exposure(found)),
        ("Easiest cut", (cut := found.easiest_cut()) and _cut_line(cut)),
    ]
    return [(label, str(value)) for label, value in lines if value]


class Listing(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def pooled_listing(found: AttributeAudit) -> Listing:
    return Listing(
        ("Records of one person", "Best attack", "Balanced", "Certified at most"),
        [
            (f"{p.records:,}", interval(p.attack), interval(p.balanced), bound(p.certified))
            for p in found.pooled
        ],
    )


def exposure_listing(found: AttributeAudit) -> Listing:
    return Listing(
        ("Class", "Found", "Others wrongly picked", "Interval of the difference"),
        [
            (
                e.label,
                rate(e.found),
                rate(e.wrongly_picked),
                f"{percent(e.low)} to {percent(e.high)}",
            )
            for e in found.exposure
        ],
    )


RESENDS_NOT_MEASURED = (
    "not measured. A record that is sent again with fresh noise leaks more, and "
    "`infocensor audit --releases K` measures K such sends"
)


def repeated_listing(found: AttributeAudit) -> Listing:
    rows = [(f"{r.releases:,}", interval(r.attack), bound(r.certified)) for r in found.resends]
    noiseless = [("Noiseless mean", interval(found.mean_attack), "–")] if found.mean_attack else []
    return Listing(
        ("Releases of one record", "Best attack", "Certified at most"), [*rows, *noiseless]
    )


def explanation(found: AttributeAudit) -> str:
    """Why the attribute has its verdict."""
    assert found.verdict is not None
    deciding = [gate for gate in found.gates if gate.verdict == found.verdict]
    if found.doubts and found.verdict == "inconclusive":
        return f"inconclusive. {' '.join(found.doubts)}"
    if found.is_decided_by_a_cut and (cut := found.easiest_cut()):
        return _cut_explanation(cut)
    if found.gates and not deciding:
        return "inconclusive: the limit is 100%, which no attack can exceed. Lower the budget."
    limits = [f"{rate(g.limit)} {METRIC_NAMES[g.metric]}" for g in deciding]
    limit = " and ".join(limits) or rate(found.limit)
    parts = [f"{found.verdict} at the limit of {limit}: {MEANINGS[found.verdict]}."]
    parts += [
        f"That is by record, at {interval(g.by_record)} {METRIC_NAMES[g.metric]}: the people who "
        "leak send many."
        for g in deciding
        if g.by_record
    ]
    if found.verdict == "certified" and any(g.verdict == "no_leak_found" for g in found.gates):
        parts.append("Exposure is judged by attack, and stays under its limit.")
    if found.pools and found.vacuous:
        parts.append("The bound on a person is vacuous, so this verdict is by attack.")
    return " ".join(parts)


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
    kept = "of each one's three nearest among its person's are kept"
    if not found.own:
        kept = (
            f"of the ten nearest neighbours are kept, and {rate(found.within_hundred)} stay within "
            "the nearest hundred"
        )
    searches = [
        (found.found, "of records are in the top ten for their own content"),
        (found.queries, "of each real query's raw top ten are returned"),
    ]
    more = "".join(f" {rate(share)} {what}." for share, what in searches if share is not None)
    return f"Among {found.pool:,} rows, {rate(found.kept)} {kept}.{within}{more}"


def mode_of(record: ModelRecord) -> str:
    """What kind of promise a model with no target makes. Empty for any other."""
    quantisation = [_QUANTISED] if isinstance(record.network, SelectivelyQuantised) else []
    mode = " ".join([_MODES.get(record.release, ""), *quantisation])
    return mode if record.sensitive else mode.replace("MEASURED, NOT CERTIFIED", "NOT MEASURED")
