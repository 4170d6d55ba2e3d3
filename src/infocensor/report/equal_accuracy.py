"""Comparing the curves of the frontier at one accuracy."""

import math
from itertools import product

import pandas as pd

from infocensor.leakage.frontier import least_leak


def leak_at(curve: pd.DataFrame, accuracy: float, column: str = "strongest") -> float:
    """NaN if the curve never reaches this accuracy."""
    points = curve.loc[curve["status"] == "ok", ["accuracy", column]].dropna().to_numpy()
    leak = least_leak(points, accuracy)
    return math.nan if leak is None else float(leak)


def at_equal_accuracy(frontier: pd.DataFrame) -> pd.DataFrame:
    """Each curve at the accuracy of InfoCensor as configured, whose own row is `default`."""
    # The data of 0.2.0 has only the best attack on the scored rows.
    rows, headline = [], "attack" if "attack" in frontier else "strongest"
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
                    # Otherwise the curve stays more accurate, and a stronger setting may leak less.
                    "bracketed": bool((working["accuracy"] <= accuracy).any()),
                }
            )
    return pd.DataFrame(
        rows, columns=["task", "method", "accuracy", "leak", "certified", "bracketed"]
    )
