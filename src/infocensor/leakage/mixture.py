"""Class posteriors under a mixture with one diagonal Gaussian per row, in float64."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK_CELLS = 1 << 21
# Components this far under the best in log density add nothing to a posterior.
NEGLIGIBLE = 50.0


class Observations(NamedTuple):
    """Several releases of each record, reduced to what a likelihood needs.

    Their average is `origin + offset`, kept apart so that a tiny offset survives rounding.
    `spread` is their variance about that average, which leaks too.
    """

    origin: Tensor
    offset: Tensor
    spread: Tensor
    releases: int


def observe(mean: Tensor, scale: Tensor, releases: int, rng: np.random.Generator) -> Observations:
    """As if each row had been released `releases` times."""
    mean, scale = mean.double(), scale.double()
    offset = scale * torch.from_numpy(rng.standard_normal(tuple(mean.shape))) / releases**0.5
    squares = rng.chisquare(releases - 1, tuple(mean.shape)) if releases > 1 else np.zeros(1)
    return Observations(
        mean, offset, scale.square() * torch.from_numpy(squares) / releases, releases
    )


class Mixture:
    """Every row counts alike, or with `balanced` every class."""

    def __init__(
        self, mean: Tensor, scale: Tensor, codes: Tensor, classes: int, *, balanced: bool = False
    ) -> None:
        self.class_sizes = codes.bincount(minlength=classes).clamp_min(1) if balanced else None
        self.mean, self.codes, self.classes = mean.double(), codes, classes
        self.precision = scale.double() ** -2
        self.log_determinant = -self.precision.log().sum(1)
        self.centre = self.mean.mean(0)
        centred = self.mean - self.centre
        self.weights = torch.cat([self.precision, centred * self.precision], 1)
        self.norms = (centred.square() * self.precision).sum(1)

    def posteriors(self, seen: Observations) -> Tensor:
        """(observations, classes)."""
        size = max(1, CHUNK_CELLS // len(self.mean))
        parts = []
        for origin, offset, spread in zip(
            *(tensor.split(size) for tensor in seen[:3]), strict=True
        ):
            weights = self._log_densities(
                Observations(origin, offset, spread, seen.releases)
            ).softmax(1)
            parts.append(
                weights.new_zeros(len(weights), self.classes).index_add_(1, self.codes, weights)
            )
        if self.class_sizes is None:
            return torch.cat(parts)
        return torch.nn.functional.normalize(torch.cat(parts) / self.class_sizes, p=1)

    def _log_densities(self, seen: Observations) -> Tensor:
        points = seen.origin - self.centre + seen.offset
        squares = points.square() + seen.spread
        half = seen.releases / 2
        constant = self.norms + self.log_determinant
        left = torch.cat([squares, -2 * points], 1)
        densities = torch.addmm(constant, left, self.weights.T, beta=-half, alpha=-half)

        # The expanded square cancels badly when σ is tiny beside the spread of the means.
        # Pairs that could then matter are worked out again from their differences.
        rounding = 4 * half * points.shape[1] * torch.finfo(torch.float64).eps
        if rounding * (squares.amax(0) @ self.precision.amax(0) + self.norms.max()) < 1e-4:
            return densities
        error = rounding * (squares @ self.precision.T + self.norms)
        doubtful = densities + error > (densities - error).amax(1, keepdim=True) - NEGLIGIBLE
        densities.masked_fill_(~doubtful, -torch.inf)
        for pairs in doubtful.nonzero().split(max(1, CHUNK_CELLS // points.shape[1])):
            i, n = pairs.unbind(1)
            gaps = (seen.origin[i] - self.mean[n] + seen.offset[i]).square() + seen.spread[i]
            densities[i, n] = -half * ((gaps * self.precision[n]).sum(1) + self.log_determinant[n])
        return densities
