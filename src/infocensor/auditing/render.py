"""An audit for people: a terminal summary, and one self-contained HTML page."""

from pathlib import Path
from typing import get_args

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infocensor.attacks.scoring import Attack
from infocensor.auditing import wording
from infocensor.auditing.findings import AttributeAudit, Audit
from infocensor.leakage.certificate import METRIC_NAMES, Metric
from infocensor.support.plots import COLOURS, finish_axes, render
from infocensor.support.text import percent, printable

_ATTACK, _BOUND, _FLOOR = COLOURS[4], COLOURS[5], COLOURS[7]

_MAX_LISTED_GROUPS = 12


def _whiskers(attacks: list[Attack]) -> list[list[float]]:
    return [
        [100 * (a.accuracy - a.low) for a in attacks],
        [100 * (a.high - a.accuracy) for a in attacks],
    ]


def _bracket(axes: Axes, found: AttributeAudit, metric: Metric, labels: list[str]) -> None:
    attack, plain = found.attack(metric), metric == "accuracy"
    values = {
        "Raw input": (found.raw_input if plain else None, _FLOOR, "o"),
        "Certified at most": (found.bound(metric), _BOUND, "s"),
        "Best attack": (attack.accuracy, _ATTACK, "o"),
        "Task label alone": (found.label_only if plain else None, _FLOOR, "o"),
        "Blind guess": (found.baseline(metric), _FLOOR, "o"),
    }
    for position, label in enumerate(labels):
        value, colour, marker = values[label]
        if value is not None:
            error = _whiskers([attack]) if label == "Best attack" else None
            axes.errorbar(100 * value, position, xerr=error, fmt=marker, color=colour, capsize=4)
            axes.annotate(
                f"{100 * value:.1f}",
                (100 * value, position),
                (0, 8),
                textcoords="offset points",
                ha="center",
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            )
    for gate in (gate for gate in found.gates if gate.metric == metric):
        axes.axvline(100 * gate.limit, color="black", ls="--", lw=1)
        axes.set_title(f"Dashed: the limit of {100 * gate.limit:.1f}", fontsize=9)
    axes.margins(x=0.12)
    finish_axes(axes, f"{METRIC_NAMES[metric].capitalize()} on the attribute (%)", "")


def bracket_plot(found: AttributeAudit) -> bytes:
    """The best attack between its floors and ceilings, in each metric."""
    present = {
        "Raw input": found.raw_input,
        "Certified at most": found.certified,
        "Best attack": found.best_attack,
        "Task label alone": found.label_only,
        "Blind guess": found.majority,
    }
    labels = [label for label, value in present.items() if value is not None]
    figure = Figure(figsize=(7.6, 1.1 + 0.45 * len(labels)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2, sharey=True), get_args(Metric), strict=True):
        _bracket(axes, found, metric, labels)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(-0.5, len(labels) - 0.2)
    return render(figure)


def repeated_plot(found: AttributeAudit) -> bytes:
    figure = Figure(figsize=(6.8, 3.0), layout="constrained")
    axes = figure.add_subplot(xscale="log")
    counts, attacks = (
        [row.releases for row in found.repeated],
        [row.attack for row in found.repeated],
    )
    if found.certified is not None:
        bounds = [100 * (row.certified or 1) for row in found.repeated]
        axes.plot(counts, bounds, "s-", color=_BOUND, label="certified at most")
    accuracies = [100 * attack.accuracy for attack in attacks]
    axes.errorbar(
        counts,
        accuracies,
        _whiskers(attacks),
        fmt="o-",
        color=_ATTACK,
        capsize=3,
        label="best attack",
    )
    if found.mean_attack:
        axes.axhline(
            100 * found.mean_attack.accuracy, color=_ATTACK, ls="--", lw=1, label="noiseless mean"
        )
    axes.axhline(100 * found.majority, color=_FLOOR, ls=":", label="blind guess")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    finish_axes(axes, "Releases of one record", "Accuracy on the attribute (%)")
    figure.legend(loc="outside right center", frameon=False)
    return render(figure)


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
    from infocensor.support.plots import render_page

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
