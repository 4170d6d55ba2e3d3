"""Renders an audit as text for the terminal, and as one self-contained HTML page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infocensor.auditing import wording
from infocensor.auditing.findings import AttributeAudit, Audit, Pooled, Repeated
from infocensor.evaluation.results import METRIC_NAMES, Attack
from infocensor.leakage.certificate import Metric
from infocensor.support.plots import COLOURS, finish_axes, render
from infocensor.support.text import percent, printable

_ATTACK, _BOUND, _BASELINE = COLOURS[4], COLOURS[5], COLOURS[7]

_MAX_LISTED_GROUPS = 12


def _error_bars(attacks: list[Attack]) -> list[list[float]]:
    """Returns how far each attack's interval reaches below and above it, in points."""
    return [
        [100 * (a.accuracy - a.low) for a in attacks],
        [100 * (a.high - a.accuracy) for a in attacks],
    ]


def _thresholds(section: AttributeAudit, metric: Metric) -> list[float]:
    """Returns the pass threshold in this metric, in percent. The list is empty with no budget."""
    return [100 * g.limit for g in section.gates if g.metric == metric and not g.by_record]


def _bracket(axes: Axes, section: AttributeAudit, metric: Metric, labels: list[str]) -> None:
    """Draws one panel of `bracket_plot`, with a row for each of the `labels`."""
    attack, plain = section.attack(metric), metric == "accuracy"
    values = {
        "Raw input": (section.raw_input if plain else section.raw_balanced, _BASELINE, "o"),
        "Certified at most": (section.bound(metric), _BOUND, "s"),
        "Best attack": (attack.accuracy, _ATTACK, "o"),
        "Task label alone": (section.label_only if plain else None, _BASELINE, "o"),
        "Chance": (section.baseline(metric), _BASELINE, "o"),
    }
    for position, label in enumerate(labels):
        value, colour, marker = values[label]
        if value is not None:
            error = _error_bars([attack]) if label == "Best attack" else None
            axes.errorbar(100 * value, position, xerr=error, fmt=marker, color=colour, capsize=4)
            axes.annotate(
                f"{100 * value:.1f}",
                (100 * value, position),
                (0, 8),
                textcoords="offset points",
                ha="center",
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            )
    for threshold in _thresholds(section, metric):
        axes.axvline(threshold, color="black", ls="--", lw=1)
        axes.set_title(f"Dashed: the pass threshold of {threshold:.1f}", fontsize=9)
    axes.margins(x=0.12)
    finish_axes(axes, f"{METRIC_NAMES[metric].capitalize()} on the attribute (%)", "")


def bracket_plot(section: AttributeAudit) -> bytes:
    """Plots the best attack between its baselines and its bound, in both kinds of accuracy."""
    present = {
        "Raw input": section.raw_input,
        "Certified at most": section.certified,
        "Best attack": section.best_attack,
        "Task label alone": section.label_only,
        "Chance": section.majority,
    }
    labels = [label for label, value in present.items() if value is not None]
    figure = Figure(figsize=(7.6, 1.1 + 0.45 * len(labels)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2, sharey=True), get_args(Metric), strict=True):
        _bracket(axes, section, metric, labels)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(-0.5, len(labels) - 0.2)
    return render(figure)


def _growth_plot(
    section: AttributeAudit, counts: list[int], steps: Sequence[Pooled | Repeated], label: str
) -> tuple[Figure, Axes]:
    """Plots the attack and the certificate against a number of records or of releases."""
    figure = Figure(figsize=(6.8, 3.0), layout="constrained")
    axes, attacks = figure.add_subplot(xscale="log"), [step.attack for step in steps]
    if any(step.certified is not None for step in steps):
        bounds = [100 * (step.certified or 1) for step in steps]
        axes.plot(counts, bounds, "s-", color=_BOUND, label="certified at most")
    accuracies = [100 * attack.accuracy for attack in attacks]
    axes.errorbar(
        counts,
        accuracies,
        _error_bars(attacks),
        fmt="o-",
        color=_ATTACK,
        capsize=3,
        label="best attack",
    )
    axes.axhline(100 * section.majority, color=_BASELINE, ls=":", label="majority class")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    finish_axes(axes, label, "Accuracy on the attribute (%)")
    return figure, axes


