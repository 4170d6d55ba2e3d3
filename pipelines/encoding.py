"""Sending shards to a work pool, whose workers read and write them by themselves."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from infocensor.jobs.shards import ShardJob
from infocensor.jobs.store import Result, Store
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
    """Encodes the shards on a work pool, and returns each one's number of rows and warnings.

    The model reaches the workers through the store at `store_url`, or else the project's store.
    """
    for address in (tasks[0].source, tasks[0].out):
        if address != source_name(address):
            raise InputError(
                f"{source_name(address)} holds credentials. Remove them from the URL, and give "
                "them in environment variables."
            )
    try:
        project = Project.find(Path.cwd())
        compute, store = project.params.compute, Store(store_url) if store_url else project.store
    except InputError as error:
        if not store_url:
            raise InputError(
                f"{error} Or name a store that the workers share, with --store."
            ) from None
        compute, store = Compute(), Store(store_url)
    folder = model_folder(model)
    results: dict[str, Result] = {}
    files = tuple((n, store.put_blob((folder / n).read_bytes())) for n in (RECORD, ENCODER, HEAD))
    has_backbone = not isinstance(client, DenseClient)
    jobs = [
        ShardJob(task=task, files=files, trust_code=trust_code, has_backbone=has_backbone)
        for task in tasks
    ]
    # A shard is done only if its output exists. These have no output, so any cached result of
    # their jobs is out of date.
    for job in jobs:
        store.remove(f"results/{job.key}.json")
    with prefect_server(required=True):
        from infocensor.pipelines.flows import fan_out, run_in_flow
        from infocensor.pipelines.remote import Pool

        runner = Pool(pool, store, threads=1, start_minutes=compute.start_minutes)
        run_in_flow(
            f"encode {tasks[0].source}",
            lambda: fan_out(
                list(jobs), runner, results.update, resubmissions=compute.resubmissions
            ),
        )
    for task in tasks:
        if not task.is_done():
            raise InputError(
                f"A worker encoded {task.name}, but its output is not in {task.out}. Check that "
                "this machine and all workers share that location."
            )
    return [(result.summary["rows"], result.summary["warnings"]) for result in results.values()]
