"""Training for one DVC stage, while idle devices work ahead on the stages that follow.

DVC runs one stage at a time. Work done ahead stops when this stage ends, and the stage that owns
it resumes from its checkpoint or finds its result.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from infocensor.jobs.base import Job, cached_results, with_needs
from infocensor.jobs.encoders import TrainJob
from infocensor.jobs.plan import Arrived, Execute, Plan
from infocensor.jobs.result import Result
from infocensor.pipelines.slots import FOR_EVER, CrashError, Slots
from infocensor.project.folder import Project
from infocensor.support.errors import JobsFailedError


@contextmanager
def training_ahead(project: Project, plan: Plan) -> Iterator[Execute]:
    trainings = [job for job in plan.jobs.values() if isinstance(job, TrainJob)]
    slots = Slots(project.params.compute, project.store)

    def run(job: Job) -> dict[str, Result]:
        return {step.key: slots.run(step, True) for step in with_needs([job])}

    def execute(jobs: list[Job], arrived: Arrived) -> None:
        cached = cached_results(trainings, project.store)
        arrived(cached)
        own = [job for job in jobs if job.key not in cached]
        futures = [threads.submit(run, job) for job in own]
        for later in trainings if own else ():
            if later.key not in cached and not later.needs() and later not in with_needs(own):
                threads.submit(slots.run, later)
        for job, future in zip(own, futures, strict=True):
            try:
                arrived(future.result(FOR_EVER))
            except CrashError as error:
                raise JobsFailedError(f"{job.label()}: {error}. Run again to resume it.") from None

    with ThreadPoolExecutor(len(slots)) as threads, slots:
        yield execute
