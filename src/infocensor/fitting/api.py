"""`infocensor.fit`."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from infocensor.attacks.scoring import Attack
from infocensor.auditing.engine import run_audit
from infocensor.auditing.equal_rows import as_copies
from infocensor.auditing.findings import Audit
from infocensor.auditing.options import EqualRows, Options
from infocensor.auditing.render import audit_html
from infocensor.auditing.section import Section
from infocensor.auditing.subject import Subject, encoded
from infocensor.data.raw import model_inputs
from infocensor.data.schema import Schema
from infocensor.data.table import TEST_SHARE, column_warnings, table_dataset
from infocensor.fitting.conclusion import goal_finding, leak_findings, use_findings
from infocensor.fitting.report import FitReport, search_plot
from infocensor.fitting.search import Goal, Trial, search
from infocensor.fitting.trials import Bench, mean_accuracy
from infocensor.leakage.certificate import Metric
from infocensor.leakage.fairness import fairness_figures
from infocensor.model.api import REPORT_FILES, Model
from infocensor.model.files import model_parts
from infocensor.models.censor import Censor
from infocensor.models.methods import METHODS, method_class
from infocensor.models.methods.base import Method
from infocensor.models.networks import Mlp
from infocensor.models.recipe import RECIPES, config_at
from infocensor.models.release import encode_all
from infocensor.support.errors import InputError, explain
from infocensor.support.files import json_bytes
from infocensor.support.plugins import Plugin
from infocensor.support.runtime import flushed_denormals
from infocensor.support.seeding import derive_seed
from infocensor.support.spec import suggest
from infocensor.tables.labels import Missing
from infocensor.tables.loading import load_selection
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.selection import Bins, Selection
from infocensor.training.evaluation import majority_rate, predict_rows


def _method(named: str) -> tuple[str, type[Method[Any]]]:
    if ":" in named:
        plugin = Plugin.find(named, Path())
        return plugin.name, method_class(named, plugin)
    if named not in METHODS:
        raise InputError(f"Unknown method '{named}'. {suggest(named, METHODS)}")
    return named, METHODS[named]


def _audit(
    model: Model, chosen: Selection, roles: pd.Series, options: Options, notes: list[str]
) -> tuple[Audit, Subject]:
    # Clients also send rows that lack a label for training, so the same share of those is tested.
    people = chosen.group_numbers()
    drawn = np.random.default_rng(derive_seed("untrained", options.seed)).random(people.max() + 1)
    roles = roles.reindex(chosen.rest.index).groupby(people).transform("first")
    seen = roles.index[np.where(roles.isna(), drawn[people] >= TEST_SHARE, roles != "test")]

    def view(rows: Selection) -> Subject:
        inputs = model_inputs(rows.rest, model.record.inputs, None, rows.source)
        return encoded(rows, model, inputs, rows.rest.index.isin(seen), options)

    subject = view(chosen)
    return run_audit(*subject, options, notes, view=view), subject


def _undefended_attacks(
    subject: Subject, censor: Censor, options: Options
) -> dict[str, dict[Metric, Attack]]:
    """On the rows that the audit scored."""
    plain, found = subject._replace(releases=encode_all(censor, subject.inputs)), {}
    for name, column in subject.chosen.sensitive.items():
        options.progress(f"{name}: attacking the undefended model")
        section = Section(plain, [column], options)
        attempts = section.attackers.quick(section.releases)
        found[name] = {metric: section.judge.best(attempts, metric) for metric in options.metrics}
    return found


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
    options = Options(
        budget,
        seed=seed,
        progress=progress or (lambda _: None),
        metric=metric,
        releases=releases,
        equal_rows=equal_rows,
    )
    labelled = load_selection(
        data,
        sensitive,
        target=target,
        group=group,
        drop=drop,
        bins=bins,
        decimal=decimal,
        missing=missing,
        partial=True,
    )
    labelled = as_copies(labelled) if equal_rows == "copies" else labelled
    chosen = labelled.complete()
    assert chosen.target is not None
    suspects = column_warnings(chosen)
    for suspect in suspects:
        warnings.warn(suspect, stacklevel=3)
    dataset, inputs = table_dataset(chosen, seed)
    # A narrow representation learns its noise sooner, and certifies more tightly.
    dim = dim or min(max(16, 2 * len(dataset.target.classes)), 128)
    options.progress("choosing a schedule on undefended models")
    bench = Bench(dataset, chosen.group_numbers(), Mlp(dim=dim), seed, options=options)
    bench, reference = bench.tuned(epochs)
    undefended = bench.measure(reference, 0.0)
    goal = Goal((undefended.accuracy or 0) - max_accuracy_loss / 100, budget and budget / 100)
    models: dict[float, Method[Any]] = {}

    def attempt(value: float) -> Trial:
        options.progress(f"training {method} at strength {value:g}")
        try:
            models[value], _ = bench.train(kind, config_at(kind, recipe, value), reference)
        except ValidationError as error:
            raise explain(error, f"{method} at strength {value:g}") from None
        return bench.measure(models[value], value)

    searched = strength is None and kind.has_strength()
    trials = search(attempt, kind.usual_strength, goal) if searched else [attempt(strength or 0.0)]
    if (best := goal.choose(trials)) is None:
        cure = (
            "Lower the strength."
            if undefended.status == "ok"
            else "Even an undefended model cannot predict the target."
        )
        raise InputError(f"Every model {trials[-1].status}, so none is kept. {cure}")
    trained, test = models[best.strength], dataset.rows("test")
    schema = Schema(
        inputs=inputs,
        target=str(chosen.target.name),
        sensitive=tuple(dataset.sensitive),
        group=None if group is None or chosen.groups is None else str(chosen.groups.name),
        bin_edges=chosen.bin_edges,
        private_columns=(),
    )
    model = Model(**vars(model_parts(method, trained, dataset, schema)))
    roles = pd.Series(dataset.roles["split"], chosen.rest.index)
    audit, subject = _audit(model, labelled, roles, options, suspects)
    own, plain = (encode_all(m.censor, dataset.inputs) for m in (trained, reference))
    truth = dataset.target.codes
    defended = method != "standard"
    undefended_attacks = _undefended_attacks(subject, reference.censor, options) if defended else {}
    accuracy = mean_accuracy(trained, own, truth, test)
    best_accuracy, majority = (
        mean_accuracy(reference, plain, truth, test),
        majority_rate(truth[test]),
    )
    findings = [
        goal_finding(goal, best, searched, audit),
        *use_findings(accuracy, best_accuracy, majority),
        *leak_findings(audit, undefended_attacks),
    ]
    predictions = predict_rows(trained.head, own, test, seed)
    report = FitReport(
        method=method,
        strength=best.strength,
        schedule=bench.schedule,
        rows={role: len(dataset.rows(role)) for role in ("train", "validation", "test")},
        accuracy=accuracy,
        undefended_accuracy=best_accuracy,
        undefended_attacks=undefended_attacks,
        task_majority=majority,
        fairness={
            n: fairness_figures(predictions, s, test, len(dataset.target.classes))
            for n, s in dataset.sensitive.items()
        },
        undefended=undefended,
        trials=tuple(trials),
        goal_met=all(met for met, _ in findings),
        conclusion=" ".join(sentence for _, sentence in findings),
        audit=audit,
    )
    if not report.goal_met:
        warnings.warn(report.conclusion, stacklevel=3)
    contents = (
        json_bytes(report.model_dump(mode="json")),
        audit_html(audit).encode(),
        search_plot(report),
    )
    return replace(model, report_files=dict(zip(REPORT_FILES, contents, strict=True)))
