"""Commands that set up and maintain a project."""

import shlex
from pathlib import Path

import click

from infocensor.cli.shared import plain_warnings
from infocensor.project.folder import Project
from infocensor.project.profiles import PROFILES, apply_profile, switch_on_studies
from infocensor.project.scaffold import create_project, upgrade_project
from infocensor.support.errors import InputError
from infocensor.support.files import write_text


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--profile", type=click.Choice(PROFILES), default="cpu", show_default=True)
def init(directory: Path, profile: str) -> None:
    """Make a DVC project in DIR, ready for `dvc repro`."""
    create_project(directory, profile)
    click.echo(
        f"Made a project with the {profile} profile. "
        f"Next: cd {shlex.quote(str(directory))} && dvc repro"
    )


@click.command()
def upgrade() -> None:
    """Bring a project made by `init` up to the installed version."""
    backups = upgrade_project(Project.find(Path.cwd()))
    click.echo("The pipeline files are current.")
    for backup in backups:
        click.echo(f"The file as it was before is kept as {backup.name}.")


@click.command()
@click.argument("name", type=click.Choice(PROFILES))
def profile(name: str) -> None:
    """Rewrite the schedules and InfoCensor's recipe in params.yaml, keeping its comments."""
    for key, value in apply_profile(Project.find(Path.cwd()).params_file, name).items():
        click.echo(f"Replaced your {key}: {value}", err=True)
    click.echo(f"params.yaml now has the {name} schedules and InfoCensor recipe.")


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
def studies(names: tuple[str, ...]) -> None:
    """Switch on the named studies in params.yaml.

    They are table2, table3, figure3 to figure9, and frontier. With no NAME, all are switched on,
    with at least three seeds. A study that is listed already keeps its settings. To switch one
    off, delete it from `studies`, leaving {} if it was the last.
    """
    listed = switch_on_studies(Project.find(Path.cwd()).params_file, names)
    click.echo(f"Switched on: {', '.join(listed)}. Next: dvc repro")


@click.group()
def data() -> None:
    """Manage a project's datasets."""


@data.command()
@click.argument("name")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@plain_warnings()
def add(name: str, paths: tuple[str, ...]) -> None:
    """Check a download, register it with DVC and switch its tasks on.

    NAME is health, utkface, twitter or a dataset of your own under `preprocess` in params.yaml.
    Each PATH is a file, a folder, a zip or tar archive, a glob of tables or an fsspec URL.
    """
    from infocensor.data.preprocess import describe
    from infocensor.project.registration import add_dataset

    project = Project.find(Path.cwd())
    click.echo(f"Checking {name}…", err=True)
    record, tasks = add_dataset(project, name, paths)
    click.echo(f"{describe(name, record)}\nSwitched on: {', '.join(tasks)}. Next: dvc repro")


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=5000, show_default=True)
def ui(port: int) -> None:
    """Serve the project's MLflow UI on loopback, and print links to its comparisons.

    If the project uses an MLflow server, this only prints the links to that server.
    """
    from infocensor.project.sync import end_abandoned_runs, sync_project
    from infocensor.tracking.mirror import UI_ADDRESS
    from infocensor.tracking.ui import HOST, check_port_is_free, serve
    from infocensor.tracking.views import view_links

    project = Project.find(Path.cwd())
    mirror = project.mirror
    if not mirror.is_served:
        check_port_is_free(port)
        write_text(project.home / UI_ADDRESS, f"http://{HOST}:{port}")
    mirror.describe()
    try:
        # Results that `dvc pull` brought are not in MLflow yet.
        if project.ledgers():
            sync_project(project)
        else:
            end_abandoned_runs(project)
    except InputError as error:
        click.echo(f"Warning: {error}", err=True)

    def show_links() -> None:
        ending = "" if mirror.is_served else " Stop it with Ctrl-C."
        click.echo(f"The MLflow UI is at {mirror.address()}.{ending}")
        for name, link in view_links(mirror.client, mirror.address()).items():
            click.echo(f"  {name}: {link}")

    if mirror.is_served:
        return show_links()
    raise SystemExit(serve(mirror.uri, project.home, port, show_links))


@click.command()
def sync() -> None:
    """Rebuild the MLflow mirror from the result files, also after the folder has moved."""
    from infocensor.project.sync import sync_project

    click.echo(f"MLflow holds all {sync_project(Project.find(Path.cwd()))} models of this project.")


@click.group()
def store() -> None:
    """Manage the job cache."""


@store.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be freed.")
@click.option(
    "--keep-days",
    type=click.FloatRange(min=0),
    default=0,
    help="Also keep results newer than this many days. Use it if other projects share the store.",
)
def prune(dry_run: bool, keep_days: float) -> None:
    """Delete cached jobs, except those of the latest run and its studies and sweeps.

    Jobs of an unfinished run are kept for 14 days.
    """
    from infocensor.jobs.ledger import read_ledger
    from infocensor.jobs.pruning import prune as prune_store
    from infocensor.support.files import sha256

    project = Project.find(Path.cwd())

    # A run drops its claim on its jobs after it writes its ledger. So the ledgers must be read
    # after pruning has begun, or the jobs of a run that finishes in between would be deleted.
    def keys_in_use() -> set[str]:
        paths = [*project.ledgers(), *project.split_ledgers()]
        keys = {key for path in paths for key in read_ledger(path).results}
        return keys | set(map(sha256, project.processed("*").parent.rglob("*.parquet")))

    pruned = prune_store(project.store, keys_in_use, keep_days=keep_days, dry_run=dry_run)
    claimed = ""
    if pruned.unfinished_runs:
        claimed = f", in part for {pruned.unfinished_runs} unfinished runs"
    click.echo(
        f"{'Would free' if dry_run else 'Freed'} {pruned.freed_bytes / 1e6:,.1f} MB, with "
        f"{pruned.results:,} results. {pruned.kept_bytes / 1e6:,.1f} MB stay{claimed}."
    )


COMMANDS = (init, upgrade, profile, studies, data, ui, sync, store)
