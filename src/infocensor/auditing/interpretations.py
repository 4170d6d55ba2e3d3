"""Audits a table under each interpretation that it allows. A verdict must hold under all of them.

Equal rows may be different people or copies, a missing label may be a class, a column may be a
person's id, and labels may be paired with rows by index or by position.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
from torch import Tensor

from infocensor.auditing.findings import AttributeAudit
from infocensor.auditing.inputs import AuditInput, Options
from infocensor.auditing.sample import AuditSample
from infocensor.auditing.verdicts import weakest
from infocensor.checks.issue import Issue, caveat
from infocensor.data.likeness import duplicate_clusters, equal_sets, has_many_repeats
from infocensor.data.splits import MIN_GROUPS
from infocensor.evaluation.results import PASSES, Attack
from infocensor.leakage.certificate import Metric
from infocensor.support.errors import InputError
from infocensor.tables.people import person_column
from infocensor.tables.selection import Selection

# Returns the audit input for any rows of the table.
View = Callable[[Selection], AuditInput]
# Audits one interpretation, given its input and a suffix for its title.
Audited = Callable[[AuditInput, str], AttributeAudit]

# With fewer unlabelled rows than this, no attack on them could be distinguished from chance.
MIN_UNLABELLED = 10
# That attack runs on every table with missing labels, so it must seldom raise a false alarm.
UNLABELLED_CONFIDENCE = 0.999


def as_copies(table: Selection, inputs: Tensor) -> Selection:
    """Returns the table with each set of equal or near-equal rows as one person."""
    sets = duplicate_clusters(inputs, pd.DataFrame(table.sensitive))
    return replace(
        table, groups=pd.Series(equal_sets(inputs) if sets is None else sets, table.rest.index)
    )


def _best_attacks(
    audit_input: AuditInput, columns: list[pd.Series], options: Options
) -> dict[Metric, Attack]:
    """Runs every attacker on these labels, and returns the best in each kind of accuracy."""
    sample = AuditSample(audit_input, columns, options)
    attacks = sample.evaluator.evaluate("full", sample.releases, get_args(Metric))
    return dict(zip(get_args(Metric), attacks, strict=True))


def _unlabelled_caveat(table: Selection, name: str, view: View, options: Options) -> Issue | None:
    """Returns a caveat if the representation shows which rows lack a label.

    Those rows may then be a class of their own, which leaks.
    """
    # Titles, totals and notes are left out. They lack every feature too.
    table = table.take(table.sensitive[name].notna() | table.rest.notna().any(axis=1))
    unlabelled = table.sensitive[name].isna()
    count = unlabelled.sum()
    if count < MIN_UNLABELLED:
        return None
    options.progress(f"{name}: attacking the rows without a label")
    words = table.whole.loc[unlabelled, name].dropna().astype(str).str.strip()
    if word := next(filter(None, words.value_counts().index), None):
        cause = f"{count:,} rows say '{word}' or the like, and were left out as unlabelled"
        hint = f"If that is a class, pass --missing ''. If not, pass --missing '{word}'."
    else:
        cause = f"{count:,} rows have no label, and were left out"
        hint = (
            "They may be a class that was lost, as pandas loses one named NA. If so, restore it. "
            "If not, pass --missing ''."
        )
    try:
        audit_input = view(table)
    except InputError as error:
        return caveat("unlabelled_rows", f"{cause}, but cannot be attacked: {error}", hint)
    if audit_input.encoder is not None:
        audit_input = audit_input._replace(encoder=replace(audit_input.encoder, seen=None))
    marks = pd.Series(np.where(unlabelled, "gap", "label"), unlabelled.index)
    strict = replace(options, confidence=UNLABELLED_CONFIDENCE)
    attack = _best_attacks(audit_input, [marks], strict)["balanced"]
    if attack.low <= 0.5:
        return None
    message = f"{cause}, but an attacker picks them out ({attack.accuracy:.1%} balanced)."
    return caveat("unlabelled_rows", message, hint)


def _label_caveats(
    section: AttributeAudit, names: list[str], audit_input: AuditInput, options: Options, view: View
) -> Iterator[Issue]:
    """Yields a caveat if the missing labels leak, or if the labels do in their other order."""
    table = audit_input.table
    if table.with_gaps is not None and len(names) == 1:
        issue = _unlabelled_caveat(table.with_gaps, names[0], view, options)
        if issue:
            yield issue
    if table.reordered is not None:
        other, reason = table.reordered
        options.progress("attacking the labels in their other order")
        attacks = _best_attacks(view(other), [other.sensitive[name] for name in names], options)
        limits: dict[str, float] = {metric: section.attack(metric).high for metric in attacks}
        limits |= {gate.metric: gate.limit for gate in section.gates}
        if any(a.low > section.baseline(m) and a.high > limits[m] for m, a in attacks.items()):
            yield caveat("label_order", reason)


def _outcome(section: AttributeAudit) -> str:
    """Returns the best attack's accuracy and any verdict, for a message."""
    accuracy = f"{section.best_attack.accuracy:.1%}"
    return f"{accuracy}, {section.verdict}" if section.verdict else accuracy


