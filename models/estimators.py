"""Differentiable estimates, from one batch, of the information terms in the objective.

Nothing here loops over classes, needs their number or reads a value back from the device.
Classes are weighted equally among those present in the batch: the paper's uniform prior.
"""

from typing import Literal

import torch
from torch import Tensor

from infocensor.models.censor import Gaussian

Estimator = Literal["released", "exact", "sampled"]

_TINY = 1e-30


def _scaled_distances(gaussian: Gaussian, offset: Tensor, points: Tensor | None = None) -> Tensor:
    """[i, n] = ½ Σ (pointᵢ − μₙ)² / vₙ + offsetₙ, as one matrix product.

    With no `points`, it is the expectation over each row's own Gaussian.
    """
    # Centring limits the cancellation in the expanded square.
    centre = gaussian.mean.detach().mean(0)
    mean, variance = gaussian.mean - centre, gaussian.log_variance.exp()
    if points is None:
        points, squares = mean, torch.addcmul(variance, mean, mean)
    else:
        points = points - centre
        squares = points * points
    precision = variance.reciprocal()
    weighted = mean * precision
    own = torch.add(offset, (mean * weighted).sum(1), alpha=0.5)
    return torch.addmm(
        torch.addmm(own, squares, precision.T, alpha=0.5), points, weighted.T, alpha=-1
    )


def pairwise_kl(gaussian: Gaussian, *, log_determinants: bool = True) -> Tensor:
    """[i, n] = KL(p(z|xᵢ) ‖ p(z|xₙ)).

    Without the log-determinants it is the authors' term, which is not a KL divergence.
    """
    offset = gaussian.mean.new_full((), -gaussian.mean.shape[1] / 2)
    if log_determinants:
        halves = gaussian.log_variance.sum(1) / 2
        divergence = _scaled_distances(gaussian, offset + halves) - halves[:, None]
    else:
        divergence = _scaled_distances(gaussian, offset)
    with torch.no_grad():
        divergence.fill_diagonal_(0)
    return divergence.relu_()


def _class_structure(sensitive: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Which rows share a class, each row's class size, and row weights that balance classes."""
    same = (sensitive[:, None] == sensitive).to(dtype)
    size = same.sum(1)
    share = size.reciprocal()
    return same, size, share / share.sum()


def variational_information(
    divergence: Tensor, sensitive: Tensor, alternations: int = 10
) -> Tensor:
    """The paper's Eq. 23 for a matrix of pairwise divergences, α and β held constant.

    Use it as a penalty, not as a measurement of I(z;s): it saturates at log |S|.
    """
    same, size, weight = _class_structure(sensitive, divergence.dtype)
    with torch.no_grad():
        kernel, tiny = divergence.neg().exp_(), divergence.new_full((), _TINY)
        # A class is named by its first row, so one N×N matrix holds α for every class.
        first, totals, spread = same.argmax(1), same, torch.empty_like(same)
        alpha = kernel / size[:, None]
        for _ in range(alternations - 1):
            alpha /= alpha.sum(1, keepdim=True).add_(tiny)
            totals.fill_(_TINY).index_add_(0, first, alpha)
            alpha.div_(torch.index_select(totals, 0, first, out=spread)).mul_(kernel)
        # With the last α substituted, Eq. 23 is this log-sum, and its gradient is Σ α ∇KL.
        sums = alpha.sum(1).add_(tiny)
        value = -torch.dot(weight, (sums * size / len(sensitive)).log_())
        alpha *= (weight / sums)[:, None]
    moving = torch.dot(alpha.flatten(), divergence.flatten())
    return value + (moving - moving.detach())


def sampled_information(gaussian: Gaussian, released: Tensor, sensitive: Tensor) -> Tensor:
    """log p(z|s) − log p(z) at each row's own sample, both as mixtures over the batch."""
    same, size, weight = _class_structure(sensitive, released.dtype)
    halves = gaussian.log_variance.sum(1) / 2
    costs = _scaled_distances(gaussian, halves, released)
    with torch.no_grad():
        # The expanded square rounds badly where σ is tiny, most of all at a row's own Gaussian.
        own = (released - gaussian.mean).square_().mul_(gaussian.log_variance.neg().exp_()).sum(1)
        costs.clamp_min_(halves).diagonal().copy_(halves.add(own, alpha=0.5))
    within = (costs.neg().softmax(1) * same).sum(1)
    return torch.dot(weight, (within * (len(sensitive) / size) + _TINY).log())


def prediction_information(predictions: Tensor, sensitive: Tensor) -> Tensor:
    """I(ŷ;s) of Eq. 26, from one-hot predictions or a relaxation of them."""
    same, size, weight = _class_structure(sensitive, predictions.dtype)
    conditional = (same / size[:, None]) @ predictions + 1e-12
    return (weight @ (conditional * (conditional / (predictions.mean(0) + 1e-12)).log())).sum()


def input_information(gaussian: Gaussian) -> Tensor:
    """The bound on I(x;z) of Moyer et al.: the mean pairwise KL, which needs no pairs."""
    variance, squares = (
        gaussian.log_variance.exp(),
        (gaussian.mean - gaussian.mean.mean(0)).square(),
    )
    ratios = ((variance + squares).mean(0) + squares) / variance
    return (ratios.mean(0) - 1).sum() / 2
