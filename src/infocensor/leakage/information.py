"""Mutual information between an attribute and a release or a prediction, and fairness metrics.

Information is in nats. With an estimate in place of the true I(z;s), the paper's bounds on an
attacker certify nothing.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infocensor.data.dataset import Labels
from infocensor.leakage.certificate import Mixture, observe


class Information(NamedTuple):
    """A Monte Carlo estimate of I(z;s)."""

    information: float
    standard_error: float
    # H(s) and |S| of the rows that it was measured on.
    entropy: float
    classes: int


def monte_carlo_information(
    mean: Tensor, scale: Tensor, sensitive: Tensor, *, draws: int, seed: int
) -> Information:
    """Estimates I(z;s) when z comes from a random one of these rows (the paper's section 5.4).

    It is the mean KL(p(s|z) ‖ p(s)) over draws of z. As σ shrinks until the rows no longer overlap,
    it rises to H(s), whatever an attacker could learn about new rows.
    """
    _, codes, counts = sensitive.unique(return_inverse=True, return_counts=True)
    prior, rng = counts.double() / len(codes), np.random.default_rng(seed)
    rows = torch.from_numpy(rng.integers(len(codes), size=draws))
    posterior = Mixture(mean, scale, codes, len(prior)).posteriors(
        observe(mean[rows], scale[rows], 1, rng)
    )
    divergences = torch.xlogy(posterior, posterior / prior).sum(1)
    entropy = float(-torch.xlogy(prior, prior).sum())
    return Information(
        float(divergences.mean()), float(divergences.std()) / math.sqrt(draws), entropy, len(prior)
    )


def accuracy_bound(information: float, classes: int, entropy: float | None = None) -> float:
    """Returns the paper's upper bound on an attacker's accuracy, given I(z;s).

    That is Theorem 4.2 for two classes, and Theorem 4.1 for more. They assume a uniform prior.
    Given the `entropy` H(s), their forms for any prior are used.
    """
    if classes < 2:
        return 1.0
    remaining = max(0.0, (math.log(classes) if entropy is None else entropy) - information)
    if classes == 2:
        return (1 + math.sqrt(max(0.0, 1 - (remaining / math.log(2)) ** 2))) / 2
    return min(1.0, 1 - (remaining - math.log(2)) / math.log(classes))


def _counts(predictions: Tensor, sensitive: Tensor) -> Tensor:
    """Returns the contingency table of the groups that are present by the predicted classes."""
    _, groups = sensitive.unique(return_inverse=True)
    classes = int(predictions.max()) + 1
    cells = (int(groups.max()) + 1) * classes
    return (
        torch.bincount(groups * classes + predictions, minlength=cells).view(-1, classes).double()
    )


def prediction_information(predictions: Tensor, sensitive: Tensor) -> float:
    """Returns I(ŷ;s), the unweighted mean over groups of KL(p(ŷ|s) ‖ p(ŷ)) (the paper's Eq. 3)."""
    counts = _counts(predictions, sensitive)
    conditional, overall = counts / counts.sum(1, keepdim=True), counts.sum(0) / counts.sum()
    divergence = torch.xlogy(conditional, conditional) - torch.xlogy(conditional, overall)
    return float(divergence.sum(1).mean())


def largest_disparity(predictions: Tensor, sensitive: Tensor) -> tuple[float, float]:
    """Returns both sides of Theorem 4.4: the largest Σ|p(ŷ|s) − p(ŷ)|, and √(2|S| I(ŷ;s))."""
    counts = _counts(predictions, sensitive)
    differences = counts / counts.sum(1, keepdim=True) - counts.sum(0) / counts.sum()
    information = max(0.0, prediction_information(predictions, sensitive))
    return float(differences.abs().sum(1).max()), (2 * len(counts) * information) ** 0.5


def average_spd(predictions: Tensor, sensitive: Tensor, classes: int) -> float:
    """Returns the average statistical parity difference (SPD).

    That is the mean of |p(ŷ=c|s) − p(ŷ=c|s′)| over all pairs of groups and all `classes`.
    """
    counts = _counts(predictions, sensitive)
    if len(counts) < 2:
        return 0.0
    return float(torch.pdist(counts / counts.sum(1, keepdim=True), p=1).mean() / classes)


def fairness_metrics(
    predictions: Tensor, sensitive: Labels, rows: Tensor, classes: int
) -> dict[str, float]:
    """Returns the fairness metrics of predicted classes: I(ŷ;s) and the average SPD.

    The result is empty if the rows hold only one group, since every disparity would then be zero.
    """
    codes = sensitive.codes[rows]
    if len(codes.unique()) < 2:
        return {}
    return {
        "mi_prediction": prediction_information(predictions, codes),
        "avg_spd": average_spd(predictions, codes, classes),
    }


def continuous_fairness(predictions: Tensor, sensitive: Tensor) -> dict[str, float]:
    """Returns the fairness metrics of continuous predictions.

    I(ŷ;s) and the average SPD are computed on the predictions' deciles. `mean_gap` is the largest
    difference between two groups' mean predictions.
    """
    edges = predictions.sort().values[torch.arange(1, 10) * len(predictions) // 10]
    deciles = torch.bucketize(predictions, edges)
    means = torch.stack([predictions[sensitive == code].mean() for code in sensitive.unique()])
    return {
        "mi_prediction": prediction_information(deciles, sensitive),
        "avg_spd": average_spd(deciles, sensitive, 10),
        "mean_gap": float(means.max() - means.min()),
    }
