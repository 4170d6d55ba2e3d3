"""Splits a user's table into its target, sensitive attributes, groups and remaining columns."""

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
    bin_values,
    check_classes,
    clean_labels,
    is_continuous,
    label_keys,
    likely_codes,
    missing_words,
    read_continuous,
)
from infocensor.tables.reader import aligned, as_pandas, as_table, order_warning
from infocensor.tables.shards import source_name
from infocensor.tables.tags import refuse_joined_tags
from infocensor.tables.values import MISSING, DecimalMark

# A continuous target is cut into this many bins wherever classes are needed, such as to measure
# what the target itself leaks.
CONTINUOUS_TARGET_BINS = 10
# An attribute belongs to the person, and not to each record, if at most this share of the people
# have conflicting labels.
MAX_CONFLICT_SHARE = 0.1

TaskKind = Literal["classification", "regression"]


@dataclass(frozen=True)
class Selection:
    """The labelled rows of a user's table, with its columns split by their role."""

    source: str
    # All columns of the table.
    whole: pd.DataFrame
    # The columns that are neither labels, nor the group, nor dropped.
    rest: pd.DataFrame
    target: pd.Series | None
    sensitive: dict[str, pd.Series]
    groups: pd.Series | None
    # The number of rows that were left out.
    unlabelled: int
    bin_edges: dict[str, tuple[float, ...]]
    # This selection with the rows that lack an attribute too. None if there are no such rows, or
    # if the user has declared which values are missing.
    with_gaps: "Selection | None" = None
    # This selection with the labels in their other possible order, and the warning about that.
    reordered: "tuple[Selection, str] | None" = None
    # The values of a continuous target. `target` then holds their bins.
    amounts: pd.Series | None = None
    # The table's rows before any were left out.
    all_rows: pd.Index = field(default_factory=lambda: pd.Index([]))
    # The columns of the file that were not loaded.
    unread: tuple[str, ...] = ()
    # For each attribute, how many rows got their label from other rows of the same person.
    filled: dict[str, int] = field(default_factory=dict)
    # The rows whose text is blank or whose embedding failed. They are set aside.
    failed: pd.Index = field(default_factory=lambda: pd.Index([]))
    # Whether the failed rows still have other inputs, and so take part in training.
    partly_failed: bool = False
    # For each attribute, the classes that may be codes for a missing value. Like the placeholder
    # ids below, they are listed only if the user has not declared which values are missing.
    likely_codes: dict[str, list[float]] = field(default_factory=dict)
    # The columns that together identify a person.
    group_columns: tuple[str, ...] = ()
    # The ids, such as NA, that may stand for a missing id.
    placeholder_ids: tuple[str, ...] = ()
    # Whether an attribute was given beside the table, and not as one of its columns.
    has_outside_labels: bool = False

    def take(self, kept: pd.Series) -> "Selection":
        """Returns the rows where `kept` is true. The others are added to `unlabelled`."""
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
        """Returns the rows that have their inputs, every label, and their group."""
        columns = [c for c in (self.target, self.groups, *self.sensitive.values()) if c is not None]
        usable = self.usable() | self.partly_failed
        return self.take(pd.concat(columns, axis=1).notna().all(axis=1) & usable)

    def usable(self) -> pd.Series:
        """Returns a mask of the rows that are not in `failed`."""
        return pd.Series(~self.rest.index.isin(self.failed), self.rest.index)

    def reading(self, names: list[str]) -> "Selection":
        """Returns this selection with only these columns as inputs."""
        with_gaps = None if self.with_gaps is None else self.with_gaps.reading(names)
        reordered = None
        if self.reordered is not None:
            other, warning = self.reordered
            reordered = (other.reading(names), warning)
        return replace(self, rest=self.rest[names], with_gaps=with_gaps, reordered=reordered)

    def column(self, name: str) -> pd.Series:
        """Returns the input column of this name, ignoring case and surrounding spaces."""
        return self.rest[find_column(self.rest, name, self.source)]

    def other_columns(self) -> pd.DataFrame:
        """Returns the columns that are neither inputs nor labels: the group and the dropped."""
        target = [] if self.target is None else [self.target.name]
        labels = [*self.sensitive, *target]
        return self.whole.drop(columns=[*self.rest.columns, *labels])

    def has_text_target(self) -> bool:
        """Returns whether the target is known to be text, even if it spells numbers."""
        if self.target is None or UNTYPED in self.whole.attrs:
            return False
        if self.target.name in _class_names(self.whole):
            return True
        return pd.api.types.infer_dtype(self.whole[self.target.name].astype(object)) == "string"

    def joint_group(self) -> tuple[str, ...]:
        """Returns the group's columns if there are several, as a model stores them."""
        return self.group_columns if len(self.group_columns) > 1 else ()

    def group_numbers(self) -> np.ndarray:
        """Returns a number for each row's group. A row without a group gets its own number."""
        positions = np.arange(len(self.rest))
        numbers = positions if self.groups is None else pd.factorize(self.groups)[0]
        return np.where(numbers < 0, len(positions) + positions, numbers)


