"""An audit's labelled results and tables, which the terminal, the page and the card lay out."""

from collections.abc import Iterator
from typing import NamedTuple

from infocensor.auditing.findings import AttributeAudit, Audit, CutAudit, People
from infocensor.auditing.risk_rows import has_result, risk_rows
from infocensor.auditing.wording import (
    bound,
    column_list,
    exposure_rates,
    interval,
    rate,
    rate_with_interval,
    records_held,
)
from infocensor.evaluation.results import Exposure
from infocensor.risks.results import Risk
from infocensor.support.text import percent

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
    result = rate_with_interval(worst.advantage, worst.low, worst.high)
    return f"{result}: the attacker '{worst.name}' picks out {exposure_rates(worst)}"


def _cut_line(cut: CutAudit) -> str:
    return (
        f"'{cut.name}' is inferred with {interval(cut.attack)}, against a majority-class baseline "
        f"of {rate(cut.majority)}, and with {interval(cut.balanced)} balanced accuracy"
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
        lines.append(("Raw input", f"{rate(section.raw_input)} accuracy"))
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


def risk_details(audit: Audit) -> Iterator[tuple[str, str]]:
    """Yields a labelled explanation of each risk that was tested, other than the attributes."""
    rows = risk_rows(audit)
    for name, risk in audit.risks.items():
        if not isinstance(risk, Risk):
            continue
        text = _RISK_SENTENCES[name].format(
            result=rate_with_interval(risk.value, risk.low, risk.high),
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
