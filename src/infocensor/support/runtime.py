"""Choosing the device and the floating-point precision, and setting up a process to compute."""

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

# The oldest NVIDIA driver that supports each major version of CUDA.
DRIVERS = {"12": 525, "13": 580}

DeviceChoice = Literal["auto", "cpu", "cuda"]

# Parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

FLOAT32_VARIABLE = "INFOCENSOR_FLOAT32"

P = ParamSpec("P")
T = TypeVar("T")

_device_choice: ContextVar[DeviceChoice] = ContextVar("device", default="auto")
_job_float32: ContextVar[bool | None] = ContextVar("float32", default=None)


def gpu_fault() -> str | None:
    """Returns why torch cannot use this machine's GPUs, or None if it can or there are none.

    Torch counts every GPU that the driver lists, even one that it cannot use.
    """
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
        architectures = [
            arch[3:].rstrip("af") for arch in torch.cuda.get_arch_list() if arch[:3] == "sm_"
        ]
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            if 10 * major + minor < min(map(int, architectures), default=0):
                return (
                    f"The {torch.cuda.get_device_name(index)} is too old for torch's CUDA {build} "
                    "build. Install a CUDA 12.6 build, or hide it with CUDA_VISIBLE_DEVICES."
                )
    return None


def cpu_cores() -> int:
    """Returns the number of cores that this process may use, within any container's CPU quota."""
    import loky

    return int(loky.cpu_count())


def visible_gpus(choice: DeviceChoice) -> list[str]:
    """Returns, for each usable GPU, the value of CUDA_VISIBLE_DEVICES that pins a process to it.

    If no GPU is usable, the choice "cuda" is an InputError, and "auto" gives an empty list.
    """
    count = 0 if choice == "cpu" else torch.cuda.device_count()
    if count and (fault := gpu_fault()):
        if choice == "cuda":
            raise InputError(fault)
        say(f"Warning: {fault} Until then, the CPU's cores are used.")
        return []
    if choice == "cuda" and not count:
        reason = "This is torch's build for the CPU: install one for CUDA."
        if torch.version.cuda:
            reason = (
                "Check that the machine has one, and that the driver's libcuda.so.1 is on "
                "LD_LIBRARY_PATH. On GKE, it is in /usr/local/nvidia/lib64."
            )
        raise InputError(f"A GPU was asked for, but torch sees no GPU. {reason}")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else [str(index) for index in range(count)])[:count]


def default_device() -> torch.device:
    """Returns the device on which networks run. No other function decides that.

    A worker process sees only its own GPU, so the device needs no index.
    """
    if _device_choice.get() == "cpu" or not torch.cuda.is_available() or gpu_fault():
        return torch.device("cpu")
    # If torch was imported before this package, it has not seen TORCH_DISABLE_NATIVE_JIT.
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
    """Sets the device and the number of cores for the work inside the block.

    If neither is given, torch is not imported.
    """
    if device not in (None, *get_args(DeviceChoice)):
        raise InputError(f"The device is 'auto', 'cpu' or 'cuda', not {device!r}.")
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise InputError(f"jobs must be a whole number, 1 or more, not {jobs!r}.")
    if device == "cuda":
        visible_gpus(device)
    with ExitStack() as undo:
        undo.callback(_device_choice.reset, _device_choice.set(device or _device_choice.get()))
        if jobs:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            undo.enter_context(threadpool_limits(jobs))
            torch.set_num_threads(jobs)
        yield


def with_device_and_jobs(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function to run under `computing`, with its keywords `device` and `jobs`."""

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> T:
        device_and_jobs: Any = options.get("device"), options.get("jobs")
        with computing(*device_and_jobs):
            return function(*arguments, **options)

    return run


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Flushes denormal floats to zero inside the block.

    Weight decay drives the weights of dead units into the denormal range, which makes matrix
    products several times slower.
    """
    flushing_already = not torch.tensor(1e-20).square()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing_already)


def tune_process() -> None:
    """Tunes floats and memory allocation for speed, for the rest of the process's life.

    Call it only in a process of our own, and never in a user's.
    """
    torch.set_flush_denormal(True)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc would hand each large activation back to the kernel, and fault it in again.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def become_worker(threads: int) -> None:
    """Sets up this process as a worker with a fixed number of threads.

    That fixes the order of sums, so results do not depend on how many cores the host has.
    """
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    tune_process()


def wants_float32() -> bool:
    """Returns whether bfloat16 is switched off, by the current job or else by the environment."""
    if (job_setting := _job_float32.get()) is not None:
        return job_setting
    return not means_off(os.environ.get(FLOAT32_VARIABLE) or "off")


class Arithmetic(Spec):
    """The user's settings that change floating-point rounding. The hardware is not among them."""

    float32: bool = False
    threads: PositiveInt = 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Applies `float32` inside the block, whatever this machine's environment says.

        The number of threads is set separately, when a worker starts.
        """
        token = _job_float32.set(self.float32)
        try:
            yield
        finally:
            _job_float32.reset(token)


def matmul_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype for matrix products: bfloat16 on a CPU that supports it, else float32.

    Without native instructions, bfloat16 would be slower.
    """
    allowed = device.type == "cpu" and not wants_float32()
    return torch.bfloat16 if allowed and torch.cpu._is_avx512_bf16_supported() else torch.float32


def training_autocast(training: bool, device: torch.device) -> AbstractContextManager[object]:
    """Returns a context that autocasts to bfloat16 in training, if `matmul_dtype` allows it.

    It is for convolutions and LSTMs. Small dense layers would lose in casts what they gain.
    """
    use_bfloat16 = training and matmul_dtype(device) == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16) if use_bfloat16 else nullcontext()
