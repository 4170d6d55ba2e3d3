"""A run's plan, and its ledger: the record of its models and of their jobs' results.

Reports and MLflow runs are built from the ledger alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infocensor.jobs.base import Job
from infocensor.jobs.pruning import claim
from infocensor.jobs.store import Result, Store
from infocensor.support.errors import InputError
from infocensor.support.files import json_bytes, parse_versioned
from infocensor.support.spec import Spec, explained

FORMAT_VERSION = 1


class SplitKeys(Spec):
    """The keys of the jobs that attack one model under one split of the attacker's rows."""

    auxiliary: str
    attacks: tuple[str, ...]


class Entry(Spec):
    """One model of the plan, and the keys of the jobs that make and measure it."""

    task: str
    method: str
    seed: int
    # The keys of params.yaml that a sweep changed for this model.
    variant: dict[str, Any] = {}
    attribute: str
    data_sha256: str
    data_rows: int
    published_data: bool
    model: str
    encoding: str
    certificate: str | None
    splits: dict[str, SplitKeys]
    # The study that planned this model, if one did, and a job that describes the model further.
    study: str | None = None
    measure: str | None = None
    # These are copied from the dataset's `DatasetRecord`.
    undeclared: str | None = None
    grouped: bool = False
    protocol: str = ""
    fold: int | None = None
    # The hyperparameters that a search chose.
    tuned: dict[str, Any] = {}

    @property
    def folder(self) -> str:
        """The name of the model's folder, from its seed and fold."""
        if self.fold is None:
            return f"seed-{self.seed}"
        return f"seed-{self.seed}-fold-{self.fold}"

    @property
    def variant_label(self) -> str:
        """The changed keys and their values, such as `lambda=0.3`.

        Each dotted key is shortened to its last part, unless two keys would then look the same.
        """
        short = [key.rsplit(".", 1)[-1] for key in self.variant]
        names = short if len(set(short)) == len(short) else list(self.variant)
        return " ".join(f"{n}={v}" for n, v in zip(names, self.variant.values(), strict=True))

    @property
    def name(self) -> str:
        """The model's name in reports: its task, method, variant, seed and fold."""
        parts = [f"{self.task}-{self.method}", self.variant_label, self.folder.replace("-", " ")]
        return " ".join(filter(None, parts))

    def job_keys(self) -> list[str]:
        """Returns the keys of all the jobs that make and measure this model."""
        keys = [self.model, self.encoding, *filter(None, [self.certificate, self.measure])]
        return keys + [
            key for part in self.splits.values() for key in (part.auxiliary, *part.attacks)
        ]


class Ledger(Spec):
    """The models of a run, and the results of their jobs by key."""

    format_version: int = FORMAT_VERSION
    profile: str
    entries: tuple[Entry, ...]
    results: dict[str, Result]
    # How the models were tuned, in words. An entry with no splits is a trial of that search.
    search: str | None = None

    def is_complete(self, entry: Entry) -> bool:
        """Returns whether every job of this model has a result."""
        return all(key in self.results for key in entry.job_keys())

    def dump(self) -> bytes:
        """Returns the content of the ledger's JSON file."""
        return json_bytes(self.model_dump(mode="json"))


def parse_ledger(content: bytes, source: object) -> Ledger:
    """Parses a ledger's JSON. `source` names it in error messages."""
    with explained(f"{source} is damaged"):
        return Ledger.model_validate(parse_versioned(content, FORMAT_VERSION, source))


def read_ledger(path: Path) -> Ledger:
    """Reads a ledger's file."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Run `dvc repro` to make it.")
    return parse_ledger(path.read_bytes(), path)


@dataclass(frozen=True)
class Plan:
    """The models that a run is to make, and the jobs that make and measure them."""

    profile: str
    entries: tuple[Entry, ...]
    # The jobs by key, each after the jobs that it needs.
    jobs: dict[str, Job]

    def claim(self, store: Store) -> str:
        """Protects the plan's jobs and data from pruning, and returns the claim's name.

        Remove that name from the store to end the protection.
        """
        return claim(store, self.jobs, {entry.data_sha256 for entry in self.entries})

    def ledger(self, results: dict[str, Result]) -> Ledger:
        """Returns the plan's ledger, with those of these results that belong to its jobs."""
        planned = {key: results[key] for key in self.jobs if key in results}
        return Ledger(profile=self.profile, entries=self.entries, results=planned)


# A callback that receives new results, by their jobs' keys.
OnResults = Callable[[dict[str, Result]], None]
# A function that computes the given jobs into the store, and calls back as results arrive.
Execute = Callable[[list[Job], OnResults], None]
