"""The Monte Carlo estimate of I(z;s), and the paper's bounds on an attacker that follow from it.

Everything is in nats. With an estimate in place of the true I(z;s) the bounds certify nothing.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from infocensor.leakage.mixture import Mixture, observe


class Information(NamedTuple):
    information: float
    standard_error: float
    # H(s) and |S| of the rows that it was measured on.
    entropy: float
    classes: int


def monte_carlo_information(
    mean: Tensor, scale: Tensor, sensitive: Tensor, *, draws: int, seed: int
) -> Information:
    """I(z;s) when z comes from a random one of these rows, as in the paper's section 5.4.

    It is the mean KL(p(s|z) ‖ p(s)) over draws of z. As σ shrinks until the rows no longer
    overlap, it rises to H(s), whatever an attacker could learn about new rows.
    """
    _, codes, counts = sensitive.unique(return_inverse=True, return_counts=True)
    prior, rng = counts.double() / len(codes), np.random.default_rng(seed)
    rows = torch.from_numpy(rng.integers(len(codes), size=draws))
    posterior = Mixture(mean, scale, codes, len(prior)).posteriors(
        observe(mean[rows], scale[rows], 1, rng)
    )
    gains = torch.xlogy(posterior, posterior / prior).sum(1)
    entropy = float(-torch.xlogy(prior, prior).sum())
    return Information(
        float(gains.mean()), float(gains.std()) / math.sqrt(draws), entropy, len(prior)
    )


def accuracy_bound(information: float, classes: int, entropy: float | None = None) -> float:
    """Theorem 4.2 for two classes, else Theorem 4.1; with H(s), their non-uniform forms."""
    if classes < 2:
        return 1.0
    remaining = max(0.0, (math.log(classes) if entropy is None else entropy) - information)
    if classes == 2:
        return (1 + math.sqrt(max(0.0, 1 - (remaining / math.log(2)) ** 2))) / 2
    return min(1.0, 1 - (remaining - math.log(2)) / math.log(classes))
