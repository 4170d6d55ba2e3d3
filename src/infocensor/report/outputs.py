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

# What `dvc metrics` shows of a model besides its attacks, which have a column for each split.
_METRICS = ["accuracy", "certified", "mi_prediction", "avg_spd"]
TABLE_NUMBERS = {"table2": 2, "table3": 3}


def report_files(ledger: Ledger) -> dict[str, bytes]:
    """Returns the tables and the trade-off plot of a run or sweep, by file name."""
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
    return files


def metrics_files(ledger: Ledger) -> dict[str, bytes]:
    """Returns each model's main metrics for DVC, as JSON, averaged over seeds.

    A file per model gives `dvc metrics show` a row per model. `dvc exp show` puts a file's name in
    each of its columns' headings, so the names have no suffix.
    """
    files = {}
    for (task, method), runs in summary_frame(ledger).groupby(["task", "method"]):
        failures = runs.loc[runs["status"] != "ok", "status"]
        # A useless model leaks little, so only its accuracy is reported.
        metrics = runs[_METRICS[:1] if len(failures) else _METRICS].mean().to_dict()
        if failures.empty:
            for split, rows in runs.groupby("split", sort=False):
                metrics[f"attack_{split}"] = rows["attack"].mean()
                metrics[f"pooled_{split}"] = rows["pooled"].mean()
        known = {name: round(value, 4) for name, value in metrics.items() if pd.notna(value)}
        status = failures.iloc[0] if len(failures) else "ok"
        files[f"{task}-{method}"] = json_bytes({"status": status} | known)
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
    numbers = {TABLE_OF_SPLIT[split] for entry in ledger.entries for split in entry.splits}
    table = files[f"table{min(numbers)}.md"].decode()
    if len(numbers) > 1:
        table += (
            "\nFor attacks on records that the encoder has never seen, read Table 4 in table4.md. "
            "Those are the attacks that a certificate bounds.\n"
        )
    return table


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
