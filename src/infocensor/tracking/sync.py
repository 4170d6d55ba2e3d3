"""Rebuilding the mirror from a project's result files."""

from collections.abc import Callable

from infocensor.errors import InputError
from infocensor.ledger import Ledger, read_ledger
from infocensor.project import Project
from infocensor.report.bundle import report_files
from infocensor.report.page import Part, page_files
from infocensor.report.study_files import study_files
from infocensor.yaml_files import yaml_text


def mirrored_page(
    project: Project, update: Callable[[Ledger, dict[str, bytes]], None]
) -> dict[str, bytes]:
    """The page links to the runs of its tables and figures, so those are mirrored first."""

    def mirrored(ledger: Ledger, files: dict[str, bytes]) -> Part:
        update(ledger, files)
        return Part(ledger, files, project.mirror.report_link(ledger, files))

    ledger = read_ledger(project.ledger_file)
    main, studies = mirrored(ledger, report_files(ledger)), {}
    for name in project.params.studies.listed():
        own = read_ledger(project.study_ledger(name))
        studies[name] = mirrored(own, study_files(name, own))
    # `compute` changes no result, and names the user's servers.
    params = project.params.model_dump(mode="json", exclude={"compute"})
    page = page_files(main, studies, yaml_text(params))
    everything = {n: c for part in (main, *studies.values()) for n, c in part.files.items()}
    update(ledger, everything | page)
    return page


def sync_project(project: Project) -> int:
    """Returns the number of models in the ledgers of `dvc repro`, its studies and every sweep."""
    studies = sorted(project.study_ledger("*").parent.glob("*.json"))
    paths = [project.ledger_file, *studies, *sorted(project.sweep_ledgers.glob("*.json"))]
    ledgers = {path: read_ledger(path) for path in paths if path.is_file()}
    if not ledgers:
        raise InputError(f"{project.root} has no results yet. Run `dvc repro` or a sweep first.")
    project.adopt_models()
    for path, ledger in ledgers.items():
        files = None
        if all(map(ledger.is_complete, ledger.entries)):
            files = study_files(path.stem, ledger) if path in studies else report_files(ledger)
        project.mirror.update(ledger, files)
    page_parts = [project.ledger_file, *map(project.study_ledger, project.params.studies.listed())]
    if all(path in ledgers for path in page_parts):
        mirrored_page(project, project.mirror.update)
    return len(
        {
            (e.task, e.model)
            for ledger in ledgers.values()
            for e in ledger.entries
            if e.model in ledger.results
        }
    )
