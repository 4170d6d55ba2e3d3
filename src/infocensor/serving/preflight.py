"""What no single shard can tell of itself, from one pass over the ids and attributes of all."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd

from infocensor.serving.client import Client
from infocensor.serving.encoding import reader_options
from infocensor.serving.ids import id_columns, typed_ids
from infocensor.serving.input_drift import InputDriftCheck
from infocensor.serving.order_check import attribute_columns, class_codes, parts_differ
from infocensor.support.errors import InputError
from infocensor.tables.frames import find_column, fold, with_parents
from infocensor.tables.reader import read_chunks
from infocensor.tables.shards import Shard, source_name

# Of all shards together, and of each at least.
SAMPLE_ROWS, LEAST_SAMPLE = 100_000, 30
# Smaller shards may pass the checks of their inputs for want of rows.
SMALL_ROWS, INSPECTED_ROWS = 1000, 20_000


class PreflightScan(NamedTuple):
    rows: list[int]
    # By id column, its type in all shards, or else text.
    id_types: dict[str, str]


def _differs_by_shard(values: pd.Series) -> bool:
    """Whether a row's shard gives its class away. The first level of the index is the shard."""
    codes = class_codes(values)
    shards = codes.index.get_level_values(0)
    if shards.nunique() == 1:
        # With no other shard to compare it with, one class alone is the sign.
        return codes.nunique() == 1 and len(codes) >= LEAST_SAMPLE
    return parts_differ(codes.to_numpy(), shards.to_numpy())


def _refuse_partitioned(client: Client, source: str, shards: Sequence[Shard], sample: Any) -> None:
    """By the names of the files and folders, or by the attributes that the rows come with."""
    names = {unquote(n) for shard in shards for n in re.findall(r"([^/=]+)=", shard.name)}
    partitioned = sorted(filter(client.record.is_private, names))
    partitioned += [name for name in sample if _differs_by_shard(sample[name])]
    if partitioned:
        raise InputError(
            f"{source_name(source)} is partitioned by '{partitioned[0]}', which a file for "
            "each shard would give away. Write all to one file with --id, shuffle the rows, or "
            "pass --accept-leak. If the shards are by person, and the server knows whose each row "
            "is, pass --group."
        )


def _inspect(client: Client, source: str, shards: Sequence[Shard], options: dict[str, Any]) -> None:
    record = client.record
    stated = {key: options.get(key) for key in ("long_texts", "decimal", "dates")}
    layout = record.inputs.reading(query=options["query"], **stated)
    drift_check = InputDriftCheck(layout, source, options["unusual"])
    ids = id_columns(options["id_column"], options["group"])
    request = reader_options(record, layout, ids, options["decimal"], False)
    for shard in shards:
        if drift_check.rows < INSPECTED_ROWS:
            for chunk in read_chunks(shard, **request):
                tokens = client.read(chunk, layout, shard)[0] if layout.kind == "tokens" else None
                drift_check.count(chunk, tokens)
    drift_check.refuse_unlike()
    drift_check.report_gaps(record.variety, options["constant"])


def scan_shards(
    client: Client, source: str, shards: Sequence[Shard], options: dict[str, Any]
) -> PreflightScan:
    """It refuses a division that tells an attribute, and small shards that are unsound together."""
    ids, group = (
        id_columns(options["id_column"], options["group"]),
        id_columns(None, options["group"]),
    )
    needed, wanted = with_parents(ids), with_parents([*client.record.sensitive, *ids])
    each = max(SAMPLE_ROWS // len(shards), LEAST_SAMPLE)
    reading: Any = {
        "text": ids,
        "decimal": options["decimal"],
        "use": lambda name: fold(name) in wanted,
        "optional": lambda name: fold(name) not in needed,
        "every_row": True,
        "has_ids": bool(ids),
    }
    rows, types, samples = [0] * len(shards), dict[str, str](), {}
    for at, shard in enumerate(shards):
        parts = []
        for chunk in read_chunks(shard, **reading):
            rows[at] += len(chunk)
            typed_ids(chunk, ids, types, shard.name)
            labels = attribute_columns(chunk, client.record.sensitive)
            # One person's rows are one piece of evidence.
            if group:
                people = chunk[[find_column(chunk, name, shard.name) for name in group]]
                labels = labels[~people.duplicated()]
            parts.append(labels.sample(min(each, len(labels)), random_state=0))
        if parts:
            part = pd.concat(parts)
            samples[at] = part.sample(min(each, len(part)), random_state=0)
    if not samples:
        raise InputError(f"{source_name(source)} has no rows of data.")
    if not options["accept_leak"]:
        _refuse_partitioned(client, source, shards, pd.concat(samples))
    small = [shard for shard, count in zip(shards, rows, strict=True) if count < SMALL_ROWS]
    if len(small) > 1:
        _inspect(client, source, small, options)
    return PreflightScan(rows, types)
