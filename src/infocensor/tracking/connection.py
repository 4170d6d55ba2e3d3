"""Opening MLflow, and what makes its UI readable: descriptions, a saved view and links."""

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

from infocensor.report.paper_tables import FIGURE_KEY, METHOD_KEY

DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"

# MLflow's own defaults retry a dead server for about four minutes.
_IMPATIENT = {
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
# The view is the same in every database, and so is the day that it claims, in milliseconds.
_VIEW_DATE = 1_798_329_600_000


def local_uri(home: Path) -> str:
    return f"sqlite:///{quote(str(home / DATABASE), safe='/ ')}"


def local_artifacts(home: Path) -> str:
    return (home / ARTIFACTS).as_uri()


def _follow_move(client: MlflowClient, home: Path) -> None:
    """MLflow stores artifact paths as absolute, and silently lists nothing once they are stale."""
    here, marker = local_artifacts(home), f"/{ARTIFACTS}/"
    paths = [found.artifact_location for found in client.search_experiments(ViewType.ALL)]
    for old in {p.rpartition(marker)[0] + marker[:-1] for p in paths if marker in p} - {here}:
        # No call of MLflow's changes where an experiment or a run keeps its artifacts.
        with closing(sqlite3.connect(home / DATABASE, timeout=60)) as database, database:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                database.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"here": here, "old": old},
                )


def open_client(uri: str | None, home: Path) -> MlflowClient:
    for name, value in _IMPATIENT.items():
        os.environ.setdefault(name, value)
    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if uri is not None:
        return MlflowClient(uri)
    (home / ".infocensor").mkdir(exist_ok=True)
    # Several processes creating the schema at once crash each other.
    with FileLock(home / ".infocensor" / "mlflow.lock"):
        client = MlflowClient(local_uri(home))
        _follow_move(client, home)
    return client


def server_command(home: Path, port: int) -> list[str]:
    """The command that serves the project's own database, once `open_client` has made it."""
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


def _description(of_models: bool) -> str:
    if not of_models:
        return (
            "A run for each set of results. Its **Artifacts** hold the tables and figures: start "
            "with `table1.md`, or `index.html` for all of them."
        )
    lines = [
        "This task's models, each with its attacks under it. **Views** has them side by side, "
        "and **Override saved view** keeps its columns when you go back or reload.\n",
        *(f"- `{figure}`: {text}." for figure, text in FIGURE_KEY.items()),
        "\nMethods:\n",
        *(f"- `{method}`: {text}." for method, text in METHOD_KEY.items()),
    ]
    return "\n".join(lines)


def experiment_tags(*, with_view: bool) -> dict[str, str]:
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
    return tags | {_VIEW_TAG: json.dumps(view)} if with_view else tags


def missing_tags(wanted: dict[str, str], present: dict[str, str]) -> dict[str, str]:
    """What a user has edited stays. A bare view, which the UI does not list, is replaced."""
    bare = {_VIEW_TAG} if '"state"' not in present.get(_VIEW_TAG, "") else set()
    return {k: value for k, value in wanted.items() if k not in present or k in bare}


def run_link(base: str, experiment: str, run: str, *, artifacts: bool = False) -> str:
    return f"{base}/#/experiments/{experiment}/runs/{run}{'/artifacts' * artifacts}?{WORKFLOW}"


def view_links(client: MlflowClient, base: str) -> dict[str, str]:
    """The view in each experiment that has it, and the newest report's files."""
    links = {}
    for found in client.search_experiments(order_by=["name"]):
        experiment = found.experiment_id
        if _VIEW_TAG in found.tags:
            links[found.name] = (
                f"{base}/#/experiments/{experiment}/runs?{WORKFLOW}&viewStateShareKey={VIEW}"
            )
        elif found.name == f"infocensor/{REPORTS}":
            runs = [run for run in client.search_runs([experiment]) if "study" not in run.data.tags]
            if runs:
                links[found.name] = run_link(base, experiment, runs[0].info.run_id, artifacts=True)
    return links
