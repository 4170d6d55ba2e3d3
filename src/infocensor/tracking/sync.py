"""Rebuilding the whole mirror from a project's result files."""

from infocensor.errors import InputError
from infocensor.jobs.store import RESULT_FILE
from infocensor.ledger import read_ledger
from infocensor.project import Project
from infocensor.report.bundle import report_files


def sync_project(project: Project) -> int:
    """Returns the number of models in the ledgers of `dvc repro` and of every sweep."""
    paths = [project.ledger_file, *sorted(project.sweep_ledgers.glob("*.json"))]
    ledgers = [read_ledger(path) for path in paths if path.is_file()]
    if not ledgers:
        raise InputError(f"{project.root} has no results yet. Run `dvc repro` or a sweep first.")
    # After `dvc pull` the models are in artifacts/, but not yet in the store.
    for exported in (project.root / "artifacts").glob(f"*/*/seed-*/{RESULT_FILE}"):
        project.store.adopt(exported.parent)
    for ledger in ledgers:
        whole = all(map(ledger.is_complete, ledger.entries))
        project.mirror.update(ledger, report_files(ledger) if whole else None)
    return len(
        {
            (e.task, e.model)
            for ledger in ledgers
            for e in ledger.entries
            if e.model in ledger.results
        }
    )
