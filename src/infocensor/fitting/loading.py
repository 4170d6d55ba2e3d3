"""Turns a user's table into a dataset for `fit`, with training, validation and test rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.retrieval import Queries
from infocensor.checks.issue import Issue
from infocensor.data.backbone import Backbone, Inputs
from infocensor.data.dataset import Dataset, Keeps, Labels, encode_labels, no_target
from infocensor.data.raw import cut_share, embedded, read_inputs, with_failures
from infocensor.data.schema import InputFormat, Schema
from infocensor.data.splits import SplitConfig, draw_splits
from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.tables.column_transforms import Hints
from infocensor.tables.frames import find_column, find_columns
from infocensor.tables.input_columns import geometry_columns, named_columns
from infocensor.tables.labels import Missing, check_classes, clean_labels, sort_classes
from infocensor.tables.selection import Selection
from infocensor.tables.transform import TableTransform
from infocensor.tables.vector_checks import refuse_false_vectors

MIN_ROWS, MIN_PROBE_LABELS = 250, 100
MAX_INPUT_CELLS = 400_000_000
# These are equal, so that a certificate on the validation rows predicts the one on the test rows.
TEST_SHARE = VALIDATION_SHARE = 0.2


class Table(NamedTuple):
    """What `fit` knows of its rows, beside the dataset."""

    # The rows with any attribute, of which the dataset holds those with every label.
    labelled: Selection
    # The file or tensor that they came from.
    origin: Any
    # What the column checks found.
    issues: list[Issue]
    # Labels that training never sees. A row with none has the code -1.
    probes: dict[str, Labels]
    # The columns that are neither inputs nor labels.
    spare: pd.DataFrame
    queries: Queries | None = None
    # The text that each row was made from, if that is known.
    texts: pd.Series | None = None


def with_inputs(labelled: Selection, named: Sequence[str], backbone: Backbone | None) -> Selection:
    """Returns the table with only its input columns left: those `named`, or the evident ones."""
    source, rest = labelled.source, labelled.rest
    wanted = dict.fromkeys(c for name in named for c in find_columns(labelled.whole, name, source))
    for name in wanted.keys() - set(rest.columns):
        raise InputError(f"'{name}' cannot be an input, since it is a label or is dropped.")
    refuse_false_vectors(rest[list(wanted)] if wanted else rest, source)
    if not wanted:
        rest = named_columns(rest)
        rest = geometry_columns(rest, source) if labelled.target is None else rest
    return with_failures(labelled.reading(list(wanted or rest.columns)), backbone)


def read_probes(table: Selection, names: Sequence[str], missing: Missing) -> dict[str, Labels]:
    """Returns the labels of each named column, for linear probes to be scored on."""
    probes = {}
    for name in (find_column(table.whole, name, table.source) for name in names):
        if name in table.sensitive:
            raise InputError(f"'{name}' is to be hidden, so it cannot be a probe.")
        column = clean_labels(table.whole[name], missing)
        check_classes(column.dropna(), table.source)
        if column.notna().sum() < MIN_PROBE_LABELS:
            raise InputError(f"The probe '{name}' needs {MIN_PROBE_LABELS} labelled rows.")
        probes[name] = encode_labels(column, sort_classes(column.dropna().unique()))
    return probes


def task_key(table: Selection, personal: bool) -> Keeps:
    """Returns what the release must preserve, which is the task's key in `TASKS`."""
    if table.target is None:
        return "own_geometry" if personal else "geometry"
    return "classes" if table.amounts is None else "number"


def _target(table: Selection) -> Labels:
    """Returns the target's continuous values or its classes, or a placeholder if there is none."""
    if table.amounts is not None:
        return Labels(torch.tensor(table.amounts.to_numpy(np.float64)), ())
    return no_target(len(table.rest)) if table.target is None else encode_labels(table.target)


def _table_layout(
    table: Selection, training: np.ndarray, hints: Hints | None, personal: bool
) -> InputFormat:
    """Fits the transform from columns to input vectors, on the rows that `training` marks."""
    transform = TableTransform.fit(
        table.rest[training],
        table.source,
        hints=hints,
        keep_angles=table.target is None,
        centred=not personal,
        people=table.group_numbers()[training],
    )
    size = len(transform.features())
    if size * len(training) > MAX_INPUT_CELLS:
        raise InputError(
            f"{table.source} expands to {size * len(training):,} values, and the limit is "
            f"{MAX_INPUT_CELLS:,}. Use a sample of it, or drop columns with many categories."
        )
    return InputFormat(kind="vector", size=size, table=transform)


def inputs_of(
    table: Selection,
    training: np.ndarray,
    hints: Hints | None,
    backbone: Backbone | None,
    origin: Any,
    personal: bool = False,
) -> tuple[InputFormat, Inputs]:
    """Returns the input format, fitted on the rows that `training` marks, and all rows' inputs.

    With a `backbone`, the one column left holds its records, or their place in `origin`.
    """
    if backbone is None:
        layout = _table_layout(table, training, hints, personal)
        return layout, read_inputs(table.rest, layout, None, table.source)
    inputs = embedded(table.rest.iloc[:, 0], backbone, origin, table.source)
    size, name = inputs.values.shape[1], table.rest.columns[0]
    cut = cut_share(table.rest.iloc[:, 0], backbone)
    return InputFormat(kind="vector", size=size, column=name, backbone=backbone, cut=cut), inputs


def table_dataset(
    table: Selection,
    seed: int,
    hints: Hints | None = None,
    *,
    backbone: Backbone | None = None,
    origin: Any = None,
    held_out: bool = True,
    personal: bool = False,
) -> tuple[Dataset, Schema]:
    """Returns the table as a dataset that is split by person, and the schema to store with a model.

    Without `held_out`, every row is a training row.
    """
    groups = table.group_numbers()
    roles = np.full(len(groups), "train")
    if held_out:
        if (count := len(np.unique(groups))) < MIN_ROWS:
            raise InputError(
                f"{table.source} has {count} labelled rows or groups; fit needs {MIN_ROWS}."
            )
        validation = VALIDATION_SHARE / (1 - TEST_SHARE)
        shares = SplitConfig(seed=seed, test=TEST_SHARE, validation=validation)
        roles = draw_splits(groups, shares, pd.DataFrame(table.sensitive))["split"]
    for column in (table.target, *table.sensitive.values()):
        if column is not None:
            check_classes(column, table.source)

    layout, inputs = inputs_of(table, roles == "train", hints, backbone, origin, personal)
    if table.target is None and layout.size < 2:
        raise InputError(
            "With no target, fit keeps the angles between rows, and needs two inputs or more."
        )
    data = Dataset(
        "vector",
        inputs.values,
        layout.size,
        Labels(torch.tensor(groups), ("",)) if personal else _target(table),
        {name: encode_labels(column) for name, column in table.sensitive.items()},
        table.rest.index.to_numpy(str),
        {"split": roles},
        groups,
        task_key(table, personal),
        inputs.contents if backbone else None,
        shape=layout.shape,
    )
    return data, Schema(
        inputs=layout,
        target=None if table.target is None else str(table.target.name),
        sensitive=tuple(table.sensitive),
        bin_edges=table.bin_edges,
        private_columns=(),
        group_columns=table.joint_group(),
        exact_ids=bool(table.group_columns),
        text_target=table.has_text_target(),
        min_people=MIN_PEOPLE,
    )
