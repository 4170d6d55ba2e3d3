"""The certificate: an upper bound on the accuracy of every attribute inference attack.

It applies to a release that is a Gaussian sample or a class.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from infocensor.support.statistics import bounded_mean_upper_bound

# The largest number of elements in a temporary matrix.
CHUNK_CELLS = 1 << 21
# A component whose log density is this far below the largest adds nothing to a posterior.
NEGLIGIBLE = 50.0

# Plain accuracy, or the mean of the classes' recalls.
Metric = Literal["accuracy", "balanced"]

# A bound of this accuracy or more rules out next to nothing.
VACUOUS = 0.99
# The share of the failure probability δ that goes to the sampling of rows. The Monte Carlo draws
# get the rest, since more of those are cheap.
ROW_SHARE = 0.9
# A person whose concatenated records have more dimensions than this counts as revealed.
MAX_PERSON_DIM = 4096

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


class PersonRecords(NamedTuple):
    """The layout of rows that are ordered by person, when people have several records."""

    # The number of records of each person.
    sizes: Tensor
    # People share a number here if they have equally many records, with duplicates in the same
    # positions. An attacker can see that pattern, so each kind gets a mixture of its own.
    kinds: Tensor


class Observations(NamedTuple):
    """Several releases of each record, reduced to their sufficient statistics.

    Their average is `origin + offset`. The two are kept apart so that a tiny offset survives
    rounding. `spread` is the releases' variance about that average, which leaks too.
    """

    origin: Tensor
    offset: Tensor
    spread: Tensor
    releases: int


def observe(mean: Tensor, scale: Tensor, releases: int, rng: np.random.Generator) -> Observations:
    """Samples what an attacker observes when each row is released `releases` times."""
    mean, scale = mean.double(), scale.double()
    offset = scale * torch.from_numpy(rng.standard_normal(tuple(mean.shape))) / releases**0.5
    squares = rng.chisquare(releases - 1, tuple(mean.shape)) if releases > 1 else np.zeros(1)
    return Observations(
        mean, offset, scale.square() * torch.from_numpy(squares) / releases, releases
    )


class Mixture:
    """A mixture with one diagonal Gaussian for each row, labelled with that row's class.

    All rows have equal weight. With `class_sizes`, all classes have equal weight instead.
    """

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
        """Returns the posterior p(s|z), of shape (observations, classes)."""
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
        """Returns each observation's log density under each component, up to a constant."""
        points = seen.origin - self.centre + seen.offset
        squares = points.square() + seen.spread
        half = seen.releases / 2
        constant = self.norms + self.log_determinant
        left = torch.cat([squares, -2 * points], 1)
        densities = torch.addmm(constant, left, self.weights.T, beta=-half, alpha=-half)

        # The expanded square suffers catastrophic cancellation when σ is tiny beside the spread of
        # the means. The pairs that could then matter are recomputed from their differences.
        rounding = 4 * half * points.shape[1] * torch.finfo(torch.float64).eps
        if rounding * (squares.amax(0) @ self.precision.amax(0) + self.norms.max()) < 1e-4:
            return densities
        error = rounding * (squares @ self.precision.T + self.norms)
        relevant = densities + error > (densities - error).amax(1, keepdim=True) - NEGLIGIBLE
        densities.masked_fill_(~relevant, -torch.inf)
        for pairs in relevant.nonzero().split(max(1, CHUNK_CELLS // points.shape[1])):
            i, n = pairs.unbind(1)
            distances = (seen.origin[i] - self.mean[n] + seen.offset[i]).square() + seen.spread[i]
            densities[i, n] = -half * (
                (distances * self.precision[n]).sum(1) + self.log_determinant[n]
            )
        return densities


@dataclass(frozen=True)
class Certificate:
    """With probability `confidence`, no attacker's accuracy exceeds `upper_bound`.

    Attributes:
        estimate: The best attacker's accuracy on the mixture of these `rows`.
        row_margin, sampling_margin: What the bound adds to it, for the finite number of rows
            and of Monte Carlo draws.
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
        if self.metric == "balanced":
            bound += " balanced"
        return f"at most {bound}, at {self.confidence:.0%} confidence, from {self.rows:,} rows"


def _population_bound(
    mean: float, counts: Tensor, classes: int, metric: Metric, failure: float
) -> float:
    """Returns an upper confidence bound on the expectation of a plain or class-balanced mean.

    `counts` holds the rows of each class that is present. For the balanced metric, a class that has
    no row counts as revealed.
    """
    if metric == "accuracy":
        return bounded_mean_upper_bound(mean, int(counts.sum()), failure)
    weights = float((1 / counts.double()).sum()) / len(counts) ** 2
    # The balanced mean is an average of plain means over balanced subsamples, each with the
    # smallest class's count from every class, so their bound holds for it too. That bound and
    # Hoeffding's weighted one cover the same tail, so the smaller may be taken without splitting δ.
    subsample_bound = bounded_mean_upper_bound(mean, len(counts) * int(counts.min()), failure)
    bound = min(subsample_bound, mean + math.sqrt(weights * math.log(1 / failure) / 2))
    return bound + (1 - bound) * (1 - len(counts) / classes)


def exposure_bound(balanced: float, classes: int) -> float:
    """Returns the bound on TPR − FPR for any class that a bound on balanced accuracy implies.

    An attacker who exceeded it could guess that class for the rows that it flags, and another class
    for the rest, and so exceed the bound on balanced accuracy.
    """
    return min(1.0, max(0.0, classes * balanced - 1))


def certify_codes(
    mean: Tensor,
    scale: Tensor,
    codes: Tensor,
    classes: int,
    *,
    people: PersonRecords | None = None,
    metric: Metric = "accuracy",
    confidence: float = 0.95,
    releases: int = 1,
    draws: int = 10_000,
    max_rows: int = 20_000,
    seed: int = 0,
) -> Certificate:
    """Returns the certificate for Gaussian releases, from validated tensors and class codes.

    See `infocensor.certify` for the method and its assumptions. For the balanced metric, any of the
    `classes` that has no row counts as revealed.

    With `people`, `codes` has one entry for each person, and a person's records are concatenated
    into one Gaussian.
    """
    # The draws get their own stream, to be independent of any that generated the caller's rows.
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
    top_posterior = torch.ones(draws, dtype=torch.float64)
    for kind in kinds[drawn].unique():
        members = (kinds == kind).nonzero()[:, 0]
        size = int(sizes[members[0]])
        if len(members) == 1 or (size > 1 and size * mean.shape[1] > MAX_PERSON_DIM):
            continue
        rows = starts[members, None] + torch.arange(size)
        means, scales = mean[rows].flatten(1), scale[rows].flatten(1)
        class_sizes = counts if metric == "balanced" else None
        mixture = Mixture(means, scales, codes[members], len(counts), class_sizes)
        draws_of_kind = (kinds[drawn] == kind).nonzero()[:, 0]
        for chunk in draws_of_kind.split(min(4096, 1 + CHUNK_CELLS // means.shape[1])):
            components = torch.searchsorted(members, torch.from_numpy(drawn)[chunk])
            top_posterior[chunk] = mixture.posteriors(
                observe(means[components], scales[components], releases, rng)
            ).amax(1)
    # A posterior that overflowed counts as certainty, which can only loosen the bound.
    top_posterior = top_posterior.nan_to_num(1.0)

    failure, estimate = 1 - confidence, float(top_posterior.mean())
    # The empirical Bernstein bound (Maurer and Pontil, 2009) covers the Monte Carlo error.
    log_term = math.log(2 / ((1 - ROW_SHARE) * failure))
    sampling_margin = math.sqrt(2 * float(top_posterior.var()) * log_term / draws)
    sampling_margin += 7 * log_term / (3 * (draws - 1))
    bound = _population_bound(
        estimate + sampling_margin, counts, classes, metric, ROW_SHARE * failure
    )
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
    """Returns the certificate for a release that is a class, which needs no Monte Carlo draws.

    Sending a record again gives the same class, so `releases` does not change the bound.

    The best lookup table from released class to attribute, fitted on these rows, has at least as
    many hits on them as the population's best table. The latter's hits are binomial, so the
    Clopper–Pearson bound holds with no union bound.
    """
    sent, sent_index = released.unique(return_inverse=True)
    present, class_index = codes.unique(return_inverse=True)
    table = (sent_index * len(present) + class_index).bincount(minlength=len(sent) * len(present))
    table = table.view(len(sent), -1)
    counts, hits, rows = table.sum(0), int(table.amax(1).sum()), len(codes)
    estimate = hits / rows
    bound = float(betaincinv(hits + 1, rows - hits, confidence)) if hits < rows else 1.0
    if metric == "balanced":
        estimate = float((table.double() / counts).amax(1).sum()) / len(counts)
        bound = _population_bound(estimate, counts, classes, metric, 1 - confidence)
    return Certificate(bound, estimate, bound - estimate, 0.0, confidence, releases, rows, metric)
