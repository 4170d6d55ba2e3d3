"""How worker processes start. This module imports nothing slow, so that it can go first."""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
from multiprocessing.context import BaseContext

# Torch imports the second of these when the first optimiser is made.
_PRELOAD = ["infocensor.pipelines.slots", "torch._dynamo"]


def worker_context(*, gpu: bool) -> BaseContext:
    """CPU workers are forked from one process that has done the imports. CUDA does not fork."""
    # loky would take a loaded dataset for a leak, and restart the worker with a warning.
    os.environ.setdefault("LOKY_MAX_MEMORY_LEAK_SIZE", "4e9")
    if gpu or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(_PRELOAD)
    return multiprocessing.get_context("forkserver")


def preload_workers() -> None:
    """Starts those imports now, on a core that would sit idle while we do our own."""
    if worker_context(gpu=False).get_start_method() == "forkserver":
        multiprocessing.forkserver.ensure_running()
