"""A table as CSV, Markdown and LaTeX."""

import pandas as pd
from tabulate import tabulate

from infocensor.report.key import table_key
from infocensor.report.tables import HEADINGS, TITLES, preamble, sections
from infocensor.support.text import text_table
from infocensor.tables.writer import inert_text

FORMAT_VERSION = 1
# tabulate escapes the rest.
_LATEX = str.maketrans({"|": "$|$", "±": r"$\pm$", "–": "--", "ŷ": r"$\hat{y}$"})


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Class names come from users' data, so no text is left for a spreadsheet to run."""
    safe = frame.assign(format_version=FORMAT_VERSION)
    for column in safe.select_dtypes(exclude=["number", "bool"]).columns:
        safe[column] = inert_text(safe[column].dropna())
    return safe.to_csv(index=False, float_format="%.6g", lineterminator="\n").encode()


def _markdown(table: pd.DataFrame, number: int) -> str:
    parts = [f"# Table {number}: {TITLES[number]}", preamble(table)]
    for title, rows, note in sections(table):
        parts += [f"## {title}", text_table(HEADINGS, rows), note]
    return "\n\n".join(filter(None, [*parts, table_key(table)])) + "\n"


def _latex(table: pd.DataFrame, number: int) -> str:
    """A bare tabular, to `\\input` in a table environment. It needs no package."""
    comments = [f"Table {number}: {TITLES[number]}.", *preamble(table).splitlines()]
    lines = [f"% {comment.replace('±', '+-')}" for comment in comments]
    rows = [
        ["" if at else part.title, *row]
        for part in sections(table)
        for at, row in enumerate(part.rows)
    ]
    sides = ["left", "left", *["right"] * (len(HEADINGS) - 1)]
    body = tabulate(rows, ["Task", *HEADINGS], "latex", disable_numparse=True, colalign=sides)
    return "\n".join([*lines, body.translate(_LATEX), ""])


def table_files(table: pd.DataFrame, number: int) -> dict[str, bytes]:
    return {
        f"table{number}.csv": csv_bytes(table),
        f"table{number}.md": _markdown(table, number).encode(),
        f"table{number}.tex": _latex(table, number).encode(),
    }


def absent_table_files(split: str, number: int) -> dict[str, bytes]:
    """DVC expects Tables 1 and 4 whichever splits ran."""
    sentence = f"The `{split}` split was not run.\n"
    return {
        f"table{number}.csv": csv_bytes(pd.DataFrame(columns=["task", "method"])),
        f"table{number}.md": sentence.encode(),
        f"table{number}.tex": f"% {sentence}".encode(),
    }
