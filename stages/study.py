"""Runs one study, and writes its ledger and its table or figure."""

from dataclasses import replace

from infocensor.jobs.ledger import Execute, Plan
from infocensor.project.folder import Project
from infocensor.report.outputs import study_files
from infocensor.stages.attack import measure
from infocensor.support.files import write_bytes, write_files


def run(project: Project, name: str, plan: Plan, execute: Execute) -> None:
    """Runs the study's plan, writes its ledger and report files, and mirrors them to MLflow."""
    claim = plan.claim(project.store)
    project.adopt_models()
    ledger = measure(project, replace(plan, origin=project.origin), execute)
    files = study_files(name, ledger)
    write_bytes(project.study_ledger(name), ledger.dump())
    project.store.remove(claim)
    write_files(project.reports, files)
    project.mirror.try_update(ledger, files)
