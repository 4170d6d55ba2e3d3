"""Auditing a representation against each attribute, against all at once, and for its task."""

from datetime import UTC, datetime
from functools import partial

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.attribute import AttributeAuditor
from infocensor.auditing.findings import AttributeAudit, Audit, Utility
from infocensor.auditing.inputs import AuditInput, Options
from infocensor.auditing.interpretations import MIN_UNLABELLED, View, settled, with_failed_rows
from infocensor.auditing.proxies import proxy_warnings
from infocensor.auditing.wording import opening
from infocensor.data.dataset import encode_labels
from infocensor.data.schema import raw_columns
from infocensor.data.splits import MIN_GROUPS
from infocensor.evaluation.scoring import Attack, auditable_joint
from infocensor.leakage.certificate import ASSUMPTIONS, PERSON_ASSUMPTIONS
from infocensor.leakage.neighbours import Neighbours
from infocensor.models.task import majority_rate
from infocensor.support import VERSION
from infocensor.support.errors import InputError
from infocensor.support.statistics import grouped_interval
from infocensor.tables.column_checks import code_warning
from infocensor.tables.labels import clean_labels

SMALL_CLASS = 30
HIDDEN_LEAK = 0.05
FAILED = "{:,} rows have no text, or an embedding that is zero, missing or one placeholder."


@torch.no_grad()
def _head_accuracy(auditor: AttributeAuditor) -> Attack:
    """Of the server's own head, on the bytes sent for rows that the model has not seen."""
    encoder, target = auditor.encoder, auditor.chosen.target
    assert encoder and encoder.head and target is not None
    truth = encode_labels(target, encoder.record.classes).codes
    if (truth < 0).all():
        # The file may name the classes of which the model knows only the numbers.
        coded = clean_labels(auditor.chosen.whole[target.name])
        truth = encode_labels(coded, encoder.record.classes).codes
    if (truth < 0).all():
        raise InputError(
            f"'{target.name}' holds none of the model's classes: "
            f"{', '.join(encoder.record.classes[:10])}."
        )
    rows = torch.arange(len(truth)) if auditor.scored_on_seen else auditor.unseen
    outputs = encoder.head.eval()(auditor.releases.once()[rows])
    hits = (encoder.record.task.predictions(outputs) == truth[rows]).numpy()
    low, high = grouped_interval(hits, auditor.groups[rows.numpy()], auditor.options.confidence)
    return Attack(name="the model's head", accuracy=float(np.mean(hits)), low=low, high=high)


def measure_utility(subject: AuditInput, options: Options, warnings: list[str]) -> Utility | None:
    """Without a model, the attackers learn the task instead, and the best of them stands for it."""
    if options.min_accuracy is None:
        return None
    if subject.encoder and not subject.encoder.record.classes:
        raise InputError(
            "--min-accuracy is for a model that predicts classes, and this one does not."
        )
    if subject.chosen.target is None:
        raise InputError("--min-accuracy needs the task's label. Name its column with --target.")
    auditor = AttributeAuditor(subject, [subject.chosen.target], options)
    options.progress("measuring the task's accuracy")
    if auditor.encoder is None:
        found = auditor.server.plain.best(auditor.attackers.everything(auditor.releases))
    else:
        found = _head_accuracy(auditor)
    minimum, majority = options.min_accuracy / 100, majority_rate(auditor.labels.codes)
    if minimum <= majority:
        warnings.append(
            f"Guessing the task's majority class, {majority:.1%}, meets --min-accuracy."
        )
    if found.high < minimum:
        return Utility(accuracy=found, minimum=minimum, verdict="too_inaccurate")
    useful = found.low >= minimum and not auditor.maybe_memorised
    return Utility(accuracy=found, minimum=minimum, verdict="useful" if useful else "inconclusive")


def _warnings(name: str, found: AttributeAudit) -> list[str]:
    warnings = []
    if small := [group for group in found.groups if group.rows < SMALL_CLASS]:
        listed = ", ".join(f"'{group.label}' ({group.rows})" for group in small[:5])
        more = f" and {len(small) - 5} more" if len(small) > 5 else ""
        warnings.append(
            f"{name}: too few rows to judge the class {listed}{more}; see its wide interval."
        )
    chance = found.baseline("balanced")
    clearly_found = found.balanced_low > chance + HIDDEN_LEAK
    if clearly_found and found.best_attack.low < found.majority + HIDDEN_LEAK:
        warnings.append(
            f"{name}: plain accuracy understates this leak. Balanced accuracy is "
            f"{found.balanced_accuracy:.1%}, where chance gives {chance:.1%}."
        )
    return warnings


