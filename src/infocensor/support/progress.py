"""Progress and time left, on standard error."""

import sys
import threading
from typing import Any

from tqdm import tqdm

# The default lock is a named semaphore, which a killed worker would leave behind.
tqdm.set_lock(threading.RLock())


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(label: str, total: int, unit: str, *, shown: bool = True) -> "tqdm[Any]":
    """A bar on a terminal; in a log file, a line every half minute."""
    terminal = sys.stderr.isatty()
    line = "{desc}: {n_fmt}/{total_fmt} {unit}s, {elapsed} gone, {remaining} left\n"
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        disable=not shown,
        smoothing=0,
        miniters=1,
        mininterval=0.2 if terminal else 30,
        bar_format=None if terminal else line,
    )
