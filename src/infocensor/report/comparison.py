"""A comparison of methods for a paper: a table, significance tests and the protocol in words."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd

from infocensor.jobs.ledger import Ledger
from infocensor.report.paper_tables import (
    csv_bytes,
    latex_table,
    metric_cell,
    no_leak_notice,
    row_name,
)
from infocensor.report.summary import IDENTITY, average_seeds, runs_of
from infocensor.support import VERSION
from infocensor.support.estimates import estimate, holm
from infocensor.support.text import markdown_cell, percent, text_table

SIGNIFICANCE_LEVEL = 0.05
# Two methods count as equally accurate if their accuracies differ by at most this.
EQUAL_ACCURACY = 0.02
MAX_COMPARED = 40
# With fewer runs than this, the t quantile alone widens an interval by half.
ENOUGH_RUNS = 5
_COLUMNS = {
    "accuracy": "Accuracy",
    "attack": "Attack",
    "pooled": "On a person",
    "certified": "Certified",
}
_PAIR_COLUMNS = ["task", "first", "second", "finding"]
_PAIR_COLUMNS += [f"{c}_{n}" for c in ("accuracy", "attack") for n in ("gap", "low", "high", "p")]
LESS, TRADE, NOT_SIGNIFICANT = "leaks less", "leaks less, at lower accuracy", "no difference shown"


class Comparison(NamedTuple):
    """The comparison of methods on one task, as text."""

    task: str
    notice: str
    headings: list[str]
    rows: list[list[str]]
    # The (row, column) of each result that is significantly better than all others.
    best: set[tuple[int, int]]
    findings: str
    protocol: str


def _pairs(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns a paired t-test of every two methods on one task, with Holm-adjusted p-values.

    In each pair, `first` is the method that leaks less. Methods that collapsed or diverged, or that
    have only one run, are left out.
    """
    models = {
        row_name(rows.iloc[0].to_dict()): rows for _, rows in runs.groupby(IDENTITY[1:], sort=False)
    }
    usable = {
        name: rows
        for name, rows in models.items()
        if (rows["status"] == "ok").all() and len(runs_of(rows, "attack")) > 1
        # With undeclared people, the test would treat one person's rows as independent.
        if "undeclared" not in rows or rows["undeclared"].isna().all()
    }
    pairs = []
    if len(usable) > MAX_COMPARED:
        usable = {}
    by_leak = sorted(usable, key=lambda n: usable[n]["attack"].mean())
    for names in combinations(by_leak, 2):
        first, second = (usable[name] for name in names)
        # A paired test needs both methods to have run on the same folds, seeds and data.
        same = ["fold", "seed", "data_sha256"]
        if first[same].to_csv(index=False) != second[same].to_csv(index=False):
            continue
        row: dict[str, Any] = {"task": runs["task"].iloc[0], "first": names[0], "second": names[1]}
        for column in ("accuracy", "attack"):
            row[f"{column}_gap"] = first[column].mean() - second[column].mean()
            if tallies := runs_of(first, column):
                gap = estimate(tallies, runs_of(second, column))
                row |= dict(zip([f"{column}_low", f"{column}_high"], gap.interval(), strict=True))
                row[f"{column}_p"] = gap.p_value()
        pairs.append(row)
    frame = pd.DataFrame(pairs, columns=_PAIR_COLUMNS)
    frame = frame.assign(**{n: holm(frame[n].tolist()) for n in ("accuracy_p", "attack_p")})
    findings = []
    for attack_p, accuracy_gap in zip(frame["attack_p"], frame["accuracy_gap"], strict=True):
        if attack_p >= SIGNIFICANCE_LEVEL:
            findings.append(NOT_SIGNIFICANT)
        elif accuracy_gap >= -EQUAL_ACCURACY:
            findings.append(LESS)
        else:
            findings.append(TRADE)
    return frame.assign(finding=findings)


