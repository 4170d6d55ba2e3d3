"""Encodes shards in parallel on this machine."""

import multiprocessing
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from infocensor.serving.client import Client, DenseClient
from infocensor.serving.shard_task import ShardTask, run_shard
from infocensor.support.errors import CrashError, JobsFailedError
from infocensor.support.processes import Processes
from infocensor.support.runtime import DeviceChoice, cpu_cores, visible_gpus
from infocensor.support.text import progress_bar


def _init_worker(gpu_queue: Any) -> None:
    """Gives a new worker process its GPU, if any, and limits it to one thread."""
    # It uses one thread, so that no sum depends on how the work was divided.
    os.environ |= {"CUDA_VISIBLE_DEVICES": gpu_queue.get(), "OMP_NUM_THREADS": "1"}
    threadpool_limits(1)


def run_locally(
    tasks: Sequence[ShardTask],
    client: Client,
    arguments: tuple[Path, bool, str | None],
    device: DeviceChoice | None,
    jobs: int | None,
) -> Iterable[tuple[int, list[str]]]:
    """Runs the tasks in one process for each GPU or core, and yields the results of `run_shard`.

    `arguments` are the arguments of `run_shard` that follow the task.
    """
    cores = int(os.environ.get("OMP_NUM_THREADS") or cpu_cores())
    gpus = [] if isinstance(client, DenseClient) else visible_gpus(device or "auto")
    count = min(jobs or len(gpus) or cores, len(tasks))
    context = multiprocessing.get_context("spawn")
    gpu_queue = context.SimpleQueue()
    for index in range(count):
        gpu_queue.put(gpus[index % len(gpus)] if gpus else "")
    with (
        closing(Processes(count, context, _init_worker, gpu_queue)) as processes,
        progress_bar("encoding", len(tasks), "shard") as bar,
    ):
        for wait_for_result in [processes.begin(run_shard, task, *arguments) for task in tasks]:
            try:
                yield wait_for_result()
            except CrashError as error:
                raise JobsFailedError(f"A shard failed: {error}. Run again to resume.") from None
            bar.update()
