"""Fanning jobs out as Prefect tasks, each as soon as the jobs that it needs are done."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from typing import Any, Protocol
from uuid import uuid4

from prefect import flow, get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture, PrefectTaskRunFuture
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner

from infocensor.jobs.base import Job
from infocensor.jobs.ledger import OnResults
from infocensor.jobs.progress import Progress
from infocensor.jobs.store import Result
from infocensor.pipelines import FAN_OUT_FLOW, OPEN_TASKS
from infocensor.pipelines.job_descriptions import (
    attack_table,
    describe_progress,
    describe_result,
    job_tags,
)
from infocensor.pipelines.monitor import TrainingMonitor
from infocensor.support.errors import CrashError, JobsFailedError, explain_error
from infocensor.support.processes import NO_TIMEOUT
from infocensor.support.text import progress_bar, say


class Runner(Protocol):
    """What computes jobs: this machine's workers, or a work pool."""

    def start(self, job: Job) -> None:
        """Queues the job, and returns when it has begun. Any error is left for `run` to raise."""

    def run(self, job: Job) -> Result:
        """Returns the job's result, after waiting for it."""

    def close(self) -> None:
        """Ends the running jobs, and drops the queued ones."""


class _WorkerIsFree(PrefectTaskRunFuture[None]):
    """A future that ends when a worker begins the job. Its task is Pending until then."""

    def __init__(self, runner: Runner, job: Job) -> None:
        super().__init__(uuid4())
        self._runner, self._job, self._final_state = runner, job, Completed(data=True)

    def wait(self, timeout: float | None = None) -> None:
        self._runner.start(self._job)

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> None:
        self.wait()

    def add_done_callback(self, fn: Callable[[PrefectFuture[None]], None]) -> None:
        self.wait()
        fn(self)


def _literal(name: str) -> str:
    """Returns the name with its braces escaped, since Prefect formats a run's name."""
    return name.replace("{", "{{").replace("}", "}}")


def run_in_flow(name: str, body: Callable[[], None]) -> None:
    """Calls `body` in the flow run under way, such as a sweep's, or else in a new one."""
    if FlowRunContext.get():
        return body()

    @flow(
        name=FAN_OUT_FLOW,
        flow_run_name=_literal(name),
        task_runner=ThreadPoolTaskRunner(max_workers=OPEN_TASKS),
    )
    def jobs_flow() -> None:
        body()

    jobs_flow()


@contextmanager
def _logging_progress(job: Job, monitor: TrainingMonitor | None) -> Iterator[None]:
    """Writes a training's epochs to the log of the running task."""
    logger, context = get_run_logger(), copy_context()

    def log(progress: Progress) -> None:
        # The monitor calls this from its own thread, which does not know our Prefect server.
        context.run(logger.info, describe_progress(job, progress.history))

    logger.info("A worker has begun the job %s.", job.key)
    with monitor.watching(job, log) if monitor else nullcontext():
        yield


def _log_result(job: Job, result: Result, link: str | None) -> None:
    """Writes the result to the log of the running task, and publishes an attack's table."""
    logger = get_run_logger()
    logger.info(describe_result(result))
    if link:
        logger.info("In MLflow: %s", link)
    if table := attack_table(result):
        create_table_artifact(table, description=f"{job.label()}. Accuracies are in percent.")


def _crashed(_task: Any, _run: Any, state: Any) -> bool:
    """Prefect's retry condition: only a crash is retried, and not an error that a job raised."""
    return isinstance(state.result(raise_on_failure=False), CrashError)


def fan_out(
    jobs: list[Job],
    runner: Runner,
    on_results: OnResults,
    *,
    resubmissions: int,
    monitor: TrainingMonitor | None = None,
    link_of: Callable[[str], str | None] = lambda key: None,
) -> None:
    """Runs the jobs as tasks of the flow run under way, and passes on each result.

    Each job must come after those that it needs. A job that crashes is retried up to
    `resubmissions` times. One that fails holds back only the jobs that need it, and the error is
    raised at the end. `link_of` gives a finished job's MLflow link.
    """
    by_key = {job.key: job for job in jobs}
    errors: dict[str, Exception] = {}
    bar = progress_bar("jobs", len(jobs), "job")

    @task(retries=resubmissions, retry_condition_fn=_crashed, cache_policy=NO_CACHE)
    def job_task(key: str) -> None:
        job = by_key[key]
        try:
            with _logging_progress(job, monitor):
                result = runner.run(job)
        except Exception as error:
            errors[key] = error
            if isinstance(error, CrashError):
                say(f"Warning: {job.label()} crashed: {error}.")
            raise
        errors.pop(key, None)
        bar.update()
        on_results({key: result})
        _log_result(job, result, link_of(key))

    futures: dict[str, PrefectFuture[None]] = {}
    with bar:
        try:
            for key, job in by_key.items():
                needs = [futures[need.key] for need in job.needs() if need.key in futures]
                label, gate = job.label(), _WorkerIsFree(runner, job)
                named = job_task.with_options(
                    name=label, task_run_name=_literal(label), tags=job_tags(job)
                )
                futures[key] = named.submit(key, return_state=False, wait_for=[*needs, gate])
            for future in futures.values():
                future.wait(NO_TIMEOUT)
        except BaseException:
            runner.close()
            raise
    if unfinished := sum(not future.state.is_completed() for future in futures.values()):
        raise _failure({by_key[key].label(): error for key, error in errors.items()}, unfinished)


def _failure(errors: dict[str, Exception], unfinished: int) -> Exception:
    """Returns the error to raise: a full disk if there was one, or else a list of failed jobs."""
    for error in errors.values():
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return error
    lines = [f"  {label}: {explain_error(error)}" for label, error in errors.items()]
    return JobsFailedError(
        f"{len(errors)} failed, and {unfinished - len(errors)} more could not start. "
        "All other jobs are stored, and running again retries only these.\n" + "\n".join(lines)
    )
