"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

CommandT = TypeVar("CommandT", bound=Callable[..., Any])


def _parse_bins(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    bins: dict[str, Any] = {}
    for value in values:
        name, _equals, wanted = value.rpartition("=")
        try:
            edges = [float(edge) for edge in wanted.split(",") if edge]
            bins[name] = edges if "," in wanted else int(wanted)
        except ValueError:
            edges = []
        if not (name and edges):
            raise click.BadParameter(f"'{value}' is neither COL=COUNT nor COL=EDGE,EDGE,…")
    return bins


decimal_option = click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark, for a file that has two readings.",
)


def columns_option(name: str, meaning: str, **options: Any) -> Callable[[CommandT], CommandT]:
    text = f"{meaning} Repeat it for several."
    return click.option(name, metavar="COL", multiple=True, help=text, **options)


_TABLE_OPTIONS = (
    columns_option("--sensitive", "An attribute to hide.", required=True),
    columns_option("--drop", "A column to leave out."),
    click.option("--group", metavar="COL", help="A person's id, whose rows stay together."),
    click.option(
        "--bins",
        metavar="COL=N",
        multiple=True,
        callback=_parse_bins,
        help="Bin a numeric label: age=4 for quartiles, or age=30,50 for those edges.",
    ),
    click.option("--budget", metavar="POINTS", type=float, help="The leak over a blind guess."),
    click.option(
        "--metric",
        type=click.Choice(["accuracy", "balanced"]),
        help="What the budget is in.  [default: it must hold in both]",
    ),
    click.option("--releases", metavar="K", default=1, help="Judge K releases of one record."),
    click.option(
        "--missing",
        metavar="WORD",
        multiple=True,
        callback=lambda _, __, words: words or None,
        help="A word that means 'no label'. Repeat it for several, or give '' for none.  "
        "[default: NA, null, ? and the like]",
    ),
    click.option(
        "--equal-rows",
        type=click.Choice(["people", "copies"]),
        help="Whether equal rows are different people, or copies of one.",
    ),
    click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True),
    decimal_option,
    click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the summary."),
)


def table_options(command: CommandT) -> CommandT:
    for option in reversed(_TABLE_OPTIONS):
        command = option(command)
    return command
