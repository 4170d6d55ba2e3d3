"""Tables that can be read in two ways. Both are tried, and a verdict must hold under each."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from infocensor.attacks.scoring import Attack
from infocensor.auditing.attribute import AttributeAuditor
from infocensor.auditing.findings import PASSES, AttributeAudit, weakest
from infocensor.auditing.subject import Options, Subject
from infocensor.data.membership import RARE, row_hashes
from infocensor.data.splits import MIN_GROUPS
from infocensor.leakage.certificate import Metric
from infocensor.support.errors import InputError
from infocensor.tables.selection import Selection

# Copies agree on their labels. If this share of the sets of equal rows do not, they are people.
MIXED_SETS = 0.25
# Equal rows are chance if they are at most this many times as common as the columns foretell.
CHANCE_FACTOR = 2.0

# The releases of some rows of the table under audit.
View = Callable[[Selection], Subject]

# With fewer unlabelled rows than this, no attack on them could be told from luck.
MIN_GAPS = 10
# A probe runs on every table with gaps, so it must seldom raise a false alarm.
PROBE_CONFIDENCE = 0.999


def as_copies(chosen: Selection, inputs: Tensor | None = None) -> Selection:
    """Makes each set of equal rows one person, unless the table has ids."""
    if chosen.groups is not None:
        return chosen
    if inputs is not None:
        return replace(chosen, groups=pd.Series(row_hashes(inputs).numpy(), chosen.rest.index))
    return replace(chosen, groups=pd.util.hash_pandas_object(chosen.rest, index=False))


def _equal_pairs(values: np.ndarray) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (len(values) * (len(values) - 1)))


def _by_chance(inputs: Tensor, hashes: np.ndarray) -> bool:
    """Whether unequal rows agree so often, column by column, that some must agree throughout."""
    equal, expected = _equal_pairs(hashes), 1.0
    for column in inputs.numpy().T:
        expected *= (_equal_pairs(column) - equal) / (1 - equal)
        if expected * CHANCE_FACTOR < equal:
            return False
    return True


def may_be_copies(inputs: Tensor, labels: pd.DataFrame) -> bool:
    """True if many rows are equal, and nothing shows that they are different people."""
    hashes = row_hashes(inputs).numpy()
    distinct = len(np.unique(hashes))
    few_categories = distinct < MIN_GROUPS or distinct**2 <= len(hashes)
    if few_categories or distinct >= (1 - RARE) * len(hashes):
        return False
    sets = pd.util.hash_pandas_object(labels, index=False).groupby(hashes).agg(["size", "nunique"])
    if (sets.loc[sets["size"] > 1, "nunique"] > 1).mean() >= MIXED_SETS:
        return False
    return not (inputs.is_floating_point() and _by_chance(inputs, hashes))


def _probe(subject: Subject, columns: list[pd.Series], options: Options) -> dict[Metric, Attack]:
    auditor = AttributeAuditor(subject, columns, options)
    attempts = auditor.attackers.everything(auditor.releases)
    return {metric: auditor.judge.best(attempts, metric) for metric in ("accuracy", "balanced")}


def _gap_doubt(table: Selection, name: str, view: View, options: Options) -> str | None:
    """If the representation shows which rows lack a label, that may be a class which leaks."""
    # Not titles, totals and notes, which lack every feature too.
    table = table.take(table.sensitive[name].notna() | table.rest.notna().any(axis=1))
    gaps = table.sensitive[name].isna()
    if gaps.sum() < MIN_GAPS:
        return None
    options.progress(f"{name}: attacking the rows without a label")
    words = table.whole.loc[gaps, name].dropna().astype(str).str.strip().value_counts().index
    if word := next(filter(None, words), None):
        cause = f"{gaps.sum():,} rows say '{word}' or the like, and were left out as unlabelled"
        cure = f"If that is a class, pass --missing ''. If not, pass --missing '{word}'."
    else:
        cause = f"{gaps.sum():,} rows have no label, and were left out"
        cure = (
            "They may be a class that was lost, as pandas loses one named NA. If so, restore it. "
            "If not, pass --missing ''."
        )
    try:
        subject = view(table)
    except InputError as error:
        return f"{cause}, but cannot be attacked: {error} {cure}"
    if subject.encoder is not None:
        subject = subject._replace(encoder=replace(subject.encoder, seen=None))
    marks = pd.Series(np.where(gaps, "gap", "label"), gaps.index)
    attack = _probe(subject, [marks], replace(options, confidence=PROBE_CONFIDENCE))["balanced"]
    if attack.low <= 0.5:
        return None
    return f"{cause}, but an attacker picks them out ({attack.accuracy:.1%} balanced). {cure}"


def _doubts(
    found: AttributeAudit, names: list[str], subject: Subject, options: Options, view: View
) -> Iterator[str]:
    chosen = subject.chosen
    if chosen.with_gaps is not None and len(names) == 1:
        yield from filter(None, [_gap_doubt(chosen.with_gaps, names[0], view, options)])
    if chosen.reordered is not None:
        other, why = chosen.reordered
        options.progress("attacking the labels in their other order")
        attacks = _probe(view(other), [other.sensitive[name] for name in names], options)
        limits = {metric: found.attack(metric).high for metric in attacks}
        limits |= {gate.metric: gate.limit for gate in found.gates}
        if any(a.low > found.baseline(m) and a.high > limits[m] for m, a in attacks.items()):
            yield why


def _under_both(people: AttributeAudit, copies: AttributeAudit) -> AttributeAudit:
    if people.verdict in PASSES and copies.verdict in PASSES:
        return people.model_copy(update={"verdict": weakest([people.verdict, copies.verdict])})
    apart = people.best_attack.low > copies.best_attack.high
    if people.verdict == copies.verdict and (people.verdict == "leaks" or not apart):
        return people

    def outcome(found: AttributeAudit) -> str:
        return f"{found.best_attack.accuracy:.1%}" + (f", {found.verdict}" if found.verdict else "")

    return people.doubted(
        "Many rows are equal, and the table cannot tell why. If they are different people, the "
        f"attack is {outcome(people)}: pass --equal-rows people. If they are copies of one person, "
        f"it is {outcome(copies)}: pass --equal-rows copies, or each person's id as --group.",
        any_verdict=True,
    )


def settled(
    found: AttributeAudit,
    title: str,
    names: list[str],
    subject: Subject,
    options: Options,
    view: View | None,
) -> AttributeAudit:
    """The audit of the attributes `names`, after the table's other readings."""
    chosen = subject.chosen
    labels = pd.DataFrame({name: chosen.sensitive[name] for name in names})
    unsaid = chosen.groups is None and options.equal_rows is None
    labelled = subject.take(labels.notna().all(axis=1))
    if unsaid and may_be_copies(labelled.inputs, labels.dropna()):
        copies = labelled._replace(chosen=as_copies(labelled.chosen, labelled.inputs))
        columns = [labelled.chosen.sensitive[name] for name in names]
        auditor = AttributeAuditor(copies, columns, replace(options, repeated=False))
        found = _under_both(found, auditor.audit(f"{title}, with equal rows as copies"))
    for doubt in _doubts(found, names, subject, options, view) if view else ():
        found = found.doubted(doubt)
    return found
