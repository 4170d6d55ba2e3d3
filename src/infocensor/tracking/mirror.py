"""Copying ledgers and the progress of trainings into MLflow."""

import html
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import psutil
from mlflow import MlflowClient
from mlflow.entities import Metric, Run

from infocensor.jobs.ledger import Entry, Ledger
from infocensor.jobs.store import Result, Store
from infocensor.report.summary import refutation_of
from infocensor.serving.folder import ENCODER, REFUTATION, TRAINING_ROWS, refutation_file
from infocensor.support.errors import InputError
from infocensor.support.text import say
from infocensor.tracking.connection import (
    DATABASE,
    local_artifacts,
    open_client,
    without_credentials,
)
from infocensor.tracking.experiment import MODEL_TAG, Experiment
from infocensor.tracking.runs import (
    RunContent,
    attack_runs,
    experiment_name,
    headline,
    is_base,
    model_run,
    report_identity,
    report_run,
    with_bases,
)
from infocensor.tracking.views import PREFIX, REPORTS, run_link

# The host and the id of the process that follows an unfinished training.
WATCHER_TAG = "infocensor.watcher"
MAX_ERROR_LENGTH = 2000
RETRY_SECONDS = 30
# The file that holds the address at which `infocensor ui` last listened.
UI_ADDRESS = ".infocensor/ui.txt"
_REDIRECT_PAGE = (
    '<!doctype html><meta http-equiv="refresh" content="0; url={0}"><a href="{0}">MLflow</a>'
)


def _redirect_path(identity: str) -> str:
    """Returns the path, under reports/, of the page that redirects to this report's run."""
    return f"mlflow/{identity[:16]}.html"


def _reason(error: Exception) -> str:
    """Returns an error's message as one short line, without credentials."""
    return without_credentials(" ".join(str(error).split()))[:200]


