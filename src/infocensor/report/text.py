"""Plain-text tables that read well in a terminal and as Markdown."""

import math
from collections.abc import Sequence


def percent(value: float | None, digits: int = 1) -> str:
    return "–" if value is None or math.isnan(value) else f"{100 * value:.{digits}f}"


def printable(text: object) -> str:
    """A user's text on one line, without control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in str(text))


def markdown_cell(text: object) -> str:
    return "".join(f"\\{c}" if c in "\\|<[`" else c for c in printable(text))


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the figures right."""
    lines = [[markdown_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * w if at < labels else "-" * (w - 1) + ":" for at, w in enumerate(widths)]

    def draw(cells: Sequence[str]) -> str:
        pairs = enumerate(zip(cells, widths, strict=True))
        return (
            f"| {' | '.join(c.ljust(w) if at < labels else c.rjust(w) for at, (c, w) in pairs)} |"
        )

    return "\n".join(map(draw, [lines[0], rule, *lines[1:]]))
