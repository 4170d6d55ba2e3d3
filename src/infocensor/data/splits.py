"""Dividing rows, for the pipeline, `fit` and `audit` alike. A person's rows stay together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from infocensor.data.dataset import INDEPENDENT, AttackRows
from infocensor.support.errors import InputError
from infocensor.support.lazy import torch
from infocensor.support.spec import Spec

ROLE_COLUMNS = ("split", "aux_whole", "aux_train", INDEPENDENT)
MIN_GROUPS = 20
# Fewer unseen groups than this would give an interval too wide to mean anything.
MIN_UNSEEN = 50
SCORE_SHARE, STOP_SHARE = 0.3, 0.2

Units = NDArray[np.intp]


class SplitConfig(Spec):
    seed: int = Field(default=0, ge=0)
    test: float = Field(default=0.2, gt=0, lt=1)
    # A share of the training part, kept for tuning.
    validation: float = Field(default=0.1, ge=0, lt=1)
    # The attacker's share of all rows (`whole`) or of the training part (`train`).
    auxiliary: float = Field(default=0.5, gt=0, lt=1)
    # A share of the attacker's rows, kept for early stopping and for choosing a setting.
    stop: float = Field(default=0.1, ge=0, lt=1)


def _shuffled(units: Units, rng: np.random.Generator, strata: Units | None = None) -> Units:
    """Every split cuts such an order. With `strata`, any stretch of it has their overall mix."""
    order = rng.permutation(len(units))
    if strata is not None:
        _, stratum, sizes = np.unique(strata[order], return_inverse=True, return_counts=True)
        rank = pd.Series(stratum).groupby(stratum).cumcount().to_numpy()
        order = order[np.argsort((rank + rng.random(len(sizes))[stratum]) / sizes[stratum])]
    return units[order]


def _take(units: Units, share: float) -> tuple[Units, Units]:
    count = max(1, round(share * len(units))) if share else 0
    return units[:count], units[count:]


def stratified_parts(
    rows: Units, strata: Units, groups: Units, shares: Sequence[float], rng: np.random.Generator
) -> list[torch.Tensor]:
    """A part of `rows` for each share, and then the remainder. Groups stay whole."""
    units, first = np.unique(groups[rows], return_index=True)
    order = _shuffled(units, rng, strata[rows][first])
    parts = np.split(order, [len(_take(order, share)[0]) for share in np.cumsum(shares)])
    return [torch.from_numpy(rows[np.isin(groups[rows], part)]) for part in parts]


def audit_rows(
    strata: Units, groups: Units, seen: NDArray[np.bool_], rng: np.random.Generator
) -> AttackRows:
    """If there are enough rows that the model never saw, attacks are scored on those alone."""
    count, everything = len(np.unique(groups)), np.arange(len(groups))
    if count < MIN_GROUPS:
        raise InputError(
            f"An audit needs at least {MIN_GROUPS} labelled rows or groups, not {count}."
        )
    pool = everything[~seen] if len(np.unique(groups[~seen])) >= MIN_UNSEEN else everything
    share = SCORE_SHARE * count / len(np.unique(groups[pool]))
    score, _ = stratified_parts(pool, strata, groups, [min(1.0, share)], rng)
    known = np.setdiff1d(everything, score.numpy())
    stop, fit = stratified_parts(known, strata, groups, [STOP_SHARE], rng)
    return AttackRows(fit, stop, score)


def stopping_on_new(
    rows: AttackRows, strata: Units, groups: Units, trained: NDArray[np.bool_], seed: int
) -> AttackRows:
    """Attackers are chosen on known rows that the encoder did not train on, if there are enough.

    An encoder can hide its own training rows better than any others, or even turn their leak round.
    """
    known = np.concatenate([rows.fit.numpy(), rows.stop.numpy()])
    new = known[~trained[known]]
    if len(np.unique(groups[new])) < MIN_UNSEEN or len(new) == len(known):
        return rows
    share = min(1.0, STOP_SHARE * len(known) / len(new))
    stop, _ = stratified_parts(new, strata, groups, [share], np.random.default_rng(seed))
    return AttackRows(torch.from_numpy(np.setdiff1d(known, stop.numpy())), stop, rows.score)


def draw_splits(groups: Units, config: SplitConfig) -> dict[str, NDArray[np.str_]]:
    """A role for each row under each split. Rows that share a group number stay together."""
    _, unit_of_row = np.unique(groups, return_inverse=True)
    units = int(unit_of_row.max(initial=-1)) + 1
    rng = np.random.default_rng(config.seed)

    def attacker(pool: Units) -> dict[str, Units]:
        known, rest = _take(_shuffled(pool, rng), config.auxiliary)
        stop, fit = _take(known, config.stop)
        return {"fit": fit, "stop": stop, "score": rest}

    test, training = _take(_shuffled(np.arange(units), rng), config.test)
    validation, train = _take(training, config.validation)
    parts = {
        "split": {"train": train, "validation": validation, "test": test},
        "aux_whole": attacker(np.arange(units)),
        "aux_train": attacker(training) | {"score": test},
    }
    if min(len(train), len(parts["aux_train"]["fit"]), len(parts["aux_whole"]["score"])) < 2:
        raise InputError(f"{units} usable rows or groups are too few to split. Give more data.")
    roles = {}
    for column, members in parts.items():
        role = np.full(units, "unused", dtype="U10")
        for name, chosen in members.items():
            role[chosen] = name
        roles[column] = role[unit_of_row]
    return roles


def one_per_group(rows: torch.Tensor, groups: Units, rng: np.random.Generator) -> torch.Tensor:
    shuffled = rng.permutation(rows.numpy())
    return torch.from_numpy(shuffled[np.unique(groups[shuffled], return_index=True)[1]])


def mark_one_per_group(groups: Units, seed: int) -> NDArray[np.str_]:
    chosen = one_per_group(torch.arange(len(groups)), groups, np.random.default_rng(seed))
    return np.where(np.isin(np.arange(len(groups)), chosen), "yes", "no")
