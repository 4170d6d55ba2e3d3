"""From a user's table to a dataset with training, validation and test rows."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch

from infocensor.data.backbone import Backbone
from infocensor.data.dataset import Dataset, Keeps, no_target
from infocensor.data.raw import embedded, read_inputs
from infocensor.data.schema import InputFormat
from infocensor.data.splits import SplitConfig, draw_splits
from infocensor.support.errors import InputError
from infocensor.tables.dates import holds_dates
from infocensor.tables.frames import find_column, fold
from infocensor.tables.labels import MANY_CLASSES, Labels, check_classes, encode_labels
from infocensor.tables.numbers import is_number
from infocensor.tables.selection import Selection
from infocensor.tables.suspects import copies, looks_like_id
from infocensor.tables.transform import MAX_CATEGORIES, Hints, TableTransform, embedding_among

MIN_ROWS = 250
MAX_INPUT_CELLS = 400_000_000
# Equal, so that a certificate on the validation rows foretells the one on the test rows.
TEST_SHARE = VALIDATION_SHARE = 0.2


def column_warnings(
    chosen: Selection, hints: Hints | None = None, *, inputs: bool = True, task_said: bool = False
) -> list[str]:
    hints, found = hints or Hints(), []
    said = {
        find_column(chosen.whole, name, chosen.source)
        for name in (*hints.categorical, *hints.numeric)
    }
    for both in set(map(fold, hints.categorical)) & set(map(fold, hints.numeric)):
        raise InputError(f"'{both}' cannot be both --categorical and --numeric.")
    for labels in (
        c
        for c in (None if task_said else chosen.target, *chosen.sensitive.values())
        if c is not None
    ):
        classes = labels.unique()
        if (
            labels.name not in said
            and len(classes) > MANY_CLASSES
            and np.mean(list(map(is_number, classes))) > 0.8
        ):
            found.append(
                f"'{labels.name}' has {len(classes)} different numbers, and each becomes a class "
                "of its own. For an amount, pass "
                f"{'--task regression or ' * (labels is chosen.target)}"
                f"--bins '{labels.name}=4'. If they are classes, pass --categorical "
                f"'{labels.name}'."
            )
    for name, column in chosen.rest.items() if inputs else ():
        if holds_dates(column) or name in said:
            continue
        if looks_like_id(column):
            found.append(f"'{name}' looks like an id. Leave it out with --drop.")
        elif chosen.target is not None and copies(column, chosen.target):
            found.append(
                f"'{name}' copies the target, which makes the accuracy meaningless. "
                "Leave it out with --drop."
            )
        elif not pd.api.types.is_numeric_dtype(column) and column.nunique() > MAX_CATEGORIES:
            found.append(
                f"'{name}' has {column.nunique():,} different values, and only the commonest "
                f"{MAX_CATEGORIES} are told apart. If they are amounts, pass --numeric."
            )
    return found


def geometry_columns(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """The columns whose geometry is meant. With no target to ignore it, an id would shape that."""
    if (names := embedding_among(frame)) and (
        others := [n for n in frame.columns if n not in names]
    ):
        warnings.warn(
            f"Only the embedding is an input, and not {', '.join(others[:10])}. To choose "
            "otherwise, pass --features.",
            stacklevel=2,
        )
        return frame[names]
    for name, column in frame.items():
        if looks_like_id(column):
            raise InputError(
                f"{source}: '{name}' looks like an id or a text. Leave it out with --drop, "
                "embed it with --text or --image, or name the inputs with --features."
            )
    return frame


def kept_by(chosen: Selection) -> Keeps:
    return (
        "geometry" if chosen.target is None else "classes" if chosen.amounts is None else "number"
    )


def _target(chosen: Selection) -> Labels:
    if chosen.amounts is not None:
        return Labels(torch.tensor(chosen.amounts.to_numpy(np.float64)), ())
    return no_target(len(chosen.rest)) if chosen.target is None else encode_labels(chosen.target)


def _table_layout(chosen: Selection, training: np.ndarray, hints: Hints | None) -> InputFormat:
    transform = TableTransform.fit(
        chosen.rest[training],
        chosen.source,
        hints=hints,
        keep_angles=chosen.target is None,
        people=chosen.group_numbers()[training],
    )
    size = len(transform.features())
    if size * len(training) > MAX_INPUT_CELLS:
        raise InputError(
            f"{chosen.source} expands to {size * len(training):,} values, and the limit is "
            f"{MAX_INPUT_CELLS:,}. Use a sample of it, or drop columns with many categories."
        )
    return InputFormat(kind="vector", size=size, table=transform)


def table_dataset(
    chosen: Selection,
    seed: int,
    hints: Hints | None = None,
    *,
    backbone: Backbone | None = None,
    origin: Any = None,
    held_out: bool = True,
) -> tuple[Dataset, InputFormat]:
    """With a `backbone`, the one column that is left holds its records, or their place in `origin`.

    Without `held_out`, every row is for training.
    """
    groups = chosen.group_numbers()
    roles = np.full(len(groups), "train")
    if held_out:
        if (count := len(np.unique(groups))) < MIN_ROWS:
            raise InputError(
                f"{chosen.source} has {count} labelled rows or groups; fit needs {MIN_ROWS}."
            )
        # Not stratified: the certificate needs rows drawn without regard to their labels.
        validation = VALIDATION_SHARE / (1 - TEST_SHARE)
        shares = SplitConfig(seed=seed, test=TEST_SHARE, validation=validation)
        roles = draw_splits(groups, shares)["split"]
    for column in (chosen.target, *chosen.sensitive.values()):
        if column is not None:
            check_classes(column, chosen.source)

    if backbone is None:
        layout = _table_layout(chosen, roles == "train", hints)
        inputs = read_inputs(chosen.rest, layout, None, chosen.source)
    else:
        inputs = embedded(chosen.rest.iloc[:, 0], backbone, origin, chosen.source)
        size, name = inputs.values.shape[1], chosen.rest.columns[0]
        layout = InputFormat(kind="vector", size=size, column=name, backbone=backbone)
    data = Dataset(
        "vector",
        inputs.values,
        layout.size,
        _target(chosen),
        {name: encode_labels(column) for name, column in chosen.sensitive.items()},
        chosen.rest.index.to_numpy(str),
        {"split": roles},
        groups,
        kept_by(chosen),
        inputs.contents if backbone else None,
    )
    return data, layout
