"""The estimated limit of each task: no method should lie below and to the right of it."""

import pandas as pd

from infocensor.jobs.ledger import Ledger

COLUMNS = ["task", "lambda", "accuracy", "attack", "certified"]


def limit_frame(ledger: Ledger) -> pd.DataFrame:
    """The mean over seeds. It is empty if the run has neither `prediction` nor `tilted`."""
    tasks = {entry.measure: entry.task for entry in ledger.entries if entry.measure}
    points = [
        {"task": task} | point
        for key, task in tasks.items()
        for point in ledger.results[key].summary.get("limit", ())
    ]
    frame = pd.DataFrame(points, columns=COLUMNS)
    return frame.groupby(["task", "lambda"], sort=False, as_index=False).mean()
