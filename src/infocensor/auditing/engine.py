"""Auditing a representation against each attribute, against all at once, and for its task."""

from datetime import UTC, datetime
from functools import partial

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.attribute import AuditedAttribute, audit_attribute
from infocensor.auditing.findings import AttributeAudit, Audit, Utility
from infocensor.auditing.inputs import AuditInput, Options
from infocensor.auditing.interpretations import MIN_UNLABELLED, View, settled, with_failed_rows
from infocensor.auditing.proxies import proxy_warnings
from infocensor.auditing.sample import AuditSample
from infocensor.auditing.wording import opening
from infocensor.data.dataset import encode_labels
from infocensor.data.schema import raw_columns
from infocensor.data.splits import MIN_GROUPS
from infocensor.evaluation.joint import auditable_joint
from infocensor.evaluation.results import Attack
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
def _head_accuracy(sample: AuditSample) -> Attack:
    """Returns the accuracy of the server's own head, on releases of rows that are new to it."""
    encoder, target = sample.encoder, sample.table.target
    assert encoder and encoder.head and target is not None
    truth = encode_labels(target, encoder.record.classes).codes
    if (truth < 0).all():
        # The file may name the classes of which the model knows only the numbers.
        coded = clean_labels(sample.table.whole[target.name])
        truth = encode_labels(coded, encoder.record.classes).codes
    if (truth < 0).all():
        raise InputError(
            f"'{target.name}' holds none of the model's classes: "
            f"{', '.join(encoder.record.classes[:10])}."
        )
    rows = torch.arange(len(truth)) if sample.tests_on_seen else sample.unseen
    outputs = encoder.head.eval()(sample.releases.once()[rows])
    hits = (encoder.record.task.predictions(outputs) == truth[rows]).numpy()
    low, high = grouped_interval(hits, sample.people[rows.numpy()], sample.options.confidence)
    return Attack(name="the model's head", accuracy=float(np.mean(hits)), low=low, high=high)


def measure_utility(audited: AuditInput, options: Options, warnings: list[str]) -> Utility | None:
    """Compares the task's accuracy with --min-accuracy, if that was given.

    Without a model, the attackers learn the task, and the best of them gives the accuracy.
    """
    if options.min_accuracy is None:
        return None
    if audited.encoder and not audited.encoder.record.classes:
        raise InputError(
            "--min-accuracy is for a model that predicts classes, and this one does not."
        )
    if audited.chosen.target is None:
        raise InputError("--min-accuracy needs the task's label. Name its column with --target.")
    sample = AuditSample(audited, [audited.chosen.target], options)
    options.progress("measuring the task's accuracy")
    if sample.encoder is None:
        predictions = sample.evaluator.attack("full", sample.releases)
        accuracy = sample.aggregator.by_row.headline(predictions)
    else:
        accuracy = _head_accuracy(sample)
    minimum, majority = options.min_accuracy / 100, majority_rate(sample.labels.codes)
    if minimum <= majority:
        warnings.append(
            f"Guessing the task's majority class, {majority:.1%}, meets --min-accuracy."
        )
    if accuracy.high < minimum:
        return Utility(accuracy=accuracy, minimum=minimum, verdict="too_inaccurate")
    if accuracy.low >= minimum and not sample.maybe_memorised:
        return Utility(accuracy=accuracy, minimum=minimum, verdict="useful")
    return Utility(accuracy=accuracy, minimum=minimum, verdict="inconclusive")


def _warnings(name: str, found: AttributeAudit) -> list[str]:
    """Returns warnings on classes with few rows, and on a leak that plain accuracy hides."""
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
    """Audits each attribute, and then all of them as one.

    Args:
        warnings: Those from loading the table.
        view: Gives the releases of other rows of the table, such as those with no label.
        doubts: Caveats that hold for every attribute.
        spare: The table's unused columns, which may hold an id that the user did not declare.
    """
    every, warnings = subject, list(warnings)
    failed = int((~every.chosen.working()).sum())
    if failed and len(every.chosen.rest) - failed < MIN_GROUPS:
        raise InputError(f"{every.chosen.source}: {FAILED.format(failed)} Too few others are left.")
    chosen, releases, encoder, _ = subject = every.working()
    if failed:
        warnings.append(f"{FAILED.format(failed)} They are set aside.")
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

    # A table that can be interpreted in several ways is audited under each.
    samples: list[AuditSample] = []
    results: list[AuditedAttribute] = []

    def audited(title: str, names: list[str], rows: AuditInput, suffix: str) -> AttributeAudit:
        columns = [rows.chosen.sensitive[name] for name in names]
        samples.append(AuditSample(rows, columns, options))
        results.append(audit_attribute(title + suffix, samples[-1]))
        return results[-1].audit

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
            section = section.with_caveat(doubt)
        found.append(section)
        warnings += results[-1].warnings
        if len(names) == 1:
            warnings += _warnings(title, section)
        if encoder is None and len(names) == 1:
            warnings += proxy_warnings(title, section, samples[-1])
        warnings += [d if d in doubts else f"{title}: {d}" for d in section.doubts]
    pooled = any(section.pools for section in found)
    audit = Audit(
        source=chosen.source,
        rows=len(chosen.rest),
        dropped_rows=every.chosen.unlabelled,
        failed_rows=failed,
        scored_rows=max(sum(group.scored_rows for group in section.groups) for section in found),
        seen_rows=max(int(sample.seen.sum()) for sample in samples) if encoder else None,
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
        errors=tuple(error for result in results for error in result.errors),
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
