"""Plain text for a terminal: progress, and tables that also read well as Markdown."""

import math
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

# The default lock is a named semaphore, which a killed worker would leave behind.
tqdm.set_lock(threading.RLock())


def percent(value: float | None, digits: int = 1) -> str:
    """Formats a fraction as a percentage without the % sign, or as a dash if it is missing."""
    return "–" if value is None or math.isnan(value) else f"{100 * value:.{digits}f}"


def printable(text: object) -> str:
    """Returns a user's text on one line, without control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def markdown_cell(text: object) -> str:
    """Returns the text with anything that Markdown could take for markup escaped.

    An underscore inside a word is not markup, and is left alone.
    """
    markup = r"[\\|<\[`*~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|^ *[#>]|#$|^ *[-+](?= )"
    return re.sub(markup, lambda match: f"{match[0][:-1]}\\{match[0][-1]}", printable(text))


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """Returns a sort key that ignores case, and orders numbers in the name by their value."""
    parts = re.findall(r"\d{1,18}|\D+", name.casefold())
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts], name


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """Returns a Markdown table, with the first `labels` columns aligned left and the rest right."""
    from tabulate import tabulate  # Slow to import, and `encode` prints no table.

    head, *body = [[markdown_cell(cell) for cell in row] for row in (header, *rows)]
    alignments = ["left" if column < labels else "right" for column in range(len(head))]
    return tabulate(
        body, head, "pipe", disable_numparse=True, colalign=alignments if body else None
    )


def names_in(names: str | Sequence[str]) -> tuple[str, ...]:
    """Returns an argument that may be one name or several as a tuple of names."""
    return (names,) if isinstance(names, str) else tuple(names)


def say(message: str) -> None:
    """Prints a message to standard error without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def progress_bar(
    label: str, total: int, unit: str, *, done: int = 0, shown: bool = True
) -> "tqdm[Any]":
    """Returns a progress bar. Outside a terminal, it prints a line every half minute instead."""
    terminal = sys.stderr.isatty()
    line = "{desc}: {n_fmt}/{total_fmt} {unit}s, {elapsed} gone, {remaining} left{postfix}\n"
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


def counted(items: Iterable[T], label: str, unit: str) -> Iterable[T]:
    """Yields the items, and shows how many have passed once that has taken two seconds."""
    terminal = sys.stderr.isatty()
    return tqdm(
        items,
        desc=label,
        unit=unit,
        delay=2,
        mininterval=0.2 if terminal else 10,
        bar_format=None if terminal else "{desc}: {n_fmt} {unit}s, {elapsed} gone\n",
    )
