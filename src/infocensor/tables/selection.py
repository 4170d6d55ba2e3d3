"""Dividing a user's table into its target, attributes, groups and remaining columns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from infocensor.support.errors import InputError
from infocensor.support.text import names_in
from infocensor.tables.frames import (
    CLASS_NAMES,
    UNTYPED,
    Use,
    find_column,
    find_columns,
    fold,
    is_within,
    join_columns,
    with_parents,
)
from infocensor.tables.ids import MAX_GROUP_COLUMNS, person_ids, warn_of_case
from infocensor.tables.labels import (
    Bins,
    Missing,
    bin_amounts,
    check_classes,
    clean_labels,
    is_continuous,
    label_keys,
    likely_codes,
    missing_words,
    read_amounts,
)
from infocensor.tables.reader import aligned, as_pandas, as_table, order_warning
from infocensor.tables.shards import source_name
from infocensor.tables.tags import refuse_joined_tags
from infocensor.tables.values import MISSING, DecimalMark

# Where classes are needed of a target that is a number, as for what it gives away, it gets these.
AMOUNT_BINS = 10
# An attribute is a person's own, and not each record's, if at most this share of people have two.
SLIPS = 0.1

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
    # The columns of its file that were passed over.
    unread: tuple[str, ...] = ()
    # By attribute, the rows that got their label from their person's other rows.
    filled: dict[str, int] = field(default_factory=dict)
    # The rows whose text is blank or whose embedding failed. They are set aside.
    failed: pd.Index = field(default_factory=lambda: pd.Index([]))
    # Whether they still have other inputs, and so take part in training.
    partly_failed: bool = False
    # By attribute, the classes that may be codes for a gap, unless the user has said.
    likely_codes: dict[str, list[float]] = field(default_factory=dict)
    # The columns that together identify a person.
    group_columns: tuple[str, ...] = ()
    # The ids, such as NA, that may stand for a missing one, unless the user has said.
    placeholder_ids: tuple[str, ...] = ()
    # Whether an attribute was given beside the table, and not as one of its columns.
    has_outside_labels: bool = False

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
        """The rows that have their inputs, every label, and their group."""
        columns = [c for c in (self.target, self.groups, *self.sensitive.values()) if c is not None]
        usable = self.working() | self.partly_failed
        return self.take(pd.concat(columns, axis=1).notna().all(axis=1) & usable)

    def working(self) -> pd.Series:
        return pd.Series(~self.rest.index.isin(self.failed), self.rest.index)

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
        if self.target.name in _class_names(self.whole):
            return True
        return pd.api.types.infer_dtype(self.whole[self.target.name].astype(object)) == "string"

    def joint_group(self) -> tuple[str, ...]:
        """Returns the group's columns if there are several, as a model stores them."""
        return self.group_columns if len(self.group_columns) > 1 else ()

    def group_numbers(self) -> np.ndarray:
        """Equal for rows of one group, and different for all others."""
        positions = np.arange(len(self.rest))
        numbers = positions if self.groups is None else pd.factorize(self.groups)[0]
        return np.where(numbers < 0, len(positions) + positions, numbers)


def _class_names(frame: pd.DataFrame) -> dict[str, list[str]]:
    named: dict[str, list[str]] = json.loads(frame.attrs.get(CLASS_NAMES, "{}"))
    return {n: names for n, names in named.items() if n in frame and frame[n].dtype.kind in "iu"}


def _placeholder_ids(people: pd.Series) -> tuple[str, ...]:
    words = {word.casefold() for word in MISSING}
    return tuple(person for person in people.dropna().unique() if person.casefold() in words)