def _has_died(watcher: str) -> bool:
    """Returns whether this value of `WATCHER_TAG` names a process of this machine that is gone."""
    host, _, pid = watcher.rpartition(":")
    if host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Mirror:
    """A copy of the results in MLflow. It is safe to use from many threads.

    It has an experiment per task, a run per model, and under each model a run per attack job.
    Unless `is_workspace` is False, as for `dvc exp run --temp`, new runs count as current.
    """

    def __init__(
        self, uri: str | None, home: Path, store: Store, *, is_workspace: bool = True
    ) -> None:
        self.uri, self.home, self.store = uri, home, store
        self._current_tag = {"current": "yes" if is_workspace else "no"}
        self._experiments: dict[str, Experiment] = {}
        # What this process has fully mirrored: ledger entries as JSON, the ids and jobs of models'
        # runs, and the identities of attacks' runs.
        self._finished: set[str] = set()
        self._lock = threading.Lock()
        self._failed_at: float | None = None

    @cached_property
    def client(self) -> MlflowClient:
        """The MLflow client, which is opened on first use."""
        return open_client(self.uri, self.home)

    @contextmanager
    def _wrapping_errors(self) -> Iterator[None]:
        """Turns any failure of MLflow, its database or the network into an InputError."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            self._experiments.clear()
            self._finished.clear()
            reason = _reason(error)
            message = (
                f"MLflow at {self.uri or self.home} could not be updated ({reason}). The results "
                "are safe in their files: run `infocensor sync` once it works again."
            )
            raise InputError(without_credentials(message)) from None

    def describe(self) -> str:
        """Returns MLflow's location and number of experiments, or raises an InputError."""
        place = without_credentials(self.uri or str(self.home / DATABASE))
        try:
            return f"{place}: {len(self.client.search_experiments())} experiments"
        except Exception as error:
            raise InputError(
                f"{place} does not answer ({_reason(error)}). Check that it runs, that "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD are set if it asks for "
                "them, and, after a 403, that this host name is among the server's allowed hosts."
            ) from None

    def _attempt(self, action: Callable[[], None], *, last: bool) -> None:
        """Calls `action`, and prints a warning instead of raising if MLflow fails.

        For `RETRY_SECONDS` after a failure, calls are skipped unless `last` is set.
        """
        with self._lock:
            if not last and self._failed_at and time.monotonic() - self._failed_at < RETRY_SECONDS:
                return
            try:
                with self._wrapping_errors():
                    action()
            except InputError as error:
                if last or self._failed_at is None:
                    say(f"Warning: {error}")
                self._failed_at = time.monotonic()

    def try_update(
        self, ledger: Ledger, report: dict[str, bytes] | None = None, *, last: bool = True
    ) -> None:
        """Calls `update`, but only warns if MLflow fails."""
        self._attempt(lambda: self.update(ledger, report), last=last)

    def update(self, ledger: Ledger, report: dict[str, bytes] | None = None) -> None:
        """Logs the ledger's trained models, their attacks, and any report's files."""
        with self._wrapping_errors():
            for entry in with_bases(ledger.entries):
                if entry.model in ledger.results and entry.model_dump_json() not in self._finished:
                    self._mirror_entry(ledger, entry)
            if report is not None:
                self._mirror_report(ledger, report)

    def try_log_unfinished(
        self, ledger: Ledger, so_far: Result, status: str = "RUNNING", error: str = ""
    ) -> None:
        """Logs the finished epochs of a training, with its status: RUNNING, FAILED or KILLED."""
        ledger = ledger.model_copy(update={"results": {so_far.key: so_far}})
        error = without_credentials(error)[-MAX_ERROR_LENGTH:]

        def log() -> None:
            for entry in with_bases(ledger.entries):
                # The result may have arrived since the progress was read.
                if entry.model == so_far.key and so_far.key not in self._finished:
                    experiment = self._experiment(experiment_name(entry))
                    content = model_run(ledger, entry).with_tags(self._current_tag)
                    run = experiment.log_unfinished(content, status, error)
                    tags = self._current_tag if status == "RUNNING" else {"current": "no"}
                    watcher = f"{socket.gethostname()}:{os.getpid()}"
                    experiment.tag(run, tags | {WATCHER_TAG: watcher})

        self._attempt(log, last=False)

    def mark_current(self, ledgers: Sequence[Ledger]) -> None:
        """Tags these ledgers' runs as current, and all others in their experiments as not."""
        current: dict[str, set[str]] = {REPORTS: set(map(report_identity, ledgers))}
        for ledger in ledgers:
            for entry in with_bases(ledger.entries):
                if entry.model in ledger.results:
                    model = model_run(ledger, entry)
                    runs = [model, *attack_runs(ledger, entry, model)]
                    identities = current.setdefault(experiment_name(entry), set())
                    identities.update(content.identity for content in runs)
        with self._wrapping_errors():
            for name, identities in current.items():
                self._mark(self._experiment(name), identities)

    def try_mark_current(self, ledgers: Sequence[Ledger]) -> None:
        """Calls `mark_current`, but only warns if MLflow fails."""
        self._attempt(lambda: self.mark_current(ledgers), last=False)

    def _mark(self, experiment: Experiment, current: Collection[str]) -> None:
        for identity, run in experiment.runs.items():
            if experiment.status(run) not in ("RUNNING", "DELETED"):
                experiment.tag(run, {"current": "yes" if identity in current else "no"})

    def try_end_abandoned(self, resumed: Collection[str] = ()) -> None:
        """Marks as KILLED the trainings whose process was killed, but for the `resumed` jobs."""

        def end() -> None:
            experiments = self.client.search_experiments(filter_string=f"name LIKE '{PREFIX}%'")
            names = {e.experiment_id: e.name.removeprefix(PREFIX) for e in experiments}
            for run in self.client.search_runs(list(names), "attributes.status = 'RUNNING'"):
                tags = run.data.tags
                if _has_died(tags.get(WATCHER_TAG, "")) and tags["job"] not in resumed:
                    experiment = self._experiment(names[run.info.experiment_id])
                    experiment.stop(run, "The process that ran or followed it was killed.")

        self._attempt(end, last=False)

    @property
    def is_served(self) -> bool:
        """Whether MLflow is an HTTP server, which everybody reaches at the same address."""
        return str(self.uri).startswith("http")

    def address(self) -> str:
        """Returns the base URL of the MLflow UI."""
        address_file = self.home / UI_ADDRESS
        local = address_file.read_text() if address_file.is_file() else "http://127.0.0.1:5000"
        return without_credentials(str(self.uri).rstrip("/") if self.is_served else local)

    def _link(self, name: str, identity: str, *, artifacts: bool = False) -> str | None:
        experiment = self._experiments.get(name)
        if experiment is None or (run := experiment.runs.get(identity)) is None:
            return None
        return run_link(self.address(), experiment.id, run.info.run_id, artifacts=artifacts)

    def link(self, ledger: Ledger, entry: Entry) -> str | None:
        """Returns the URL of the model's run, or None if it has not been mirrored.

        With the project's own database, the URL works only while `infocensor ui` runs.
        """
        return self._link(experiment_name(entry), model_run(ledger, entry).identity)

    def job_link(self, key: str) -> str | None:
        """Returns the URL of a run that this job was logged to, if there is one."""
        with self._lock:
            for name, experiment in self._experiments.items():
                for identity, run in experiment.runs.items():
                    if run.data.tags.get("job") == key and experiment.status(run) != "DELETED":
                        return self._link(name, identity)
        return None

    def report_link(self, ledger: Ledger, report: dict[str, bytes]) -> tuple[str, str]:
        """Returns the name and link of the report's run.

        With the project's own database, the link is the relative path of a redirect page.
        """
        content = report_run(ledger, report)
        link = self._link(REPORTS, content.identity, artifacts=True) if self.is_served else None
        return content.name, link or _redirect_path(content.identity)

    def redirect_pages(self) -> dict[str, bytes]:
        """Returns an HTML page that redirects to each report's run, by path.

        Run ids and the UI's port differ between machines, so a report that others pull cannot link
        to its run directly.
        """
        reports = self._experiments.get(REPORTS)
        return {
            _redirect_path(identity): _REDIRECT_PAGE.format(
                html.escape(str(self._link(REPORTS, identity, artifacts=True)))
            ).encode()
            for identity in (reports.runs if reports else ())
        }

    def _experiment(self, name: str) -> Experiment:
        if name not in self._experiments:
            artifacts = None if self.uri else f"{local_artifacts(self.home)}/{name}"
            self._experiments[name] = Experiment(self.client, name, artifacts)
        return self._experiments[name]

    def _mirror_model(self, ledger: Ledger, entry: Entry, content: RunContent) -> Run:
        """Logs a finished training, and its model."""
        experiment, tags = self._experiment(experiment_name(entry)), dict(self._current_tag)
        if base_key := next(iter(entry.bases), None):
            base = next(
                other
                for other in with_bases(ledger.entries)
                if other.model == base_key and experiment_name(other) == experiment_name(entry)
            )
            base_run = experiment.runs[model_run(ledger, base).identity].info.run_id
            link = run_link("", experiment.id, base_run).removeprefix("/")
            tags["base_run"] = base_run
            tags["mlflow.note.content"] = f"It starts from [this {base.method} model]({link})."
        run = experiment.log_finished(content.with_tags(tags))
        # The list of training rows is private, and MLflow shows its files to all who can reach it.
        stored = {n: d for n, d in ledger.results[entry.model].files.items() if n != TRAINING_ROWS}
        # A study's weights stay in the job cache: there are many, and `dvc pull` lacks them.
        is_wanted = not entry.study and MODEL_TAG not in run.data.tags
        if is_wanted and all(map(self.store.has_blob, stored.values())):
            files = {name: self.store.blob(digest) for name, digest in stored.items()}
            experiment.log_model(run, content, files)
        self._finished |= {run.info.run_id, entry.model}
        return run

    def _mirror_entry(self, ledger: Ledger, entry: Entry) -> None:
        """Logs a model's run and its attacks, and its headline metrics once all are finished."""
        experiment, content = self._experiment(experiment_name(entry)), model_run(ledger, entry)
        run = experiment.runs.get(content.identity)
        if run is None or run.info.run_id not in self._finished or run.data.tags["kind"] == "base":
            run = self._mirror_model(ledger, entry, content)
        parent = {"mlflow.parentRunId": run.info.run_id}
        for attack in attack_runs(ledger, entry, content, skipped=self._finished):
            experiment.log_finished(attack.with_tags(parent | self._current_tag))
            self._finished.add(attack.identity)
        if is_base(entry) or not ledger.is_complete(entry):
            return
        model_id = run.data.tags.get(MODEL_TAG)
        if model_id and (reason := refutation_of(ledger, entry)):
            refutation = refutation_file(ledger.results[entry.model].files[ENCODER], reason)
            experiment.add_to_model(run, {REFUTATION: refutation})
        status, metrics = headline(ledger, entry)
        now = int(time.time() * 1000)
        changed = {n: value for n, value in metrics.items() if run.data.metrics.get(n) != value}
        points = [Metric(name, value, now, 0, model_id) for name, value in changed.items()]
        self.client.log_batch(run.info.run_id, points)
        run.data.metrics.update(changed)
        experiment.tag(run, {"status": status})
        self._finished.add(entry.model_dump_json())

    def _mirror_report(self, ledger: Ledger, report: dict[str, bytes]) -> None:
        """Uploads a report's files. index.html is built later, and joins the same run."""
        experiment, content = self._experiment(REPORTS), report_run(ledger, report)
        run = experiment.log_finished(content.with_tags(self._current_tag))
        if not content.uploaded.items() <= run.data.tags.items():
            experiment.log_files(run, report | {"results.json": ledger.dump()})
            experiment.tag(run, content.uploaded)
