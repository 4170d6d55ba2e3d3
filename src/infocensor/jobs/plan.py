"""A plan: the models to make, and every job that makes or measures one."""

from collections.abc import Callable
from dataclasses import dataclass

from infocensor.jobs.base import Job
from infocensor.jobs.claims import claim
from infocensor.jobs.ledger import Entry, Ledger
from infocensor.jobs.result import Result
from infocensor.jobs.store import Store


@dataclass(frozen=True)
class Plan:
    profile: str
    entries: tuple[Entry, ...]
    # By key, each after the jobs that it needs.
    jobs: dict[str, Job]

    def claim(self, store: Store) -> str:
        """Keeps its jobs and data from being pruned, until this name is removed from the store."""
        return claim(store, self.jobs, {entry.data_sha256 for entry in self.entries})

    def ledger(self, results: dict[str, Result]) -> Ledger:
        planned = {key: results[key] for key in self.jobs if key in results}
        return Ledger(profile=self.profile, entries=self.entries, results=planned)


# Computes the given jobs into the store, and calls back as results arrive.
Arrived = Callable[[dict[str, Result]], None]
Execute = Callable[[list[Job], Arrived], None]
