"""An audit's results in plain words, for the terminal, the HTML page and the model card."""

from collections.abc import Sequence
from typing import get_args

from infocensor.auditing.findings import AttributeAudit, Audit, People, Utility
from infocensor.auditing.risk_rows import has_result, risk_rows
from infocensor.evaluation.results import METRIC_NAMES, Attack, BudgetMetric, Exposure
from infocensor.leakage.certificate import VACUOUS
from infocensor.leakage.neighbours import Neighbours
from infocensor.models.networks.centroids import SelectivelyQuantised
from infocensor.risks.results import Risk
from infocensor.serving.record import ModelRecord
from infocensor.support.text import percent
from infocensor.tables.frames import gather

# The first words of an audit, by its verdict.
OUTCOMES = {
    "leaks": "FAIL",
    "too_inaccurate": "FAIL",
    "inconclusive": "CANNOT TELL",
    "no_leak_found": "PASS, by attack",
    "certified": "PASS, certified",
    None: "NO VERDICT",
}
PROVED_AND_MEASURED = (
    "PROVED, while each person's key stays secret: one release is uniform on the sphere whatever "
    "the record, so it reveals nothing of any attribute, and several reveal only their number, "
    "order and the cosines among them. MEASURED, NOT CERTIFIED: what those give away. Queries "
    "count as records. Texts that the server knows undo part of the rotation, and so may many "
    "thousands of records of one person."
)
# What a model with no target guarantees, by its kind of release.
_MODES = {
    "measured": "MEASURED, NOT CERTIFIED: this release keeps neighbours, so no bound applies. Its "
    "results rest on our attacks, and a better attack may exist.",
    "turned": PROVED_AND_MEASURED,
    "centroid": "This release is one of a few centroids, so an audit on new rows bounds every "
    "attack. It keeps topics, and hardly any nearest neighbours.",
}
_QUANTISED = (
    "A record that would give an attribute away is sent as a noisy centroid, so a search finds it "
    "only by its topic. The others are sent almost as they are."
)
RESENDS_NOT_MEASURED = (
    "not measured. A record that is sent again with fresh noise leaks more, and "
    "`infocensor audit --releases K` measures K such sends"
)


def rate(value: float | None) -> str:
    """Formats a share as a percentage, or as a dash if there is none."""
    return "–" if value is None else f"{percent(value)}%"


def bound(value: float | None) -> str:
    """Formats a certified bound, or says that it is vacuous."""
    return "none (vacuous)" if value is not None and value >= VACUOUS else rate(value)


def rate_with_interval(value: float, low: float, high: float) -> str:
    """Formats a share and its confidence interval, such as "58.6% (57.0 to 60.2)"."""
    return f"{rate(value)} ({percent(low)} to {percent(high)})"


def interval(attack: Attack) -> str:
    """Formats an attack's result with its confidence interval."""
    return rate_with_interval(attack.accuracy, attack.low, attack.high)


def column_list(names: Sequence[str]) -> str:
    """Lists column names, with each run such as x_0, x_1, … shortened to its ends."""
    runs = gather(names)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else name for name, run in runs)


def records_held(people: People | None) -> str:
    """Says how many records of a person a verdict is for."""
    if people is None or (records := people.covered_records or people.records) == 1:
        return "one record"
    if people.median_records < records:
        return f"up to {records:,} records (median {people.median_records:,})"
    return f"{records:,} records"


def covered_records(audit: Audit) -> int:
    """Returns the most records of a person that every attribute's verdict covers."""
    held = [section.people for section in audit.attributes.values() if section.people]
    return min((people.covered_records or people.records for people in held), default=1)


def first_leak(section: AttributeAudit) -> int | None:
    """Returns the fewest records of a person from which an attack clearly exceeds its threshold.

    With no budget, the threshold is chance.
    """
    thresholds = {metric: section.baseline(metric) for metric in get_args(BudgetMetric)}
    if section.gates:
        thresholds = {gate.metric: gate.limit for gate in section.gates if not gate.by_record}
    for step in section.pooled:
        attacks = {"accuracy": step.attack, "balanced": step.balanced}
        if any(attack.low > thresholds.get(metric, 1) for metric, attack in attacks.items()):
            return step.records
    return None


def coverage(audit: Audit) -> str:
    """Says how many releases and records the verdict and any certificate are for."""
    count = "one release" if audit.releases == 1 else f"{audit.releases:,} releases"
    pooled = [
        section.people for section in audit.attributes.values() if section.people and section.pools
    ]
    if not pooled:
        return f"{count} of a new record"
    return (
        f"{count} of each of {records_held(max(pooled, key=lambda p: p.records))} of a new person"
    )


def exposure_rates(exposure: Exposure) -> str:
    """Says which share of a class the attacker picks out, and which share of the others."""
    return (
        f"{rate(exposure.found)} of the class '{exposure.label}', and by mistake "
        f"{rate(exposure.wrongly_picked)} of the others"
    )