def _best(names: list[str], pairs: pd.DataFrame) -> Iterator[tuple[int, int]]:
    """Yields the (row, column) of each accuracy or attack that significantly beats all others."""
    significant = pairs[pairs["accuracy_p"] < SIGNIFICANCE_LEVEL]
    accurate = significant["first"].where(significant["accuracy_gap"] > 0, significant["second"])
    for column, winners in ((1, accurate), (2, pairs.loc[pairs["finding"] == LESS, "first"])):
        for at, name in enumerate(names):
            if len(names) > 1 and (winners == name).sum() == len(names) - 1:
                yield at, column


def _findings(pairs: pd.DataFrame) -> str:
    """Returns the significant differences in leakage as sentences."""
    if pairs.empty:
        return (
            f"No methods were compared. A comparison needs 2 to {MAX_COMPARED} methods that were "
            "trained and attacked on the same two or more seeds or folds. If people have several "
            "rows, the dataset must also declare its `group`."
        )
    sentences = []
    for pair in pairs[pairs["finding"] != NOT_SIGNIFICANT].to_dict("records"):
        cost = ", at lower accuracy" if pair["finding"] == TRADE else ""
        sentences.append(
            f"{pair['first']} leaks less than {pair['second']}{cost} "
            f"(by {percent(-pair['attack_gap'])} points, p = {pair['attack_p']:.2g})."
        )
    if undecided := len(pairs) - len(sentences):
        sentences.append(
            f"For {undecided} of {len(pairs)} pairs no difference in leak is shown, "
            "which does not make them equal."
        )
    return " ".join(sentences)


def _protocol(ledger: Ledger, runs: pd.DataFrame) -> str:
    """Returns a paragraph that describes one task's experiment, for a paper's methods section."""
    first = runs.iloc[0]
    entry = next(e for e in ledger.entries if e.task == first["task"] and e.splits)
    keys = entry.splits[first["split"]].attacks
    cells = (cell for key in keys for cell in ledger.results[key].summary["cells"])
    attackers = ", ".join(dict.fromkeys(cell["attack"].split()[0] for cell in cells))
    known = "the training part, and were scored on the test rows"
    if first["split"] == "whole":
        known = "all rows, and were scored on the others, of which the encoder had trained on some"
    seeds = ", ".join(map(str, runs["seed"].unique()))
    sentences = [
        entry.protocol,
        ledger.search or "The methods ran with their configured settings.",
        f"Seeds: {seeds}. The attackers ({attackers}) knew the attribute for a share of {known}.",
        "We report the one that did best on rows that it held out, from a single record, and for a",
        "person from all of theirs.",
        "A ± is half of a 95% interval. Two methods are compared by a paired t-test on the same",
        "rows, folds and seeds, with the variance between people, or rows, added to that between",
        f"runs, and Holm's correction at {SIGNIFICANCE_LEVEL:.0%}. Accuracies within",
        f"{100 * EQUAL_ACCURACY:g} points count as equal.",
        "A bold result is significantly better than every other.",
        f"We used InfoCensor {VERSION}.",
    ]
    return " ".join(filter(None, sentences))


def _caveats(table: pd.DataFrame, runs: pd.DataFrame) -> Iterator[str]:
    """Yields warnings on how far one task's comparison can be trusted. Some may be empty."""
    first = runs.iloc[0]
    count = table["folds"].max() or table["seeds"].max()
    yield no_leak_notice(table)
    if pd.notna(first["undeclared"]):
        yield f"A person's rows may be on both sides of the split. {first['undeclared']}"
    if first["split"] == "whole":
        yield (
            "These attacks are also scored on rows that the encoder trained on. To score them on "
            "new rows only, list `train` first in `run.splits`."
        )
    if 1 < count < ENOUGH_RUNS:
        yield f"From {count} runs the intervals are wide. More seeds or folds narrow them."


