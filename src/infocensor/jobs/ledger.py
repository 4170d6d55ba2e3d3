"""What a run planned and what it got. Reports and MLflow are built from its ledger alone."""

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
    # As in its dataset's record.
    undeclared: str | None = None
    grouped: bool = False
    protocol: str = ""
    fold: int | None = None
    # The keys that a search chose.
    tuned: dict[str, Any] = {}

    @property
    def folder(self) -> str:
        return f"seed-{self.seed}" + ("" if self.fold is None else f"-fold-{self.fold}")

    @property
    def variant_label(self) -> str:
        """The changed keys by their last parts, or in full where those would clash."""
        short = [key.rsplit(".", 1)[-1] for key in self.variant]
        names = short if len(set(short)) == len(short) else list(self.variant)
        return " ".join(f"{n}={v}" for n, v in zip(names, self.variant.values(), strict=True))

    @property
    def name(self) -> str:
        parts = [f"{self.task}-{self.method}", self.variant_label, self.folder.replace("-", " ")]
        return " ".join(filter(None, parts))

    def job_keys(self) -> list[str]:
        keys = [self.model, self.encoding, *filter(None, [self.certificate, self.measure])]
        return keys + [
            key for part in self.splits.values() for key in (part.auxiliary, *part.attacks)
        ]


class Ledger(Spec):
    format_version: int = FORMAT_VERSION
    profile: str
    entries: tuple[Entry, ...]
    results: dict[str, Result]
    # How the models were tuned, in words. An entry with no splits is one of those trials.
    search: str | None = None

    def is_complete(self, entry: Entry) -> bool:
        return all(key in self.results for key in entry.job_keys())

    def dump(self) -> bytes:
        return json_bytes(self.model_dump(mode="json"))


def parse_ledger(content: bytes, source: object) -> Ledger:
    with explained(f"{source} is damaged"):
        return Ledger.model_validate(parse_versioned(content, FORMAT_VERSION, source))


def read_ledger(path: Path) -> Ledger:
    if not path.is_file():
        raise InputError(f"{path} is missing. Run `dvc repro` to make it.")
    return parse_ledger(path.read_bytes(), path)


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
