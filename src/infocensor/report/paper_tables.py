"""The paper's Tables 1 to 4 with our results beside its own, as CSV, Markdown and LaTeX."""

import math
from collections.abc import Collection, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import pandas as pd
from tabulate import LATEX_ESCAPE_RULES

from infocensor.leakage.certificate import VACUOUS
from infocensor.models.task import TASKS
from infocensor.report.summary import FIGURES, POOLED, TALLIES, average_seeds
from infocensor.support.text import markdown_cell, percent, text_table
from infocensor.tables.writer import inert_text

# The legends that explain methods' and metrics' names, under tables and in MLflow.
METHOD_KEY = {
    "standard": "no defence",
    "adversarial": "trained against an attacker",
    "tiprdc": "TIPRDC, which also keeps what it can of the input",
    "vae": "a variational encoder that adds noise",
    "infocensor": "the paper's method, which sends a noisy vector",
    "tilted": "sends only a class, chosen to leak little",
    "prediction": "sends only the predicted class, with no defence",
    "noise": "the standard vector plus noise",
    "leace": "the standard vector after linear erasure",
    "geometry": "a learned map that keeps an embedding's neighbours",
    "selective": "sends a centroid for the rows that leak most",
    "centroid": "sends one of a few centroids",
    "personal": "applies a secret rotation to each person's embeddings",
}
METRIC_KEY = {
    "accuracy": "of the task, on the test rows",
    "attack": "the higher of `attack_whole` and `attack_train`. Lower is better, and `majority` is "
    "what an attacker gets with no release",
    "attack_…": "the headline attack, chosen on validation rows and scored once. Lower is better",
    "pooled_…, certified_pooled": "from all of a person's records, if the dataset has a group",
    "exposure_…": "the attack's true minus false positive rate on one class, at 1% false positives",
    "basic_…, decensor_…": "the paper's two attacks, each at the best of its settings",
    "majority_…": "the majority-class baseline, which any attacker can reach",
    "…_whole, …_train": "the attacker knows part of all rows, or only of the training rows",
    "certified": "a bound on any attack on a new record. It is empty where no bound applies, as "
    "for a vector without noise, and that does not mean safe",
}

STATUS_KEY = {
    "collapsed": "the model gives nearly all rows the same answer",
    "diverged": "the model's loss is not finite",
    "uninformative": "within its 95% interval, the model is no better than the majority class",
}

TABLE_OF_SPLIT = {"whole": 1, "train": 4}
TITLES = {
    1: "the attacker knows part of all rows, and is scored on the rest",
    2: "each information term alone",
    3: "one model that hides all of a dataset's attributes",
    4: "the attacker knows part of the training rows, and is scored on the test rows",
}
_HEADINGS = {
    "accuracy": "Accuracy",
    "basic": "Basic",
    "decensor": "De-censoring",
    "attack": "Best attack",
    "certified": "Certified",
    "mi_prediction": "I(ŷ;s)",
    "avg_spd": "Avg SPD",
    "pooled": "Attack on a person",
    "certified_pooled": "Certified for a person",
}
_PAPER_METRICS = ["accuracy", "basic", "decensor", "mi_prediction", "avg_spd"]
_ROW_NAMES = {"only_izs": "only I(z;s)", "only_iys": "only I(ŷ;s)", "multi": "all attributes"}
_ENSEMBLE_NOTE = (
    "the class comes from a cross-fitted ensemble of classifiers, which is larger and often "
    "stronger than the other methods' one network."
)
_NO_TARGET_NOTE = (
    "There is no target: Accuracy is the share of a test row's ten nearest neighbours that are "
    "kept. A method with no certificate is evaluated by attacks only."
)

FORMAT_VERSION = 1
_LATEX = str.maketrans(
    LATEX_ESCAPE_RULES | {"|": "$|$", "±": r"$\pm$", "–": "--", "ŷ": r"$\hat{y}$", "[": "{[}"}
)


def table_key(table: pd.DataFrame) -> str:
    """Returns the legend for the methods that appear in the table."""
    present = set(table["method"])
    return " ".join(f"{name}: {text}." for name, text in METHOD_KEY.items() if name in present)


