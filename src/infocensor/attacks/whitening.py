"""The whitening that an attacker applies first."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from infocensor.models.release import Release

# Row numbers to one release of each row.
Draw = Callable[[Tensor], Tensor]

CHUNK_ROWS = 8192
# Directions with less variance than this, relative to the largest, are float32 rounding.
EMPTY_DIRECTION = 1e-13


@dataclass(frozen=True)
class Whitener:
    centre: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, releases: Release, rows: Tensor) -> "Whitener":
        """Fits in float64. A Gaussian's noise enters exactly, without being sampled."""
        chunks = rows.split(CHUNK_ROWS)
        centre = torch.stack([releases.mean[c].double().sum(0) for c in chunks]).sum(0) / len(rows)
        covariance = centre.new_zeros(len(centre), len(centre))
        for chunk in chunks:
            centred = releases.mean[chunk].double() - centre
            covariance += centred.T @ centred / len(rows)
            covariance.diagonal().add_(releases.variance(chunk).sum(0) / len(rows))
        # Standardising first keeps a leak in a column of tiny scale from looking empty.
        spread = covariance.diagonal().sqrt()
        inverse = torch.where(spread > 1e-14 * centre.abs(), 1 / spread, 0)
        variances, directions = torch.linalg.eigh(covariance * inverse * inverse[:, None])
        kept = variances > EMPTY_DIRECTION * variances[-1].clamp_min(1)
        if not kept.any():
            return cls(centre, centre.new_zeros(len(centre), 1))
        return cls(centre, inverse[:, None] * directions[:, kept] * variances[kept].rsqrt())

    def __call__(self, released: Tensor) -> Tensor:
        return ((released.double() - self.centre) @ self.matrix).float()


def attacker_view(releases: Release, rows: Tensor, *, whiten: bool) -> Draw:
    """Fresh releases on every call, whitened as the attacker's own `rows` dictate."""
    if not whiten:
        return releases.draw
    whitener = Whitener.fit(releases, rows)
    if not releases.noisy:
        return Release(torch.cat([whitener(p) for p in releases.mean.split(CHUNK_ROWS)])).draw
    return lambda chosen: whitener(releases.draw(chosen))
