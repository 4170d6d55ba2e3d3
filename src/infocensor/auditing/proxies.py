"""Finds a single column beside the embedding that explains a leak by itself."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from infocensor.attacks.counts import label_only
from infocensor.auditing.findings import AttributeAudit
from infocensor.auditing.sample import AuditSample
from infocensor.checks.issue import Issue, warning
from infocensor.data.dataset import Labels
from infocensor.tables.embeddings import embedding_among, vector_entries
from infocensor.tables.rounding import may_be_rounded, roundness
from infocensor.tables.values import numeric_values

BINS, MAX_COLUMNS, MAX_NAMED = 24, 200, 3
# A column explains a leak if it alone gives this share of the best attack's gain over chance.
EXPLAINED = 0.8


def _coarse_views(values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the column as a few classes: by size, and by how round its values are."""
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) > BINS:
        codes = np.digitize(values, np.quantile(values, np.arange(1, BINS) / BINS))
    yield "", codes
    if may_be_rounded(values):
        yield ", by how round its values are,", roundness(values) + 1


def _single_columns(table: pd.DataFrame) -> list[str]:
    """Returns the columns that are no part of a vector or an embedding."""
    in_vectors = vector_entries(table).union(embedding_among(table) or ())
    return [name for name in table.columns if name not in in_vectors][:MAX_COLUMNS]


def proxy_warnings(audit: AttributeAudit, sample: AuditSample) -> list[Issue]:
    """Returns a warning for each column that alone predicts the attribute about as well as all."""
    table, chance = sample.table.rest, audit.baseline("balanced")
    if audit.balanced_low <= chance or table.shape[1] < 2:
        return []
    proxies = {}
    for column in _single_columns(table):
        values = numeric_values(table[column], sample.table.source, missing=True)
        for manner, codes in _coarse_views(np.nan_to_num(values)):
            binned = Labels(torch.from_numpy(codes), ("",) * (codes.max() + 1))
            logits = sample.aggregator.pooled(
                {column: label_only(binned, sample.labels, sample.rows)}
            )
            attack = sample.evaluator.headline(logits, "balanced")
            explains = attack.accuracy - chance >= EXPLAINED * (audit.balanced_accuracy - chance)
            if explains and attack.low > chance:
                proxies[attack.accuracy, column] = manner
                break
    return [
        warning(
            "proxy_column",
            f"The column '{column}' alone{manner} predicts it with {accuracy:.1%} balanced "
            f"accuracy, where all columns together give {audit.balanced_accuracy:.1%}.",
            "If the server does not get that column, leave it out with --drop.",
        )
        for (accuracy, column), manner in sorted(proxies.items(), reverse=True)[:MAX_NAMED]
    ]
