"""Comparing the curves of the frontier at one accuracy."""

import math
from itertools import product

import pandas as pd


def leak_at(curve: pd.DataFrame, accuracy: float, column: str = "strongest") -> float:
    """The least leak that the curve offers at this accuracy or better; NaN if it offers none.

    Between two models it is read off the straight line, which is what sending each record through
    one of the two at random would give.
    """
    points = curve.loc[curve["status"] == "ok", ["accuracy", column]].dropna().to_numpy()
    above, below = points[points[:, 0] >= accuracy], points[points[:, 0] < accuracy]
    between = [
        low[1] + (high[1] - low[1]) * (accuracy - low[0]) / (high[0] - low[0])
        for low, high in product(below, above)
    ]
    return float(min([*above[:, 1], *between], default=math.nan))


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
