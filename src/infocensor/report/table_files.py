"""A table as CSV, Markdown and LaTeX."""

import pandas as pd

from infocensor.report.tables import HEADINGS, TITLES, preamble, sections
from infocensor.report.text import text_table
from infocensor.tables.writer import inert_text

FORMAT_VERSION = 1
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "–": "--", "ŷ": r"$\hat{y}$"}
)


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
    return "\n\n".join(parts) + "\n"


def _latex(table: pd.DataFrame, number: int) -> str:
    """A bare tabular, to `\\input` in a table environment. It needs no package."""

    def line(cells: list[str] | tuple[str, ...]) -> str:
        return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

    comments = [f"Table {number}: {TITLES[number]}.", *preamble(table).splitlines()]
    lines = [f"% {comment.replace('±', '+-')}" for comment in comments]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(HEADINGS) - 1)}}}", r"\hline", line(HEADINGS)]
    for title, rows, _ in sections(table):
        heading = rf"\multicolumn{{{len(HEADINGS)}}}{{l}}{{\textbf{{{title.translate(_LATEX)}}}}}"
        lines += [r"\hline", heading + r" \\", *map(line, rows)]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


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
