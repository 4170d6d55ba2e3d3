"""Training for one DVC stage, while idle devices work ahead on the stages that follow.

DVC runs one stage at a time. Work done ahead goes on until DVC ends, and the stage that owns it
waits for it, finds its result or resumes from its checkpoint.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from infocensor.jobs.base import Job, cached_results, with_needs
from infocensor.jobs.encoders import TrainJob
from infocensor.jobs.plan import Arrived, Execute, Plan
from infocensor.jobs.result import Result
from infocensor.pipelines.slots import FOR_EVER, CrashError, held_slots
from infocensor.project.folder import Project
from infocensor.support.errors import JobsFailedError


@contextmanager
def training_ahead(project: Project, plan: Plan) -> Iterator[Execute]:
    trainings = [job for job in plan.jobs.values() if isinstance(job, TrainJob)]

    def run(job: Job) -> dict[str, Result]:
        return {step.key: slots.run(step, True) for step in with_needs([job])}

    def execute(jobs: list[Job], arrived: Arrived) -> None:
        cached = cached_results(trainings, project.store)
        arrived(cached)
        if own := [job for job in jobs if job.key not in cached]:
            waiting = [job for job in with_needs(own) + trainings if job.key not in cached]
            # Those that can begin go first, so that no device waits for another's model.
            waiting.sort(key=lambda job: any(need.key not in cached for need in job.needs()))
            slots.work_ahead({job.key: job for job in waiting}.values(), progress=True)
        for job in own:
            try:
                arrived(threads.submit(run, job).result(FOR_EVER))
            except CrashError as error:
                raise JobsFailedError(f"{job.label()}: {error}. Run again to resume it.") from None
            except BaseException:
                slots.close()
                raise

    # In a thread, since Ctrl-C cannot break the wait for a slot. See `FOR_EVER`.
    with (
        ThreadPoolExecutor(1) as threads,
        held_slots(project.params.compute, project.store) as slots,
    ):
        yield execute
