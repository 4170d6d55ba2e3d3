"""Privacy-utility plots: the run's models, and each method swept over its strength."""

import math
from itertools import product
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infocensor.jobs.ledger import Ledger
from infocensor.models.task import TASKS
from infocensor.report.figures.sweeps import sweep_data
from infocensor.report.summary import average_seeds, limit_frame
from infocensor.support.plots import (
    COLOURS,
    MARKERS,
    draw_estimated_frontier,
    draw_references,
    finish_axes,
    task_panels,
)
from infocensor.support.statistics import least_leak

# Models that lose more than this share of what `standard` gains over the majority class
# are not drawn.
LARGEST_LOSS = 0.35
# The width of a column in a two-column paper, and the font size in its figures.
COLUMN_INCHES, TEXT_POINTS = 3.3, 8
# The styles of the models that are drawn as one point, not as a curve.
_SINGLE_POINTS: dict[str, dict[str, Any]] = {
    "standard": {"marker": "o", "label": "standard"},
    "prediction": {"marker": "<", "ms": 9, "label": "prediction only"},
    "default": {"marker": "*", "ms": 17, "mfc": "none", "label": "InfoCensor as configured"},
}


def frontier_data(ledger: Ledger) -> pd.DataFrame:
    """Returns the swept models, and the estimated frontier's points as the method `limit`."""
    limit = limit_frame(ledger).rename(columns={"lambda": "value"})
    limit = limit.assign(method="limit", status="ok", swept_method="tilted")
    parts = [sweep_data(ledger)]
    if len(limit):
        parts.append(limit)
    return pd.concat(parts, ignore_index=True)


def _draw_curves(axes: Axes, rows: pd.DataFrame, order: list[str], certificates: bool) -> None:
    """Draws each method's attack accuracy against its task accuracy, and optionally its bounds."""
    for name, curve in rows.groupby("method", sort=False):
        x, y = 100 * curve["accuracy"], 100 * curve["attack"]
        if name == "default" and certificates:
            # The other models' intervals are much the same, and would hide the curves.
            y_errors, x_errors = [
                100 * (curve[f"{c}_high"] - curve[c]) for c in ("attack", "accuracy")
            ]
            axes.errorbar(x, y, y_errors, x_errors, color="black", elinewidth=0.8, capsize=3)
        if name in _SINGLE_POINTS:
            axes.plot(x, y, ls="none", color="black", zorder=3, **_SINGLE_POINTS[str(name)])
            continue
        # The first colour is black, which is reserved for the single points.
        at = order.index(str(name))
        colour = COLOURS[1 + at % (len(COLOURS) - 1)]
        style: dict[str, Any] = {"color": colour, "marker": MARKERS[(1 + at) % len(MARKERS)]}
        axes.plot(x, y, label=name, **style)
        if certificates:
            axes.plot(x, 100 * curve["certified"], ls=":", lw=1, mfc="white", **style)


def _enlarge(axes: Axes, rows: pd.DataFrame) -> None:
    """Zooms to the accuracies around the configured model's, and the lower half of their leaks."""
    best = rows["accuracy"].max()
    for default in rows.loc[rows["method"] == "default", "accuracy"]:
        gap = max(best - default, 0.005)
        rows = rows[rows["accuracy"] >= default - 1.1 * gap]
        axes.set_xlim(100 * (default - 1.2 * gap), 100 * (best + 0.1 * gap))
    least = rows["attack"].min()
    leaks = rows[["attack", "certified"]].to_numpy().ravel()
    top = leaks[leaks <= least + 0.5 * (rows["attack"].max() - least)].max()
    margin = 0.003 + 0.06 * (top - least)
    axes.set_ylim(100 * (least - margin), 100 * (top + margin))


def draw_frontier(data: pd.DataFrame) -> Figure:
    """Draws each task's privacy-utility curves, in full and enlarged with certificates."""
    is_limit = data["method"] == "limit"
    limits, data = data[is_limit], data[~is_limit]
    figure, bands = task_panels(data, 2, (5.2, 4.9))
    order = [name for name in data["method"].unique() if name not in _SINGLE_POINTS]
    for rows, band in bands:
        best, majority = rows["accuracy"].max(), rows["task_majority"].mean()
        useful = rows["accuracy"] >= best - LARGEST_LOSS * abs(best - majority)
        shown = rows[(rows["status"] == "ok") & useful]
        limit = limits[limits["task"] == rows["task"].iloc[0]]
        whole, corner = band.subplots(1, 2)
        for axes, title in ((whole, "All methods"), (corner, "Enlarged, with certificates")):
            draw_references(axes, rows)
            _draw_curves(axes, shown, order, certificates=axes is corner)
            draw_estimated_frontier(axes, limit["accuracy"], limit["attack"])
            finish_axes(axes, "Task accuracy (%)", "Best attack (%)")
            axes.set_title(title)
        if len(shown):
            _enlarge(corner, shown)
        handles, labels = whole.get_legend_handles_labels()
        key = corner.plot([], [], "o:", color="#666666", lw=1, mfc="white")
        band.legend(
            [*handles, *key],
            [*labels, "certificate"],
            loc="outside lower center",
            ncols=5,
            frameon=False,
        )
    return figure


