"""`infocensor.fit`."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from infocensor.attacks.releases import Releases
from infocensor.auditing.engine import run_audit
from infocensor.auditing.equal_rows import as_copies
from infocensor.auditing.findings import Attack, Audit
from infocensor.auditing.options import EqualRows, Options
from infocensor.auditing.render import audit_html
from infocensor.auditing.section import Section
from infocensor.auditing.subject import Subject, encoded
from infocensor.certificate import Metric
from infocensor.data.raw import model_inputs
from infocensor.data.variety import column_variety
from infocensor.errors import InputError
from infocensor.evaluation import encode_all, fairness_figures, majority_rate, predict_rows
from infocensor.files import json_bytes
from infocensor.fitting.conclusion import goal_finding, leak_findings, use_findings
from infocensor.fitting.recipes import RECIPES, config_at
from infocensor.fitting.report import FitReport, search_plot
from infocensor.fitting.search import Goal, Trial, search
from infocensor.fitting.table import column_warnings, table_dataset
from infocensor.fitting.trials import Bench, mean_accuracy
from infocensor.membership import row_hashes
from infocensor.model import REPORT_FILES, Model
from infocensor.model_files import ModelRecord
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.networks import Mlp
from infocensor.models.spec import suggest
from infocensor.runtime import flushed_denormals
from infocensor.tables.labels import Missing
from infocensor.tables.loading import load_selection
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.selection import Bins, Selection


def _candidates(
    bench: Bench, method: str, recipe: str, strength: float | None, goal: Goal, options: Options
) -> tuple[list[Trial], dict[float, Method[Any]]]:
    """Each trial, and its model by strength."""
    models: dict[float, Method[Any]] = {}

    def attempt(value: float) -> Trial:
        options.progress(f"training {method} at strength {value:g}")
        models[value], _ = bench.train(method, config_at(method, recipe, value))
        return bench.measure(models[value], value)

    if strength is None and METHODS[method].uses_sensitive:
        return search(attempt, METHODS[method].usual_strength, goal), models
    return [attempt(strength or 0.0)], models


def _audit(
    model: Model, chosen: Selection, seen: pd.Index, options: Options, notes: list[str]
) -> tuple[Audit, Subject]:
    def view(rows: Selection) -> Subject:
        inputs = model_inputs(rows.rest, model.record.inputs, None, rows.source)
        return encoded(rows, model, inputs, rows.rest.index.isin(seen), options)

    subject = view(chosen)
    return run_audit(*subject, options, notes, view=view), subject


def _undefended_attacks(
    subject: Subject, releases: Releases, options: Options
) -> dict[str, dict[Metric, Attack]]:
    """On the rows that the audit scored."""
    assert subject.encoder is not None
    plain = Subject(subject.chosen, releases, replace(subject.encoder, sent=None))
    found = {}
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

    `recipe="authors"` trains InfoCensor with the authors' estimator and no warm-up.
    """
    if method not in METHODS:
        raise InputError(f"Unknown method '{method}'. {suggest(method, METHODS)}")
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
    chosen = load_selection(
        data,
        sensitive,
        target=target,
        group=group,
        drop=drop,
        bins=bins,
        decimal=decimal,
        missing=missing,
    )
    chosen = as_copies(chosen) if equal_rows == "copies" else chosen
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
    trials, models = _candidates(bench, method, recipe, strength, goal, options)
    if (best := goal.choose(trials)) is None:
        cure = (
            "Lower the strength."
            if undefended.status == "ok"
            else "Even an undefended model cannot predict the target."
        )
        raise InputError(f"Every model {trials[-1].status}, so none is kept. {cure}")
    trained, test = models[best.strength], dataset.rows("test")
    record = ModelRecord(
        method=method,
        config=trained.config.model_dump(mode="json"),
        inputs=inputs,
        network=bench.network,
        release=trained.release,
        target=str(chosen.target.name),
        classes=dataset.target.classes,
        sensitive=tuple(dataset.sensitive),
        bin_edges=chosen.bin_edges,
        private_columns=(),
        variety=column_variety(inputs, dataset.inputs[dataset.rows("train")]),
    )
    seen, truth = dataset.roles["split"] != "test", dataset.target.codes
    hashes = row_hashes(dataset.inputs[torch.from_numpy(seen)]).sort().values
    model = Model(record, trained.censor, trained.head, hashes)
    audit, subject = _audit(model, chosen, chosen.rest.index[seen], options, suspects)
    plain = encode_all(reference.censor, dataset.inputs)
    defended = METHODS[method].uses_sensitive
    undefended_attacks = _undefended_attacks(subject, plain, options) if defended else {}
    accuracy = mean_accuracy(trained, subject.releases, truth, test)
    best_accuracy, majority = (
        mean_accuracy(reference, plain, truth, test),
        majority_rate(truth[test]),
    )
    findings = [
        goal_finding(goal, best, len(trials) > 1, audit),
        *use_findings(accuracy, best_accuracy, majority),
        *leak_findings(audit, undefended_attacks),
    ]
    predictions = predict_rows(trained.head, subject.releases, test, seed)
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
            n: fairness_figures(predictions, s, test, len(record.classes))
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
