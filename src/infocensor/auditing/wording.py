"""An audit's results in plain words, for the terminal, the HTML page and the model card."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

from infocensor.auditing import sample_size
from infocensor.auditing.findings import AttributeAudit, Audit, CutAudit, People, Utility
from infocensor.auditing.risk_rows import has_result, risk_rows
from infocensor.evaluation.results import METRIC_NAMES, Attack, BudgetMetric, Exposure
from infocensor.leakage.certificate import VACUOUS
from infocensor.leakage.neighbours import Neighbours
from infocensor.models.networks.centroids import SelectivelyQuantised
from infocensor.risks.results import Risk
from infocensor.serving.record import ModelRecord
from infocensor.support.text import percent
from infocensor.tables.frames import gather

MEANINGS = {
    "leaks": "the attack's interval lies above the threshold",
    "certified": "no attacker can exceed the threshold",
    "no_leak_found": "our attacks stay under the threshold, which does not rule out better ones",
    "inconclusive": "the attack's interval includes the threshold",
}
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
_RISK_SENTENCES = {
    "text": "The content words of a new text are recovered with an F1 of {result}. Always guessing "
    "the commonest words gets {baseline}. The order of the words is not attacked.",
    "matching": "With the encoder and {candidates:,} candidate inputs, the one that was sent is "
    "picked {result} of the time. Chance is {baseline}.",
    "linking": "Among {candidates:,} people with about {records:,} known records each, a new "
    "record is linked to the right one {result} of the time. Chance is {baseline}. At 1% false "
    "matches, {true_positive_rate} of the true ones are found.",
    "membership": "With the model's weights, its training people are told from new ones with an "
    "AUC of {result}. Chance is {baseline}. At 1% false positives, {true_positive_rate} of them "
    "are found.",
}
# The glossary at the end of the HTML page and of the model card.
TERMS = {
    "Release": "The numbers that leave the client for one record. With fresh noise, each further "
    "release of the same record leaks more.",
    "Records of a person": "Different records, which a server can link and combine. Together they "
    "leak more than one does, even with no noise. Each person then counts once.",
    "Attribute": "What must stay hidden. Each of its values is a class.",
    "Accuracy": "The share of people whose class an attacker infers correctly.",
    "Balanced accuracy": "The same, with every class counted alike. It shows a small group that "
    "can be singled out, which plain accuracy hides.",
    "Exposure": "TPR − FPR at about 1% FPR: the share of one class that an attacker identifies "
    "(true positive rate), less the share of the others that it flags by mistake (false positive "
    "rate). It shows the few who can be identified with confidence, whom an average hides.",
    "Cut": "For ordered classes such as age bands, a question such as '40 or more?'. It can be "
    "easy to answer although the exact band is not.",
    "Chance": "What an attacker gets with no release at all. In accuracy that is the "
    "majority-class baseline, and in balanced accuracy one over the number of classes.",
    "Budget and pass threshold": "The budget is how many percentage points an attacker may gain. "
    "The pass threshold is chance plus the budget.",
    "Best attack": "The strongest of our attackers, chosen on validation rows and scored once on "
    "test rows. The true leak is at least this. In brackets is its confidence interval: the range "
    "that sampling error allows.",
    "Certificate": "A mathematical ceiling on every attacker, known or not, under the stated "
    "conditions. It is vacuous when it is so near 100% that it rules out nothing.",
    "Confidence": "How often an interval or a bound that is computed this way holds, over samples.",
    "New record": "One from the same population as the audited rows, and not used in training.",
    "Task label alone": "How well the attribute can be guessed from the true target alone. A "
    "prediction that is sometimes wrong may leak less.",
    "Raw input": "The same attack on the record without any protection, for comparison.",
    "Undefended model": "The same network, trained for the task alone.",
    "Noiseless mean": "An attack on the release without its noise, which many releases approach.",
    "Neighbours kept": "k-NN recall@10: the share of a record's ten nearest records, by cosine, "
    "that are still its ten nearest once all are released. It falls as the pool of records grows.",
    "F1": "How well the guessed words match the true ones: the harmonic mean of the share of "
    "guesses that are right and the share of true words that are found.",
    "Top 1 of N": "How often the attacker's first choice among N candidates is the right one.",
    "Recall": "The share of one class that the attacker recognises.",
    "AUC": "How often the attacker ranks a person of one kind above a person of the other. A "
    "half is chance.",
}


def rate(value: float | None) -> str:
    """Formats a share as a percentage, or as a dash if there is none."""
    return "–" if value is None else f"{percent(value)}%"


def bound(value: float | None) -> str:
    """Formats a certified bound, or says that it is vacuous."""
    return "none (vacuous)" if value is not None and value >= VACUOUS else rate(value)


def interval(attack: Attack) -> str:
    """Formats an attack's result with its confidence interval."""
    return f"{rate(attack.accuracy)} ({percent(attack.low)} to {percent(attack.high)})"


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
            "cannot link a person's records" if audit.attributes else "knows whose some records are"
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


