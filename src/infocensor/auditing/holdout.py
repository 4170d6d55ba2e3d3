"""Dividing rows so that groups stay whole and every class is spread over the parts."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infocensor.data.dataset import AttackRows
from infocensor.errors import InputError

MIN_GROUPS = 20
# Fewer unseen groups than this would give an interval too wide to mean anything.
MIN_UNSEEN = 50
SCORE_SHARE, STOP_SHARE = 0.3, 0.2


def stratified_parts(
    rows: NDArray[np.intp],
    strata: NDArray[np.intp],
    groups: NDArray[np.intp],
    shares: Sequence[float],
    rng: np.random.Generator,
) -> list[Tensor]:
    """A part of `rows` for each share, and then the remainder."""
    _, first, member = np.unique(groups[rows], return_index=True, return_inverse=True)
    # Each group gets an evenly spaced position in [0, 1) within its class; parts are ranges of it.
    order = rng.permutation(len(first))
    order = order[np.argsort(strata[rows][first][order], kind="stable")]
    _, starts, stratum, sizes = np.unique(
        strata[rows][first][order], return_index=True, return_inverse=True, return_counts=True
    )
    position = np.empty(len(first))
    rank = np.arange(len(first)) - starts[stratum]
    position[order] = (rank + rng.random(len(sizes))[stratum]) / sizes[stratum]
    cuts = np.round(np.cumsum(shares) * len(first))
    part = np.digitize(np.argsort(np.argsort(position)), cuts)[member]
    return [torch.from_numpy(rows[part == index]) for index in range(len(shares) + 1)]


def audit_rows(
    strata: NDArray[np.intp],
    groups: NDArray[np.intp],
    seen: NDArray[np.bool_],
    rng: np.random.Generator,
) -> AttackRows:
    """If there are enough rows that the model never saw, attacks are scored on those alone."""
    count = len(np.unique(groups))
    if count < MIN_GROUPS:
        raise InputError(
            f"An audit needs at least {MIN_GROUPS} labelled rows or groups, not {count}."
        )
    everything = np.arange(len(groups))
    unseen = len(np.unique(groups[~seen]))
    pool = everything[~seen] if unseen >= MIN_UNSEEN else everything
    share = SCORE_SHARE * count / len(np.unique(groups[pool]))
    score, _ = stratified_parts(pool, strata, groups, [min(1.0, share)], rng)
    known = np.setdiff1d(everything, score.numpy())
    stop, fit = stratified_parts(known, strata, groups, [STOP_SHARE], rng)
    return AttackRows(fit, stop, score)
