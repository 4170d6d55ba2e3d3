"""Whole commands of today's code beside the last release's, in turns, on the same work.

`python -m benchmarks.release fit audit` times only those.
"""

import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.commands import Code
from benchmarks.embeddings import generated
from infocensor.data.datasets.health import Health
from infocensor.support.files import json_bytes
from infocensor.support.settings import read_yaml, set_key, write_yaml
from infocensor.support.text import say

COMMIT = "ac7ea8d"
TABLE_ROWS, FIT_ROWS, AUDIT_ROWS, ENCODE_ROWS, TEXTS = 20_000, 6000, 2000, 10, 20_000
BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
_LIBRARY_ALONE = f"""
import sys, numpy, pandas, sentence_transformers
texts = pandas.read_parquet(sys.argv[1])["text"].tolist()
numpy.save("z.npy", sentence_transformers.SentenceTransformer("{BACKBONE}").encode(texts))
"""


def _released(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", COMMIT], capture_output=True)
    if archive.returncode:
        raise SystemExit(f"This clone lacks {COMMIT}. Run `git fetch --unshallow`.")
    folder.mkdir()
    subprocess.run(["tar", "-xf", "-", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


def _write_inputs(folder: Path) -> None:
    health = Health().read(Health().download(folder))
    health.raw.join(health.labels)[:TABLE_ROWS].to_parquet(folder / "health.parquet", index=False)
    table, start = generated(FIT_ROWS + AUDIT_ROWS + ENCODE_ROWS, "secret"), 0
    for name, rows in (("fit", FIT_ROWS), ("audit", AUDIT_ROWS), ("few", ENCODE_ROWS)):
        table[start : (start := start + rows)].to_parquet(folder / f"{name}.parquet")
    # Stretches of this project's manual, as long as notes are.
    words = " ".join(page.read_text("utf-8") for page in sorted(Path("docs").glob("*.md"))).split()
    words, rng = [word for word in words if word.isalpha()], np.random.default_rng(0)
    spans = zip(rng.integers(len(words) - 40, size=TEXTS), rng.integers(5, 40, TEXTS), strict=True)
    texts = pd.DataFrame(
        {"text": [f"{n} {' '.join(words[a : a + k])}" for n, (a, k) in enumerate(spans)]}
    )
    texts.to_parquet(folder / "texts.parquet")
    texts[:500].assign(secret=rng.integers(2, size=500)).to_parquet(folder / "labelled.parquet")


def _edit_params(project: Code, key: str, value: object) -> None:
    params = read_yaml(project.folder / "params.yaml", editable=True)
    set_key(params, key, value)
    write_yaml(project.folder / "params.yaml", params)


def against_the_release(scratch: Path, only: Collection[str] = ()) -> dict[str, Any]:
    release = Code(_released(scratch / "source"), scratch / "release")
    ours = Code(Path("src").resolve(), scratch / "ours")
    _write_inputs(scratch)

    def command(line: str) -> Callable[[Code], float]:
        return lambda code: code.run("-m", "infocensor", *line.split())

    def repro(profile: str, code: Code) -> float:
        project = Code(code.source, code.folder / profile)
        code.folder.mkdir(exist_ok=True)
        shutil.rmtree(project.folder, ignore_errors=True)
        command(f"init . --profile {profile}")(project)
        _edit_params(project, "run.datasets.health", str(next(scratch.glob("health*.zip"))))
        return project.run("-m", "dvc", "repro")

    # Each side gets the same new values.
    lambdas: dict[Code, Iterator[float]] = defaultdict(lambda: count(0.6, 0.1))

    def changed_lambda(code: Code) -> float:
        project = Code(code.source, code.folder / "quick")
        if not project.folder.exists():
            repro("quick", code)
        key = "methods.infocensor.per_task.health_age.lambda"
        _edit_params(project, key, next(lambdas[code]))
        return project.run("-m", "dvc", "repro")

    def texts(code: Code) -> float:
        if code is release:
            return code.run("-c", _LIBRARY_ALONE, "../texts.parquet")
        return command("encode reader ../texts.parquet --out z.parquet --force")(code)

    labels = "--target charlson --sensitive age --drop gender"
    geometry = "../fit.parquet --sensitive secret --method geometry"
    audit = "audit ../audit.parquet --sensitive secret"
    # Each with its rounds. Both sides audit and encode with one model, which the release made.
    work: dict[str, tuple[Callable[[Code], float], int]] = {
        "repro": (partial(repro, "cpu"), 1),
        "quick": (partial(repro, "quick"), 2),
        "changed_lambda": (changed_lambda, 3),
        "fit": (
            command(f"fit ../health.parquet {labels} --method infocensor --out table --force"),
            2,
        ),
        "geometry": (command(f"fit {geometry} --min-neighbours 50 --out ../stored --force"), 2),
        "audit": (command(audit), 5),
        "audit_model": (command(f"{audit} --model ../stored"), 3),
        "encode_start": (command("encode ../stored ../few.parquet --out z.csv"), 7),
        "encode_texts": (texts, 1),
    }
    report: dict[str, Any] = {"release": {"commit": COMMIT}}
    for name, (timed, rounds) in work.items():
        if only and name not in only:
            continue
        say(f"Timing {name}")
        if name in ("audit_model", "encode_start") and not (scratch / "stored").exists():
            work["geometry"][0](release)
        if name == "encode_texts":
            reading = f"--text text --backbone {BACKBONE} --sensitive secret --strength 1"
            command(f"fit ../labelled.parquet {reading} --out reader")(ours)
        turns = [(timed(ours), timed(release)) for _ in range(rounds)]
        seconds = dict(zip(("ours", "release"), zip(*turns, strict=True), strict=True))
        report[f"{name}_speedup"] = median(seconds["release"]) / median(seconds["ours"])
        report["release"][f"{name}_seconds"] = seconds
        say(f"{report[f'{name}_speedup']:.2f} times as fast: {seconds}")
    return report


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        print(json_bytes(against_the_release(Path(folder), sys.argv[1:])).decode())
