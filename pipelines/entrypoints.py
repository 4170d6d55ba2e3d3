"""The flows that deployments point at. Workers import them by module path."""

import os
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger
from prefect.runtime import flow_run
from prefect.states import Failed
from prefect.task_runners import ThreadPoolTaskRunner

import infocensor
from infocensor.pipelines import GPUS_VARIABLE, JOB_FLOW, OPEN_TASKS, SWEEP_FLOW
from infocensor.support.errors import InputError


@flow(name=JOB_FLOW)
def job_flow(job: dict[str, Any], key: str, store: str, version: str, threads: int = 1) -> Any:
    """Computes one job into the store, unless this worker's code differs from the sender's."""
    hint = "Install the same version on every machine."
    # This is checked before the job is parsed, since another version may describe jobs differently.
    if version != infocensor.__version__:
        return Failed(
            message=f"Refused: the worker has infocensor {infocensor.__version__}, and the job is "
            f"for {version}. {hint}"
        )
    from infocensor.jobs.base import run_job
    from infocensor.jobs.store import Store
    from infocensor.jobs.wire import parse_job
    from infocensor.pipelines.job_descriptions import describe_progress, describe_result
    from infocensor.support.runtime import become_worker, visible_gpus

    parsed = parse_job(job)
    if parsed.key != key:
        return Failed(
            message=f"Refused: the worker's source code or libraries differ from those of the "
            f"machine that sent the job. {hint}"
        )
    if os.environ.get(GPUS_VARIABLE, "0") != "0":
        try:
            visible_gpus("cuda")
        except InputError as error:
            return Failed(message=f"This job's pod holds a GPU that it cannot use. {error}")
    become_worker(threads)
    log = get_run_logger().info
    result = run_job(parsed, Store(store), lambda now: log(describe_progress(parsed, now.history)))
    log(describe_result(result))
    return None


def _scheduled_name() -> str:
    """Returns the name of a sweep's run: its file's name and its time."""
    name = Path(flow_run.parameters["spec"]).stem
    return f"{name} {flow_run.scheduled_start_time:%Y-%m-%d %H:%M} UTC"


@flow(
    name=SWEEP_FLOW,
    flow_run_name=_scheduled_name,
    task_runner=ThreadPoolTaskRunner(max_workers=OPEN_TASKS),
    log_prints=True,
)
def sweep_flow(project: str, spec: str, pool: str | None) -> None:
    """Runs the sweep file `spec` of the folder `project`, as both stand at this moment."""
    from infocensor.pipelines.sweep import compute_sweep
    from infocensor.project.folder import Project

    opened = Project.find(Path(project))
    print(compute_sweep(opened, opened.root / spec, pool))
