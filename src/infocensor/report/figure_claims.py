"""The claims that the paper makes about its figures, and the rule that decides each."""

import pandas as pd

from infocensor.report.claims import (
    LEARNED,
    MARGIN,
    Check,
    Claim,
    Finding,
    ModelFailedError,
    NotRunError,
    working_models,
)
from infocensor.report.figures.frontier import at_equal_accuracy
from infocensor.support.text import percent

STRONG_CORRELATION = 0.7
# One percentage point of accuracy.
SMALL_CHANGE = 0.01


def _mixes_attribute(rows: pd.DataFrame) -> Finding:
    models = working_models(rows, "infocensor", "standard")
    attribute, label = models["attribute_neighbours"], models["label_neighbours"]
    majority = models["label_majority"]["standard"]
    keeps_task = label["infocensor"] - majority >= (label["standard"] - majority) / 2
    return Finding(
        attribute["infocensor"] < attribute["standard"] - MARGIN and keeps_task,
        f"attribute {percent(attribute['infocensor'])}% against {percent(attribute['standard'])}%, "
        f"task {percent(label['infocensor'])}% against {percent(label['standard'])}%",
    )


def _spreads_widest(rows: pd.DataFrame) -> Finding:
    models = working_models(rows, *dict.fromkeys(["infocensor", "standard", *rows["method"]]))
    ranges = models["high"] - models["low"]
    ours, others = ranges["infocensor"], ranges.drop("infocensor").max()
    return Finding(ours >= 2 * others, f"{ours:.3g} wide against {others:.3g}")


def _measured(rows: pd.DataFrame, columns: list[str], minimum: int) -> pd.DataFrame:
    """Returns these metrics of the models that trained successfully.

    With fewer than `minimum` such models it raises: ModelFailedError if too many collapsed or
    diverged, and otherwise NotRunError.
    """
    usable = rows[rows["status"] == "ok"]
    if len(rows) >= minimum and len(usable) < minimum:
        raise ModelFailedError
    if not set(columns) <= set(usable):
        raise NotRunError
    usable = usable[columns].dropna()
    if len(usable) < minimum:
        raise NotRunError
    return usable


def _correlated(first: str, second: str) -> Check:
    """Returns a check that two metrics have a strong Spearman correlation across models."""

    def check(rows: pd.DataFrame) -> Finding:
        measured = _measured(rows, [first, second], minimum=4)
        correlation = measured.corr("spearman")[first][second]
        return Finding(
            correlation >= STRONG_CORRELATION, f"{correlation:.2f} over {len(measured)} models"
        )

    return check


def _within_bound(value: str, bound: str) -> Check:
    """Returns a check that no model's `value` exceeds its `bound`."""

    def check(rows: pd.DataFrame) -> Finding:
        measured = _measured(rows, [value, bound], minimum=1)
        slack = measured[bound] - measured[value]
        evidence = f"{(slack >= 0).sum()} of {len(measured)} models, least slack {slack.min():.2g}"
        return Finding(bool((slack >= 0).all()), evidence)

    return check


def _curve_ends(rows: pd.DataFrame, curve: str, column: str) -> tuple[float, float, str]:
    """Returns the metric at a curve's smallest and largest swept value, and both as text.

    Collapsed and diverged models are left out.
    """
    points = rows[rows["method"] == curve].sort_values("value")
    (start, first), (end, last) = _measured(points, ["value", column], minimum=2).to_numpy()[
        [0, -1]
    ]
    shown = [f"{v:.2g}" if column == "mi_prediction" else f"{percent(v)}%" for v in (first, last)]
    return first, last, f"{shown[0]} at {start:g} to {shown[1]} at {end:g}"


def _trend(curve: str, sign: int, **columns: str) -> Check:
    """Returns a check that each metric rises (`sign` 1) or falls (-1) along the curve.

    `columns` maps each metric's name in the evidence to its column.
    """

    def check(rows: pd.DataFrame) -> Finding:
        ends = {name: _curve_ends(rows, curve, column) for name, column in columns.items()}
        minimum = 0 if "mi_prediction" in columns.values() else SMALL_CHANGE / 2
        return Finding(
            all(sign * (last - first) > minimum for first, last, _ in ends.values()),
            "; ".join(f"{name} {text}" for name, (_, _, text) in ends.items()),
        )

    return check


