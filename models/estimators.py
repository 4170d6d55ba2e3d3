"""Differentiable estimates, from one batch, of the information terms in the objective.

Nothing here loops over classes, needs their number or reads a value back from the device.
Classes are weighted equally among those present in the batch: the paper's uniform prior.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from infocensor.models.censor import Gaussian

Estimator = Literal["released", "exact", "sampled"]

_TINY = 1e-30


def _scaled_distances(points: Tensor, spread: Tensor | float, gaussian: Gaussian) -> Tensor:
    """[i, n] = Σ ((pointᵢ − μₙ)² + spreadᵢ) / vₙ, as one matrix product."""
    # Centring limits the cancellation in the expanded square.
    centre = gaussian.mean.detach().mean(0)
    points, mean = points - centre, gaussian.mean - centre
    precision = torch.exp(-gaussian.log_variance)
    weighted = mean * precision
    left = torch.cat([points.square() + spread, -2 * points], 1)
    return torch.addmm((mean * weighted).sum(1), left, torch.cat([precision, weighted], 1).T)


def pairwise_kl(gaussian: Gaussian, *, log_determinants: bool = True) -> Tensor:
    """[i, n] = KL(p(z|xᵢ) ‖ p(z|xₙ)).

    Without the log-determinants it is the authors' term, which is not a KL divergence.
    """
    rows, dim = gaussian.mean.shape
    twice = _scaled_distances(gaussian.mean, gaussian.log_variance.exp(), gaussian) - dim
    if log_determinants:
        log_determinant = gaussian.log_variance.sum(1)
        twice = twice + log_determinant - log_determinant[:, None]
    return (0.5 * twice).clamp_min(0).diagonal_scatter(twice.new_zeros(rows))


def _class_structure(sensitive: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Which rows share a class, each row's class size, and row weights that balance classes."""
    same = (sensitive[:, None] == sensitive).to(dtype)
    size = same.sum(1)
    return same, size, 1 / (size * (1 / size).sum())


def variational_information(
    divergence: Tensor, sensitive: Tensor, alternations: int = 10
) -> Tensor:
    """The paper's Eq. 23 for a matrix of pairwise divergences, α and β held constant.

    Use it as a penalty, not as a measurement of I(z;s): it saturates at log |S|.
    """
    same, size, weight = _class_structure(sensitive, divergence.dtype)
    kernel = torch.exp(-divergence)
    with torch.no_grad():
        # A class is named by its first row, so one N×N matrix holds α for every class.
        first = same.argmax(1)
        beta = (1 / size)[:, None].expand_as(kernel)
        for _ in range(alternations - 1):
            alpha = beta * kernel
            alpha /= alpha.sum(1, keepdim=True).add_(_TINY)
            totals = torch.zeros_like(alpha).index_add_(0, first, alpha).index_select(0, first)
            beta = alpha.div_(totals.add_(_TINY))
    # With the last α substituted, Eq. 23 is this log-sum, and its gradient is Σ α ∇KL.
    overlap = (beta * kernel).sum(1) * size / len(sensitive)
    return -(weight * torch.log(overlap + _TINY)).sum()


def sampled_information(gaussian: Gaussian, released: Tensor, sensitive: Tensor) -> Tensor:
    """log p(z|s) − log p(z) at each row's own sample, both as mixtures over the batch."""
    same, size, weight = _class_structure(sensitive, released.dtype)
    own = ((released - gaussian.mean).square() * torch.exp(-gaussian.log_variance)).sum(1)
    distances = _scaled_distances(released, 0.0, gaussian).clamp_min(0).diagonal_scatter(own)
    log_density = -0.5 * (distances + gaussian.log_variance.sum(1))
    within = log_density.masked_fill(same == 0, -math.inf).logsumexp(1) - size.log()
    overall = log_density.logsumexp(1) - math.log(len(sensitive))
    return (weight * (within - overall)).sum()


def prediction_information(predictions: Tensor, sensitive: Tensor) -> Tensor:
    """I(ŷ;s) of Eq. 26, from one-hot predictions or a relaxation of them."""
    same, size, weight = _class_structure(sensitive, predictions.dtype)
    conditional = same @ predictions / size[:, None]
    log_ratio = torch.log(conditional + 1e-12) - torch.log(predictions.mean(0) + 1e-12)
    return (weight * (conditional * log_ratio).sum(1)).sum()


def input_information(gaussian: Gaussian) -> Tensor:
    """The bound on I(x;z) of Moyer et al.: the mean pairwise KL."""
    return pairwise_kl(gaussian).mean()
