"""Running a sweep: its jobs, its report, and a Prefect table that links to the MLflow runs."""

from functools import partial
from pathlib import Path
from typing import Any

from infocensor.jobs.ledger import Ledger
from infocensor.jobs.reuse import reusable_results
from infocensor.pipelines.execute import execute, orchestration
from infocensor.pipelines.names import slug
from infocensor.pipelines.sweep_spec import read_spec, sweep_plan
from infocensor.project.folder import Project
from infocensor.report.bundle import headline_table, write_report
from infocensor.report.summary import summary_row
from infocensor.stages.attack import measure
from infocensor.support.files import write_bytes
from infocensor.support.progress import say
from infocensor.support.text import percent


def list_jobs(project: Project, spec_file: Path) -> str:
    plan, _ = sweep_plan(project, read_spec(spec_file))
    project.adopt_results()
    cached = reusable_results(plan.jobs.values(), project.store)
    lines = [
        f"{'cached' if key in cached else 'to run'}  {key[:8]}  {job.label()}"
        for key, job in plan.jobs.items()
    ]
    counts = f"{len(cached)} cached, {len(plan.jobs) - len(cached)} to run"
    return "\n".join([*lines, f"{len(plan.entries)} models, {len(plan.jobs)} jobs: {counts}"])


def _table_rows(project: Project, ledger: Ledger) -> list[dict[str, Any]]:
    rows = []
    for entry in ledger.entries:
        link = project.mirror.link(ledger, entry)
        for split in entry.splits:
            row = summary_row(ledger, entry, split)
            figures = {n: percent(row[n]) for n in ("accuracy", "basic", "decensor", "majority")}
            mlflow = f"[run]({link})" if link else "not mirrored: run `infocensor sync`"
            rows.append(
                {
                    "model": entry.name,
                    "split": split,
                    "status": row["status"],
                    **figures,
                    "mlflow": mlflow,
                }
            )
    return rows


def compute_sweep(project: Project, spec_file: Path, pool: str | None) -> str:
    """The body of a sweep's flow. Returns its headline table."""
    from prefect.artifacts import create_table_artifact

    spec = read_spec(spec_file)
    name, (plan, sources) = spec.name, sweep_plan(project, spec)
    claim = plan.claim(project.store)
    project.adopt_results()
    for source in sources:
        source.upload(project.store)
    ledger = measure(project, plan, partial(execute, project, pool))
    write_bytes(project.sweep_ledgers / f"{name}.json", ledger.dump())
    project.store.remove(claim)
    folder = project.reports / "sweeps" / name
    files = write_report(ledger, folder)
    project.mirror.try_update(ledger, files)
    description = f"Results of the sweep {name}, in percent."
    create_table_artifact(_table_rows(project, ledger), f"infocensor-{slug(name)}", description)
    say(f"The report is in {folder}")
    return headline_table(ledger, files)


def run_sweep(project: Project, spec_file: Path, pool: str | None) -> None:
    """The flow that a schedule would run. A wrong file fails before Prefect starts."""
    sweep_plan(project, spec := read_spec(spec_file))
    with orchestration(project, pool):
        from infocensor.pipelines.entrypoints import sweep_flow

        flow = sweep_flow.with_options(flow_run_name=spec.name, log_prints=False)
        flow(str(project.root), str(spec_file.resolve()), pool)