def pooled_plot(section: AttributeAudit) -> bytes:
    """Plots the leak against the number of records per person, as a PNG."""
    counts = [step.records for step in section.pooled]
    figure, axes = _growth_plot(section, counts, section.pooled, "Different records of one person")
    for threshold in _thresholds(section, "accuracy"):
        axes.axhline(threshold, color="black", ls="--", lw=1, label="pass threshold")
    figure.legend(loc="outside right center", frameon=False)
    return render(figure)


def repeated_plot(section: AttributeAudit) -> bytes:
    """Plots the leak against the number of releases of one record, as a PNG."""
    counts = [step.releases for step in section.repeated]
    figure, axes = _growth_plot(section, counts, section.repeated, "Releases of one record")
    if section.mean_attack:
        axes.axhline(
            100 * section.mean_attack.accuracy, color=_ATTACK, ls="--", lw=1, label="noiseless mean"
        )
    figure.legend(loc="outside right center", frameon=False)
    return render(figure)


def _by_class(entries: list[str]) -> str:
    if len(entries) > _MAX_LISTED_GROUPS:
        entries = [*entries[:_MAX_LISTED_GROUPS], "…"]
    return ", ".join(entries)


def _details(section: AttributeAudit) -> Iterator[tuple[str, str]]:
    """Yields labelled lines by class, by records per person and by releases per record."""
    recalls = [
        f"{g.label} {wording.rate(g.recall)} ({percent(g.low, 0)} to {percent(g.high, 0)})"
        for g in section.groups
    ]
    yield "Recall by class", _by_class(recalls)
    if exposures := wording.exposure_listing(section).rows:
        rates = [f"{label} {tpr} (FPR {fpr})" for label, tpr, fpr, _ in exposures]
        yield "TPR by class", _by_class(rates)
    for count, attack, balanced, certified in wording.pooled_listing(section).rows:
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
    lines = wording.figures(section)
    if wording.has_result(section):
        lines += _details(section)
    if section.verdict:
        lines.append(("Verdict", wording.explanation(section)))
    return [
        "",
        f"{name} ({section.classes} classes)",
        *(f"  {label:<19} {value}" for label, value in lines),
    ]


def audit_text(audit: Audit, *, with_summary: bool = True) -> str:
    """Returns the audit as text for the terminal.

    Without `with_summary`, it leaves out the summary, the columns and a personal model's guarantee,
    which the report of a fit states itself.
    """
    lines = [wording.overview(audit)]
    if with_summary:
        lines = [wording.opening(audit), "", *lines]
        if audit.columns:
            lines.append(f"Columns audited: {wording.column_list(audit.columns)}.")
        if audit.personal:
            lines += ["", wording.PROVED_AND_MEASURED]
    for name, section in audit.sections():
        lines += _section_lines(name, section)
    if audit.neighbours:
        lines += ["", wording.neighbours_line(audit.neighbours)]
    if audit.utility:
        lines += ["", wording.utility_line(audit.utility)]
    if any(section.certified is not None for _, section in audit.sections()):
        lines += ["", "The certificate assumes:", *(f"  - {line}" for line in audit.assumptions)]
    if audit.warnings or audit.errors:
        lines += ["", *(f"Warning: {warning}" for warning in audit.warnings)]
        lines += [f"ERROR: {error}" for error in audit.errors]
    _, headline, conditions = wording.banner(audit)
    return "\n".join(map(printable, [*lines, "", f"{headline}.", conditions]))


def audit_html(audit: Audit) -> str:
    """Returns the audit as one HTML page, with its plots inline."""
    from infocensor.support.plots import render_page

    return render_page(
        "infocensor.auditing",
        {"rate": wording.rate},
        audit=audit,
        wording=wording,
        bracket_plot=bracket_plot,
        pooled_plot=pooled_plot,
        repeated_plot=repeated_plot,
    )


def is_audit_page(path: Path) -> bool:
    """Returns whether `audit_html` wrote this file."""
    with path.open("rb") as file:
        return b"style-src 'unsafe-inline'\">\n<title>Audit of " in file.read(1024)
