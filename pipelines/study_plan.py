"""From a study's settings to its jobs. Models that studies share have one key, so train once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import mean
from typing import Any

from infocensor.jobs.encoding import EncodeJob
from infocensor.jobs.ledger import Plan
from infocensor.jobs.measures import (
    DisparityJob,
    HistogramJob,
    InformationJob,
    MeasureJob,
    ProjectionJob,
)
from infocensor.models.methods import method_class
from infocensor.pipelines.plan import Planned, Source, assemble, model_job, plan_model
from infocensor.project import studies
from infocensor.project.params import Params
from infocensor.support.errors import InputError
from infocensor.support.spec import explained


@dataclass(frozen=True)
class Arm:
    """One model of a study, for a task. `name` is its row in a table, or its curve in a figure."""

    name: str
    method: str = "infocensor"
    changes: dict[str, Any] = field(default_factory=dict)
    # What tells it from the other arms of that name.
    variant: dict[str, Any] = field(default_factory=dict)
    # The tasks whose attributes it hides, where that is more than its own.
    hides: tuple[str, ...] = ()
    budget: float = 1.0


def _unchanged(*methods: str) -> list[Arm]:
    return [Arm(method, method) for method in methods]


def _along(params: Params, task: str, name: str, curve: studies.Curve) -> list[Arm]:
    usual_value = params.recipe(curve.method, task, curve.set).config.model_dump()[curve.vary]
    values = sorted({float(f"{usual_value * factor:.6g}") for factor in curve.factors})
    return [Arm(name, curve.method, curve.set | {curve.vary: v}, {curve.vary: v}) for v in values]


def _weights(params: Params, task: str, study: studies.WeightSweep) -> Iterator[Arm]:
    for key, factors in (("lambda", study.lambda_factors), ("kappa", study.kappa_factors)):
        if factors:
            curve = studies.Curve(method="infocensor", vary=key, factors=factors)
            yield from _along(params, task, f"vary_{key}", curve)


def _all_attributes(params: Params, task: str) -> list[Arm]:
    """One model for all of the dataset's tasks, with the mean of their weights."""
    known = params.known_tasks()
    siblings = tuple(other for other in known if known[other][0] == known[task][0])
    recipes = [params.recipe("infocensor", other) for other in siblings]
    configs = [recipe.config.model_dump() for recipe in recipes]
    means = {key: mean(c[key] for c in configs) for key in ("lambda", "kappa", "compression")}
    changes = configs[0] | means | {"dim": recipes[0].dim}
    return [Arm("multi", changes=changes, hides=siblings)] if len(siblings) > 1 else []


def _arms(params: Params, task: str, name: str, study: studies.Study) -> list[Arm]:
    match study:
        case studies.Projection() | studies.Histogram():
            kinds = {name: method_class(name, params.plugin(name)) for name in params.run.methods}
            vectors = [name for name, kind in kinds.items() if kind.release != "label"]
            return _unchanged(*vectors or ("standard", "infocensor"))
        case studies.WeightSweep():
            return list(_weights(params, task, study)) or _unchanged("infocensor")
        case studies.Dimensions():
            dims = sorted(set(study.dims))
            return [Arm("infocensor", changes={"dim": d}, variant={"dim": d}) for d in dims]
        case studies.Budgets():
            cells = product(("standard", "infocensor"), sorted(set(study.shares)))
            return [Arm(m, m, variant={"budget": share}, budget=share) for m, share in cells]
        case studies.Frontier():
            swept = [arm for pair in study.curves.items() for arm in _along(params, task, *pair)]
            return [*_unchanged("standard", "prediction"), Arm("default"), *swept]
    references = _unchanged("standard", "infocensor")
    if name == "table3":
        return references + _all_attributes(params, task)
    # I(x;z) bounds I(z;s), so it goes when that term does.
    alone = {"only_izs": {"kappa": 0}, "only_iys": {"lambda": 0, "compression": 0}}
    return references + [Arm(row, changes=changes) for row, changes in alone.items()]


def _measure(
    name: str, study: studies.Study, encoding: EncodeJob, attribute: str
) -> MeasureJob | None:
    subject: dict[str, Any] = {"encoding": encoding, "attribute": attribute}
    match study:
        case studies.Projection():
            return ProjectionJob(**subject, points=study.points)
        case studies.Histogram():
            return HistogramJob(**subject, bins=study.bins)
        case studies.InformationSweep():
            return InformationJob(**subject, draws=study.draws)
    return DisparityJob(**subject) if name == "figure6" else None


def _scope(params: Params, study: studies.Study) -> Params:
    """The tasks, seeds and attacks of this study, under the `whole` split."""
    tasks, seeds, attack = tuple(params.tasks_with_target()), params.run.seeds, params.attack
    if isinstance(study, studies.FigureStudy):
        first: dict[str, str] = {}
        for task in tasks:
            first.setdefault(params.known_tasks()[task][0], task)
        drawn = studies.DRAWN_TASKS if isinstance(study, studies.SweepStudy) else ()
        tasks, seeds = tuple(t for t in tasks if t in (*first.values(), *drawn)), seeds[:1]
        attack = attack.model_copy(update={"grid": study.grid})
    scope = {"tasks": study.tasks or tasks, "seeds": study.seeds or seeds, "splits": ("whole",)}
    run = params.run.model_copy(update={k: tuple(dict.fromkeys(v)) for k, v in scope.items()})
    attack = attack.model_copy(update={"classical": (), "extra": ()})
    return params.model_copy(update={"run": run, "attack": attack})


def _plan_arm(params: Params, source: Source, task: str, seed: int, arm: Arm, name: str) -> Planned:
    study = params.studies.listed()[name]
    model = model_job(params, source.data, task, arm.method, seed, arm.changes)
    if arm.hides:
        hidden = tuple(params.known_tasks()[other][1] for other in arm.hides)
        model = model.model_copy(update={"sensitive": hidden})
    attacks = study.attacks if isinstance(study, studies.FigureStudy) else ("basic", "decensor")
    entry, jobs = plan_model(
        params, source, task, arm.name, model, attacks=sorted(set(attacks)), budget=arm.budget
    )
    if measure := _measure(name, study, EncodeJob(model=model), entry.attribute):
        jobs.append(measure)
    overrides = {
        "study": name,
        "variant": arm.variant,
        "measure": measure.key if measure else entry.measure,
    }
    return Planned(entry.model_copy(update=overrides), jobs)


def study_plan(params: Params, sources: Mapping[str, Sequence[Source]], name: str) -> Plan:
    if (study := params.studies.listed().get(name)) is None:
        raise InputError(f"{name} is not listed under `studies`. Run `infocensor studies`.")
    if not (scoped := _scope(params, study)).run.tasks:
        raise InputError(f"{name} needs a task with a target. Remove it from `studies`.")
    # As with seeds, a figure takes the first.
    folds = 1 if isinstance(study, studies.FigureStudy) else None
    with explained(f"params.yaml: a model of the study {name}"):
        planned = [
            _plan_arm(scoped, source, task, seed, arm, name)
            for task in scoped.run.tasks
            for arm in _arms(scoped, task, name, study)
            for seed in scoped.run.seeds
            for source in sources[params.known_tasks()[task][0]][:folds]
        ]
    return assemble(params.profile, planned)
