"""Opening MLflow: a server that the user names, or the project's own SQLite file."""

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

DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"

# MLflow's own defaults retry a dead server for about four minutes.
_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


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
