"""Copying a ledger into MLflow, any number of times, without duplicates."""

import html
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from infocensor.jobs.ledger import Entry, Ledger
from infocensor.jobs.store import Store
from infocensor.report.summary import refutation_of
from infocensor.serving.folder import ENCODER, REFUTATION, TRAINING_ROWS, refutation_file
from infocensor.support.errors import InputError
from infocensor.support.files import write_files
from infocensor.support.text import say
from infocensor.tracking.connection import (
    DATABASE,
    REPORTS,
    experiment_tags,
    local_artifacts,
    missing_tags,
    open_client,
    run_link,
)
from infocensor.tracking.runs import (
    RunContent,
    attack_run,
    experiment_name,
    headline,
    model_run,
    report_run,
)

IDENTITY_TAG = "infocensor.id"
RETRY_SECONDS = 30
# Where `infocensor ui` last listened.
UI_ADDRESS = ".infocensor/ui.txt"
_REDIRECT = (
    '<!doctype html><meta http-equiv="refresh" content="0; url={0}"><a href="{0}">MLflow</a>'
)


def _redirect(identity: str) -> str:
    return f"mlflow/{identity[:16]}.html"


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _reason(error: Exception) -> str:
    return without_credentials(" ".join(str(error).split()))[:200]


class Mirror:
    """An experiment per task, a run per model, and under it a run per attack job."""

    def __init__(self, uri: str | None, home: Path, store: Store) -> None:
        self.uri, self.home, self.store = uri, home, store
        self._experiments: dict[str, tuple[str, dict[str, Run]]] = {}
        self._finished: set[str] = set()
        self._lock = threading.Lock()
        self._failed_at: float | None = None

    @cached_property
    def client(self) -> MlflowClient:
        return open_client(self.uri, self.home)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turns any failure of MLflow, its database or its network into one message."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            self._experiments.clear()
            reason = _reason(error)
            message = (
                f"MLflow at {self.uri or self.home} could not be updated ({reason}). The results "
                "are safe in their files: run `infocensor sync` once it works again."
            )
            raise InputError(without_credentials(message)) from None

    def describe(self) -> str:
        """Raises an InputError if it does not answer."""
        place = without_credentials(self.uri or str(self.home / DATABASE))
        try:
            return f"{place}: {len(self.client.search_experiments())} experiments"
        except Exception as error:
            raise InputError(
                f"{place} does not answer ({_reason(error)}). Check that it runs, that "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD are set if it asks for "
                "them, and after a 403 that its allowed hosts hold this name."
            ) from None

    def try_update(
        self, ledger: Ledger, report: dict[str, bytes] | None = None, *, last: bool = True
    ) -> None:
        """Updates, or warns. After a failure, all but the `last` call are skipped for a while."""
        with self._lock:
            if not last and self._failed_at and time.monotonic() - self._failed_at < RETRY_SECONDS:
                return
            try:
                self.update(ledger, report)
            except InputError as error:
                if last or self._failed_at is None:
                    say(f"Warning: {error}")
                self._failed_at = time.monotonic()

    def update(self, ledger: Ledger, report: dict[str, bytes] | None = None) -> None:
        with self.reaching():
            for entry in ledger.entries:
                if entry.model in ledger.results and entry.model_dump_json() not in self._finished:
                    self._mirror_entry(ledger, entry)
            if report is not None:
                self._mirror_report(ledger, report)

    @property
    def is_served(self) -> bool:
        """Whether everybody reaches it at one address."""
        return str(self.uri).startswith("http")

    def _address(self) -> str:
        noted = self.home / UI_ADDRESS
        local = noted.read_text() if noted.is_file() else "http://127.0.0.1:5000"
        return without_credentials(str(self.uri).rstrip("/") if self.is_served else local)

    def link(self, ledger: Ledger, entry: Entry) -> str | None:
        """The address of the model's run, if it is mirrored. A local one needs `infocensor ui`."""
        experiment, runs = self._experiments.get(experiment_name(entry), ("", {}))
        run = runs.get(model_run(ledger, entry).identity)
        return run_link(self._address(), experiment, run.info.run_id) if run else None

    def report_link(self, ledger: Ledger, report: dict[str, bytes]) -> tuple[str, str]:
        """The run's name and address. In a project's own MLflow, that is one of `signposts`."""
        content = report_run(ledger, report)
        experiment, runs = self._experiments.get(REPORTS, ("", {}))
        if self.is_served and (run := runs.get(content.identity)):
            return content.name, run_link(
                self._address(), experiment, run.info.run_id, artifacts=True
            )
        return content.name, _redirect(content.identity)

    def signposts(self) -> dict[str, bytes]:
        """A page for each report's run that leads on to it. A run's id and the port are this
        machine's own, and so cannot stand in a report that others pull."""
        experiment, runs = self._experiments.get(REPORTS, ("", {}))
        return {
            _redirect(identity): _REDIRECT.format(
                html.escape(run_link(self._address(), experiment, run.info.run_id, artifacts=True))
            ).encode()
            for identity, run in runs.items()
        }

    def _mirror_entry(self, ledger: Ledger, entry: Entry) -> None:
        # A study's weights stay in the job cache: there are many, and `dvc pull` lacks them.
        stored = {} if entry.study else dict(ledger.results[entry.model].files)
        # MLflow shows its files to everyone who can reach it.
        stored.pop(TRAINING_ROWS, None)
        content, has_blob = model_run(ledger, entry), self.store.has_blob
        model = self._ensure_run(
            experiment_name(entry),
            content,
            lambda: {f"model/{n}": self.store.blob(d) for n, d in stored.items() if has_blob(d)},
        )
        for split, keys in entry.splits.items():
            for key in keys.attacks:
                if key in ledger.results:
                    child = attack_run(entry, split, ledger.results[key], content.identity)
                    child.tags["mlflow.parentRunId"] = model.info.run_id
                    self._ensure_run(experiment_name(entry), child, dict)
        if not ledger.is_complete(entry):
            return
        if stored and (reason := refutation_of(ledger, entry)):
            self._log_files(
                model, {f"model/{REFUTATION}": refutation_file(stored[ENCODER], reason)}
            )
        status, figures = headline(ledger, entry)
        now = int(time.time() * 1000)
        changed = [
            Metric(n, v, now, 0) for n, v in figures.items() if model.data.metrics.get(n) != v
        ]
        if changed or model.data.tags.get("status") != status:
            self.client.log_batch(model.info.run_id, changed, tags=[RunTag("status", status)])
        self._finished.add(entry.model_dump_json())

    def _mirror_report(self, ledger: Ledger, report: dict[str, bytes]) -> None:
        """The page, which comes later, joins the tables in their run."""
        content = report_run(ledger, report)
        run = self._ensure_run(REPORTS, content, dict)
        if not content.uploaded.items() <= run.data.tags.items():
            self._log_files(run, report | {"results.json": ledger.dump()})
            self._tag(run, content.uploaded)

    def _tag(self, run: Run, tags: dict[str, str]) -> None:
        self.client.log_batch(run.info.run_id, tags=[RunTag(*pair) for pair in tags.items()])
        run.data.tags.update(tags)

    def _log_files(self, run: Run, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), files)
            self.client.log_artifacts(run.info.run_id, folder)

    def _experiment(self, name: str) -> tuple[str, dict[str, Run]]:
        """Its id, and its runs by identity."""
        if name not in self._experiments:
            found = self.client.get_experiment_by_name(f"infocensor/{name}")
            tags = experiment_tags(with_view=name != REPORTS)
            if found is None:
                location = None if self.uri else f"{local_artifacts(self.home)}/{name}"
                experiment = self.client.create_experiment(f"infocensor/{name}", location, tags)
            else:
                experiment = found.experiment_id
                if found.lifecycle_stage == "deleted":
                    self.client.restore_experiment(experiment)
                for pair in missing_tags(tags, found.tags).items():
                    self.client.set_experiment_tag(experiment, *pair)
            page = self.client.search_runs([experiment])
            runs = list(page)
            while page.token:
                page = self.client.search_runs([experiment], page_token=page.token)
                runs += page
            self._experiments[name] = (
                experiment,
                {r.data.tags.get(IDENTITY_TAG, ""): r for r in runs},
            )
        return self._experiments[name]

    def _ensure_run(
        self, name: str, content: RunContent, artifacts: Callable[[], dict[str, bytes]]
    ) -> Run:
        """A run is marked finished last, so one that was cut short is completed next time."""
        experiment, runs = self._experiment(name)
        run = runs.get(content.identity)
        if run is not None and (
            run.info.status == "FINISHED" or content.identity in self._finished
        ):
            # A run from an earlier release lacks some.
            if new := {k: value for k, value in content.tags.items() if k not in run.data.tags}:
                self._tag(run, new | {"mlflow.runName": content.name})
            return run
        started = int(content.started * 1000)
        if run is None:
            tags = content.tags | {IDENTITY_TAG: content.identity}
            run = runs[content.identity] = self.client.create_run(
                experiment, started, tags, content.name
            )
        # Fixed timestamps make logging a point again a no-op.
        points = [
            Metric(metric, value, started, step)
            for metric in content.metrics
            for step, value in content.points(metric)
        ]
        self.client.log_batch(
            run.info.run_id, points, [Param(*pair) for pair in content.params.items()]
        )
        if files := artifacts():
            self._log_files(run, files)
        self.client.set_terminated(run.info.run_id, end_time=started + int(content.seconds * 1000))
        self._finished.add(content.identity)
        return run
