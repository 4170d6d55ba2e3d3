"""Dividing rows, for the pipeline, `fit` and `audit` alike. A person's rows stay together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field, model_validator

from infocensor.data.dataset import INDEPENDENT, AttackRows, Labels
from infocensor.support.errors import InputError
from infocensor.support.lazy import torch
from infocensor.support.spec import Spec
from infocensor.tables.labels import label_keys

ROLE_COLUMNS = ("split", "aux_whole", "aux_train", INDEPENDENT)
MIN_GROUPS = 20
# Fewer unseen groups than this would give an interval too wide to mean anything.
MIN_UNSEEN = 50
SCORE_SHARE, ATTACKER_VALIDATION_SHARE = 0.3, 0.2
# Where people have several rows, attackers have plenty to learn from, and people to score are few.
PEOPLE_SCORED = 0.4

_PART_NAMES = dict.fromkeys(["val", "valid", "validation", "dev"], "validation")
_PART_NAMES |= {"train": "train", "training": "train", "test": "test", "testing": "test"}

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
    # In place of `test`: a column that holds each row's part, or so many folds of people.
    column: str | None = None
    folds: int | None = Field(default=None, ge=2, le=100)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.column and self.folds:
            raise ValueError("give `column` or `folds`, not both.")
        return self

    def describe(self, rows: int, people: int | None, *, own_validation: bool) -> str:
        units = "people" if people else "rows"
        tested = f"A random {self.test:.0%} of the {units} were held out for testing"
        if self.folds:
            tested = f"We cross-validated over {self.folds} folds of {units}"
        elif self.column:
            tested = f"The test rows are those of its column '{self.column}'"
        validation = "its own" if own_validation else f"{self.validation:.0%} of the other {units}"
        return (
            f"The dataset has {rows:,} records{f' of {people:,} people' if people else ''}. "
            f"{tested}, with {validation} for validation (split seed {self.seed}). The attackers' "
            f"share was {self.auxiliary:.0%}, of which they held out {self.stop:.0%}."
        )


def own_parts(cells: pd.Series, groups: pd.Series | None, source: str) -> NDArray[np.str_]:
    """Each row's part, from the user's column."""
    parts = label_keys(cells, "").map(_PART_NAMES)
    if parts.isna().any():
        odd = cells[parts.isna()]
        raise InputError(
            f"{source}, row {odd.index[0]}: '{cells.name}' is '{odd.iloc[0]}', "
            "and must be train, validation or test."
        )
    if not {"train", "test"} <= set(parts):
        raise InputError(f"{source}: '{cells.name}' needs both train and test rows.")
    if groups is not None and (spread := parts.groupby(groups).nunique() > 1).any():
        raise InputError(
            f"{source}: {spread.sum():,} people, such as '{spread.idxmax()}', have rows in more "
            f"than one part of '{cells.name}', so an attacker would know them. Split by person."
        )
    return parts.to_numpy(str)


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
    share = SCORE_SHARE if count == len(groups) else PEOPLE_SCORED
    share *= count / len(np.unique(groups[pool]))
    score, _ = stratified_parts(pool, strata, groups, [min(1.0, share)], rng)
    known = np.setdiff1d(everything, score.numpy())
    stop, fit = stratified_parts(known, strata, groups, [ATTACKER_VALIDATION_SHARE], rng)
    return AttackRows(fit, stop, score)


def validating_on_unseen(
    rows: AttackRows, strata: Units, groups: Units, trained: NDArray[np.bool_], seed: int
) -> AttackRows:
    """Attackers are chosen on known rows that the encoder did not train on, if there are enough.

    An encoder can hide its own training rows better than any others, or even turn their leak round.
    """
    known = np.concatenate([rows.train.numpy(), rows.validation.numpy()])
    new = known[~trained[known]]
    if len(np.unique(groups[new])) < MIN_UNSEEN or len(new) == len(known):
        return rows
    share = min(1.0, ATTACKER_VALIDATION_SHARE * len(known) / len(new))
    stop, _ = stratified_parts(new, strata, groups, [share], np.random.default_rng(seed))
    return AttackRows(torch.from_numpy(np.setdiff1d(known, stop.numpy())), stop, rows.test)


def _with_each_class(part: Units, rest: Units, classes: Units) -> tuple[Units, Units]:
    """A small part gets a unit of each class that it lacks, as far as the rest can spare one."""
    for codes in classes.T if len(part) else ():
        for code in np.setdiff1d(codes[rest], codes[part]):
            if len(spare := rest[codes[rest] == code]) > 2 and len(rest) > 2 * len(part):
                part, rest = np.append(part, spare[0]), rest[rest != spare[0]]
    return part, rest


def draw_splits(
    groups: Units,
    config: SplitConfig,
    attributes: pd.DataFrame | None = None,
    given: NDArray[np.str_] | None = None,
    fold: int = 0,
) -> dict[str, NDArray[np.str_]]:
    """A role for each row under each split. Rows that share a group number stay together.

    People can be few, so if they have several rows, each part gets the mix of the `attributes`.
    `given` holds the user's own parts.
    """
    _, first, unit_of_row = np.unique(groups, return_index=True, return_inverse=True)
    units, rng = len(first), np.random.default_rng(config.seed)
    classes, strata = np.zeros((units, 0), np.intp), None
    if attributes is not None and units < len(groups):
        # Sorted, or the given test rows' labels would have a say in who validates.
        classes = np.stack(
            [pd.factorize(c, given is not None)[0][first] for _, c in attributes.items()], 1
        )
        strata = np.unique(classes, axis=0, return_inverse=True)[1]

    def shuffled(pool: Units) -> Units:
        return _shuffled(pool, rng, None if strata is None else strata[pool])

    def attacker(pool: Units) -> dict[str, Units]:
        known, rest = _take(shuffled(pool), config.auxiliary)
        stop, fit = _with_each_class(*_take(known, config.stop), classes)
        return {"fit": fit, "stop": stop, "score": rest}

    if given is not None:
        test = np.flatnonzero(given[first] == "test")
        training = shuffled(np.flatnonzero(given[first] != "test"))
    elif config.folds:
        if units < config.folds:
            raise InputError(f"{units} people are too few for {config.folds} folds.")
        # Begun after the test people, so that each fold is validated on others.
        stretches = np.array_split(shuffled(np.arange(units)), config.folds)
        test, *others = stretches[fold:] + stretches[:fold]
        training = np.concatenate(others)
    else:
        test, training = _take(shuffled(np.arange(units)), config.test)
    if given is not None and (theirs := given[first][training] == "validation").any():
        validation, train = training[theirs], training[~theirs]
    else:
        validation, train = _with_each_class(*_take(training, config.validation), classes)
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


def missing_class(labels: Labels, rows: AttackRows, groups: Units) -> str | None:
    """Where people have several rows, why an attack on this split gives no headline figure."""
    parts = zip(("known", "validation", "scored"), rows, strict=True)
    for name, part in parts if len(np.unique(groups)) < len(groups) else ():
        if len(part) and len(absent := np.setdiff1d(labels.codes, labels.codes[part])):
            return (
                f"the attacker's {name} part has {len(np.unique(groups[part.numpy()])):,} of the "
                f"people, and none of the class '{labels.classes[absent[0]]}'"
            )
    return None


def mark_one_per_group(groups: Units, seed: int) -> NDArray[np.str_]:
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    chosen = shuffled[np.unique(groups[shuffled], return_index=True)[1]]
    return np.where(np.isin(np.arange(len(groups)), chosen), "yes", "no")
