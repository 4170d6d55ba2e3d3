"""The Prefect server that a flow reports to: the user's, or a temporary one of our own."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from infocensor.pipelines import HEARTBEAT_SECONDS, WORK_QUEUES
from infocensor.support.errors import InputError
from infocensor.support.text import say

_LOCAL_SETTINGS = {
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "300",
    # We use no blocks, and registering their types slows every start.
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    # The temporary server and its SQLAlchemy log a harmless traceback if stopped during a write.
    "PREFECT_LOGGING_ROOT_LEVEL": "CRITICAL",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}
# With this many retries, a flow's own requests wait about eight minutes for an unavailable server.
_RETRIES = 8


def use_local_settings(state: Path) -> None:
    """Sets Prefect's defaults for a run on this machine, with its files under `state`.

    Call it before Prefect is imported. A server named in PREFECT_API_URL is still used.
    """
    for name, value in {"PREFECT_HOME": str(state / "prefect"), **_LOCAL_SETTINGS}.items():
        os.environ.setdefault(name, value)
    Path(os.environ["PREFECT_HOME"]).mkdir(parents=True, exist_ok=True)


def no_long_waits() -> AbstractContextManager[object]:
    """Returns a context in which Prefect's client retries a request only once.

    The client sleeps longer after each try, and Ctrl-C would have to wait for it.
    """
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1})


def check_server(*, wait: bool = False) -> None:
    """Raises an InputError unless a Prefect server is configured and answers.

    It fails at once, except that with `wait` it retries while a proxy answers 502 or 503.
    """
    import httpx
    from prefect.client.orchestration import get_client
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        raise InputError("A work pool needs a Prefect server. Set PREFECT_API_URL to its address.")

    def request() -> None:
        with get_client(sync_client=True) as client:
            client.read_work_pools(limit=1)

    try:
        try:
            with no_long_waits():
                request()
        except httpx.HTTPStatusError as error:
            if not wait or error.response.status_code not in (502, 503):
                raise
            say("Warning: the Prefect server is unavailable. Waiting some minutes for it.")
            request()
    except (httpx.HTTPError, RuntimeError) as error:
        status = (
            f"status {error.response.status_code}"
            if isinstance(error, httpx.HTTPStatusError)
            else "no answer"
        )
        raise InputError(
            f"The Prefect server in PREFECT_API_URL gave {status}. Check that it runs, "
            "and that PREFECT_API_AUTH_STRING is set if it asks for a password."
        ) from None


def ensure_queues(pool: str) -> None:
    """Creates the pool's work queue for each resource, unless it exists."""
    from prefect.client.orchestration import get_client
    from prefect.exceptions import ObjectAlreadyExists

    # Only Prefect's asynchronous client can create one.
    async def create() -> None:
        async with get_client() as client:
            for name in WORK_QUEUES.values():
                with suppress(ObjectAlreadyExists):
                    await client.create_work_queue(name, work_pool_name=pool)

    asyncio.run(create())


@contextmanager
def prefect_server(*, required: bool) -> Iterator[None]:
    """Connects to the user's Prefect server for the block, or else starts a temporary one.

    With `required`, it is an error if the user has named no server.
    """
    # Prefect reads this when it is imported. The jobs' logs still go to the server, and we print
    # our own progress and errors.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from prefect.settings import (
        PREFECT_API_URL,
        PREFECT_CLIENT_MAX_RETRIES,
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY,
        get_current_settings,
        temporary_settings,
    )

    settings = get_current_settings()
    if required or settings.api.url:
        retries = max(settings.client.max_retries, _RETRIES)
        with temporary_settings(
            {
                PREFECT_CLIENT_MAX_RETRIES: retries,
                PREFECT_FLOWS_HEARTBEAT_FREQUENCY: HEARTBEAT_SECONDS,
            }
        ):
            check_server(wait=True)
            yield
        return
    with _temporary_server(settings.home) as url, temporary_settings({PREFECT_API_URL: url}):
        yield
        _flush()


@contextmanager
def _temporary_server(home: Path) -> Iterator[str]:
    """Runs a Prefect server in a subprocess for the block, and yields its API's URL."""
    from prefect.server.api.server import SubprocessASGIServer

    server = SubprocessASGIServer()
    # Two servers that create one database at the same time both fail.
    with FileLock(home / "start.lock"):
        server.start()
    assert server.server_process is not None
    # If we are killed, the pipe to this small process closes, and it then terminates the server.
    reaper_code = "import os, sys; sys.stdin.read() or os.kill(int(sys.argv[1]), 15)"
    reaper = subprocess.Popen(
        [sys.executable, "-S", "-c", reaper_code, str(server.server_process.pid)],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    try:
        yield server.api_url
    finally:
        server.stop()
        reaper.communicate(b"stopped")


def _flush() -> None:
    """Waits for Prefect to send its queued task states and logs, while the server still runs."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=10)
