"""Auditing a representation against each attribute, against all at once, and for its task."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import pandas as pd

from infocensor.auditing.attribute import AuditedAttribute, audit_attribute
from infocensor.auditing.caveats import id_caveats
from infocensor.auditing.findings import AttributeAudit, Audit
from infocensor.auditing.inputs import AuditInput, Options
from infocensor.auditing.interpretations import (
    MIN_UNLABELLED,
    View,
    audit_interpretations,
    with_failed_rows,
)
from infocensor.auditing.proxies import proxy_warnings
from infocensor.auditing.risks import audit_risks, linking_issues
from infocensor.auditing.sample import AuditSample
from infocensor.auditing.utility import measure_utility, task_accuracy
from infocensor.auditing.wording import opening
from infocensor.checks.columns import missing_value_codes
from infocensor.checks.issue import Issue, caveat, warning
from infocensor.data.dataset import encode_labels
from infocensor.data.raw import TENSOR_ROW
from infocensor.data.schema import raw_columns
from infocensor.data.splits import MIN_GROUPS
from infocensor.evaluation.joint import auditable_joint
from infocensor.leakage.certificate import ASSUMPTIONS, PERSON_ASSUMPTIONS
from infocensor.leakage.neighbours import Neighbours
from infocensor.support import VERSION
from infocensor.support.errors import InputError
from infocensor.tables.frames import fold
from infocensor.tables.selection import Selection
from infocensor.tables.spare_columns import scalar_columns

SMALL_CLASS = 30
HIDDEN_LEAK = 0.05
FAILED = "{:,} rows have no text, or an embedding that is zero, missing or one placeholder."


class _Section(NamedTuple):
    """The audit of one attribute, or of all jointly, and what it adds to the audit as a whole."""

    audit: AttributeAudit
    issues: list[Issue]
    errors: list[str]
    seen_rows: int


def _class_warnings(audit: AttributeAudit) -> Iterator[Issue]:
    """Yields warnings on classes with few rows, and on a leak that plain accuracy hides."""
    if small := [group for group in audit.groups if group.rows < SMALL_CLASS]:
        listed = ", ".join(f"'{group.label}' ({group.rows})" for group in small[:5])
        more = f" and {len(small) - 5} more" if len(small) > 5 else ""
        yield warning("small_class", f"There are too few rows to judge the class {listed}{more}.")
    chance = audit.baseline("balanced")
    is_above_chance = audit.balanced_low > chance + HIDDEN_LEAK
    if is_above_chance and audit.best_attack.low < audit.majority + HIDDEN_LEAK:
        yield warning(
            "hidden_leak",
            f"Plain accuracy understates this leak. Balanced accuracy is "
            f"{audit.balanced_accuracy:.1%}, where chance gives {chance:.1%}.",
        )


def _failed_rows(table: Selection) -> int:
    return int((~table.usable()).sum())


def _row_issues(table: Selection) -> Iterator[Issue]:
    """Yields a warning for the rows that are set aside, and for those that were given a label."""
    if failed := _failed_rows(table):
        if len(table.rest) - failed < MIN_GROUPS:
            raise InputError(f"{table.source}: {FAILED.format(failed)} Too few others are left.")
        yield warning("failed_rows", f"{FAILED.format(failed)} They are set aside.")
    for name, count in table.filled.items():
        message = f"{count:,} rows have no label, and were given that of their person's other rows."
        yield warning("filled_labels", message).about(name)


def _jointly_auditable(attributes: list[pd.Series]) -> bool:
    if len(attributes) < 2:
        return False
    complete = pd.concat(attributes, axis=1).dropna()
    if len(complete) < MIN_GROUPS:
        return False
    return auditable_joint([encode_labels(column) for _, column in complete.items()]) is not None


def _other_columns(audited: AuditInput) -> tuple[str, ...]:
    """Returns the columns that are not sent, and that no attack tried to infer."""
    table = audited.table
    covered = [*table.sensitive, *table.group_columns]
    covered += [str(column.name) for column in (table.target, audited.texts) if column is not None]
    if audited.encoder is None:
        covered += table.rest.columns.tolist()
    elif audited.encoder.record.target is not None:
        covered.append(audited.encoder.record.target)
    names = list(dict.fromkeys([*table.whole.columns, *table.unread]))
    known = {fold(str(name)) for name in (*covered, TENSOR_ROW)}
    single = scalar_columns(pd.DataFrame(columns=names))
    return tuple(name for name in single if fold(name) not in known)


def _audit_section(
    title: str,
    names: list[str],
    all_rows: AuditInput,
    options: Options,
    view: View | None,
    spare: pd.DataFrame,
) -> _Section:
    """Audits the attributes `names` as one, under each interpretation that the table allows."""
    samples: list[AuditSample] = []
    results: list[AuditedAttribute] = []

    def audited(rows: AuditInput, suffix: str) -> AttributeAudit:
        columns = [rows.table.sensitive[name] for name in names]
        samples.append(AuditSample(rows, columns, options))
        results.append(audit_attribute(title + suffix, samples[-1]))
        return results[-1].audit

    usable, issues = all_rows.usable(), []
    audit = audit_interpretations(audited, names, usable, options, view, spare)
    if _failed_rows(all_rows.table) >= MIN_UNLABELLED:
        audit, note = with_failed_rows(audit, audited(all_rows, ", failed rows too"))
        issues.append(warning("failed_rows", note))
    likely_codes = {name: usable.table.likely_codes.get(name, ()) for name in names}
    for issue in missing_value_codes(likely_codes):
        audit = audit.with_caveat(caveat(issue.code, issue.message, issue.fix))
    issues += results[-1].warnings
    if len(names) == 1:
        issues += _class_warnings(audit)
        if usable.encoder is None:
            issues += proxy_warnings(audit, samples[-1])
    return _Section(
        audit,
        [issue.about(title) for issue in (*issues, *audit.caveats)],
        [error for result in results for error in result.errors],
        max(int(sample.seen.sum()) for sample in samples),
    )


def run_audit(
    all_rows: AuditInput,
    options: Options,
    input_issues: Sequence[Issue],
    *,
    view: View | None = None,
    spare: pd.DataFrame | None = None,
    neighbours: Neighbours | None = None,
) -> Audit:
    """Audits each attribute, and then all of them as one.

    Args:
        input_issues: What the checks of the table found. Its caveats hold for every attribute.
        view: Gives the releases of other rows of the table, such as those with no label.
        spare: The table's unused columns, which may hold an id that the user did not declare.
    """
    issues = [*input_issues, *_row_issues(all_rows.table)]
    usable = all_rows.usable()
    table, releases, encoder = usable.table, usable.releases, usable.encoder
    issues += id_caveats(table)
    utility = measure_utility(usable, options, issues)
    has_caveats = any(issue.severity == "caveat" for issue in issues)
    if utility and has_caveats and utility.verdict == "useful":
        utility = utility.model_copy(update={"verdict": "inconclusive"})
    risks = audit_risks(usable, options, has_caveats=has_caveats)
    issues += linking_issues(risks["linking"], options)
    parts = [(name, [name]) for name in table.sensitive]
    if _jointly_auditable(list(table.sensitive.values())):
        parts.append(("jointly", list(table.sensitive)))
    elif len(parts) > 1:
        issues.append(
            caveat(
                "no_joint_audit",
                "No joint audit: too few rows have all the attributes, for the combinations that "
                "they form.",
                "Give more rows, or audit one attribute at a time.",
            )
        )

    spare = table.whole[[]] if spare is None else spare
    sections = [_audit_section(*part, all_rows, options, view, spare) for part in parts]
    audits = [section.audit for section in sections]
    for issue in issues:
        if issue.severity == "caveat":
            audits = [audit.with_caveat(issue) for audit in audits]
    issues = list(dict.fromkeys([*issues, *(issue for s in sections for issue in s.issues)]))
    pooled = any(section.pools for section in audits)
    audit = Audit(
        source=table.source,
        rows=len(table.rest),
        dropped_rows=all_rows.table.unlabelled,
        failed_rows=_failed_rows(all_rows.table),
        scored_rows=max(
            (sum(group.scored_rows for group in section.groups) for section in audits), default=0
        ),
        seen_rows=max(
            (section.seen_rows for section in sections), default=int(usable.seen_people().sum())
        )
        if encoder
        else None,
        features=releases.mean.shape[1],
        confidence=options.confidence,
        budget=options.budget,
        seed=options.seed,
        attributes=dict(zip(table.sensitive, audits, strict=False)),
        joint=audits[-1] if len(audits) > len(table.sensitive) else None,
        issues=tuple(issues),
        warnings=tuple(map(str, issues)),
        metrics=options.metrics,
        releases=options.releases,
        keyed=options.keyed,
        utility=utility,
        neighbours=neighbours,
        errors=tuple(error for section in sections for error in section.errors),
        model_sha256=encoder.sha256 if encoder else None,
        columns=tuple(raw_columns(encoder.record.inputs) if encoder else table.rest.columns),
        version=VERSION,
        date=datetime.now(UTC).date().isoformat(),
        group=str(table.groups.name) if options.grouped and table.groups is not None else None,
        personal=options.personal,
        known=options.known,
        risks=risks,
        task_accuracy=task_accuracy(usable, options.confidence),
        other_columns=_other_columns(usable),
        assumptions=PERSON_ASSUMPTIONS if pooled else ASSUMPTIONS,
    )
    return audit.model_copy(update={"summary": opening(audit)})
