"""Training for one DVC stage, while idle devices work ahead on the stages that follow.

DVC runs one stage at a time. Work done ahead stops when this stage ends, and the stage that owns
it resumes from its checkpoint or finds its result.
"""

from concurrent.futures import ThreadPoolExecutor

from infocensor.errors import JobsFailedError
from infocensor.jobs.base import Job, cached_results
from infocensor.jobs.encoders import TrainJob
from infocensor.jobs.plan import Arrived, Plan
from infocensor.pipelines.slots import CrashError, Slots
from infocensor.project import Project


def train_with_lookahead(project: Project, plan: Plan, jobs: list[Job], arrived: Arrived) -> None:
    trainings = [job for job in plan.jobs.values() if isinstance(job, TrainJob)]
    cached = cached_results(trainings, project.store)
    arrived(cached)
    own = [job for job in jobs if job.key not in cached]
    if not own:
        return
    later = [job for job in trainings if job.key not in cached and job not in own]
    slots = Slots(project.params.compute, project.store)
    with ThreadPoolExecutor(len(slots)) as threads, slots:
        futures = [threads.submit(slots.run, job, True) for job in own]
        for ahead in later:
            threads.submit(slots.run, ahead)
        for job, future in zip(own, futures, strict=True):
            try:
                arrived({job.key: future.result()})
            except CrashError as error:
                raise JobsFailedError(f"{job.label()}: {error}. Run again to resume it.") from None
