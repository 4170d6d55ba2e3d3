"""The report files of a run or study. They are built in memory, so a failure writes none."""

from pathlib import Path

import pandas as pd

from infocensor.jobs.ledger import Ledger
from infocensor.report.comparison import comparison_files, trial_rows
from infocensor.report.figures import DRAWINGS
from infocensor.report.figures.frontier import draw_tradeoff
from infocensor.report.paper_tables import (
    TABLE_OF_SPLIT,
    absent_table_files,
    csv_bytes,
    paper_tasks,
    table_files,
    table_frame,
)
from infocensor.report.summary import attacks_frame, limit_frame, summary_frame
from infocensor.support.files import json_bytes, write_files
from infocensor.support.plots import figure_files

_METRICS = [
    *("accuracy", "attack", "basic", "decensor", "strongest", "certified", "majority", "pooled"),
    *("chosen_low", "chosen_high"),
]
TABLE_NUMBERS = {"table2": 2, "table3": 3}


def report_files(ledger: Ledger) -> dict[str, bytes]:
    """Returns the tables, metrics and trade-off plot of a run or sweep, by file name."""
    summary, limits = summary_frame(ledger), limit_frame(ledger)
    files = {
        "summary.csv": csv_bytes(summary),
        "attacks.parquet": attacks_frame(ledger).to_parquet(index=False),
        "limit.csv": csv_bytes(limits),
        **figure_files("tradeoff", draw_tradeoff(summary, limits)),
        **comparison_files(ledger, summary),
    }
    if ledger.search:
        files["trials.csv"] = csv_bytes(trial_rows(ledger))
    for split, number in TABLE_OF_SPLIT.items():
        runs = summary[summary["split"] == split]
        if runs.empty:
            files |= absent_table_files(split, number)
        else:
            files |= table_files(table_frame(runs, number), number)
    # A file per model gives `dvc metrics show` a row per model.
    first_split = summary[summary["split"] == summary["split"].iloc[0]]
    for (task, method), runs in first_split[first_split["variant"] == ""].groupby(
        ["task", "method"]
    ):
        failures = runs.loc[runs["status"] != "ok", "status"]
        # A collapsed or diverged model leaks little, so only its accuracy is reported.
        metrics = runs[["accuracy"] if len(failures) else _METRICS].mean().dropna().round(4)
        status = {"status": failures.iloc[0] if len(failures) else "ok"}
        files[f"metrics/{task}-{method}.json"] = json_bytes(status | metrics.to_dict())
    return files


def write_report(ledger: Ledger, folder: Path) -> dict[str, bytes]:
    """Writes `report_files` into `folder`, and returns them."""
    files = report_files(ledger)
    write_files(folder, files)
    return files


def headline_table(ledger: Ledger, files: dict[str, bytes]) -> str:
    """Returns the Markdown table that is printed at the end of a run.

    It is Table 1, or Table 4 if only the `train` split was run. A run with none of the paper's
    tasks gets the comparison of methods instead.
    """
    if not any(entry.task in paper_tasks() for entry in ledger.entries):
        return files["comparison.md"].decode()
    number = min(TABLE_OF_SPLIT[split] for entry in ledger.entries for split in entry.splits)
    return files[f"table{number}.md"].decode()


def study_data(name: str, ledger: Ledger) -> pd.DataFrame:
    """Returns the data behind the named study's table or figure."""
    if name in TABLE_NUMBERS:
        return table_frame(summary_frame(ledger), TABLE_NUMBERS[name])
    return DRAWINGS[name].data(ledger)


def study_files(name: str, ledger: Ledger) -> dict[str, bytes]:
    """Returns the named study's table, or its figure and data, by file name."""
    data = study_data(name, ledger)
    if name in TABLE_NUMBERS:
        return table_files(data, TABLE_NUMBERS[name])
    return {f"{name}.csv": csv_bytes(data)} | figure_files(name, DRAWINGS[name].draw(data))
