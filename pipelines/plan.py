"""From params.yaml to jobs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_args

from infocensor.attacks.attacker import PaperAttack
from infocensor.data.dataset import AuxiliarySplit
from infocensor.data.storage import DatasetRecord, read_record
from infocensor.evaluation.tasks import plan
from infocensor.jobs.attacks import AuxiliaryJob, ClassicalJob, GridJob
from infocensor.jobs.base import DataRef, Job, with_needs
from infocensor.jobs.encoding import EncodeJob
from infocensor.jobs.ledger import Entry, Plan, SplitKeys
from infocensor.jobs.measures import CertifyJob, LimitJob
from infocensor.jobs.store import Store
from infocensor.jobs.training import TrainJob
from infocensor.models.methods import method_class
from infocensor.project.folder import Project
from infocensor.project.params import Params
from infocensor.support.files import sha256


class Source(NamedTuple):
    """A processed dataset."""

    path: Path
    data: DataRef
    record: DatasetRecord

    @property
    def fold(self) -> int | None:
        return self.record.fold

    @classmethod
    def open(cls, name: str, path: Path) -> "Source":
        record = read_record(path)
        return cls(path, DataRef(name=name, sha256=sha256(path)), record)

    def upload(self, store: Store) -> None:
        if not store.has_blob(self.data.sha256):
            store.put_blob(self.path.read_bytes())


class Planned(NamedTuple):
    entry: Entry
    jobs: list[Job]


def model_job(
    params: Params,
    data: DataRef,
    task: str,
    method: str,
    seed: int,
    changes: Mapping[str, Any] = {},
) -> TrainJob:
    """Returns the job that trains this model, with that of any model that it starts from."""
    config, plugin = params.recipe(method, task, changes).config, params.plugin(method)
    kind, (network, schedule) = method_class(method, plugin), params.training(method, task, changes)
    base = None
    if name := kind.base(config):
        # A base model that passes on a vector takes the derived model's dimension.
        width = {} if kind.release == "label" else {"dim": network.dim}
        base = model_job(params, data, task, name, seed, width)
        network, schedule = base.network, schedule if kind.trains_further else base.schedule
    return TrainJob(
        data=data,
        method=method,
        config=config.model_dump(mode="json"),
        sensitive=(params.known_tasks()[task][1],) if kind.uses_sensitive else (),
        network=network,
        schedule=schedule,
        seed=seed,
        arithmetic=params.compute.arithmetic(),
        plugin=plugin,
        base=base,
    )


def _attack_jobs(
    params: Params,
    source: Source,
    encoding: EncodeJob,
    attribute: str,
    split: AuxiliarySplit,
    attacks: Sequence[PaperAttack],
    budget: float,
) -> tuple[AuxiliaryJob, list[Job]]:
    """Returns the auxiliary model's job, and a job for each attack task under one split."""
    attack, training = params.attack, params.train[encoding.model.data.name]
    auxiliary = AuxiliaryJob(
        data=encoding.model.data,
        attribute=attribute,
        split=split,
        network=training.auxiliary_network or training.network,
        schedule=training.auxiliary,
        patience=attack.auxiliary_patience,
        seed=encoding.model.seed,
        arithmetic=encoding.model.arithmetic,
    )
    tasks = plan(
        attack.suite(),
        encoding.model.release,
        has_input_vectors=source.record.inputs.kind == "vector",
        settings_per_task=attack.settings_per_job,
    )
    common: dict[str, Any] = {"encoding": encoding, "attribute": attribute, "split": split}
    jobs: list[Job] = [
        GridJob(
            **common,
            schedule=task.schedule,
            settings=task.settings,
            races=task.races,
            auxiliary=auxiliary if name == "decensor" else None,
            transformer=training.transformer if name == "decensor" else (),
            budget=budget,
        )
        for name in attacks
        for task in tasks
        if task.settings
    ]
    jobs += [
        ClassicalJob(**common, schedule=task.schedule, attackers=task.classical, plugin=task.plugin)
        for task in tasks
        if not task.settings
    ]
    return auxiliary, jobs


