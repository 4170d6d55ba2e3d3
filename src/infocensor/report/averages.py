"""Means over seeds, each with its 95% interval."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from infocensor.support.intervals import mean_interval, wilson_interval

IDENTITY = ["task", "method", "variant"]
FIGURES = ("accuracy", "basic", "decensor", "attack", "certified", "mi_prediction", "avg_spd")
# The number of independent rows behind each accuracy.
_ROWS = {"accuracy": "test_groups"} | dict.fromkeys((*FIGURES[1:4], "strongest"), "scored_groups")
_REFERENCES = ("majority", "label_only", "raw_input", "task_majority", "refuted_certificate")
_ORIGIN = ("recipe", "schedule", "profile", "data_rows", "published_data", "data_sha256", "keeps")


def _interval(runs: pd.DataFrame, column: str) -> tuple[float, float]:
    if len(runs) > 1 or column not in _ROWS:
        return mean_interval(runs[column].tolist())
    rate, rows = runs[column].iloc[0], runs[_ROWS[column]].iloc[0]
    return (math.nan, math.nan) if math.isnan(rate + rows) else wilson_interval(rate, rows)


def _average(runs: pd.DataFrame, also: Sequence[str]) -> dict[str, Any]:
    failed = runs.loc[runs["status"] != "ok", "status"]
    row: dict[str, Any] = dict(runs[IDENTITY].iloc[0]) | {
        "seeds": len(runs),
        "status": failed.iloc[0] if len(failed) else "ok",
        "failed_seeds": len(failed),
    }
    for column in (*FIGURES, "strongest"):
        # A broken model leaks little, and must not be read as a good defence.
        shown = column == "accuracy" or failed.empty
        row[column] = runs[column].mean(skipna=False) if shown else math.nan
        low, high = _interval(runs, column) if shown else (math.nan, math.nan)
        row |= {f"{column}_low": low, f"{column}_high": high}
    row |= {name: runs[name].mean() for name in (*_REFERENCES, *also)}
    return row | dict(runs[list(_ORIGIN)].iloc[0]) | {"model_jobs": " ".join(runs["model_job"])}


def average_seeds(summary: pd.DataFrame, also: Sequence[str] = ()) -> pd.DataFrame:
    """A row per model of one split. `also` names more columns to average.

    With several seeds the interval is Student's, over the seeds. With one it is Wilson's, over
    the scored rows, which leaves out the variation of training.
    """
    groups = summary.groupby(IDENTITY, sort=False)
    return pd.DataFrame(_average(runs, also) for _, runs in groups)