def select_columns(
    frame: pd.DataFrame,
    source: str,
    *,
    sensitive: Sequence[str],
    target: str | None = None,
    group: str | Sequence[str] | None = None,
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
    target = target and find(target)
    group_columns = list(dict.fromkeys(map(find, names_in(group or ()))))
    if target in attributes:
        raise InputError(f"'{target}' cannot be both the target and a sensitive attribute.")
    if len(group_columns) == 1 and group_columns[0] in attributes:
        raise InputError(
            f"'{group_columns[0]}' cannot be both the group and a sensitive attribute: "
            "the attacker would never have seen the classes that it is scored on."
        )
    columns = {name: frame[name] for name in [*attributes, *([target] if target else [])]}
    for name, names in _class_names(frame).items():
        if name in columns:
            said = label_keys(columns[name], missing).notna()
            columns[name] = columns[name].map(dict(enumerate(names))).where(said)

    def numbers(name: str) -> np.ndarray:
        present = frame[name]
        if missing is not None:
            present = present.where(label_keys(present, missing).notna())
        return read_amounts(present, source, decimal)

    edges, amounts = {}, None
    for name, wanted in (bins or {}).items():
        if (binned := find(name)) not in columns:
            raise InputError(f"Only the target or a sensitive column can be binned, not '{name}'.")
        if binned == target and task == "regression":
            raise InputError(
                f"--bins makes classes of '{name}', so it cannot be a regression's target."
            )
        columns[binned], edges[binned] = bin_amounts(frame[binned], numbers(binned), wanted, source)
    may_regress = task != "classification" and target not in edges
    if target and may_regress and (task or is_continuous(frame[target])):
        amounts = pd.Series(numbers(target), frame.index, name=target)
        columns[target], _ = bin_amounts(amounts, amounts.to_numpy(), AMOUNT_BINS, source)
    labels = pd.DataFrame(
        {name: clean_labels(column, missing) for name, column in columns.items()}, frame.index
    )
    for name in attributes:
        if name not in edges:
            refuse_joined_tags(labels[name], source)
    keys, placeholders = None, tuple[str, ...]()
    if group_columns:
        keys = person_ids(frame[group_columns], source, missing_words(missing))
        warn_of_case(keys)
        if missing is None:
            placeholders = _placeholder_ids(keys)
    filled = {}
    for name in attributes if partial and group_columns else ():
        # The server holds a person's other records too, though only one may carry the label.
        by_person = labels[name].groupby(np.asarray(keys))
        if labels[name].isna().any() and (by_person.nunique() > 1).mean() <= SLIPS:
            whole = labels[name].fillna(by_person.transform("first"))
            filled[name], labels[name] = whole.count() - labels[name].count(), whole
    kept = labels.notna().all(axis=1) & (True if keys is None else keys.notna())
    if partial and attributes:
        kept = labels[attributes].notna().any(axis=1)
    for name in columns:
        check_classes(labels.loc[kept, name].dropna(), source)

    unused = {*labels, *group_columns}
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
        filled={name: int(count) for name, count in filled.items() if count},
        likely_codes={
            name: likely_codes(pd.to_numeric(labels[name].drop_duplicates(), errors="coerce"))
            for name in attributes
            if missing is None
        },
        group_columns=tuple(group_columns),
        placeholder_ids=placeholders,
    )
    unsaid = missing is None and labels[attributes].isna().any(axis=None)
    return replace(everything.take(kept), with_gaps=everything if unsaid else None)


def _named(sensitive: Any) -> dict[str, Any]:
    """Each attribute's name, and its labels unless they are a column of the table."""
    if sensitive is None or isinstance(sensitive, str):
        return {sensitive: None} if sensitive else {}
    if isinstance(sensitive, Mapping | pd.DataFrame):
        return {str(name): values for name, values in sensitive.items()}
    # Repeats tell a list of labels from a list of column names.
    if isinstance(sensitive, list | tuple) and all(isinstance(name, str) for name in sensitive):
        names = dict.fromkeys(sensitive)
        if len(names) > len(sensitive) / 2 or len(sensitive) < 10:
            return names
    return {str(getattr(sensitive, "name", None) or "sensitive"): sensitive}


