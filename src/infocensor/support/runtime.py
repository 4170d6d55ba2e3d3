"""Choosing devices and arithmetic, and setting a process up for numerical work."""

from __future__ import annotations

import ctypes
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar, get_args

from pydantic import PositiveInt
from threadpoolctl import threadpool_limits

from infocensor.support.errors import InputError
from infocensor.support.lazy import torch
from infocensor.support.settings import means_off
from infocensor.support.spec import Spec
from infocensor.support.text import say

# The least driver for each major version of CUDA.
DRIVERS = {"12": 525, "13": 580}

DeviceChoice = Literal["auto", "cpu", "cuda"]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

FLOAT32_VARIABLE = "INFOCENSOR_FLOAT32"

P = ParamSpec("P")
T = TypeVar("T")

_chosen: ContextVar[DeviceChoice] = ContextVar("device", default="auto")
_of_the_job: ContextVar[bool | None] = ContextVar("float32", default=None)


def gpu_fault() -> str | None:
    """For GPUs that the driver lists. Torch counts them even when it cannot use them."""
    if not torch.cuda.device_count():
        return None
    build = torch.version.cuda or "?"
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            driver = DRIVERS.get(build.partition(".")[0], "a newer one")
            return (
                f"torch's CUDA {build} build cannot start on this machine's GPU. It needs driver "
                f"{driver} or newer: update the driver, or install a CUDA 12 build of torch."
            )
        built = [arch[3:].rstrip("af") for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"]
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            if 10 * major + minor < min(map(int, built), default=0):
                return (
                    f"The {torch.cuda.get_device_name(index)} is too old for torch's CUDA {build} "
                    "build. Install a CUDA 12.6 build, or hide it with CUDA_VISIBLE_DEVICES."
                )
    return None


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


def default_device() -> torch.device:
    """The one place that says where a network runs. A worker sees only the GPU that is its own."""
    if _chosen.get() == "cpu" or not torch.cuda.is_available() or gpu_fault():
        return torch.device("cpu")
    # For a torch that was imported before us, and so before TORCH_DISABLE_NATIVE_JIT was set.
    if native := getattr(torch.backends, "python_native", None):
        native.triton.enabled = False
    torch.cuda.init()
    return torch.device("cuda")


@contextmanager
def on_device() -> Iterator[torch.device]:
    """Yields the device for our networks, and makes a GPU's arithmetic exact and repeatable.

    By default a GPU rounds the inputs of some products to ten bits (TF32), and sums in whatever
    order its threads arrive. The caller's own settings are restored afterwards.
    """
    device = default_device()
    if device.type != "cuda":
        yield device
        return
    backends: Any = torch.backends
    settings = [
        (backends.cuda.matmul, "fp32_precision", "ieee"),
        (backends.cudnn.conv, "fp32_precision", "ieee"),
        (backends.cudnn.rnn, "fp32_precision", "ieee"),
        (backends.cudnn, "benchmark", False),
        (backends.cudnn, "deterministic", True),
        # We read no tensor before writing it, and each fill would be one more kernel.
        (torch.utils.deterministic, "fill_uninitialized_memory", False),
    ]
    with ExitStack() as undo:
        for owner, name, value in settings:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
        yield device


@contextmanager
def computing(device: DeviceChoice | None = None, jobs: int | None = None) -> Iterator[None]:
    """Where the work inside runs, and on how many cores. With neither, torch is not imported."""
    if device not in (None, *get_args(DeviceChoice)):
        raise InputError(f"The device is 'auto', 'cpu' or 'cuda', not {device!r}.")
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise InputError(f"jobs must be a whole number, 1 or more, not {jobs!r}.")
    if device == "cuda":
        visible_gpus(device)
    with ExitStack() as undo:
        undo.callback(_chosen.reset, _chosen.set(device or _chosen.get()))
        if jobs:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(threadpool_limits(jobs))
            torch.set_num_threads(jobs)
        yield


def placed(function: Callable[P, T]) -> Callable[P, T]:
    """Runs it where its own keywords `device` and `jobs` say."""

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        asked: Any = options.get("device"), options.get("jobs")
        with computing(*asked):
            return function(*arguments, **options)

    return run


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
    """Speeds up a process that is ours alone. These settings outlive the call."""
    torch.set_flush_denormal(True)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc would hand each large activation back to the kernel, and fault it in again.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def become_worker(threads: int) -> None:
    """A fixed thread count fixes the order of sums, so results do not depend on the host's size."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    tune_process()


def wants_float32() -> bool:
    if (fixed := _of_the_job.get()) is not None:
        return fixed
    return not means_off(os.environ.get(FLOAT32_VARIABLE) or "off")


class Arithmetic(Spec):
    """The user's settings that change the rounding. The kind of machine is not among them."""

    float32: bool = False
    threads: PositiveInt = 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Whatever this machine's own environment says. A worker's threads are set as it starts."""
        token = _of_the_job.set(self.float32)
        try:
            yield
        finally:
            _of_the_job.reset(token)


def product_type(device: torch.device) -> torch.dtype:
    """bfloat16 on a processor with instructions for it. Without them it would be slower."""
    wanted = device.type == "cpu" and not wants_float32()
    return torch.bfloat16 if wanted and torch.cpu._is_avx512_bf16_supported() else torch.float32


def training_products(training: bool, device: torch.device) -> AbstractContextManager[object]:
    """For convolutions and LSTMs. Small dense layers would lose in casts what they gain."""
    quick = training and product_type(device) == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16) if quick else nullcontext()
