"""The style that all plots share, and the rendering of plots and HTML pages."""

import io
import warnings
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers differ too.
COLOURS = ("#000000", "#E69F00", "#56B4E9", "#009E73", "#D55E00", "#0072B2", "#CC79A7", "#999999")
MARKERS = "os^vDPXh"
REFERENCES = {
    "raw_input": ("raw input", "-."),
    "label_only": ("task label alone", "--"),
    "majority": ("majority class", ":"),
}


def finish_axes(axes: Axes, x_label: str, y_label: str) -> None:
    """Labels the axes and applies the shared style."""
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)


def render(figure: Figure, kind: Literal["png", "pdf"] = "png") -> bytes:
    """Returns the figure as the bytes of a PNG or PDF file."""
    image = io.BytesIO()
    # Embed TrueType fonts, because publishers reject matplotlib's default Type 3 fonts.
    with warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        # A user's name for a column may be in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        metadata = {"Software" if kind == "png" else "CreationDate": None}
        dpi = max(130, round(650 / figure.get_figwidth()))
        figure.savefig(image, format=kind, dpi=dpi, metadata=metadata)
    return image.getvalue()


def figure_files(name: str, figure: Figure) -> dict[str, bytes]:
    """Returns the figure's PNG and PDF files, by file name."""
    return {f"{name}.png": render(figure), f"{name}.pdf": render(figure, "pdf")}


def task_panels(
    data: pd.DataFrame, columns: int, size: tuple[float, float], rows: int = 1
) -> tuple[Figure, list[tuple[pd.DataFrame, SubFigure]]]:
    """Returns a figure with a titled subfigure for each task, and each task's data and subfigure.

    A subfigure has space for `rows` by `columns` panels of `size` inches.
    """
    tasks = list(data.groupby("task", sort=False))
    height = (size[1] * rows + 0.4) * len(tasks)
    figure = Figure(figsize=(size[0] * columns, height), layout="constrained")
    bands = figure.subfigures(len(tasks), 1, squeeze=False)[:, 0]
    for (task, task_rows), band in zip(tasks, bands, strict=True):
        generated = "" if task_rows["published_data"].all() else " (not a published dataset)"
        band.suptitle(f"{task}{generated}", fontweight="bold")
    return figure, [(task_rows, band) for (_, task_rows), band in zip(tasks, bands, strict=True)]


def draw_references(axes: Axes, runs: pd.DataFrame, columns: Iterable[str] = REFERENCES) -> None:
    """Draws a line for each reference attack: on the raw input, on the label, and on nothing."""
    for column in columns:
        label, line = REFERENCES[column]
        axes.axhline(100 * runs[column].mean(), color="#666666", ls=line, lw=1, label=label)


def draw_estimated_frontier(axes: Axes, accuracy: Iterable[float], leak: Iterable[float]) -> None:
    """Draws the estimated privacy-utility frontier behind the models' points.

    Call it after they are drawn: it keeps their left axis limit, and only extends the right one.
    """
    if points := sorted(zip(accuracy, leak, strict=True)):
        low, high = axes.get_xlim()
        x, y = 100 * np.array(points).T
        axes.plot(x, y, color=COLOURS[7], lw=4, alpha=0.6, zorder=1, label="estimated frontier")
        axes.set_xlim(low, max(high, x[-1] + 0.03 * (high - low)))
