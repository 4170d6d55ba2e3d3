"""`infocensor.fit`."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from infocensor.auditing.equal_rows import as_copies
from infocensor.auditing.options import EqualRows, Options
from infocensor.auditing.render import audit_html
from infocensor.data.schema import Schema
from infocensor.data.table import column_warnings, table_dataset
from infocensor.fitting.conclusion import goal_finding, leak_findings, use_findings
from infocensor.fitting.held_out import held_out_figures
from infocensor.fitting.outlook import limit_sentences
from infocensor.fitting.report import FitReport, search_plot
from infocensor.fitting.search import Goal, Trial, search
from infocensor.fitting.trials import Bench
from infocensor.leakage.certificate import Metric
from infocensor.model.api import REPORT_FILES, Model
from infocensor.model.files import model_parts
from infocensor.models.methods import METHODS, method_class
from infocensor.models.methods.base import Method
from infocensor.models.networks import Mlp
from infocensor.models.recipe import RECIPES, config_at
from infocensor.models.tilt import LIMIT_STRENGTHS
from infocensor.support.errors import InputError, explain
from infocensor.support.files import json_bytes
from infocensor.support.plugins import Plugin
from infocensor.support.runtime import flushed_denormals
from infocensor.support.spec import suggest
from infocensor.tables.dates import DateOrder
from infocensor.tables.labels import Missing
from infocensor.tables.loading import load_selection
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.reader import UNTYPED
from infocensor.tables.selection import Bins, Selection
from infocensor.tables.transform import Hints


def _method(named: str) -> tuple[str, type[Method[Any]]]:
    if ":" in named:
        plugin = Plugin.find(named, Path())
        return plugin.name, method_class(named, plugin)
    if named not in METHODS:
        raise InputError(f"Unknown method '{named}'. {suggest(named, METHODS)}")
    return named, METHODS[named]


def _is_text(chosen: Selection) -> bool:
    assert chosen.target is not None
    kind = pd.api.types.infer_dtype(chosen.whole[chosen.target.name].astype(object))
    return kind == "string" and UNTYPED not in chosen.whole.attrs


@flushed_denormals()
def fit(
    data: Any,
    *,
    target: Any,
    sensitive: Any,
    drop: str | Sequence[str] = (),
    group: Any = None,
    bins: Bins | None = None,
    method: str = "infocensor",
    recipe: str = "default",
    strength: float | None = None,
    max_accuracy_loss: float = 1.5,
    budget: float | None = None,
    metric: Metric | None = None,
    releases: int = 1,
    missing: Missing = None,
    equal_rows: EqualRows | None = None,
    categorical: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    dates: DateOrder | None = None,
    epochs: int | None = None,
    dim: int | None = None,
    decimal: DecimalMark | None = None,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> Model:
    """Trains an encoder that predicts `target` and hides `sensitive`, and audits it.

    The table and its label arguments are as for `audit`. Rows are split 60/20/20 for training,
    choosing and the final figures, which are in the model's `report`.

    Unless `strength` (the method's λ) is given, it is searched for: the least leak within
    `max_accuracy_loss` points of an undefended model, or with `budget` the most accurate model
    whose certificate lies within that many points of a blind guess, for `metric` and `releases`
    as in `audit`. If that goal is missed, the nearest model is returned with a warning, and
    `report["goal_met"]` is False. So it is for a model of no use, or one that leaks more than
    the undefended one.

    `method="tilted"` sends only a class, which leaks least and has an exact certificate. Its
    curve is in `report["limit"]` whatever the method, as an estimate of the best possible.

    `categorical` and `numeric` name columns whose kind is not to be guessed, and `dates` settles
    one such as 01/02/2024. `report["columns"]` says how each was read.

    `method` is a name, or your own class as `path/to/file.py:Class` or `package.module:Class`.
    `recipe="authors"` trains InfoCensor with the authors' estimator and no warm-up.
    """
    method, kind = _method(method)
    if recipe not in RECIPES:
        raise InputError(f"Unknown recipe '{recipe}'. {suggest(recipe, RECIPES)}")
    if not (0 <= max_accuracy_loss <= 100 and 0 <= (strength or 0) < math.inf) or target is None:
        raise InputError(
            "fit needs a target, a strength of 0 or more, and a loss of 0 to 100 points."
        )
    if any(value is not None and value < 1 for value in (dim, epochs)):
        raise InputError("dim and epochs must be 1 or more.")
    tell = progress or (lambda _: None)
    options = Options(
        budget, seed=seed, progress=tell, metric=metric, releases=releases, equal_rows=equal_rows
    )
    said = {"categorical": categorical, "numeric": numeric}
    try:
        hints = Hints(
            dates=dates, **{n: (v,) if isinstance(v, str) else tuple(v) for n, v in said.items()}
        )
    except ValidationError as error:
        raise explain(error, "fit") from None
    labelled = load_selection(
        data,
        sensitive,
        target=target,
        group=group,
        drop=drop,
        bins=bins,
        decimal=decimal,
        text=hints.categorical,
        missing=missing,
        partial=True,
    )
    labelled = as_copies(labelled) if equal_rows == "copies" else labelled
    chosen = labelled.complete()
    assert chosen.target is not None
    suspects = column_warnings(chosen, hints)
    for suspect in suspects:
        warnings.warn(suspect, stacklevel=3)
    dataset, inputs = table_dataset(chosen, seed, hints)
    # A narrow representation learns its noise sooner, and certifies more tightly.
    dim = dim or min(max(16, 2 * len(dataset.target.classes)), 128)
    options.progress("choosing a schedule on undefended models")
    bench = Bench(dataset, chosen.group_numbers(), Mlp(dim=dim), seed, options=options)
    bench, reference = bench.tuned(epochs)
    undefended = bench.measure(reference, 0.0)
    goal = Goal((undefended.accuracy or 0) - max_accuracy_loss / 100, budget and budget / 100)

    def trained(value: float) -> Method[Any]:
        try:
            return bench.train(kind, config_at(kind, recipe, value, bench.metrics))[0]
        except ValidationError as error:
            raise explain(error, f"{method} at strength {value:g}") from None

    options.progress("estimating the limit")
    tilted = bench.tilted()
    limit = [tilted(value) for value in LIMIT_STRENGTHS]

    def attempt(value: float) -> Trial:
        options.progress(f"training {method} at strength {value:g}")
        return tilted(value) if kind is METHODS["tilted"] else bench.measure(trained(value), value)

    searched = strength is None and kind.has_strength()
    trials = search(attempt, kind.usual_strength, goal) if searched else [attempt(strength or 0.0)]
    if (best := goal.choose(trials)) is None:
        cure = (
            "Lower the strength."
            if undefended.status == "ok"
            else "Even an undefended model cannot predict the target."
        )
        raise InputError(f"Every model {trials[-1].status}, so none is kept. {cure}")
    schema = Schema(
        inputs=inputs,
        target=str(chosen.target.name),
        sensitive=tuple(dataset.sensitive),
        group=None if group is None or chosen.groups is None else str(chosen.groups.name),
        bin_edges=chosen.bin_edges,
        private_columns=(),
        text_target=_is_text(chosen),
    )
    model = Model(**vars(model_parts(method, trained(best.strength), dataset, schema)))
    found = held_out_figures(model, reference, dataset, labelled, options, suspects)
    findings = [
        goal_finding(goal, best, searched, found["audit"]),
        *use_findings(found["accuracy"], found["undefended_accuracy"], found["task_majority"]),
        *leak_findings(found["audit"], found["undefended_attacks"]),
    ]
    report = FitReport(
        method=method,
        strength=best.strength,
        schedule=bench.schedule,
        columns=inputs.table.readings() if inputs.table else {},
        rows={role: len(dataset.rows(role)) for role in ("train", "validation", "test")},
        undefended=undefended,
        trials=tuple(trials),
        limit=tuple(limit),
        outlook=" ".join(limit_sentences(goal, best, limit, sends_class=kind.release == "label")),
        goal_met=all(met for met, _ in findings),
        conclusion=" ".join(sentence for _, sentence in findings),
        **found,
    )
    if not report.goal_met:
        warnings.warn(report.conclusion, stacklevel=3)
    page = audit_html(report.audit).encode()
    contents = json_bytes(report.model_dump(mode="json")), page, search_plot(report)
    return replace(model, report_files=dict(zip(REPORT_FILES, contents, strict=True)))
