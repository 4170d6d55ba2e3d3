"""The Prefect flow that fans jobs out, each as soon as the jobs that it needs are done."""

import errno
from collections.abc import Callable
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from infocensor.jobs.base import Job
from infocensor.jobs.ledger import OnResults
from infocensor.jobs.store import Result
from infocensor.pipelines import FAN_OUT_FLOW
from infocensor.support.errors import CrashError, InputError, JobsFailedError
from infocensor.support.processes import NO_TIMEOUT
from infocensor.support.text import progress_bar, say


def _crashed(_task: Any, _run: Any, state: Any) -> bool:
    """Prefect's retry condition: only a crash is retried, and not an error that a job raised."""
    return isinstance(state.result(raise_on_failure=False), CrashError)


def fan_out(
    jobs: list[Job],
    run: Callable[[Job], Result],
    on_results: OnResults,
    *,
    concurrency: int,
    resubmissions: int,
    stop: Callable[[], None],
) -> None:
    """Runs the jobs as Prefect tasks, `concurrency` at a time, and passes on each result.

    Each job must come after those that it needs. A job that crashes is retried up to
    `resubmissions` times. One that fails holds back only the jobs that need it, and the error is
    raised at the end. If we are interrupted, `stop` is called to end the running jobs.
    """
    by_key = {job.key: job for job in jobs}
    errors: dict[str, Exception] = {}
    bar = progress_bar("jobs", len(jobs), "job")

    @task(name="job", retries=resubmissions, retry_condition_fn=_crashed, cache_policy=NO_CACHE)
    def job_task(key: str) -> None:
        try:
            result = run(by_key[key])
        except Exception as error:
            errors[key] = error
            if isinstance(error, CrashError):
                say(f"Warning: {by_key[key].label()} crashed: {error}.")
            raise
        errors.pop(key, None)
        bar.update()
        on_results({key: result})

    @flow(name=FAN_OUT_FLOW, task_runner=ThreadPoolTaskRunner(max_workers=concurrency))
    def jobs_flow() -> None:
        futures: dict[str, PrefectFuture[None]] = {}
        try:
            for key, job in by_key.items():
                needs = [futures[need.key] for need in job.needs() if need.key in futures]
                futures[key] = job_task.with_options(task_run_name=job.label()).submit(
                    key, return_state=False, wait_for=needs
                )
            for future in futures.values():
                future.wait(NO_TIMEOUT)
        except BaseException:
            stop()
            raise
        unfinished = [key for key, future in futures.items() if not future.state.is_completed()]
        if unfinished:
            errors_by_label = {by_key[key].label(): error for key, error in errors.items()}
            raise _failure(errors_by_label, len(unfinished))

    with bar:
        jobs_flow()


def _failure(errors: dict[str, Exception], unfinished: int) -> Exception:
    """Returns the error to raise: a full disk if there was one, or else a list of failed jobs."""
    for error in errors.values():
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return error
    self_explanatory = (InputError, CrashError, JobsFailedError)
    lines = [
        f"  {label}: {error if isinstance(error, self_explanatory) else repr(error)}"
        for label, error in errors.items()
    ]
    return JobsFailedError(
        f"{len(errors)} failed, and {unfinished - len(errors)} more could not start. "
        "All other jobs are stored, and running again retries only these.\n" + "\n".join(lines)
    )
