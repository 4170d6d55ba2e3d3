"""Rebuilding the MLflow mirror from a project's result files."""

from infocensor.jobs.ledger import read_ledger
from infocensor.jobs.progress import keys_in_progress
from infocensor.project.folder import Project
from infocensor.report.outputs import report_files, study_files
from infocensor.report.page import PAGE_FILES
from infocensor.support.errors import InputError
from infocensor.support.files import write_files


def end_abandoned_runs(project: Project) -> None:
    """Marks as KILLED the MLflow runs of trainings that were killed together with their driver."""
    # A pool's jobs outlive the driver that submitted them.
    resumed = keys_in_progress(project.store) if project.params.compute.pool else ()
    project.mirror.try_end_abandoned(resumed)


def sync_project(project: Project) -> int:
    """Logs the results of `dvc repro`, its studies and every sweep to MLflow.

    Returns the number of trained models among them.
    """
    end_abandoned_runs(project)
    studies = project.study_ledgers()
    ledgers = {path: read_ledger(path) for path in project.ledgers()}
    if not ledgers:
        raise InputError(f"{project.root} has no results yet. Run `dvc repro` or a sweep first.")
    project.adopt_models()
    on_page = {project.ledger_file, *map(project.study_ledger, project.params.studies.listed())}
    page_artifacts: dict[str, bytes] = {}
    for path, ledger in ledgers.items():
        files = None
        if all(map(ledger.is_complete, ledger.entries)):
            files = study_files(path.stem, ledger) if path in studies else report_files(ledger)
            if path in on_page:
                page_artifacts |= files
        project.mirror.update(ledger, files)
    # The page is read from disk, not rebuilt, since params.yaml may have changed after it was made.
    page = [project.reports / name for name in PAGE_FILES]
    if on_page <= set(ledgers) and all(path.is_file() for path in page):
        page_artifacts |= {path.name: path.read_bytes() for path in page}
        project.mirror.update(ledgers[project.ledger_file], page_artifacts)
    project.mark_current()
    write_files(project.reports, project.mirror.redirect_pages())
    done = (e for ledger in ledgers.values() for e in ledger.entries if e.model in ledger.results)
    return len({(entry.task, entry.model) for entry in done})
