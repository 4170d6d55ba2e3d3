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
from infocensor.errors import InputError
from infocensor.fingerprints import code_hash, content_hash
from infocensor.jobs.result import Result
from infocensor.jobs.store import Store
from infocensor.models.spec import Spec
from infocensor.runtime import default_device

# The source files that every job's numbers depend on.
COMMON_CODE = ("models/**/*.py", "training.py", "seeding.py", "data/dataset.py")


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
    code: ClassVar[tuple[str, ...]] = ()

    def needs(self) -> list["Job"]:
        """The jobs whose results this one reads: those among its fields."""
        return [value for _, value in self if isinstance(value, Job)]

    def own_fields(self) -> dict[str, Any]:
        nested = {name for name, value in self if isinstance(value, Job)}
        return self.model_dump(mode="json", exclude=nested)

    @property
    def key(self) -> str:
        needs = [need.key for need in self.needs()]
        return content_hash([self.own_fields(), needs, code_hash(COMMON_CODE + self.code)])[:32]

    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def run(self, context: Context) -> Output: ...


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


def cached_results(jobs: Iterable[Job], store: Store) -> dict[str, Result]:
    """The stored results that were computed from the very inputs that are stored now."""
    found: dict[str, Result] = {}
    for job in with_needs(jobs):
        inputs = [found.get(need.key) for need in job.needs()]
        result = store.result(job.key) if all(inputs) else None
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
    started, device = time.time() - earlier, default_device()

    def save_checkpoint(content: bytes) -> None:
        store.put_checkpoint(job.key, content, time.time() - started)

    output = job.run(Context(store, device, inputs, progress, checkpoint, save_checkpoint))
    result = Result(
        key=job.key,
        job=job.own_fields(),
        summary=output.summary,
        files={name: store.put_blob(content) for name, content in output.files.items()},
        inputs=tuple(inputs[need.key].digest for need in job.needs()),
        started=started,
        seconds=time.time() - started,
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
    )
    store.put_result(result)
    store.remove(f"checkpoints/{job.key}")
    return result
