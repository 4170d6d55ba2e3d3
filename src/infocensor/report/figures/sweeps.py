"""Figures 7 to 9: accuracy and leakage as one hyperparameter varies."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from infocensor.jobs.ledger import Ledger
from infocensor.report.summary import average_seeds, summary_frame
from infocensor.support.plots import COLOURS, draw_references, finish_axes, task_panels

_LABELS = {
    "accuracy": "Task accuracy (%)",
    "strongest": "Attack accuracy (%)",
    "mi_prediction": "I(ŷ;s) (nats)",
}
_PANEL = (3.4, 2.7)


def sweep_data(ledger: Ledger) -> pd.DataFrame:
    """Returns a row per model, with its curve's name as `method` and the swept value as `value`."""
    values = [next(iter(entry.variant.values()), float("nan")) for entry in ledger.entries]
    trained = {e.method: ledger.results[e.model].job.get("method") for e in ledger.entries}
    data = average_seeds(summary_frame(ledger).assign(value=values), also=["value"])
    return data.assign(swept_method=data["method"].map(trained))


def _curve(axes: Axes, rows: pd.DataFrame, column: str, x_label: str, colour: int = 5) -> None:
    """Draws the metric `column` against the swept value, with 95% intervals.

    The values are spaced evenly, since they grow geometrically and may include zero.
    """
    scale = 1 if column == "mi_prediction" else 100
    positions = range(len(rows))
    heights = scale * rows[column].where(rows["status"] == "ok")
    bounds = scale * rows[[f"{column}_low", f"{column}_high"]]
    bars = bounds.sub(heights, axis=0).abs().to_numpy().T
    label = rows["method"].iloc[0]
    style: dict[str, Any] = {"color": COLOURS[colour], "marker": "o" if colour else "s"}
    axes.errorbar(positions, heights, bars, capsize=3, label=label, **style)
    pairs = zip(rows["value"], rows["status"], strict=True)
    axes.set_xticks(positions, [f"{v:g}" + ("" if s == "ok" else f"\n{s}") for v, s in pairs])
    axes.set_xlim(-0.4, len(rows) - 0.6)
    finish_axes(axes, x_label, _LABELS[column])


def draw_weights(data: pd.DataFrame) -> Figure:
    """Draws Figure 7: task accuracy, attack accuracy and I(ŷ;s) against the weights λ and κ."""
    figure, bands = task_panels(data, len(_LABELS), _PANEL, rows=data["method"].nunique())
    for rows, band in bands:
        curves = rows.groupby("method", sort=False)
        # I(ŷ;s) is not measured where the attribute determines the target.
        columns = [c for c in _LABELS if c != "mi_prediction" or rows[c].notna().any()]
        grid = band.subplots(len(curves), len(columns), squeeze=False, sharey="col")
        for (name, curve), axes_row in zip(curves, grid, strict=True):
            weight = (
                "κ, the weight of I(ŷ;s)" if name == "vary_kappa" else "λ, the weight of I(z;s)"
            )
            for column, axes in zip(columns, axes_row, strict=True):
                _curve(axes, curve, column, weight)
    return figure


def draw_dimensions(data: pd.DataFrame) -> Figure:
    """Draws Figure 8: task and attack accuracy against the representation's dimension."""
    figure, bands = task_panels(data, 2, (4.6, 3.0))
    for rows, band in bands:
        for column, axes in zip(("accuracy", "strongest"), band.subplots(1, 2), strict=True):
            _curve(axes, rows, column, "Dimension of z")
    return figure


def draw_budgets(data: pd.DataFrame) -> Figure:
    """Draws Figure 9: attack accuracy against the share of its training rows the attacker gets."""
    figure, bands = task_panels(data, 1, (8.0, 3.4))
    for rows, band in bands:
        axes = band.subplots()
        for colour, (_, curve) in zip((0, 5), rows.groupby("method", sort=False), strict=True):
            _curve(axes, curve, "strongest", "Share of the attacker's rows", colour)
        draw_references(axes, rows, ("label_only", "majority"))
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure
