"""An upper bound on the accuracy of every attacker against a Gaussian or a class."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from scipy.special import betaincinv
from torch import Tensor

from infocensor.leakage.mixture import Mixture, observe
from infocensor.support.errors import InputError
from infocensor.support.intervals import bounded_mean_limit
from infocensor.tables.labels import label_keys
from infocensor.tables.reader import aligned, order_warning

# Plain accuracy, or the mean of the classes' recalls.
Metric = Literal["accuracy", "balanced"]
METRIC_NAMES = {"accuracy": "accuracy", "balanced": "balanced accuracy"}

VACUOUS = 0.99
# The share of the failure probability spent on the rows; the draws, being cheap, get the rest.
ROW_SHARE = 0.9

ASSUMPTIONS = (
    "The rows are independent draws from the population, one per person and not class-balanced.",
    "They played no part in training or choosing the encoder.",
    "The attacker sees the stated number of releases of one new record, with fresh secret noise, "
    "and nothing else.",
    "Releases come from encode or client.onnx. A noise key is secret, and used with people's ids.",
    "Training rows, side information and several different records of one person are not covered.",
)


@dataclass(frozen=True)
class Certificate:
    """With probability `confidence`, no attacker's accuracy exceeds `upper_bound`."""

    upper_bound: float
    # The best attacker's accuracy on the mixture of these rows, before the two margins.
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


def _float64(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    try:
        return torch.from_numpy(np.array(values, dtype=np.float64))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers.") from None


def _checked(mean: Any, scale: Any, sensitive: Any) -> tuple[Tensor, Tensor, list[pd.Series]]:
    """The labels come in each order that they may be meant in, the likelier one first."""
    means, scales = _float64(mean, "mean"), _float64(0.0 if scale is None else scale, "scale")
    if means.ndim == 1:
        means, scales = means[:, None], scales.reshape(-1, 1)
    labels = np.asarray(sensitive.cpu() if isinstance(sensitive, Tensor) else sensitive)
    if means.ndim != 2 or labels.shape != means.shape[:1] or not means.numel():
        raise InputError(
            f"mean must be (rows, dim) and sensitive (rows,), not {tuple(means.shape)} and "
            f"{labels.shape}."
        )
    try:
        scales = scales.expand_as(means)
    except RuntimeError:
        raise InputError(
            f"scale {tuple(scales.shape)} does not fit mean {tuple(means.shape)}."
        ) from None
    if not (means.isfinite().all() and scales.isfinite().all()) or (scales < 0).any():
        raise InputError(
            "mean and scale must be finite, and scale, a standard deviation, not negative."
        )
    if (scales < 1e-100).any():
        raise InputError(
            "The certificate cannot apply to a deterministic encoder: it needs Gaussian noise, "
            "with a scale above zero, on every element."
        )
    orders = aligned(sensitive, "sensitive", mean, len(labels))
    return means, scales, [pd.Series(order) for order in orders if order is not None]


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


def certify_codes(
    mean: Tensor,
    scale: Tensor,
    codes: Tensor,
    classes: int,
    *,
    metric: Metric = "accuracy",
    confidence: float = 0.95,
    releases: int = 1,
    draws: int = 10_000,
    max_rows: int = 20_000,
    seed: int = 0,
) -> Certificate:
    """`certify`, for checked input. Any of the `classes` that has no row counts as revealed."""
    # A stream of its own: the draws must be independent of whatever made the caller's rows.
    rng = np.random.default_rng([seed, 0xCE27])
    if len(codes) > max_rows:
        kept = torch.from_numpy(rng.permutation(len(codes))[:max_rows])
        mean, scale, codes = mean[kept], scale[kept], codes[kept]
    _, codes, counts = codes.unique(return_inverse=True, return_counts=True)
    mixture = Mixture(mean, scale, codes, len(counts), balanced=metric == "balanced")
    if metric == "balanced":
        drawn = rng.choice(len(codes), draws, p=1 / (len(counts) * counts[codes].numpy()))
    else:
        drawn = rng.integers(len(codes), size=draws)
    chunks = torch.from_numpy(drawn).split(4096)
    best = torch.cat(
        [mixture.posteriors(observe(mean[c], scale[c], releases, rng)).amax(1) for c in chunks]
    )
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


def certify(
    mean: Any,
    scale: Any,
    sensitive: Any,
    *,
    metric: Metric = "accuracy",
    missing: str | Sequence[str] | None = None,
    confidence: float = 0.95,
    releases: int = 1,
    draws: int = 10_000,
    max_rows: int = 20_000,
    seed: int = 0,
) -> Certificate:
    """Bounds the accuracy with which anyone can infer `sensitive` from z ~ N(mean, scale²).

    `mean` is (rows, dim), `scale` holds standard deviations that broadcast to it, and
    `sensitive` holds a label per row; rows without one are left out. Past `max_rows`, a random
    sample is used. A deterministic encoder raises a ValueError: the certificate cannot apply.

    `metric="balanced"` bounds the mean of the classes' recalls. `missing` lists the words that
    mean "no label". Without it, a word such as NA is read both ways, and the higher bound stands.

    The bound holds only if:

    - the rows are independent draws from the population, one per person, not class-balanced;
    - they played no part in training or choosing the encoder (to pick among m encoders on the
      same rows, use confidence 1 - δ/m for each);
    - the attacker sees `releases` releases of one new record, with fresh secret noise, and
      nothing else. Training rows, side information and several different records of one person
      are not covered.

    The best accuracy on the rows' own mixture is at least the mean chance that the true best
    attacker is right on them, so Hoeffding–Bentkus applies to it. It is itself estimated from
    `draws` samples, under the empirical Bernstein bound of Maurer and Pontil (2009).
    """
    if metric not in get_args(Metric):
        raise InputError(f"metric must be 'accuracy' or 'balanced', not {metric!r}.")
    if (
        not 0 < confidence < 1
        or releases < 1
        or releases != int(releases)
        or min(draws, max_rows) < 2
    ):
        raise InputError(
            "confidence must lie between 0 and 1, releases be a whole number from 1, "
            "and draws and max_rows be at least 2."
        )
    means, scales, (labels, *reordered) = _checked(mean, scale, sensitive)
    asked: dict[str, Any] = {
        "metric": metric,
        "confidence": confidence,
        "releases": releases,
        "seed": seed,
    }

    def bound(keys: pd.Series) -> Certificate:
        numbers, classes = pd.factorize(keys)
        if len(classes) < 2:
            raise InputError("sensitive has fewer than two classes, so there is nothing to infer.")
        known = torch.from_numpy(numbers >= 0)
        rows = means[known], scales[known], torch.from_numpy(numbers)[known]
        return certify_codes(*rows, len(classes), draws=draws, max_rows=max_rows, **asked)

    found = bound(keys := label_keys(labels, missing))
    if missing is None and (words := label_keys(labels, ())).count() > keys.count():
        word = labels[words.notna() & keys.isna()].iloc[0]
        warnings.warn(
            f"'{word}' may be a class or mean no label, so the bound covers both. Pass "
            f"missing=['{word}'] if it means no label, and missing=[] if it is a class.",
            stacklevel=2,
        )
        found = max(found, bound(words), key=lambda certificate: certificate.upper_bound)
    for other in (bound(label_keys(order, missing)) for order in reordered):
        if other.estimate > found.upper_bound:
            warnings.warn(f"{order_warning('sensitive')} The higher bound stands.", stacklevel=2)
            return other
    return found
