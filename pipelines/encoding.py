"""Sending shards to a work pool, whose workers read and write them by themselves."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from infocensor.jobs.shards import ShardJob
from infocensor.jobs.store import Result, Store
from infocensor.pipelines.execute import POOL_WIDTH
from infocensor.pipelines.server import prefect_server
from infocensor.project.folder import Project
from infocensor.project.params import Compute
from infocensor.serving.client import Client, DenseClient
from infocensor.serving.folder import ENCODER, HEAD, RECORD, model_folder
from infocensor.serving.shard_task import ShardTask
from infocensor.support.errors import InputError
from infocensor.tables.shards import source_name


def run_on_pool(
    tasks: Sequence[ShardTask],
    client: Client,
    model: Path,
    trust_code: bool,
    pool: str,
    store_url: str | None,
) -> Iterable[tuple[int, list[str]]]:
    """Each shard's number of rows and warnings."""
    # Before Prefect is imported, or it would show a traceback for each shard that is refused.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from infocensor.pipelines.flows import fan_out
    from infocensor.pipelines.remote import Pool

    for address in (tasks[0].source, tasks[0].out):
        if address != source_name(address):
            raise InputError(
                f"{source_name(address)} holds credentials. Give those in the environment."
            )
    try:
        store = Store(store_url) if store_url else Project.find(Path.cwd()).store
    except InputError as error:
        raise InputError(f"{error} Or name a store that the workers share, with --store.") from None
    folder, usual, results = model_folder(model), Compute(), dict[str, Result]()
    files = tuple((n, store.put_blob((folder / n).read_bytes())) for n in (RECORD, ENCODER, HEAD))
    backbone = not isinstance(client, DenseClient)
    jobs = [
        ShardJob(task=task, files=files, trust_code=trust_code, has_backbone=backbone)
        for task in tasks
    ]
    # Only its output says that a shard is done, and these have none.
    for job in jobs:
        store.remove(f"results/{job.key}.json")
    with prefect_server(required=True):
        runner = Pool(pool, store, threads=1)
        options = {"width": POOL_WIDTH, "resubmissions": usual.resubmissions}
        fan_out(list(jobs), runner.run, results.update, stop=runner.close, **options)
    for task in tasks:
        if not task.is_done():
            raise InputError(f"{task.name} is not in {task.out}. Do all machines share that place?")
    return [(found.summary["rows"], found.summary["warnings"]) for found in results.values()]
