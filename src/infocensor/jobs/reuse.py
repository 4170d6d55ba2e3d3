"""Which stored results a run can use, when some of them have come without their files."""

from collections.abc import Iterable
from functools import cache

from infocensor.jobs.base import Job, cached_results, with_needs
from infocensor.jobs.result import Result
from infocensor.jobs.store import Store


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
