"""`infocensor.audit`."""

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
from infocensor.auditing.equal_rows import as_copies
from infocensor.auditing.findings import Audit
from infocensor.auditing.lost_columns import lost_columns
from infocensor.auditing.neighbours import neighbours_among, read_reference, vectors
from infocensor.auditing.options import EqualRows, Options
from infocensor.auditing.subject import Subject, embeddings, encoded
from infocensor.data.membership import RARE, id_hashes, recognise, surely_seen
from infocensor.data.raw import read_inputs, tabled
from infocensor.data.schema import text_columns
from infocensor.data.storage import is_processed
from infocensor.leakage.certificate import Metric
from infocensor.models.censor import Censor
from infocensor.serving.model import Model, load
from infocensor.serving.wrapping import wrap
from infocensor.support.errors import InputError, refuse_idle
from infocensor.support.plugins import Plugin
from infocensor.support.runtime import flushed_denormals
from infocensor.support.text import names_in
from infocensor.tables.labels import Bins, Missing
from infocensor.tables.selection import Selection, load_selection
from infocensor.tables.suspects import looks_like_id
from infocensor.tables.values import DecimalMark

# With --all-new, more training rows than this share cannot be chance.
SURELY_SEEN = 0.1


def _audit_embeddings(chosen: Selection, options: Options, reference: pd.DataFrame | None) -> Audit:
    if options.releases > 1 or options.keyed:
        raise InputError(
            "--releases and --keyed need the encoder's noise, so give --model and raw inputs."
        )

    def view(rows: Selection) -> Subject:
        subject = embeddings(as_copies(rows) if options.equal_rows == "copies" else rows)
        if reference is None:
            return subject
        return subject._replace(raw=torch.tensor(reference.loc[rows.rest.index].to_numpy()))

    notes = [
        f"'{name}' looks like an id, but is audited as a feature. Leave it out with --drop."
        for name, column in chosen.rest.items()
        if looks_like_id(column)
    ]
    chosen, releases, _, raw = subject = view(chosen)
    if not releases.mean.any():
        notes.append("All rows have the same features. Is this the file that you meant?")
    found = run_audit(subject, options, notes, view=view)
    if raw is None:
        return found
    kept = neighbours_among(raw, vectors(chosen.rest, chosen.source), chosen)
    return found.model_copy(update={"neighbours": kept})


def _audit_model(
    chosen: Selection,
    data: Any,
    model: Model,
    options: Options,
    all_new: bool,
    constant: Sequence[str],
) -> Audit:
    def view(rows: Selection) -> Subject:
        inputs, contents = read_inputs(rows.whole, model.record.inputs, data, rows.source)
        seen, doubt = np.zeros(len(inputs), bool) if all_new else None, 0.0
        if not all_new and model.training_rows is not None:
            seen, doubt = recognise(
                contents, model.training_rows, np.random.default_rng(options.seed)
            )
            if rows.groups is not None and model.training_people is not None:
                seen = seen | torch.isin(id_hashes(rows.groups), model.training_people).numpy()
        subject = encoded(rows, model, inputs, seen, options, doubt, contents)
        copies = options.equal_rows == "copies"
        return subject._replace(chosen=as_copies(rows, inputs)) if copies else subject

    chosen, _, encoder, _ = subject = view(chosen)
    assert encoder is not None
    raw = None if is_processed(data) else chosen.whole
    losses = list(lost_columns(model.record, encoder.inputs, raw, constant))
    notes = [loss.message for loss in losses if not loss.whole]
    doubts = [loss.message for loss in losses if loss.whole]
    if options.keyed and chosen.groups is not None:
        doubts += filter(None, [model.record.telling_id(str(chosen.groups.name))])
    known = model.training_rows
    if (
        all_new
        and known is not None
        and (share := surely_seen(encoder.contents, known)) > SURELY_SEEN
    ):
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
    return run_audit(subject, options, notes, view=view, doubts=tuple(doubts))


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


def audit(
    data: Any,
    sensitive: Any,
    *,
    target: Any = None,
    drop: str | Sequence[str] = (),
    group: Any = None,
    model: Model | Censor | str | os.PathLike[str] | None = None,
    reference: Any = None,
    certified: bool = False,
    all_new: bool = False,
    budget: float | None = None,
    metric: Metric | None = None,
    releases: int = 1,
    min_accuracy: float | None = None,
    keyed: bool = False,
    missing: Missing = None,
    equal_rows: EqualRows | None = None,
    constant: str | Sequence[str] = (),
    attackers: Sequence[str] = (),
    bins: Bins | None = None,
    decimal: DecimalMark | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> Audit:
    """Measures how well `sensitive` can be inferred from a representation.

    `data` is a path (Parquet, CSV, TSV, .npz), data frame, array or tensor of embeddings. With
    `model` it holds that model's raw inputs: the bytes that `encode` would send are attacked, and
    de-censoring, repeated releases and the certificate join in; see `certify` for what that
    assumes. Rows that the model has seen are recognised and left out of it, unless `all_new`
    vouches that there are none. A bare `Censor` does not know its training rows: see `wrap`.
    With no model, `reference` holds the same rows before censoring. It adds the neighbours that
    are kept, and the attack that inverts the release.

    `sensitive` is a column name, a list of them, an array of labels or a dict of such arrays.
    `target` (the task label, for its floor) and `group` (whose rows stay on one side) are a name
    or an array. A series is matched to a frame by index.

    `budget` is in points over a blind guess, and gives each attribute a verdict for `releases`
    releases of a record. It applies to `metric`, or else to both accuracy and balanced accuracy.
    The other options are those of the command. The same table and seed give the same figures.
    """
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
    )
    if model is not None and reference is not None:
        raise InputError("Give a model or a reference, not both: a model has the raw rows already.")
    refuse_idle(
        ("--metric", metric and budget is None, "--budget"),
        ("--all-new", all_new and model is None, "--model"),
        ("--constant", constant and model is None, "--model"),
        ("--keyed", keyed and group is None, "each person's id as --group"),
        ("--equal-rows", equal_rows and group is not None, "a table with no --group"),
    )
    opened = _opened(model, data)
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
        text=text_columns(opened.record.inputs) if opened else (),
        missing=missing,
        partial=True,
        # Dropped columns, such as ids, show whether the reference's rows are the same.
        aside=() if reference is None else names_in(drop),
        use=opened.record.reads() if opened else None,
    )
    with flushed_denormals():
        if opened is None:
            before = None if reference is None else read_reference(reference, chosen, decimal)
            return _audit_embeddings(chosen, options, before)
        found = _audit_model(chosen, data, opened, options, all_new, names_in(constant))
    for error in found.errors:
        warnings.warn(error, stacklevel=2)
    return found
