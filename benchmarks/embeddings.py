"""`python -m benchmarks.embeddings`: the time and memory of `fit` with no target, on every core.

Attackers stop early, so the time depends on the data. Give a Parquet file with an embedding and
the attribute to use real rows in place of generated ones.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.watching import watched
from infocensor.support.files import json_bytes, write_json
from infocensor.support.runtime import cpu_cores

ROWS, WIDTH, TOPICS, MIN_NEIGHBOURS = 25_000, 384, 50, 55


def generated(rows: int, sensitive: str) -> pd.DataFrame:
    """Topics in a decaying spectrum. A fifth of the rows give the attribute away, as texts do."""
    rng = np.random.default_rng(0)
    secret, topics = rng.integers(2, size=rows), rng.normal(size=(TOPICS, WIDTH))
    vectors = rng.standard_normal((rows, WIDTH), np.float32)
    vectors += topics[rng.integers(TOPICS, size=rows)]
    vectors[:, 9] += 6 * (rng.random(rows) < 0.2) * (2 * secret - 1)
    vectors /= np.arange(1, WIDTH + 1) ** 0.5
    turned = vectors @ np.linalg.qr(rng.normal(size=(WIDTH, WIDTH))).Q.astype(np.float32)
    return pd.DataFrame({sensitive: secret, "embedding": list(turned)})


def measured_fit(table: pd.DataFrame, sensitive: str) -> dict[str, float]:
    """Of the whole command, from its start to the saved model."""
    with TemporaryDirectory() as folder:
        table.to_parquet(file := Path(folder, "table.parquet"))
        command = [sys.executable, "-m", "infocensor", "fit", str(file), "--sensitive", sensitive]
        command += ["--min-neighbours", str(MIN_NEIGHBOURS), "--out", str(Path(folder, "model"))]
        used = watched([*command, "--method", "selective"])
        if not Path(folder, "model").exists():
            raise SystemExit(f"fit ended with {used.status} and no model.")
    return {"rows": len(table), "seconds": used.seconds, "peak_mb": used.peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, help=f"its first {ROWS:,} rows are used")
    parser.add_argument("--sensitive", default="secret")
    parser.add_argument("--tenfold", action="store_true", help="also ten times the generated rows")
    given = parser.parse_args()
    if given.table and given.tenfold:
        parser.error("--tenfold needs generated rows: copies of real ones would count as equal.")

    name = given.sensitive
    table = pd.read_parquet(given.table)[:ROWS] if given.table else generated(ROWS, name)
    report: dict[str, Any] = {"format_version": 1, "generated": not given.table}
    report |= {"cores": cpu_cores(), "1x": measured_fit(table, name)}
    if given.tenfold:
        report["10x"] = measured_fit(generated(10 * ROWS, name), name)
        report["growth"] = {key: report["10x"][key] / small for key, small in report["1x"].items()}
    write_json(Path("reports/bench_embeddings.json"), report)
    print(json_bytes(report).decode())


if __name__ == "__main__":
    main()
