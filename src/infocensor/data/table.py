"""From a user's table to a dataset with training, validation and test rows."""

import numpy as np
import pandas as pd
import torch

from infocensor.data.dataset import Dataset
from infocensor.data.schema import InputFormat
from infocensor.data.splits import SplitConfig, draw_splits
from infocensor.support.errors import InputError
from infocensor.tables.dates import holds_dates
from infocensor.tables.frames import find_column, fold
from infocensor.tables.labels import check_classes, encode_labels
from infocensor.tables.numbers import is_number
from infocensor.tables.selection import Selection
from infocensor.tables.suspects import copies, looks_like_id
from infocensor.tables.transform import MAX_CATEGORIES, Hints, TableTransform

MIN_ROWS = 250
MANY_CLASSES = 20
MAX_INPUT_CELLS = 400_000_000
# Equal, so that a certificate on the validation rows foretells the one on the test rows.
TEST_SHARE = VALIDATION_SHARE = 0.2


def column_warnings(chosen: Selection, hints: Hints | None = None) -> list[str]:
    hints, warnings = hints or Hints(), []
    said = {
        find_column(chosen.whole, name, chosen.source)
        for name in (*hints.categorical, *hints.numeric)
    }
    for both in set(map(fold, hints.categorical)) & set(map(fold, hints.numeric)):
        raise InputError(f"'{both}' cannot be both --categorical and --numeric.")
    for labels in (c for c in (chosen.target, *chosen.sensitive.values()) if c is not None):
        classes = labels.unique()
        if (
            labels.name not in said
            and len(classes) > MANY_CLASSES
            and np.mean(list(map(is_number, classes))) > 0.8
        ):
            warnings.append(
                f"'{labels.name}' has {len(classes)} different numbers, and each becomes a class "
                "of its own. For an "
                f"amount, pass --bins '{labels.name}=4'. If they are classes, pass --categorical "
                f"'{labels.name}'."
            )
    for name, column in chosen.rest.items():
        if holds_dates(column) or name in said:
            continue
        if looks_like_id(column):
            warnings.append(f"'{name}' looks like an id. Leave it out with --drop.")
        elif chosen.target is not None and copies(column, chosen.target):
            warnings.append(
                f"'{name}' copies the target, which makes the accuracy meaningless. "
                "Leave it out with --drop."
            )
        elif not pd.api.types.is_numeric_dtype(column) and column.nunique() > MAX_CATEGORIES:
            warnings.append(
                f"'{name}' has {column.nunique():,} different values, and only the commonest "
                f"{MAX_CATEGORIES} are told apart. If they are amounts, pass --numeric."
            )
    return warnings


def table_dataset(
    chosen: Selection, seed: int, hints: Hints | None = None
) -> tuple[Dataset, InputFormat]:
    assert chosen.target is not None
    groups = chosen.group_numbers()
    if (count := len(np.unique(groups))) < MIN_ROWS:
        raise InputError(
            f"{chosen.source} has {count} labelled rows or groups; fit needs {MIN_ROWS}."
        )
    for column in (chosen.target, *chosen.sensitive.values()):
        check_classes(column, chosen.source)
    target = encode_labels(chosen.target)
    sensitive = {name: encode_labels(column) for name, column in chosen.sensitive.items()}
    # Not stratified: the certificate needs rows drawn without regard to their labels.
    validation = VALIDATION_SHARE / (1 - TEST_SHARE)
    roles = draw_splits(groups, SplitConfig(seed=seed, test=TEST_SHARE, validation=validation))[
        "split"
    ]

    transform = TableTransform.fit(chosen.rest[roles == "train"], chosen.source, hints=hints)
    size = len(transform.features())
    if size * len(groups) > MAX_INPUT_CELLS:
        raise InputError(
            f"{chosen.source} expands to {size * len(groups):,} values, and the limit is "
            f"{MAX_INPUT_CELLS:,}. Use a sample of it, or drop columns with many categories."
        )
    inputs = torch.from_numpy(transform.apply(chosen.rest, chosen.source))
    data = Dataset(
        "vector",
        inputs,
        size,
        target,
        sensitive,
        chosen.rest.index.to_numpy(str),
        {"split": roles},
        groups,
    )
    return data, InputFormat(kind="vector", size=size, table=transform)
