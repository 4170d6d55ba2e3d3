"""Computing a list of jobs: on this machine's devices, or on a Prefect work pool."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

from infocensor.jobs.base import Job, cached_results, with_needs
from infocensor.jobs.ledger import Arrived, Execute, Plan
from infocensor.jobs.store import Result, Store
from infocensor.jobs.training import TrainJob
from infocensor.pipelines.server import prefect_server, use_local_settings
from infocensor.pipelines.slots import Slots
from infocensor.project.folder import Project
from infocensor.support.errors import CrashError, JobsFailedError
from infocensor.support.text import say

# Jobs that may wait on a pool at once. Each costs the driver a thread.
POOL_WIDTH = 256
# A stage takes seconds to start its workers and MLflow, so one that has done so goes on this long.
WORK_AHEAD_SECONDS = 10

_open_slots: ContextVar[Slots | None] = ContextVar("slots", default=None)


def reusable_results(jobs: Iterable[Job], store: Store) -> dict[str, Result]:
    """A result without its files serves until a job that must run needs them."""
    ordered = with_needs(jobs)
    found = cached_results(ordered, store, whole=False)
    is_whole = cache(lambda key: store.has_files(found[key]))
    while True:
        needed = with_needs(job for job in ordered if job.key not in found)
        lacking = [job for job in needed if job.key in found and not is_whole(job.key)]
        if not lacking:
            return found
        # A model that is trained again may differ, so all that was measured on it goes too.
        void = {job.key for job in lacking if not job.scratch}
        for job in ordered:
            if any(need.key in void for need in job.needs()):
                void.add(job.key)
        gone = void | {job.key for job in lacking}
        found = {key: result for key, result in found.items() if key not in gone}


@contextmanager
def orchestration(project: Project, pool: str | None) -> Iterator[None]:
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
    project: Project, pool: str | None, jobs: list[Job], arrived: Arrived, later: Sequence[Job] = ()
) -> None:
    """Jobs that are stored already cost nothing, and if all are, Prefect is not even started.

    A pool is also handed the jobs for `later`, which nobody waits for yet.
    """
    cached = reusable_results(jobs, project.store)
    if slots := _open_slots.get():
        cached = {key: result for key, result in cached.items() if not slots.began_ahead(key)}
    pending = [job for job in jobs if job.key not in cached]
    say(f"{len(jobs)} jobs: {len(cached)} cached, {len(pending)} to compute")
    if not pending:
        return arrived(cached)
    compute = project.params.compute
    with ExitStack() as stack:
        slots = None if pool else stack.enter_context(local_workers(project))
        if slots:
            # Prefect and MLflow take a while to start, and the workers need not wait for them.
            slots.work_ahead(pending)
        arrived(cached)
        stack.enter_context(orchestration(project, pool))
        from infocensor.pipelines.flows import fan_out
        from infocensor.pipelines.remote import Pool

        runner: Slots | Pool
        if slots:
            # Spare threads wait for the next jobs while a finished job's thread writes to MLflow.
            runner, width = slots, 2 * len(slots) + 2
        else:
            runner = Pool(str(pool), project.store, compute.threads, compute.start_minutes)
            runner.work_ahead(later)
            width = POOL_WIDTH
        fan_out(
            pending,
            runner.run,
            arrived,
            width=width,
            resubmissions=compute.resubmissions,
            stop=runner.close,
        )


@contextmanager
def training(project: Project, plan: Plan) -> Iterator[Execute]:
    """For one `train` stage. DVC runs one at a time, so idle devices begin on the later ones.

    This machine's stop when the block ends, and the stage that owns a job resumes it from its last
    epoch. Its stages do without Prefect, whose start would outlast most of them.
    """
    store, compute = project.store, project.params.compute
    trainings = [job for job in plan.jobs.values() if isinstance(job, TrainJob)]

    def train(jobs: list[Job], arrived: Arrived) -> None:
        stored, wanted = cached_results(trainings, store), with_needs(jobs)
        missing = {job.key: job for job in [*wanted, *trainings] if job.key not in stored}
        if compute.pool:
            # Only those that can begin, so that no device waits for another's model.
            ready = [job for job in missing.values() if all(n.key in stored for n in job.needs())]
            for key in missing:
                store.forget_unless_whole(key)
            execute(project, compute.pool, wanted, arrived, later=ready)
        elif any(job.key in missing for job in jobs):
            slots = stack.enter_context(Slots(compute, store))
            later = [job for job in with_needs(missing.values()) if job.key in missing]
            slots.work_ahead([*wanted, *later], progress=True)
            for job in wanted:
                try:
                    slots.run(job, progress=True)
                except CrashError as error:
                    raise JobsFailedError(f"{job.label()}: {error}. Run again to resume.") from None
            slots.wait(WORK_AHEAD_SECONDS)
        arrived(cached_results(trainings, store))

    with ExitStack() as stack:
        yield train
