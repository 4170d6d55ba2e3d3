"""The plots of an audit."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infocensor.auditing.findings import AttributeAudit, Audit, Pooled, Repeated
from infocensor.auditing.risk_rows import RiskRow, attribute_row, deciding_metric, risk_rows
from infocensor.evaluation.results import METRIC_NAMES, Attack
from infocensor.leakage.certificate import VACUOUS, Metric
from infocensor.support.errors import InputError
from infocensor.support.plots import COLOURS, finish_axes, render
from infocensor.support.text import percent, printable

_ATTACK, _BOUND, _BASELINE = COLOURS[4], COLOURS[5], COLOURS[7]


def _error_bars(attacks: list[Attack]) -> list[list[float]]:
    """Returns how far each attack's interval reaches below and above it, in points."""
    return [
        [100 * (a.accuracy - a.low) for a in attacks],
        [100 * (a.high - a.accuracy) for a in attacks],
    ]


def _thresholds(section: AttributeAudit, metric: Metric) -> list[float]:
    """Returns the pass threshold in this metric, in percent. The list is empty with no budget."""
    return [100 * g.limit for g in section.gates if g.metric == metric and not g.by_record]


def _bracket(axes: Axes, row: RiskRow, label_only: float | None = None) -> None:
    """Draws one attack between its baselines and its bound, with the pass threshold."""
    assert row.attack is not None
    marks = {
        "Raw input": (row.unprotected, _BASELINE, "o"),
        "Certified at most": (row.certified, _BOUND, "s"),
        "Best attack": (row.attack.value, _ATTACK, "o"),
        "Task label alone": (label_only, _BASELINE, "o"),
        "Chance": (row.baseline, _BASELINE, "o"),
    }
    labels: list[str] = []
    for label, (value, colour, marker) in marks.items():
        if value is None:
            continue
        error = None
        if label == "Best attack":
            error = [
                [100 * max(0, value - row.attack.low)],
                [100 * max(0, row.attack.high - value)],
            ]
        axes.errorbar(100 * value, len(labels), xerr=error, fmt=marker, color=colour, capsize=4)
        axes.annotate(
            percent(value),
            (100 * value, len(labels)),
            (0, 8),
            textcoords="offset points",
            ha="center",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
        )
        labels.append(label)
    title = printable(row.name)
    if row.threshold is not None:
        axes.axvline(100 * row.threshold, color="black", ls="--", lw=1)
        title += f" (dashed: the pass threshold of {percent(row.threshold)})"
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(-0.5, len(labels) - 0.1)
    axes.margins(x=0.12)
    finish_axes(axes, f"{printable(row.metric)} (%)", "")
    axes.xaxis.label.set_parse_math(False)


def bracket_plot(name: str, section: AttributeAudit) -> bytes | None:
    """Plots an attribute's attack in the metric that decided, if that has a result to show."""
    row = attribute_row(name, section)
    if row.attack is None:
        return None
    is_plain = row.metric == "accuracy" and not section.is_decided_by_a_cut
    figure = Figure(figsize=(5.6, 2.8), layout="constrained")
    _bracket(figure.add_subplot(), row, section.label_only if is_plain else None)
    return render(figure)


class _NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        return render(self)


def risks_figure(audit: Audit) -> Figure:
    """Returns a figure with a panel for each risk that was tested."""
    rows = [row for row in risk_rows(audit).values() if row.attack]
    if not rows:
        raise InputError("This audit has no result to plot.")
    figure = _NotebookFigure(figsize=(6.4, 2.1 * len(rows)), layout="constrained")
    for axes, row in zip(figure.subplots(len(rows), squeeze=False)[:, 0], rows, strict=True):
        _bracket(axes, row)
    return figure


def _growth_plot(
    section: AttributeAudit,
    counts: list[int],
    steps: Sequence[Pooled | Repeated],
    label: str,
    metric: Metric = "accuracy",
) -> tuple[Figure, Axes]:
    """Plots the attack and the certificate against a number of records or of releases."""
    figure = Figure(figsize=(6.8, 3.0), layout="constrained")
    axes, attacks = figure.add_subplot(xscale="log"), [step.attack for step in steps]
    bounds = {
        count: 100 * step.certified
        for count, step in zip(counts, steps, strict=True)
        if step.certified is not None and step.certified < VACUOUS
    }
    if metric == "balanced":
        attacks = [step.balanced for step in section.pooled]
    elif bounds:
        axes.plot(
            list(bounds), list(bounds.values()), "s-", color=_BOUND, label="certified at most"
        )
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
    axes.axhline(100 * section.baseline(metric), color=_BASELINE, ls=":", label="chance")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    finish_axes(axes, label, f"{METRIC_NAMES[metric].capitalize()} (%)")
    return figure, axes


def pooled_plot(section: AttributeAudit) -> bytes:
    """Plots the leak against the number of records per person, as a PNG."""
    counts = [step.records for step in section.pooled]
    metric: Metric = "accuracy" if deciding_metric(section) == "accuracy" else "balanced"
    figure, axes = _growth_plot(
        section, counts, section.pooled, "Different records of one person", metric
    )
    for threshold in _thresholds(section, metric):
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
