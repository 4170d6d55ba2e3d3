"""`infocensor.audit`: from a table, and any model or reference, to what the engine audits."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from infocensor.auditing.engine import run_audit
from infocensor.auditing.findings import Audit
from infocensor.auditing.inputs import (
    AuditInput,
    EqualRows,
    Options,
    embeddings,
    encoded,
)
from infocensor.auditing.interpretations import as_copies
from infocensor.auditing.lost_columns import lost_columns
from infocensor.auditing.reference import neighbours_among, read_reference, vectors
from infocensor.auditing.retrieval import read_queries, retrieval
from infocensor.data.backbone import Backbone, LongTexts
from infocensor.data.membership import RARE, id_hashes, recognise, surely_seen
from infocensor.data.raw import (
    blank_texts,
    cut_share,
    embedded,
    open_backbone,
    read_inputs,
    tabled,
    texts,
    with_failures,
)
from infocensor.data.schema import text_columns
from infocensor.data.splits import MIN_UNSEEN
from infocensor.data.storage import is_processed
from infocensor.evaluation.scoring import BudgetMetric
from infocensor.models.censor import Censor
from infocensor.serving.folder import record_refutation
from infocensor.serving.id_order import is_in_id_order
from infocensor.serving.input_drift import InputDriftCheck
from infocensor.serving.model import Model, load, wrap
from infocensor.support.errors import InputError, reject_unused_options
from infocensor.support.plugins import Plugin
from infocensor.support.runtime import DeviceChoice, flushed_denormals, placed
from infocensor.support.text import names_in
from infocensor.tables.column_checks import is_saved_index, looks_like_id, spare_columns
from infocensor.tables.embeddings import failed_rows, vector_entries
from infocensor.tables.frames import BARE, ENCODER_HASH, spread
from infocensor.tables.labels import Bins, Missing, label_keys
from infocensor.tables.selection import Selection, load_selection
from infocensor.tables.values import DateOrder, DecimalMark, holds_dates
from infocensor.tables.vector_checks import refuse_false_vectors

# With --all-new, more training rows than this share cannot be chance.
SURELY_SEEN = 0.1
MAX_ID_COLUMNS = 10


def _spare(chosen: Selection, data: Any, options: Options) -> pd.DataFrame | None:
    """They are read only to find people whom the user has not declared."""
    return None if options.equal_rows else spare_columns(chosen, data)


def _embedding(
    chosen: Selection, data: Any, backbone: Backbone
) -> Callable[[Selection], Selection]:
    """Gives any rows with their embeddings in place of their one column."""
    every = (chosen.with_gaps or chosen).rest.iloc[:, 0]
    every = every[every.index.isin(chosen.rest.index) | (texts(every) != "")]
    cut_share(every, backbone)
    frame = spread("embedding", embedded(every, backbone, data, chosen.source).values.numpy())
    frame = frame.set_axis(every.index)

    def swapped(rows: Selection) -> Selection:
        return replace(rows, rest=frame.reindex(rows.rest.index, fill_value=0))

    return swapped


def _pairing_caveats(chosen: Selection, spare: pd.DataFrame | None) -> tuple[list[str], list[str]]:
    """Returns the warnings, and the reasons against a pass, for a table that `encode` reordered.

    Labels that are added to it by position are those of other rows, and then nothing seems to leak.
    """
    columns = chosen.other_columns() if spare is None else spare
    # `encode` writes the id first.
    ordered = [name for name in columns.columns[:MAX_ID_COLUMNS] if is_in_id_order(columns[name])]
    if not ordered:
        return [], []
    caveat = (
        f"`encode` has ordered these rows by '{ordered[0]}', so labels in the order of its input "
        f"do not belong to them. Join the labels to the table on '{ordered[0]}', and name their "
        "column as sensitive."
    )
    if chosen.has_outside_labels:
        return [], [caveat]
    # pandas keeps this mark when a column is assigned, and drops it in a join.
    return [caveat] if ENCODER_HASH in chosen.whole.attrs else [], []


def _audit_embeddings(
    chosen: Selection,
    data: Any,
    options: Options,
    reference: pd.DataFrame | None,
    backbone: Backbone | None,
) -> Audit:
    if options.releases > 1 or options.keyed:
        raise InputError(
            "--releases and --keyed need the encoder's noise, so give --model and raw inputs."
        )

    notes = []
    if backbone is None:
        indexes = [str(name) for name, cells in chosen.rest.items() if is_saved_index(cells)]
        notes += [f"'{name}' is taken for a saved index. To audit it, name it." for name in indexes]
        chosen = chosen.reading(list(chosen.rest.columns.drop(indexes)))
        refuse_false_vectors(chosen.rest, chosen.source)
        before = chosen.rest.index[:0] if reference is None else failed_rows(reference)
        chosen = replace(chosen, failed=failed_rows(chosen.rest).union(before))
    spare = _spare(chosen, data, options)
    as_numbers = backbone and _embedding(chosen, data, backbone)

    def view(rows: Selection) -> AuditInput:
        subject = embeddings(rows := as_numbers(rows) if as_numbers else rows)
        if options.equal_rows == "copies":
            subject = subject._replace(chosen=as_copies(rows, subject.inputs))
        if reference is None:
            return subject
        return subject._replace(
            raw=vectors(reference, "the reference")[reference.index.get_indexer(rows.rest.index)]
        )

    entries = vector_entries(chosen.rest)
    notes += [
        f"'{name}' looks like an id, but is audited as a feature. If the server does not get it, "
        "leave it out with --drop."
        for name, column in chosen.rest.items()
        if backbone is None
        and name not in entries
        and looks_like_id(column)
        and not holds_dates(column)
    ]
    chosen, releases, _, raw = (subject := view(chosen)).working()
    if backbone is None and releases.mean.shape[1] > chosen.rest.shape[1]:
        notes.append("The features may be packed bits, and were attacked as their bits too.")
    if not releases.mean.any():
        notes.append("All rows have the same features. Is this the file that you meant?")
    kept = (
        None if raw is None else neighbours_among(raw, vectors(chosen.rest, chosen.source), chosen)
    )
    caveats, doubts = _pairing_caveats(chosen, spare)
    found = run_audit(
        subject,
        options,
        notes + caveats,
        view=view,
        doubts=tuple(doubts),
        spare=spare,
        neighbours=kept,
    )
    return found.model_copy(update={"backbone": backbone and backbone.describe()})


def _audit_model(
    chosen: Selection,
    data: Any,
    model: Model,
    options: Options,
    all_new: bool,
    constant: Sequence[str],
    drift_check: InputDriftCheck,
    queries: Any,
) -> Audit:
    asked = None
    if queries is not None:
        asked = read_queries(queries, model.record.inputs, chosen if options.personal else None)

    def view(rows: Selection) -> AuditInput:
        inputs, contents = read_inputs(rows.whole, drift_check.layout, data, rows.source)
        seen, doubt = np.zeros(len(inputs), bool) if all_new else None, 0.0
        if not all_new and model.training_rows is not None:
            seen, doubt = recognise(
                contents, model.training_rows, np.random.default_rng(options.seed)
            )
            # A processed file has numbers of its own for the people, and all of their rows.
            if not (rows.groups is None or model.training_people is None or is_processed(data)):
                ids = rows.groups if model.record.exact_ids else label_keys(rows.groups)
                seen = seen | torch.isin(id_hashes(ids), model.training_people).numpy()
        subject = encoded(rows, model, inputs, seen, options, doubt, contents)
        blank = blank_texts(rows.whole, drift_check.layout, data)
        if model.task.predicts and blank.any():
            subject = subject._replace(releases=subject.releases.withholding(torch.tensor(blank)))
        copies = options.equal_rows == "copies"
        return subject._replace(chosen=as_copies(rows, inputs)) if copies else subject

    if not is_processed(data):
        chosen = with_failures(chosen, model.record.inputs.backbone)
    chosen, _, encoder, _ = subject = view(chosen)
    assert encoder is not None
    working = subject.working()
    drift_check.count(working.chosen.whole, working.inputs)
    drift_check.refuse_unlike()
    raw = None if is_processed(data) else working.chosen.whole
    record = model.record.model_copy(update={"inputs": drift_check.layout})
    losses = list(lost_columns(record, working.inputs, raw, constant))
    notes = [loss.message for loss in losses if not loss.whole]
    doubts = [loss.message for loss in losses if loss.whole]
    if options.keyed and chosen.groups is not None:
        doubts += filter(None, map(model.record.leaking_id_message, chosen.group_columns))
    known = model.training_rows
    share = surely_seen(encoder.contents, known) if all_new and known is not None else 0
    if share > SURELY_SEEN:
        doubts.append(f"At least {share:.0%} of the rows are training rows. Leave out --all-new.")
    if doubts:
        encoder = replace(encoder, void="these rows are not like new records; see the warnings")
    if encoder.doubt > RARE:
        notes.append(
            f"{encoder.doubt:.0%} of the rows may be new, but have the inputs of a training "
            "row. The certificate is loosened for them. If the model has seen none of these "
            "people, say so with --all-new."
        )
    subject = subject._replace(encoder=encoder)
    neighbours, spare = retrieval(subject, model.distribution, asked), _spare(chosen, data, options)
    if asked and not neighbours:
        raise InputError(
            f"--queries needs {MIN_UNSEEN} rows that the model has not seen, to search."
        )
    return run_audit(
        subject, options, notes, view=view, doubts=tuple(doubts), spare=spare, neighbours=neighbours
    )


def _stored_bins(model: Model, data: Any, sensitive: Any, target: Any) -> Bins:
    """A model is audited on the bins that it was trained to hide."""
    if is_processed(data):
        return {}
    names = [*(sensitive if isinstance(sensitive, list | tuple) else [sensitive]), target]
    asked = {name.strip().casefold() for name in names if isinstance(name, str)}
    return {n: edges for n, edges in model.record.bin_edges.items() if n.casefold() in asked}


def _opened(model: Any, data: Any) -> Model | None:
    if isinstance(model, Censor):
        return wrap(model, data, trained_on=False)
    if isinstance(model, str | os.PathLike):
        return load(model)
    if model is None or isinstance(model, Model):
        return model
    raise InputError(
        f"The model is a {type(model).__name__}. Give a Model, its folder or a Censor. For any "
        "other encoder, audit its outputs, with its inputs as `reference`."
    )


@placed
def audit(
    data: Any,
    sensitive: Any,
    *,
    target: Any = None,
    drop: str | Sequence[str] = (),
    group: Any = None,
    records: int | None = None,
    unlinked: bool = False,
    model: Model | Censor | str | os.PathLike[str] | None = None,
    reference: Any = None,
    text: str | None = None,
    image: str | None = None,
    image_size: int | None = None,
    backbone: str | None = None,
    prompt: str | None = None,
    long_texts: LongTexts | None = None,
    known: int = 0,
    queries: Any = None,
    certified: bool = False,
    all_new: bool = False,
    budget: float | None = None,
    metric: BudgetMetric | None = None,
    releases: int = 1,
    min_accuracy: float | None = None,
    keyed: bool = False,
    missing: Missing = None,
    equal_rows: EqualRows | None = None,
    constant: str | Sequence[str] = (),
    unusual: str | Sequence[str] = (),
    attackers: Sequence[str] = (),
    bins: Bins | None = None,
    decimal: DecimalMark | None = None,
    dates: DateOrder | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    device: DeviceChoice | None = None,
    jobs: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Audit:
    """Measures how well `sensitive` can be inferred from a representation.

    Args:
        data: A path, data frame, array or tensor of embeddings. With `model`, of its raw inputs.
        sensitive: A column's name, a list of them, an array of labels or a dict of such arrays. A
            series is matched to a frame by index.
        target: The task's label, as a name or an array.
        group: Each row's person, likewise. Their records are pooled, and the verdict is for them.
            A list of columns' names, or a data frame, identifies a person by all together.
        records: How many records of a person the server holds. By default, all in the table.
        unlinked: Vouch that the server cannot tell which records are one person's.
        drop: Columns that are no features.
        model: A `Model`, its folder or a `Censor`. The bytes that it would send are attacked, and
            de-censoring and the certificate join in. If an attack beats the
            certificate, that is recorded in the folder, and `encode` then refuses the model.
        reference: With no model, the same rows before censoring.
        text, image, image_size, backbone, prompt: With no model, audit the raw embeddings of that
            column, as `fit` makes them.
        long_texts, unusual: As for a model's `encode`.
        known: With a personal model, judge a server that knows so many texts in every account.
        queries: With a model that has no target, real queries as rows of its inputs. Reports the
            share of each one's raw top ten that the release returns.
        budget: The points over a blind guess that give each attribute a verdict.
        metric: "accuracy", "balanced" or "exposure", if the budget is not to hold in all three.
        releases: How many releases of one record the verdict is for.
        certified: Let only a certificate pass.
        min_accuracy: The percentage that the task must reach too.
        keyed: Attack keyed noise, with `group` as the id.
        all_new: Vouch that the model has seen none of the rows. A bare `Censor` cannot tell.
        constant: Inputs that deployed rows lack too.
        missing: The words or numbers that mean "no value".
        equal_rows: With no `group`: whether alike rows are different "people", or "copies" of one.
        bins: By numeric label, a number of bins or their inner edges.
        decimal: A file's decimal mark, where that is not evident.
        dates: With a model, "day-first" or "month-first", if dates are not as in training.
        attackers: Your own classes, each as `path/to/file.py:Class`.
        confidence: Of the intervals and the certificate.
        seed: The same table and seed give the same figures.
        device: "cpu" or "cuda". By default a GPU, if there is one.
        jobs: How many cores to use, as processes or threads. By default torch's number of threads.
        progress: Is called with a line for each step.

    Example:
        found = infocensor.audit("z.parquet", "gender", drop="id", budget=5)
        sys.exit(found.exit_code)
    """
    opened = _opened(model, data)
    options = Options(
        budget,
        confidence,
        seed,
        progress=progress or (lambda _: None),
        metric=metric,
        releases=releases,
        min_accuracy=min_accuracy,
        keyed=keyed,
        equal_rows=equal_rows,
        attackers=tuple(Plugin.find(named, Path()) for named in attackers),
        certified=certified,
        grouped=group is not None,
        records=records,
        unlinked=unlinked,
        personal=opened is not None and opened.record.personal,
        known=known,
    )
    if model is not None and reference is not None:
        raise InputError("Give a model or a reference, not both: a model has the raw rows already.")
    reject_unused_options(
        ("--metric", metric and budget is None, "--budget"),
        ("--all-new", all_new and model is None, "--model"),
        ("--constant", constant and model is None, "--model"),
        ("--dates", dates and model is None, "--model"),
        ("--unusual", unusual and model is None, "--model"),
        (
            "--queries",
            queries is not None and (not opened or opened.task.predicts),
            "a --model that has no target",
        ),
        (
            "--backbone",
            backbone and (opened or reference is not None),
            "neither --model nor --reference",
        ),
        ("--keyed", keyed and group is None, "each person's id as --group"),
    )
    reading = {"prompt": prompt, "long_texts": None if opened else long_texts}
    embedder = open_backbone(data, backbone, text, image, image_size, **reading)
    if opened is not None and min_accuracy is not None and target is None:
        target = opened.record.target
    chosen = load_selection(
        tabled(data, opened.record.inputs.backbone if opened else None),
        sensitive,
        target=target,
        group=group,
        drop=drop,
        bins={**(_stored_bins(opened, data, sensitive, target) if opened else {}), **(bins or {})},
        decimal=decimal,
        text=text_columns(opened.record.inputs) if opened else list(filter(None, [text, image])),
        missing=missing,
        partial=True,
        # Dropped columns, such as ids, show whether the reference's rows are the same.
        aside=() if reference is None else names_in(drop),
        use=opened.record.reads() if opened else None,
        inputs=list(filter(None, [text, image])),
    )
    with flushed_denormals():
        if opened is None:
            before = None if reference is None else read_reference(reference, chosen, decimal)
            if column := text or image:
                chosen = chosen.reading([str(chosen.column(column).name)])
                chosen = with_failures(chosen, embedder)
            return _audit_embeddings(chosen, data, options, before, embedder)
        if not chosen.rest.attrs.get(BARE):
            chosen = chosen.reading(list(filter(opened.record.reads(), chosen.rest.columns)))
        layout = opened.record.inputs.reading(long_texts=long_texts, decimal=decimal, dates=dates)
        drift_check = InputDriftCheck(layout, data, unusual)
        asserted = names_in(constant)
        found = _audit_model(chosen, data, opened, options, all_new, asserted, drift_check, queries)
    for error in found.errors:
        warnings.warn(error, stacklevel=2)
    if found.errors and isinstance(model, str | os.PathLike):
        record_refutation(Path(model), opened.encoder_hash, found.errors[0])
    return found
