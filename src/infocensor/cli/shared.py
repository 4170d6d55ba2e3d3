"""The options that several commands take, and how they speak to the user."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import click

CommandT = TypeVar("CommandT", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
force_option = click.option(
    "--force", is_flag=True, help="Replace what an earlier run wrote to --out."
)
trust_option = click.option(
    "--trust-code", is_flag=True, help="Run the code of a model whose network is a user's own."
)
long_option = click.option(
    "--long-texts",
    type=click.Choice(["cut", "parts"]),
    help="For a text past the backbone's length: cut it, or embed it in parts and take their mean.",
)

decimal_option = click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark, for a file that has two readings.",
)


dates_option = click.option(
    "--dates",
    type=click.Choice(["day-first", "month-first"]),
    help="The order in dates that have two readings, such as 01/02/2024.",
)


def columns_option(name: str, meaning: str, **options: Any) -> Callable[[CommandT], CommandT]:
    text = f"{meaning} Repeat it for several."
    return click.option(name, metavar="COL", multiple=True, help=text, **options)


def group_option(meaning: str) -> Callable[[CommandT], CommandT]:
    """Returns `--group`, whose value is None, one column's name, or a list of several."""

    def names(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> Any:
        distinct = list(dict.fromkeys(given))
        return distinct if len(distinct) > 1 else next(iter(distinct), None)

    text = f"{meaning} Repeat it if several columns together identify a person."
    return click.option("--group", metavar="COL", multiple=True, callback=names, help=text)


unusual_option = columns_option(
    "--unusual", "Vouch that this input's unit, scale or embedder is meant."
)


def _hide_gpus_for_cpu(_: click.Context, __: click.Parameter, device: str | None) -> Any:
    """Torch refuses to train in a forked process if it sees a GPU, so cores would sit idle."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return device


device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    callback=_hide_gpus_for_cpu,
    help="[default: a GPU if there is one]",
)
jobs_option = click.option(
    "--jobs", type=click.IntRange(min=1), help="The cores to use.  [default: torch's threads]"
)


def tell(message: object, *_: object) -> None:
    from infocensor.support.text import printable

    click.echo(printable(message), err=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows each of the library's warnings once, as a line, whatever Python's filters say."""
    tell_once = cache(tell)
    with warnings.catch_warnings():
        warnings.filterwarnings("always", category=UserWarning)
        warnings.showwarning = lambda message, *_, **__: tell_once(f"Warning: {message}")
        yield
