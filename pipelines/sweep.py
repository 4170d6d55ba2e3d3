"""A sweep: its file, its plan, its report, and a Prefect table that links to the MLflow runs."""

import copy
import math
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from infocensor.data.preprocess import describe, locate_source, prepared_files
from infocensor.jobs.base import with_needs
from infocensor.jobs.ledger import Ledger, Plan
from infocensor.jobs.training import TrainJob
from infocensor.pipelines.execute import (
    execute,
    jobs_to_compute,
    local_workers,
    orchestration,
    reusable_results,
)
from infocensor.pipelines.plan import Planned, Source, assemble, plan_models
from infocensor.pipelines.tuning import Search, Tuning
from infocensor.project.folder import Project
from infocensor.project.migration import migrate
from infocensor.project.params import BASELINES, Params, parse_params
from infocensor.report.outputs import headline_table, write_report
from infocensor.report.summary import summary_row
from infocensor.stages.attack import measure
from infocensor.support.errors import InputError
from infocensor.support.files import check_format, write_bytes
from infocensor.support.settings import read_yaml, set_key
from infocensor.support.spec import Spec, explained
from infocensor.support.text import percent, say

FORMAT_VERSION = 1
MAX_MODELS = 10_000


class SweepSpec(Spec):
    """The content of a sweep's file. Whatever is left out is as in params.yaml."""

    # The version of this file's format.
    format_version: int = FORMAT_VERSION
    # The name of the sweep's report folder. By default it is the file's name.
    name: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")
    # It replaces `run.tasks`.
    tasks: tuple[str, ...] | None = None
    # It replaces `run.methods` and `run.baselines`, and may list both kinds.
    methods: tuple[str, ...] | None = None
    # It replaces `run.seeds`.
    seeds: tuple[int, ...] | None = None
    # It replaces `run.splits`.
    splits: tuple[str, ...] | None = None
    # Dotted keys of params.yaml, each with one value for the whole sweep.
    set: dict[str, Any] = {}
    # Dotted keys of params.yaml, each with a list of values. Every combination runs.
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    # A search of each method's hyperparameters, in place of a grid.
    search: Search | None = None


def read_spec(path: Path) -> SweepSpec:
    """Reads and validates a sweep's file. By default the sweep is named after the file."""
    document = read_yaml(path) or {}
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys such as tasks, methods, seeds and grid.")
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", path.stem).lstrip("-") or "sweep"
    document = {"format_version": FORMAT_VERSION, "name": name} | document
    check_format(document, FORMAT_VERSION, path)
    with explained(path):
        spec = SweepSpec.model_validate(document)
    for key in (*spec.set, *spec.grid):
        if key.split(".")[0] == "compute":
            raise InputError(f"{path}: a sweep cannot change {key}. Set it in params.yaml.")
    if spec.search and spec.grid:
        raise InputError(
            f"{path} has both a grid and a search. Remove the grid, and give its keys as "
            "search.ranges."
        )
    return spec


def _override(document: dict[str, Any], key: str, value: Any, params: Params) -> None:
    """Sets a dotted key in a params document, as `dvc exp run -S` would."""
    set_key(document, key, copy.deepcopy(value))
    match key.split("."):
        case ["train", dataset, "network", "dim"]:
            # A method's own dimension would make every model of such a sweep the same.
            for method, task in product(params.methods, params.run.tasks):
                if params.known_tasks()[task][0] == dataset and params.recipe(method, task).dim:
                    set_key(document, f"methods.{method}.per_task.{task}.dim", value)


def _check_keys_are_read(keys: Collection[str], params: Params, sweep: str) -> None:
    """Refuses a swept key that `per_task` overrides, since the rows would be labelled falsely."""
    for method, task in product(params.run.methods + params.run.baselines, params.run.tasks):
        for name in params.overridden(method, task):
            key = f"{params.section(method)}.{name}"
            if any(f"{swept}.".startswith(f"{key}.") for swept in keys):
                raise InputError(
                    f"The sweep {sweep} sets {key}, but {task} has its own {name} under that "
                    "method's `per_task`, which wins. Set that to null, or sweep it instead."
                )


