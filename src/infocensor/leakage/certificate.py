"""An upper bound on the accuracy of every attacker against a Gaussian or a class."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from infocensor.support.statistics import bounded_mean_limit

CHUNK_CELLS = 1 << 21
# Components this far under the best in log density add nothing to a posterior.
NEGLIGIBLE = 50.0

# Plain accuracy, or the mean of the classes' recalls.
Metric = Literal["accuracy", "balanced"]

VACUOUS = 0.99
# The share of the failure probability spent on the rows; the draws, being cheap, get the rest.
ROW_SHARE = 0.9
# A person whose records are wider than this, side by side, counts as revealed.
MAX_WIDTH = 4096

ASSUMPTIONS = (
    "The rows are independent draws from the population, one per person and not class-balanced.",
    "They played no part in training or choosing the encoder.",
    "The attacker sees the stated number of releases of one new record, with fresh secret noise, "
    "and nothing else.",
    "Releases come from encode or client.onnx. A noise key is secret, and used with people's ids.",
    "Training rows, side information and several different records of one person are not covered.",
)
PERSON_ASSUMPTIONS = (
    "The people are independent draws from the population, and not class-balanced.",
    ASSUMPTIONS[1],
    "The attacker sees a new person's records, as many as here and each the stated number of "
    "times, with secret noise, and nothing else. The order of released classes tells nothing.",
    ASSUMPTIONS[3],
    "People of the training rows, further records and side information are not covered.",
)


class Holdings(NamedTuple):
    """For rows that come person by person, each with several records."""

    sizes: Tensor
    # Equal for people whom the number of records, and which of them are equal, do not tell apart.
    kinds: Tensor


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
    """Every row counts alike, or with `class_sizes` every class."""

    def __init__(
        self,
        mean: Tensor,
        scale: Tensor,
        codes: Tensor,
        classes: int,
        class_sizes: Tensor | None = None,
    ) -> None:
        self.class_sizes = class_sizes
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


@dataclass(frozen=True)
class Certificate:
    """With probability `confidence`, no attacker's accuracy exceeds `upper_bound`.

    Attributes:
        estimate: The best attacker's accuracy on the mixture of these `rows`.
        row_margin, sampling_margin: What the bound adds to it, for the rows and for the draws.
        releases, metric: How many releases of a record it covers, and in which accuracy.

    Example:
        passed = infocensor.certify(mean, scale, gender).upper_bound <= 0.6
    """

    upper_bound: float
    estimate: float
    row_margin: float
    sampling_margin: float
    confidence: float
    releases: int
    rows: int
    metric: Metric = "accuracy"

    @property
    def vacuous(self) -> bool:
        """True when the bound, though correct, rules out next to nothing."""
        return self.upper_bound >= VACUOUS

    def __str__(self) -> str:
        bound = f"{self.upper_bound:.1%}" + (" (vacuous)" if self.vacuous else "")
        bound += " balanced" if self.metric == "balanced" else ""
        return f"at most {bound}, at {self.confidence:.0%} confidence, from {self.rows:,} rows"


def _row_limit(mean: float, counts: Tensor, classes: int, metric: Metric, failure: float) -> float:
    """An upper bound on the expectation of a mean over rows, or over classes of their means."""
    if metric == "accuracy":
        return bounded_mean_limit(mean, int(counts.sum()), failure)
    weights = float((1 / counts.double()).sum()) / len(counts) ** 2
    # The mean over classes is an average of plain means that each take the smallest class's count
    # from every class, so their bound holds for it too. Both bound one tail: no δ is split.
    even = bounded_mean_limit(mean, len(counts) * int(counts.min()), failure)
    bound = min(even, mean + math.sqrt(weights * math.log(1 / failure) / 2))
    return bound + (1 - bound) * (1 - len(counts) / classes)


def exposure_bound(balanced: float, classes: int) -> float:
    """The most of a class that can be found beyond those wrongly picked, under a balanced bound.

    Guessing that class for the picked, and another for the rest, would otherwise beat the bound.
    """
    return min(1.0, max(0.0, classes * balanced - 1))


def certify_codes(
    mean: Tensor,
    scale: Tensor,
    codes: Tensor,
    classes: int,
    *,
    people: Holdings | None = None,
    metric: Metric = "accuracy",
    confidence: float = 0.95,
    releases: int = 1,
    draws: int = 10_000,
    max_rows: int = 20_000,
    seed: int = 0,
) -> Certificate:
    """`certify`, for checked input. Any of the `classes` that has no row counts as revealed.

    With `people`, there is a code for each, and their records side by side are one wider Gaussian.
    """
    # A stream of its own: the draws must be independent of whatever made the caller's rows.
    rng = np.random.default_rng([seed, 0xCE27])
    sizes, kinds = people or (torch.ones_like(codes), torch.zeros_like(codes))
    starts = sizes.cumsum(0) - sizes
    if len(codes) > max_rows:
        kept = torch.from_numpy(rng.permutation(len(codes))[:max_rows])
        starts, sizes, kinds, codes = starts[kept], sizes[kept], kinds[kept], codes[kept]
    _, codes, counts = codes.unique(return_inverse=True, return_counts=True)
    if metric == "balanced":
        drawn = rng.choice(len(codes), draws, p=1 / (len(counts) * counts[codes].numpy()))
    else:
        drawn = rng.integers(len(codes), size=draws)
    best = torch.ones(draws, dtype=torch.float64)
    for kind in kinds[drawn].unique():
        members = (kinds == kind).nonzero()[:, 0]
        size = int(sizes[members[0]])
        if len(members) == 1 or (size > 1 and size * mean.shape[1] > MAX_WIDTH):
            continue
        rows = starts[members, None] + torch.arange(size)
        means, scales = mean[rows].flatten(1), scale[rows].flatten(1)
        class_sizes = counts if metric == "balanced" else None
        mixture = Mixture(means, scales, codes[members], len(counts), class_sizes)
        turns = (kinds[drawn] == kind).nonzero()[:, 0]
        for some in turns.split(min(4096, 1 + CHUNK_CELLS // means.shape[1])):
            at = torch.searchsorted(members, torch.from_numpy(drawn)[some])
            best[some] = mixture.posteriors(observe(means[at], scales[at], releases, rng)).amax(1)
    # A posterior that overflowed counts as certainty, which can only loosen the bound.
    best = best.nan_to_num(1.0)

    failure, estimate = 1 - confidence, float(best.mean())
    log_term = math.log(2 / ((1 - ROW_SHARE) * failure))
    sampling_margin = math.sqrt(2 * float(best.var()) * log_term / draws)
    sampling_margin += 7 * log_term / (3 * (draws - 1))
    bound = _row_limit(estimate + sampling_margin, counts, classes, metric, ROW_SHARE * failure)
    row_margin = max(0.0, bound - estimate - sampling_margin)
    return Certificate(
        bound, estimate, row_margin, sampling_margin, confidence, releases, len(codes), metric
    )


def certify_classes(
    released: Tensor,
    codes: Tensor,
    classes: int,
    *,
    metric: Metric = "accuracy",
    confidence: float = 0.95,
    releases: int = 1,
    **_: Any,
) -> Certificate:
    """For a released class, with no sampling. A resend is the same class, and adds nothing.

    The best table from class to attribute has at least the hits of the true best one on these
    rows. Those are binomial, so Clopper and Pearson's bound holds with no union bound.
    """
    (sent, rank), (present, place) = (v.unique(return_inverse=True) for v in (released, codes))
    table = (rank * len(present) + place).bincount(minlength=len(sent) * len(present))
    table = table.view(len(sent), -1)
    counts, hits, rows = table.sum(0), int(table.amax(1).sum()), len(codes)
    estimate = hits / rows
    bound = float(betaincinv(hits + 1, rows - hits, confidence)) if hits < rows else 1.0
    if metric == "balanced":
        estimate = float((table.double() / counts).amax(1).sum()) / len(counts)
        bound = _row_limit(estimate, counts, classes, metric, 1 - confidence)
    return Certificate(bound, estimate, bound - estimate, 0.0, confidence, releases, rows, metric)
