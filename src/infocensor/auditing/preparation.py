"""Prepares a table of embeddings, or a model's raw inputs, for the attacks, and checks it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.arguments import ModelOptions
from infocensor.auditing.inputs import AuditInput, Options, embeddings, encoded
from infocensor.auditing.interpretations import View, as_copies
from infocensor.auditing.reference import centred_vectors, neighbours_among
from infocensor.auditing.retrieval import read_queries, retrieval
from infocensor.checks.columns import ids_as_features
from infocensor.checks.input_drift import InputDriftCheck
from infocensor.checks.issue import Issue, caveat, enforce, warning
from infocensor.checks.lost_columns import lost_columns
from infocensor.data.backbone import Backbone
from infocensor.data.membership import RARE, id_hashes, recognise, surely_seen
from infocensor.data.raw import blank_texts, cut_share, embedded, read_inputs, texts, with_failures
from infocensor.data.schema import InputFormat
from infocensor.data.splits import MIN_UNSEEN
from infocensor.data.storage import is_processed
from infocensor.leakage.neighbours import Neighbours
from infocensor.serving.id_order import is_in_id_order
from infocensor.serving.model import Model
from infocensor.support.errors import InputError
from infocensor.support.text import names_in
from infocensor.tables.embeddings import failed_rows
from infocensor.tables.frames import ENCODER_HASH, spread
from infocensor.tables.input_columns import is_saved_index
from infocensor.tables.labels import label_keys
from infocensor.tables.selection import Selection
from infocensor.tables.spare_columns import spare_columns
from infocensor.tables.vector_checks import refuse_false_vectors

# With --all-new, a larger share of matches with training rows than this cannot be chance.
SURELY_SEEN = 0.1
# `encode` writes the id first, so only this many columns are searched for it.
MAX_ID_COLUMNS = 10


class CheckedInput(NamedTuple):
    """An input that is ready to be attacked, with what its checks found."""

    audit_input: AuditInput
    # Returns the same for other rows of the table.
    view: View
    issues: list[Issue]
    # The columns that are neither inputs nor labels, if they are to be searched for ids.
    spare: pd.DataFrame | None
    # The retrieval metrics, if the vectors from before censoring are known.
    neighbours: Neighbours | None


def _spare_columns(table: Selection, data: Any, options: Options) -> pd.DataFrame | None:
    """Returns the columns to search for undeclared people, or None if --equal-rows settles that."""
    return None if options.equal_rows else spare_columns(table, data)


def _embed_column(
    table: Selection, data: Any, backbone: Backbone
) -> Callable[[Selection], Selection]:
    """Embeds the one input column, and returns a function that swaps it for its embeddings.

    Unlabelled rows are embedded too, unless they are blank, since a later check attacks them.
    """
    column = (table.with_gaps or table).rest.iloc[:, 0]
    column = column[column.index.isin(table.rest.index) | (texts(column) != "")]
    cut_share(column, backbone)  # Warns of texts that are cut.
    frame = spread("embedding", embedded(column, backbone, data, table.source).values.numpy())
    frame = frame.set_axis(column.index)

    def with_embeddings(rows: Selection) -> Selection:
        return replace(rows, rest=frame.reindex(rows.rest.index, fill_value=0))

    return with_embeddings


def _check_features(
    table: Selection, reference: pd.DataFrame | None
) -> tuple[Selection, list[Issue]]:
    """Drops saved indexes and marks failed embeddings. Returns the table and its issues."""
    indexes = [str(name) for name, cells in table.rest.items() if is_saved_index(cells)]
    issues = [
        warning("saved_index", f"'{name}' is taken for a saved index.", "To audit it, name it.")
        for name in indexes
    ]
    table = table.reading(list(table.rest.columns.drop(indexes)))
    refuse_false_vectors(table.rest, table.source)
    failed_in_reference = table.rest.index[:0] if reference is None else failed_rows(reference)
    return replace(table, failed=failed_rows(table.rest).union(failed_in_reference)), issues


def _label_order_issues(table: Selection, spare: pd.DataFrame | None) -> Iterator[Issue]:
    """Yields an issue for a table that `encode` has reordered.

    Labels that are added to it by position are those of other rows, and then nothing seems to leak.
    """
    columns = table.other_columns() if spare is None else spare
    ordered = [name for name in columns.columns[:MAX_ID_COLUMNS] if is_in_id_order(columns[name])]
    if not ordered:
        return
    message = (
        f"`encode` has ordered these rows by '{ordered[0]}', so labels in the order of its input "
        "do not belong to them."
    )
    fix = f"Join the labels to the table on '{ordered[0]}', and name their column as sensitive."
    if table.has_outside_labels:
        yield caveat("label_order", message, fix)
    # pandas keeps this mark when a column is assigned, and drops it in a join.
    elif ENCODER_HASH in table.whole.attrs:
        yield warning("label_order", message, fix)


def check_embeddings(
    table: Selection,
    data: Any,
    options: Options,
    reference: pd.DataFrame | None,
    backbone: Backbone | None,
) -> CheckedInput:
    """Checks a table whose features, or whose embeddings by `backbone`, are attacked as they are.

    `reference` holds the same rows before censoring, if the user gave them.
    """
    if options.releases > 1 or options.keyed:
        raise InputError(
            "--releases and --keyed need the encoder's noise, so give --model and raw inputs."
        )
    issues: list[Issue] = []
    if backbone is None:
        table, issues = _check_features(table, reference)
    spare = _spare_columns(table, data, options)
    with_embeddings = None if backbone is None else _embed_column(table, data, backbone)

    def view(rows: Selection) -> AuditInput:
        if with_embeddings is not None:
            rows = with_embeddings(rows)
        audit_input = embeddings(rows)._replace(is_embedded=backbone is not None)
        if options.equal_rows == "copies":
            audit_input = audit_input._replace(table=as_copies(rows, audit_input.inputs))
        if reference is None:
            return audit_input
        positions = reference.index.get_indexer(rows.rest.index)
        return audit_input._replace(raw=centred_vectors(reference, "the reference")[positions])

    if backbone is None:
        issues += ids_as_features(table.rest)
    audit_input = view(table)
    usable = audit_input.usable()
    table, releases, raw = usable.table, usable.releases, usable.raw
    if backbone is None and releases.mean.shape[1] > table.rest.shape[1]:
        issues.append(
            warning(
                "packed_bits",
                "The features may be packed bits, and were attacked as their bits too.",
            )
        )
    if not releases.mean.any():
        issues.append(
            warning(
                "constant_features",
                "All rows have the same features.",
                "Is this the file that you meant?",
            )
        )
    neighbours = None
    if raw is not None:
        neighbours = neighbours_among(raw, centred_vectors(table.rest, table.source), table)
    issues += _label_order_issues(table, spare)
    return CheckedInput(audit_input, view, issues, spare, neighbours)


def _model_view(
    model: Model, layout: InputFormat, data: Any, options: Options, *, all_new: bool
) -> View:
    """Returns a function that encodes rows as a client would, and marks the seen ones."""

    def view(rows: Selection) -> AuditInput:
        inputs, contents = read_inputs(rows.whole, layout, data, rows.source)
        seen = np.zeros(len(inputs), bool) if all_new else None
        # The share of rows that may be new, although they match a training row.
        ambiguous_share = 0.0
        if not all_new and model.training_rows is not None:
            rng = np.random.default_rng(options.seed)
            seen, ambiguous_share = recognise(contents, model.training_rows, rng)
            # A processed file numbers the people anew, and holds all of their rows.
            if not (rows.groups is None or model.training_people is None or is_processed(data)):
                ids = rows.groups if model.record.exact_ids else label_keys(rows.groups)
                seen = seen | torch.isin(id_hashes(ids), model.training_people).numpy()
        audit_input = encoded(rows, model, inputs, seen, options, ambiguous_share, contents)
        blank = blank_texts(rows.whole, layout, data)
        if model.task.predicts and blank.any():
            releases = audit_input.releases.withholding(torch.tensor(blank))
            audit_input = audit_input._replace(releases=releases)
        if options.equal_rows == "copies":
            return audit_input._replace(table=as_copies(rows, inputs))
        return audit_input

    return view


def check_model_inputs(
    table: Selection,
    data: Any,
    options: Options,
    model: Model,
    layout: InputFormat,
    model_options: ModelOptions,
) -> CheckedInput:
    """Encodes the table's raw inputs, and checks that they are like the model's new records.

    `layout` is the model's input format, with the user's changes to how values are read.
    """
    drift_check = InputDriftCheck(layout, data, model_options.unusual)
    constant = names_in(model_options.constant)
    queries = None
    if model_options.queries is not None:
        searched = table if options.personal else None
        queries = read_queries(model_options.queries, model.record.inputs, searched)

    if not is_processed(data):
        table = with_failures(table, model.record.inputs.backbone)
    view = _model_view(model, layout, data, options, all_new=model_options.all_new)
    audit_input = view(table)
    table, encoder = audit_input.table, audit_input.encoder
    assert encoder is not None
    usable = audit_input.usable()
    drift_check.count(usable.table.whole, usable.inputs)
    enforce(drift_check.issues())

    raw_rows = None if is_processed(data) else usable.table.whole
    issues = list(lost_columns(layout, model.record.variety, usable.inputs, raw_rows, constant))
    if options.keyed and table.groups is not None:
        messages = map(model.record.leaking_id_message, table.group_columns)
        issues += [caveat("leaking_id", message) for message in messages if message]
    if model_options.all_new and model.training_rows is not None:
        share = surely_seen(encoder.contents, model.training_rows)
        if share > SURELY_SEEN:
            message = f"At least {share:.0%} of the rows are training rows."
            issues.append(caveat("seen_rows", message, "Leave out --all-new."))
    if any(issue.severity == "caveat" for issue in issues):
        reason = "these rows are not like new records; see the warnings"
        encoder = replace(encoder, no_certificate=reason)
    if encoder.ambiguous_share > RARE:
        issues.append(
            warning(
                "shared_inputs",
                f"{encoder.ambiguous_share:.0%} of the rows may be new, but have the inputs of a "
                "training row. The certificate is loosened for them.",
                "If the model has seen none of these people, say so with --all-new.",
            )
        )
    audit_input = audit_input._replace(encoder=encoder)

    neighbours = retrieval(audit_input, model.distribution, queries)
    spare = _spare_columns(table, data, options)
    if queries is not None and neighbours is None:
        raise InputError(
            f"--queries needs at least {MIN_UNSEEN} rows that the model has not seen, to search "
            "among. Give more new rows."
        )
    return CheckedInput(audit_input, view, issues, spare, neighbours)
