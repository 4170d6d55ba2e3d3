"""Computing a list of jobs: on this machine's devices, or on a Prefect work pool."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

from infocensor.jobs.base import Job, cached_results, with_needs
from infocensor.jobs.ledger import Execute, OnResults, Plan
from infocensor.jobs.store import Result, Store
from infocensor.jobs.training import TrainJob
from infocensor.pipelines.server import prefect_server, use_local_settings
from infocensor.pipelines.slots import Slots
from infocensor.project.folder import Project
from infocensor.support.errors import CrashError, JobsFailedError
from infocensor.support.text import say

# This many jobs may be submitted to a pool at once. Each costs the driver a thread.
POOL_CONCURRENCY = 256
# Starting workers and MLflow costs a stage some seconds. A stage that has paid that cost keeps
# training the models of later stages for up to this long.
WORK_AHEAD_SECONDS = 10

_open_slots: ContextVar[Slots | None] = ContextVar("slots", default=None)


def reusable_results(jobs: Iterable[Job], store: Store) -> dict[str, Result]:
    """Returns the stored results that need not be computed again, by key.

    A result whose files are missing still counts, unless a job that must run depends on it.
    """
    ordered = with_needs(jobs)
    results = cached_results(ordered, store, with_files=False)
    has_files = cache(lambda key: store.has_files(results[key]))
    while True:
        needed = with_needs(job for job in ordered if job.key not in results)
        without_files = [job for job in needed if job.key in results and not has_files(job.key)]
        if not without_files:
            return results
        # A model that is trained again may differ, so all that was measured on it is dropped.
        invalid = {job.key for job in without_files if not job.scratch}
        for job in ordered:
            if any(need.key in invalid for need in job.needs()):
                invalid.add(job.key)
        dropped = invalid | {job.key for job in without_files}
        results = {key: result for key, result in results.items() if key not in dropped}


@contextmanager
def orchestration(project: Project, pool: str | None) -> Iterator[None]:
    """Connects to a Prefect server for the block. Without a pool, it may be a temporary one."""
    if pool is None:
        use_local_settings(project.state)
    with prefect_server(required=pool is not None):
        yield


@contextmanager
def local_workers(project: Project) -> Iterator[Slots]:
    """Yields this machine's workers. Inside the block, `execute` uses the same ones."""
    if slots := _open_slots.get():
        yield slots
        return
    with Slots(project.params.compute, project.store) as slots:
        token = _open_slots.set(slots)
        try:
            yield slots
        finally:
            _open_slots.reset(token)


def execute(
    project: Project,
    pool: str | None,
    jobs: list[Job],
    on_results: OnResults,
    later: Sequence[Job] = (),
) -> None:
    """Computes the jobs, on `pool` or else on this machine, and passes results to `on_results`.

    Jobs that are stored already cost nothing, and if all are, Prefect is not even started. A pool
    is also sent the jobs in `later`, but this call does not wait for them.
    """
    cached = reusable_results(jobs, project.store)
    if slots := _open_slots.get():
        cached = {key: result for key, result in cached.items() if not slots.began_ahead(key)}
    pending = [job for job in jobs if job.key not in cached]
    say(f"{len(jobs)} jobs: {len(cached)} cached, {len(pending)} to compute")
    if not pending:
        return on_results(cached)
    compute = project.params.compute
    with ExitStack() as stack:
        slots = None if pool else stack.enter_context(local_workers(project))
        if slots:
            # Prefect and MLflow take a while to start, and the workers need not wait for them.
            slots.work_ahead(pending)
        on_results(cached)
        stack.enter_context(orchestration(project, pool))
        from infocensor.pipelines.flows import fan_out
        from infocensor.pipelines.remote import Pool

        runner: Slots | Pool
        if slots:
            # Spare threads wait for the next jobs while a finished job's thread writes to MLflow.
            runner, concurrency = slots, 2 * len(slots) + 2
        else:
            runner = Pool(str(pool), project.store, compute.threads, compute.start_minutes)
            runner.work_ahead(later)
            concurrency = POOL_CONCURRENCY
        fan_out(
            pending,
            runner.run,
            on_results,
            concurrency=concurrency,
            resubmissions=compute.resubmissions,
            stop=runner.close,
        )


@contextmanager
def training(project: Project, plan: Plan) -> Iterator[Execute]:
    """Yields the function that runs the jobs of one `train` stage.

    DVC runs one stage at a time, so idle devices start on the models of later stages. This
    machine's workers stop when the block ends, and the stage that owns an interrupted job resumes
    it from its last epoch. Without a pool the stage does not use Prefect, which would take longer
    to start than most stages take to run.
    """
    store, compute = project.store, project.params.compute
    trainings = [job for job in plan.jobs.values() if isinstance(job, TrainJob)]

    def train(jobs: list[Job], on_results: OnResults) -> None:
        stored, required = cached_results(trainings, store), with_needs(jobs)
        missing = {job.key: job for job in [*required, *trainings] if job.key not in stored}
        if compute.pool:
            # Only jobs that can start now are sent ahead, so that no worker waits for a base model.
            ready = [job for job in missing.values() if all(n.key in stored for n in job.needs())]
            for key in missing:
                store.forget_if_files_missing(key)
            execute(project, compute.pool, required, on_results, later=ready)
        elif any(job.key in missing for job in jobs):
            slots = stack.enter_context(Slots(compute, store))
            later = [job for job in with_needs(missing.values()) if job.key in missing]
            slots.work_ahead([*required, *later], progress=True)
            for job in required:
                try:
                    slots.run(job, progress=True)
                except CrashError as error:
                    raise JobsFailedError(f"{job.label()}: {error}. Run again to resume.") from None
            slots.wait(WORK_AHEAD_SECONDS)
        on_results(cached_results(trainings, store))

    with ExitStack() as stack:
        yield train