class Section(NamedTuple):
    """One task's part of a table, as text."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str


def paper_results() -> pd.DataFrame:
    """Returns the results that Zheng and Li (2022) report, with accuracies as fractions."""
    with (files("infocensor.report") / "paper_results.csv").open("rb") as file:
        return pd.read_csv(file)


@cache
def paper_tasks() -> frozenset[str]:
    """Returns the names of the tasks that the paper reports on."""
    return frozenset(paper_results()["task"])


def table_frame(summary: pd.DataFrame, number: int) -> pd.DataFrame:
    """Returns Table `number`: our means over seeds, and the paper's results as `paper_*` columns.

    The paper's results are left empty in rows that are not from its own datasets.
    """
    paper = paper_results()
    # Tables 2 and 3 repeat rows of Table 1 for comparison.
    paper = paper[paper["table"].isin({number, 4 if number == 4 else 1})]
    published = paper.set_index(["task", "method"])[_PAPER_METRICS].add_prefix("paper_")
    table = average_seeds(summary).join(published, on=["task", "method"])
    table.loc[~table["published_data"], published.columns] = math.nan
    return table


def _format_metric(column: str, value: float) -> str:
    """Formats a fairness metric as a decimal, and an accuracy or certificate in percent."""
    if column in ("mi_prediction", "avg_spd") and not math.isnan(value):
        return f"{value:.3f}" if value >= 0.001 else f"{value:.0e}".replace("e-0", "e-")
    return "vacuous" if column.startswith("certified") and value >= VACUOUS else percent(value)


def is_unclear(row: dict[Any, Any], column: str) -> bool:
    """Returns whether an attack's confidence interval is too wide to conclude anything.

    That is when it covers both the majority-class baseline and the attack on the raw input.
    """
    if column not in ("basic", "decensor", "attack", "pooled"):
        return False
    baseline = row["pooled_majority" if column == "pooled" else "majority"]
    return bool(
        row[f"{column}_low"] <= baseline
        and row[f"{column}_high"] >= max(baseline, row["raw_input"])
    )


def no_leak_notice(rows: pd.DataFrame) -> str:
    """Returns a warning if even one task's raw input shows no significant leak, and else ""."""
    if not rows["raw_input_low"].mean() <= rows["majority"].mean():
        return ""
    raw = metric_cell(rows.iloc[0].to_dict(), "raw_input")
    return (
        f"Even the raw input shows no clear leak ({raw} "
        f"against a majority-class baseline of {percent(rows['majority'].mean())}), so no method "
        "can be judged here. Use data from more people, or a stronger attacker."
    )


def metric_cell(row: dict[Any, Any], column: str) -> str:
    """Formats a metric as a table cell: its value ± its interval, and the paper's in brackets.

    An inconclusive attack is shown as a range with a question mark, and a certificate that an
    attack beat as REFUTED.
    """
    if column.startswith("certified") and not math.isnan(row["refuted_certificate"]):
        return "REFUTED"
    text, half = _format_metric(column, row[column]), row[f"{column}_high"] - row[column]
    if is_unclear(row, column):
        ends = (min(max(row[f"{column}_{end}"], 0), 1) for end in ("low", "high"))
        text = "–".join(percent(end, 0) for end in ends) + "?"
    elif text != "vacuous" and not math.isnan(half):
        text += f" ± {_format_metric(column, max(half, row[column] - row[f'{column}_low']))}"
    published = row.get(f"paper_{column}", math.nan)
    return text if math.isnan(published) else f"{text} ({_format_metric(column, published)})"


def row_name(row: dict[Any, Any]) -> str:
    """Returns a model's label in a table: its method, and its variant if it has one."""
    return f"{_ROW_NAMES.get(row['method'], row['method'])} {row['variant']}".strip()


def _row(row: dict[Any, Any], columns: tuple[str, ...]) -> list[str]:
    """Returns a model's cells. A model that is not `ok` shows only its accuracy and status."""
    name = row_name(row)
    if row["status"] == "ok":
        return [name, *(metric_cell(row, column) for column in columns)]
    runs = row["seeds"] * max(1, row["folds"])
    unit = "runs" if row["folds"] else "seeds"
    how_often = f" in {row['failed_seeds']} of {runs} {unit}" if runs > 1 else ""
    blanks = ["–"] * (len(columns) - 2)
    return [name, percent(row["accuracy"]), f"{row['status'].upper()}{how_often}", *blanks]


