"""`python -m benchmarks.overhead`: how `dvc repro` spends the cores, in a fresh clone on Linux."""

import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.watching import watched
from infocensor.jobs.ledger import read_ledger
from infocensor.project.folder import Project
from infocensor.support.files import json_bytes, write_json
from infocensor.support.runtime import cpu_cores

WORK = ("train", "auxiliary", "grid", "classical")


def main() -> None:
    project = Project.find(Path.cwd())
    if (project.state / "store").exists():
        raise SystemExit("Jobs have run here already. Measure in a fresh clone.")
    used = watched([sys.executable, "-m", "dvc", "repro"], memory=False)
    if used.status:
        raise SystemExit(used.status)
    if not used.worker_seconds:
        raise SystemExit("No worker was seen, so nothing can be said of their time.")
    by_kind = defaultdict[str, float](float)
    for result in read_ledger(project.ledger_file).results.values():
        by_kind[result.job["kind"]] += result.seconds
    shares = {kind: seconds / (cpu_cores() * used.seconds) for kind, seconds in by_kind.items()}
    work = sum(shares[kind] for kind in WORK)
    # A job's own clock also runs while other processes have its core, and hides them.
    on_a_core = used.worker_seconds / sum(by_kind.values())
    report = {
        "format_version": 1,
        "overhead": 1 - work,
        "overhead_by_processor_time": 1 - work * on_a_core,
        "shares": shares,
        "seconds": used.seconds,
    }
    write_json(project.reports / "bench_overhead.json", report)
    print(json_bytes(report).decode())


if __name__ == "__main__":
    main()
