"""An audit for people: a terminal summary, and one self-contained HTML page."""

from infocensor.auditing.findings import Attack, AttributeAudit, Audit
from infocensor.certificate import VACUOUS
from infocensor.report.text import percent, printable

MEANINGS = {
    "leaks": "the attack's interval lies above the limit",
    "certified": "no attacker can exceed the limit",
    "no_leak_found": "our attacks stay under the limit, which does not rule out better ones",
    "inconclusive": "the attack's interval includes the limit; more rows would narrow it",
}
_MAX_LISTED_GROUPS = 12


def _rate(value: float | None) -> str:
    return "–" if value is None else f"{percent(value)}%"


def _bound(value: float | None) -> str:
    return _rate(value) + (" (vacuous)" if value is not None and value >= VACUOUS else "")


def _interval(attack: Attack) -> str:
    return f"{_rate(attack.accuracy)} ({percent(attack.low)} to {percent(attack.high)})"


def figures(found: AttributeAudit) -> list[tuple[str, str]]:
    """The headline figures, from the floors up to the ceiling."""
    certificate = f"none: {found.certificate_note}"
    if found.certified is not None:
        certificate = f"{_bound(found.certified)}, from {found.certified_rows:,} unseen rows"
    chance = _rate(1 / sum(group.scored_rows > 0 for group in found.groups))
    area = "–" if found.auc is None else f"{found.auc:.3f}"
    lines = [
        ("Majority class", _rate(found.majority)),
        ("Task label alone", found.label_only is not None and _rate(found.label_only)),
        ("Best attack", f"{_interval(found.best_attack)}, by {found.best_attack.name}"),
        ("Certified at most", certificate),
        ("Raw input", found.raw_input is not None and _rate(found.raw_input)),
        ("Balanced accuracy", f"{_rate(found.balanced_accuracy)} (chance {chance}), AUC {area}"),
    ]
    return [(label, str(value)) for label, value in lines if value]


def overview(audit: Audit) -> str:
    dropped = (
        f" ({audit.dropped_rows:,} more lacked a label and were dropped)"
        if audit.dropped_rows
        else ""
    )
    seen = (
        f" The model has seen {audit.seen_rows:,}, which the certificate leaves out."
        if audit.seen_rows
        else ""
    )
    return (
        f"{audit.rows:,} rows{dropped} of {audit.features:,} features. Attacks are scored on "
        f"{audit.scored_rows:,} held-out rows, with {100 * audit.confidence:g}% intervals.{seen}"
    )


def _section(name: str, found: AttributeAudit) -> list[str]:
    lines = figures(found)
    recalls = [
        f"{g.label} {_rate(g.recall)} ({percent(g.low, 0)} to {percent(g.high, 0)})"
        for g in found.groups
    ]
    more = ["…"] if len(recalls) > _MAX_LISTED_GROUPS else []
    lines.append(("Recall by class", ", ".join(recalls[:_MAX_LISTED_GROUPS] + more)))
    for row in found.repeated[1:]:
        lines.append(
            (
                f"{row.releases} releases",
                f"{_interval(row.attack)}, certified {_bound(row.certified)}",
            )
        )
    if found.mean_attack:
        lines.append(("Noiseless mean", _interval(found.mean_attack)))
    if found.verdict:
        lines.append(
            (
                "Verdict",
                f"{found.verdict} at the limit of {_rate(found.limit)}: {MEANINGS[found.verdict]}",
            )
        )
    return [
        "",
        f"{name} ({found.classes} classes)",
        *(f"  {label:<18} {value}" for label, value in lines),
    ]


def audit_text(audit: Audit) -> str:
    lines = [overview(audit)]
    for name, found in audit.sections():
        lines += _section(name, found)
    if any(found.certified is not None for _, found in audit.sections()):
        lines += ["", "The certificate assumes:", *(f"  - {line}" for line in audit.assumptions)]
    if audit.warnings:
        lines += ["", *(f"Warning: {warning}" for warning in audit.warnings)]
    return "\n".join(map(printable, lines))


def audit_html(audit: Audit) -> str:
    from infocensor.auditing.plots import bracket_plot, repeated_plot
    from infocensor.report.html import render_page

    return render_page(
        "infocensor.auditing",
        {"rate": _rate, "bound": _bound, "interval": _interval},
        audit=audit,
        overview=overview(audit),
        figures=figures,
        meanings=MEANINGS,
        bracket_plot=bracket_plot,
        repeated_plot=repeated_plot,
    )
