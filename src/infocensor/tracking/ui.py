"""Serving MLflow's UI on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx

from infocensor.support.errors import InputError
from infocensor.tracking.connection import local_artifacts, local_uri

HOST = "127.0.0.1"


def check_port_is_free(port: int) -> None:
    """Raises an InputError if another program listens there, as our links would lead to it."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Choose another with "
            "--port."
        ) from None


def _answers(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{HOST}:{port}/health", trust_env=False).is_success
    return False


def serve(uri: str | None, home: Path, port: int, on_ready: Callable[[], None]) -> int:
    """Serves the database at `uri`, or else the project's own, and returns the exit status.

    `on_ready` is called once the server answers.
    """
    # The URI may hold a password, so it stays off the command line. Background jobs serve MLflow's
    # language-model features, and cost several processes.
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONWARNINGS": "ignore",
        **os.environ,
    }
    environment["MLFLOW_BACKEND_STORE_URI"] = uri or local_uri(home)
    command = [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts", "--workers", "1"]
    command += ["--default-artifact-root", local_artifacts(home), "--app-name", "infocensor"]
    command += ["--host", HOST, "--port", str(port), "--uvicorn-opts", "--log-level warning"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = subprocess.Popen(command, env=environment)
    try:
        while server.poll() is None and not _answers(port):
            time.sleep(0.2)
        if server.poll() is None:
            on_ready()
        return server.wait()
    except KeyboardInterrupt:
        return 0
    finally:
        server.terminate()
        server.wait()
