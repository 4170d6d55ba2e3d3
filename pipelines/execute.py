"""Computing a list of jobs: on this machine's devices, or on a Prefect work pool."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from infocensor.jobs.attacks import AttackJob
from infocensor.jobs.base import Job
from infocensor.jobs.plan import Arrived
from infocensor.jobs.reuse import reusable_results
from infocensor.pipelines.server import prefect_server, use_local_settings
from infocensor.pipelines.slots import Slots, held_slots
from infocensor.project.folder import Project
from infocensor.support.progress import say

# Jobs that may wait on a pool at once. Each costs the driver a thread.
POOL_WIDTH = 256


@contextmanager
def orchestration(project: Project, pool: str | None) -> Iterator[None]:
    if pool is None:
        use_local_settings(project.state)
    with prefect_server(required=pool is not None):
        yield


def execute(project: Project, pool: str | None, jobs: list[Job], arrived: Arrived) -> None:
    """Jobs that are stored already cost nothing, and if all are, Prefect is not even started."""
    cached = reusable_results(jobs, project.store)
    pending = [job for job in jobs if job.key not in cached]
    say(f"{len(jobs)} jobs: {len(cached)} cached, {len(pending)} to compute")
    arrived(cached)
    if not pending:
        return
    compute = project.params.compute
    with ExitStack() as stack:
        slots = None if pool else stack.enter_context(held_slots(compute, project.store))
        if slots:
            # Prefect takes a while to start, and no attack can begin before these are done.
            slots.work_ahead(job for job in pending if not isinstance(job, AttackJob))
        stack.enter_context(orchestration(project, pool))
        from infocensor.pipelines.flows import fan_out
        from infocensor.pipelines.remote import Pool

        runner: Slots | Pool
        if slots:
            slots.work_ahead(())
            # Spare threads keep the slots busy while a finished job's thread writes to MLflow.
            runner, width = slots, 2 * len(slots) + 2
        else:
            runner = Pool(str(pool), project.store, compute.threads, compute.start_minutes)
            width = POOL_WIDTH
        fan_out(
            pending,
            runner.run,
            arrived,
            width=width,
            resubmissions=compute.resubmissions,
            stop=runner.close,
        )