def _budget_helps_only_against_standard(rows: pd.DataFrame) -> Finding:
    standard, ours = (_curve_ends(rows, name, "strongest") for name in ("standard", "infocensor"))
    standard_gain, our_gain = standard[1] - standard[0], ours[1] - ours[0]
    return Finding(
        standard_gain >= SMALL_CHANGE and our_gain < SMALL_CHANGE,
        f"standard {standard[2]}; InfoCensor {ours[2]}",
    )


def _wins_at_equal_accuracy(rows: pd.DataFrame) -> Finding:
    """Checks that InfoCensor leaks less than each learned baseline at the same task accuracy."""
    working_models(rows, "default")  # Raises if that model is missing or failed.
    equal = at_equal_accuracy(rows).set_index("method")
    baselines = equal.loc[rows.loc[rows["swept_method"].isin(LEARNED), "method"].unique()]
    ours = equal["leak"]["default"]
    beaten = (baselines["leak"] < ours + MARGIN).any()
    # A curve that stays more accurate might leak less at a strength that was not tried.
    if not (beaten or baselines["bracketed"].any()):
        raise NotRunError
    evidence = [
        f"{name} {percent(leak)}%" if bracketed else f"{name} not swept far enough"
        for name, leak, bracketed in baselines[["leak", "bracketed"]].itertuples()
    ]
    return Finding(not beaten, ", ".join([f"InfoCensor {percent(ours)}%", *evidence]))


FIGURE_CLAIMS = (
    Claim(
        "frontier",
        "InfoCensor's lead is not just bought with accuracy",
        "Each learned baseline that was swept down to its accuracy leaks at least 2 points more "
        "there. Not a claim of the paper.",
        _wins_at_equal_accuracy,
    ),
    Claim(
        "figure3",
        "Its representations mix the attribute's classes, and keep the task's apart",
        "Neighbours in the t-SNE plane guess the attribute more than 2 points worse than for "
        "standard training, and keep half of its gain over the majority class on the task.",
        _mixes_attribute,
    ),
    Claim(
        "figure4",
        "Its elements spread over a much wider range",
        "The range is at least twice that of every other method.",
        _spreads_widest,
    ),
    Claim(
        "figure5",
        "The attack falls with I(z;s)",
        "Their rank correlation is 0.7 or more.",
        _correlated("information", "strongest"),
    ),
    Claim(
        "figure5",
        "Theorems 4.1 and 4.2 bound the attack",
        "No attack is over the non-uniform bound at the estimated I(z;s).",
        _within_bound("strongest", "accuracy_bound"),
    ),
    Claim(
        "figure6",
        "Average SPD rises with I(ŷ;s)",
        "Their rank correlation is 0.7 or more.",
        _correlated("mi_prediction", "avg_spd"),
    ),
    Claim(
        "figure6",
        "Theorem 4.4 bounds the disparity",
        "No group's disparity is over the bound. It follows from Pinsker's inequality, so this "
        "tests our arithmetic and shows the slack.",
        _within_bound("largest_disparity", "disparity_bound"),
    ),
    Claim(
        "figure7",
        "A larger λ lowers accuracy and the attack",
        "Both are over half a point lower at the largest λ than at the smallest.",
        _trend("vary_lambda", -1, accuracy="accuracy", attack="strongest"),
    ),
    Claim(
        "figure7",
        "A larger κ lowers I(ŷ;s)",
        "It is lower at the largest κ than at the smallest.",
        _trend("vary_kappa", -1, information="mi_prediction"),
    ),
    Claim(
        "figure8",
        "Accuracy and the attack both rise with the dimension",
        "Both are over half a point higher at the largest dimension than at the smallest.",
        _trend("infocensor", 1, accuracy="accuracy", attack="strongest"),
    ),
    Claim(
        "figure9",
        "More rows help the attacker against standard training, but not against InfoCensor",
        "From the least budget to the greatest, the attack on standard gains a point, and that "
        "on InfoCensor does not.",
        _budget_helps_only_against_standard,
    ),
)