def _variants(project: Project, spec: SweepSpec) -> Iterator[tuple[dict[str, Any], Params]]:
    """Yields each combination of the grid's values, with the params that it gives."""
    base = read_yaml(project.params_file)
    migrate(base)
    lists = spec.model_dump(include={"tasks", "methods", "seeds", "splits"}, exclude_none=True)
    base["run"] |= lists
    base.pop("studies", None)
    # `set` is applied before the first parse, because it may define methods that the sweep lists.
    for key, value in spec.set.items():
        set_key(base, key, copy.deepcopy(value))
    if spec.methods is not None:
        derived = BASELINES - base["methods"].keys()
        base["run"]["baselines"] = [m for m in spec.methods if m in derived]
        base["run"]["methods"] = [m for m in spec.methods if m not in derived]
    params = parse_params(base, f"the sweep {spec.name}", project.root)
    run = params.run
    models = len(run.tasks) * len(run.methods + run.baselines) * len(run.seeds)
    models *= math.prod(map(len, spec.grid.values()))
    if models > MAX_MODELS:
        raise InputError(f"The sweep has {models:,} models; the limit is {MAX_MODELS:,}. Split it.")
    for values in product(*spec.grid.values()):
        document, variant = copy.deepcopy(base), dict(zip(spec.grid, values, strict=True))
        for key, value in (spec.set | variant).items():
            _override(document, key, value, params)
        varied = parse_params(document, f"the sweep {spec.name}", project.root)
        _check_keys_are_read([*spec.set, *variant], varied, spec.name)
        yield variant, varied


def _affects(key: str, methods: Collection[str], task: str, dataset: str) -> bool:
    """Returns whether a dotted key of params.yaml can affect a model or its measurements.

    `methods` are the model's own method, and those of the models that it starts from.
    """
    # A short key is padded, and an empty part matches everything.
    section, block, inner, name, *_ = [*key.replace(".defaults.", ".").split("."), "", "", ""]
    if section in ("methods", "baselines"):
        return block in ("", *methods) and (inner != "per_task" or name in ("", task, dataset))
    return section not in ("train", "preprocess") or block in ("", dataset)


def _folds(
    project: Project, params: Params, sources: dict[str, list[Source]]
) -> dict[str, list[Source]]:
    """Returns the folds of each dataset that the tasks use, and processes any that is new.

    `sources` caches them across calls, by dataset, location and preprocessing settings.
    """
    folds = {}
    for name in {params.known_tasks()[task][0] for task in params.run.tasks}:
        recipe, location = params.preprocess[name], params.run.datasets[name]
        identity = f"{name} {location} {recipe!r}"
        if identity not in sources:
            source = locate_source(name, recipe, location, project.root, project.state)
            paths = prepared_files(recipe, source, project.state, params.compute.device)
            sources[identity] = [Source.open(name, path) for path in paths]
        folds[name] = sources[identity]
    return folds


def _tuning(project: Project, spec: SweepSpec, sources: dict[str, list[Source]]) -> Tuning:
    """Returns the sweep's hyperparameter search. A sweep with a search has a single variant."""
    ((_, params),) = _variants(project, spec)
    return Tuning(spec.search or Search(), params, _folds(project, params, sources))


def sweep_plan(project: Project, spec: SweepSpec) -> tuple[Plan, list[Source]]:
    """Returns the sweep's plan, and the datasets that it uses.

    Of a search, only the first round can be planned, since later trials depend on its results.
    """
    profile = project.params.profile
    sources: dict[str, list[Source]] = {}
    models: dict[str, Planned] = {}
    if spec.search:
        first_round = next(_tuning(project, spec, sources).rounds())
        return assemble(profile, first_round), list(chain(*sources.values()))
    for variant, params in _variants(project, spec):
        for entry, jobs in plan_models(params, _folds(project, params, sources)):
            dataset = params.known_tasks()[entry.task][0]
            methods = {job.method for job in with_needs(jobs) if isinstance(job, TrainJob)}
            relevant = {
                k: v for k, v in variant.items() if _affects(k, methods, entry.task, dataset)
            }
            labelled = entry.model_copy(update={"variant": relevant})
            models.setdefault(labelled.name, Planned(labelled, jobs))
    return assemble(profile, models.values()), list(chain(*sources.values()))


