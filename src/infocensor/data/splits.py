"""Splitting rows, for the pipeline, `fit` and `audit` alike.

A person's rows always stay together. What is split are therefore units: people where there are
groups, and single rows otherwise.
"""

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
ATTACKER_TEST_SHARE, ATTACKER_VALIDATION_SHARE = 0.3, 0.2
# The test share where people have several rows. It is larger, because attackers then have plenty of
# rows to train on, and few people to be tested on.
GROUPED_TEST_SHARE = 0.4

_PART_NAMES = dict.fromkeys(["val", "valid", "validation", "dev"], "validation")
_PART_NAMES |= {"train": "train", "training": "train", "test": "test", "testing": "test"}

Units = NDArray[np.intp]


class SplitConfig(Spec):
    """How a dataset is split, for training the encoder and for the attacks."""

    # The seed of the splits and of `sample`.
    seed: int = Field(default=0, ge=0)
    # The share of the people who are kept for testing.
    test: float = Field(default=0.2, gt=0, lt=1)
    # A share of the training part, kept for tuning.
    validation: float = Field(default=0.1, ge=0, lt=1)
    # The attacker's share of all rows (`whole`) or of the training part (`train`).
    auxiliary: float = Field(default=0.5, gt=0, lt=1)
    # A share of the attacker's rows, kept for early stopping and for choosing a setting.
    stop: float = Field(default=0.1, ge=0, lt=1)
    # A column that says each row's part: train, validation or test. It replaces `test`.
    column: str | None = None
    # The number of folds of people, each of which is the test set in turn. It replaces `test`.
    folds: int | None = Field(default=None, ge=2, le=100)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.column and self.folds:
            raise ValueError("give `column` or `folds`, not both.")
        return self

    def describe(self, rows: int, people: int | None, *, own_validation: bool) -> str:
        """Returns a description of the split for reports."""
        units = "people" if people else "rows"
        tested = f"A random {self.test:.0%} of the {units} were held out for testing"
        if self.folds:
            tested = f"We cross-validated over {self.folds} folds of {units}"
        elif self.column:
            tested = f"The test rows are those of its column '{self.column}'"
        validation = "its own" if own_validation else f"{self.validation:.0%} of the other {units}"
        of_people = f" of {people:,} people" if people else ""
        return (
            f"The dataset has {rows:,} records{of_people}. "
            f"{tested}, with {validation} for validation (split seed {self.seed}). The attackers' "
            f"share was {self.auxiliary:.0%}, of which they held out {self.stop:.0%}."
        )


def own_parts(cells: pd.Series, groups: pd.Series | None, source: str) -> NDArray[np.str_]:
    """Returns each row's part (train, validation or test) from the user's split column.

    It raises an InputError if one person has rows in several parts.
    """
    parts = label_keys(cells, "").map(_PART_NAMES)
    if parts.isna().any():
        invalid = cells[parts.isna()]
        raise InputError(
            f"{source}, row {invalid.index[0]}: '{cells.name}' is '{invalid.iloc[0]}', "
            "and must be train, validation or test."
        )
    if not {"train", "test"} <= set(parts):
        raise InputError(f"{source}: '{cells.name}' needs both train and test rows.")
    if groups is not None and (divided := parts.groupby(groups).nunique() > 1).any():
        raise InputError(
            f"{source}: {divided.sum():,} people, such as '{divided.idxmax()}', have rows in more "
            f"than one part of '{cells.name}', so an attacker would be tested on people that it "
            "was trained on. Split by person."
        )
    return parts.to_numpy(str)


def _shuffled(units: Units, rng: np.random.Generator, strata: Units | None = None) -> Units:
    """Returns the units in a random order, from which a split cuts its parts.

    With `strata`, any contiguous slice of that order has about their overall proportions.
    """
    order = rng.permutation(len(units))
    if strata is not None:
        _, stratum, sizes = np.unique(strata[order], return_inverse=True, return_counts=True)
        rank = pd.Series(stratum).groupby(stratum).cumcount().to_numpy()
        order = order[np.argsort((rank + rng.random(len(sizes))[stratum]) / sizes[stratum])]
    return units[order]


def _take(units: Units, share: float) -> tuple[Units, Units]:
    """Returns the first `share` of the units, at least one if it is not zero, and the rest."""
    count = max(1, round(share * len(units))) if share else 0
    return units[:count], units[count:]


def stratified_parts(
    rows: Units, strata: Units, groups: Units, shares: Sequence[float], rng: np.random.Generator
) -> list[torch.Tensor]:
    """Splits `rows` into a stratified part for each share, and the rest. Groups stay whole."""
    units, first = np.unique(groups[rows], return_index=True)
    order = _shuffled(units, rng, strata[rows][first])
    parts = np.split(order, [len(_take(order, share)[0]) for share in np.cumsum(shares)])
    return [torch.from_numpy(rows[np.isin(groups[rows], part)]) for part in parts]


def audit_rows(
    strata: Units,
    groups: Units,
    seen: NDArray[np.bool_],
    rng: np.random.Generator,
    test_share: float | None = None,
) -> AttackRows:
    """Returns the attacker's training, validation and test rows for an audit.

    `seen` marks the rows that the model has seen. If there are enough others, the test rows are
    drawn from those alone.
    """
    count, everything = len(np.unique(groups)), np.arange(len(groups))
    if count < MIN_GROUPS:
        raise InputError(
            f"An audit needs at least {MIN_GROUPS} labelled rows or groups, not {count}."
        )
    pool = everything[~seen] if len(np.unique(groups[~seen])) >= MIN_UNSEEN else everything
    share = test_share or (ATTACKER_TEST_SHARE if count == len(groups) else GROUPED_TEST_SHARE)
    share *= count / len(np.unique(groups[pool]))
    test, _ = stratified_parts(pool, strata, groups, [min(1.0, share)], rng)
    auxiliary = np.setdiff1d(everything, test.numpy())
    validation, train = stratified_parts(
        auxiliary, strata, groups, [ATTACKER_VALIDATION_SHARE], rng
    )
    return AttackRows(train, validation, test)


