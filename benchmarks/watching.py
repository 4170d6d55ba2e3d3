"""Running a command, and watching the time and memory that all its processes take."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

MARK = "WATCHED_BY"


class Usage(NamedTuple):
    status: int
    seconds: float
    # Of all its processes together, with shared pages counted once where the system can tell.
    peak_mb: float
    # The processor time of the pipeline's workers.
    worker_seconds: float


def watched(command: Sequence[str], pause: float = 1.0, *, memory: bool = True) -> Usage:
    """Reading the `memory` of a pipeline's processes takes a twentieth of a core."""
    # By their environment, which also finds one whose parent has ended.
    mark = {MARK: str(os.getpid())}
    start, process = time.perf_counter(), psutil.Popen(command, env=os.environ | mark)
    peak, workers = 0, dict[int, float]()
    while True:
        held = 0
        for member in psutil.process_iter(["environ"]):
            if (member.info["environ"] or {}).get(MARK) != mark[MARK]:
                continue
            with suppress(psutil.Error):
                if memory:
                    sizes = member.memory_full_info()
                    held += getattr(sizes, "pss", sizes.rss)
                if "forkserver" in " ".join((member.parent() or process).cmdline()):
                    workers[member.pid] = sum(member.cpu_times()[:2])
        peak = max(peak, held)
        with suppress(psutil.TimeoutExpired):
            status = process.wait(pause) or 0
            return Usage(status, time.perf_counter() - start, peak / 2**20, sum(workers.values()))
