"""The commands that dvc.yaml runs."""

import sys
from functools import partial
from pathlib import Path

import click

from infocensor.pipelines.forking import preload_workers
from infocensor.project.folder import Project


@click.group(hidden=True)
@click.pass_context
def stage(context: click.Context) -> None:
    """Run one stage of dvc.yaml. Use `dvc repro`, which knows which ones are due."""
    from infocensor.cli.warm import run_warm

    context.obj = Project.find(Path.cwd())
    if (status := run_warm(context.obj.state, sys.argv[1:])) is not None:
        context.exit(status)


@click.command(hidden=True)
@click.argument("descriptor", type=int)
@click.argument("dvc_id", type=int)
@click.argument("pointer", type=Path)
@click.pass_context
def warm(context: click.Context, descriptor: int, dvc_id: int, pointer: Path) -> None:
    """Run the stages that one `dvc repro` sends. Its first stage starts this."""
    from infocensor.cli.warm import serve

    serve(context.find_root().command.main, descriptor, dvc_id, pointer)


@stage.command()
@click.pass_obj
def fetch(project: Project) -> None:
    from infocensor.stages.fetch import run

    run(project)


@stage.command()
@click.pass_obj
def plugins(project: Project) -> None:
    from infocensor.stages.plugins import run

    run(project)


@stage.command()
@click.argument("dataset")
@click.pass_obj
def preprocess(project: Project, dataset: str) -> None:
    from infocensor.stages.preprocess import run

    click.echo(run(project, dataset))


@stage.command()
@click.argument("task")
@click.argument("method")
@click.pass_obj
def train(project: Project, task: str, method: str) -> None:
    preload_workers()
    from infocensor.pipelines.ahead import training_ahead
    from infocensor.pipelines.plan import project_plan
    from infocensor.stages.train import run

    plan = project_plan(project)
    with training_ahead(project, plan) as execute:
        run(project, plan, task, method, execute)


@stage.command()
@click.pass_obj
def attack(project: Project) -> None:
    preload_workers()
    from infocensor.pipelines.execute import execute
    from infocensor.pipelines.plan import project_plan
    from infocensor.stages.attack import run

    run(project, project_plan(project), partial(execute, project, project.params.compute.pool))


@stage.command()
@click.pass_obj
def aggregate(project: Project) -> None:
    from infocensor.stages.aggregate import run

    click.echo(run(project))


@stage.command()
@click.argument("name")
@click.pass_obj
def study(project: Project, name: str) -> None:
    preload_workers()
    from infocensor.pipelines.execute import execute
    from infocensor.pipelines.plan import project_sources
    from infocensor.pipelines.study_plan import study_plan
    from infocensor.stages.study import run

    plan = study_plan(project.params, project_sources(project), name)
    run(project, name, plan, partial(execute, project, project.params.compute.pool))


@stage.command()
@click.pass_obj
def report(project: Project) -> None:
    from infocensor.stages.report import run

    click.echo(f"The report is {run(project)}")


COMMANDS = (stage, warm)
