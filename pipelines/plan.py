"""From params.yaml to jobs."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

from infocensor.data.dataset import AuxiliarySplit
from infocensor.data.storage import DatasetRecord, read_record
from infocensor.files import sha256
from infocensor.jobs.attacks import AuxiliaryJob, CertifyJob, ClassicalJob, GridJob
from infocensor.jobs.base import DataRef, Job, with_needs
from infocensor.jobs.encoders import BaselineJob, EncodeJob, TrainJob
from infocensor.jobs.plan import Plan
from infocensor.jobs.store import Store
from infocensor.ledger import Entry, SplitKeys
from infocensor.models.methods import METHODS
from infocensor.params import Params
from infocensor.project import Project


class Source(NamedTuple):
    """A processed dataset."""

    path: Path
    data: DataRef
    record: DatasetRecord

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


def _model_job(
    params: Params, data: DataRef, task: str, method: str, seed: int
) -> TrainJob | BaselineJob:
    attribute, training = params.known_tasks()[task][1], params.train[data.name]
    if method not in METHODS:
        standard = _model_job(params, data, task, "standard", seed)
        assert isinstance(standard, TrainJob)
        return BaselineJob(
            standard=standard, baseline=getattr(params.baselines, method), attribute=attribute
        )
    return TrainJob(
        data=data,
        method=method,
        config=params.method_config(method, task).model_dump(mode="json"),
        sensitive=(attribute,) if METHODS[method].uses_sensitive else (),
        network=training.network,
        schedule=training.schedule,
        seed=seed,
    )


def _attack_jobs(
    params: Params, encoding: EncodeJob, attribute: str, split: AuxiliarySplit
) -> tuple[AuxiliaryJob, list[Job]]:
    attack, training = params.attack, params.train[encoding.model.data.name]
    auxiliary = AuxiliaryJob(
        data=encoding.model.data,
        attribute=attribute,
        split=split,
        network=training.network,
        schedule=training.auxiliary,
        patience=attack.auxiliary_patience,
        seed=encoding.model.seed,
    )
    settings, size = attack.grid.settings(), attack.settings_per_job
    jobs: list[Job] = [
        GridJob(
            encoding=encoding,
            attribute=attribute,
            split=split,
            settings=settings[start : start + size],
            schedule=attack.schedule,
            auxiliary=helper,
            transformer=training.transformer if helper else (),
        )
        for helper in (None, auxiliary)
        for start in range(0, len(settings), size)
    ]
    if attack.classical:
        jobs.append(
            ClassicalJob(
                encoding=encoding, attribute=attribute, split=split, attackers=attack.classical
            )
        )
    return auxiliary, jobs


def plan_models(params: Params, sources: Mapping[str, Source]) -> Iterator[Planned]:
    run = params.run
    for task, method, seed in product(run.tasks, run.methods + run.baselines, run.seeds):
        dataset, attribute = params.known_tasks()[task]
        source = sources[dataset]
        encoding = EncodeJob(model=_model_job(params, source.data, task, method, seed))
        jobs: list[Job] = []
        splits = {}
        for split in run.splits:
            auxiliary, attacks = _attack_jobs(params, encoding, attribute, split)
            splits[str(split)] = SplitKeys(
                auxiliary=auxiliary.key, attacks=tuple(job.key for job in attacks)
            )
            jobs += attacks
        certificate = None
        if params.certificate.enabled and encoding.model.stochastic:
            confidence, draws = params.certificate.confidence, params.certificate.draws
            certificate = CertifyJob(
                encoding=encoding, attribute=attribute, confidence=confidence, draws=draws
            )
            jobs.append(certificate)
        entry = Entry(
            task=task,
            method=method,
            seed=seed,
            attribute=attribute,
            data_sha256=source.data.sha256,
            data_rows=source.record.rows,
            published_data=source.record.published,
            model=encoding.model.key,
            encoding=encoding.key,
            certificate=certificate.key if certificate else None,
            splits=splits,
        )
        yield Planned(entry, jobs)


def assemble(profile: str, models: Iterable[Planned]) -> Plan:
    planned = list(models)
    jobs = with_needs(job for model in planned for job in model.jobs)
    return Plan(profile, tuple(model.entry for model in planned), {job.key: job for job in jobs})


def project_plan(project: Project) -> Plan:
    """The plan of `dvc repro`. Its datasets are put in the store, where the jobs look for them."""
    params = project.params
    sources = {name: Source.open(name, project.processed(name)) for name in params.run.datasets}
    for source in sources.values():
        source.upload(project.store)
    return assemble(params.profile, plan_models(params, sources))
