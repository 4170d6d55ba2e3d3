"""Dividing a user's table into its target, attributes, groups and remaining columns."""

import shlex
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_FLOOR, Context
from itertools import pairwise
from typing import Literal

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.tables.frames import find_column, find_columns
from infocensor.tables.labels import (
    MANY_CLASSES,
    Missing,
    check_classes,
    clean_labels,
    label_keys,
    too_many_classes,
)
from infocensor.tables.numbers import (
    MISSING,
    DecimalMark,
    evident_mark,
    holds_codes,
    is_number,
    to_numbers,
)
from infocensor.tables.reader import UNTYPED
from infocensor.tables.transform import numeric_values

# An attribute's bins: how many of equal size, or their inner edges.
Bins = Mapping[str, int | Sequence[float]]
# The share of a binned column that may be words, without the user saying so.
FEW_WORDS = 0.01
# Where classes are needed of a target that is a number, as for the leak's floor, it gets these.
AMOUNT_BINS = 10

TaskKind = Literal["classification", "regression"]


@dataclass(frozen=True)
class Selection:
    """The rows that have their labels. `unlabelled` counts the others."""

    source: str
    whole: pd.DataFrame
    # The columns that are neither labels, nor the group, nor dropped.
    rest: pd.DataFrame
    target: pd.Series | None
    sensitive: dict[str, pd.Series]
    groups: pd.Series | None
    unlabelled: int
    bin_edges: dict[str, tuple[float, ...]]
    # The same with the rows that lack an attribute, unless the user has said what is missing.
    with_gaps: "Selection | None" = None
    # The same with the labels in their other possible order, and why there are two.
    reordered: "tuple[Selection, str] | None" = None
    # The values of a target that is a number. `target` then holds their bins.
    amounts: pd.Series | None = None
    # The table's rows before any were left out.
    all_rows: pd.Index = field(default_factory=lambda: pd.Index([]))

    def take(self, kept: pd.Series) -> "Selection":
        if kept.all():
            return self
        return replace(
            self,
            whole=self.whole[kept],
            rest=self.rest[kept],
            target=None if self.target is None else self.target[kept],
            sensitive={name: column[kept] for name, column in self.sensitive.items()},
            groups=None if self.groups is None else self.groups[kept],
            amounts=None if self.amounts is None else self.amounts[kept],
            unlabelled=self.unlabelled + int((~kept).sum()),
        )

    def complete(self) -> "Selection":
        """The rows that have every label, and their group."""
        columns = [c for c in (self.target, self.groups, *self.sensitive.values()) if c is not None]
        return self.take(pd.concat(columns, axis=1).notna().all(axis=1))

    def reading(self, names: list[str]) -> "Selection":
        """With only these columns as inputs."""
        gaps, other = self.with_gaps and self.with_gaps.reading(names), self.reordered
        reordered = other and (other[0].reading(names), other[1])
        return replace(self, rest=self.rest[names], with_gaps=gaps, reordered=reordered)

    def column(self, name: str) -> pd.Series:
        return self.rest[find_column(self.rest, name, self.source)]

    def other_columns(self) -> pd.DataFrame:
        """Those that are neither inputs nor labels: the group, and all that was left out."""
        labels = [*self.sensitive, *([] if self.target is None else [self.target.name])]
        return self.whole.drop(columns=[*self.rest.columns, *labels])

    def has_text_target(self) -> bool:
        """Whether the target is known to be text, even if it spells numbers."""
        if self.target is None or UNTYPED in self.whole.attrs:
            return False
        return pd.api.types.infer_dtype(self.whole[self.target.name].astype(object)) == "string"

    def group_numbers(self) -> np.ndarray:
        """Equal for rows of one group, and different for all others."""
        own = np.arange(len(self.rest))
        numbers = own if self.groups is None else pd.factorize(self.groups)[0]
        return np.where(numbers < 0, len(own) + own, numbers)


def _is_amount(column: pd.Series) -> bool:
    """Many different numbers that have fractions, or are too many to be classes."""
    cells = label_keys(column).dropna()
    distinct = cells.drop_duplicates()
    if (
        len(distinct) <= MANY_CLASSES
        or distinct.iloc[:1000].map(is_number).mean() <= 0.8
        or holds_codes(column)
    ):
        return False
    return too_many_classes(len(distinct), len(cells)) or bool(
        distinct.str.contains(r"\d[.,]\d").any()
    )


def _amounts(column: pd.Series, source: str, decimal: DecimalMark | None = None) -> np.ndarray:
    """People type words among the numbers. A few leave their rows unlabelled, and are named."""
    if not pd.api.types.is_numeric_dtype(column):
        cells = column.dropna().astype(str).str.strip()
        # Among points, ',30' is likelier a slip than 0.3.
        slips = () if evident_mark(cells) == "," and cells.str.match(r"\d+,").any() else (",",)
        counts = cells[~cells.isin(MISSING)].value_counts()
        words = counts[[not is_number(cell) or cell.startswith(slips) for cell in counts.index]]
        flags = " ".join(f"--missing {shlex.quote(word)}" for word in words.index[:10])
        if words.sum() > FEW_WORDS * len(column):
            raise InputError(
                f"{source}: {words.sum():,} values of '{column.name}' are not numbers, so it "
                f"cannot be read as an amount. To leave their rows out, pass {flags}."
            )
        if len(words):
            listed = ", ".join(f"'{word}' ({count})" for word, count in words[:10].items())
            warnings.warn(
                f"{words.sum():,} rows count as unlabelled, since '{column.name}' is no number "
                f"there: {listed}.",
                stacklevel=2,
            )
        numbers = to_numbers(cells[~cells.isin(words.index)], decimal, source)
        column = column if numbers is None else numbers.reindex(column.index)
    values = pd.Series(numeric_values(column, source, missing=True))
    low, high = values.quantile([0.01, 0.99])
    if high > low and (wild := values[(values - values.clip(low, high)).abs() > high - low]).size:
        listed = ", ".join(f"{value:g}" for value in sorted(set(wild), key=abs)[-10:])
        warnings.warn(
            f"{len(wild):,} values of '{column.name}' lie far from the rest, and are kept: "
            f"{listed}. "
            "If they are slips, name each with --missing.",
            stacklevel=2,
        )
    return values.to_numpy()


