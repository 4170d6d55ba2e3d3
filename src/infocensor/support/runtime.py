"""Choosing devices and setting a process up for numerical work."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from infocensor.support.errors import InputError
from infocensor.support.gpus import gpu_fault
from infocensor.support.progress import say

DeviceChoice = Literal["auto", "cpu", "cuda"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def visible_gpus(choice: DeviceChoice) -> list[str]:
    """The values of CUDA_VISIBLE_DEVICES that each pin a process to one of our GPUs."""
    count = 0 if choice == "cpu" else torch.cuda.device_count()
    if count and (fault := gpu_fault()):
        if choice == "cuda":
            raise InputError(fault)
        say(f"Warning: {fault} Until then, the CPU's cores are used.")
        return []
    if choice == "cuda" and not count:
        raise InputError("The device is set to 'cuda', but torch sees no GPU. Use 'auto' or 'cpu'.")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else [str(index) for index in range(count)])[:count]


def worker_devices(choice: DeviceChoice, workers: int | None, threads: int) -> list[str]:
    """A GPU for each worker, or "" for one on the CPU. By default the machine is filled once."""
    devices = visible_gpus(choice) or [""] * max(1, cpu_cores() // threads)
    return [devices[index % len(devices)] for index in range(workers or len(devices))]


def default_device() -> torch.device:
    if not torch.cuda.is_available() or gpu_fault():
        return torch.device("cpu")
    torch.cuda.init()
    return torch.device("cuda")


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Weight decay drives dead units' weights denormal, and those slow products severalfold."""
    flushing_already = not torch.tensor(1e-20).square()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing_already)


def tune_process() -> None:
    """For processes that are ours alone: these settings outlive the call."""
    torch.set_flush_denormal(True)
    torch.backends.cudnn.deterministic = True
    # By default cuDNN would round its products' inputs to ten bits.
    torch.backends.cudnn.allow_tf32 = False
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "" and torch.cuda.device_count():
        # Or `index_add_` and its like would sum in whatever order the GPU's threads arrive.
        torch.use_deterministic_algorithms(True, warn_only=True)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc would hand each large activation back to the kernel, and fault it in again.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def become_worker(threads: int) -> None:
    """A fixed thread count fixes the order of sums, so results do not depend on the host's size."""
    from threadpoolctl import threadpool_limits

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    tune_process()
