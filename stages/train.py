"""Trains one method on one task, for every seed."""

import pandas as pd

from infocensor.jobs.base import cached_results, with_needs
from infocensor.jobs.ledger import Execute, Plan
from infocensor.jobs.store import Result
from infocensor.project.folder import Project
from infocensor.project.model_files import check_kept_out_of_dvc
from infocensor.support.errors import InputError
from infocensor.support.files import atomic, write_text
from infocensor.support.text import say

# `dvc plots` needs these in every file.
_CURVE_COLUMNS = ["seed", "epoch", "task_loss", "validation_accuracy"]


def run(project: Project, plan: Plan, task: str, method: str, execute: Execute) -> None:
    """Trains the models of this task and method, and writes their folders and learning curves."""
    entries = [entry for entry in plan.entries if (entry.task, entry.method) == (task, method)]
    listed = project.params.run
    if task not in listed.tasks or method not in listed.methods + listed.baselines:
        raise InputError(
            f"{task}-{method} is not among the tasks and methods under `run` in params.yaml."
        )
    curves_file = project.root / "artifacts" / "curves" / f"{task}-{method}.csv"
    if not entries:
        # DVC pairs every task with every method, and needs each pair's outputs.
        with atomic(project.model_folder(task, method), folder=True) as folder:
            write_text(folder / "SKIPPED.txt", f"{method} does not apply to {task}.\n")
        write_text(curves_file, ",".join(_CURVE_COLUMNS) + "\n")
        return
    check_kept_out_of_dvc(project.root)
    results: dict[str, Result] = {}
    # The claim protects the jobs from pruning, until the `attack` stage removes it.
    plan.claim(project.store)
    jobs = [plan.jobs[entry.model] for entry in entries]
    stored = cached_results(jobs, project.store)
    execute(plan, jobs, results.update)

    curves = []
    with atomic(project.model_folder(task, method), folder=True) as folder:
        for entry in entries:
            result = results[entry.model]
            project.store.export(result, folder / entry.folder)
            # A method with no epochs of its own shows those of the model that it starts from.
            base_result = results[with_needs([plan.jobs[entry.model]])[0].key]
            history = result.summary["history"] or base_result.summary["history"]
            for epoch, metrics in enumerate(history, 1):
                labels = {"seed": entry.seed}
                if entry.fold is not None:
                    labels["fold"] = entry.fold
                curves.append({**labels, "epoch": epoch, **metrics})
            if result.summary["diverged"]:
                say(
                    f"Warning: {entry.name} diverged: its loss is not finite. "
                    "Lower the learning rate (lr) or the method's loss weights in params.yaml."
                )
    # If these equal the last run's models, DVC skips the `attack` stage. So any certificate that
    # the last run refuted is recorded in their new folders here.
    project.record_refutations()
    table = pd.DataFrame(curves)
    table = table.reindex(columns=list(dict.fromkeys([*_CURVE_COLUMNS, *table])))
    write_text(curves_file, table.to_csv(index=False))
    # MLflow is slow to import, so only a stage that had to train logs to it. That stage also logs
    # the models that it trained ahead for later stages.
    if any(job.key not in stored for job in jobs):
        project.mirror.try_update(plan.ledger(results))