def _comparison(ledger: Ledger, runs: pd.DataFrame, pairs: pd.DataFrame) -> Comparison:
    """Formats one task's table, with rows for the raw input and the majority-class baseline."""
    table = average_seeds(runs)
    models, names = table.to_dict("records"), [row_name(row) for row in table.to_dict("records")]
    informative = ((table["certified"] < 0.99) | table["refuted_certificate"].notna()).any()
    # A paper's column fits three metrics, and a person-level attack matters more than a bound.
    columns = ["accuracy", "attack"]
    if table["pooled"].notna().any():
        columns.append("pooled")
    elif informative:
        columns.append("certified")
    rows = [
        [name, metric_cell(row, "accuracy")]
        + [metric_cell(row, c) if row["status"] == "ok" else row["status"] for c in columns[1:]]
        for name, row in zip(names, models, strict=True)
    ]
    blank, first = ["–"] * (len(columns) - 2), models[0]
    baselines = ["task_majority", "majority"]
    if "pooled" in columns:
        baselines.append("pooled_majority")
    rows.append(["raw input", "–", metric_cell(first, "raw_input"), *blank])
    padding = blank[len(baselines) - 2 :]
    rows.append(["majority class", *map(percent, table[baselines].mean()), *padding])
    headings = ["Method", *(_COLUMNS[column] for column in columns)]
    best = set(_best(names, pairs))
    findings, protocol = _findings(pairs), _protocol(ledger, runs)
    notice = " ".join(filter(None, _caveats(table, runs)))
    return Comparison(first["task"], notice, headings, rows, best, findings, protocol)


def compare_methods(ledger: Ledger, summary: pd.DataFrame) -> tuple[list[Comparison], pd.DataFrame]:
    """Returns each task's comparison and all pairwise tests, for the run's first split."""
    tasks = summary[summary["split"] == summary["split"].iloc[0]].groupby("task", sort=False)
    pairs = {task: _pairs(runs) for task, runs in tasks}
    comparisons = [_comparison(ledger, runs, pairs[task]) for task, runs in tasks]
    return comparisons, pd.concat(pairs.values())


KEY = (
    "Results are in percent. A range with a question mark is an inconclusive attack: it covers "
    "both the majority-class baseline and the attack on the raw input."
)


def comparison_files(ledger: Ledger, summary: pd.DataFrame) -> dict[str, bytes]:
    """Returns the comparison as Markdown, LaTeX and CSV, and the protocol, by file name."""
    tasks, pairs = compare_methods(ledger, summary)
    markdown, latex = ["# Comparison", KEY], []
    for task in tasks:
        cells = [
            [f"{cell} (best)" if (r, c) in task.best else cell for c, cell in enumerate(row)]
            for r, row in enumerate(task.rows)
        ]
        markdown.append(f"## {task.task}")
        if task.notice:
            markdown.append(f"**{markdown_cell(task.notice)}**")
        markdown.append(text_table(task.headings, cells))
        markdown += [markdown_cell(task.findings), markdown_cell(task.protocol)]
        latex += [f"% {line}" for line in (task.task, task.notice, KEY) if line]
        latex.append(latex_table(task.headings, task.rows, 1, task.best, len(task.rows) - 2))
    # LaTeX comments do not appear in a paper, so the protocol repeats the table's caveats.
    protocols = (
        f"{t.task.replace('_', ', ')}: {t.protocol} {KEY} {t.notice}".strip() + "\n" for t in tasks
    )
    return {
        "comparison.md": "\n\n".join(filter(None, markdown)).encode() + b"\n",
        "comparison.tex": "\n".join(latex).encode(),
        "comparison.csv": csv_bytes(pairs),
        "protocol.txt": "\n".join(protocols).encode(),
    }


def trial_rows(ledger: Ledger) -> pd.DataFrame:
    """Returns a row per trial of a hyperparameter search, with whether it was chosen."""
    winners = {(entry.task, entry.method, entry.model) for entry in ledger.entries if entry.splits}
    rows = []
    for entry in ledger.entries:
        # Only a trial has no splits.
        if entry.splits:
            continue
        summary = ledger.results[entry.encoding].summary
        if not summary:
            continue
        attacks = summary.get("validation_attacks", {})
        row = {
            "task": entry.task,
            "method": entry.method,
            "fold": entry.fold,
            "status": summary["status"],
            "validation_accuracy": summary.get("validation_accuracy"),
            "validation_attack": attacks.get(entry.attribute, math.nan),
            "chosen": (entry.task, entry.method, entry.model) in winners,
        }
        rows.append(row | entry.variant)
    return pd.DataFrame(rows)
