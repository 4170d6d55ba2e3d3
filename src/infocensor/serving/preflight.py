"""A pre-flight scan of the ids and attributes of all shards, for checks that need them all."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd

from infocensor.checks.input_drift import InputDriftCheck
from infocensor.checks.issue import enforce
from infocensor.checks.row_order import attribute_columns, class_codes, parts_differ
from infocensor.serving.client import Client
from infocensor.serving.encoding import reader_options
from infocensor.serving.ids import id_columns, typed_ids
from infocensor.support.errors import InputError
from infocensor.tables.frames import find_column, fold, with_parents
from infocensor.tables.reader import read_chunks
from infocensor.tables.shards import Shard, source_name

# The number of rows sampled from all shards together, and the minimum from each shard.
SAMPLE_ROWS, MIN_SHARD_SAMPLE = 100_000, 30
# Shards under SMALL_ROWS may be too small to fail an input drift check alone. They are checked
# together, until DRIFT_CHECK_ROWS have been read.
SMALL_ROWS, DRIFT_CHECK_ROWS = 1000, 20_000


class PreflightScan(NamedTuple):
    """The result of `scan_shards`."""

    # The number of rows in each shard.
    rows: list[int]
    # Each id column's type, which is text unless all shards agree on another.
    id_types: dict[str, str]


def _differs_by_shard(values: pd.Series) -> bool:
    """Returns whether a row's shard predicts its class. The index's first level is the shard."""
    codes = class_codes(values)
    shards = codes.index.get_level_values(0)
    if shards.nunique() == 1:
        # There is no other shard to compare with, so the only evidence is a single class.
        return codes.nunique() == 1 and len(codes) >= MIN_SHARD_SAMPLE
    return parts_differ(codes.to_numpy(), shards.to_numpy())


def _refuse_partitioned(client: Client, source: str, shards: Sequence[Shard], sample: Any) -> None:
    """Raises an InputError if the shards are partitioned by a private column.

    It looks for `column=value` in the shards' paths, and tests a `sample` of their attributes.
    """
    names = {unquote(n) for shard in shards for n in re.findall(r"([^/=]+)=", shard.name)}
    partitioned = sorted(filter(client.record.is_private, names))
    partitioned += [name for name in sample if _differs_by_shard(sample[name])]
    if partitioned:
        raise InputError(
            f"{source_name(source)} is partitioned by '{partitioned[0]}', so one output file "
            "for each shard would leak it. Write all rows to one file with --id, shuffle the "
            "rows, or pass --accept-leak. If the shards are by person, and the server knows "
            "whose each row is, pass --group."
        )


def _check_drift(
    client: Client, source: str, shards: Sequence[Shard], options: dict[str, Any]
) -> None:
    """Runs the input drift check on these shards as if they were one table."""
    record = client.record
    overrides = {key: options.get(key) for key in ("long_texts", "decimal", "dates")}
    layout = record.inputs.reading(query=options["query"], **overrides)
    drift_check = InputDriftCheck(layout, source, options["unusual"])
    ids = id_columns(options["id_column"], options["group"])
    read_options = reader_options(record, layout, ids, options["decimal"], False)
    for shard in shards:
        if drift_check.rows < DRIFT_CHECK_ROWS:
            for chunk in read_chunks(shard, **read_options):
                tokens = client.read(chunk, layout, shard)[0] if layout.kind == "tokens" else None
                drift_check.count(chunk, tokens)
    enforce(drift_check.issues())
    enforce(drift_check.missing_values(record.variety, options["constant"]))


def scan_shards(
    client: Client, source: str, shards: Sequence[Shard], options: dict[str, Any]
) -> PreflightScan:
    """Returns each shard's number of rows and the types of the id columns.

    It refuses a partitioning that leaks an attribute, and small shards that fail the input drift
    check when taken together.
    """
    ids = id_columns(options["id_column"], options["group"])
    group = id_columns(None, options["group"])
    needed, wanted = with_parents(ids), with_parents([*client.record.sensitive, *ids])
    per_shard = max(SAMPLE_ROWS // len(shards), MIN_SHARD_SAMPLE)
    read_options: Any = {
        "text": ids,
        "decimal": options["decimal"],
        "use": lambda name: fold(name) in wanted,
        "optional": lambda name: fold(name) not in needed,
        "every_row": True,
        "has_ids": bool(ids),
    }
    rows, types, samples = [0] * len(shards), dict[str, str](), {}
    for index, shard in enumerate(shards):
        parts = []
        for chunk in read_chunks(shard, **read_options):
            rows[index] += len(chunk)
            typed_ids(chunk, ids, types, shard.name)
            labels = attribute_columns(chunk, client.record.sensitive)
            # A person's rows are not independent evidence, so each person counts once.
            if group:
                people = chunk[[find_column(chunk, name, shard.name) for name in group]]
                labels = labels[~people.duplicated()]
            parts.append(labels.sample(min(per_shard, len(labels)), random_state=0))
        if parts:
            part = pd.concat(parts)
            samples[index] = part.sample(min(per_shard, len(part)), random_state=0)
    if not samples:
        raise InputError(f"{source_name(source)} has no rows of data.")
    if not options["accept_leak"]:
        _refuse_partitioned(client, source, shards, pd.concat(samples))
    small = [shard for shard, count in zip(shards, rows, strict=True) if count < SMALL_ROWS]
    if len(small) > 1:
        _check_drift(client, source, small, options)
    return PreflightScan(rows, types)
