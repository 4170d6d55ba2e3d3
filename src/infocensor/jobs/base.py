"""A job: a frozen description of one unit of work, whose content hash names its result."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

import safetensors.torch
import torch
from torch import Tensor

from infocensor.data.dataset import Dataset
from infocensor.data.storage import DatasetRecord, parse_dataset
from infocensor.jobs.progress import Progress, ProgressWriter
from infocensor.jobs.pruning import wait_for_pruning
from infocensor.jobs.store import Result, Store
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.support.errors import InputError
from infocensor.support.fingerprints import NOT_IN_JOBS, code_hash, content_hash
from infocensor.support.plugins import Plugin, locating_plugin_errors
from infocensor.support.resources import Resource
from infocensor.support.runtime import Arithmetic, computing, on_device
from infocensor.support.spec import Spec


class DataRef(Spec):
    """A processed dataset in the store: its name, and the hash of its Parquet file."""

    name: str
    sha256: str


@dataclass(frozen=True)
class Output:
    """What a job returns: a summary that can be written as JSON, and files by name."""

    summary: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)


@lru_cache(maxsize=1)
def _load_dataset(store_url: str, digest: str) -> tuple[Dataset, DatasetRecord]:
    return parse_dataset(Store(store_url).blob(digest))


@dataclass(frozen=True)
class Context:
    """What a running job may use: the store, a device, its inputs and its checkpoint."""

    store: Store
    device: torch.device
    inputs: dict[str, Result]
    progress: ProgressWriter
    # The state that an interrupted run of this job saved, and the function that saves a new one.
    checkpoint: bytes | None
    save_checkpoint: Callable[[bytes], None]

    def dataset(self, data: DataRef) -> tuple[Dataset, DatasetRecord]:
        """Returns a dataset and its record. The process caches the last one that it loaded."""
        return _load_dataset(self.store.url, data.sha256)

    def summary(self, job: "Job") -> dict[str, Any]:
        """Returns the summary of a job that the running job needs."""
        return self.inputs[job.key].summary

    def file(self, job: "Job", name: str) -> bytes:
        """Returns the content of a file of a job that the running job needs."""
        return self.store.blob(self.inputs[job.key].files[name])

    def tensors(self, job: "Job", name: str) -> dict[str, Tensor]:
        """Returns the tensors in a safetensors file of a job that the running job needs."""
        return safetensors.torch.load(self.file(job, name))


class Job(Spec):
    """One unit of work. Its fields, the jobs that it needs and its code determine its key."""

    # Whether lost files of this job can be made again without invalidating the results that were
    # computed from them.
    scratch: ClassVar[bool] = False

    def needs(self) -> list["Job"]:
        """Returns the jobs whose results this one reads. By default, those among its fields."""
        return [value for _, value in self if isinstance(value, Job)]

    def resource(self) -> Resource:
        """Returns the kind of device that the job needs.

        A "cpu" job uses no GPU, even on a worker that has one.
        """
        return "cpu"

    def arithmetic_settings(self) -> Arithmetic:
        """Returns the settings that affect floating-point rounding in this job.

        A job with no dependencies has them in its field `arithmetic`. Any other job inherits them
        from its first dependency, through whose key they enter its own.
        """
        return getattr(self, "arithmetic", None) or self.needs()[0].arithmetic_settings()

    def own_fields(self) -> dict[str, Any]:
        """Returns the job's fields as JSON values, without the jobs that it needs.

        A plug-in's source code is replaced by its hash.
        """
        skipped = {
            name
            for name, value in self
            if isinstance(value, Job) or (value is None and name in ("base", "plugin"))
        }
        return self.model_dump(mode="json", exclude=skipped, context="brief")

    def modules(self) -> list[str]:
        """Returns the job's entry modules. Its key covers these and all that they import."""
        return [type(self).__module__]

    @property
    def key(self) -> str:
        """The job's cache key: a hash of its fields, its dependencies' keys and its code."""
        fields = [value.plugin if isinstance(value, PluginNetwork) else value for _, value in self]
        plugins = [value for value in fields if isinstance(value, Plugin)]
        modules = (*self.modules(), *(plugin.place for plugin in plugins if plugin.source is None))
        code = code_hash(
            modules, tuple(plugin.source for plugin in plugins if plugin.source), NOT_IN_JOBS
        )
        return content_hash([self.own_fields(), [need.key for need in self.needs()], code])[:32]

    @abstractmethod
    def label(self) -> str:
        """Returns the job's name for progress bars, messages and Prefect."""

    @abstractmethod
    def run(self, context: Context) -> Output:
        """Does the job's work. The results of the jobs that it needs are in `context`."""


