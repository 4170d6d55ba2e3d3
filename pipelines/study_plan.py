"""Plans the jobs of a study: one of the paper's tables or figures, or the frontier.

A model that several studies share has one key, so it is trained once.
"""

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
    # The values that distinguish it from the other arms of that name.
    variant: dict[str, Any] = field(default_factory=dict)
    # The tasks whose attributes it hides, where that is more than its own.
    hides: tuple[str, ...] = ()
    budget: float = 1.0


def _default_arms(*methods: str) -> list[Arm]:
    """Returns an arm for each of these methods, with its configured settings."""
    return [Arm(method, method) for method in methods]


def _curve_arms(params: Params, task: str, name: str, curve: studies.Curve) -> list[Arm]:
    """Returns an arm for each of the curve's multiples of the varied key's configured value."""
    configured_value = params.recipe(curve.method, task, curve.set).config.model_dump()[curve.vary]
    values = sorted({float(f"{configured_value * factor:.6g}") for factor in curve.factors})
    return [Arm(name, curve.method, curve.set | {curve.vary: v}, {curve.vary: v}) for v in values]


def _weight_arms(params: Params, task: str, study: studies.WeightSweep) -> Iterator[Arm]:
    """Yields the arms that vary λ, and then those that vary κ (Figures 5 to 7)."""
    for key, factors in (("lambda", study.lambda_factors), ("kappa", study.kappa_factors)):
        if factors:
            curve = studies.Curve(method="infocensor", vary=key, factors=factors)
            yield from _curve_arms(params, task, f"vary_{key}", curve)


def _multi_attribute_arms(params: Params, task: str) -> list[Arm]:
    """Returns the arm that hides the attributes of all of the dataset's tasks (Table 3).

    It has the mean of their loss weights. A dataset with one task has no such arm.
    """
    known = params.known_tasks()
    siblings = tuple(other for other in known if known[other][0] == known[task][0])
    recipes = [params.recipe("infocensor", other) for other in siblings]
    configs = [recipe.config.model_dump() for recipe in recipes]
    means = {key: mean(c[key] for c in configs) for key in ("lambda", "kappa", "compression")}
    changes = configs[0] | means | {"dim": recipes[0].dim}
    return [Arm("multi", changes=changes, hides=siblings)] if len(siblings) > 1 else []


def _arms(params: Params, task: str, name: str, study: studies.Study) -> list[Arm]:
    """Returns the models that the study `name` compares on this task."""
    match study:
        case studies.Projection() | studies.Histogram():
            classes = {name: method_class(name, params.plugin(name)) for name in params.run.methods}
            vector_methods = [
                name for name, method_type in classes.items() if method_type.release != "label"
            ]
            return _default_arms(*(vector_methods or ("standard", "infocensor")))
        case studies.WeightSweep():
            return list(_weight_arms(params, task, study)) or _default_arms("infocensor")
        case studies.Dimensions():
            dims = sorted(set(study.dims))
            return [Arm("infocensor", changes={"dim": d}, variant={"dim": d}) for d in dims]
        case studies.Budgets():
            pairs = product(("standard", "infocensor"), sorted(set(study.shares)))
            return [Arm(m, m, variant={"budget": share}, budget=share) for m, share in pairs]
        case studies.Frontier():
            swept = [
                arm
                for curve_name, curve in study.curves.items()
                for arm in _curve_arms(params, task, curve_name, curve)
            ]
            return [*_default_arms("standard", "prediction"), Arm("default"), *swept]
    references = _default_arms("standard", "infocensor")
    if name == "table3":
        return references + _multi_attribute_arms(params, task)
    # Table 2 has each information term alone. The compression term I(x;z) is an upper bound on
    # I(z;s), so it is switched off together with that term.
    ablations = {"only_izs": {"kappa": 0}, "only_iys": {"lambda": 0, "compression": 0}}
    return references + [Arm(row, changes=changes) for row, changes in ablations.items()]


def _measure_job(
    name: str, study: studies.Study, encoding: EncodeJob, attribute: str
) -> MeasureJob | None:
    """Returns the job that computes the study's own measure of a model, if it has one."""
    shared_fields: dict[str, Any] = {"encoding": encoding, "attribute": attribute}
    match study:
        case studies.Projection():
            return ProjectionJob(**shared_fields, points=study.points)
        case studies.Histogram():
            return HistogramJob(**shared_fields, bins=study.bins)
        case studies.InformationSweep():
            return InformationJob(**shared_fields, draws=study.draws)
    return DisparityJob(**shared_fields) if name == "figure6" else None


def _scope(params: Params, study: studies.Study) -> Params:
    """Returns `params` narrowed to the study's tasks, seeds and attacks, and the `whole` split."""
    tasks, seeds, attack = tuple(params.tasks_with_target()), params.run.seeds, params.attack
    if isinstance(study, studies.FigureStudy):
        first_tasks: dict[str, str] = {}
        for task in tasks:
            first_tasks.setdefault(params.known_tasks()[task][0], task)
        paper_tasks = studies.DRAWN_TASKS if isinstance(study, studies.SweepStudy) else ()
        tasks = tuple(task for task in tasks if task in (*first_tasks.values(), *paper_tasks))
        seeds = seeds[:1]
        attack = attack.model_copy(update={"grid": study.grid})
    scope = {"tasks": study.tasks or tasks, "seeds": study.seeds or seeds, "splits": ("whole",)}
    run = params.run.model_copy(update={k: tuple(dict.fromkeys(v)) for k, v in scope.items()})
    attack = attack.model_copy(update={"classical": (), "extra": ()})
    return params.model_copy(update={"run": run, "attack": attack})


def _plan_arm(params: Params, source: Source, task: str, seed: int, arm: Arm, name: str) -> Planned:
    """Plans the jobs that train, attack and measure one arm of the study `name`, for one seed."""
    study = params.studies.listed()[name]
    model = model_job(params, source.data, task, arm.method, seed, arm.changes)
    if arm.hides:
        hidden = tuple(params.known_tasks()[other][1] for other in arm.hides)
        model = model.model_copy(update={"sensitive": hidden})
    attacks = study.attacks if isinstance(study, studies.FigureStudy) else ("basic", "decensor")
    entry, jobs = plan_model(
        params, source, task, arm.name, model, attacks=sorted(set(attacks)), budget=arm.budget
    )
    if measure := _measure_job(name, study, EncodeJob(model=model), entry.attribute):
        jobs.append(measure)
    overrides = {
        "study": name,
        "variant": arm.variant,
        "measure": measure.key if measure else entry.measure,
    }
    return Planned(entry.model_copy(update=overrides), jobs)


def study_plan(params: Params, sources: Mapping[str, Sequence[Source]], name: str) -> Plan:
    """Returns the plan of the study `name`. `sources` holds the folds of each dataset."""
    if (study := params.studies.listed().get(name)) is None:
        raise InputError(f"{name} is not listed under `studies`. Run `infocensor studies`.")
    scoped = _scope(params, study)
    if not scoped.run.tasks:
        raise InputError(f"{name} needs a task with a target. Remove it from `studies`.")
    # A figure uses only the first fold, as it uses only the first seed.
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
