"""What goes into a paper: the methods side by side, which of them differ, and the protocol."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd

from infocensor.jobs.ledger import Ledger
from infocensor.report.paper_tables import (
    csv_bytes,
    figure_cell,
    latex_table,
    no_leak_notice,
    row_name,
)
from infocensor.report.summary import IDENTITY, average_seeds, runs_of
from infocensor.support import VERSION
from infocensor.support.estimates import estimate, holm
from infocensor.support.text import markdown_cell, percent, text_table

LEVEL = 0.05
# Two methods are equally accurate within so much.
EQUAL_ACCURACY = 0.02
MAX_COMPARED = 40
# With fewer runs than this, Student's factor alone widens an interval by half.
ENOUGH_RUNS = 5
_COLUMNS = {
    "accuracy": "Accuracy",
    "attack": "Attack",
    "pooled": "On a person",
    "certified": "Certified",
}
_PAIR_COLUMNS = ["task", "first", "second", "finding"]
_PAIR_COLUMNS += [f"{c}_{n}" for c in ("accuracy", "attack") for n in ("gap", "low", "high", "p")]
LESS, TRADE, UNSHOWN = "leaks less", "leaks less, at lower accuracy", "no difference shown"


class Comparison(NamedTuple):
    """Of one task."""

    task: str
    notice: str
    headings: list[str]
    rows: list[list[str]]
    # The places, as (row, column), of the figures that are significantly better than all others.
    best: set[tuple[int, int]]
    findings: str
    protocol: str


def _pairs(runs: pd.DataFrame) -> pd.DataFrame:
    """Every two working methods of one task, the one that leaks less first."""
    models = {
        row_name(rows.iloc[0].to_dict()): rows for _, rows in runs.groupby(IDENTITY[1:], sort=False)
    }
    usable = {
        name: rows
        for name, rows in models.items()
        if (rows["status"] == "ok").all() and len(runs_of(rows, "attack")) > 1
        # The test would take one person's rows for many people.
        if "undeclared" not in rows or rows["undeclared"].isna().all()
    }
    pairs = []
    by_leak = sorted(usable, key=lambda n: usable[n]["attack"].mean())
    for names in combinations(by_leak, 2) if len(usable) <= MAX_COMPARED else ():
        first, second = (usable[name] for name in names)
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
    findings = [
        UNSHOWN if p >= LEVEL else LESS if gap >= -EQUAL_ACCURACY else TRADE
        for p, gap in zip(frame["attack_p"], frame["accuracy_gap"], strict=True)
    ]
    return frame.assign(finding=findings)


def _best(names: list[str], pairs: pd.DataFrame) -> Iterator[tuple[int, int]]:
    clear = pairs[pairs["accuracy_p"] < LEVEL]
    accurate = clear["first"].where(clear["accuracy_gap"] > 0, clear["second"])
    for column, winners in ((1, accurate), (2, pairs.loc[pairs["finding"] == LESS, "first"])):
        for at, name in enumerate(names):
            if (winners == name).sum() == len(names) - 1 > 0:
                yield at, column


def _findings(pairs: pd.DataFrame) -> str:
    if pairs.empty:
        return (
            f"No methods were compared. That takes 2 to {MAX_COMPARED} working ones with an "
            "attack, on the same two or more seeds or folds, and no undeclared people."
        )
    shown = [
        f"{pair['first']} leaks less than {pair['second']}"
        f"{', at lower accuracy' * (pair['finding'] == TRADE)} (by {percent(-pair['attack_gap'])} "
        f"points, p = {pair['attack_p']:.2g})."
        for pair in pairs[pairs["finding"] != UNSHOWN].to_dict("records")
    ]
    others = f"For {len(pairs) - len(shown)} of {len(pairs)} pairs no difference in leak is shown"
    return " ".join(
        [*shown, *[f"{others}, which does not make them equal."] * (len(shown) < len(pairs))]
    )


def _protocol(ledger: Ledger, runs: pd.DataFrame) -> str:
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
        f"runs, and Holm's correction at {LEVEL:.0%}. Accuracies within {100 * EQUAL_ACCURACY:g}",
        "points count as equal. A bold figure is significantly better than every other.",
        f"We used InfoCensor {VERSION}.",
    ]
    return " ".join(filter(None, sentences))


def _cautions(table: pd.DataFrame, runs: pd.DataFrame) -> Iterator[str]:
    first, count = runs.iloc[0], table["folds"].max() or table["seeds"].max()
    yield no_leak_notice(table)
    if pd.notna(first["undeclared"]):
        yield f"A person may stand on both sides of the split. {first['undeclared']}"
    if first["split"] == "whole":
        yield "These attacks are also scored on training rows. For new ones, list `train` first."
    if 1 < count < ENOUGH_RUNS:
        yield f"From {count} runs the intervals are wide. More seeds or folds narrow them."


def _comparison(ledger: Ledger, runs: pd.DataFrame, pairs: pd.DataFrame) -> Comparison:
    table = average_seeds(runs)
    models, names = table.to_dict("records"), [row_name(row) for row in table.to_dict("records")]
    informative = ((table["certified"] < 0.99) | table["refuted_certificate"].notna()).any()
    # One column of a paper has room for three figures, and a person matters more than a bound.
    third = ["pooled"] if table["pooled"].notna().any() else ["certified"] * bool(informative)
    columns = ["accuracy", "attack", *third]
    rows = [
        [name, figure_cell(row, "accuracy")]
        + [figure_cell(row, c) if row["status"] == "ok" else row["status"] for c in columns[1:]]
        for name, row in zip(names, models, strict=True)
    ]
    blank, first = ["–"] * (len(columns) - 2), models[0]
    logits = ["task_majority", "majority", *["pooled_majority"] * ("pooled" in columns)]
    rows.append(["raw input", "–", figure_cell(first, "raw_input"), *blank])
    rows.append(["blind guess", *map(percent, table[logits].mean()), *blank[len(logits) - 2 :]])
    headings = ["Method", *map(_COLUMNS.__getitem__, columns)]
    best = set(_best(names, pairs))
    texts = _findings(pairs), _protocol(ledger, runs)
    notice = " ".join(filter(None, _cautions(table, runs)))
    return Comparison(first["task"], notice, headings, rows, best, *texts)


def compared(ledger: Ledger, summary: pd.DataFrame) -> tuple[list[Comparison], pd.DataFrame]:
    """Under the run's first split."""
    tasks = summary[summary["split"] == summary["split"].iloc[0]].groupby("task", sort=False)
    pairs = {task: _pairs(runs) for task, runs in tasks}
    comparisons = [_comparison(ledger, runs, pairs[task]) for task, runs in tasks]
    return comparisons, pd.concat(pairs.values())