def list_jobs(project: Project, spec_file: Path) -> str:
    """Returns the text of a dry run: each of the sweep's jobs, and whether it is cached."""
    spec = read_spec(spec_file)
    plan, _ = sweep_plan(project, spec)
    project.adopt_results()
    cached = reusable_results(plan.jobs.values(), project.store)
    lines = [
        f"{'cached' if key in cached else 'to run'}  {key[:8]}  {job.label()}"
        for key, job in plan.jobs.items()
    ]
    counts = f"{len(cached)} cached, {len(plan.jobs) - len(cached)} to run"
    if spec.search:
        counts += ", in the search's first round"
    return "\n".join([*lines, f"{len(plan.entries)} models, {len(plan.jobs)} jobs: {counts}"])


def _table_rows(project: Project, ledger: Ledger) -> list[dict[str, Any]]:
    """Returns the rows of the Prefect table: one for each model and split, linked to MLflow."""
    rows = []
    for entry in ledger.entries:
        link = project.mirror.link(ledger, entry)
        for split in entry.splits:
            row = summary_row(ledger, entry, split)
            metrics = {n: percent(row[n]) for n in ("accuracy", "basic", "decensor", "majority")}
            mlflow = f"[run]({link})" if link else "not mirrored: run `infocensor sync`"
            rows.append(
                {
                    "model": entry.name,
                    "split": split,
                    "status": row["status"],
                    **metrics,
                    "mlflow": mlflow,
                }
            )
    return rows


def _prepare_store(project: Project, plan: Plan, sources: list[Source]) -> str:
    """Puts the plan's data in the store. Returns the claim that keeps it from being pruned."""
    claim = plan.claim(project.store)
    project.adopt_results()
    for source in sources:
        source.upload(project.store)
    return claim


def compute_sweep(project: Project, spec_file: Path, pool: str | None) -> str:
    """Runs a sweep's jobs, writes its ledger and report, and returns its headline table.

    It is the body of the sweep's Prefect flow.
    """
    from prefect.artifacts import create_table_artifact

    spec = read_spec(spec_file)
    name = spec.name
    plan, sources = sweep_plan(project, spec)
    claims = {_prepare_store(project, plan, sources)}
    for source in sources:
        if not source.fold:
            say(describe(source.data.name, source.record))

    def run_plan(current: Plan) -> Ledger:
        claims.add(current.claim(project.store))
        current = replace(current, origin=project.origin | {"sweep": name})
        return measure(project, current, partial(execute, project, pool, name))

    if spec.search:
        make_plan = partial(assemble, plan.profile)
        models = _tuning(project, spec, {}).run(lambda trials: run_plan(make_plan(trials)))
        plan = make_plan(models)
    search = spec.search.describe() if spec.search else None
    ledger = run_plan(plan).model_copy(update={"search": search})
    write_bytes(project.sweep_ledgers / f"{name}.json", ledger.dump())
    for claim in claims:
        project.store.remove(claim)
    folder = project.reports / "sweeps" / name
    files = write_report(ledger, folder)
    project.mirror.try_update(ledger, files)
    project.mark_current()
    description = f"Results of the sweep {name}, in percent."
    create_table_artifact(_table_rows(project, ledger), f"infocensor-{slug(name)}", description)
    say(f"The report is in {folder}")
    return headline_table(ledger, files)


def run_sweep(project: Project, spec_file: Path, pool: str | None) -> None:
    """Runs a sweep from this process, through the same flow that a schedule would run.

    An invalid file fails before Prefect starts.
    """
    spec = read_spec(spec_file)
    plan, sources = sweep_plan(project, spec)
    with ExitStack() as stack:
        if pool is None:
            # The jobs begin now, since Prefect's server takes longer to start than many of them.
            _prepare_store(project, plan, sources)
            slots = stack.enter_context(local_workers(project))
            slots.work_ahead(jobs_to_compute(plan, project.store))
        stack.enter_context(orchestration(project, pool))
        from infocensor.pipelines.entrypoints import sweep_flow

        flow = sweep_flow.with_options(flow_run_name=spec.name, log_prints=False)
        flow(str(project.root), str(spec_file.resolve()), pool)


def slug(name: str) -> str:
    """Returns the name as a Prefect artifact's key: lower-case letters, digits and dashes."""
    return "".join(c if c.isalnum() else "-" for c in name.lower())