def provenance(audit: Audit) -> list[tuple[str, str]]:
    """Returns labelled lines that say what was audited, by which version and when."""
    unknown = "not recorded"
    lines = [("Table", audit.source), ("Input columns", column_list(audit.columns) or unknown)]
    if audit.seen_rows is None:
        attacked = "the table's own numbers were attacked"
        if audit.backbone:
            attacked = f"the table was {audit.backbone}"
        lines.append(("Model", f"none given: {attacked}"))
    else:
        lines.append(("Model's hash (SHA-256)", audit.model_sha256 or unknown))
    if any(section.repeated for _, section in audit.sections()):
        lines.append(("Noise", "keyed by record and person" if audit.keyed else "fresh"))
    version = audit.version or "0.2.0 or earlier"
    made = f"infocensor {version}, with seed {audit.seed}"
    return [*lines, ("Audited by", made), ("Date", audit.date or unknown)]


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


def _people_line(people: People) -> str:
    scored = "" if people.scored is None else f"{people.scored:,} of "
    line = f"{scored}{people.count:,} people, who each count once, from {records_held(people)}"
    if people.covered_records and people.covered_records < people.records:
        line += f". The few who have more, up to {people.records:,}, are attacked on all of theirs"
    if people.varying:
        line += (
            f". The class varies within {people.varying:,} of them, so each record's own class is "
            "guessed, with the person's other records in view"
        )
    return line


def small_classes(section: AttributeAudit) -> str:
    """Says which classes have too few scored people for a share of them to be stated."""
    small = [group.label for group in section.groups if section.is_too_small(group.label)]
    listed = ", ".join(f"'{label}' ({section.scored_people(label)})" for label in small[:5])
    more = f" and {len(small) - 5} more" if len(small) > 5 else ""
    return (
        f"Too few people were scored to state a share of the class {listed}{more}." if small else ""
    )


def _exposure_line(worst: Exposure) -> str:
    """Describes one class's exposure, with that class's own interval."""
    return (
        f"{rate(worst.advantage)} ({percent(worst.low)} to {percent(worst.high)}): the attacker "
        f"'{worst.name}' picks out {exposure_rates(worst)}"
    )


def _cut_line(cut: CutAudit) -> str:
    return (
        f"'{cut.name}' is inferred with {interval(cut.attack)}, against a majority-class baseline "
        f"of {rate(cut.majority)}, and with {interval(cut.balanced)} balanced accuracy"
    )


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


def _certificate_line(section: AttributeAudit) -> str:
    if section.certified is None:
        return f"none: {section.certificate_note}"
    unit = "people" if section.people else "rows"
    return f"{bound(section.certified)}, from {section.certified_rows:,} unseen {unit}"