def _deciding_clause(section: AttributeAudit) -> str:
    """Returns a clause on the result that showed a leak, unless the summary states it anyway.

    The summary always states plain accuracy and exposure.
    """
    if section.verdict != "leaks":
        return ""
    if section.is_decided_by_a_cut and (cut := section.easiest_cut()):
        return f", but infers '{cut.name}' with {rate(cut.balanced.accuracy)} balanced accuracy"
    gate = next((gate for gate in section.gates if gate.verdict == "leaks"), None)
    if gate is None or not (gate.by_record or gate.metric == "balanced"):
        return ""
    attack = gate.by_record or section.attack(gate.metric)
    counting = " counting records" if gate.by_record else ""
    return (
        f", but{counting} reaches {rate(attack.accuracy)} {METRIC_NAMES[gate.metric]} against a "
        f"pass threshold of {rate(gate.limit)}"
    )


def _finding(name: str, section: AttributeAudit, audit: Audit) -> str:
    """Returns one attribute's part of the summary."""
    if not has_result(section):
        return f"there is no result for {name}, since {section.too_few_people}"
    varies = section.people is not None and section.people.varying
    unit = "records" if varies or (audit.group and not section.people) else "people"
    resent = f", sent {audit.releases:,} times" if audit.releases > 1 else ""
    identified = ""
    if worst := section.most_exposed():
        identified = f", and picks out {exposure_rates(worst)}"
    return (
        f"from {records_held(section.people)} of a person{resent}, our best attack infers {name} "
        f"for {rate(section.best_attack.accuracy)} of {unit}, against a majority-class baseline of "
        f"{rate(section.majority)}{identified}{_deciding_clause(section)}"
    )


def assumed(audit: Audit) -> str:
    """Says what the server is assumed to hold and know."""
    holds = "holds one record of each person"
    if any(section.people for section in audit.attributes.values()):
        holds = f"links records by '{audit.group}'"
    elif audit.group:
        holds = (
            "cannot link a person's records"
            if audit.attributes
            else "knows the person behind some records"
        )
    knows = f"{audit.known:,} texts of every account" if audit.known else "nothing else"
    return f"the server {holds} and knows {knows}"


def opening(audit: Audit) -> str:
    """Returns the one-sentence summary: what can be inferred, and under which threat model."""
    verdicts = {section.verdict for section in audit.attributes.values()}
    shown = list(audit.attributes.items())
    # The joint audit is worth a mention only if its verdict differs from every attribute's.
    if audit.joint and audit.joint.verdict not in verdicts:
        shown = audit.sections()
    findings = [_finding(name, section, audit) for name, section in shown]
    rows = risk_rows(audit)
    for name, risk in audit.risks.items():
        if isinstance(risk, Risk) and (risk.verdict or not shown):
            findings.append(
                f"our attack to {rows[name].name.lower()} scores {rate(risk.value)} "
                f"({rows[name].metric}), against {rate(risk.baseline)} by chance"
            )
    listed = "; ".join(findings) or "no risk could be tested"
    return f"{OUTCOMES[audit.verdict]}: {listed}, assuming that {assumed(audit)}."


def overview(audit: Audit) -> str:
    """Says how many rows were audited and scored, and how many the model has seen."""
    count = audit.dropped_rows
    dropped = f" ({count:,} more lacked a label and were dropped)" if count else ""
    certified = any(section.certified is not None for _, section in audit.sections())
    aside = ", which the certificate leaves out" if certified else ""
    seen = (
        f" Of all rows, {audit.seen_rows:,} match the model's training data{aside}."
        if audit.seen_rows
        else ""
    )
    if audit.seen_rows is None:
        size = f"of {audit.features:,} features"
    else:
        size = f"with releases of dimension {audit.features:,}"
    scored = ""
    if audit.scored_rows:
        scored = (
            f" Attacks on attributes are scored on {audit.scored_rows:,} held-out rows, with "
            f"{100 * audit.confidence:g}% intervals."
        )
    return f"{audit.rows:,} rows{dropped} {size}.{scored}{seen}"


def utility_line(utility: Utility) -> str:
    """Says whether the task's accuracy reaches the least that was asked for."""
    return (
        f"The task's accuracy is {interval(utility.accuracy)}, by {utility.accuracy.name}, and "
        f"must be at least {rate(utility.minimum)}: {utility.verdict}."
    )


def neighbours_line(metrics: Neighbours) -> str:
    """Returns the sentences on k-NN recall, self-retrieval and real queries."""
    if metrics.own:
        kept = "of each one's three nearest among its person's are kept"
    else:
        kept = (
            f"of the ten nearest neighbours are kept, and {rate(metrics.within_hundred)} stay "
            "within the nearest hundred"
        )
    sentences = [f"Among {metrics.pool:,} rows, {rate(metrics.kept)} {kept}."]
    for name, recall in metrics.within_class.items():
        sentences.append(f"Searching within one class of {name} keeps {rate(recall)}.")
    if metrics.found is not None:
        sentences.append(
            f"{rate(metrics.found)} of records are in the top ten for their own content."
        )
    if metrics.queries is not None:
        sentences.append(f"{rate(metrics.queries)} of each real query's raw top ten are returned.")
    return " ".join(sentences)


def mode_of(record: ModelRecord) -> str:
    """Says what a model with no target guarantees. For any other model the text is empty."""
    mode = _MODES.get(record.release, "")
    if isinstance(record.network, SelectivelyQuantised):
        mode += f" {_QUANTISED}"
    return mode if record.sensitive else mode.replace("MEASURED, NOT CERTIFIED", "NOT MEASURED")
