"""Plain text for a terminal: progress, and tables that also read well as Markdown."""

import math
import re
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

# The default lock is a named semaphore, which a killed worker would leave behind.
tqdm.set_lock(threading.RLock())


def percent(value: float | None, digits: int = 1) -> str:
    return "–" if value is None or math.isnan(value) else f"{100 * value:.{digits}f}"


def printable(text: object) -> str:
    """A user's text on one line, without control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def markdown_cell(text: object) -> str:
    """Escapes whatever could be markup. An underscore inside a word cannot."""
    markup = r"[\\|<\[`*~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|^ *[#>]|#$|^ *[-+](?= )"
    return re.sub(markup, lambda found: f"{found[0][:-1]}\\{found[0][-1]}", printable(text))


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A key for sorting: alphabetical whatever the case, with numbers in order of size."""
    parts = re.findall(r"\d{1,18}|\D+", name.casefold())
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts], name


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the figures right."""
    from tabulate import tabulate  # Slow to import, and `encode` prints no table.

    head, *body = [[markdown_cell(cell) for cell in row] for row in (header, *rows)]
    sides = ["left" if at < labels else "right" for at in range(len(head))]
    return tabulate(body, head, "pipe", disable_numparse=True, colalign=sides if body else None)


def names_in(given: str | Sequence[str]) -> tuple[str, ...]:
    """For an argument that takes one name or several."""
    return (given,) if isinstance(given, str) else tuple(given)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(
    label: str, total: int, unit: str, *, done: int = 0, shown: bool = True
) -> "tqdm[Any]":
    """A bar on a terminal; in a log file, a line every half minute."""
    terminal = sys.stderr.isatty()
    line = "{desc}: {n_fmt}/{total_fmt} {unit}s, {elapsed} gone, {remaining} left\n"
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        disable=not shown,
        smoothing=0,
        miniters=1,
        mininterval=0.2 if terminal else 30,
        bar_format=None if terminal else line,
    )
