"""An upper bound on the accuracy of every attacker against a Gaussian encoder."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from infocensor.errors import InputError
from infocensor.mixture import Mixture, observe
from infocensor.tables.labels import label_keys

VACUOUS = 0.99
# The share of the failure probability spent on the rows; the draws, being cheap, get the rest.
ROW_SHARE = 0.9

ASSUMPTIONS = (
    "The rows are independent draws from the population, one per person and not class-balanced.",
    "They played no part in training or choosing the encoder.",
    "The attacker sees the stated number of releases of one new record, with fresh secret noise, "
    "and nothing else.",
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

    @property
    def vacuous(self) -> bool:
        """True when the bound, though correct, rules out next to nothing."""
        return self.upper_bound >= VACUOUS

    def __str__(self) -> str:
        bound = f"{self.upper_bound:.1%}" + (" (vacuous)" if self.vacuous else "")
        return f"at most {bound}, at {self.confidence:.0%} confidence, from {self.rows:,} rows"


def _float64(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    try:
        return torch.from_numpy(np.array(values, dtype=np.float64))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers.") from None


def _checked(mean: Any, scale: Any, sensitive: Any) -> tuple[Tensor, Tensor, Tensor]:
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
    codes, classes = pd.factorize(label_keys(pd.Series(labels)))
    if len(classes) < 2:
        raise InputError("sensitive has fewer than two classes, so there is nothing to infer.")
    known = torch.from_numpy(codes >= 0)
    return means[known], scales[known], torch.from_numpy(codes)[known]


def certify(
    mean: Any,
    scale: Any,
    sensitive: Any,
    *,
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

    The bound holds only if:

    - the rows are independent draws from the population, one per person, not class-balanced;
    - they played no part in training or choosing the encoder (to pick among m encoders on the
      same rows, use confidence 1 - δ/m for each);
    - the attacker sees `releases` releases of one new record, with fresh secret noise, and
      nothing else. Training rows, side information and several different records of one person
      are not covered.

    The best accuracy on the rows' own mixture overestimates the true one on average (Jensen),
    and one row moves it by at most 1/n (McDiarmid). It is itself estimated from `draws` samples,
    under the empirical Bernstein bound of Maurer and Pontil (2009).
    """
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
    means, scales, codes = _checked(mean, scale, sensitive)
    # A stream of its own: the draws must be independent of whatever made the caller's rows.
    rng = np.random.default_rng([seed, 0xCE27])
    if len(codes) > max_rows:
        kept = torch.from_numpy(rng.permutation(len(codes))[:max_rows])
        means, scales, codes = means[kept], scales[kept], codes[kept]
    mixture = Mixture(means, scales, codes, int(codes.max()) + 1)
    chunks = torch.from_numpy(rng.integers(len(codes), size=draws)).split(4096)
    best = torch.cat(
        [mixture.posteriors(observe(means[c], scales[c], releases, rng)).amax(1) for c in chunks]
    )
    # A posterior that overflowed counts as certainty, which can only loosen the bound.
    best = best.nan_to_num(1.0)

    failure = 1 - confidence
    row_margin = math.sqrt(math.log(1 / (ROW_SHARE * failure)) / (2 * len(codes)))
    log_term = math.log(2 / ((1 - ROW_SHARE) * failure))
    sampling_margin = math.sqrt(2 * float(best.var()) * log_term / draws) + 7 * log_term / (
        3 * (draws - 1)
    )
    estimate = float(best.mean())
    bound = min(1.0, estimate + row_margin + sampling_margin)
    return Certificate(
        bound, estimate, row_margin, sampling_margin, confidence, releases, len(codes)
    )
