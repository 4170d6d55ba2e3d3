"""One process that runs all the stages of a `dvc repro`, so that each need not start anew.

It imports once, and keeps its workers, which go on training between stages. The first stage starts
it, and it shares that stage's output. It ends with DVC, or with a stage that fails or is killed.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from infocensor.pipelines.forking import preload_workers
from infocensor.pipelines.held import holding
from infocensor.pipelines.warm_process import OUTDATED, code_changed_since
from infocensor.support.errors import JobsFailedError
from infocensor.support.files import write_text
from infocensor.support.fingerprints import content_hash

# DVC sets it for a stage's command.
STAGE = "DVC_STAGE"
# A caller of DVC's Python API may live on. So may its next stage be this far away.
IDLE_SECONDS = 30

Command = Callable[[Sequence[str]], object]


def _start(pointer: Path, dvc: psutil.Process, environment: dict[str, str]) -> None:
    # Only we can enter this folder. A project's own path may be too long for a socket.
    address = Path(tempfile.mkdtemp(prefix="infocensor-"), "stages")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        own = [listener.fileno(), dvc.pid, pointer]
        command = [sys.executable, "-P", "-m", "infocensor", "warm", *map(str, own)]
        subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()])
    write_text(pointer, str(address))


def _ask(pointer: Path, arguments: Sequence[str]) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(pointer.read_text())
        connection.sendall(json.dumps(arguments).encode() + b"\n")
        try:
            return connection.recv(64).decode()
        except KeyboardInterrupt:
            connection.shutdown(socket.SHUT_WR)
            return connection.recv(64).decode()


def run_warm(state: Path, arguments: Sequence[str]) -> int | None:
    """The stage's exit status, or None if the caller must run it."""
    if STAGE not in os.environ:
        return None
    environment = {name: value for name, value in os.environ.items() if name not in (STAGE, "_")}
    try:
        dvc = next(own for own in psutil.Process().parents() if STAGE not in own.environ())
        run = [dvc.pid, dvc.create_time(), sys.executable, str(Path.cwd()), environment]
        pointer = state / "warm" / content_hash(run)[:16]
        if not pointer.exists():
            _start(pointer, dvc, environment)
        answer = _ask(pointer, arguments)
    except (StopIteration, psutil.Error, OSError):
        return None
    if not answer:
        raise JobsFailedError("The stage's process died, perhaps for lack of memory. Run again.")
    return None if answer == OUTDATED else int(answer)


def _status(command: Command, arguments: Sequence[str], connection: socket.socket) -> int:
    """Runs a stage, and interrupts it if its client is interrupted or killed."""
    done = threading.Event()

    def watch() -> None:
        with suppress(OSError):
            connection.recv(1)
        if not done.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        command(arguments)
    except SystemExit as ended:
        return int(ended.code or 0)
    finally:
        done.set()
        sys.stdout.flush()
    return 0


def serve(command: Command, descriptor: int, dvc_id: int, pointer: Path) -> None:
    started = idle_since = time.time()
    # Ctrl-C reaches the stage's client too, and is heeded once, through it.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    dvc, listener = psutil.Process(dvc_id), socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    listener.settimeout(0.05)
    preload_workers()
    with holding(), suppress(psutil.NoSuchProcess, ConnectionError, KeyboardInterrupt), listener:
        try:
            while dvc.status() != psutil.STATUS_ZOMBIE and time.time() - idle_since < IDLE_SECONDS:
                try:
                    connection, _ = listener.accept()
                except TimeoutError:
                    continue
                with connection, connection.makefile() as lines:
                    arguments, stale = json.loads(lines.readline()), code_changed_since(started)
                    answer = OUTDATED if stale else str(_status(command, arguments, connection))
                    connection.sendall(answer.encode())
                if answer != "0":
                    return
                idle_since = time.time()
        finally:
            pointer.unlink(missing_ok=True)
            shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