def _person_level_notes(first: dict[Any, Any]) -> str:
    """Returns a task's notes on data with several records per person, from any of its rows."""
    notes = {
        "too_few_people": " There is no headline attack: {}.",
        "undeclared": " There is no certificate, and the attacks may be too high. {}",
    }
    text = "".join(
        note.format(first[key]) for key, note in notes.items() if pd.notna(first.get(key))
    )
    if pd.notna(first.get("pooled_records")):
        text += (
            f" A person is attacked on all their records, up to {first['pooled_records']:,.0f}, "
            f"where the majority-class baseline is {percent(first['pooled_majority'])}. The other "
            "metrics are for one record, and say nothing about several."
        )
    return text


def _section(task: object, rows: pd.DataFrame, columns: tuple[str, ...]) -> Section:
    """Formats one task's rows, with a note on its baselines and on any refuted certificate."""
    mean = rows[["majority", "label_only", "raw_input", "task_majority"]].mean()
    records = rows.to_dict("records")
    sizes = " or ".join(f"{size:,}" for size in rows["data_rows"].unique())
    differs_from_paper = task in paper_tasks() and not rows["published_data"].all()
    errors = [
        f" ERROR: an attack on new records beat the certificate of {method}, which is withdrawn. "
        "Check that the test rows are independent, and took no part in training."
        for method in rows.loc[rows["refuted_certificate"].notna(), "method"]
    ]
    # In results from version 0.2.0, `prediction` has no folds: it used the standard model.
    is_ensemble = (rows["method"] == "tilted") | rows["recipe"].str.contains("folds=")
    ensemble_note = ""
    if is_ensemble.any():
        ensemble_note = f" {' and '.join(rows['method'][is_ensemble].unique())}: {_ENSEMBLE_NOTE}"
    label_note = f", one that knows the task's label gets {percent(mean['label_only'])}"
    task_note = f"On the task, guessing the majority class gets {percent(mean['task_majority'])}."
    if not TASKS[rows["keeps"].iloc[0]].predicts:
        label_note, task_note = "", _NO_TARGET_NOTE
    return Section(
        f"{task} ({sizes} rows{', NOT the published dataset' if differs_from_paper else ''})",
        ["Method", *(_HEADINGS[column] for column in columns)],
        [_row(row, columns) for row in records],
        f"For comparison, an attacker that guesses the majority class gets "
        f"{percent(mean['majority'])}{label_note}, and one with the raw input gets "
        f"{percent(mean['raw_input'])}. {task_note}{_person_level_notes(records[0])}"
        f"{ensemble_note}{''.join(errors)}",
    )


def sections(table: pd.DataFrame) -> list[Section]:
    """Returns the table as text, in one section per task."""
    pooled = "pooled_records" in table and table["pooled_records"].notna().any()
    columns = (*FIGURES, *(POOLED if pooled else ()))
    return [_section(task, rows, columns) for task, rows in table.groupby("task", sort=False)]


def preamble(table: pd.DataFrame) -> str:
    """Returns the text above a table: any warnings, and how to read its cells."""
    seeds, folds = table["seeds"].max(), table["folds"].max()
    repeats = "one seed" if seeds == 1 else f"mean of {seeds} seeds"
    if folds > 1:
        repeats += f" over {folds} folds"
    paper_note = ""
    if table["paper_accuracy"].notna().any():
        paper_note = ", and the paper's results are in brackets"
    notices = ((task, no_leak_notice(rows)) for task, rows in table.groupby("task", sort=False))
    return "".join(f"{task}: {notice}\n" for task, notice in notices if notice) + (
        f"Profile {table['profile'].iloc[0]}, {repeats} ± its 95% interval. "
        f"Accuracies are in percent{paper_note}.\n"
        "For Accuracy, higher is better. For every other column, lower is better."
    )


