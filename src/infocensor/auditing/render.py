"""An audit for people: a terminal summary, and one self-contained HTML page."""

from pathlib import Path

from infocensor.auditing import wording
from infocensor.auditing.findings import AttributeAudit, Audit
from infocensor.support.text import percent, printable

_MAX_LISTED_GROUPS = 12


def _section(name: str, found: AttributeAudit) -> list[str]:
    lines = wording.figures(found)
    recalls = [
        f"{g.label} {wording.rate(g.recall)} ({percent(g.low, 0)} to {percent(g.high, 0)})"
        for g in found.groups
    ]
    more = ["…"] if len(recalls) > _MAX_LISTED_GROUPS else []
    lines.append(("Recall by class", ", ".join(recalls[:_MAX_LISTED_GROUPS] + more)))
    for row in found.repeated:
        figures = f"{wording.interval(row.attack)}, certified {wording.bound(row.certified)}"
        lines.append((f"{row.releases} release{'s' * (row.releases > 1)}", figures))
    if found.mean_attack:
        lines.append(("Noiseless mean", wording.interval(found.mean_attack)))
    if found.verdict:
        lines.append(("Verdict", wording.explanation(found)))
    return [
        "",
        f"{name} ({found.classes} classes)",
        *(f"  {label:<19} {value}" for label, value in lines),
    ]


def audit_text(audit: Audit) -> str:
    lines = [wording.overview(audit)]
    for name, found in audit.sections():
        lines += _section(name, found)
    if audit.neighbours:
        lines += ["", wording.neighbours_line(audit.neighbours)]
    if audit.utility:
        lines += ["", wording.utility_line(audit.utility)]
    if any(found.certified is not None for _, found in audit.sections()):
        lines += ["", "The certificate assumes:", *(f"  - {line}" for line in audit.assumptions)]
    if audit.warnings or audit.errors:
        lines += ["", *(f"Warning: {warning}" for warning in audit.warnings)]
        lines += [f"ERROR: {error}" for error in audit.errors]
    _, headline, conditions = wording.banner(audit)
    return "\n".join(map(printable, [*lines, "", f"{headline}.", conditions]))


def audit_html(audit: Audit) -> str:
    from infocensor.auditing.plots import bracket_plot, repeated_plot
    from infocensor.support.html import render_page

    return render_page(
        "infocensor.auditing",
        {"rate": wording.rate},
        audit=audit,
        wording=wording,
        bracket_plot=bracket_plot,
        repeated_plot=repeated_plot,
    )


def is_audit_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"style-src 'unsafe-inline'\">\n<title>Audit of " in file.read(1024)