def _jointly_auditable(attributes: list[pd.Series]) -> bool:
    complete = pd.concat(attributes, axis=1).dropna()
    if len(complete) < MIN_GROUPS:
        return False
    return auditable_joint([encode_labels(column) for _, column in complete.items()]) is not None


def run_audit(
    subject: AuditInput,
    options: Options,
    warnings: list[str],
    *,
    view: View | None = None,
    doubts: tuple[str, ...] = (),
    spare: pd.DataFrame | None = None,
    neighbours: Neighbours | None = None,
) -> Audit:
    """`view` gives the releases of other rows of the table. `doubts` hold for every attribute."""
    every, warnings = subject, list(warnings)
    failed = int((~every.chosen.working()).sum())
    if failed and len(every.chosen.rest) - failed < MIN_GROUPS:
        raise InputError(f"{every.chosen.source}: {FAILED.format(failed)} Too few others are left.")
    chosen, releases, encoder, _ = subject = every.working()
    warnings += [f"{FAILED.format(failed)} They are set aside."] * bool(failed)
    warnings += [
        f"{name}: {count:,} rows have no label, and were given that of their person's other rows."
        for name, count in chosen.filled.items()
    ]
    utility = measure_utility(subject, options, warnings)
    if utility and doubts and utility.verdict == "useful":
        utility = utility.model_copy(update={"verdict": "inconclusive"})
    parts = [(name, [name]) for name in chosen.sensitive]
    if _jointly_auditable(list(chosen.sensitive.values())):
        parts.append(("jointly", list(chosen.sensitive)))
    elif len(parts) > 1:
        doubts += (
            "No joint audit: too few rows have all the attributes, for the combinations that they "
            "form. Give more rows, or audit one attribute at a time.",
        )

    auditors: list[AttributeAuditor] = []

    def audited(title: str, names: list[str], rows: AuditInput, reading: str) -> AttributeAudit:
        columns = [rows.chosen.sensitive[name] for name in names]
        auditors.append(AttributeAuditor(rows, columns, options))
        return auditors[-1].audit(title + reading)

    found, spare = [], chosen.whole[[]] if spare is None else spare
    for title, names in parts:
        section = settled(partial(audited, title, names), names, subject, options, view, spare)
        if failed >= MIN_UNLABELLED:
            section, note = with_failed_rows(
                section, audited(title, names, every, ", failed rows too")
            )
            warnings.append(f"{title}: {note}")
        codes = [(name, chosen.likely_codes.get(name)) for name in names]
        for doubt in (*doubts, *(code_warning(name, found) for name, found in codes if found)):
            section = section.doubted(doubt)
        found.append(section)
        warnings += auditors[-1].warnings + (_warnings(title, section) if len(names) == 1 else [])
        if encoder is None and len(names) == 1:
            warnings += proxy_warnings(title, section, auditors[-1])
        warnings += [d if d in doubts else f"{title}: {d}" for d in section.doubts]
    pooled = any(section.pools for section in found)
    audit = Audit(
        source=chosen.source,
        rows=len(chosen.rest),
        dropped_rows=every.chosen.unlabelled,
        failed_rows=failed,
        scored_rows=max(sum(group.scored_rows for group in section.groups) for section in found),
        seen_rows=max(int(auditor.seen.sum()) for auditor in auditors) if encoder else None,
        features=releases.mean.shape[1],
        confidence=options.confidence,
        budget=options.budget,
        seed=options.seed,
        attributes=dict(zip(chosen.sensitive, found, strict=False)),
        joint=found[-1] if len(found) > len(chosen.sensitive) else None,
        warnings=tuple(dict.fromkeys(warnings)),
        metrics=options.metrics,
        releases=options.releases,
        keyed=options.keyed,
        utility=utility,
        neighbours=neighbours,
        errors=tuple(error for auditor in auditors for error in auditor.errors),
        model_sha256=encoder.sha256 if encoder else None,
        columns=tuple(raw_columns(encoder.record.inputs) if encoder else chosen.rest.columns),
        version=VERSION,
        date=datetime.now(UTC).date().isoformat(),
        group=str(chosen.groups.name) if options.grouped and chosen.groups is not None else None,
        personal=options.personal,
        known=options.known,
        assumptions=PERSON_ASSUMPTIONS if pooled else ASSUMPTIONS,
    )
    return audit.model_copy(update={"summary": opening(audit)})
