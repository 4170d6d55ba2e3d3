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
# What a representation must keep: a target's classes, a target's number, the inputs' geometry, or
# only that among each person's rows.
Keeps = Literal["classes", "number", "geometry", "own_geometry"]
AuxiliarySplit = Literal["whole", "train"]

# A dataset with groups has this column, which says "yes" on one random row of each.
INDEPENDENT = "independent"
# And these, which number them and hold the hashes of their ids.
GROUP, GROUP_HASH = "group_number", "group_hash"

SPECIALS = ["<pad>", "<unk>"]
PADDING, UNKNOWN = 0, 1


class AttackRows(NamedTuple):
    """An attacker learns from `train`, is chosen on `validation` and is scored on `test`."""

    train: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor


def no_target(rows: int) -> Labels:
    return Labels(torch.zeros(rows, dtype=torch.int64), ("",))


@dataclass(frozen=True)
class Dataset:
    kind: InputKind
    inputs: torch.Tensor
    input_size: int
    # For a number, the codes are its values. For geometry they are zeros, or each row's person.
    target: Labels
    sensitive: Mapping[str, Labels]
    row_ids: NDArray[np.str_]
    # A role for each row under "split", "aux_whole" and "aux_train".
    roles: Mapping[str, NDArray[np.str_]]
    # Equal for the rows of one person, where people have several.
    groups: NDArray[np.intp] | None = None
    keeps: Keeps = "classes"
    # As in `Inputs`, where that differs from the inputs.
    contents: torch.Tensor | None = None
    # A hash of each row's person's id, if the user gave ids.
    id_hashes: torch.Tensor | None = None
    # Of one row before it was flattened, if that was an array of several axes.
    shape: tuple[int, ...] | None = None

    @cached_property
    def _memory(self) -> dict[object, Any]:
        """Not copied by `replace`, so that it never outlives the rows that it is true of."""
        return {}

    def remembered(self, key: object, make: Callable[[], T]) -> T:
        """For what every model of a search would work out again."""
        if key not in self._memory:
            self._memory[key] = make()
        return cast(T, self._memory[key])

    def __len__(self) -> int:
        return len(self.inputs)

    def rows(self, role: str, column: str = "split") -> torch.Tensor:
        return torch.from_numpy(np.flatnonzero(self.roles[column] == role))

    def people(self) -> NDArray[np.intp]:
        return np.arange(len(self)) if self.groups is None else self.groups

    def row_contents(self) -> torch.Tensor:
        """What tells one record from another."""
        return self.inputs if self.contents is None else self.contents

    def independent(self, rows: torch.Tensor) -> torch.Tensor:
        """One row of each group among `rows`."""
        marks = self.roles.get(INDEPENDENT)
        return rows if marks is None else rows[torch.from_numpy(marks == "yes")[rows]]

    def attack_rows(self, split: AuxiliarySplit) -> AttackRows:
        return AttackRows(*(self.rows(role, f"aux_{split}") for role in AttackRows._fields))

    def hiding(self, attributes: Sequence[str]) -> Dataset:
        return replace(self, sensitive={name: self.sensitive[name] for name in attributes})

    def to(self, device: torch.device | str) -> Dataset:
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

        Tokens lose the padding that no row of the batch needs, or with `same_length` no row of any
        batch. Row numbers and lengths cross between host and device once, not once a batch.
        """
        sizes = [len(rows) for rows in batches]
        placed = torch.cat(list(batches)).to(self.inputs.device).split(sizes)
        if self.kind != "tokens":
            return ((self.inputs[rows], rows) for rows in placed)
        lengths = (self.inputs != PADDING).sum(1).clamp_min(1)
        longest = torch.stack([lengths[rows].max() for rows in placed]).tolist()
        if same_length:
            longest = [max(longest)] * len(longest)
        return ((self.inputs[rows, :n], rows) for rows, n in zip(placed, longest, strict=True))


class Labels(NamedTuple):
    codes: torch.Tensor
    classes: tuple[str, ...]

    def to(self, device: torch.device | str) -> Labels:
        return Labels(self.codes.to(device), self.classes)

    def take(self, rows: torch.Tensor) -> Labels:
        return Labels(self.codes[rows], self.classes)


def encode_labels(column: pd.Series, classes: tuple[str, ...] | None = None) -> Labels:
    """Codes for clean labels. One that is not among the given `classes` gets -1."""
    classes = classes or sort_classes(column.unique())
    positions = {name.casefold(): code for code, name in enumerate(classes)}
    codes = column.astype(str).str.casefold().map(positions).fillna(-1)
    return Labels(torch.tensor(codes.to_numpy(np.int64)), classes)
