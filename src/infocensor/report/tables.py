"""The paper's four tables as data, with its figures beside ours."""

import math
from importlib.resources import files
from typing import Any, NamedTuple

import pandas as pd

from infocensor.leakage.certificate import VACUOUS
from infocensor.models.task import TASKS
from infocensor.report.averages import FIGURES, average_seeds
from infocensor.support.text import percent

TABLE_OF_SPLIT = {"whole": 1, "train": 4}
TITLES = {
    1: "the attacker knows part of all rows, and is scored on the rest",
    2: "each information term alone",
    3: "one model that hides all of a dataset's attributes",
    4: "the attacker knows part of the training rows, and is scored on the test rows",
}
HEADINGS = (
    "Method",
    *("Accuracy", "Basic", "De-censoring", "Best attack", "Certified", "I(ŷ;s)", "Avg SPD"),
)
_PAPER_FIGURES = ["accuracy", "basic", "decensor", "mi_prediction", "avg_spd"]
_ROW_NAMES = {"only_izs": "only I(z;s)", "only_iys": "only I(ŷ;s)", "multi": "all attributes"}
_COMMITTEE = (
    "the class comes from a committee of cross-fitted classifiers, which is larger and often "
    "stronger than the other methods' one network."
)
_NO_TARGET = (
    "There is no target: Accuracy is the share of a test row's ten nearest neighbours that are "
    "kept. A row with no certified figure is measured only."
)


class Section(NamedTuple):
    """One task's part of a table, as text."""

    title: str
    rows: list[list[str]]
    note: str


def paper_results() -> pd.DataFrame:
    """The figures that Zheng and Li (2022) report, as fractions."""
    with (files("infocensor.report") / "paper_results.csv").open("rb") as file:
        return pd.read_csv(file)


def table_frame(summary: pd.DataFrame, number: int) -> pd.DataFrame:
    """Means over seeds. The paper's figures stand only beside those from its own datasets."""
    paper = paper_results()
    # Tables 2 and 3 repeat rows of Table 1 for comparison.
    paper = paper[paper["table"].isin({number, 4 if number == 4 else 1})]
    theirs = paper.set_index(["task", "method"])[_PAPER_FIGURES].add_prefix("paper_")
    table = average_seeds(summary).join(theirs, on=["task", "method"])
    table.loc[~table["published_data"], theirs.columns] = math.nan
    return table


def _number(column: str, value: float) -> str:
    if column in ("mi_prediction", "avg_spd") and not math.isnan(value):
        return f"{value:.3f}" if value >= 0.001 else f"{value:.0e}".replace("e-0", "e-")
    return "vacuous" if column == "certified" and value >= VACUOUS else percent(value)


def figure_cell(row: dict[Any, Any], column: str) -> str:
    if column == "certified" and not math.isnan(row["refuted_certificate"]):
        return "REFUTED"
    text, half = _number(column, row[column]), row[f"{column}_high"] - row[column]
    if row["seeds"] > 1 and text != "vacuous" and not math.isnan(half):
        text += f" ± {_number(column, half)}"
    theirs = row.get(f"paper_{column}", math.nan)
    return text if math.isnan(theirs) else f"{text} ({_number(column, theirs)})"


def row_name(row: dict[Any, Any]) -> str:
    return f"{_ROW_NAMES.get(row['method'], row['method'])} {row['variant']}".strip()


def _row(row: dict[Any, Any]) -> list[str]:
    name = row_name(row)
    if row["status"] == "ok":
        return [name, *(figure_cell(row, column) for column in FIGURES)]
    seeds = f" in {row['failed_seeds']} of {row['seeds']} seeds" if row["seeds"] > 1 else ""
    blanks = ["–"] * (len(FIGURES) - 2)
    return [name, percent(row["accuracy"]), f"{row['status'].upper()}{seeds}", *blanks]


def _section(task: object, rows: pd.DataFrame) -> Section:
    mean = rows[["majority", "label_only", "raw_input", "task_majority"]].mean()
    sizes = " or ".join(f"{size:,}" for size in rows["data_rows"].unique())
    borrowed_name = task in set(paper_results()["task"]) and not rows["published_data"].all()
    errors = [
        f" ERROR: an attack on new records beat the certificate of {method}, which is withdrawn. "
        "Check that the test rows are independent, and took no part in training."
        for method in rows.loc[rows["refuted_certificate"].notna(), "method"]
    ]
    # A `prediction` of 0.2.0 had no folds: it was the standard model's own.
    voted = (rows["method"] == "tilted") | rows["recipe"].str.contains("folds=")
    stronger = f" {' and '.join(rows['method'][voted].unique())}: {_COMMITTEE}" * int(voted.any())
    floor = f"from the task label alone {percent(mean['label_only'])}, "
    use = f"Task: majority class {percent(mean['task_majority'])}."
    if not TASKS[rows["keeps"].iloc[0]].predicts:
        floor, use = "", _NO_TARGET
    return Section(
        f"{task} ({sizes} rows{', NOT the published dataset' if borrowed_name else ''})",
        [_row(row) for row in rows.to_dict("records")],
        f"Attribute: majority class {percent(mean['majority'])}, {floor}from the raw input "
        f"{percent(mean['raw_input'])}. {use}{stronger}{''.join(errors)}",
    )


def sections(table: pd.DataFrame) -> list[Section]:
    return [_section(task, rows) for task, rows in table.groupby("task", sort=False)]


def preamble(table: pd.DataFrame) -> str:
    seeds = table["seeds"].max()
    repeats = "one seed" if seeds == 1 else f"mean of {seeds} seeds ± its 95% interval"
    return (
        f"Profile {table['profile'].iloc[0]}, {repeats}. "
        "Accuracies are in percent, and the paper's figures in brackets.\n"
        "Basic and De-censoring are the paper's: the best of its settings on the scored rows.\n"
        "Best attack is chosen among all attackers on validation rows, if any, and scored once.\n"
        "The certificate covers new records only, not the training rows. Where it is empty, no "
        "bound applies, which does not mean safe."
    )
