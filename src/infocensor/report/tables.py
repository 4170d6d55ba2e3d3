"""The paper's Tables 1 and 4, with its figures beside ours."""

import math
from importlib.resources import files
from typing import Any

import pandas as pd

from infocensor.certificate import VACUOUS
from infocensor.report.text import percent, text_table

TABLE_OF_SPLIT = {"whole": 1, "train": 4}
_SPLIT_TEXT = {
    "whole": "the attacker knows part of all rows, and is scored on the rest",
    "train": "the attacker knows part of the training rows, and is scored on the test rows",
}
_HEADINGS = {
    "accuracy": "Accuracy",
    "basic": "Basic",
    "decensor": "De-censoring",
    "strongest": "Strongest",
    "certified": "Certified",
    "mi_prediction": "I(ŷ;s)",
    "avg_spd": "Avg SPD",
}


def paper_results() -> pd.DataFrame:
    """The figures that Zheng and Li (2022) report, as fractions."""
    with (files("infocensor.report") / "paper_results.csv").open("rb") as file:
        return pd.read_csv(file)


def _figure(column: str, value: float) -> str:
    if column in ("mi_prediction", "avg_spd") and not math.isnan(value):
        return f"{value:.3f}" if value >= 0.001 else f"{value:.0e}".replace("e-0", "e-")
    return "vacuous" if column == "certified" and value >= VACUOUS else percent(value)


def _row(runs: pd.DataFrame, paper: dict[Any, Any]) -> list[str]:
    name = f"{runs['method'].iloc[0]} {runs['variant'].iloc[0]}".strip()
    failed = runs[runs["status"] != "ok"]
    if len(failed):
        # A broken model leaks little, and must not be read as a good defence.
        seeds = f" in {len(failed)} of {len(runs)} seeds" if len(runs) > 1 else ""
        cells = [name, _figure("accuracy", runs["accuracy"].mean(skipna=False))]
        return [*cells, f"{failed['status'].iloc[0].upper()}{seeds}", *["–"] * (len(_HEADINGS) - 2)]
    cells = [name]
    for column in _HEADINGS:
        theirs = paper.get(column, math.nan)
        beside = "" if math.isnan(theirs) else f" ({_figure(column, theirs)})"
        cells.append(_figure(column, runs[column].mean()) + beside)
    return cells


def _task_section(task: object, runs: pd.DataFrame, paper: pd.DataFrame) -> str:
    published = bool(runs["published_data"].all())
    theirs = paper[paper["task"] == task].set_index("method")
    rows = [
        _row(group, dict(theirs.loc[str(method)]) if published and method in theirs.index else {})
        for (method, _), group in runs.groupby(["method", "variant"], sort=False)
    ]
    mean = runs[["majority", "label_only", "raw_input", "task_majority"]].mean()
    sizes = " or ".join(f"{size:,}" for size in runs["data_rows"].unique())
    source = "" if published or theirs.empty else ", NOT the published dataset"
    return (
        f"## {task} ({sizes} rows{source})\n\n"
        f"{text_table(['Method', *_HEADINGS.values()], rows)}\n\n"
        f"Attribute: majority class {percent(mean['majority'])}, from the task label alone "
        f"{percent(mean['label_only'])}, from the raw input {percent(mean['raw_input'])}. "
        f"Task: majority class {percent(mean['task_majority'])}.\n"
    )


def results_table(summary: pd.DataFrame, split: str) -> str:
    runs, paper = summary[summary["split"] == split], paper_results()
    paper = paper[paper["table"] == TABLE_OF_SPLIT[split]]
    seeds = runs["seed"].nunique()
    repeats = "one seed" if seeds == 1 else f"mean of {seeds} seeds"
    heading = (
        f"# Table {TABLE_OF_SPLIT[split]}: {_SPLIT_TEXT[split]}\n\n"
        f"Profile `{runs['profile'].iloc[0]}`, {repeats}. "
        "Accuracies are in percent, and the paper's figures in brackets.\n"
        "The certificate covers new records only, not the training rows.\n"
    )
    sections = [
        _task_section(task, group, paper) for task, group in runs.groupby("task", sort=False)
    ]
    return "\n".join([heading, *sections])