def figures(section: AttributeAudit) -> list[tuple[str, str]]:
    """Returns an attribute's main results with their labels, from the baselines to the bound."""
    if not has_result(section):
        return [("Best attack", f"no result: {section.too_few_people}")]
    lines = []
    if section.people:
        lines.append(
            (
                "Scored on" if section.people.scored else "People in the table",
                _people_line(section.people),
            )
        )
    lines.append(("Majority class", rate(section.majority)))
    if section.label_only is not None:
        lines.append(("Task label alone", rate(section.label_only)))
    lines.append(("Best attack", f"{interval(section.best_attack)}, by {section.best_attack.name}"))
    lines.append(("Certified at most", _certificate_line(section)))
    if section.raw_input is not None:
        lines.append(("Raw input", rate(section.raw_input)))
    auc = "–" if section.auc is None else f"{section.auc:.3f}"
    balanced, chance = interval(section.attack("balanced")), rate(section.baseline("balanced"))
    lines.append(("Balanced accuracy", f"{balanced}, where chance gives {chance}; AUC {auc}"))
    if section.certified_balanced:
        lines.append(("Certified, balanced", bound(section.certified_balanced)))
    if section.certified_exposure is not None:
        allowed = f"{rate(section.certified_exposure)} exposure (TPR − FPR) of one class"
        lines.append(("That still allows", allowed))
    if worst := section.most_exposed():
        lines.append(("Exposure", _exposure_line(worst)))
    if small := small_classes(section):
        lines.append(("Small classes", small))
    if cut := section.easiest_cut():
        lines.append(("Easiest cut", _cut_line(cut)))
    return lines


class Listing(NamedTuple):
    """A table of texts, which the terminal, the page and the model card each lay out."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def pooled_listing(section: AttributeAudit) -> Listing:
    """Returns the table of results by the number of records per person."""
    return Listing(
        ("Records of one person", "Best attack", "Balanced", "Certified at most"),
        [
            (f"{p.records:,}", interval(p.attack), interval(p.balanced), bound(p.certified))
            for p in section.pooled
        ],
    )


def exposure_listing(section: AttributeAudit) -> Listing:
    """Returns the table of each class's true and false positive rate."""
    return Listing(
        ("Class", "True positive rate", "False positive rate", "Interval of the difference"),
        [
            (
                e.label,
                rate(e.found),
                rate(e.wrongly_picked),
                f"{percent(e.low)} to {percent(e.high)}",
            )
            for e in section.exposure
            if not section.is_too_small(e.label)
        ],
    )


def repeated_listing(section: AttributeAudit) -> Listing:
    """Returns the table of results by the number of releases of one record."""
    rows = [(f"{r.releases:,}", interval(r.attack), bound(r.certified)) for r in section.resends]
    noiseless = (
        [("Noiseless mean", interval(section.mean_attack), "–")] if section.mean_attack else []
    )
    return Listing(
        ("Releases of one record", "Best attack", "Certified at most"), [*rows, *noiseless]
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


def risk_details(audit: Audit) -> Iterator[tuple[str, str]]:
    """Yields a labelled explanation of each risk that was tested, other than the attributes."""
    rows = risk_rows(audit)
    for name, risk in audit.risks.items():
        if not isinstance(risk, Risk):
            continue
        result = f"{rate(risk.value)} ({percent(risk.low)} to {percent(risk.high)})"
        text = _RISK_SENTENCES[name].format(
            result=result,
            baseline=rate(risk.baseline),
            candidates=risk.candidates,
            records=risk.records,
            true_positive_rate=rate(risk.true_positive_rate),
        )
        if risk.certified is not None:
            text += f" No attacker can exceed {rate(risk.certified)}, since only a class is sent."
        if risk.caveat:
            text += f" This may understate the risk: {risk.caveat}."
        yield rows[name].name, f"{text} Scored on {risk.people:,} people."
        for number, words in enumerate(risk.examples, 1):
            parts = {"recovered": words.right, "wrong": words.wrong, "missed": words.missed}
            listed = [f"{label}: {', '.join(part)}" for label, part in parts.items() if part]
            yield f"Example {number}", "; ".join(listed)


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
