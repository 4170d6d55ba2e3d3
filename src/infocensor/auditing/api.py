"""`infocensor.audit`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from infocensor.attacks.releases import Releases
from infocensor.auditing.engine import Encoder, Options, run_audit
from infocensor.auditing.findings import Audit
from infocensor.data.raw import model_inputs, text_columns
from infocensor.errors import InputError
from infocensor.evaluation import encode_all
from infocensor.membership import RARE, recognise
from infocensor.model import Model, load
from infocensor.runtime import flushed_denormals
from infocensor.tables.loading import load_selection
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.selection import Bins, Selection
from infocensor.tables.suspects import looks_like_id
from infocensor.tables.transform import numeric_values

MAX_FEATURES = 4096


def _embeddings(chosen: Selection) -> Releases:
    """Rescaled in float64, so that no column's size or offset is lost in float32."""
    rows, features = chosen.rest.shape
    if not 0 < features <= MAX_FEATURES:
        raise InputError(
            f"{chosen.source} has {features:,} feature columns; an audit takes 1 to "
            f"{MAX_FEATURES:,}."
        )
    matrix = np.empty((rows, features), np.float32)
    for position, (_, column) in enumerate(chosen.rest.items()):
        values = numeric_values(column, chosen.source, missing=False)
        values = values / 2 - np.median(values / 2)
        values /= np.abs(values).max() or 1
        matrix[:, position] = values / (values.std() or 1)
    return Releases(torch.from_numpy(matrix))


def audit(
    data: Any,
    sensitive: Any,
    *,
    target: Any = None,
    drop: str | Sequence[str] = (),
    group: Any = None,
    model: Model | str | os.PathLike[str] | None = None,
    all_new: bool = False,
    budget: float | None = None,
    bins: Bins | None = None,
    decimal: DecimalMark | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> Audit:
    """Measures how well `sensitive` can be inferred from a representation.

    `data` is a path (Parquet, CSV, TSV, .npz), data frame, array or tensor of embeddings. With
    `model` it holds that model's raw inputs, and de-censoring, repeated releases and the
    certificate join in; see `certify` for what the certificate assumes. Rows that the model has
    seen are recognised and left out of it, unless `all_new` vouches that there are none.

    `sensitive` is a column name, a list of them, an array of labels or a dict of such arrays.
    `target` (the task label, for its floor) and `group` (whose rows stay on one side) are a name
    or an array. `budget` is in points over the majority class, and gives each attribute a verdict.
    The same table and seed give the same figures.
    """
    options = Options(budget, confidence, seed, progress=progress or (lambda _: None))
    opened = model if model is None or isinstance(model, Model) else load(model)
    names = [sensitive] if isinstance(sensitive, str) else sensitive
    asked = {
        n.strip().casefold()
        for n in [*(names if isinstance(names, list | tuple) else ()), target]
        if isinstance(n, str)
    }
    # A model is audited on the bins that it was trained to hide.
    stored = (
        {n: e for n, e in opened.record.bin_edges.items() if n.casefold() in asked}
        if opened
        else {}
    )
    chosen = load_selection(
        data,
        sensitive,
        target=target,
        group=group,
        drop=drop,
        bins={**stored, **(bins or {})},
        decimal=decimal,
        text=text_columns(opened.record.inputs) if opened else (),
    )
    with flushed_denormals():
        if opened is None:
            warnings = [
                f"'{name}' looks like an id, but is audited as a feature. Leave it out with --drop."
                for name, column in chosen.rest.items()
                if looks_like_id(column)
            ]
            return run_audit(chosen, _embeddings(chosen), None, options, warnings)
        inputs = model_inputs(chosen.whole, opened.record.inputs, data, chosen.source)
        encoder, warnings = Encoder(opened.record, inputs, None), []
        if all_new:
            encoder = Encoder(opened.record, inputs, np.zeros(len(inputs), bool))
        elif opened.training_rows is not None:
            found = recognise(inputs, opened.training_rows, np.random.default_rng(seed))
            encoder = Encoder(opened.record, inputs, *found)
        if encoder.doubt > RARE:
            warnings.append(
                f"{encoder.doubt:.0%} of the rows may be new, but have the inputs of a training "
                "row. The certificate is loosened for them. If the model has seen none of these "
                "people, say so with --all-new."
            )
        return run_audit(chosen, encode_all(opened.censor, inputs), encoder, options, warnings)
