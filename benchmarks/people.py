"""`python -m benchmarks.people TABLE`: what a person's records leak together, under each release.

The table has an embedding, a person's id and an attribute. Each fit prints a line of JSON.
"""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import infocensor

SHARED: dict[str, dict[str, Any]] = {
    "leace": {"method": "leace"},
    "geometry": {"strength": 1},
    "selective": {"method": "selective", "strength": 0.5},
    "centroid": {"method": "centroid", "strength": 2},
}
PERSONAL: dict[str, dict[str, Any]] = {
    f"personal, keeping {kept or 100}, {known} known": {
        "personal": True,
        "min_neighbours": kept,
        "known": known,
    }
    for kept in (None, 95, 80)
    for known in (0, 5, 20)
}


def by_records(audit: dict[str, Any]) -> dict[str, Any]:
    (found,) = audit["attributes"].values()
    leaks = {
        step["records"]: round(100 * step["balanced"]["accuracy"], 1) for step in found["pooled"]
    }
    return {"balanced": leaks, "interval": [found["balanced_low"], found["balanced_high"]]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--sensitive", default="gender")
    parser.add_argument("--group", default="author")
    parser.add_argument("--only", default="", help="the releases whose names start so")
    given = parser.parse_args()
    labels = {"sensitive": given.sensitive, "group": given.group}
    if "raw".startswith(given.only):
        print(
            json.dumps(
                {"release": "raw"} | by_records(infocensor.audit(given.table, **labels).to_dict())
            )
        )
    for name, options in (SHARED | PERSONAL).items():
        if name.startswith(given.only):
            with warnings.catch_warnings(action="ignore"):
                report = infocensor.fit(given.table, **labels, **options).report or {}
            searched = {key: report["audit"]["neighbours"][key] for key in ("kept", "found")}
            print(
                json.dumps({"release": name} | searched | by_records(report["audit"])), flush=True
            )


if __name__ == "__main__":
    main()
