"""Commands for sweeps: now, on a schedule, on a cluster."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from infocensor.pipelines.names import DEFAULT_POOL, driver_pool
from infocensor.project.folder import Project
from infocensor.support.errors import refuse_idle

if TYPE_CHECKING:
    from infocensor.support.runtime import DeviceChoice

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_pool_option = click.option(
    "--pool", default=DEFAULT_POOL, show_default=True, help="The work pool."
)


@click.command()
@click.argument("spec", metavar="SPEC.yaml", type=_EXISTING_FILE)
@click.option("--dry-run", is_flag=True, help="List the jobs and how many are cached.")
@click.option("--pool", help="Run on this work pool.  [default: compute.pool, or this machine]")
def sweep(spec: Path, dry_run: bool, pool: str | None) -> None:
    """Run a grid over tasks, methods, seeds and any key of params.yaml."""
    from infocensor.pipelines.sweep import list_jobs, run_sweep

    project = Project.find(Path.cwd())
    pool = pool or project.params.compute.pool
    if dry_run:
        click.echo(list_jobs(project, spec))
    else:
        run_sweep(project, spec, pool)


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
def deploy(
    spec: Path | None,
    pool: str,
    cron: str | None,
    timezone: str | None,
    dead_after: int,
    kubernetes_template: Path | None,
) -> None:
    """Set up the server in PREFECT_API_URL: pools, deployments, schedule and automation."""
    if cron and spec is None:
        raise click.UsageError("--cron needs the SPEC.yaml to run.")
    refuse_idle(("--timezone", timezone and not cron, "--cron"))
    from infocensor.pipelines import deploy as deployment

    scheduled = (
        deployment.Sweep(Project.find(Path.cwd()).root, spec, cron, timezone or "UTC")
        if spec
        else None
    )
    lines = deployment.deploy(
        pool, scheduled, dead_after=dead_after, kubernetes_template=kubernetes_template
    )
    click.echo("\n".join(lines))


@click.command()
@_pool_option
@click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
@click.option(
    "--workers", type=click.IntRange(min=1), help="[default: one per GPU, or else one per core]"
)
@click.option(
    "--driver", is_flag=True, help="Run scheduled sweeps, on the machine that has the project."
)
def worker(pool: str, device: "DeviceChoice", workers: int | None, driver: bool) -> None:
    """Start one worker per GPU, pinned to it, or CPU workers where there is none."""
    from infocensor.pipelines.workers import run_workers
    from infocensor.support.runtime import worker_devices

    refuse_idle(("--device", driver and device != "auto", "a worker for jobs, not --driver"))
    if driver:
        raise SystemExit(run_workers(driver_pool(pool), [""] * (workers or 1)))
    raise SystemExit(run_workers(pool, worker_devices(device, workers, threads=1)))


COMMANDS = (sweep, deploy, worker)