def _group_parts(group: Any) -> dict[str, Any]:
    """Returns the name of each part of a person's id, with its values unless it is a column."""
    if group is None or isinstance(group, str):
        return {group: None} if group else {}
    if isinstance(group := as_pandas(group), pd.DataFrame):
        return {str(name): values for name, values in group.items()}
    if isinstance(group, list | tuple):
        # No table of so few rows can be audited, so these are not one id for each row.
        if len(group) <= MAX_GROUP_COLUMNS and all(isinstance(name, str) for name in group):
            return dict.fromkeys(group)
        # As objects, or NumPy would round large ids that stand beside others.
        group = np.fromiter(group, object)
    # A column given as a series keeps its name, so that it leaves the features.
    return {str(getattr(group, "name", None) or "group"): group}


def load_selection(
    data: Any,
    sensitive: Any,
    *,
    target: Any,
    group: Any,
    drop: str | Sequence[str],
    bins: Bins | None,
    decimal: DecimalMark | None,
    text: Sequence[str] = (),
    missing: Missing = None,
    partial: bool = False,
    use: Use | None = None,
    task: TaskKind | None = "classification",
    aside: Sequence[str] = (),
    may_lack_attributes: bool = False,
    inputs: Sequence[str] = (),
) -> Selection:
    """Each label argument is a column's name, or holds one label per row.

    Of a file, only the labels and what `use` accepts are kept: by default, all but `drop`. The
    columns `aside` are read, but are not inputs. If `inputs` names any columns, the others may be
    of any type.
    """
    source, attributes = source_name(data), _named(as_pandas(sensitive))
    if not (attributes or may_lack_attributes):
        raise InputError("Name at least one sensitive column, with --sensitive.")
    given = dict(attributes)
    target_name = target
    if not (target is None or isinstance(target, str)):
        # A column given as a series keeps its name, so that it leaves the features.
        target_name = str(getattr(target, "name", None) or "target")
    if target_name is not None:
        given.setdefault(target_name, None if isinstance(target, str) else target)
    group_parts = _group_parts(group)
    given = given | {name: values for name, values in group_parts.items() if name not in given}
    drop = names_in(drop)
    needed, dropped = with_parents([*given, *aside]), set(map(fold, drop))
    unread: dict[str, None] = {}

    def used(name: str) -> bool:
        if fold(name) in needed or (use(name) if use else fold(name) not in dropped):
            return True
        unread[name] = None
        return False

    def optional(name: str) -> bool:
        if fold(name) in map(fold, given):
            return False
        stem = re.sub(r"_\d+$", "", name)
        is_input = fold(name) in with_parents(inputs) or is_within(stem, set(map(fold, inputs)))
        return is_within(name, dropped) or (bool(inputs) and not is_input)

    columns = [
        name for name, labels in given.items() if labels is None and name not in (bins or {})
    ]
    frame = as_table(data, text=[*text, *columns], decimal=decimal, use=used, optional=optional)
    orders = {n: aligned(v, n, data, len(frame)) for n, v in given.items() if v is not None}

    def select(labels: Mapping[str, np.ndarray]) -> Selection:
        added = pd.DataFrame(labels, frame.index)
        selected = select_columns(
            join_columns([frame.drop(columns=list(labels), errors="ignore"), added]),
            source,
            sensitive=list(attributes),
            target=target_name,
            group=list(group_parts),
            drop=[*drop, *aside],
            bins=bins,
            missing=missing,
            partial=partial,
            task=task,
            decimal=decimal,
        )
        outside = any(values is not None for values in attributes.values())
        return replace(
            selected,
            has_outside_labels=outside,
            unread=tuple(name for name in unread if name in frame),
        )

    likelier = {name: order for name, (order, _) in orders.items()}
    others = {name: other for name, (_, other) in orders.items() if other is not None}
    if not others:
        return select(likelier)
    why = order_warning(next(iter(others)))
    return replace(select(likelier), reordered=(select(likelier | others), why))