def column_key(table: pd.DataFrame) -> dict[str, str]:
    """Returns an explanation of each column, and of the marks that appear in this table."""
    key = {
        "Accuracy": "how often the server gets the task right, on the test rows.",
        "Basic, De-censoring": "how often the paper's two attacks get the attribute right. As in "
        "the paper, each is the best of its settings on the very rows that score it.",
        "Best attack": "the one attacker, of all that we run, that does best on validation rows. "
        "It is then scored once, so it can be below Basic, which is picked with hindsight. An "
        "attack below the majority class has found nothing, and the gap is its own error.",
        "Certified": "an upper bound on any attack's accuracy on new records. Training rows are "
        "not covered. Where it is empty or vacuous, no bound applies, which does not mean safe.",
        "I(ŷ;s), Avg SPD": "how much the predictions depend on the attribute, as mutual "
        "information and as the mean statistical parity difference. Zero is fair.",
    }
    if any(
        is_unclear(row, column)
        for row in table.to_dict("records")
        for column in (*FIGURES, "pooled")
    ):
        key["A range with a ?"] = (
            "inconclusive, as it covers both the majority-class baseline and the attack on the "
            "raw input."
        )
    for status in table["status"].unique():
        if status in STATUS_KEY:
            reason = "Its attacks are left out, since a useless model leaks little."
            key[status.upper()] = f"{STATUS_KEY[status]}. {reason}"
    return key


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """Returns the frame as CSV, with a format version and without the per-person tallies.

    Class names come from users' data, so text that a spreadsheet would run as a formula is escaped.
    """
    safe = frame.drop(columns=list(TALLIES.values()), errors="ignore").assign(
        format_version=FORMAT_VERSION
    )
    for column in safe.select_dtypes(exclude=["number", "bool"]).columns:
        safe[column] = inert_text(safe[column].dropna())
    return safe.to_csv(index=False, float_format="%.6g", lineterminator="\n").encode()


def _markdown(table: pd.DataFrame, number: int) -> str:
    parts = [f"# Table {number}: {TITLES[number]}", preamble(table)]
    for title, headings, rows, note in sections(table):
        parts += [f"## {title}", text_table(headings, rows), markdown_cell(note)]
    parts.append("\n".join(f"- {name}: {text}" for name, text in column_key(table).items()))
    return "\n\n".join(filter(None, [*parts, table_key(table)])) + "\n"


def latex_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    labels: int,
    bold: Collection[tuple[int, int]] = (),
    rule_before: int | None = None,
) -> str:
    """Returns a bare booktabs tabular, to `\\input` in a table environment.

    The first `labels` columns are text, and aligned left. `bold` holds the (row, column) of each
    bold cell, and `rule_before` is a row that gets a horizontal rule above it.
    """

    def line(at: int, cells: Sequence[str]) -> str:
        texts = [cell.translate(_LATEX) for cell in cells]
        marked = (f"\\textbf{{{t}}}" if (at, c) in bold else t for c, t in enumerate(texts))
        rule = "\\midrule\n" if at in (0, rule_before) else ""
        return rule + " & ".join(marked) + " \\\\"

    start = f"\\begin{{tabular}}{{@{{}}{'l' * labels}{'r' * (len(headings) - labels)}@{{}}}}"
    lines = [line(at, cells) for at, cells in enumerate([headings, *rows], -1)]
    return "\n".join([start, "\\toprule", *lines, "\\bottomrule", "\\end{tabular}", ""])


def _latex(table: pd.DataFrame, number: int) -> str:
    comments = [f"Table {number}: {TITLES[number]}.", *preamble(table).splitlines()]
    parts = sections(table)
    rows = [["" if at else p.title, *row] for p in parts for at, row in enumerate(p.rows)]
    lines = [f"% {comment.replace('±', '+-')}" for comment in comments]
    return "\n".join([*lines, latex_table(["Task", *parts[0].headings], rows, 2)])


def table_files(table: pd.DataFrame, number: int) -> dict[str, bytes]:
    """Returns Table `number` as CSV, Markdown and LaTeX, by file name."""
    return {
        f"table{number}.csv": csv_bytes(table),
        f"table{number}.md": _markdown(table, number).encode(),
        f"table{number}.tex": _latex(table, number).encode(),
    }


def absent_table_files(split: str, number: int) -> dict[str, bytes]:
    """Returns placeholder files for a split that was not run, since DVC expects Tables 1 and 4."""
    sentence = f"The `{split}` split was not run.\n"
    return {
        f"table{number}.csv": csv_bytes(pd.DataFrame(columns=["task", "method"])),
        f"table{number}.md": sentence.encode(),
        f"table{number}.tex": f"% {sentence}".encode(),
    }
