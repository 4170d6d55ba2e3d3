"""The plots of an audit's page. None of them draws text that came from the user."""

from matplotlib.figure import Figure

from infocensor.auditing.findings import Attack, AttributeAudit
from infocensor.report.style import COLOURS, finish_axes, render

_ATTACK, _BOUND, _FLOOR = COLOURS[4], COLOURS[5], COLOURS[7]


def _whiskers(attacks: list[Attack]) -> list[list[float]]:
    return [
        [100 * (a.accuracy - a.low) for a in attacks],
        [100 * (a.high - a.accuracy) for a in attacks],
    ]


def bracket_plot(found: AttributeAudit) -> bytes:
    """The best attack between its floors and ceilings."""
    candidates = [
        ("Raw input", found.raw_input, _FLOOR),
        ("Certified at most", found.certified, _BOUND),
        ("Best attack", found.best_attack.accuracy, _ATTACK),
        ("Task label alone", found.label_only, _FLOOR),
        ("Majority class", found.majority, _FLOOR),
    ]
    rows = [
        (label, 100 * value, colour) for label, value, colour in candidates if value is not None
    ]
    figure = Figure(figsize=(6.8, 0.9 + 0.45 * len(rows)), layout="constrained")
    axes = figure.add_subplot()
    for position, (label, value, colour) in enumerate(rows):
        error = _whiskers([found.best_attack]) if label == "Best attack" else None
        axes.errorbar(value, position, xerr=error, fmt="o", color=colour, capsize=4)
        axes.annotate(
            f"{value:.1f}", (value, position), (0, 7), textcoords="offset points", ha="center"
        )
    if found.limit is not None:
        axes.axvline(100 * found.limit, color="black", ls="--", lw=1, label="limit")
        figure.legend(loc="outside right center", frameon=False)
    axes.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    axes.margins(x=0.1)
    axes.set_ylim(-0.5, len(rows) - 0.2)
    finish_axes(axes, "Accuracy on the attribute (%)", "")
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
    axes.axhline(100 * found.majority, color=_FLOOR, ls=":", label="majority class")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    finish_axes(axes, "Releases of one record", "Accuracy on the attribute (%)")
    figure.legend(loc="outside right center", frameon=False)
    return render(figure)
