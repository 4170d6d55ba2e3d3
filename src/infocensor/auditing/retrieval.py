"""Measures the recall of a search over a model's releases, on rows that it has not seen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from infocensor.auditing.inputs import AuditInput
from infocensor.auditing.reference import neighbours_among
from infocensor.data.raw import read_inputs, tabled
from infocensor.data.schema import InputFormat, raw_columns, text_columns
from infocensor.data.splits import MIN_UNSEEN
from infocensor.leakage.neighbours import (
    Neighbours,
    own_neighbours,
    query_recall,
    rows_by_person,
    self_retrieval_recall,
)
from infocensor.models.release import Release
from infocensor.support.errors import InputError
from infocensor.support.randomness import seeded
from infocensor.tables.frames import find_column, fold, gather, with_parents
from infocensor.tables.ids import person_ids
from infocensor.tables.reader import as_table
from infocensor.tables.selection import Selection
from infocensor.tables.shards import source_name


class Queries(NamedTuple):
    """The user's real search queries, as inputs of the model."""

    inputs: Tensor
    # For a search within a person's records: whose each is, as a number of `group_numbers`.
    people: Tensor | None


def read_queries(queries: Any, layout: InputFormat, searched: Selection | None) -> Queries:
    """Reads queries from a table or a list of texts.

    `searched` is the table of records, if each query searches only one person's rows of it.
    """
    source = source_name(queries).replace("the data", "the queries")
    if isinstance(queries, list | tuple) and all(isinstance(text, str) for text in queries):
        queries = {raw_columns(layout)[0]: list(queries)}
    group = searched.group_columns if searched else ()
    needed = with_parents([*raw_columns(layout), *dict(gather(raw_columns(layout))), *group])
    frame = as_table(
        tabled(queries, layout.backbone),
        text=[*text_columns(layout), *group],
        optional=lambda name: fold(name) not in needed,
    )
    inputs = read_inputs(frame, layout.reading(query=True), queries, source).values
    if searched is None or searched.groups is None:
        return Queries(inputs, None)
    try:
        columns = [find_column(frame, name, source) for name in group]
    except InputError:
        # The queries name no person, so they are dealt out to the people in turn.
        people = torch.tensor(searched.group_numbers()).unique()
        return Queries(inputs, people[torch.arange(len(inputs)) % len(people)])
    ids = person_ids(frame[columns], source)
    numbers = ids.map(dict(zip(searched.groups, searched.group_numbers(), strict=True)))
    if numbers.isna().any():
        raise InputError(
            f"{source}, row {numbers.isna().idxmax()}: that '{ids.name}' has no labelled "
            f"records in {searched.source} to search."
        )
    return Queries(inputs, torch.tensor(numbers.to_numpy(int)))


def _fresh_draw(releases: Release, label: str) -> Tensor:
    """Returns another release of every row, with noise that is seeded by `label`."""
    with seeded(label):
        return releases.draw(torch.arange(len(releases.mean)))


def retrieval(
    audit_input: AuditInput, send: Callable[[Tensor], Release], queries: Queries | None
) -> Neighbours | None:
    """Returns the k-NN recall, the self-retrieval recall and the recall of any real queries.

    `send` gives the releases of any inputs. The result is None unless there is a model with no
    target, and enough rows that it has not seen.
    """
    working = audit_input.usable()
    encoder, unseen = working.encoder, working
    if encoder is None or encoder.record.task.predicts:
        return None
    if encoder.seen is not None:
        if (~encoder.seen).sum() < MIN_UNSEEN:
            return None
        unseen = working.take(pd.Series(~encoder.seen, working.table.rest.index))
    raw, released = unseen.inputs, unseen.releases.once()
    if encoder.record.personal:
        metrics = own_neighbours(raw, released, torch.tensor(unseen.table.group_numbers()))
    else:
        self_recall = self_retrieval_recall(raw, released, _fresh_draw(unseen.releases, "again"))
        metrics = neighbours_among(raw, released, unseen.table)
        metrics = metrics.model_copy(update={"found": self_recall})
    if queries is None:
        return metrics

    # The user's own index compares the embeddings as they came, and not centred.
    origin = encoder.record.inputs.origin()
    raw_queries = queries.inputs - origin
    sent_queries = _fresh_draw(send(queries.inputs), "queries")
    if queries.people is None:
        recalls = [query_recall(raw - origin, released, raw_queries, sent_queries)]
    else:
        records = rows_by_person(torch.tensor(working.table.group_numbers()))
        raw, released = working.inputs - origin, working.releases.once()
        recalls = [
            query_recall(
                raw[records[person]],
                released[records[person]],
                raw_queries[theirs],
                sent_queries[theirs],
            )
            for person, theirs in rows_by_person(queries.people).items()
        ]
    return metrics.model_copy(update={"queries": float(torch.cat(recalls).mean())})
