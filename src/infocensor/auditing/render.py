"""An audit for people: a terminal summary, and one self-contained HTML page."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infocensor.auditing import wording
from infocensor.auditing.findings import AttributeAudit, Audit, Pooled, Repeated
from infocensor.evaluation.scoring import METRIC_NAMES, Attack
from infocensor.leakage.certificate import Metric
from infocensor.support.plots import COLOURS, finish_axes, render
from infocensor.support.text import percent, printable

_ATTACK, _BOUND, _BASELINE = COLOURS[4], COLOURS[5], COLOURS[7]

_MAX_LISTED_GROUPS = 12


def _whiskers(attacks: list[Attack]) -> list[list[float]]:
    return [
        [100 * (a.accuracy - a.low) for a in attacks],
        [100 * (a.high - a.accuracy) for a in attacks],
    ]


def _bracket(axes: Axes, found: AttributeAudit, metric: Metric, labels: list[str]) -> None:
    attack, plain = found.attack(metric), metric == "accuracy"
    values = {
        "Raw input": (found.raw_input if plain else found.raw_balanced, _BASELINE, "o"),
        "Certified at most": (found.bound(metric), _BOUND, "s"),
        "Best attack": (attack.accuracy, _ATTACK, "o"),
        "Task label alone": (found.label_only if plain else None, _BASELINE, "o"),
        "Blind guess": (found.baseline(metric), _BASELINE, "o"),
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
    for gate in (gate for gate in found.gates if gate.metric == metric and not gate.by_record):
        axes.axvline(100 * gate.limit, color="black", ls="--", lw=1)
        axes.set_title(f"Dashed: the limit of {100 * gate.limit:.1f}", fontsize=9)
    axes.margins(x=0.12)
    finish_axes(axes, f"{METRIC_NAMES[metric].capitalize()} on the attribute (%)", "")


def bracket_plot(found: AttributeAudit) -> bytes:
    """The best attack beside its baselines and ceilings, in each metric."""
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


def _growth_plot(
    found: AttributeAudit, counts: list[int], steps: Sequence[Pooled | Repeated], label: str
) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.8, 3.0), layout="constrained")
    axes, attacks = figure.add_subplot(xscale="log"), [step.attack for step in steps]
    if any(step.certified is not None for step in steps):
        bounds = [100 * (step.certified or 1) for step in steps]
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
    axes.axhline(100 * found.majority, color=_BASELINE, ls=":", label="blind guess")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    finish_axes(axes, label, "Accuracy on the attribute (%)")
    return figure, axes


def pooled_plot(found: AttributeAudit) -> bytes:
    counts = [step.records for step in found.pooled]
    figure, axes = _growth_plot(found, counts, found.pooled, "Different records of one person")
    for gate in (gate for gate in found.gates if gate.metric == "accuracy" and not gate.by_record):
        axes.axhline(100 * gate.limit, color="black", ls="--", lw=1, label="limit")
    figure.legend(loc="outside right center", frameon=False)
    return render(figure)


def repeated_plot(found: AttributeAudit) -> bytes:
    counts = [step.releases for step in found.repeated]
    figure, axes = _growth_plot(found, counts, found.repeated, "Releases of one record")
    if found.mean_attack:
        axes.axhline(
            100 * found.mean_attack.accuracy, color=_ATTACK, ls="--", lw=1, label="noiseless mean"
        )
    figure.legend(loc="outside right center", frameon=False)
    return render(figure)


def _by_class(entries: list[str]) -> str:
    return ", ".join(entries[:_MAX_LISTED_GROUPS] + ["…"] * (len(entries) > _MAX_LISTED_GROUPS))


def _details(found: AttributeAudit) -> Iterator[tuple[str, str]]:
    recalls = [
        f"{g.label} {wording.rate(g.recall)} ({percent(g.low, 0)} to {percent(g.high, 0)})"
        for g in found.groups
    ]
    yield "Recall by class", _by_class(recalls)
    if named := wording.exposure_listing(found).rows:
        yield (
            "Named by class",
            _by_class([f"{c} {hit} (others {miss})" for c, hit, miss, _ in named]),
        )
    for count, attack, balanced, certified in wording.pooled_listing(found).rows:
        bound = f", certified {certified}" * (certified != "–")
        yield f"{count} record{'s' * (count != '1')}", f"{attack}, balanced {balanced}{bound}"
    for row in found.resends:
        figures = f"{wording.interval(row.attack)}, certified {wording.bound(row.certified)}"
        yield (
            f"{row.releases} release{'s' * (row.releases > 1)}",
            figures + ", of one record" * found.pools,
        )
    if found.repeated and not found.resends:
        yield "Resends", wording.RESENDS_NOT_MEASURED
    if found.mean_attack:
        yield "Noiseless mean", wording.interval(found.mean_attack)


def _section(name: str, found: AttributeAudit) -> list[str]:
    lines = [*wording.figures(found), *(_details(found) if wording.has_figure(found) else ())]
    if found.verdict:
        lines.append(("Verdict", wording.explanation(found)))
    return [
        "",
        f"{name} ({found.classes} classes)",
        *(f"  {label:<19} {value}" for label, value in lines),
    ]


def audit_text(audit: Audit, *, opened: bool = False) -> str:
    """`opened` says that its first sentence stands above already."""
    lines = [*([] if opened else [wording.opening(audit), ""]), wording.overview(audit)]
    if audit.columns and not opened:
        lines.append(f"Columns judged: {wording.column_list(audit.columns)}.")
    lines += ["", wording.PROVED_AND_MEASURED] * (audit.personal and not opened)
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
        pooled_plot=pooled_plot,
        repeated_plot=repeated_plot,
    )


def is_audit_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"style-src 'unsafe-inline'\">\n<title>Audit of " in file.read(1024)