def with_failed_rows(
    usable: AttributeAudit, all_rows: AttributeAudit
) -> tuple[AttributeAudit, str]:
    """Returns which of two audits to report, and a note on the rows whose embedding failed.

    The audit of the usable rows decides, unless the failures themselves leak the attribute.
    """
    note = (
        f"With the failed rows, which a server can recognise, the attack is {_outcome(all_rows)}, "
        f"against a majority-class baseline of {all_rows.majority:.1%}."
    )
    if all_rows.verdict == "leaks" and usable.verdict != "leaks":
        return all_rows, f"{note} The results are for all rows."
    if all_rows.verdict == "inconclusive" and usable.verdict in PASSES:
        message = "With the failed rows, the budget cannot be shown to hold."
        return usable.with_caveat(caveat("failed_rows", message)), note
    return usable, note


def _uncertified(audit_input: AuditInput) -> AuditInput:
    """Returns the input with no certificate allowed, since its rows may not be independent."""
    if audit_input.encoder is None:
        return audit_input
    reason = "a person may have several rows; see the warnings"
    return audit_input._replace(encoder=replace(audit_input.encoder, no_certificate=reason))


def _with_alike_rows(audit_input: AuditInput, sets: np.ndarray, audited: Audited) -> AttributeAudit:
    """Audits a table in which the rows of each of the `sets` are equal or near-equal.

    If there are few such rows, it is audited both as different people and as copies, and the two
    must agree. If there are many, only the user can say which they are.
    """
    count, rows, many = len(np.unique(sets)), len(sets), has_many_repeats(sets)
    people = audited(_uncertified(audit_input) if many else audit_input, "")

    def ambiguity(as_people: str = "", as_copies: str = "") -> Issue:
        return caveat(
            "equal_rows",
            f"{rows:,} rows fall into {count:,} sets of equal or near-equal ones, and the table "
            "cannot tell why.",
            f"Give each person's id as --group. Or, if they are different people{as_people}, pass "
            f"--equal-rows people, and if they are copies of one{as_copies}, --equal-rows copies.",
        )

    # So few sets may well be categories, and a leak through those is real.
    if many and (count < MIN_GROUPS or count**2 <= rows or people.verdict in PASSES):
        return people.with_caveat(ambiguity())
    grouped = replace(audit_input.table, groups=pd.Series(sets, audit_input.table.rest.index))
    copies = audited(audit_input._replace(table=grouped), ", with alike rows as copies")
    issue = ambiguity(f" (attack {_outcome(people)})", f" (attack {_outcome(copies)})")
    if people.verdict == "leaks" and copies.verdict == "leaks":
        return people.with_caveat(issue) if many else people
    passed = people.verdict in PASSES and copies.verdict in PASSES
    agreed = people.verdict == copies.verdict and people.best_attack.low <= copies.best_attack.high
    if many or not (passed or agreed):
        if not many and people.certified is not None:
            people = audited(_uncertified(audit_input), "")
        return people.with_caveat(issue, any_verdict=True)
    # Only the certificate that counts each set once is sound under both.
    section = people if copies.certified is None else copies
    verdict = weakest([people.verdict, copies.verdict]) if section.verdict else None
    return section.model_copy(update={"verdict": verdict})


def audit_interpretations(
    audited: Audited,
    names: list[str],
    audit_input: AuditInput,
    options: Options,
    view: View | None,
    spare: pd.DataFrame,
) -> AttributeAudit:
    """Returns the audit of the attributes `names`, with a caveat for each open ambiguity.

    `spare` holds the table's columns that are neither inputs nor labels.
    """
    labels = pd.DataFrame({name: audit_input.table.sensitive[name] for name in names})
    labelled = audit_input.take(labels.notna().all(axis=1))
    column, sets = None, None
    if options.equal_rows is None:
        id_columns = (person_column(spare, labelled.table, name) for name in names)
        column = next(filter(None, id_columns), None)
        if audit_input.table.groups is None:
            sets = duplicate_clusters(labelled.inputs, labels.dropna())
    if column:
        labelled = _uncertified(labelled)
    section = audited(labelled, "") if sets is None else _with_alike_rows(labelled, sets, audited)
    if column:
        otherwise = "every row is another person's, pass --equal-rows people"
        if options.grouped:
            otherwise = "each group is another person, take that column out of the table"
            if column.by == "stem":
                otherwise = "every row is another person's, pass --equal-rows people and no --group"
            elif column.by == "lower case":
                otherwise = "they are different people, give them numbers as ids"
        section = section.with_caveat(
            caveat(
                "undeclared_people",
                f"{column.describe()} looks like a person's id, and its values repeat.",
                f"If it is one, {column.remedy()}. If {otherwise}.",
            )
        )
    if view is not None:
        for issue in _label_caveats(section, names, audit_input, options, view):
            section = section.with_caveat(issue)
    return section
