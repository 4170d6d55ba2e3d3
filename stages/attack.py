"""Attacks and certifies every model under one auxiliary split."""

from infocensor.jobs.ledger import Execute, Ledger, Plan
from infocensor.jobs.store import Result
from infocensor.project.folder import Project
from infocensor.support.errors import InputError
from infocensor.support.files import write_bytes
from infocensor.support.runtime import FLOAT32_VARIABLE


def measure(project: Project, plan: Plan, execute: Execute) -> Ledger:
    """Runs all of the plan's jobs and returns its ledger. MLflow gets each result on arrival."""
    results: dict[str, Result] = {}

    def on_results(new_results: dict[str, Result]) -> None:
        results.update(new_results)
        project.mirror.try_update(plan.ledger(results), last=False)

    execute(plan, list(plan.jobs.values()), on_results)
    return plan.ledger(results)


def run(project: Project, plan: Plan, split: str, execute: Execute) -> None:
    """Measures the trained models, and writes the ledger of this split."""
    if split not in project.params.run.splits:
        raise InputError(f"'{split}' is not among run.splits in params.yaml.")
    claim = plan.claim(project.store)
    for entry in plan.entries:
        folder = project.model_folder(entry.task, entry.method) / entry.folder
        # DVC does not notice a changed library, and the results must describe the models that
        # DVC holds.
        if project.store.adopt(folder).key != entry.model:
            raise InputError(
                f"{folder} was trained with other code or libraries than are here now, or with "
                f"another {FLOAT32_VARIABLE}. Run `dvc repro --force`, which computes only the "
                "jobs that changed."
            )
    ledger = measure(project, plan.under_split(split), execute)
    write_bytes(project.split_ledger(split), ledger.dump())
    project.record_refutations()
    project.store.remove(claim)