def _roundest(below: float, value: float) -> float:
    """The number of fewest digits that parts the same rows. `value` is somebody's own."""
    for digits in range(1, 17):
        edge = float(Context(digits, ROUND_FLOOR).create_decimal(repr(float(value))))
        if edge > below:
            return edge
    return value


def _bin(
    column: pd.Series, values: np.ndarray, bins: int | Sequence[float], source: str
) -> tuple[pd.Series, tuple[float, ...]]:
    known = values[~np.isnan(values)]
    if isinstance(bins, int | np.integer):
        if bins < 2 or not len(known):
            raise InputError(
                f"{source}: binning '{column.name}' needs numbers and two bins or more."
            )
        quantiles = np.quantile(known, np.arange(1, bins) / bins, method="higher")
        inner = quantiles[quantiles > known.min()].tolist() or [known.max()]
        bins = [_roundest(known[known < edge].max(initial=-np.inf), edge) for edge in inner]
    edges = tuple(sorted({float(edge) for edge in bins}))
    if not edges or not np.isfinite(edges).all():
        raise InputError(f"Give the inner edges of the bins of '{column.name}', as finite numbers.")
    shown = [f"{edge:.10g}" for edge in edges]
    names = [f"under {shown[0]}"]
    names += [f"{low} to under {high}" for low, high in pairwise(shown)]
    names += [f"{shown[-1]} or more"]
    binned = pd.Series(np.array(names)[np.digitize(values, edges)], column.index, name=column.name)
    return binned.where(~np.isnan(values)), edges


def select_columns(
    frame: pd.DataFrame,
    source: str,
    *,
    sensitive: Sequence[str],
    target: str | None = None,
    group: str | None = None,
    drop: Sequence[str] = (),
    bins: Bins | None = None,
    missing: Missing = None,
    partial: bool = False,
    task: TaskKind | None = "classification",
    decimal: DecimalMark | None = None,
) -> Selection:
    """With `partial`, a row needs only one attribute, and its other labels may be gaps.

    With no `task`, the target's values decide.
    """

    def find(name: str) -> str:
        return find_column(frame, name, source)

    attributes = list(dict.fromkeys(map(find, sensitive)))
    target, group = target and find(target), group and find(group)
    if not attributes:
        raise InputError("Name at least one sensitive column.")
    if target in attributes:
        raise InputError(f"'{target}' cannot be both the target and a sensitive attribute.")
    if group in attributes:
        raise InputError(
            f"'{group}' cannot be both the group and a sensitive attribute: "
            "the attacker would never have seen the classes that it is scored on."
        )
    columns = {name: frame[name] for name in [*attributes, *([target] if target else [])]}

    def numbers(name: str) -> np.ndarray:
        present = frame[name]
        if missing is not None:
            present = present.where(label_keys(present, missing).notna())
        return _amounts(present, source, decimal)

    edges, amounts = {}, None
    for name, wanted in (bins or {}).items():
        if (binned := find(name)) not in columns:
            raise InputError(f"Only the target or a sensitive column can be binned, not '{name}'.")
        if binned == target and task == "regression":
            raise InputError(
                f"--bins makes classes of '{name}', so it cannot be a regression's target."
            )
        columns[binned], edges[binned] = _bin(frame[binned], numbers(binned), wanted, source)
    if (
        target
        and target not in edges
        and (task == "regression" or (task is None and _is_amount(frame[target])))
    ):
        amounts = pd.Series(numbers(target), frame.index, name=target)
        columns[target], _ = _bin(amounts, amounts.to_numpy(), AMOUNT_BINS, source)
    labels = pd.DataFrame({name: clean_labels(column, missing) for name, column in columns.items()})
    keys = label_keys(frame[group], missing) if group else None
    kept = labels.notna().all(axis=1) & (True if keys is None else keys.notna())
    if partial:
        kept = labels[attributes].notna().any(axis=1)
    for name in columns:
        check_classes(labels.loc[kept, name].dropna(), source)

    unused = {*labels, *([group] if group else [])}
    for name in drop:
        unused.update(find_columns(frame, name, source))
    everything = Selection(
        source=source,
        whole=frame,
        rest=frame.drop(columns=list(unused)),
        target=labels[target] if target else None,
        sensitive={name: labels[name] for name in attributes},
        groups=keys,
        unlabelled=0,
        bin_edges=edges,
        amounts=amounts,
        all_rows=frame.index,
    )
    unsaid = missing is None and labels[attributes].isna().any(axis=None)
    return replace(everything.take(kept), with_gaps=everything if unsaid else None)
