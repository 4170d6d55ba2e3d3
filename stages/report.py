"""Builds the one-page report from the ledgers of the run and of its studies."""

from pathlib import Path

from infocensor.jobs.ledger import Ledger, read_ledger
from infocensor.project.folder import Project
from infocensor.report.outputs import report_files, study_files
from infocensor.report.page import Part, page_files
from infocensor.support.files import sha256, write_files, write_text
from infocensor.support.settings import yaml_text


def _mirrored(project: Project, ledger: Ledger, files: dict[str, bytes]) -> Part:
    """Mirrors a ledger to MLflow, and returns its part of the page with a link to that run.

    The run may not exist yet, because a stage that DVC restored from its cache has logged nothing.
    """
    project.mirror.try_update(ledger, files, last=False)
    return Part(ledger, files, project.mirror.report_link(ledger, files))


def run(project: Project) -> Path:
    """Writes the report, mirrors it to MLflow, and returns the path of its index.html."""
    ledger = read_ledger(project.ledger_file)
    main, studies = _mirrored(project, ledger, report_files(ledger)), {}
    for name in project.params.studies.listed():
        study = read_ledger(project.study_ledger(name))
        studies[name] = _mirrored(project, study, study_files(name, study))
    # `compute` is left out of the page: it changes no result, and it names the user's servers.
    params = project.params.model_dump(mode="json", exclude={"compute"}, context="brief")
    page = page_files(main, studies, yaml_text(params))
    write_files(project.reports, page)
    part_files = {
        file_name: content
        for part in (main, *studies.values())
        for file_name, content in part.files.items()
    }
    project.mirror.try_update(ledger, part_files | page, last=False)
    project.mark_current()
    write_files(project.reports, project.mirror.redirect_pages())
    # DVC does not cache this output. So it runs this stage also when it has restored all others,
    # as after a change is reverted, and MLflow learns which runs are current.
    write_text(project.root / "artifacts" / "mirrored.txt", f"{sha256(project.ledger_file)}\n")
    return project.reports / "index.html"
