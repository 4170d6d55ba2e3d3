"""The published tables, verdicts and pictures, made from the CSV files in docs/results/ alone.

In a page, a table stands between `<!-- results: NAME -->` and `<!-- end -->`.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from infocensor.report.figures import DRAWINGS
from infocensor.report.figures.frontier import at_equal_accuracy
from infocensor.report.page import check_claims, main_tables, verdict_rows
from infocensor.report.paper_tables import csv_bytes, metric_cell, row_name
from infocensor.support.plots import render
from infocensor.support.text import percent, text_table

FOLDER, PAGES = "docs/results", ("README.md", "docs/results.md")
STUDIES = ("table2", "table3", *(f"figure{number}" for number in range(5, 10)), "frontier")
_BLOCK = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

Data = dict[str, pd.DataFrame]


def read_results(root: Path) -> Data:
    paths = (root / FOLDER / f"{name}.csv" for name in ("summary", *STUDIES))
    found = {
        path.stem: pd.read_csv(path, dtype={"variant": str}) for path in paths if path.exists()
    }
    return {name: rows.fillna({"variant": ""}) for name, rows in found.items()}


def _by_method(table: pd.DataFrame, task: object) -> dict[str, dict[Any, Any]]:
    """The paper has no one attack, so its better one stands beside our best."""
    rows = table[table["task"] == task]
    rows = rows.assign(paper_attack=rows[["paper_basic", "paper_decensor"]].max(axis=1))
    return {row["method"]: row for row in rows.to_dict("records")}


def _cell(row: dict[Any, Any], column: str) -> str:
    return metric_cell(row, column) if row["status"] == "ok" or column == "accuracy" else "–"


def _name(row: dict[Any, Any]) -> str:
    return row_name(row) + ("" if row["status"] == "ok" else f", {row['status']}")


def _figures(row: dict[Any, Any], prefix: str = "") -> str:
    if row["status"] != "ok":
        return str(row["status"])
    pair = f"{percent(row[f'{prefix}accuracy'])} / {percent(row[f'{prefix}attack'])}"
    return pair + (
        "" if prefix or math.isnan(row["certified"]) else f" ({percent(row['certified'])})"
    )


def _headline(data: Data) -> str:
    rows = []
    for task in data["table1"]["task"].unique():
        by_method = _by_method(data["table1"], task)
        pairs = [_figures(by_method[method]) for method in ("standard", "infocensor", "tilted")]
        rows.append([task, *pairs, percent(by_method["standard"]["majority"])])
    header = ["Task", "Undefended", "InfoCensor", "Tilted", "Majority class"]
    return text_table(header, rows)


def _methods(data: Data) -> str:
    tasks = {task: _by_method(data["table1"], task) for task in data["table1"]["task"].unique()}
    rows = []
    for method, first in next(iter(tasks.values())).items():
        rows.append([method, *(_figures(found[method]) for found in tasks.values())])
        if not math.isnan(first["paper_attack"]):
            rows.append(
                ["… in the paper", *(_figures(t[method], "paper_") for t in tasks.values())]
            )
    baselines = {"majority class": "majority", "task label": "label_only", "raw input": "raw_input"}
    for label, column in baselines.items():
        rows.append([label, *(percent(found["standard"][column]) for found in tasks.values())])
    return text_table(["Method", *tasks], rows)


def _terms(data: Data) -> str:
    table = pd.concat([data["table2"], data["table3"]])
    rows = [
        [task, _name(row), *(_cell(row, name) for name in ("accuracy", "attack", "mi_prediction"))]
        for task in table["task"].unique()
        for method, row in _by_method(table, task).items()
        if method not in ("standard", "infocensor")
    ]
    return text_table(["Task", "Model", "Accuracy", "Attack", "I(ŷ;s)"], rows, labels=2)


def _frontier(data: Data) -> str:
    equal = at_equal_accuracy(data["frontier"])
    equal = equal.query("method not in ('limit', 'default') and bracketed")
    columns = ("accuracy", "leak", "certified")
    rows = [
        [row["task"], row["method"], *(percent(row[name]) for name in columns)]
        for row in equal.dropna(subset="leak").to_dict("records")
    ]
    return text_table(["Task", "Curve", "At accuracy", "Attack", "Certified"], rows, labels=2)


def _claims(data: Data) -> str:
    rows = []
    for verdict in (judged for judged in check_claims(data) if judged.findings):
        failed = [task for task, found in verdict.findings.items() if not found.holds]
        count = f"{len(verdict.findings) - len(failed)} of {len(verdict.findings)}"
        where = ", ".join(failed) if len(failed) < len(verdict.findings) else "all" * bool(failed)
        rows.append([verdict.claim.source, verdict.claim.statement, where, count])
    return text_table(["Source", "Claim", "Fails on", "Holds on"], rows, labels=3)


_TABLES: dict[str, Callable[[Data], str]] = {
    "headline": _headline,
    "methods": _methods,
    "terms": _terms,
    "frontier": _frontier,
    "claims": _claims,
}


def texts(root: Path) -> dict[str, bytes]:
    """Each page, and the files that follow from the others, by their paths, as they should be."""
    data = read_results(root)
    data |= main_tables(data["summary"])

    def filled(block: re.Match[str]) -> str:
        return f"{block[1]}\n{_TABLES[block[2]](data)}\n\n{block[3]}"

    pages = {page: _BLOCK.sub(filled, (root / page).read_text("utf-8")).encode() for page in PAGES}
    derived = {name: data[name] for name in ("table1", "table4")}
    derived["claims"] = verdict_rows(check_claims(data))
    return pages | {f"{FOLDER}/{name}.csv": csv_bytes(rows) for name, rows in derived.items()}


def pictures(root: Path) -> dict[str, bytes]:
    drawn = {name: rows for name, rows in read_results(root).items() if name in DRAWINGS}
    return {f"{FOLDER}/{name}.png": render(DRAWINGS[name].draw(drawn[name])) for name in drawn}
