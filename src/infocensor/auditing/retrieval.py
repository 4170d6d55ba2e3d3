"""What a search over a model's releases still finds, among rows that the model has not seen."""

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
    found_again,
    own_neighbours,
    queries_kept,
    rows_by_person,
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
    inputs: Tensor
    # For a search within a person's records: whose each is, as a number of `group_numbers`.
    people: Tensor | None


def read_queries(given: Any, layout: InputFormat, searched: Selection | None) -> Queries:
    """`searched` is the table, if each query is for one person's rows of it."""
    source = source_name(given).replace("the data", "the queries")
    if isinstance(given, list | tuple) and all(isinstance(text, str) for text in given):
        given = {raw_columns(layout)[0]: list(given)}
    group = searched.group_columns if searched else ()
    needed = with_parents([*raw_columns(layout), *dict(gather(raw_columns(layout))), *group])
    frame = as_table(
        tabled(given, layout.backbone),
        text=[*text_columns(layout), *group],
        optional=lambda name: fold(name) not in needed,
    )
    inputs = read_inputs(frame, layout.reading(query=True), given, source).values
    if searched is None or searched.groups is None:
        return Queries(inputs, None)
    try:
        columns = [find_column(frame, name, source) for name in group]
    except InputError:
        # Nobody's in particular, so they go round the people.
        people = torch.tensor(searched.group_numbers()).unique()
        return Queries(inputs, people[torch.arange(len(inputs)) % len(people)])
    asking = person_ids(frame[columns], source)
    numbers = asking.map(dict(zip(searched.groups, searched.group_numbers(), strict=True)))
    if numbers.isna().any():
        raise InputError(
            f"{source}, row {numbers.isna().idxmax()}: that '{asking.name}' has no labelled "
            f"records in {searched.source} to search."
        )
    return Queries(inputs, torch.tensor(numbers.to_numpy(int)))


def _fresh(releases: Release, label: str) -> Tensor:
    with seeded(label):
        return releases.draw(torch.arange(len(releases.mean)))


def retrieval(
    subject: AuditInput, send: Callable[[Tensor], Release], queries: Queries | None
) -> Neighbours | None:
    """For a model with no target. `send` gives the releases of any inputs."""
    encoder, every = (subject := subject.working()).encoder, subject
    if encoder is None or encoder.record.task.predicts:
        return None
    if encoder.seen is not None:
        if (~encoder.seen).sum() < MIN_UNSEEN:
            return None
        subject = subject.take(pd.Series(~encoder.seen, subject.chosen.rest.index))
    raw, released = subject.inputs, subject.releases.once()
    if encoder.record.personal:
        found = own_neighbours(raw, released, torch.tensor(subject.chosen.group_numbers()))
    else:
        again = found_again(raw, released, _fresh(subject.releases, "again"))
        found = neighbours_among(raw, released, subject.chosen).model_copy(update={"found": again})
    if queries is None:
        return found

    # The user's own index compares the embeddings as they came, and not centred.
    origin = encoder.record.inputs.origin()
    asked, sent = queries.inputs - origin, _fresh(send(queries.inputs), "queries")
    if queries.people is None:
        kept = [queries_kept(raw - origin, released, asked, sent)]
    else:
        records = rows_by_person(torch.tensor(every.chosen.group_numbers()))
        raw, released = every.inputs - origin, every.releases.once()
        kept = [
            queries_kept(
                raw[records[person]], released[records[person]], asked[theirs], sent[theirs]
            )
            for person, theirs in rows_by_person(queries.people).items()
        ]
    return found.model_copy(update={"queries": float(torch.cat(kept).mean())})
