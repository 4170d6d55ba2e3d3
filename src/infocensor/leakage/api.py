"""`infocensor.certify`, which checks a user's arrays and labels and computes their certificate."""

import warnings
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from infocensor.leakage.certificate import Certificate, Metric, certify_codes
from infocensor.support.errors import InputError
from infocensor.tables.labels import label_keys
from infocensor.tables.reader import aligned, order_warning


def _float64(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    try:
        return torch.from_numpy(np.array(values, dtype=np.float64))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers.") from None


def _checked(mean: Any, scale: Any, sensitive: Any) -> tuple[Tensor, Tensor, list[pd.Series]]:
    """Validates the arguments, and returns the means, the scales and the labels.

    If a pandas index leaves the labels' order ambiguous, there are two orders, the likelier first.
    """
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

    Args:
        mean: Of shape (rows, dim).
        scale: Standard deviations that broadcast to it. A deterministic encoder is a ValueError.
        sensitive: A label for each row. Rows without one are left out.
        metric: "balanced" bounds the mean of the classes' recalls.
        missing: The words that mean "no label". By default a word such as NA is read both ways,
            and the higher bound is returned.
        confidence, releases, draws: As above.
        max_rows, seed: With more than `max_rows` rows, a random sample of that size is used.

    Example:
        gaussian = censor.distribution(new_rows)
        print(infocensor.certify(gaussian.mean, gaussian.scale, gender))
    """
    if metric not in get_args(Metric):
        raise InputError(f"metric must be 'accuracy' or 'balanced', not {metric!r}.")
    if not (
        0 < confidence < 1
        and releases >= 1
        and releases == int(releases)
        and min(draws, max_rows) >= 2
    ):
        raise InputError(
            "confidence must lie between 0 and 1, releases must be a whole number of 1 or more, "
            "and draws and max_rows must be at least 2."
        )
    means, scales, (labels, *reordered) = _checked(mean, scale, sensitive)
    options: dict[str, Any] = {
        "metric": metric,
        "confidence": confidence,
        "releases": releases,
        "seed": seed,
    }

    def bound(keys: pd.Series) -> Certificate:
        codes, classes = pd.factorize(keys)
        if len(classes) < 2:
            raise InputError("sensitive has fewer than two classes, so there is nothing to infer.")
        labelled = torch.from_numpy(codes >= 0)
        rows = means[labelled], scales[labelled], torch.from_numpy(codes)[labelled]
        return certify_codes(*rows, len(classes), draws=draws, max_rows=max_rows, **options)

    keys = label_keys(labels, missing)
    certificate = bound(keys)
    # Unless the caller has said, a word such as NA may be a class as well as a missing label.
    literal_keys = label_keys(labels, ()) if missing is None else keys
    if literal_keys.count() > keys.count():
        word = labels[literal_keys.notna() & keys.isna()].iloc[0]
        warnings.warn(
            f"'{word}' may be a class or mean no label, so the bound covers both. Pass "
            f"missing=['{word}'] if it means no label, and missing=[] if it is a class.",
            stacklevel=2,
        )
        certificate = max(certificate, bound(literal_keys), key=lambda c: c.upper_bound)
    for other in (bound(label_keys(order, missing)) for order in reordered):
        if other.estimate > certificate.upper_bound:
            warnings.warn(f"{order_warning('sensitive')} The higher bound stands.", stacklevel=2)
            return other
    return certificate
