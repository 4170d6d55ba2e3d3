"""Times each feature through the command and through Python, on a small and a tenfold input.

`python -m benchmarks.features encode predict` times only those. It writes
reports/bench_features.json. The Python times leave out the imports.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import infocensor
from benchmarks.commands import Code
from infocensor.support.files import write_json

DIMENSION, RECORDS_PER_PERSON = 256, 4
ROWS_TO_LEARN_FROM, ROWS_TO_ENCODE = 1000, 20_000
KEY = os.urandom(32).hex()


def generated_table(rows: int, seed: int) -> pd.DataFrame:
    """Returns embeddings that show a topic clearly and their writer's sex faintly."""
    centres = np.random.default_rng(0).normal(size=(6, DIMENSION))
    rng = np.random.default_rng(seed)
    person = np.arange(rows) // RECORDS_PER_PERSON
    sex, topic = rng.integers(2, size=rows)[person], rng.integers(4, size=rows)
    vectors = rng.normal(size=(rows, DIMENSION)) + 0.2 * centres[topic] + 0.1 * centres[4 + sex]
    columns = {"person": person, "sex": sex, "topic": topic}
    return pd.DataFrame(columns | {"embedding": list(vectors.astype(np.float32))})


@cache
def model(name: str) -> infocensor.Model:
    """Fits a small model for the features that need one, and saves it under its name."""
    table = generated_table(ROWS_TO_LEARN_FROM, seed=1)
    if name == "personal":
        fitted = infocensor.fit(table, sensitive="sex", group="person", drop="topic", personal=True)
    else:
        fitted = infocensor.fit(table, target="topic", sensitive="sex", drop="person", strength=0.5)
    fitted.save(name)
    return fitted


def certify(table: pd.DataFrame) -> object:
    mean = torch.from_numpy(np.stack(table["embedding"].to_list())[:, :32])
    return infocensor.certify(mean, torch.ones_like(mean), table["sex"])


class Feature(NamedTuple):
    rows: int
    # Its arguments, if it has a command. The rows are in table.parquet.
    command: str | None
    python: Callable[[pd.DataFrame], object]


AUDIT = "audit table.parquet --sensitive sex --drop topic"
FIT = "fit table.parquet --sensitive sex --out new --force"
ENCODE = "encode classifier table.parquet --out releases.parquet --force --accept-leak"
FEATURES = {
    "audit": Feature(
        ROWS_TO_LEARN_FROM,
        f"{AUDIT} --drop person",
        lambda table: infocensor.audit(table, "sex", drop=["topic", "person"]),
    ),
    "audit_people": Feature(
        ROWS_TO_LEARN_FROM,
        f"{AUDIT} --group person",
        lambda table: infocensor.audit(table, "sex", drop="topic", group="person"),
    ),
    "audit_resends": Feature(
        ROWS_TO_LEARN_FROM,
        f"{AUDIT} --drop person --model classifier --releases 4",
        lambda table: infocensor.audit(table, "sex", model=model("classifier"), releases=4),
    ),
    "fit_tilted": Feature(
        ROWS_TO_LEARN_FROM,
        f"{FIT} --target topic --drop person --method tilted",
        lambda table: infocensor.fit(
            table, target="topic", sensitive="sex", drop="person", method="tilted"
        ),
    ),
    "fit_selective": Feature(
        ROWS_TO_LEARN_FROM,
        f"{FIT} --drop topic --drop person --method selective",
        lambda table: infocensor.fit(
            table, sensitive="sex", drop=["topic", "person"], method="selective"
        ),
    ),
    "fit_personal": Feature(
        ROWS_TO_LEARN_FROM,
        f"{FIT} --drop topic --group person --personal",
        lambda table: infocensor.fit(
            table, sensitive="sex", drop="topic", group="person", personal=True
        ),
    ),
    "transformer": Feature(
        ROWS_TO_LEARN_FROM,
        None,
        lambda table: infocensor.CensorTransformer().fit_transform(
            np.stack(table["embedding"].to_list()), sensitive_features=table["sex"]
        ),
    ),
    "certify": Feature(ROWS_TO_LEARN_FROM, None, certify),
    "encode": Feature(
        ROWS_TO_ENCODE,
        ENCODE,
        lambda table: model("classifier").encode(table, accept_leak=True),
    ),
    "encode_personal": Feature(
        ROWS_TO_ENCODE,
        f"encode personal table.parquet --group person --noise-key {KEY} --out z.parquet --force",
        lambda table: model("personal").encode(table, group="person", noise_key=KEY),
    ),
    "predict": Feature(
        ROWS_TO_ENCODE,
        "predict classifier releases.parquet --out answers.parquet --force",
        lambda _: model("classifier").predict(pd.read_parquet("releases.parquet")),
    ),
    "export": Feature(
        0,
        "export classifier --out exported --force --accept-leak",
        lambda _: infocensor.export_model(
            model("classifier"), "exported", force=True, accept_leak=True
        ),
    ),
}


def timed(name: str, rows: int, code: Code) -> dict[str, float]:
    """Returns the seconds of one feature on so many rows, by the way that it is called."""
    feature, table = FEATURES[name], generated_table(rows, seed=2)
    table.to_parquet("table.parquet")
    if name == "predict":
        code.run("-m", "infocensor", *ENCODE.split())
    start = time.perf_counter()
    feature.python(table)
    seconds = {"python": time.perf_counter() - start}
    if feature.command:
        seconds["command"] = code.run("-m", "infocensor", *feature.command.split())
    return seconds


def main() -> None:
    source, results = Path("src").resolve(), {}
    with TemporaryDirectory() as folder, chdir(folder):
        model("classifier")
        model("personal")
        for name in sys.argv[1:] or FEATURES:
            for rows in sorted({FEATURES[name].rows, 10 * FEATURES[name].rows}):
                seconds = timed(name, rows, Code(source, Path(folder)))
                results[f"{name}, {rows} rows"] = seconds
                print(name, rows, {way: round(value, 2) for way, value in seconds.items()})
    write_json(Path("reports/bench_features.json"), {"format_version": 1, "seconds": results})


if __name__ == "__main__":
    main()