def _class_names(frame: pd.DataFrame) -> dict[str, list[str]]:
    """Returns the class names that the file stores for its integer columns, by column."""
    named: dict[str, list[str]] = json.loads(frame.attrs.get(CLASS_NAMES, "{}"))
    return {n: names for n, names in named.items() if n in frame and frame[n].dtype.kind in "iu"}


def _placeholder_ids(people: pd.Series) -> tuple[str, ...]:
    """Returns the ids that are common words for a missing value, such as NA."""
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
    """Splits a flat table into cleaned labels, groups and inputs, and keeps the labelled rows.

    With `partial`, a row needs only one attribute, and its other labels may be missing. If `task`
    is None, the target's values decide between classification and regression.
    """

    def find(name: str) -> str:
        return find_column(frame, name, source)

    attributes = list(dict.fromkeys(map(find, sensitive)))
    if target:
        target = find(target)
    group_columns = list(dict.fromkeys(map(find, names_in(group or ()))))
    if target in attributes:
        raise InputError(f"'{target}' cannot be both the target and a sensitive attribute.")
    if len(group_columns) == 1 and group_columns[0] in attributes:
        raise InputError(
            f"'{group_columns[0]}' cannot be both the group and a sensitive attribute: "
            "the attacker would never have seen the classes that it is scored on."
        )
    columns = {name: frame[name] for name in attributes}
    if target:
        columns[target] = frame[target]
    for name, names in _class_names(frame).items():
        if name in columns:
            is_labelled = label_keys(columns[name], missing).notna()
            columns[name] = columns[name].map(dict(enumerate(names))).where(is_labelled)

    def numbers(name: str) -> np.ndarray:
        """Returns a label column as floats, with NaN where it is missing."""
        present = frame[name]
        if missing is not None:
            present = present.where(label_keys(present, missing).notna())
        return read_continuous(present, source, decimal)

    edges, amounts = {}, None
    for name, requested_bins in (bins or {}).items():
        binned = find(name)
        if binned not in columns:
            raise InputError(f"Only the target or a sensitive column can be binned, not '{name}'.")
        if binned == target and task == "regression":
            raise InputError(
                f"--bins makes classes of '{name}', so it cannot be a regression's target."
            )
        columns[binned], edges[binned] = bin_values(
            frame[binned], numbers(binned), requested_bins, source
        )
    may_regress = task != "classification" and target not in edges
    if target and may_regress and (task or is_continuous(frame[target])):
        amounts = pd.Series(numbers(target), frame.index, name=target)
        columns[target], _ = bin_values(amounts, amounts.to_numpy(), CONTINUOUS_TARGET_BINS, source)
    labels = pd.DataFrame(
        {name: clean_labels(column, missing) for name, column in columns.items()}, frame.index
    )
    for name in attributes:
        if name not in edges:
            refuse_joined_tags(labels[name], source)
    people, placeholders = None, tuple[str, ...]()
    if group_columns:
        people = person_ids(frame[group_columns], source, missing_words(missing))
        warn_of_case(people)
        if missing is None:
            placeholders = _placeholder_ids(people)
    filled = {}
    if partial and group_columns:
        for name in attributes:
            # The adversary sees all of a person's records, even if only one carries the label.
            by_person = labels[name].groupby(np.asarray(people))
            if labels[name].isna().any() and (by_person.nunique() > 1).mean() <= MAX_CONFLICT_SHARE:
                completed = labels[name].fillna(by_person.transform("first"))
                filled[name] = completed.count() - labels[name].count()
                labels[name] = completed
    kept = labels.notna().all(axis=1)
    if people is not None:
        kept = kept & people.notna()
    if partial:
        kept = labels[attributes].notna().any(axis=1) | (not attributes)
    for name in columns:
        check_classes(labels.loc[kept, name].dropna(), source)

    not_inputs = {*labels, *group_columns}
    for name in drop:
        not_inputs.update(find_columns(frame, name, source))
    everything = Selection(
        source=source,
        whole=frame,
        rest=frame.drop(columns=list(not_inputs)),
        target=labels[target] if target else None,
        sensitive={name: labels[name] for name in attributes},
        groups=people,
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
    has_undeclared_missing = missing is None and labels[attributes].isna().any(axis=None)
    return replace(everything.take(kept), with_gaps=everything if has_undeclared_missing else None)


def _attribute_labels(sensitive: Any) -> dict[str, Any]:
    """Returns each attribute's labels by its name, or None for a column of the table."""
    if sensitive is None or isinstance(sensitive, str):
        return {sensitive: None} if sensitive else {}
    if isinstance(sensitive, Mapping | pd.DataFrame):
        return {str(name): values for name, values in sensitive.items()}
    # A list of labels has many repeats, and a list of column names does not.
    if isinstance(sensitive, list | tuple) and all(isinstance(name, str) for name in sensitive):
        names = dict.fromkeys(sensitive)
        if len(names) > len(sensitive) / 2 or len(sensitive) < 10:
            return names
    return {str(getattr(sensitive, "name", None) or "sensitive"): sensitive}


def _group_parts(group: Any) -> dict[str, Any]:
    """Returns the values of each part of a person's id by name, or None for a table's column."""
    if group is None or isinstance(group, str):
        return {group: None} if group else {}
    group = as_pandas(group)
    if isinstance(group, pd.DataFrame):
        return {str(name): values for name, values in group.items()}
    if isinstance(group, list | tuple):
        # No table of so few rows can be audited, so these are not one id for each row.
        if len(group) <= MAX_GROUP_COLUMNS and all(isinstance(name, str) for name in group):
            return dict.fromkeys(group)
        # Without the object dtype, NumPy would round large ids in a list of mixed types.
        group = np.fromiter(group, object)
    # A column given as a series keeps its name, so that it is removed from the inputs.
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
    """Reads a file, frame or array, and splits it as `select_columns` does.

    `sensitive`, `target` and `group` each name columns, or hold one value for each row. From a
    file, only the labels and the columns that `use` accepts are loaded: by default, all but `drop`.
    The columns in `aside` are loaded, but are not inputs. If `inputs` names any columns, the others
    may be of any type.
    """
    source, attributes = source_name(data), _attribute_labels(as_pandas(sensitive))
    if not (attributes or may_lack_attributes):
        raise InputError("Name at least one sensitive column, with --sensitive.")
    labels_by_name = dict(attributes)
    target_name = target
    if not (target is None or isinstance(target, str)):
        # A column given as a series keeps its name, so that it is removed from the inputs.
        target_name = str(getattr(target, "name", None) or "target")
    if target_name is not None:
        labels_by_name.setdefault(target_name, None if isinstance(target, str) else target)
    group_parts = _group_parts(group)
    labels_by_name = labels_by_name | {
        name: values for name, values in group_parts.items() if name not in labels_by_name
    }
    drop = names_in(drop)
    needed, dropped = with_parents([*labels_by_name, *aside]), set(map(fold, drop))
    unread: dict[str, None] = {}

    def used(name: str) -> bool:
        """Returns whether to load this column, and records it in `unread` if not."""
        if fold(name) in needed or (use(name) if use else fold(name) not in dropped):
            return True
        unread[name] = None
        return False

    def optional(name: str) -> bool:
        """Returns whether this column may be skipped if its type is not supported."""
        if fold(name) in map(fold, labels_by_name):
            return False
        stem = re.sub(r"_\d+$", "", name)
        is_input = fold(name) in with_parents(inputs) or is_within(stem, set(map(fold, inputs)))
        return is_within(name, dropped) or (bool(inputs) and not is_input)

    columns = [
        name
        for name, labels in labels_by_name.items()
        if labels is None and name not in (bins or {})
    ]
    frame = as_table(data, text=[*text, *columns], decimal=decimal, use=used, optional=optional)
    orders = {
        n: aligned(v, n, data, len(frame)) for n, v in labels_by_name.items() if v is not None
    }

    def select(labels: Mapping[str, np.ndarray]) -> Selection:
        """Returns the selection, with these separately given labels added to the table."""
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
    warning = order_warning(next(iter(others)))
    return replace(select(likelier), reordered=(select(likelier | others), warning))
