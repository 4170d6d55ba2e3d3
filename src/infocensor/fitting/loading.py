"""From a user's table to what `fit` works on: a dataset with training, validation and test rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.retrieval import Queries
from infocensor.data.backbone import Backbone, Inputs
from infocensor.data.dataset import Dataset, Keeps, Labels, encode_labels, no_target
from infocensor.data.raw import cut_share, embedded, read_inputs, with_failures
from infocensor.data.schema import InputFormat, Schema
from infocensor.data.splits import SplitConfig, draw_splits
from infocensor.support.errors import InputError
from infocensor.support.settings import MIN_PEOPLE
from infocensor.tables.column_checks import (
    geometry_columns,
    looks_like_id,
    named_columns,
    proxy_columns,
)
from infocensor.tables.frames import find_column, find_columns, fold
from infocensor.tables.labels import Missing, check_classes, clean_labels, sort_classes
from infocensor.tables.selection import Selection
from infocensor.tables.transform import Hints, TableTransform
from infocensor.tables.vector_checks import refuse_false_vectors

MIN_ROWS, MIN_PROBE_LABELS = 250, 100
MAX_INPUT_CELLS = 400_000_000
# Equal, so that a certificate on the validation rows foretells the one on the test rows.
TEST_SHARE = VALIDATION_SHARE = 0.2


class Table(NamedTuple):
    """What `fit` knows of its rows, beside the dataset."""

    # The rows with any attribute, of which the dataset holds those with every label.
    labelled: Selection
    # The file or tensor that they came from.
    origin: Any
    notes: list[str]
    # Labels that training never sees. A row with none has the code -1.
    probes: dict[str, Labels]
    # The columns that are neither inputs nor labels.
    spare: pd.DataFrame
    queries: Queries | None = None


def with_inputs(labelled: Selection, named: Sequence[str], backbone: Backbone | None) -> Selection:
    """The selection with only its input columns left: those `named`, or else the evident ones."""
    source, rest = labelled.source, labelled.rest
    wanted = dict.fromkeys(c for name in named for c in find_columns(labelled.whole, name, source))
    for name in wanted.keys() - set(rest.columns):
        raise InputError(f"'{name}' cannot be an input, since it is a label or is dropped.")
    refuse_false_vectors(rest[list(wanted)] if wanted else rest, source)
    if not wanted:
        rest = named_columns(rest)
        rest = geometry_columns(rest, source) if labelled.target is None else rest
    return with_failures(labelled.reading(list(wanted or rest.columns)), backbone)


def read_probes(chosen: Selection, names: Sequence[str], missing: Missing) -> dict[str, Labels]:
    found = {}
    for name in (find_column(chosen.whole, name, chosen.source) for name in names):
        if name in chosen.sensitive:
            raise InputError(f"'{name}' is to be hidden, so it cannot be a probe.")
        column = clean_labels(chosen.whole[name], missing)
        check_classes(column.dropna(), chosen.source)
        if column.notna().sum() < MIN_PROBE_LABELS:
            raise InputError(f"The probe '{name}' needs {MIN_PROBE_LABELS} labelled rows.")
        found[name] = encode_labels(column, sort_classes(column.dropna().unique()))
    return found


def telling_ids(
    chosen: Selection, others: pd.DataFrame, dropped: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """The other columns that tell an attribute, and a note on each that may be taken for an id."""
    telling, ids = proxy_columns(others, chosen), [*dropped, *chosen.group_columns]
    return telling, [
        f"'{name}' tells {attribute} as an id, so `encode` refuses it as one."
        for name, attribute in telling.items()
        if fold(name) in map(fold, ids) or looks_like_id(others[name].dropna())
    ]


def kept_by(chosen: Selection, personal: bool) -> Keeps:
    if chosen.target is None:
        return "own_geometry" if personal else "geometry"
    return "classes" if chosen.amounts is None else "number"


def _target(chosen: Selection) -> Labels:
    if chosen.amounts is not None:
        return Labels(torch.tensor(chosen.amounts.to_numpy(np.float64)), ())
    return no_target(len(chosen.rest)) if chosen.target is None else encode_labels(chosen.target)


def _table_layout(
    chosen: Selection, training: np.ndarray, hints: Hints | None, personal: bool
) -> InputFormat:
    transform = TableTransform.fit(
        chosen.rest[training],
        chosen.source,
        hints=hints,
        keep_angles=chosen.target is None,
        centred=not personal,
        people=chosen.group_numbers()[training],
    )
    size = len(transform.features())
    if size * len(training) > MAX_INPUT_CELLS:
        raise InputError(
            f"{chosen.source} expands to {size * len(training):,} values, and the limit is "
            f"{MAX_INPUT_CELLS:,}. Use a sample of it, or drop columns with many categories."
        )
    return InputFormat(kind="vector", size=size, table=transform)


def inputs_of(
    chosen: Selection,
    training: np.ndarray,
    hints: Hints | None,
    backbone: Backbone | None,
    origin: Any,
    personal: bool = False,
) -> tuple[InputFormat, Inputs]:
    """With a `backbone`, the one column left holds its records, or their place in `origin`."""
    if backbone is None:
        layout = _table_layout(chosen, training, hints, personal)
        return layout, read_inputs(chosen.rest, layout, None, chosen.source)
    inputs = embedded(chosen.rest.iloc[:, 0], backbone, origin, chosen.source)
    size, name = inputs.values.shape[1], chosen.rest.columns[0]
    cut = cut_share(chosen.rest.iloc[:, 0], backbone)
    return InputFormat(kind="vector", size=size, column=name, backbone=backbone, cut=cut), inputs


def table_dataset(
    chosen: Selection,
    seed: int,
    hints: Hints | None = None,
    *,
    backbone: Backbone | None = None,
    origin: Any = None,
    held_out: bool = True,
    personal: bool = False,
) -> tuple[Dataset, Schema]:
    """Without `held_out`, every row is for training."""
    groups = chosen.group_numbers()
    roles = np.full(len(groups), "train")
    if held_out:
        if (count := len(np.unique(groups))) < MIN_ROWS:
            raise InputError(
                f"{chosen.source} has {count} labelled rows or groups; fit needs {MIN_ROWS}."
            )
        validation = VALIDATION_SHARE / (1 - TEST_SHARE)
        shares = SplitConfig(seed=seed, test=TEST_SHARE, validation=validation)
        roles = draw_splits(groups, shares, pd.DataFrame(chosen.sensitive))["split"]
    for column in (chosen.target, *chosen.sensitive.values()):
        if column is not None:
            check_classes(column, chosen.source)

    layout, inputs = inputs_of(chosen, roles == "train", hints, backbone, origin, personal)
    if chosen.target is None and layout.size < 2:
        raise InputError(
            "With no target, fit keeps the angles between rows, and needs two inputs or more."
        )
    data = Dataset(
        "vector",
        inputs.values,
        layout.size,
        Labels(torch.tensor(groups), ("",)) if personal else _target(chosen),
        {name: encode_labels(column) for name, column in chosen.sensitive.items()},
        chosen.rest.index.to_numpy(str),
        {"split": roles},
        groups,
        kept_by(chosen, personal),
        inputs.contents if backbone else None,
        shape=layout.shape,
    )
    return data, Schema(
        inputs=layout,
        target=None if chosen.target is None else str(chosen.target.name),
        sensitive=tuple(chosen.sensitive),
        bin_edges=chosen.bin_edges,
        private_columns=(),
        group_columns=chosen.joint_group(),
        exact_ids=bool(chosen.group_columns),
        text_target=chosen.has_text_target(),
        min_people=MIN_PEOPLE,
    )
