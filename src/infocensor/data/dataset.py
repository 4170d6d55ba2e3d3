"""A dataset in memory: inputs, a target, named sensitive attributes and its splits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from infocensor.support.lazy import torch
from infocensor.tables.labels import sort_classes

T = TypeVar("T")
InputKind = Literal["vector", "image", "tokens"]
# What a representation must preserve: a categorical target, a continuous target, the inputs'
# nearest neighbours, or only the nearest neighbours among each person's own rows.
Keeps = Literal["classes", "number", "geometry", "own_geometry"]
# Whether the attacker's auxiliary data is drawn from all rows or from the training rows.
AuxiliarySplit = Literal["whole", "train"]

# A dataset with groups has this column, which says "yes" on one random row of each group.
INDEPENDENT = "independent"
# It also has these, which hold each group's number and the hash of its id.
GROUP, GROUP_HASH = "group_number", "group_hash"

SPECIALS = ["<pad>", "<unk>"]
PADDING, UNKNOWN = 0, 1


# How a processed dataset's file names the attacker's training, validation and test rows.
ATTACK_ROLES = ("fit", "stop", "score")


class AttackRows(NamedTuple):
    """The attacker's training, validation and test rows."""

    train: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor


def no_target(rows: int) -> Labels:
    """Returns placeholder labels of one class, for a dataset that has no target."""
    return Labels(torch.zeros(rows, dtype=torch.int64), ("",))


@dataclass(frozen=True)
class Dataset:
    """Inputs, labels and splits, each with one entry for every row."""

    kind: InputKind
    inputs: torch.Tensor
    input_size: int
    # For a continuous target, the codes are its values. With no target they are zeros, or for
    # "own_geometry" each row's person.
    target: Labels
    sensitive: Mapping[str, Labels]
    row_ids: NDArray[np.str_]
    # Each row's part, such as "train", in each of the splits "split", "aux_whole" and "aux_train".
    roles: Mapping[str, NDArray[np.str_]]
    # Equal for the rows of one person, where people have several.
    groups: NDArray[np.intp] | None = None
    keeps: Keeps = "classes"
    # What identifies each record, as in `Inputs.contents`. None if that is the inputs themselves.
    contents: torch.Tensor | None = None
    # A hash of each row's person's id, if the user gave ids.
    id_hashes: torch.Tensor | None = None
    # The shape of one row before it was flattened, if it was an array of several axes.
    shape: tuple[int, ...] | None = None

    @cached_property
    def _cache(self) -> dict[object, Any]:
        """The results of `remembered`. `replace` does not copy them, so they cannot go stale."""
        return {}

    def remembered(self, key: object, make: Callable[[], T]) -> T:
        """Returns `make()`, cached under `key`, so that the models of a search can share it."""
        if key not in self._cache:
            self._cache[key] = make()
        return cast(T, self._cache[key])

    def __len__(self) -> int:
        return len(self.inputs)

    def rows(self, role: str, column: str = "split") -> torch.Tensor:
        """Returns the numbers of the rows that have this role in the split `column`."""
        return torch.from_numpy(np.flatnonzero(self.roles[column] == role))

    def people(self) -> NDArray[np.intp]:
        """Returns each row's person. Without groups, every row is a different person."""
        return np.arange(len(self)) if self.groups is None else self.groups

    def row_contents(self) -> torch.Tensor:
        """Returns what identifies each record: its inputs, or its hash after a backbone."""
        return self.inputs if self.contents is None else self.contents

    def independent(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns those of `rows` that form an independent sample: at most one for each person."""
        marks = self.roles.get(INDEPENDENT)
        return rows if marks is None else rows[torch.from_numpy(marks == "yes")[rows]]

    def attack_rows(self, split: AuxiliarySplit) -> AttackRows:
        """Returns the attacker's rows under this auxiliary split."""
        return AttackRows(*(self.rows(role, f"aux_{split}") for role in ATTACK_ROLES))

    def hiding(self, attributes: Sequence[str]) -> Dataset:
        """Returns a copy that has only these sensitive attributes."""
        return replace(self, sensitive={name: self.sensitive[name] for name in attributes})

    def to(self, device: torch.device | str) -> Dataset:
        """Returns a copy with its inputs and labels on the device."""
        return replace(
            self,
            inputs=self.inputs.to(device),
            target=self.target.to(device),
            sensitive={name: labels.to(device) for name, labels in self.sensitive.items()},
        )

    def batches(
        self, batches: torch.Tensor | Sequence[torch.Tensor], *, same_length: bool = False
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields each batch's inputs and row numbers.

        Token inputs are trimmed to the longest row of their batch, or with `same_length` to the
        longest of all batches. Row numbers and lengths are copied between host and device once for
        all batches.
        """
        sizes = [len(rows) for rows in batches]
        row_batches = torch.cat(list(batches)).to(self.inputs.device).split(sizes)
        if self.kind != "tokens":
            return ((self.inputs[rows], rows) for rows in row_batches)
        lengths = (self.inputs != PADDING).sum(1).clamp_min(1)
        longest = torch.stack([lengths[rows].max() for rows in row_batches]).tolist()
        if same_length:
            longest = [max(longest)] * len(longest)
        return (
            (self.inputs[rows, :length], rows)
            for rows, length in zip(row_batches, longest, strict=True)
        )


class Labels(NamedTuple):
    """A class code for each row, and the names of the classes."""

    codes: torch.Tensor
    classes: tuple[str, ...]

    def to(self, device: torch.device | str) -> Labels:
        """Returns a copy with its codes on the device."""
        return Labels(self.codes.to(device), self.classes)

    def take(self, rows: torch.Tensor) -> Labels:
        """Returns the labels of these rows."""
        return Labels(self.codes[rows], self.classes)


def encode_labels(column: pd.Series, classes: tuple[str, ...] | None = None) -> Labels:
    """Returns the class codes of a column of cleaned labels, ignoring case.

    A label that is not among the given `classes` gets -1.
    """
    classes = classes or sort_classes(column.unique())
    positions = {name.casefold(): code for code, name in enumerate(classes)}
    codes = column.astype(str).str.casefold().map(positions).fillna(-1)
    return Labels(torch.tensor(codes.to_numpy(np.int64)), classes)
