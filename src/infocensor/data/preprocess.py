"""Preprocessing a source into a cached Parquet file: sampling, splitting and featurising."""

from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from infocensor.data.dataset import GROUP, GROUP_HASH, INDEPENDENT
from infocensor.data.datasets.base import DatasetSpec, Features, Records
from infocensor.data.likeness import duplicate_clusters, has_many_repeats
from infocensor.data.membership import id_hashes
from infocensor.data.sources import files_in
from infocensor.data.splits import ROLE_COLUMNS, draw_splits, mark_one_per_group, own_parts
from infocensor.data.storage import DatasetRecord, stored_inputs, write_dataset
from infocensor.support.errors import InputError
from infocensor.support.files import atomic, sha256, write_json
from infocensor.support.fingerprints import code_hash, content_hash
from infocensor.support.runtime import DeviceChoice, computing
from infocensor.tables.labels import check_classes, sort_classes

DOWNLOADS = PurePosixPath("data/downloads")


def _undeclared(records: Records, attributes: pd.DataFrame, features: Features) -> str | None:
    """Returns the reason to think that people have several rows without a `group`, or None."""
    if not records.may_repeat:
        return None
    hint = "or `equal_rows: people` if every row is a different person's"
    if column := records.person_column:
        return f"{column.describe()} looks like a person's id. Declare it as the `group`, {hint}."
    inputs = stored_inputs(pa.table(features[1]).to_pandas(), features[0])
    for name in attributes:
        if has_many_repeats(duplicate_clusters(inputs, attributes[[name]])):
            return (
                f"Many rows are equal or near-equal. Declare people's ids as the `group`, {hint}."
            )
    return None


def _given_parts(recipe: DatasetSpec, records: Records, source: Path) -> NDArray[np.str_] | None:
    """Returns each row's part according to `split.column`, or None if no such column is set."""
    if (column := recipe.split.column) is None:
        return None
    if records.parts is None:
        raise InputError("split.column is for a dataset of your own. This one has no such column.")
    if records.person_column:
        # Without a declared group, nothing could check that the split keeps people apart.
        raise InputError(
            f"{source}: {records.person_column.describe()} looks like a person's id, and "
            f"'{column}' may put one person's rows in different parts. Declare the id as the "
            "`group`, or declare `equal_rows: people` if every row is a different person's."
        )
    return own_parts(records.parts, records.groups, str(source))


