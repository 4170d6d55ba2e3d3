"""A run's plan, and its ledger: the record of its models and of their jobs' results.

Reports and MLflow runs are built from the ledger alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from infocensor.jobs.base import Job, with_needs
from infocensor.jobs.pruning import claim
from infocensor.jobs.store import Result, Store
from infocensor.support.errors import InputError
from infocensor.support.files import json_bytes, parse_versioned
from infocensor.support.spec import Spec, added_later, explained

FORMAT_VERSION = 2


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
    # The methods of the models that this one starts from, by their jobs' keys, nearest first.
    bases: dict[str, str] = added_later({})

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
    # Where the results came from, such as the git commit. See `project.provenance`.
    origin: dict[str, str] = added_later({})

    def is_complete(self, entry: Entry) -> bool:
        """Returns whether every job of this model has a result."""
        return all(key in self.results for key in entry.job_keys())

    def dump(self) -> bytes:
        """Returns the content of the ledger's JSON file."""
        return json_bytes(self.model_dump(mode="json"))


def join_splits(ledgers: Sequence[Ledger]) -> Ledger:
    """Returns one ledger from those of the same models under different auxiliary splits."""
    models = {tuple((entry.name, entry.model) for entry in ledger.entries) for ledger in ledgers}
    results: dict[str, Result] = {}
    for ledger in ledgers:
        for key, result in ledger.results.items():
            if len(models) > 1 or results.setdefault(key, result).digest != result.digest:
                raise InputError(
                    "The splits were attacked on different models. Run `dvc repro --force attack`."
                )
    entries = tuple(
        same[0].model_copy(update={"splits": {k: v for e in same for k, v in e.splits.items()}})
        for same in zip(*(ledger.entries for ledger in ledgers), strict=True)
    )
    return ledgers[-1].model_copy(update={"entries": entries, "results": results})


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
    origin: dict[str, str] = field(default_factory=dict)

    def claim(self, store: Store) -> str:
        """Protects the plan's jobs and data from pruning, and returns the claim's name.

        Remove that name from the store to end the protection.
        """
        return claim(store, self.jobs, {entry.data_sha256 for entry in self.entries})

    def under_split(self, split: str) -> "Plan":
        """Returns the plan without the attacks under other auxiliary splits."""
        entries = tuple(
            entry.model_copy(update={"splits": {split: entry.splits[split]}})
            for entry in self.entries
        )
        jobs = with_needs(self.jobs[key] for entry in entries for key in entry.job_keys())
        kept = {job.key for job in jobs}
        return replace(
            self, entries=entries, jobs={k: j for k, j in self.jobs.items() if k in kept}
        )

    def ledger(self, results: dict[str, Result]) -> Ledger:
        """Returns the plan's ledger, with those of these results that belong to its jobs."""
        planned = {key: results[key] for key in self.jobs if key in results}
        return Ledger(
            profile=self.profile, entries=self.entries, results=planned, origin=self.origin
        )


# A callback that receives new results, by their jobs' keys.
OnResults = Callable[[dict[str, Result]], None]
# A function that computes some of a plan's jobs into the store, and calls back as results arrive.
Execute = Callable[[Plan, list[Job], OnResults], None]
