"""The estimated limit of each task: no method should lie below and to the right of it."""

import pandas as pd

from infocensor.jobs.ledger import Ledger

_POINT, _FIGURES = ["task", "lambda"], ["accuracy", "attack", "certified"]


def limit_frame(ledger: Ledger) -> pd.DataFrame:
    """The mean over seeds. It is empty if the run has neither `prediction` nor `tilted`."""
    # Several models share one classifier, and any of them holds it.
    holders = {entry.measure: entry for entry in ledger.entries if entry.measure}
    points = [
        {"task": entry.task, "model_jobs": entry.model} | point
        for key, entry in holders.items()
        for point in ledger.results[key].summary.get("limit", ())
    ]
    frame = pd.DataFrame(points, columns=[*_POINT, *_FIGURES, "model_jobs"])
    merged = dict.fromkeys(_FIGURES, "mean") | {"model_jobs": " ".join}
    return frame.groupby(_POINT, sort=False, as_index=False).agg(merged)
