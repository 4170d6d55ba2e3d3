"""Copying a ledger into MLflow. Copying it again makes no duplicates."""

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
# The file that holds the address at which `infocensor ui` last listened.
UI_ADDRESS = ".infocensor/ui.txt"
_REDIRECT_PAGE = (
    '<!doctype html><meta http-equiv="refresh" content="0; url={0}"><a href="{0}">MLflow</a>'
)


def _redirect_path(identity: str) -> str:
    """Returns the path, under reports/, of the page that redirects to this report's run."""
    return f"mlflow/{identity[:16]}.html"


def without_credentials(text: str) -> str:
    """Returns the text with the user name and password removed from any URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _reason(error: Exception) -> str:
    """Returns an error's message as one short line, without credentials."""
    return without_credentials(" ".join(str(error).split()))[:200]


class Mirror:
    """A copy of the results in MLflow.

    It has an experiment per task, a run per model, and under each model a run per attack job.
    """

    def __init__(self, uri: str | None, home: Path, store: Store) -> None:
        self.uri, self.home, self.store = uri, home, store
        self._experiments: dict[str, tuple[str, dict[str, Run]]] = {}
        # Runs (by identity) and ledger entries (as JSON) that this process has fully mirrored.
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

    def try_update(
        self, ledger: Ledger, report: dict[str, bytes] | None = None, *, last: bool = True
    ) -> None:
        """Calls `update`, and prints a warning instead of raising if MLflow fails.

        For `RETRY_SECONDS` after a failure, calls are skipped unless `last` is set.
        """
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
        """Logs the ledger's trained models, their attacks, and any report's files."""
        with self._wrapping_errors():
            for entry in ledger.entries:
                if entry.model in ledger.results and entry.model_dump_json() not in self._finished:
                    self._mirror_entry(ledger, entry)
            if report is not None:
                self._mirror_report(ledger, report)

    @property
    def is_served(self) -> bool:
        """Whether MLflow is an HTTP server, which everybody reaches at the same address."""
        return str(self.uri).startswith("http")

    def _address(self) -> str:
        """Returns the base URL of the MLflow UI."""
        address_file = self.home / UI_ADDRESS
        local = address_file.read_text() if address_file.is_file() else "http://127.0.0.1:5000"
        return without_credentials(str(self.uri).rstrip("/") if self.is_served else local)

    def link(self, ledger: Ledger, entry: Entry) -> str | None:
        """Returns the URL of the model's run, or None if it has not been mirrored.

        With the project's own database, the URL works only while `infocensor ui` runs.
        """
        experiment, runs = self._experiments.get(experiment_name(entry), ("", {}))
        run = runs.get(model_run(ledger, entry).identity)
        return run_link(self._address(), experiment, run.info.run_id) if run else None

    def report_link(self, ledger: Ledger, report: dict[str, bytes]) -> tuple[str, str]:
        """Returns the name and link of the report's run.

        With the project's own database, the link is the relative path of a redirect page.
        """
        content = report_run(ledger, report)
        experiment, runs = self._experiments.get(REPORTS, ("", {}))
        if self.is_served and (run := runs.get(content.identity)):
            return content.name, run_link(
                self._address(), experiment, run.info.run_id, artifacts=True
            )
        return content.name, _redirect_path(content.identity)

    def redirect_pages(self) -> dict[str, bytes]:
        """Returns an HTML page that redirects to each report's run, by path.

        Run ids and the UI's port differ between machines, so a report that others pull cannot link
        to its run directly.
        """
        experiment, runs = self._experiments.get(REPORTS, ("", {}))
        return {
            _redirect_path(identity): _REDIRECT_PAGE.format(
                html.escape(run_link(self._address(), experiment, run.info.run_id, artifacts=True))
            ).encode()
            for identity, run in runs.items()
        }

    def _mirror_entry(self, ledger: Ledger, entry: Entry) -> None:
        """Logs a model's run and its attacks, and its headline metrics once all are finished."""
        # A study's weights stay in the job cache: there are many, and `dvc pull` lacks them.
        stored = {} if entry.study else dict(ledger.results[entry.model].files)
        # The list of training rows is private, and MLflow shows its files to all who can reach it.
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
        status, metrics = headline(ledger, entry)
        now = int(time.time() * 1000)
        changed = [
            Metric(n, v, now, 0) for n, v in metrics.items() if model.data.metrics.get(n) != v
        ]
        if changed or model.data.tags.get("status") != status:
            self.client.log_batch(model.info.run_id, changed, tags=[RunTag("status", status)])
        self._finished.add(entry.model_dump_json())

    def _mirror_report(self, ledger: Ledger, report: dict[str, bytes]) -> None:
        """Uploads a report's files. index.html is built later, and joins the same run."""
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
        """Returns an experiment's id and its runs by identity, creating it if necessary."""
        if name not in self._experiments:
            existing = self.client.get_experiment_by_name(f"infocensor/{name}")
            tags = experiment_tags(with_view=name != REPORTS)
            if existing is None:
                location = None if self.uri else f"{local_artifacts(self.home)}/{name}"
                experiment = self.client.create_experiment(f"infocensor/{name}", location, tags)
            else:
                experiment = existing.experiment_id
                if existing.lifecycle_stage == "deleted":
                    self.client.restore_experiment(experiment)
                for pair in missing_tags(tags, existing.tags).items():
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
        """Returns the run with this content in the experiment `name`, logging it if necessary.

        A run is marked finished last, so one that was interrupted is completed next time.
        """
        experiment, runs = self._experiment(name)
        run = runs.get(content.identity)
        if run is not None and (
            run.info.status == "FINISHED" or content.identity in self._finished
        ):
            # A run that an earlier version logged may lack some tags.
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
