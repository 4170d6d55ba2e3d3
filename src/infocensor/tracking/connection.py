"""Connecting to MLflow: the user's server, or the project's own database."""

import logging
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import ViewType

DATABASE, ARTIFACTS = "mlflow.db", "mlartifacts"

# MLflow's own defaults retry a dead server for about four minutes.
_CLIENT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}

# The columns of MLflow's database that hold absolute paths of artifacts, by table.
_ARTIFACT_PATHS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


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
            for table, column in _ARTIFACT_PATHS.items():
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


def without_credentials(text: str) -> str:
    """Returns the text with the user name and password removed from any URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
