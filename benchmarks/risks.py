"""`python -m benchmarks.risks TABLE`: every risk, for the raw embedding and for each release.

The table has the columns `embedding`, `text`, `author` and `gender`. It needs no task: the target
of the releases that need one is the embedding's k-means cluster. Each line of output is JSON.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans

import infocensor

CLUSTERS = 16
RELEASES: dict[str, dict[str, Any]] = {
    "infocensor": {"target": "cluster", "method": "infocensor", "strength": 0.5},
    "tilted": {"target": "cluster", "method": "tilted", "strength": 1},
    "geometry": {"strength": 1},
    "selective": {"method": "selective", "strength": 0.5},
    "centroid": {"method": "centroid", "strength": 2},
    "personal": {"personal": True},
    "personal, 20 known texts": {"personal": True, "known": 20},
}


def results(audit: infocensor.Audit) -> dict[str, Any]:
    """Returns each tested risk's attack, interval and baseline, in percent."""
    frame = audit.to_frame().dropna(subset="value")[["value", "low", "high", "baseline"]]
    return {str(risk): (100 * row).round(1).tolist() for risk, row in frame.iterrows()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--records", type=int, default=8, help="how many rows of each author")
    given = parser.parse_args()
    table = pd.read_parquet(given.table, columns=["embedding", "text", "author", "gender"])
    table = table.groupby("author").head(given.records)
    columns: dict[str, Any] = {"sensitive": "gender", "group": "author", "source_text": "text"}
    print(json.dumps({"release": "raw"} | results(infocensor.audit(table, **columns))), flush=True)
    clusters = KMeans(CLUSTERS, random_state=0).fit_predict(np.stack(table["embedding"].to_list()))
    for name, options in RELEASES.items():
        rows = table.assign(cluster=clusters) if "target" in options else table
        with warnings.catch_warnings(action="ignore"):
            report = infocensor.fit(rows, **columns, **options).report or {}
        score = {
            key: round(100 * report[key], 1) for key in ("accuracy", "neighbours") if key in report
        }
        audit = infocensor.Audit.model_validate(report["audit"])
        print(json.dumps({"release": name} | score | results(audit)), flush=True)


if __name__ == "__main__":
    main()
