"""Accuracy against leak, a panel for each task."""

import math

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from infocensor.models.task import TASKS
from infocensor.support.plots import (
    COLOURS,
    MARKERS,
    draw_limit,
    draw_references,
    finish_axes,
    render,
)


def tradeoff_figure(summary: pd.DataFrame, limits: pd.DataFrame | None = None) -> bytes:
    runs = summary[summary["split"] == summary["split"].iloc[0]]
    tasks, methods = runs["task"].unique(), list(runs["method"].unique())
    columns = min(2, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(4.6 * columns + 2.2, 3.7 * rows), layout="constrained")
    legend: dict[str, Line2D] = {}
    for position, (task, group) in enumerate(runs.groupby("task", sort=False), 1):
        axes = figure.add_subplot(rows, columns, position, title=str(task))
        draw_references(axes, group)
        for method, points in group[group["status"] == "ok"].groupby("method", sort=False):
            x, y = 100 * points["accuracy"], 100 * points["attack"]
            turn, style = divmod(methods.index(method), len(COLOURS))
            marker = MARKERS[(style + 3 * turn) % len(MARKERS)]
            axes.plot(x, y, marker, color=COLOURS[style], ms=8, label=method)
        if limits is not None:
            limit = limits[limits["task"] == task]
            draw_limit(axes, limit["accuracy"], limit["attack"])
        legend |= {str(line.get_label()): line for line in axes.lines}
        use = TASKS[group["keeps"].iloc[0]].score_name.capitalize()
        finish_axes(axes, f"{use} (%), higher is better", "Best attack (%), lower is better")
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    return render(figure)
