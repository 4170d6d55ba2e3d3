"""Builds the reports from the ledger, and mirrors them to MLflow."""

from itertools import product

from infocensor.jobs.ledger import read_ledger
from infocensor.project.folder import Project
from infocensor.report.outputs import headline_table, write_report
from infocensor.support.errors import InputError


def run(project: Project) -> str:
    """Writes the reports and returns the headline table.

    It raises an InputError if the ledger lacks a model or a split that params.yaml asks for.
    """
    ledger, listed = read_ledger(project.ledger_file), project.params.run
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
    project.mirror.try_update(ledger, files)
    return headline_table(ledger, files)
