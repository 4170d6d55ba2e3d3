"""Why an attribute has its verdict, and what would settle an inconclusive one."""

from infocensor.auditing import sample_size
from infocensor.auditing.findings import AttributeAudit, CutAudit
from infocensor.auditing.wording import interval, rate
from infocensor.evaluation.results import METRIC_NAMES

MEANINGS = {
    "leaks": "the attack's interval lies above the threshold",
    "certified": "no attacker can exceed the threshold",
    "no_leak_found": "our attacks stay under the threshold, which does not rule out better ones",
    "inconclusive": "the attack's interval includes the threshold",
}


def _cut_explanation(cut: CutAudit) -> str:
    """Explains a verdict that a cut between ordered classes decided."""
    assert cut.verdict is not None
    gate = next(gate for gate in cut.gates if gate.verdict == cut.verdict)
    return (
        f"{cut.verdict}. The classes are ordered, so the budget must also hold at each cut between "
        f"them. For '{cut.name}', the attack reaches {interval(cut.attack_in(gate.metric))} "
        f"{METRIC_NAMES[gate.metric]}, and the pass threshold is {rate(gate.limit)}: "
        f"{MEANINGS[cut.verdict]}."
    )


def what_would_settle(section: AttributeAudit) -> str:
    """Says how many people, or which budget, would settle an inconclusive verdict."""
    if section.verdict != "inconclusive" or section.doubts:
        return ""
    people, unit = sum(group.rows for group in section.groups), "rows"
    if section.people:
        people, unit = section.people.count, "people"
    return sample_size.advice(list(sample_size.attribute_gates(section)), people, unit, "--budget")


def explanation(section: AttributeAudit) -> str:
    """Explains why the attribute has its verdict, and what would settle an inconclusive one."""
    return f"{_reason(section)} {what_would_settle(section)}".rstrip()


def _reason(section: AttributeAudit) -> str:
    assert section.verdict is not None
    deciding = [gate for gate in section.gates if gate.verdict == section.verdict]
    if section.doubts and section.verdict == "inconclusive":
        return f"inconclusive. {' '.join(section.doubts)}"
    if section.is_decided_by_a_cut and (cut := section.easiest_cut()):
        return _cut_explanation(cut)
    if section.gates and not deciding:
        return (
            "inconclusive: the pass threshold is 100%, which no attack can exceed. Lower the "
            "budget."
        )
    thresholds = [f"{rate(g.limit)} {METRIC_NAMES[g.metric]}" for g in deciding]
    threshold = " and ".join(thresholds) or rate(section.limit)
    parts = [f"{section.verdict}: {MEANINGS[section.verdict]}. The pass threshold is {threshold}."]
    parts += [
        f"That counts records, not people, at {interval(g.by_record)} {METRIC_NAMES[g.metric]}: "
        "the people who leak send many records."
        for g in deciding
        if g.by_record
    ]
    if section.verdict == "certified" and any(g.verdict == "no_leak_found" for g in section.gates):
        parts.append("Exposure is judged by attack, and stays under its threshold.")
    if section.pools and section.vacuous:
        parts.append("The bound on a person is vacuous, so this verdict is by attack.")
    return " ".join(parts)
