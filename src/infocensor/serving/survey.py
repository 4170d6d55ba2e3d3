"""What no single shard can tell of itself, from one pass over the ids and attributes of all."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd

from infocensor.data.schema import text_columns
from infocensor.serving.client import Client
from infocensor.serving.ids import id_columns, typed_ids
from infocensor.serving.inspection import Inspection
from infocensor.support.errors import InputError
from infocensor.tables.frames import find_column, fold
from infocensor.tables.labels import MANY_CLASSES, label_keys
from infocensor.tables.reader import read_chunks
from infocensor.tables.shards import Shard, source_name
from infocensor.tables.suspects import FALSE_ALARM

# Of all shards together, and of each at least.
SAMPLE_ROWS, LEAST_SAMPLE = 100_000, 30
# A shard tells an attribute if this share of it would have to change class to be like the rest.
UNLIKE = 0.25
# Smaller shards may pass the checks of their inputs for want of rows.
SMALL_ROWS, INSPECTED_ROWS = 1000, 20_000


class Survey(NamedTuple):
    rows: list[int]
    # By id column, its type in all shards, or else text.
    id_types: dict[str, str]


def _tells(values: pd.Series) -> bool:
    """The first level of the index is the shard."""
    from scipy.stats import chi2, chi2_contingency  # Slow to import.

    labels = label_keys(values)
    numbers = pd.to_numeric(labels, errors="coerce")
    if labels.nunique() > MANY_CLASSES and numbers.count() == labels.count():
        labels = pd.qcut(numbers, 4, labels=False, duplicates="drop")
    labels = labels.dropna()
    # Many classes share columns, so that the table stays small.
    counts = pd.crosstab(labels.index.get_level_values(0), pd.factorize(labels)[0] % MANY_CLASSES)
    if min(counts.shape) < 2:
        # With no other shard to compare it with, one class alone is the sign.
        return counts.size == 1 and len(labels) >= LEAST_SAMPLE
    own, rest = (c.div(c.sum(axis=1), axis=0) for c in (counts, counts.sum() - counts))
    unlike = (own - rest).abs().sum(axis=1) / 2 > UNLIKE
    # One shard may stand out, by a G-test, or many small ones together.
    ratios = (own / (counts.sum() / len(labels))).where(counts > 0, 1)
    alone = chi2.sf(2 * (counts * np.log(ratios)).sum(axis=1), counts.shape[1] - 1) * len(counts)
    return bool((unlike & (np.minimum(alone, chi2_contingency(counts).pvalue) < FALSE_ALARM)).any())


def _refuse_parted(client: Client, source: str, shards: Sequence[Shard], sample: Any) -> None:
    """By the names of the files and folders, or by the attributes that the rows come with."""
    names = {unquote(n) for shard in shards for n in re.findall(r"([^/=]+)=", shard.name)}
    parted = sorted(filter(client.record.is_private, names))
    parted += [name for name in sample if _tells(sample[name])]
    if parted:
        raise InputError(
            f"{source_name(source)} is parted by '{parted[0]}', which a file for each shard would "
            "give away. Write all to one file, shuffle the rows, or pass --accept-leak. If the "
            "shards are by person, and the server knows whose each row is, pass --group."
        )


def _inspect(client: Client, source: str, shards: Sequence[Shard], options: dict[str, Any]) -> None:
    record = client.record
    layout = record.inputs.reading(query=options["query"], long_texts=options["long_texts"])
    inspection = Inspection(layout, source, options["unusual"])
    reading: Any = {"text": text_columns(layout), "decimal": options["decimal"]}
    for shard in shards:
        if inspection.rows < INSPECTED_ROWS:
            for chunk in read_chunks(shard, use=record.reads(), **reading):
                tokens = client.read(chunk, layout, shard)[0] if layout.kind == "tokens" else None
                inspection.count(chunk, tokens)
    inspection.refuse_unlike()
    inspection.report_gaps(record.variety, options["constant"])


def survey(client: Client, source: str, shards: Sequence[Shard], options: dict[str, Any]) -> Survey:
    """It refuses a division that tells an attribute, and small shards that are unsound together."""
    ids, group = id_columns(options["id_column"], options["group"]), options["group"]
    attributes = {fold(name): name for name in client.record.sensitive}
    wanted, each = {*attributes, *map(fold, ids)}, max(SAMPLE_ROWS // len(shards), LEAST_SAMPLE)
    reading: Any = {"text": ids, "decimal": options["decimal"], "use": lambda n: fold(n) in wanted}
    rows, types, samples = [0] * len(shards), dict[str, str](), {}
    for at, shard in enumerate(shards):
        parts = []
        for chunk in read_chunks(shard, **reading):
            rows[at] += len(chunk)
            typed_ids(chunk, ids, types, shard.name)
            held = {name: attributes[fold(name)] for name in chunk if fold(name) in attributes}
            labels = chunk[list(held)].rename(columns=held)
            # One person's rows are one piece of evidence.
            if group:
                labels = labels[~chunk[find_column(chunk, group, shard.name)].duplicated()]
            parts.append(labels.sample(min(each, len(labels)), random_state=0))
        if parts:
            part = pd.concat(parts)
            samples[at] = part.sample(min(each, len(part)), random_state=0)
    if not samples:
        raise InputError(f"{source_name(source)} has no rows of data.")
    if not options["accept_leak"]:
        _refuse_parted(client, source, shards, pd.concat(samples))
    small = [shard for shard, count in zip(shards, rows, strict=True) if count < SMALL_ROWS]
    if len(small) > 1:
        _inspect(client, source, small, options)
    return Survey(rows, types)
