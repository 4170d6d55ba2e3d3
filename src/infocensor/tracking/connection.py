"""Connecting to MLflow, and setting up its UI: descriptions, a saved view and links."""

import json
import logging
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import ViewType

from infocensor.report.paper_tables import METHOD_KEY, METRIC_KEY

DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"

# MLflow's own defaults retry a dead server for about four minutes.
_CLIENT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}

VIEW, REPORTS = "methods", "reports"
# Without this, a link opens on MLflow's pages for language models.
WORKFLOW = "workflowType=machine_learning"
_VIEW_TAG = f"mlflow.sharedViewState.{VIEW}"
_METRICS = ["accuracy", "attack_whole", "basic_whole", "decensor_whole"]
_METRICS += ["certified", "majority_whole"]
# The saved view's timestamp, in milliseconds. It is fixed so that every database has the same view.
_VIEW_DATE = 1_798_329_600_000


def local_uri(home: Path) -> str:
    """Returns the tracking URI of the project's own SQLite database."""
    return f"sqlite:///{quote(str(home / DATABASE), safe='/ ')}"


def local_artifacts(home: Path) -> str:
    """Returns the URI of the project's own artifact folder."""
    return (home / ARTIFACTS).as_uri()


def _repair_artifact_paths(client: MlflowClient, home: Path) -> None:
    """Points the database's artifact paths at `home`, in case the project has moved.

    MLflow stores them as absolute paths, and silently lists nothing once they are stale.
    """
    here, marker = local_artifacts(home), f"/{ARTIFACTS}/"
    paths = [experiment.artifact_location for experiment in client.search_experiments(ViewType.ALL)]
    for old in {p.rpartition(marker)[0] + marker[:-1] for p in paths if marker in p} - {here}:
        # MLflow has no API to change where an experiment or a run keeps its artifacts.
        with closing(sqlite3.connect(home / DATABASE, timeout=60)) as database, database:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                database.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"here": here, "old": old},
                )


def open_client(uri: str | None, home: Path) -> MlflowClient:
    """Returns a client for `uri`, or if that is None for the project's own database in `home`."""
    for name, value in _CLIENT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if uri is not None:
        return MlflowClient(uri)
    (home / ".infocensor").mkdir(exist_ok=True)
    # Several processes creating the schema at once crash each other.
    with FileLock(home / ".infocensor" / "mlflow.lock"):
        client = MlflowClient(local_uri(home))
        _repair_artifact_paths(client, home)
    return client


def server_command(home: Path, port: int) -> list[str]:
    """Returns the command that serves the project's own database. Call `open_client` first."""
    # Background jobs serve MLflow's language-model features, and cost several processes.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    store = [
        "--backend-store-uri",
        local_uri(home),
        "--default-artifact-root",
        local_artifacts(home),
    ]
    address = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    return [sys.executable, "-m", "mlflow", "server", *store, "--no-serve-artifacts", *address]


def _description(holds_models: bool) -> str:
    """Returns the Markdown that MLflow shows for an experiment of models, or of reports."""
    if not holds_models:
        return (
            "A run for each set of results. Its **Artifacts** hold the tables and figures: start "
            "with `table1.md`, or `index.html` for all of them."
        )
    lines = [
        "This task's models, each with its attacks under it. **Views** has them side by side, "
        "and **Override saved view** keeps its columns when you go back or reload.\n",
        *(f"- `{metric}`: {text}." for metric, text in METRIC_KEY.items()),
        "\nMethods:\n",
        *(f"- `{method}`: {text}." for method, text in METHOD_KEY.items()),
    ]
    return "\n".join(lines)


def experiment_tags(*, with_view: bool) -> dict[str, str]:
    """Returns an experiment's tags: its description, and optionally a view comparing methods."""
    tags = {
        "mlflow.experimentKind": "custom_model_development",
        "mlflow.note.content": _description(with_view),
    }
    state = {
        "selectedColumns": [*(f"metrics.`{metric}`" for metric in _METRICS), "tags.`status`"],
        "searchFilter": "tags.kind = 'model'",
        "orderByKey": "metrics.`attack_whole`",
        "orderByAsc": True,
    }
    dates = dict.fromkeys(["createdAt", "updatedAt"], _VIEW_DATE)
    view = {"name": "Methods side by side", **dates, "state": json.dumps(state)}
    if with_view:
        tags[_VIEW_TAG] = json.dumps(view)
    return tags


def missing_tags(wanted: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    """Returns the wanted tags that an experiment lacks, so that a user's edits are kept.

    A saved view with no `state` counts as missing, because the UI does not list it.
    """
    outdated = {_VIEW_TAG} if '"state"' not in present.get(_VIEW_TAG, "") else set()
    return {k: value for k, value in wanted.items() if k not in present or k in outdated}


def run_link(base: str, experiment: str, run: str, *, artifacts: bool = False) -> str:
    """Returns the URL of a run, or of its artifacts, in the UI at `base`."""
    tab = "/artifacts" if artifacts else ""
    return f"{base}/#/experiments/{experiment}/runs/{run}{tab}?{WORKFLOW}"


def view_links(client: MlflowClient, base: str) -> dict[str, str]:
    """Returns a URL per experiment: its saved view, or for reports the newest one's files."""
    links = {}
    for experiment in client.search_experiments(order_by=["name"]):
        name, experiment_id = experiment.name, experiment.experiment_id
        if _VIEW_TAG in experiment.tags:
            links[name] = (
                f"{base}/#/experiments/{experiment_id}/runs?{WORKFLOW}&viewStateShareKey={VIEW}"
            )
        elif name == f"infocensor/{REPORTS}":
            runs = [
                run for run in client.search_runs([experiment_id]) if "study" not in run.data.tags
            ]
            if runs:
                links[name] = run_link(base, experiment_id, runs[0].info.run_id, artifacts=True)
    return links
