"""Auditing a representation against each attribute, and against all of them at once."""

from datetime import UTC, datetime

import pandas as pd

from infocensor.attacks.scoring import auditable_joint
from infocensor.auditing.findings import AttributeAudit, Audit
from infocensor.auditing.neighbours import model_neighbours
from infocensor.auditing.options import Options
from infocensor.auditing.readings import View, settled
from infocensor.auditing.section import Section
from infocensor.auditing.subject import Subject
from infocensor.auditing.utility import measure_utility
from infocensor.data.dataset import encode_labels
from infocensor.data.schema import raw_columns
from infocensor.data.splits import MIN_GROUPS
from infocensor.support import VERSION

SMALL_CLASS = 30
HIDDEN_LEAK = 0.05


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
    subject: Subject,
    options: Options,
    warnings: list[str],
    *,
    view: View | None = None,
    doubts: tuple[str, ...] = (),
) -> Audit:
    """`view` gives the releases of other rows of the table. `doubts` hold for every attribute."""
    (chosen, releases, encoder, _), warnings = subject, list(warnings)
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

    found, errors, scored, seen = [], list[str](), 0, 0
    for title, names in parts:
        section = Section(subject, [chosen.sensitive[name] for name in names], options)
        own = settled(section.audit(title), title, names, subject, options, view)
        for doubt in doubts:
            own = own.doubted(doubt)
        found.append(own)
        warnings += section.warnings + (_warnings(title, own) if len(names) == 1 else [])
        warnings += [d if d in doubts else f"{title}: {d}" for d in own.doubts]
        errors += section.errors
        scored, seen = max(scored, len(section.rows.score)), max(seen, int(section.seen.sum()))
    return Audit(
        source=chosen.source,
        rows=len(chosen.rest),
        dropped_rows=chosen.unlabelled,
        scored_rows=scored,
        seen_rows=seen if encoder else None,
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
        neighbours=model_neighbours(subject),
        errors=tuple(errors),
        model_sha256=encoder.sha256 if encoder else None,
        columns=tuple(raw_columns(encoder.record.inputs) if encoder else chosen.rest.columns),
        version=VERSION,
        date=datetime.now(UTC).date().isoformat(),
    )
