"""How unequally predictions fall on the groups of an attribute."""

import torch
from torch import Tensor

from infocensor.data.dataset import Labels


def _counts(predictions: Tensor, sensitive: Tensor) -> Tensor:
    """Groups that are present by predicted classes."""
    _, groups = sensitive.unique(return_inverse=True)
    classes = int(predictions.max()) + 1
    cells = (int(groups.max()) + 1) * classes
    return (
        torch.bincount(groups * classes + predictions, minlength=cells).view(-1, classes).double()
    )


def prediction_information(predictions: Tensor, sensitive: Tensor) -> float:
    """I(ŷ;s) in nats: the plain mean over groups of KL(p(ŷ|s) ‖ p(ŷ))."""
    counts = _counts(predictions, sensitive)
    conditional, overall = counts / counts.sum(1, keepdim=True), counts.sum(0) / counts.sum()
    divergence = torch.xlogy(conditional, conditional) - torch.xlogy(conditional, overall)
    return float(divergence.sum(1).mean())


def largest_disparity(predictions: Tensor, sensitive: Tensor) -> tuple[float, float]:
    """Both sides of Theorem 4.4: the largest Σ|p(ŷ|s) − p(ŷ)| of a group, and √(2|S| I(ŷ;s))."""
    counts = _counts(predictions, sensitive)
    gaps = counts / counts.sum(1, keepdim=True) - counts.sum(0) / counts.sum()
    information = max(0.0, prediction_information(predictions, sensitive))
    return float(gaps.abs().sum(1).max()), (2 * len(counts) * information) ** 0.5


def average_spd(predictions: Tensor, sensitive: Tensor, classes: int) -> float:
    """The mean of |p(ŷ=c|s) − p(ŷ=c|s′)| over all pairs of groups and all `classes`."""
    counts = _counts(predictions, sensitive)
    if len(counts) < 2:
        return 0.0
    return float(torch.pdist(counts / counts.sum(1, keepdim=True), p=1).mean() / classes)


def fairness_figures(
    predictions: Tensor, sensitive: Labels, rows: Tensor, classes: int
) -> dict[str, float]:
    codes = sensitive.codes[rows]
    return {
        "mi_prediction": prediction_information(predictions, codes),
        "avg_spd": average_spd(predictions, codes, classes),
    }


def amount_fairness(predictions: Tensor, sensitive: Tensor) -> dict[str, float]:
    """The same figures for the predictions' deciles, and the widest gap between groups' means."""
    edges = predictions.sort().values[torch.arange(1, 10) * len(predictions) // 10]
    deciles = torch.bucketize(predictions, edges)
    means = torch.stack([predictions[sensitive == code].mean() for code in sensitive.unique()])
    return {
        "mi_prediction": prediction_information(deciles, sensitive),
        "avg_spd": average_spd(deciles, sensitive, 10),
        "mean_gap": float(means.max() - means.min()),
    }