KEY = (
    "Figures are in percent. A range with a question mark is an attack that may be a blind guess, "
    "and may as well be that on the raw input."
)


def comparison_files(ledger: Ledger, summary: pd.DataFrame) -> dict[str, bytes]:
    tasks, pairs = compared(ledger, summary)
    markdown, latex = ["# Comparison", KEY], []
    for task in tasks:
        cells = [
            [f"{cell} (best)" if (r, c) in task.best else cell for c, cell in enumerate(row)]
            for r, row in enumerate(task.rows)
        ]
        markdown += [f"## {task.task}", task.notice and f"**{markdown_cell(task.notice)}**"]
        markdown += [text_table(task.headings, cells), *map(markdown_cell, task[-2:])]
        latex += [f"% {line}" for line in (task.task, task.notice, KEY) if line]
        latex.append(latex_table(task.headings, task.rows, 1, task.best, len(task.rows) - 2))
    # A paper shows no comment of its LaTeX, so what qualifies the table stands here too.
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
    winners = {(entry.task, entry.method, entry.model) for entry in ledger.entries if entry.splits}
    return pd.DataFrame(
        {"task": entry.task, "method": entry.method, "fold": entry.fold, "status": found["status"]}
        | {"validation_accuracy": found.get("validation_accuracy")}
        | {"validation_attack": found.get("validation_attacks", {}).get(entry.attribute, math.nan)}
        | {"chosen": (entry.task, entry.method, entry.model) in winners}
        | entry.variant
        for entry in ledger.entries
        if not entry.splits and (found := ledger.results[entry.encoding].summary)
    )
