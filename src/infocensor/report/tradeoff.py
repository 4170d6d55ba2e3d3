"""Accuracy against leak, a panel for each task."""

import math

import pandas as pd
from matplotlib.figure import Figure

from infocensor.report.style import COLOURS, MARKERS, finish_axes, render


def tradeoff_figure(summary: pd.DataFrame) -> bytes:
    runs = summary[summary["split"] == summary["split"].iloc[0]]
    tasks, methods = runs["task"].unique(), list(runs["method"].unique())
    columns = min(2, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(4.6 * columns + 2.2, 3.7 * rows), layout="constrained")
    legend = {}
    for position, (task, group) in enumerate(runs.groupby("task", sort=False), 1):
        axes = figure.add_subplot(rows, columns, position, title=str(task))
        for column, label, line in (
            ("raw_input", "raw input", "-."),
            ("label_only", "task label alone", "--"),
            ("majority", "majority class", ":"),
        ):
            legend[label] = axes.axhline(100 * group[column].mean(), color="#666666", ls=line, lw=1)
        for method, points in group[group["status"] == "ok"].groupby("method", sort=False):
            style = methods.index(method) % len(COLOURS)
            legend[str(method)] = axes.plot(
                100 * points["accuracy"],
                100 * points["strongest"],
                MARKERS[style],
                color=COLOURS[style],
                markersize=8,
            )[0]
        finish_axes(
            axes, "Task accuracy (%), higher is better", "Strongest attack (%), lower is better"
        )
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    return render(figure)