def preprocess(
    recipe: DatasetSpec,
    source: Path,
    destination: Path,
    records: Records | None = None,
    fold: int = 0,
) -> DatasetRecord:
    """Samples, splits and featurises a source, writes it to `destination` and returns its record.

    A JSON copy of the record, which says what was kept and dropped, is written beside it. Pass
    `records` if the source has been read already.
    """
    records = records or recipe.read(source)
    rows = recipe.sampled_rows(len(records.raw))
    dropped = Counter(records.dropped) + Counter(not_sampled=len(records.raw) - len(rows))
    raw, labels = records.raw.iloc[rows], records.labels.iloc[rows]
    for _, column in labels.items():
        check_classes(column, str(source))
    groups = rows if records.groups is None else pd.factorize(records.groups.iloc[rows])[0]
    parts = _given_parts(recipe, records, source)
    user_parts = None if parts is None else parts[rows]
    roles = draw_splits(groups, recipe.split, labels[list(recipe.attributes())], user_parts, fold)
    if records.groups is not None:
        roles[INDEPENDENT] = mark_one_per_group(groups, recipe.split.seed)
    training = pd.Series(groups)[roles["split"] == "train"]
    inputs, features = recipe.featurise(raw, training, str(source))

    class_names = {str(name): sort_classes(column.unique()) for name, column in labels.items()}
    columns = {"row_id": raw.index.to_numpy(str), **roles}
    if records.groups is not None:
        columns |= {GROUP: groups, GROUP_HASH: id_hashes(records.groups.iloc[rows]).numpy()}
    for added in ({name: labels[name].to_numpy(str) for name in class_names}, features):
        if clashes := sorted({*columns, *ROLE_COLUMNS, GROUP} & added.keys()):
            raise InputError(
                f"{source}: the name '{clashes[0]}' is taken in the processed file. "
                "Rename that column or attribute, or list the column under `drop`."
            )
        columns |= added
    left_out = ", ".join(f"{n:,} ({why.replace('_', ' ')})" for why, n in (+dropped).items())
    protocol = recipe.split.describe(
        len(raw),
        None if records.groups is None else len(np.unique(groups)),
        own_validation=user_parts is not None and "validation" in user_parts,
    )
    if left_out:
        protocol += f" Left out before that: {left_out}."
    record = DatasetRecord(
        rows=len(raw),
        features=inputs.size if inputs.kind == "vector" else None,
        target=next((name for name in class_names if name not in recipe.attributes()), None),
        keeps=recipe.keeps,
        sensitive=recipe.attributes(),
        identifying=recipe.identifying,
        classes={name: len(classes) for name, classes in class_names.items()},
        class_names=class_names,
        dropped=dict(sorted((+dropped).items())),
        published=records.published,
        undeclared=_undeclared(records, labels[list(recipe.attributes())], (inputs, features)),
        inputs=inputs,
        private_columns=tuple(dict.fromkeys([*class_names, *records.private_columns])),
        group=None if records.groups is None else str(records.groups.name),
        group_columns=records.group_columns,
        exact_ids=records.groups is not None,
        bin_edges=records.bin_edges,
        telling_columns=records.proxy_columns,
        text_target=records.text_target,
        min_people=recipe.min_people,
        fold=fold if recipe.split.folds else None,
        protocol=protocol,
    )
    write_dataset(destination, columns, record)
    write_json(destination.with_suffix(".json"), record.model_dump(mode="json", exclude={"inputs"}))
    return record


def describe(name: str, record: DatasetRecord) -> str:
    """Returns a summary of a processed dataset for the terminal."""
    features = f", {record.features} features" if record.features else ""
    classes = ", ".join(f"{label} {count}" for label, count in record.classes.items())
    lines = [f"{name}: kept {record.rows:,} rows{features}. Classes: {classes}."]
    lines += [f"  dropped {count:>7,}  {reason}" for reason, count in record.dropped.items()]
    if record.inputs.cut:
        lines.append(f"  {record.inputs.cut:.1%} of the texts are cut short.")
    if record.undeclared:
        lines.append(f"  It gets no certificate. {record.undeclared}")
    return "\n".join(lines)


def is_download(source: str) -> bool:
    """Returns whether the source is one that we download, which its folder shows."""
    return PurePosixPath(source).parent == DOWNLOADS


def locate_source(name: str, recipe: DatasetSpec, source: str, root: Path, state: Path) -> Path:
    """Returns the source's path on disk. One under data/downloads is fetched first."""
    path = recipe.download(state / "downloads") if is_download(source) else root / source
    if path is None or not path.exists():
        raise InputError(
            f"The {name} data is not at {source}. Run `infocensor data add {name} PATH`, "
            "or `dvc pull` if it was added on another machine."
        )
    return path


def prepared_files(
    recipe: DatasetSpec, source: Path, state: Path, device: DeviceChoice
) -> list[Path]:
    """Returns the processed Parquet file of each fold, from the cache under `state` if possible.

    Each fold has its own file, since its scaling and vocabulary are fitted on its training rows.
    """
    files = files_in(source) if source.is_dir() else [source]
    contents = [(file.relative_to(source).as_posix(), sha256(file)) for file in files]
    code = code_hash((preprocess.__module__, type(recipe).__module__))
    key = content_hash([recipe.model_dump(mode="json"), recipe.fingerprint(), contents, code])
    folder = state / "processed" / key[:32]
    paths = [folder / f"{fold}.parquet" for fold in range(recipe.split.folds or 1)]
    if not all(path.is_file() for path in paths):
        with atomic(folder, folder=True) as scratch, computing(device):
            records = recipe.read(source)
            for fold, path in enumerate(paths):
                preprocess(recipe, source, scratch / path.name, records, fold)
    return paths
