"""`infocensor.fit`."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from infocensor.auditing.engine import Encoder, Options, run_audit
from infocensor.auditing.findings import Audit
from infocensor.auditing.render import audit_html
from infocensor.errors import InputError
from infocensor.evaluation import encode_all, fairness_figures, majority_rate, predict_rows
from infocensor.files import json_bytes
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
from infocensor.tables.loading import load_selection
from infocensor.tables.numbers import DecimalMark
from infocensor.tables.selection import Bins


def _conclusion(goal: Goal, chosen: Trial, searched: bool, audit: Audit) -> tuple[bool, str]:
    """Whether the model does what was asked, and a plain sentence that says so."""
    strength = f"strength {chosen.strength:g}"
    if goal.budget is None:
        if not searched:
            return True, f"Trained at the given {strength}."
        if goal.met_by(chosen):
            return True, f"Chose {strength}: the least leak within the allowed loss of accuracy."
        return (
            False,
            "NO MODEL stayed within the allowed loss of accuracy. "
            f"This is the nearest, at {strength}.",
        )
    budget = f"the budget of {100 * goal.budget:g} points"
    if not goal.met_by(chosen):
        return False, (
            f"NO MODEL met {budget} on the validation rows. "
            f"This is the nearest, at {strength}, whose bound "
            f"was {100 * (chosen.excess or 0):.1f} points over the majority class. "
            "More rows tighten the bound."
        )
    verdicts = {found.verdict for _, found in audit.sections()}
    if verdicts == {"certified"}:
        return True, f"CERTIFIED within {budget} on held-out rows, at {strength}."
    if verdicts == {"no_leak_found"} and all(
        a.certified is None for a in audit.attributes.values()
    ):
        return (
            True,
            f"No attack exceeded {budget} at {strength}, but a deterministic encoder cannot be "
            "certified.",
        )
    return (
        False,
        f"NOT CERTIFIED: {strength} met {budget} on the validation rows, but failed on the "
        "held-out rows.",
    )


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
    whose certificate lies within that many points of the majority class. If that goal is missed,
    the nearest model is returned with a warning, and `report["goal_met"]` is False.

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
    options = Options(budget, seed=seed, repeated=False, progress=progress or (lambda _: None))
    chosen = load_selection(
        data, sensitive, target=target, group=group, drop=drop, bins=bins, decimal=decimal
    )
    assert chosen.target is not None
    suspects = column_warnings(chosen)
    for suspect in suspects:
        warnings.warn(suspect, stacklevel=3)
    dataset, inputs = table_dataset(chosen, seed)
    # A narrow representation learns its noise sooner, and certifies more tightly.
    dim = dim or min(max(16, 2 * len(dataset.target.classes)), 128)
    options.progress("choosing a schedule on undefended models")
    bench, reference = Bench(dataset, chosen.group_numbers(), Mlp(dim=dim), seed).tuned(epochs)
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
    )
    seen, truth = dataset.roles["split"] != "test", dataset.target.codes
    releases = encode_all(trained.censor, dataset.inputs)
    audit = run_audit(chosen, releases, Encoder(record, dataset.inputs, seen), options, suspects)
    predictions = predict_rows(trained.head, releases, test, seed)
    goal_met, conclusion = _conclusion(goal, best, len(trials) > 1, audit)
    report = FitReport(
        method=method,
        strength=best.strength,
        schedule=bench.schedule,
        rows={role: len(dataset.rows(role)) for role in ("train", "validation", "test")},
        accuracy=mean_accuracy(trained, releases, truth, test),
        undefended_accuracy=mean_accuracy(
            reference, encode_all(reference.censor, dataset.inputs), truth, test
        ),
        task_majority=majority_rate(truth[test]),
        fairness={
            n: fairness_figures(predictions, s, test, len(record.classes))
            for n, s in dataset.sensitive.items()
        },
        undefended=undefended,
        trials=tuple(trials),
        goal_met=goal_met,
        conclusion=conclusion,
        audit=audit,
    )
    if not goal_met:
        warnings.warn(conclusion, stacklevel=3)
    contents = (
        json_bytes(report.model_dump(mode="json")),
        audit_html(audit).encode(),
        search_plot(report),
    )
    hashes = row_hashes(dataset.inputs[torch.from_numpy(seen)]).sort().values
    return Model(
        record, trained.censor, trained.head, hashes, dict(zip(REPORT_FILES, contents, strict=True))
    )
