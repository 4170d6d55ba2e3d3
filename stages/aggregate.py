"""Joins the splits' results, builds the reports from them, and mirrors them to MLflow."""

from itertools import product

from infocensor.jobs.ledger import join_splits, read_ledger
from infocensor.project.folder import Project
from infocensor.report.outputs import headline_table, metrics_files, write_report
from infocensor.support.errors import InputError
from infocensor.support.files import write_bytes, write_folder


def run(project: Project) -> str:
    """Writes the reports and returns the headline table.

    It raises an InputError if the ledger lacks a model or a split that params.yaml asks for.
    """
    listed = project.params.run
    ledger = join_splits([read_ledger(project.split_ledger(split)) for split in listed.splits])
    present = {(e.task, e.method, e.seed, split) for e in ledger.entries for split in e.splits}
    for task, method, seed, split in product(
        listed.tasks, listed.methods + listed.baselines, listed.seeds, listed.splits
    ):
        if (task, method, seed, split) not in present and project.params.applies(method, task):
            raise InputError(
                f"Results are missing for {task}-{method}, seed {seed}, split {split}. "
                "Run `dvc repro`."
            )
    files = write_report(ledger, project.reports)
    write_bytes(project.ledger_file, ledger.dump())
    write_folder(project.root / "metrics", metrics_files(ledger))
    project.record_refutations()
    project.mirror.try_update(ledger, files)
    project.mark_current()
    return headline_table(ledger, files)
