"""Figures 3 and 4: what the released vectors look like."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from infocensor.jobs.ledger import Ledger
from infocensor.support.plots import COLOURS, MARKERS, finish_axes, task_panels
from infocensor.support.text import percent, printable

LEGEND_CLASSES = 20


def _measurements(ledger: Ledger, columns: list[str]) -> pd.DataFrame:
    """Returns the lists that the first seed's `measure` jobs computed, with a row per element.

    A model with no measurements, such as a diverged one, gets one row with NaN in `columns`.
    """
    parts = []
    for entry in ledger.entries:
        if entry.seed == ledger.entries[0].seed:
            origin = {"task": entry.task, "method": entry.method, "seed": entry.seed}
            origin |= {"published_data": entry.published_data, "model_job": entry.model}
            origin["status"] = ledger.results[entry.encoding].summary["status"]
            summary = ledger.results[str(entry.measure)].summary
            if not summary:
                summary = {name: [np.nan] for name in columns}
            parts.append(pd.DataFrame(origin | summary))
    return pd.concat(parts, ignore_index=True)


def projection_data(ledger: Ledger) -> pd.DataFrame:
    """Returns Figure 3's data: each point's t-SNE coordinates, attribute and task label."""
    endings = ("", "_code", "_neighbours", "_majority")
    labels = [name + ending for name in ("attribute", "label") for ending in endings]
    return _measurements(ledger, ["x", "y", *labels])


def histogram_data(ledger: Ledger) -> pd.DataFrame:
    """Returns Figure 4's data: a histogram of each model's representation elements."""
    return _measurements(ledger, ["value", "density", "low", "high"])


def _title(method: object, rows: pd.DataFrame) -> str:
    status = rows["status"].iloc[0]
    return str(method) if status == "ok" else f"{method}: {status.upper()}"


def _class_styles(rows: pd.DataFrame, column: str) -> dict[str, Line2D]:
    """Returns a colour and marker for each class of `column`.

    A few classes get distinct colours. Many get a colour ramp, in their order.
    """
    names = rows.dropna(subset="x").sort_values(f"{column}_code")[column].unique()
    few = [COLOURS[at] for at in (5, 1, 3, 0, 6)]
    ramp = colormaps["viridis"](np.linspace(0, 0.95, len(names)))
    colours = few if len(names) <= len(few) else ramp
    return {
        name: Line2D([], [], ls="none", color=colours[at], marker=MARKERS[at % len(MARKERS)])
        for at, name in enumerate(names)
    }


def _scatter(axes: Axes, points: pd.DataFrame, column: str, styles: dict[str, Line2D]) -> None:
    """Draws one model's t-SNE points, coloured by `column`."""
    # The points are drawn in interleaved slices, so that no class covers all the others.
    for _, part in points.groupby(np.arange(len(points)) % 6):
        for name, members in part.groupby(column):
            style = styles[str(name)]
            colour, marker = style.get_color(), style.get_marker()
            axes.plot(
                members["x"], members["y"], ls="none", color=colour, marker=marker, ms=2.6, mew=0
            )
    votes, majority = (points[f"{column}_{part}"].iloc[0] for part in ("neighbours", "majority"))
    x_label = f"t-SNE 1\nvote {percent(votes, 0)}%, majority {percent(majority, 0)}%"
    axes.set(xticks=[], yticks=[], xlabel=x_label, ylabel="t-SNE 2")


def draw_projections(data: pd.DataFrame) -> Figure:
    """Draws Figure 3: each method's t-SNE plot, coloured by attribute and by task label."""
    methods = data["method"].nunique()
    figure, bands = task_panels(data, methods + 1, (2.05, 2.6), rows=2)
    for rows, band in bands:
        grid = band.subplots(2, methods + 1, width_ratios=[1] * methods + [0.6])
        for column, title, axes_row in zip(
            ("attribute", "label"), ("Attribute", "Task label"), grid, strict=True
        ):
            styles = _class_styles(rows, column)
            for (method, points), axes in zip(
                rows.groupby("method", sort=False), axes_row, strict=False
            ):
                _scatter(axes, points, column, styles)
                axes.set_title(_title(method, points))
            shown = dict(list(styles.items())[:LEGEND_CLASSES])
            # In matplotlib a dollar sign starts math text, and a leading underscore hides an entry.
            names = [" " + printable(name)[:12].replace("$", r"\$") for name in shown]
            axes_row[-1].axis("off")
            axes_row[-1].legend(
                shown.values(),
                names,
                title=title,
                loc="center",
                frameon=False,
                labelspacing=0.15,
                ncols=2 if len(shown) > 10 else 1,
                fontsize=7 if len(shown) > 10 else 10,
                handletextpad=0,
            )
    return figure


def draw_histograms(data: pd.DataFrame) -> Figure:
    """Draws Figure 4: the distribution of each method's representation elements."""
    figure, bands = task_panels(data, data["method"].nunique(), (2.3, 2.5))
    for rows, band in bands:
        models = rows.groupby("method", sort=False)
        axes_row = band.subplots(1, len(models), squeeze=False, sharex=True)[0]
        for (method, bins), axes in zip(models, axes_row, strict=True):
            axes.fill_between(bins["value"], bins["density"], step="mid", color=COLOURS[5])
            low, high = bins[["low", "high"]].iloc[0]
            axes.set_title(f"{_title(method, bins)}\n{low:.3g} to {high:.3g}")
            axes.set_ylim(0, None)
            finish_axes(axes, "Element of z", "Density" if axes is axes_row[0] else "")
    return figure
