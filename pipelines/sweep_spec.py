"""A sweep's YAML file, and the plan that it stands for."""

import copy
import math
import re
from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from infocensor.data.prepared import locate_source, prepared_file
from infocensor.jobs.base import with_needs
from infocensor.jobs.encoders import TrainJob
from infocensor.jobs.plan import Plan
from infocensor.pipelines.plan import Planned, Source, assemble, plan_models
from infocensor.project.folder import Project
from infocensor.project.params import BASELINES, Params, parse_params
from infocensor.support.errors import InputError, explain
from infocensor.support.files import check_format
from infocensor.support.spec import Spec
from infocensor.support.yaml_files import read_yaml, set_key

FORMAT_VERSION = 1
MAX_MODELS = 10_000


class SweepSpec(Spec):
    """Whatever is left out is as in params.yaml."""

    format_version: int = FORMAT_VERSION
    name: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")
    tasks: tuple[str, ...] | None = None
    # Methods and extra baselines alike.
    methods: tuple[str, ...] | None = None
    seeds: tuple[int, ...] | None = None
    splits: tuple[str, ...] | None = None
    # Dotted keys of params.yaml: one value for the whole sweep, or a list to sweep over.
    set: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}


def read_spec(path: Path) -> SweepSpec:
    document = read_yaml(path) or {}
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys such as tasks, methods, seeds and grid.")
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", path.stem).lstrip("-") or "sweep"
    document = {"format_version": FORMAT_VERSION, "name": name} | document
    check_format(document, FORMAT_VERSION, path)
    try:
        spec = SweepSpec.model_validate(document)
    except ValidationError as error:
        raise explain(error, str(path)) from None
    for key in (*spec.set, *spec.grid):
        if key.split(".")[0] == "compute":
            raise InputError(f"{path}: {key} is not for a sweep to change. Set it in params.yaml.")
    return spec


def _override(document: dict[str, Any], key: str, value: Any, params: Params) -> None:
    set_key(document, key, copy.deepcopy(value))
    # Otherwise a task's own value, or a method's own width, would silently win over the swept one.
    match key.split("."):
        case ["methods" | "baselines" as section, method, name, *rest] if name != "per_task":
            per_task = document[section][method].get("per_task")
            for own in per_task.values() if isinstance(per_task, dict) else ():
                if isinstance(own, dict) and name in own:
                    set_key(own, ".".join([name, *rest]), copy.deepcopy(value))
        case ["train", dataset, "network", "dim"]:
            for method, task in product(params.methods, params.run.tasks):
                if params.known_tasks()[task][0] == dataset and params.recipe(method, task).dim:
                    set_key(document, f"methods.{method}.per_task.{task}.dim", None)


def _variants(project: Project, spec: SweepSpec) -> Iterator[tuple[dict[str, Any], Params]]:
    base = read_yaml(project.params_file)
    lists = spec.model_dump(include={"tasks", "methods", "seeds", "splits"}, exclude_none=True)
    base["run"] |= lists
    base.pop("studies", None)
    # The first reading must know the methods that the sweep itself defines.
    for key, value in spec.set.items():
        set_key(base, key, copy.deepcopy(value))
    if spec.methods is not None:
        derived = BASELINES - base["methods"].keys()
        base["run"]["baselines"] = [m for m in spec.methods if m in derived]
        base["run"]["methods"] = [m for m in spec.methods if m not in derived]
    params = parse_params(base, f"the sweep {spec.name}", project.root)
    run = params.run
    models = len(run.tasks) * len(run.methods + run.baselines) * len(run.seeds)
    if (models := models * math.prod(map(len, spec.grid.values()))) > MAX_MODELS:
        raise InputError(f"The sweep has {models:,} models; the limit is {MAX_MODELS:,}. Split it.")
    for values in product(*spec.grid.values()):
        document, variant = copy.deepcopy(base), dict(zip(spec.grid, values, strict=True))
        for key, value in (spec.set | variant).items():
            _override(document, key, value, params)
        yield variant, parse_params(document, f"the sweep {spec.name}", project.root)


def _affects(key: str, methods: Collection[str], task: str, dataset: str) -> bool:
    """`methods` are the model's own, and those that it starts from."""
    section, block, inner, name, *_ = [*key.split("."), "", "", ""]
    if section in ("methods", "baselines"):
        return block in ("", *methods) and (inner != "per_task" or name in ("", task, dataset))
    return section not in ("train", "preprocess") or block in ("", dataset)


def sweep_plan(project: Project, spec: SweepSpec) -> tuple[Plan, list[Source]]:
    """The plan and its datasets, which are processed here if they never were."""
    profile, variants = project.params.profile, list(_variants(project, spec))
    known: dict[str, Source] = {}
    models: dict[str, Planned] = {}
    for variant, params in variants:
        sources = {}
        for name in {params.known_tasks()[task][0] for task in params.run.tasks}:
            wanted, location = params.preprocess[name], params.run.datasets[name]
            if (identity := f"{name} {location} {wanted!r}") not in known:
                source = locate_source(name, wanted, location, project.root, project.state)
                known[identity] = Source.open(name, prepared_file(wanted, source, project.state))
            sources[name] = known[identity]
        for entry, jobs in plan_models(params, sources):
            dataset = params.known_tasks()[entry.task][0]
            methods = {job.method for job in with_needs(jobs) if isinstance(job, TrainJob)}
            own = {k: v for k, v in variant.items() if _affects(k, methods, entry.task, dataset)}
            labelled = entry.model_copy(update={"variant": own})
            models.setdefault(labelled.name, Planned(labelled, jobs))
    return assemble(profile, models.values()), list(known.values())
