"""The commands that dvc.yaml runs."""

from functools import partial
from pathlib import Path

import click

from infocensor.project.folder import Project


@click.group(hidden=True)
@click.pass_context
def stage(context: click.Context) -> None:
    """Run one stage of dvc.yaml. Use `dvc repro`, which knows which ones are due."""
    context.obj = Project.find(Path.cwd())
    if context.invoked_subcommand in ("train", "attack", "study"):
        from infocensor.support.processes import preloading

        context.with_resource(preloading())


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
    from infocensor.pipelines.execute import training
    from infocensor.pipelines.plan import project_plan
    from infocensor.stages.train import run

    plan = project_plan(project)
    with training(project, plan) as execute:
        run(project, plan, task, method, execute)


@stage.command()
@click.pass_obj
def attack(project: Project) -> None:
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


COMMANDS = (stage,)
