"""Commands that run jobs: the stages of dvc.yaml, and sweeps, here or on a cluster."""

import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from infocensor.pipelines import DEFAULT_PODS, DEFAULT_POOL, driver_pool
from infocensor.project.folder import Project
from infocensor.support.errors import reject_unused_options

if TYPE_CHECKING:
    from infocensor.support.runtime import DeviceChoice

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_pool_option = click.option(
    "--pool", default=DEFAULT_POOL, show_default=True, help="The work pool."
)


def _interrupt_on_termination() -> None:
    """Treats SIGTERM as Ctrl-C, so that the jobs are stopped and MLflow is told."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@click.group(hidden=True)
@click.pass_context
def stage(context: click.Context) -> None:
    """Run one stage of dvc.yaml. Use `dvc repro`, which runs those that are out of date."""
    context.obj = Project.find(Path.cwd())
    _interrupt_on_termination()
    # Most `train` stages find their model trained already, and start no worker.
    if context.invoked_subcommand in ("attack", "study"):
        from infocensor.support.processes import preloading

        context.with_resource(preloading())


@stage.command()
@click.pass_obj
def fetch(project: Project) -> None:
    """Check params.yaml and the data sources, and download those that can be fetched."""
    from infocensor.stages.fetch import run

    run(project)


@stage.command()
@click.pass_obj
def fingerprint(project: Project) -> None:
    """Hash the code that the stages run."""
    from infocensor.stages.fingerprint import run

    run(project)


@stage.command()
@click.pass_obj
def plan(project: Project) -> None:
    """Work out the jobs of every later stage."""
    from infocensor.pipelines.plan import project_plan, project_sources
    from infocensor.pipelines.study_plan import study_plan
    from infocensor.stages.plan import run

    params, sources = project.params, project_sources(project)
    studies = {name: study_plan(params, sources, name) for name in params.studies.listed()}
    click.echo(run(project, project_plan(project), studies))


@stage.command()
@click.argument("dataset")
@click.pass_obj
def preprocess(project: Project, dataset: str) -> None:
    """Convert DATASET's source to Parquet."""
    from infocensor.stages.preprocess import run

    click.echo(run(project, dataset))


@stage.command()
@click.argument("task")
@click.argument("method")
@click.pass_obj
def train(project: Project, task: str, method: str) -> None:
    """Train METHOD on TASK, for every seed."""
    from infocensor.pipelines import execute
    from infocensor.pipelines.plan import project_plan
    from infocensor.stages.train import run

    run_jobs = partial(execute.train, project, f"train@{task}-{method}")
    run(project, project_plan(project), task, method, run_jobs)


@stage.command()
@click.argument("split")
@click.pass_obj
def attack(project: Project, split: str) -> None:
    """Attack and certify every model under the auxiliary split SPLIT."""
    from infocensor.pipelines import execute
    from infocensor.pipelines.plan import project_plan
    from infocensor.stages.attack import run

    whole_run = project_plan(project)
    run(project, whole_run, split, partial(execute.attack, project, f"attack@{split}", whole_run))


@stage.command()
@click.pass_obj
def aggregate(project: Project) -> None:
    """Write the tables and metrics, and mirror them to MLflow."""
    from infocensor.stages.aggregate import run

    click.echo(run(project))


@stage.command()
@click.argument("name")
@click.pass_obj
def study(project: Project, name: str) -> None:
    """Run the study NAME, and write its table or figure."""
    from infocensor.pipelines.execute import execute
    from infocensor.pipelines.plan import project_sources
    from infocensor.pipelines.study_plan import study_plan
    from infocensor.stages.study import run

    run_jobs = partial(execute, project, project.params.compute.pool, name)
    run(project, name, study_plan(project.params, project_sources(project), name), run_jobs)


@stage.command()
@click.pass_obj
def report(project: Project) -> None:
    """Write the report page, reports/index.html."""
    from infocensor.stages.report import run

    click.echo(f"The report is {run(project)}")


@click.command()
@click.argument("spec", metavar="SPEC.yaml", type=_EXISTING_FILE)
@click.option("--dry-run", is_flag=True, help="List the jobs and how many are cached.")
@click.option("--pool", help="Run on this work pool.  [default: compute.pool, or this machine]")
def sweep(spec: Path, dry_run: bool, pool: str | None) -> None:
    """Run a grid over tasks, methods, seeds and any key of params.yaml."""
    from infocensor.support.processes import preloading

    _interrupt_on_termination()
    with preloading():
        from infocensor.pipelines.sweep import list_jobs, run_sweep

        project = Project.find(Path.cwd())
        if dry_run:
            click.echo(list_jobs(project, spec))
        else:
            run_sweep(project, spec, pool or project.params.compute.pool)


@click.command()
@click.argument("spec", metavar="[SPEC.yaml]", type=_EXISTING_FILE, required=False)
@_pool_option
@click.option("--cron", help="Run SPEC.yaml on this schedule, such as '0 2 * * *'.")
@click.option("--timezone", help="The schedule's time zone.  [default: UTC]")
@click.option(
    "--dead-after",
    type=click.IntRange(min=40),
    default=90,
    show_default=True,
    help="Seconds without a heartbeat after which a run counts as crashed.",
)
@click.option(
    "--kubernetes-template",
    type=_EXISTING_FILE,
    help="Make the pool a Kubernetes one, from this job template.",
)
@click.option(
    "--concurrency-limit",
    type=click.IntRange(min=1),
    help="The most jobs that the pool starts at a time. The others wait in its queue.  "
    f"[default: as it is, or {DEFAULT_PODS} for Kubernetes]",
)
def deploy(
    spec: Path | None,
    pool: str,
    cron: str | None,
    timezone: str | None,
    dead_after: int,
    kubernetes_template: Path | None,
    concurrency_limit: int | None,
) -> None:
    """Set up the server in PREFECT_API_URL: pools, deployments, schedule and automation."""
    if cron and spec is None:
        raise click.UsageError("--cron needs the SPEC.yaml to run.")
    reject_unused_options(("--timezone", timezone and not cron, "--cron"))
    from infocensor.pipelines import deploy as deployment

    scheduled = None
    if spec:
        scheduled = deployment.Sweep(Project.find(Path.cwd()).root, spec, cron, timezone or "UTC")
    lines = deployment.deploy(
        pool,
        scheduled,
        dead_after=dead_after,
        kubernetes_template=kubernetes_template,
        concurrency_limit=concurrency_limit,
    )
    click.echo("\n".join(lines))


@click.command()
@_pool_option
@click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
@click.option("--workers", type=click.IntRange(min=1), help="[default: one per core]")
@click.option(
    "--driver", is_flag=True, help="Run scheduled sweeps, on the machine that has the project."
)
def worker(pool: str, device: "DeviceChoice", workers: int | None, driver: bool) -> None:
    """Start this machine's workers. Up to four share each GPU, and the others use the cores."""
    from infocensor.pipelines.workers import run_workers
    from infocensor.support.resources import Worker, plan_workers

    reject_unused_options(
        ("--device", driver and device != "auto", "a worker for jobs, not --driver")
    )
    if driver:
        raise SystemExit(run_workers(driver_pool(pool), [Worker()] * (workers or 1)))
    raise SystemExit(run_workers(pool, plan_workers(device, workers, threads=1)))


COMMANDS = (stage, sweep, deploy, worker)
