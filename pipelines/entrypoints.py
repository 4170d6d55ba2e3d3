"""The flows that deployments point at. Workers import them by module path."""

from pathlib import Path
from typing import Any

from prefect import flow
from prefect.states import Failed

import infocensor
from infocensor.pipelines import JOB_FLOW, SWEEP_FLOW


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
    from infocensor.support.runtime import become_worker

    parsed = parse_job(job)
    if parsed.key != key:
        return Failed(
            message=f"Refused: the worker's source code or libraries differ from those of the "
            f"machine that sent the job. {hint}"
        )
    become_worker(threads)
    run_job(parsed, Store(store), progress=True)
    return None


@flow(name=SWEEP_FLOW, log_prints=True)
def sweep_flow(project: str, spec: str, pool: str | None) -> None:
    """Runs the sweep file `spec` of the folder `project`, as both stand at this moment."""
    from infocensor.pipelines.sweep import compute_sweep
    from infocensor.project.folder import Project

    opened = Project.find(Path(project))
    print(compute_sweep(opened, opened.root / spec, pool))