def validating_on_unseen(
    rows: AttackRows, strata: Units, groups: Units, trained: NDArray[np.bool_], seed: int
) -> AttackRows:
    """Redraws the attacker's validation rows from those that the encoder did not train on.

    An encoder can hide the attribute better on its own training rows than on any others, or even
    reverse the correlation there, so those rows would select the wrong attacker. The split is left
    as it is if too few other rows exist.
    """
    auxiliary = np.concatenate([rows.train.numpy(), rows.validation.numpy()])
    unseen = auxiliary[~trained[auxiliary]]
    if len(np.unique(groups[unseen])) < MIN_UNSEEN or len(unseen) == len(auxiliary):
        return rows
    share = min(1.0, ATTACKER_VALIDATION_SHARE * len(auxiliary) / len(unseen))
    validation, _ = stratified_parts(unseen, strata, groups, [share], np.random.default_rng(seed))
    return AttackRows(
        torch.from_numpy(np.setdiff1d(auxiliary, validation.numpy())), validation, rows.test
    )


def _with_each_class(part: Units, rest: Units, classes: Units) -> tuple[Units, Units]:
    """Moves a unit of each class that `part` lacks into it, as far as `rest` can spare one."""
    if not len(part):
        return part, rest
    for codes in classes.T:
        for code in np.setdiff1d(codes[rest], codes[part]):
            spare = rest[codes[rest] == code]
            if len(spare) > 2 and len(rest) > 2 * len(part):
                part, rest = np.append(part, spare[0]), rest[rest != spare[0]]
    return part, rest


def draw_splits(
    groups: Units,
    config: SplitConfig,
    attributes: pd.DataFrame | None = None,
    user_parts: NDArray[np.str_] | None = None,
    fold: int = 0,
) -> dict[str, NDArray[np.str_]]:
    """Returns each row's role in the encoder's split and in the attacker's two splits.

    Rows that share a group number stay together. If people have several rows they may be few, so
    the parts are then stratified by the `attributes`. `user_parts` holds the parts from
    `split.column`.

    The attacker's training, validation and test rows are stored as "fit", "stop" and "score".
    """
    _, first, unit_of_row = np.unique(groups, return_index=True, return_inverse=True)
    units, rng = len(first), np.random.default_rng(config.seed)
    classes, strata = np.zeros((units, 0), np.intp), None
    if attributes is not None and units < len(groups):
        # With the user's own parts, classes are numbered in sorted order. Otherwise the test rows'
        # labels would influence who is drawn for validation.
        classes = np.stack(
            [pd.factorize(c, user_parts is not None)[0][first] for _, c in attributes.items()], 1
        )
        strata = np.unique(classes, axis=0, return_inverse=True)[1]

    def shuffled(pool: Units) -> Units:
        return _shuffled(pool, rng, None if strata is None else strata[pool])

    def attacker(pool: Units) -> dict[str, Units]:
        auxiliary, rest = _take(shuffled(pool), config.auxiliary)
        held_out, fitted = _with_each_class(*_take(auxiliary, config.stop), classes)
        return {"fit": fitted, "stop": held_out, "score": rest}

    if user_parts is not None:
        test = np.flatnonzero(user_parts[first] == "test")
        training = shuffled(np.flatnonzero(user_parts[first] != "test"))
    elif config.folds:
        if units < config.folds:
            raise InputError(f"{units} people are too few for {config.folds} folds.")
        # The training people start after the test people, so each fold validates on other people.
        folds = np.array_split(shuffled(np.arange(units)), config.folds)
        test, *others = folds[fold:] + folds[:fold]
        training = np.concatenate(others)
    else:
        test, training = _take(shuffled(np.arange(units)), config.test)
    if (
        user_parts is not None
        and (is_validation := user_parts[first][training] == "validation").any()
    ):
        validation, train = training[is_validation], training[~is_validation]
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
        for name, part in members.items():
            role[part] = name
        roles[column] = role[unit_of_row]
    return roles


def missing_class(labels: Labels, rows: AttackRows, groups: Units) -> str | None:
    """Returns a message if one of the attacker's parts lacks a class, and otherwise None.

    An attack on such a split gives no headline result. The check applies only where people have
    several rows.
    """
    if len(np.unique(groups)) == len(groups):
        return None
    for name, part in zip(("training", "validation", "test"), rows, strict=True):
        if not len(part):
            continue
        absent = np.setdiff1d(labels.codes, labels.codes[part])
        if len(absent):
            return (
                f"the attacker's {name} part has {len(np.unique(groups[part.numpy()])):,} of the "
                f"people, and none of the class '{labels.classes[absent[0]]}'"
            )
    return None


def mark_one_per_group(groups: Units, seed: int) -> NDArray[np.str_]:
    """Returns "yes" for one random row of each group, and "no" for the others."""
    shuffled = np.random.default_rng(seed).permutation(len(groups))
    marked = shuffled[np.unique(groups[shuffled], return_index=True)[1]]
    return np.where(np.isin(np.arange(len(groups)), marked), "yes", "no")
