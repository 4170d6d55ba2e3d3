"""Builds the one-page report from the ledgers of the run and of its studies."""

from pathlib import Path

from infocensor.jobs.ledger import Ledger, read_ledger
from infocensor.project.folder import Project
from infocensor.report.outputs import report_files, study_files
from infocensor.report.page import Part, page_files
from infocensor.support.files import write_files
from infocensor.support.settings import yaml_text


def _mirrored(project: Project, ledger: Ledger, files: dict[str, bytes]) -> Part:
    """The page links to each part's run, which a stage restored from DVC's cache has not made."""
    project.mirror.try_update(ledger, files, last=False)
    return Part(ledger, files, project.mirror.report_link(ledger, files))


def run(project: Project) -> Path:
    ledger = read_ledger(project.ledger_file)
    main, studies = _mirrored(project, ledger, report_files(ledger)), {}
    for name in project.params.studies.listed():
        study = read_ledger(project.study_ledger(name))
        studies[name] = _mirrored(project, study, study_files(name, study))
    # `compute` changes no result, and names the user's servers.
    params = project.params.model_dump(mode="json", exclude={"compute"}, context="brief")
    page = page_files(main, studies, yaml_text(params))
    write_files(project.reports, page)
    everything = {n: c for part in (main, *studies.values()) for n, c in part.files.items()}
    project.mirror.try_update(ledger, everything | page, last=False)
    write_files(project.reports, project.mirror.signposts())
    return project.reports / "index.html"
