"""Computing a list of jobs: on this machine's devices, or on a Prefect work pool."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

from infocensor.jobs.base import Job, cached_results, with_needs
from infocensor.jobs.ledger import OnResults, Plan
from infocensor.jobs.progress import History
from infocensor.jobs.store import Result, Store
from infocensor.jobs.training import TrainJob
from infocensor.pipelines.job_descriptions import describe_result, latest_metrics
from infocensor.pipelines.monitor import TrainingMonitor
from infocensor.pipelines.server import prefect_server, use_local_settings
from infocensor.pipelines.slots import Slots
from infocensor.project.folder import Project
from infocensor.support.errors import CrashError, JobsFailedError
from infocensor.support.text import progress_bar, say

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


def jobs_to_compute(plan: Plan, store: Store) -> list[Job]:
    """Returns the plan's jobs that have no reusable result, in the plan's order."""
    reusable = reusable_results(plan.jobs.values(), store)
    return [job for key, job in plan.jobs.items() if key not in reusable]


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
    name: str,
    plan: Plan,
    jobs: list[Job],
    on_results: OnResults,
    later: Sequence[Job] = (),
) -> None:
    """Computes these jobs of a plan, on `pool` or else on this machine, and passes on the results.

    `name` is that of the Prefect flow run. Jobs that are stored already cost nothing, and if all
    are, Prefect is not even started. Idle workers start on the jobs in `later`, but this call does
    not wait for them.
    """
    cached = reusable_results(jobs, project.store)
    if slots := _open_slots.get():
        cached = {key: result for key, result in cached.items() if not slots.began_ahead(key)}
    pending = [job for job in jobs if job.key not in cached]
    say(f"{len(jobs)} jobs: {len(cached)} cached, {len(pending)} to compute")
    if not pending:
        return on_results(cached)
    compute, monitor = project.params.compute, TrainingMonitor(project, plan, on_pool=bool(pool))
    with ExitStack() as stack:
        slots = None if pool else stack.enter_context(local_workers(project))
        if slots:
            # Prefect and MLflow take a while to start, and the workers need not wait for them.
            slots.work_ahead([*pending, *later])
        on_results(cached)
        stack.enter_context(monitor)
        stack.enter_context(orchestration(project, pool))
        from infocensor.pipelines.flows import fan_out, run_in_flow
        from infocensor.pipelines.remote import Pool

        runner = slots or Pool(str(pool), project.store, compute.threads, compute.start_minutes)

        def run_jobs() -> None:
            runner.work_ahead(later)
            fan_out(
                pending,
                runner,
                on_results,
                resubmissions=compute.resubmissions,
                monitor=monitor,
                link_of=project.mirror.job_link,
            )

        run_in_flow(name, run_jobs)


def attack(
    project: Project, name: str, whole_run: Plan, plan: Plan, jobs: list[Job], on_results: OnResults
) -> None:
    """Runs the jobs of the `attack` stage with this name, whose plan is a part of `whole_run`.

    A temporary Prefect server can take longer to start than these jobs take to run. Idle workers
    use that time for the other `attack` stages' jobs, so those stages may need no server at all.
    With the user's own server nothing runs ahead, so that it shows every job as a task.
    """
    pool = project.params.compute.pool
    has_own_server = bool(pool or os.environ.get("PREFECT_API_URL"))
    later = [] if has_own_server else jobs_to_compute(whole_run, project.store)
    execute(project, pool, name, plan, jobs, on_results, later)


def _train_here(slots: Slots, monitor: TrainingMonitor, job: TrainJob) -> None:
    """Waits for a training on this machine, and shows its epochs."""
    with progress_bar(job.label(), job.schedule.epochs, "epoch") as bar:

        def show(history: History) -> None:
            bar.set_postfix_str(latest_metrics(history), refresh=False)
            bar.update(len(history) - bar.n)

        try:
            with monitor.watching(job, lambda progress: show(progress.history)):
                history = slots.run(job).summary["history"]
        except CrashError as error:
            raise JobsFailedError(f"{job.label()}: {error}. Run again to resume.") from None
        bar.total = len(history)
        show(history)


def train(project: Project, name: str, plan: Plan, jobs: list[Job], on_results: OnResults) -> None:
    """Runs the jobs of the `train` stage with this name.

    DVC runs one stage at a time, so idle devices start on the models of later stages. This
    machine's workers stop when it returns, and the stage that owns an interrupted job resumes
    it from its last epoch. Without a pool the stage does not use Prefect, which would take longer
    to start than most stages take to run.
    """
    store, compute = project.store, project.params.compute
    trainings = [job for job in plan.jobs.values() if isinstance(job, TrainJob)]
    stored, required = cached_results(trainings, store), with_needs(jobs)
    missing = {job.key: job for job in [*required, *trainings] if job.key not in stored}
    own = [job for job in required if job.key in missing and isinstance(job, TrainJob)]
    if compute.pool:
        # Only jobs that can start now are sent ahead, so that no worker waits for a base model.
        ready = [job for job in missing.values() if all(n.key in stored for n in job.needs())]
        for key in missing:
            store.forget_if_files_missing(key)
        execute(project, compute.pool, name, plan, required, on_results, later=ready)
    elif own:
        monitor = TrainingMonitor(project, plan, on_pool=False)
        with ExitStack() as stack:
            slots = stack.enter_context(Slots(compute, store))
            later = [job for job in with_needs(missing.values()) if job.key in missing]
            slots.work_ahead([*own, *later])
            stack.enter_context(monitor)
            # The workers must have stopped before the monitor takes its last look.
            stack.callback(slots.close)
            for job in own:
                _train_here(slots, monitor, job)
            if len(later) > len(own):
                say(f"Working ahead on later stages' models, for up to {WORK_AHEAD_SECONDS} s.")
                slots.wait(WORK_AHEAD_SECONDS)
    else:
        for done in jobs:
            say(f"{done.label()} was trained earlier. {describe_result(stored[done.key])}")
    on_results(cached_results(trainings, store))
