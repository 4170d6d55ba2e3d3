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
from infocensor.jobs.pruning import wait_for_pruning
from infocensor.jobs.store import Result, Store
from infocensor.models.networks.base import Architecture
from infocensor.models.networks.plugin import PluginNetwork
from infocensor.support.errors import InputError
from infocensor.support.fingerprints import NOT_IN_JOBS, code_hash, content_hash
from infocensor.support.plugins import Plugin
from infocensor.support.resources import Resource
from infocensor.support.runtime import Arithmetic, computing, on_device
from infocensor.support.spec import Spec


class DataRef(Spec):
    name: str
    sha256: str


@dataclass(frozen=True)
class Output:
    summary: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)


@lru_cache(maxsize=1)
def _load_dataset(store_url: str, digest: str) -> tuple[Dataset, DatasetRecord]:
    return parse_dataset(Store(store_url).blob(digest))


@dataclass(frozen=True)
class Context:
    """What a running job may use."""

    store: Store
    device: torch.device
    inputs: dict[str, Result]
    progress: bool
    # The state that an interrupted run of this job saved, and the way to save it.
    checkpoint: bytes | None
    save_checkpoint: Callable[[bytes], None]

    def dataset(self, data: DataRef) -> tuple[Dataset, DatasetRecord]:
        return _load_dataset(self.store.url, data.sha256)

    def summary(self, job: "Job") -> dict[str, Any]:
        return self.inputs[job.key].summary

    def file(self, job: "Job", name: str) -> bytes:
        return self.store.blob(self.inputs[job.key].files[name])

    def tensors(self, job: "Job", name: str) -> dict[str, Tensor]:
        return safetensors.torch.load(self.file(job, name))


class Job(Spec):
    # Whether its files can be made again without voiding what was computed from them.
    scratch: ClassVar[bool] = False

    def needs(self) -> list["Job"]:
        """The jobs whose results this one reads: those among its fields."""
        return [value for _, value in self if isinstance(value, Job)]

    def resource(self) -> Resource:
        """Returns what it needs to run. A "cpu" job uses no GPU, even on a worker that has one."""
        return "cpu"

    def rounding(self) -> Arithmetic:
        """A job with no needs has it as a field, and the others' keys follow from theirs."""
        return getattr(self, "arithmetic", None) or self.needs()[0].rounding()

    def own_fields(self) -> dict[str, Any]:
        """A user's source stands here as its hash."""
        skipped = {
            n for n, v in self if isinstance(v, Job) or (v is None and n in ("base", "plugin"))
        }
        return self.model_dump(mode="json", exclude=skipped, context="brief")

    def modules(self) -> list[str]:
        """Where its code starts. All that these import is in its key."""
        return [type(self).__module__]

    @property
    def key(self) -> str:
        fields = [value.plugin if isinstance(value, PluginNetwork) else value for _, value in self]
        plugins = [value for value in fields if isinstance(value, Plugin)]
        modules = (*self.modules(), *(plugin.place for plugin in plugins if plugin.source is None))
        code = code_hash(
            modules, tuple(plugin.source for plugin in plugins if plugin.source), NOT_IN_JOBS
        )
        return content_hash([self.own_fields(), [need.key for need in self.needs()], code])[:32]

    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def run(self, context: Context) -> Output: ...


def network_resource(network: Architecture) -> Resource:
    """Returns what running this network needs. A user's network may be of any size."""
    return "gpu" if isinstance(network.single(), PluginNetwork) else "small-gpu"


def with_needs(jobs: Iterable[Job]) -> list[Job]:
    """These jobs and all that they need, once each, and each after its needs."""
    depths: dict[str, tuple[int, Job]] = {}

    def visit(job: Job) -> int:
        if (key := job.key) not in depths:
            depths[key] = 1 + max(map(visit, job.needs()), default=0), job
        return depths[key][0]

    for job in jobs:
        visit(job)
    return [job for _, job in sorted(depths.values(), key=lambda pair: pair[0])]


def cached_results(jobs: Iterable[Job], store: Store, *, whole: bool = True) -> dict[str, Result]:
    """The stored results that were computed from the very inputs that are stored now."""
    found: dict[str, Result] = {}
    for job in with_needs(jobs):
        inputs = [found.get(need.key) for need in job.needs()]
        result = (store.result if whole else store.record)(job.key) if all(inputs) else None
        if result and result.inputs == tuple(need.digest for need in inputs if need):
            found[job.key] = result
    return found


def run_job(job: Job, store: Store, *, progress: bool = False) -> Result:
    """Computes the job unless its result is stored. Its needs must have run."""
    inputs = cached_results([job], store)
    if job.key in inputs:
        return inputs[job.key]
    for need in job.needs():
        if need.key not in inputs:
            raise InputError(f"The store {store.url} lacks the result of '{need.label()}'.")
    checkpoint, earlier = store.checkpoint(job.key)
    started = time.time() - earlier

    def save_checkpoint(content: bytes) -> None:
        store.put_checkpoint(job.key, content, time.time() - started)

    choice = computing("cpu" if job.resource() == "cpu" else None)
    with job.rounding().applied(), choice, on_device() as device:
        output = job.run(Context(store, device, inputs, progress, checkpoint, save_checkpoint))
    digests = tuple(inputs[need.key].digest for need in job.needs())
    lost = store.record(job.key) if job.scratch else None
    result = Result(
        key=job.key,
        job=job.own_fields(),
        summary=output.summary,
        files={name: store.put_blob(content) for name, content in output.files.items()},
        inputs=digests,
        stands_for=lost.digest if lost and lost.inputs == digests else None,
        started=started,
        seconds=time.time() - started,
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
    )
    store.put_result(result)
    # A pruning that began before the result was there takes its files for strays.
    wait_for_pruning(store)
    for name, digest in result.files.items():
        if not store.has_blob(digest):
            store.put_blob(output.files[name])
    store.remove(f"checkpoints/{job.key}")
    return result
