"""Builds the reports from the ledger, and mirrors them to MLflow."""

from itertools import product

from infocensor.jobs.ledger import read_ledger
from infocensor.project.folder import Project
from infocensor.report.outputs import headline_table, write_report
from infocensor.support.errors import InputError


def run(project: Project) -> str:
    ledger, wanted = read_ledger(project.ledger_file), project.params.run
    present = {(e.task, e.method, e.seed, split) for e in ledger.entries for split in e.splits}
    for row in product(
        wanted.tasks, wanted.methods + wanted.baselines, wanted.seeds, wanted.splits
    ):
        if row not in present and project.params.applies(row[1], row[0]):
            raise InputError(
                "Results are missing for {}-{}, seed {}, split {}. Run `dvc repro`.".format(*row)
            )
    files = write_report(ledger, project.reports)
    project.mirror.try_update(ledger, files)
    return headline_table(ledger, files)