def draw_tradeoff(summary: pd.DataFrame, limits: pd.DataFrame | None = None) -> Figure:
    """Draws each model's attack accuracy against its task accuracy, in one panel per task.

    The figure is as wide as a paper's column. Markers distinguish the methods in greyscale too.
    """
    table = average_seeds(summary[summary["split"] == summary["split"].iloc[0]])
    tasks, methods = table["task"].unique(), list(table["method"].unique())
    height = 2.3 * len(tasks) + 0.17 * math.ceil(len(methods) / 3 + 1.4)
    figure, legend = Figure(figsize=(COLUMN_INCHES, height), layout="constrained"), dict[str, Any]()
    for position, (task, group) in enumerate(table.groupby("task", sort=False), 1):
        axes = figure.add_subplot(len(tasks), 1, position)
        axes.set_title(str(task), size=TEXT_POINTS)
        for method, points in group[group["status"] == "ok"].groupby("method", sort=False):
            x_errors, y_errors = (
                (100 * points[[f"{c}_low", f"{c}_high"]].sub(points[c], axis=0).abs().T).fillna(0)
                for c in ("accuracy", "attack")
            )
            # Once the colours repeat, the markers shift, so that each method keeps its own look.
            cycle, style = divmod(methods.index(method), len(COLOURS))
            x, y, colour = 100 * points["accuracy"], 100 * points["attack"], COLOURS[style]
            axes.errorbar(
                x, y, y_errors, x_errors, "none", ecolor=colour, elinewidth=0.6, alpha=0.7
            )
            marker = MARKERS[(style + 3 * cycle) % len(MARKERS)]
            axes.plot(
                x, y, marker, color=colour, mec="black", mew=0.5, ms=6, label=method, zorder=3
            )
        draw_references(axes, group)
        if limits is not None:
            limit = limits[limits["task"] == task].dropna(subset="attack")
            draw_estimated_frontier(axes, limit["accuracy"], limit["attack"])
        legend |= {str(line.get_label()): line for line in axes.lines}
        score_name = TASKS[group["keeps"].iloc[0]].score_name.capitalize()
        finish_axes(axes, f"{score_name} (%), higher is better", "Attack (%), lower is better")
    options: dict[str, Any] = {
        "ncols": 3,
        "frameon": False,
        "columnspacing": 1,
        "fontsize": TEXT_POINTS - 1,
    }
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", **options)
    for axes in figure.axes:
        axes.tick_params(labelsize=TEXT_POINTS - 1)
        axes.xaxis.label.set_fontsize(TEXT_POINTS)
        axes.yaxis.label.set_fontsize(TEXT_POINTS)
    return figure


def leak_at(curve: pd.DataFrame, accuracy: float, column: str = "strongest") -> float:
    """Returns the curve's least leak at this accuracy or better, or NaN if it never reaches it."""
    points = curve.loc[curve["status"] == "ok", ["accuracy", column]].dropna().to_numpy()
    leak = least_leak(points, accuracy)
    return math.nan if leak is None else float(leak)


def at_equal_accuracy(frontier: pd.DataFrame) -> pd.DataFrame:
    """Returns each curve's leak and certificate at the accuracy of InfoCensor as configured.

    That model's own row is `default`. `bracketed` is false for a curve that always stays more
    accurate, where a strength that was not tried might leak less.
    """
    # Results from version 0.2.0 have only the best attack on the test rows.
    headline = "attack" if "attack" in frontier else "strongest"
    rows = []
    for task, models in frontier.groupby("task", sort=False):
        default = models[(models["method"] == "default") & (models["status"] == "ok")]
        for accuracy, (name, curve) in product(
            default["accuracy"], models.groupby("method", sort=False)
        ):
            working = curve[curve["status"] == "ok"]
            rows.append(
                {
                    "task": task,
                    "method": name,
                    "accuracy": accuracy,
                    "leak": leak_at(curve, accuracy, headline),
                    "certified": leak_at(curve, accuracy, "certified"),
                    "bracketed": bool((working["accuracy"] <= accuracy).any()),
                }
            )
    return pd.DataFrame(
        rows, columns=["task", "method", "accuracy", "leak", "certified", "bracketed"]
    )