def network_resource(network: Architecture) -> Resource:
    """Returns what running this network needs. A user's network may be of any size."""
    return "gpu" if isinstance(network.single(), PluginNetwork) else "small-gpu"


def with_needs(jobs: Iterable[Job]) -> list[Job]:
    """Returns these jobs and all their dependencies, once each, in topological order."""
    depths: dict[str, tuple[int, Job]] = {}

    def visit(job: Job) -> int:
        if (key := job.key) not in depths:
            depth = 1 + max(map(visit, job.needs()), default=0)
            depths[key] = depth, job
        return depths[key][0]

    for job in jobs:
        visit(job)
    return [job for _, job in sorted(depths.values(), key=lambda pair: pair[0])]


def cached_results(
    jobs: Iterable[Job], store: Store, *, with_files: bool = True
) -> dict[str, Result]:
    """Returns the stored results of these jobs and of their dependencies, by key.

    A result counts only if it was computed from exactly the inputs that are stored now. With
    `with_files`, its files must be in the store too.
    """
    results: dict[str, Result] = {}
    for job in with_needs(jobs):
        inputs = [results.get(need.key) for need in job.needs()]
        if not all(inputs):
            continue
        result = store.result(job.key) if with_files else store.record(job.key)
        if result and result.inputs == tuple(need.digest for need in inputs if need):
            results[job.key] = result
    return results


def run_job(
    job: Job, store: Store, on_progress: Callable[[Progress], None] | None = None
) -> Result:
    """Returns the job's result, which it computes and stores unless it is stored already.

    The jobs that it needs must have run. An interrupted job resumes from its checkpoint.
    """
    inputs = cached_results([job], store)
    if job.key in inputs:
        return inputs[job.key]
    for need in job.needs():
        if need.key not in inputs:
            raise InputError(
                f"The store {store.url} lacks the result of '{need.label()}', which this job "
                "needs. Check that every machine uses this store, and run again."
            )
    checkpoint, earlier_seconds = store.checkpoint(job.key)
    started = time.time() - earlier_seconds

    def save_checkpoint(content: bytes) -> None:
        store.put_checkpoint(job.key, content, time.time() - started)

    device_choice = computing("cpu" if job.resource() == "cpu" else None)
    with job.arithmetic_settings().applied(), device_choice, on_device() as device:
        device_name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
        progress = ProgressWriter(
            store, job.key, device_name, on_progress, resumes=bool(checkpoint)
        )
        with locating_plugin_errors():
            output = job.run(Context(store, device, inputs, progress, checkpoint, save_checkpoint))
    digests = tuple(inputs[need.key].digest for need in job.needs())
    replaced = store.record(job.key) if job.scratch else None
    result = Result(
        key=job.key,
        job=job.own_fields(),
        summary=output.summary,
        files={name: store.put_blob(content) for name, content in output.files.items()},
        inputs=digests,
        stands_for=replaced.digest if replaced and replaced.inputs == digests else None,
        started=min(started, progress.latest.started),
        seconds=time.time() - started,
        device=device_name,
        epoch_times=progress.latest.epoch_times,
    )
    store.put_result(result)
    # A pruning that began before the result was written may delete its files as unreferenced.
    # So we wait for it to end, and then write any missing file again.
    wait_for_pruning(store)
    for name, digest in result.files.items():
        if not store.has_blob(digest):
            store.put_blob(output.files[name])
    store.remove(f"checkpoints/{job.key}")
    progress.remove()
    return result
