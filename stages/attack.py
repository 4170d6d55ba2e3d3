"""Attacks and certifies every model under every split, after deriving the extra baselines."""

from infocensor.jobs.ledger import Execute, Ledger, Plan
from infocensor.jobs.store import Result
from infocensor.project.folder import Project
from infocensor.project.model_files import check_kept_out_of_dvc
from infocensor.support.errors import InputError
from infocensor.support.files import atomic, write_bytes
from infocensor.support.runtime import FLOAT32_VARIABLE


def measure(project: Project, plan: Plan, execute: Execute) -> Ledger:
    """Runs all of the plan's jobs and returns its ledger. MLflow gets each result on arrival."""
    results: dict[str, Result] = {}

    def on_results(new_results: dict[str, Result]) -> None:
        results.update(new_results)
        project.mirror.try_update(plan.ledger(results), last=False)

    execute(list(plan.jobs.values()), on_results)
    return plan.ledger(results)


def run(project: Project, plan: Plan, execute: Execute) -> None:
    """Measures the trained models, and writes the ledger and the extra baselines' folders."""
    check_kept_out_of_dvc(project.root)
    claim = plan.claim(project.store)
    trained = [entry for entry in plan.entries if entry.method in project.params.run.methods]
    for entry in trained:
        folder = project.model_folder(entry.task, entry.method) / entry.folder
        # DVC does not notice a changed library, and the results must describe the models that
        # DVC holds.
        if project.store.adopt(folder).key != entry.model:
            raise InputError(
                f"{folder} was trained with other code or libraries than are here now, or with "
                f"another {FLOAT32_VARIABLE}. Run `dvc repro --force`, which computes only the "
                "jobs that changed."
            )
    # The baselines' files are exported below, so a model that has lost its files is made again.
    for entry in plan.entries:
        project.store.forget_if_files_missing(entry.model)
    ledger = measure(project, plan, execute)
    with atomic(project.root / "artifacts" / "baselines", folder=True) as folder:
        for entry in plan.entries:
            if entry not in trained:
                name = f"{entry.task}-{entry.method}/{entry.folder}"
                project.store.export(ledger.results[entry.model], folder / name)
    write_bytes(project.ledger_file, ledger.dump())
    project.record_refutations()
    project.store.remove(claim)
