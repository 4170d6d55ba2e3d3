"""Renders an audit as text for the terminal, and as one self-contained HTML page."""

from collections.abc import Iterator
from pathlib import Path

from infocensor.auditing import explanations, glossary, listings, wording
from infocensor.auditing.findings import AttributeAudit, Audit
from infocensor.auditing.first_screen import FirstScreen, first_screen
from infocensor.auditing.risk_rows import has_result
from infocensor.support.errors import InputError
from infocensor.support.files import check_writable
from infocensor.support.pages import render_page
from infocensor.support.text import percent, printable

_MAX_LISTED_GROUPS = 12


def _by_class(entries: list[str]) -> str:
    if len(entries) > _MAX_LISTED_GROUPS:
        entries = [*entries[:_MAX_LISTED_GROUPS], "…"]
    return ", ".join(entries)


def _details(section: AttributeAudit) -> Iterator[tuple[str, str]]:
    """Yields labelled lines by class, by records per person and by releases per record."""
    recalls = [
        f"{g.label} {wording.rate(g.recall)} ({percent(g.low, 0)} to {percent(g.high, 0)})"
        for g in section.groups
        if not section.is_too_small(g.label)
    ]
    if recalls:
        yield "Recall by class", _by_class(recalls)
    if exposures := listings.exposure_listing(section).rows:
        rates = [f"{label} {tpr} (FPR {fpr})" for label, tpr, fpr, _ in exposures]
        yield "TPR by class", _by_class(rates)
    for count, attack, balanced, certified in listings.pooled_listing(section).rows:
        bound = "" if certified == "–" else f", certified {certified}"
        label = "1 record" if count == "1" else f"{count} records"
        yield label, f"{attack}, balanced {balanced}{bound}"
    for row in section.resends:
        results = f"{wording.interval(row.attack)}, certified {wording.bound(row.certified)}"
        if section.pools:
            results += ", of one record"
        label = "1 release" if row.releases == 1 else f"{row.releases} releases"
        yield label, results
    if section.repeated and not section.resends:
        yield "Resends", wording.RESENDS_NOT_MEASURED
    if section.mean_attack:
        yield "Noiseless mean", wording.interval(section.mean_attack)


def _section_lines(name: str, section: AttributeAudit) -> list[str]:
    lines = listings.figures(section)
    if has_result(section):
        lines += _details(section)
    if section.verdict:
        lines.append(("Verdict", explanations.explanation(section)))
    return [
        "",
        f"{name} ({section.classes} classes)",
        *(f"  {label:<19} {value}" for label, value in lines),
    ]


def warnings_text(audit: Audit) -> str:
    """Returns the audit's warnings and errors, one on each line."""
    lines = [f"Warning: {warning}" for warning in audit.warnings]
    return "\n".join(map(printable, [*lines, *(f"ERROR: {error}" for error in audit.errors)]))


def audit_text(audit: Audit) -> str:
    """Returns the audit for the terminal: the first screen, any warnings, and then the details."""
    parts = first_screen(audit).text(), warnings_text(audit), "Details", details_text(audit)
    return "\n\n".join(filter(None, parts))


def details_text(audit: Audit) -> str:
    """Returns all results in full, for the terminal."""
    lines = [wording.overview(audit)]
    if audit.columns:
        lines.append(f"Columns audited: {wording.column_list(audit.columns)}.")
    if audit.personal:
        lines += ["", wording.PROVED_AND_MEASURED]
    for name, section in audit.sections():
        lines += _section_lines(name, section)
    if risks := [f"{label}: {text}" for label, text in listings.risk_details(audit)]:
        lines += ["", *risks]
    if any(section.certified is not None for _, section in audit.sections()):
        lines += ["", "The certificate assumes:", *(f"  - {line}" for line in audit.assumptions)]
    return "\n".join(map(printable, lines))


def audit_html(audit: Audit, screen: FirstScreen | None = None, conclusion: str = "") -> str:
    """Returns the audit as one HTML page. `fit` gives its own first screen and conclusion."""
    from infocensor.auditing import plots  # Matplotlib is slow to import.

    return render_page(
        "infocensor.auditing",
        {"rate": wording.rate},
        audit=audit,
        screen=screen or first_screen(audit),
        conclusion=conclusion,
        wording=wording,
        listings=listings,
        explanations=explanations,
        glossary=glossary,
        has_result=has_result,
        bracket_plot=plots.bracket_plot,
        pooled_plot=plots.pooled_plot,
        repeated_plot=plots.repeated_plot,
    )


def check_page_path(path: Path) -> None:
    """Refuses a path that cannot be written, or that holds anything but an audit's page."""
    check_writable(path)
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if b"style-src 'unsafe-inline'\">\n<title>Audit of " not in file.read(1024):
                raise InputError(f"{path} exists, and is not an audit report. Give another name.")