def _bases(model: TrainJob) -> list[TrainJob]:
    """Returns the models that this one starts from, the nearest first."""
    return [model.base, *_bases(model.base)] if model.base else []


def entry_of(params: Params, source: Source, task: str, method: str, encoding: EncodeJob) -> Entry:
    """Returns a model's ledger entry, with no attacks yet."""
    return Entry(
        task=task,
        method=method,
        seed=encoding.model.seed,
        attribute=params.known_tasks()[task][1],
        data_sha256=source.data.sha256,
        data_rows=source.record.rows,
        published_data=source.record.published,
        model=encoding.model.key,
        encoding=encoding.key,
        certificate=None,
        splits={},
        undeclared=source.record.undeclared,
        grouped=source.record.group is not None,
        protocol=source.record.protocol,
        fold=source.fold,
        bases={job.key: job.method for job in _bases(encoding.model)},
    )


def plan_model(
    params: Params,
    source: Source,
    task: str,
    method: str,
    model: TrainJob,
    *,
    attacks: Sequence[PaperAttack] = get_args(PaperAttack),
    budget: float = 1.0,
) -> Planned:
    """Returns the jobs that measure one model, under each of the run's splits."""
    attribute, encoding = params.known_tasks()[task][1], EncodeJob(model=model)
    jobs: list[Job] = []
    splits = {}
    for split in params.run.splits:
        auxiliary, grids = _attack_jobs(params, source, encoding, attribute, split, attacks, budget)
        splits[str(split)] = SplitKeys(
            auxiliary=auxiliary.key, attacks=tuple(job.key for job in grids)
        )
        jobs += [auxiliary, *grids]
    certificate = None
    if params.certificate.enabled and not (
        model.release.no_certificate or source.record.undeclared
    ):
        confidence, draws = params.certificate.confidence, params.certificate.draws
        certificate = CertifyJob(
            encoding=encoding, attribute=attribute, confidence=confidence, draws=draws
        )
        jobs.append(certificate)
    limit = None
    if ensemble := next((j for j in (model, model.base) if j and j.method == "prediction"), None):
        jobs.append(limit := LimitJob(encoding=EncodeJob(model=ensemble), attribute=attribute))
    keys = {"certificate": certificate and certificate.key, "measure": limit and limit.key}
    entry = entry_of(params, source, task, method, encoding)
    return Planned(entry.model_copy(update=keys | {"splits": splits}), jobs)


def plan_models(params: Params, folds: Mapping[str, Sequence[Source]]) -> Iterator[Planned]:
    run = params.run
    for task, method, seed in product(run.tasks, run.methods + run.baselines, run.seeds):
        if not params.applies(method, task):
            continue
        dataset, _ = params.known_tasks()[task]
        for source in folds[dataset]:
            model = model_job(params, source.data, task, method, seed)
            yield plan_model(params, source, task, method, model)


def assemble(profile: str, models: Iterable[Planned]) -> Plan:
    planned = list(models)
    jobs = with_needs(job for model in planned for job in model.jobs)
    return Plan(profile, tuple(model.entry for model in planned), {job.key: job for job in jobs})


def project_sources(project: Project) -> dict[str, list[Source]]:
    """Returns each processed dataset's folds, and puts them in the store for the jobs."""
    sources: dict[str, list[Source]] = {}
    for name in project.params.run.datasets:
        first, count = project.processed(name), project.params.preprocess[name].split.folds or 1
        later = (first.with_suffix(".folds") / f"{fold}.parquet" for fold in range(1, count))
        sources[name] = [Source.open(name, path) for path in (first, *later)]
        for source in sources[name]:
            source.upload(project.store)
    return sources


def project_plan(project: Project) -> Plan:
    """Returns the plan of `dvc repro`, without its studies."""
    plan = assemble(project.params.profile, plan_models(project.params, project_sources(project)))
    return replace(plan, origin=project.origin)
