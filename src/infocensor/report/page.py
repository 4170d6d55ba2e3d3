"""The report page, reports/index.html: every table and figure, and a verdict on each claim."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from infocensor.attacks.attacker import Setting
from infocensor.jobs.ledger import Ledger
from infocensor.report.claims import TABLE_CLAIMS, Verdict, check_claim
from infocensor.report.comparison import KEY, compare_methods
from infocensor.report.figure_claims import FIGURE_CLAIMS
from infocensor.report.figures import DRAWINGS
from infocensor.report.figures.frontier import at_equal_accuracy
from infocensor.report.outputs import study_data
from infocensor.report.paper_tables import (
    TABLE_OF_SPLIT,
    TITLES,
    column_key,
    csv_bytes,
    no_leak_notice,
    paper_tasks,
    preamble,
    row_name,
    sections,
    table_frame,
    table_key,
)
from infocensor.report.summary import summary_frame
from infocensor.support.pages import render_page
from infocensor.support.text import percent

PAGE_FILES = ("index.html", "claims.csv")


class Part(NamedTuple):
    """The main run or one study: its results, its files, and its MLflow run's name and link."""

    ledger: Ledger
    files: dict[str, bytes]
    link: tuple[str, str]


def _provenance(part: Part) -> dict[str, Any]:
    """Returns the data, models, attack settings and MLflow link that a part's results came from."""
    summary = summary_frame(part.ledger)
    models = summary.drop_duplicates(["task", "method", "model_job"])
    return {
        "data": summary[["task", "data_rows", "data_sha256"]].drop_duplicates().to_numpy(),
        "models": models[["task", "method", "seed", "recipe", "schedule", "model_job"]].to_numpy(),
        "attacks": _attack_settings(part.ledger),
        "link": part.link,
    }


def _attack_settings(ledger: Ledger) -> list[str]:
    """Returns the distinct attack and hyperparameter combinations that the ledger's grids ran."""
    grids = [result for result in ledger.results.values() if result.job.get("kind") == "grid"]
    settings = {
        f"{grid.summary['attack']} {Setting(**setting)}"
        for grid in grids
        for setting in grid.job["settings"]
    }
    return sorted(settings)


def main_tables(summary: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Returns Tables 1 and 4 by name, one for each split that was run."""
    numbered = ((TABLE_OF_SPLIT[str(split)], runs) for split, runs in summary.groupby("split"))
    return {f"table{number}": table_frame(runs, number) for number, runs in numbered}


def least_leak(rows: pd.DataFrame) -> str:
    """Returns a sentence on which method leaks least, from one task's rows of a table."""
    task, usable = rows["task"].iloc[0], rows.dropna(subset="attack").sort_values("attack")
    if notice := no_leak_notice(rows):
        return f"{task}: {notice}"
    if usable.empty:
        return f"On {task}, no model could be judged. The table says why."
    best, *others = usable.to_dict("records")
    sentence = (
        f"On {task}, {row_name(best)} leaks least: the best attack gets the attribute right "
        f"{percent(best['attack'])}% of the time, against {percent(best['majority'])}% from "
        f"guessing the majority class, and the task accuracy is {percent(best['accuracy'])}%."
    )
    if close := [row_name(row) for row in others if row["attack_low"] <= best["attack_high"]]:
        sentence += f" Its 95% interval overlaps with that of {', '.join(close)}."
    return sentence


def check_claims(data: Mapping[str, pd.DataFrame]) -> list[Verdict]:
    """Checks each of the paper's claims against `data`, the tables and figures' data by name."""
    return [check_claim(claim, data) for claim in (*TABLE_CLAIMS, *FIGURE_CLAIMS)]


def verdict_rows(verdicts: list[Verdict]) -> pd.DataFrame:
    """Returns the rows of claims.csv: one per claim and task, or one for a claim not checked."""
    rows: list[dict[str, Any]] = []
    for verdict in verdicts:
        claim = verdict.claim
        common = {
            "source": claim.source,
            "claim": claim.statement,
            "verdict": verdict.outcome,
            "rule": claim.rule,
        }
        for task, finding in verdict.findings.items():
            rows.append(
                {**common, "task": task, "holds": finding.holds, "evidence": finding.evidence}
            )
        if not verdict.findings:
            rows.append({**common, "task": "", "holds": None, "evidence": None})
    columns = ["source", "claim", "verdict", "task", "holds", "evidence", "rule"]
    return pd.DataFrame(rows).reindex(columns=columns)


def page_files(main: Part, studies: Mapping[str, Part], params: str) -> dict[str, bytes]:
    """Returns the contents of index.html and claims.csv by file name.

    `params` is the text of the params.yaml that the ledgers were made from.
    """
    summary = summary_frame(main.ledger)
    data = {name: study_data(name, part.ledger) for name, part in studies.items()}
    data |= main_tables(summary)
    # The paper makes no claims about other datasets.
    paper_data = {name: rows[rows["task"].isin(paper_tasks())] for name, rows in data.items()}
    verdicts = check_claims(paper_data) if summary["task"].isin(paper_tasks()).any() else []
    parts = {"table1": main, "table4": main, **studies}
    frontier = studies.get("frontier")
    first_table = 1 if "table1" in data else 4
    page = render_page(
        "infocensor.report",
        {
            "percent": percent,
            "sections": sections,
            "preamble": preamble,
            "provenance": _provenance,
            "key": table_key,
            "columns": column_key,
        },
        first_table=first_table,
        later_tables=[n for n in TITLES if n != first_table and (verdicts or f"table{n}" in data)],
        findings=[
            least_leak(rows) for _, rows in data[f"table{first_table}"].groupby("task", sort=False)
        ],
        comparisons=compare_methods(main.ledger, summary)[0],
        comparison_key=KEY,
        profile=main.ledger.profile,
        summary=summary,
        opening=frontier.files["frontier.png"] if frontier else main.files["tradeoff.png"],
        equal=at_equal_accuracy(data["frontier"]).to_dict("records") if frontier else [],
        verdicts=verdicts,
        counts=Counter(verdict.outcome for verdict in verdicts),
        data=data,
        parts=parts,
        titles=TITLES,
        drawings=DRAWINGS,
        params=params,
    )
    return dict(zip(PAGE_FILES, (page.encode(), csv_bytes(verdict_rows(verdicts))), strict=True))
