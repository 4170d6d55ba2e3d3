"""Tables that can be read in two ways. A verdict must hold under each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
from torch import Tensor

from infocensor.auditing.attribute import AttributeAuditor
from infocensor.auditing.findings import PASSES, AttributeAudit, weakest
from infocensor.auditing.inputs import AuditInput, Options
from infocensor.data.likeness import alike_sets, equal_sets, has_many_repeats
from infocensor.data.splits import MIN_GROUPS
from infocensor.evaluation.scoring import Attack
from infocensor.leakage.certificate import Metric
from infocensor.support.errors import InputError
from infocensor.tables.column_checks import person_column
from infocensor.tables.selection import Selection

# The releases of some rows of the table under audit.
View = Callable[[Selection], AuditInput]
# The audit of one reading, from its subject and what to add to its title.
Audited = Callable[[AuditInput, str], AttributeAudit]

# With fewer unlabelled rows than this, no attack on them could be told from luck.
MIN_UNLABELLED = 10
# A probe runs on every table with gaps, so it must seldom raise a false alarm.
PROBE_CONFIDENCE = 0.999


def as_copies(chosen: Selection, inputs: Tensor) -> Selection:
    """Makes each set of equal or near-equal rows one person."""
    sets = alike_sets(inputs, pd.DataFrame(chosen.sensitive))
    return replace(
        chosen, groups=pd.Series(equal_sets(inputs) if sets is None else sets, chosen.rest.index)
    )


def _probe(subject: AuditInput, columns: list[pd.Series], options: Options) -> dict[Metric, Attack]:
    auditor = AttributeAuditor(subject, columns, options)
    attempts = auditor.attackers.everything(auditor.releases)
    attacks = auditor.best(attempts, auditor.releases, *get_args(Metric))
    return dict(zip(get_args(Metric), attacks, strict=True))


def _gap_doubt(table: Selection, name: str, view: View, options: Options) -> str | None:
    """If the representation shows which rows lack a label, that may be a class which leaks."""
    # Not titles, totals and notes, which lack every feature too.
    table = table.take(table.sensitive[name].notna() | table.rest.notna().any(axis=1))
    gaps = table.sensitive[name].isna()
    if gaps.sum() < MIN_UNLABELLED:
        return None
    options.progress(f"{name}: attacking the rows without a label")
    words = table.whole.loc[gaps, name].dropna().astype(str).str.strip().value_counts().index
    if word := next(filter(None, words), None):
        cause = f"{gaps.sum():,} rows say '{word}' or the like, and were left out as unlabelled"
        hint = f"If that is a class, pass --missing ''. If not, pass --missing '{word}'."
    else:
        cause = f"{gaps.sum():,} rows have no label, and were left out"
        hint = (
            "They may be a class that was lost, as pandas loses one named NA. If so, restore it. "
            "If not, pass --missing ''."
        )
    try:
        subject = view(table)
    except InputError as error:
        return f"{cause}, but cannot be attacked: {error} {hint}"
    if subject.encoder is not None:
        subject = subject._replace(encoder=replace(subject.encoder, seen=None))
    marks = pd.Series(np.where(gaps, "gap", "label"), gaps.index)
    attack = _probe(subject, [marks], replace(options, confidence=PROBE_CONFIDENCE))["balanced"]
    if attack.low <= 0.5:
        return None
    return f"{cause}, but an attacker picks them out ({attack.accuracy:.1%} balanced). {hint}"


def _doubts(
    found: AttributeAudit, names: list[str], subject: AuditInput, options: Options, view: View
) -> Iterator[str]:
    chosen = subject.chosen
    if chosen.with_gaps is not None and len(names) == 1:
        yield from filter(None, [_gap_doubt(chosen.with_gaps, names[0], view, options)])
    if chosen.reordered is not None:
        other, why = chosen.reordered
        options.progress("attacking the labels in their other order")
        attacks = _probe(view(other), [other.sensitive[name] for name in names], options)
        limits: dict[str, float] = {metric: found.attack(metric).high for metric in attacks}
        limits |= {gate.metric: gate.limit for gate in found.gates}
        if any(a.low > found.baseline(m) and a.high > limits[m] for m, a in attacks.items()):
            yield why


def _outcome(found: AttributeAudit) -> str:
    return f"{found.best_attack.accuracy:.1%}" + (f", {found.verdict}" if found.verdict else "")


def with_failed_rows(working: AttributeAudit, every: AttributeAudit) -> tuple[AttributeAudit, str]:
    """The working rows decide, unless it is the failing that leaks."""
    note = (
        f"with the failed rows, which a server can tell, the attack is {_outcome(every)}, where a "
        f"blind guess gets {every.majority:.1%}."
    )
    if every.verdict == "leaks" != working.verdict:
        return every, f"{note} The figures are for all rows."
    if every.verdict == "inconclusive" and working.verdict in PASSES:
        return working.doubted("With the failed rows, the budget cannot be shown to hold."), note
    return working, note


def _uncertified(subject: AuditInput) -> AuditInput:
    void = "a person may have several rows; see the warnings"
    return subject._replace(encoder=subject.encoder and replace(subject.encoder, void=void))


def _with_alike_rows(subject: AuditInput, sets: np.ndarray, audited: Audited) -> AttributeAudit:
    """A few copies are settled by auditing both ways. Many are settled only by the user."""
    count, rows, many = len(np.unique(sets)), len(sets), has_many_repeats(sets)
    people = audited(_uncertified(subject) if many else subject, "")
    doubt = (
        f"{rows:,} rows fall into {count:,} sets of equal or near-equal ones, and the table cannot "
        "tell why. Give each person's id as --group. Or, if they are different people{}, pass "
        "--equal-rows people, and if they are copies of one{}, --equal-rows copies."
    )
    # So few sets may well be categories, and a leak through those is real.
    if many and (count < MIN_GROUPS or count**2 <= rows or people.verdict in PASSES):
        return people.doubted(doubt.format("", ""))
    grouped = replace(subject.chosen, groups=pd.Series(sets, subject.chosen.rest.index))
    copies = audited(subject._replace(chosen=grouped), ", with alike rows as copies")
    doubt = doubt.format(*(f" (attack {_outcome(found)})" for found in (people, copies)))
    if people.verdict == copies.verdict == "leaks":
        return people.doubted(doubt) if many else people
    passed = people.verdict in PASSES and copies.verdict in PASSES
    agreed = people.verdict == copies.verdict and people.best_attack.low <= copies.best_attack.high
    if many or not (passed or agreed):
        unsure = people if many or people.certified is None else audited(_uncertified(subject), "")
        return unsure.doubted(doubt, any_verdict=True)
    # Only the certificate that counts each set once is sound under both.
    found = people if copies.certified is None else copies
    verdict = found.verdict and weakest([people.verdict, copies.verdict])
    return found.model_copy(update={"verdict": verdict})


def settled(
    audited: Audited,
    names: list[str],
    subject: AuditInput,
    options: Options,
    view: View | None,
    spare: pd.DataFrame,
) -> AttributeAudit:
    """The audit of the attributes `names`, after the table's other readings.

    `spare` holds its columns that are neither inputs nor labels.
    """
    labels = pd.DataFrame({name: subject.chosen.sensitive[name] for name in names})
    labelled, column, sets = subject.take(labels.notna().all(axis=1)), None, None
    if options.equal_rows is None:
        column = next(filter(None, (person_column(spare, labelled.chosen, n) for n in names)), None)
    if options.equal_rows is None and subject.chosen.groups is None:
        sets = alike_sets(labelled.inputs, labels.dropna())
    labelled = _uncertified(labelled) if column else labelled
    found = audited(labelled, "") if sets is None else _with_alike_rows(labelled, sets, audited)
    if column:
        otherwise = "every row is another person's, pass --equal-rows people"
        if options.grouped:
            otherwise = "each group is another person, take that column out of the table"
            if column.by == "stem":
                otherwise = "every row is another person's, pass --equal-rows people and no --group"
            elif column.by == "lower case":
                otherwise = "they are different people, give them numbers as ids"
        found = found.doubted(
            f"{column.describe()} looks like a person's id, and its values repeat. If it is one, "
            f"{column.remedy()}. If {otherwise}."
        )
    for doubt in _doubts(found, names, subject, options, view) if view else ():
        found = found.doubted(doubt)
    return found
