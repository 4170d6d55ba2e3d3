"""Figures 5 and 6: the two mutual information terms against what the paper says they bound."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from infocensor.jobs.ledger import Ledger
from infocensor.leakage.information import accuracy_bound
from infocensor.report.summary import summary_frame
from infocensor.support.plots import COLOURS, draw_references, finish_axes, task_panels
from infocensor.support.statistics import wilson_interval

_COLUMNS = [
    *("task", "seed", "variant", "status", "accuracy", "strongest", "mi_prediction", "avg_spd"),
    *("majority", "scored_groups", "recipe", "published_data", "data_sha256", "model_job"),
]
_POINT_STYLE: dict[str, Any] = {
    "color": COLOURS[5],
    "marker": "o",
    "ms": 5,
    "ls": "none",
    "label": "InfoCensor models",
}


def measured_models(ledger: Ledger) -> pd.DataFrame:
    """Returns a row per distinct model, with the metrics from its `measure` job."""
    measured = pd.DataFrame(ledger.results[str(e.measure)].summary for e in ledger.entries)
    return summary_frame(ledger)[_COLUMNS].join(measured).drop_duplicates(["task", "model_job"])


def information_data(ledger: Ledger) -> pd.DataFrame:
    """Returns Figure 5's data: each model's I(z;s), and the attack accuracy that this allows.

    The bound is that of Theorems 4.1 and 4.2, in its form for a non-uniform prior.
    """
    data = measured_models(ledger)
    if "information" not in data:
        return data
    terms = data.dropna(subset="information")[["information", "classes", "entropy"]]
    bounds = {at: accuracy_bound(i, int(k), h) for at, i, k, h in terms.itertuples()}
    return data.assign(accuracy_bound=pd.Series(bounds))


def draw_information(data: pd.DataFrame) -> Figure:
    """Draws Figure 5: attack accuracy against I(z;s), with the bound of Theorem 4.1 or 4.2."""
    figure, bands = task_panels(data, 2, (4.6, 3.8))
    for rows, band in bands:
        rows = rows[rows["status"] == "ok"]
        if rows.empty:
            continue
        classes, entropy = int(rows["classes"].iloc[0]), rows["entropy"].iloc[0]
        theorem = "Theorem 4.2" if classes == 2 else "Theorem 4.1"
        bounded, enlarged = band.subplots(1, 2)
        x, y = rows["information"], 100 * rows["strongest"]
        intervals = list(map(wilson_interval, rows["strongest"], rows["scored_groups"]))
        y_bars = np.abs(100 * np.array(intervals).T - y.to_numpy())
        for axes in (bounded, enlarged):
            axes.errorbar(x, y, y_bars, 1.96 * rows["standard_error"], elinewidth=1, **_POINT_STYLE)
            finish_axes(axes, "Monte Carlo I(z;s) (nats)", "Attack accuracy (%)")
        information = np.linspace(0, max(1e-3, 1.15 * rows["information"].max()), 200)
        for prior, name, line in ((None, "uniform", "--"), (entropy, "non-uniform", "-")):
            curve = [100 * accuracy_bound(value, classes, prior) for value in information]
            colour = COLOURS[4 if prior else 0]
            bounded.plot(information, curve, line, color=colour, label=f"{theorem}, {name}")
        draw_references(bounded, rows, ["majority"])
        bounded.set_title("With the paper's bounds")
        enlarged.set_title("The models alone")
        handles, labels = bounded.get_legend_handles_labels()
        band.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    return figure


def draw_disparity(data: pd.DataFrame) -> Figure:
    """Draws Figure 6: demographic disparity against I(ŷ;s), with the bound of Theorem 4.4."""
    figure, bands = task_panels(data, 2, (4.6, 3.4))
    for rows, band in bands:
        average, largest = band.subplots(1, 2)
        finish_axes(average, "I(ŷ;s) (nats)", "Average SPD")
        finish_axes(largest, "I(ŷ;s) (nats)", "Largest Σ|p(ŷ|s) − p(ŷ)| of a group")
        rows = (
            rows[rows["status"] == "ok"].dropna(subset="mi_prediction").sort_values("mi_prediction")
        )
        if rows.empty:
            note = "No model works, or the attribute\nfixes the task label."
            average.text(0.5, 0.5, note, ha="center", transform=average.transAxes)
            continue
        average.plot(rows["mi_prediction"], rows["avg_spd"], **_POINT_STYLE)
        largest.plot(rows["mi_prediction"], rows["largest_disparity"], **_POINT_STYLE)
        bound = {"color": COLOURS[4], "marker": "_", "label": "Theorem 4.4: √(2|S| I(ŷ;s))"}
        largest.plot(rows["mi_prediction"], rows["disparity_bound"], **bound)
        largest.set_ylim(0, None)
        band.legend(loc="outside lower center", ncols=2, frameon=False, handles=[*largest.lines])
    return figure
