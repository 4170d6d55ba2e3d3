"""What a job needs to run, and how a machine's GPUs and cores are divided among workers."""

from typing import Literal, NamedTuple, get_args

from infocensor.support.lazy import torch
from infocensor.support.runtime import DeviceChoice, cpu_cores, visible_gpus

# A "small-gpu" job trains our own networks, and several of those share a GPU. A "gpu" job runs a
# network of unknown size, so a GPU gets one at a time. A machine with no GPU runs all three.
Resource = Literal["cpu", "small-gpu", "gpu"]
ALL_RESOURCES: tuple[Resource, ...] = get_args(Resource)

# Processes take turns on a GPU. Several keep it busy while each reads data or scores its results.
MAX_WORKERS_PER_GPU = 4
GPU_BYTES_PER_WORKER = 4 * 2**30


class Worker(NamedTuple):
    """A worker process: its value of CUDA_VISIBLE_DEVICES, and the kinds of job that it takes."""

    gpu: str = ""
    resources: tuple[Resource, ...] = ALL_RESOURCES


def _workers_per_gpu(gpus: int) -> int:
    """Returns how many workers fit in the memory of the smallest GPU."""
    memory = min(torch.cuda.get_device_properties(index).total_memory for index in range(gpus))
    return max(1, min(MAX_WORKERS_PER_GPU, int(memory) // GPU_BYTES_PER_WORKER))


def plan_workers(choice: DeviceChoice, count: int | None, threads: int) -> list[Worker]:
    """Returns `count` workers for this machine, or by default enough to fill its cores.

    Every GPU gets a worker first. Up to half of all workers use the GPUs, and the others take the
    jobs that need only a processor.
    """
    gpus = visible_gpus(choice)
    count = count or max(1, len(gpus), cpu_cores() // threads)
    if not gpus:
        return [Worker()] * count
    on_gpus = min(count, max(len(gpus), count // 2), _workers_per_gpu(len(gpus)) * len(gpus))
    workers = []
    for index in range(on_gpus):
        resources: tuple[Resource, ...] = ("small-gpu",)
        if index < len(gpus):
            resources = ALL_RESOURCES if on_gpus == count else ("small-gpu", "gpu")
        workers.append(Worker(gpus[index % len(gpus)], resources))
    return workers + [Worker("", ("cpu",))] * (count - on_gpus)
