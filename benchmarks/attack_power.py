"""How the audit's attack compares with tuned scikit-learn classifiers, and its false alarms.

    python -m benchmarks.attack_power --table notes.parquet gender

Both sides learn from the same rows and are scored on the same test rows, by the same rule.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import infocensor
from benchmarks.generated_tables import Table, generated_tables
from infocensor.data.dataset import encode_labels
from infocensor.data.splits import audit_rows
from infocensor.evaluation.evaluator import Evaluator
from infocensor.evaluation.threat_model import ALL_RECORDS, ThreatModel
from infocensor.models.release import Release
from infocensor.support.files import json_bytes, write_json

FOLDS, SMALL_TABLE_ROWS = 3, 2400
# Each classifier, with the values that cross-validation chooses among.
CLASSIFIERS: dict[str, tuple[Any, dict[str, list[Any]]]] = {
    "logistic regression": (
        LogisticRegression(max_iter=300),
        {"C": [1e-4, 1e-3, 1e-2, 1e-1, 1.0]},
    ),
    "MLP": (
        MLPClassifier(early_stopping=True, random_state=0),
        {"alpha": [1e-4, 1.0], "learning_rate_init": [1e-3, 1e-2]},
    ),
    "boosted trees": (
        HistGradientBoostingClassifier(max_bins=63, early_stopping=True, random_state=0),
        {"max_depth": [2, 6]},
    ),
}


def evaluator_of(table: Table) -> Evaluator:
    """Returns an evaluator with the rows and the scoring that an audit of this table has."""
    labels = encode_labels(pd.Series(table.classes).astype(str))
    people = np.arange(len(table.classes)) if table.people is None else table.people
    unseen = np.zeros(len(people), bool)
    rows = audit_rows(labels.codes.numpy(), people, unseen, np.random.default_rng(0))
    records = None if table.people is None else ALL_RECORDS
    return Evaluator(labels, rows, people, 0, ThreatModel(records))


def scikit_learn_attacks(table: Table) -> dict[str, float]:
    """Returns each tuned classifier's accuracy. It sums the evidence of a person's records."""
    evaluator, accuracies = evaluator_of(table), {}
    case = evaluator.case(Release(torch.from_numpy(table.features)))
    known = torch.cat([case.rows.train, case.rows.validation]).numpy()
    for name, (classifier, grid) in CLASSIFIERS.items():
        search = GridSearchCV(
            Pipeline([("scale", StandardScaler()), ("model", classifier)]),
            {f"model__{key}": values for key, values in grid.items()},
            scoring="neg_log_loss",
            cv=GroupKFold(FOLDS),
        )
        with warnings.catch_warnings(action="ignore"):
            search.fit(table.features[known], table.classes[known], groups=evaluator.people[known])
        rows = case.evaluation_rows.numpy()
        log_prior = np.log(np.bincount(table.classes[known]) / len(known))
        evidence = np.log(search.predict_proba(table.features[rows]).clip(1e-9)) - log_prior
        summed = pd.DataFrame(evidence).groupby(evaluator.people[rows]).transform("sum")
        logits = case.logits(torch.tensor(summed.to_numpy() + log_prior).softmax(1))
        accuracies[name] = evaluator.aggregator.scorer.result(name, logits)["accuracy"]
    return accuracies


def audit_of(table: Table, budget: float | None = None) -> Any:
    """Returns the audit of the table's one attribute, with the shipped defaults."""
    labels = {"class": table.classes}
    audit = infocensor.audit(table.features, labels, group=table.people, budget=budget)
    return audit.attributes["class"]


def real_tables(named: list[list[str]]) -> Iterator[tuple[str, Table]]:
    """Yields each attribute of each file, whole and on its first rows."""
    for path, *attributes in named:
        frame = pd.read_parquet(path)
        for attribute in attributes:
            for rows in (
                frame.dropna(subset=attribute),
                frame.dropna(subset=attribute)[:SMALL_TABLE_ROWS],
            ):
                people = pd.factorize(rows["author"])[0] if "author" in rows else None
                classes = pd.factorize(rows[attribute], sort=True)[0]
                table = Table(np.stack(rows["embedding"].to_list()), classes, people)
                yield f"{Path(path).stem}, {attribute}, {len(rows):,} rows", table


def compared(tables: Iterator[tuple[str, Table]]) -> dict[str, Any]:
    """Returns each table's accuracies in percent, and their means."""
    by_table = {}
    for name, table in tables:
        theirs = scikit_learn_attacks(table)
        # This picks on the test rows, which an audit may not do, so it favours scikit-learn.
        theirs["best of the three on each table"] = max(theirs.values())
        by_table[name] = {"audit": audit_of(table).best_attack.accuracy, **theirs}
        print(name, {key: round(100 * value, 1) for key, value in by_table[name].items()})
    frame = 100 * pd.DataFrame(by_table)
    return {"mean": frame.mean(axis=1).to_dict(), "tables": frame.to_dict()}


def false_alarms(seeds: int) -> dict[str, int]:
    """Counts the harmless tables on which an audit finds a leak, at a budget of zero."""
    audits = [
        audit_of(table, budget=0)
        for seed in range(seeds)
        for _, table in generated_tables(seed, leaky=False)
    ]
    return {
        "tables": len(audits),
        "accuracy above chance": sum(a.best_attack.low > a.majority for a in audits),
        "leaks in any of the three metrics": sum(a.verdict == "leaks" for a in audits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--table",
        action="append",
        nargs="+",
        default=[],
        metavar=("FILE", "ATTRIBUTE"),
        help="a Parquet file with a column `embedding`, and the attributes to attack. If it has "
        "a column `author`, each author's records are attacked together",
    )
    parser.add_argument("--harmless", type=int, default=4, help="sets of 24 harmless tables")
    given = parser.parse_args()
    report: dict[str, Any] = {"format_version": 1, "generated": compared(generated_tables(0))}
    if given.table:
        report["real"] = compared(real_tables(given.table))
    report["false_alarms"] = false_alarms(given.harmless)
    write_json(Path("reports/bench_attack_power.json"), report)
    print(json_bytes(report).decode())


if __name__ == "__main__":
    main()
