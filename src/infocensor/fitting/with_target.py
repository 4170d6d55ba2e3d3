"""`fit` with a target: the least leak at which the target can still be predicted."""

from functools import cache
from typing import Any

from infocensor.fitting.conclusion import (
    goal_finding,
    known_leak,
    leak_findings,
    loss_findings,
    use_findings,
)
from infocensor.fitting.held_out import held_out_figures
from infocensor.fitting.outlook import limit_sentences
from infocensor.fitting.report import FitReport
from infocensor.fitting.reports import with_leak
from infocensor.fitting.request import Request
from infocensor.fitting.search import Goal, Trial, search
from infocensor.fitting.trials import Bench, mean_accuracy
from infocensor.models.methods import METHODS
from infocensor.models.methods.base import Method
from infocensor.models.methods.prediction import ClassMethod
from infocensor.models.networks import Mlp
from infocensor.models.release import encode_all
from infocensor.models.tilt import LIMIT_STRENGTHS
from infocensor.serving.model import Model
from infocensor.support.errors import InputError
from infocensor.support.processes import side_by_side

USUAL_LOSS = 1.5


def fit_target(
    request: Request,
    method: str,
    kind: type[Method[Any]],
    *,
    recipe: str,
    strength: float | None,
    max_accuracy_loss: float | None,
    epochs: int | None,
    dim: int | None,
) -> tuple[Model, FitReport]:
    data, options = request.data, request.options
    # A narrow representation learns its noise sooner, and certifies more tightly.
    dim = dim or min(max(16, 2 * len(data.target.classes)), 128)
    options.progress("choosing a schedule on undefended models")
    bench = Bench(data, data.people(), Mlp(dim=dim), options.seed, options=options)
    bench, reference = bench.tuned(epochs)
    releases, rows = encode_all(reference.censor, data.inputs), data.rows("validation")
    accuracy = mean_accuracy(reference, releases, data.target.codes, rows)
    goal = Goal(
        accuracy - (USUAL_LOSS if max_accuracy_loss is None else max_accuracy_loss) / 100,
        options.budget and options.budget / 100,
    )
    tilted, sends_tilted = cache(bench.tilted), kind is METHODS["tilted"]

    def attempt(value: float) -> Trial:
        options.progress(f"training {method} at strength {value:g}")
        if sends_tilted:
            return tilted()(value)
        return bench.measure(bench.at_strength(kind, value, recipe), value)

    def tried() -> list[Trial]:
        return search(attempt, kind.usual_strength, goal) if searched else [attempt(strength or 0)]

    def estimated_limit() -> list[Trial]:
        return [tilted()(value) for value in LIMIT_STRENGTHS if data.keeps == "classes"]

    searched = strength is None and kind.has_strength()
    if issubclass(kind, ClassMethod):
        options.progress("training the committee")
        tilted()
    # The search comes first, so that its models stay in this process.
    trials, limit, (undefended,) = side_by_side(
        [tried, estimated_limit, lambda: [bench.measure(reference, 0.0)]]
    )
    if (best := goal.choose(trials)) is None:
        cure = (
            "Lower the strength."
            if undefended.status == "ok"
            else "Even an undefended model cannot predict the target."
        )
        raise InputError(f"Every model {trials[-1].status}, so none is kept. {cure}")
    model = request.model(method, bench.at_strength(kind, best.strength, recipe))
    found = held_out_figures(model, reference, request)
    scores = (found[name] for name in ("accuracy", "undefended_accuracy", "task_majority"))
    findings = [
        goal_finding(goal, best, searched, found["audit"]),
        *loss_findings(max_accuracy_loss, found["accuracy"], found["undefended_accuracy"]),
        *use_findings(*scores, score=found["score"]),
        *leak_findings(found["audit"], found["undefended_attacks"]),
    ]
    outlook = limit_sentences(goal, best, limit, sends_class=kind.release == "label")
    model = with_leak(model, known_leak(found["audit"], findings[0]))
    return model, FitReport(
        method=method,
        strength=best.strength,
        schedule=bench.schedule,
        undefended=undefended,
        trials=tuple(trials),
        limit=tuple(limit),
        outlook=" ".join(outlook) if limit else "",
        goal_met=all(met for met, _ in findings),
        conclusion=" ".join(sentence for _, sentence in findings),
        **request.described(),
        **found,
    )
